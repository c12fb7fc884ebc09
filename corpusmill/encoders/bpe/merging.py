"""BPE merging: merge the pair of the lowest rank, leftmost first, until none is left.

A word is first cut wherever no merge joins the two bytes, and each piece is looked up in a small cache.
In a script that the vocabulary hardly knows, that leaves single characters and almost no merging.

The next merge is the root of a tournament tree over the positions, so n symbols take n log n steps.
A piece of any length is merged `_SYMBOLS` at a time. This is exact because a run of tokens is the result
of merging its text if each two neighbours in it are: so each round starts again at a token of the round
before, well short of that one's end, and checks that it gets the same token.

Short words that miss the cache take another path, `merge_short_words`. Merging one word waits for the pair
table at every step, and mispredicts most of its branches. There each word makes one merge in turn, and its
new pairs are prefetched and then looked up in a loop of their own, so loads overlap and little branches.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint64 as u

from corpusmill.encoders.bpe.vocabulary import (
    ABSENT,
    BITS,
    FIELD,
    NO_MERGE,
    Pairs,
    Vocabulary,
    find_token,
    make_pair_table,
    merge_of,
    prefetch_pair,
)
from corpusmill.encoders.compiled.stream import Bytes, Int32s, Int64s, decode, i64
from corpusmill.encoders.compiled.word_cache import (
    KEY_BYTES,
    IdsOut,
    Window,
    cache_word,
    is_cached,
    key_of,
    read_entry,
    write_entry,
    write_id,
)
from corpusmill.native.intrinsics import load64, pick
from corpusmill.native.jit import inline, step

SYMBOLS = 8192
_SETTLED = SYMBOLS * 3 // 4  # Tokens that begin after this many symbols are merged again in the next round.
FAILED = -1
_RECENT = 256


class Merges(NamedTuple):
    vocabulary: Vocabulary
    pairs: Int64s
    joins: Bytes  # By two bytes, little-endian: whether a token can hold both.
    byte_ids: Int32s  # A byte whose id is ABSENT is left out of the text.
    # By code point; empty if merging starts from bytes. An ABSENT character falls back to its bytes.
    character_ids: Int32s
    whole_words: bool  # A word that is in the vocabulary is not merged.


class Symbols(NamedTuple):
    """Scratch space, by position in a round. A token lies at the position of its first symbol."""

    ids: Int64s
    starts: Int64s  # In the text.
    before: Int64s
    after: Int64s
    tree: Int64s
    queued: Int64s  # These three are for `merge_short_words`: the pairs to look up,
    live: Int64s  # the words that still merge,
    recent: Int64s  # and a filter for words that repeat within a window.


def make_merges(
    vocabulary: Vocabulary, pairs: Pairs, byte_ids: Int32s, character_ids: Int32s, *, whole_words: bool
) -> Merges:
    text, bounds = vocabulary.text, vocabulary.bounds
    joins = np.zeros((256, 256), np.uint8)
    joins[text[bounds[pairs.right]], text[bounds[pairs.left + 1] - 1]] = 1
    joins[0x80:0xC0] = 1  # A character is never cut.
    if not len(character_ids):
        joins[byte_ids == ABSENT] = joins[:, byte_ids == ABSENT] = 1
    return Merges(vocabulary, make_pair_table(pairs), joins.ravel(), byte_ids, character_ids, whole_words)


def make_symbols() -> Symbols:
    return Symbols(*(np.zeros(2 * SYMBOLS, np.int64) for _ in Symbols._fields))


@inline
def _load_symbols(
    merges: Merges, text: Bytes, at: int, stop: int, symbols: Symbols, first: int
) -> tuple[int, int]:
    """Write a round of unmerged symbols from position `first` on. Returns where they end, there and in the text."""
    count = first
    while at < stop and count - first <= SYMBOLS - 4:
        end = at + 1
        if len(merges.character_ids):
            point, end = decode(text, at)
            if merges.character_ids[u(point)] != ABSENT:
                symbols.ids[u(count)], symbols.starts[u(count)] = merges.character_ids[u(point)], at
                count, at = count + 1, end
        while at < min(end, stop):
            symbols.ids[u(count)], symbols.starts[u(count)] = merges.byte_ids[u(text[u(at)])], at
            count, at = count + (symbols.ids[u(count)] != ABSENT), at + 1
    return count, at


@inline
def _branchless_min(a: int, b: int) -> int:
    least: int = pick(a < b, a, b)
    return least


@inline
def _set_leaf(tree: Int64s, node: int, merge: int) -> None:
    tree[u(node)] = merge
    while node > 1:
        merge, node = _branchless_min(merge, tree[u(node ^ 1)]), node >> 1
        tree[u(node)] = merge


@inline
def _merge_round(pairs: Int64s, symbols: Symbols, count: int) -> None:
    ids, before, after, tree = symbols.ids, symbols.before, symbols.after, symbols.tree
    leaves = 4
    while leaves < count:
        leaves *= 2
    for i in range(leaves):
        before[u(i)], after[u(i)], tree[u(leaves + i)] = i - 1, i + 1, NO_MERGE
    for i in range(count - 1):
        tree[u(leaves + i)] = merge_of(pairs, ids[u(i)], ids[u(i + 1)]) | i << BITS
    for node in range(leaves - 1, 0, -1):
        tree[u(node)] = _branchless_min(tree[u(2 * node)], tree[u(2 * node + 1)])
    while tree[1] != NO_MERGE:
        at, token = tree[1] >> BITS & FIELD, tree[1] & FIELD
        gone = after[u(at)]
        left, right = before[u(at)], after[u(gone)]
        ids[u(at)], after[u(at)], before[u(right)] = token, right, at
        on_right = merge_of(pairs, token, ids[u(right)]) | at << BITS if right < count else NO_MERGE
        if left >= 0:
            _set_leaf(tree, leaves + left, merge_of(pairs, ids[u(left)], token) | left << BITS)
        _set_leaf(tree, leaves + gone, NO_MERGE)
        _set_leaf(tree, leaves + at, on_right)


@step
def _merge_piece(
    merges: Merges, text: Bytes, start: int, stop: int, symbols: Symbols, out: IdsOut, written: int
) -> int:
    """Write a piece's ids, and return where they end; or FAILED if a round changes a settled token."""
    expected = ABSENT
    while True:
        count, end = _load_symbols(merges, text, start, stop, symbols, i64(0))
        _merge_round(merges.pairs, symbols, count)
        if expected != ABSENT and symbols.ids[0] != expected:
            return FAILED
        at = 0
        while at < count:
            is_whole = len(merges.character_ids) == 0 or text[u(symbols.starts[u(at)])] & 0xC0 != 0x80
            if at >= _SETTLED and end < stop and is_whole:
                break
            written, at = write_id(out.ids, written, out.width, symbols.ids[u(at)]), symbols.after[u(at)]
        if end >= stop:
            return written
        if at >= count:
            return FAILED
        start, expected = symbols.starts[u(at)], symbols.ids[u(at)]


@inline
def merge_word(
    merges: Merges,
    text: Bytes,
    start: int,
    stop: int,
    cache: Int64s,
    symbols: Symbols,
    out: IdsOut,
    written: int,
) -> int:
    """Write a word's ids, and return where they end, or FAILED."""
    if merges.whole_words:
        token = find_token(merges.vocabulary, text, start, stop)
        if token != ABSENT:
            return write_id(out.ids, written, out.width, token)
    at = start
    while at < stop and written != FAILED:
        end = at + 1
        while (end < stop) & (merges.joins[u(load64(text, end - 1) & 0xFFFF)] != 0):
            end += 1
        low, high, slot = key_of(text, at, end, cache)
        if is_cached(cache, low, high, slot):
            written = read_entry(cache, slot, out.ids, written)
        else:
            first, written = written, _merge_piece(merges, text, at, end, symbols, out, written)
            if end - at < stop - start and written != FAILED:
                write_entry(cache, low, high, slot, out.ids, first, written)
        at = end
    return written


@inline
def _queue_pair(pairs: Int64s, symbols: Symbols, queued: int, at: int) -> None:
    """Note that the pair which begins at this position is to be looked up."""
    symbols.queued[u(queued)] = at
    prefetch_pair(pairs, symbols.ids[u(at)], symbols.ids[u(symbols.after[u(at)])])


@inline
def _load_words(
    merges: Merges, text: Bytes, window: Window, misses: int, symbols: Symbols
) -> tuple[int, int]:
    """Keep in `window.missed` the words that need merging. Returns their number, and that of their pairs."""
    words = queued = i64(0)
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
        end = _load_symbols(merges, text, start, stop, symbols, base)[0]
        for at in range(base, base + KEY_BYTES):
            symbols.before[u(at)], symbols.after[u(at)], symbols.tree[u(at)] = at - 1, at + 1, NO_MERGE
        if end > base:
            symbols.before[u(base)] = symbols.after[u(end - 1)] = 0
            for at in range(base, end - 1):
                _queue_pair(merges.pairs, symbols, queued, at)
                queued += 1
            window.missed[u(words)], symbols.live[u(words)] = w, base
            words += 1
    return words, queued


@step
def merge_short_words(
    merges: Merges, text: Bytes, window: Window, misses: int, symbols: Symbols, out: IdsOut, written: int
) -> None:
    """Cache the ids of `window.missed[:misses]`. The output from `written` on serves as scratch space.

    A word has `KEY_BYTES` positions in `symbols`, and its merges lie in `tree` at those positions. Position 0
    is a sentinel beyond both ends of every word, and holds an id that merges with nothing.
    """
    ids, before, after, tree = symbols.ids, symbols.before, symbols.after, symbols.tree
    ids[0], after[0] = FIELD, 0
    words, queued = _load_words(merges, text, window, misses, symbols)
    live = words
    while live:
        for k in range(queued):
            at = symbols.queued[u(k)]
            tree[u(at)] = merge_of(merges.pairs, ids[u(at)], ids[u(after[u(at)])]) | at << BITS
        merging, live, queued = live, i64(0), i64(0)
        for k in range(merging):
            base, best = symbols.live[u(k)], NO_MERGE
            for at in range(KEY_BYTES):
                best = min(best, tree[u(base + at)])
            goes_on = best != NO_MERGE
            at = pick(goes_on, best >> BITS & FIELD, 0)
            gone = after[u(at)]
            left, right = pick(goes_on, before[u(at)], 0), after[u(gone)]
            ids[u(at)], after[u(at)], before[u(right)], tree[u(gone)] = best & FIELD, right, at, NO_MERGE
            _queue_pair(merges.pairs, symbols, queued, at)
            queued += right != 0
            _queue_pair(merges.pairs, symbols, queued, left)
            queued += left != 0
            tree[u(at)], symbols.live[u(live)] = NO_MERGE, base
            live += goes_on
    for word in range(words):
        at, end = KEY_BYTES * (word + 1), written
        while at:
            end, at = write_id(out.ids, end, out.width, ids[u(at)]), after[u(at)]
        cache_word(window, window.missed[u(word)], out.ids, written, end)
