"""Merging all the short words that the cache lacks at once, to fill it before they are written out.

Merging one word waits for the table of pairs at every step, and mispredicts most of its branches. Here
each word makes one merge in turn, and its new pairs are prefetched and then looked up in a loop of their
own, so loads overlap and little branches.

A word has `KEY_BYTES` positions in `Symbols`, and its merges lie in `tree` at those positions. Position 0
is what lies beyond both ends of every word, and holds an id that merges with nothing.
"""

from numpy import uint64 as u

from corpusmill.encoders.bpe.merging import Merges, Symbols, load_symbols
from corpusmill.encoders.bpe.vocabulary import (
    ABSENT,
    BITS,
    FIELD,
    NO_MERGE,
    find_token,
    merge_of,
    prefetch_pair,
)
from corpusmill.encoders.compiled.stream import Bytes, Wide, i64
from corpusmill.encoders.compiled.word_cache import KEY_BYTES, IdsOut, Window, remember_word, write_id
from corpusmill.native.intrinsics import load64, pick
from corpusmill.native.jit import inline, step

_RECENT = 256


@inline
def _ask(pairs: Wide, symbols: Symbols, asked: int, at: int) -> None:
    """Note that the pair which begins at this position is to be looked up."""
    symbols.asked[u(asked)] = at
    prefetch_pair(pairs, symbols.ids[u(at)], symbols.ids[u(symbols.after[u(at)])])


@inline
def _load_words(
    merges: Merges, text: Bytes, window: Window, misses: int, symbols: Symbols
) -> tuple[int, int]:
    """Keep in `window.missed` the words that need merging. Returns their number, and that of their pairs."""
    words = asked = i64(0)
    stamp = window.cuts[0] + 1 << 32  # Tells this window's entries in `recent` from earlier ones.
    for m in range(misses):
        w, base = window.missed[u(m)], KEY_BYTES * (words + 1)
        start, stop, slot = window.cuts[u(w)], window.cuts[u(w + 1)], window.keys[u(3 * w + 2)]
        # A new word, such as a name, often comes again within the window.
        place = slot >> 3 & _RECENT - 1
        if symbols.recent[u(place)] == slot + stamp:
            continue
        symbols.recent[u(place)] = slot + stamp
        if (
            stop - start > 3
            and text[u(stop - 3)] >= 0xE0
            and not merges.joins[u(load64(text, stop - 4) & 0xFFFF)]
        ):
            continue  # It probably falls into single characters, which the cache of pieces has.
        if merges.whole_words and find_token(merges.vocabulary, text, start, stop) != ABSENT:
            continue
        end = load_symbols(merges, text, start, stop, symbols, base)[0]
        for at in range(base, base + KEY_BYTES):
            symbols.before[u(at)], symbols.after[u(at)], symbols.tree[u(at)] = at - 1, at + 1, NO_MERGE
        if end > base:
            symbols.before[u(base)] = symbols.after[u(end - 1)] = 0
            for at in range(base, end - 1):
                _ask(merges.pairs, symbols, asked, at)
                asked += 1
            window.missed[u(words)], symbols.live[u(words)] = w, base
            words += 1
    return words, asked


@step
def merge_short_words(
    merges: Merges, text: Bytes, window: Window, misses: int, symbols: Symbols, out: IdsOut, written: int
) -> None:
    """Cache the ids of `window.missed[:misses]`. The output from `written` on serves as scratch space."""
    ids, before, after, tree = symbols.ids, symbols.before, symbols.after, symbols.tree
    ids[0], after[0] = FIELD, 0
    words, asked = _load_words(merges, text, window, misses, symbols)
    live = words
    while live:
        for k in range(asked):
            at = symbols.asked[u(k)]
            tree[u(at)] = merge_of(merges.pairs, ids[u(at)], ids[u(after[u(at)])]) | at << BITS
        merging, live, asked = live, i64(0), i64(0)
        for k in range(merging):
            base, best = symbols.live[u(k)], NO_MERGE
            for at in range(KEY_BYTES):
                best = min(best, tree[u(base + at)])
            goes_on = best != NO_MERGE
            at = pick(goes_on, best >> BITS & FIELD, 0)
            gone = after[u(at)]
            left, right = pick(goes_on, before[u(at)], 0), after[u(gone)]
            ids[u(at)], after[u(at)], before[u(right)], tree[u(gone)] = best & FIELD, right, at, NO_MERGE
            _ask(merges.pairs, symbols, asked, at)
            asked += right != 0
            _ask(merges.pairs, symbols, asked, left)
            asked += left != 0
            tree[u(at)], symbols.live[u(live)] = NO_MERGE, base
            live += goes_on
    for word in range(words):
        at, end = KEY_BYTES * (word + 1), written
        while at:
            end, at = write_id(out.ids, end, out.width, ids[u(at)]), after[u(at)]
        remember_word(window, window.missed[u(word)], out.ids, written, end)
