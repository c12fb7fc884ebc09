"""Text statistics: what the rules of Gopher, C4 and FineWeb measure, in one compiled pass.

Those rules count tokens as spaCy makes them, where each punctuation mark is one. A mark between two letters or
digits stays in its word, as in 3.5 or example.com, but for hyphens and slashes outside a URL.

Lines, paragraphs and n-grams are compared by 64-bit hashes. An n-gram can repeat only where the (n-1)-gram does,
so each length looks at the positions that the last one left, and prose has few after the pairs.
"""

import unicodedata
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy import uint64 as u64
from numpy.typing import NDArray

from corpusmill.arrow import Bytes, Positions
from corpusmill.curation.signal_names import COUNTS, STATISTICS
from corpusmill.native.jit import inline, kernel, step

Hashes = NDArray[np.uint64]
Numbers = NDArray[np.int32]
Row = NDArray[np.float64]

# The columns of the kernel's result, in the order of `STATISTICS`.
(_WORDS, _SENTENCES, _LINES, _STOP_WORDS, _WORD_LENGTH, _LETTER_WORDS, _HASH_MARKS, _ELLIPSES) = range(8)
(_LINE_BREAKS, _BULLETS, _ELLIPSIS_LINES, _PUNCTUATED, _SHORT, _REPEATED_LINES) = range(8, 14)
_REPEATED_PARAGRAPHS, _PAIRS = 15, 17  # Each share of repeated ones is followed by that of their characters.
_LONGEST_TOP_GRAM, _LONGEST_GRAM, _SHORT_LINE = 4, 10, 30

_LETTER, _DIGIT, _SYMBOL, _MARK, _STOP, _PARTING, _APOSTROPHE, _SPACE = range(8)
_KINDS = {".!?。！？．؟।۔": _STOP, "-–—/": _PARTING, "'’": _APOSTROPHE, "$+<=>^`|~": _MARK}
_CLASSIFIED = 0x20000  # Beyond that, there are only Han characters, tags and private use.
_FEED, _DOT, _ELLIPSIS, _HASH_MARK, _HYPHEN, _BULLET, _SLASH = map(ord, "\n.…#-•/")
_PRIME, _SPREAD = u64(0x100000001B3), u64(0x9E3779B97F4A7C15)
_ENGLISH = ("the", "be", "to", "of", "and", "that", "have", "with")


class _Items(NamedTuple):
    """A document's tokens, lines or paragraphs."""

    hashes: Hashes
    ends: Numbers  # The characters in all those before each, and last in all.


class _Scratch(NamedTuple):
    tokens: _Items
    lines: _Items
    paragraphs: _Items
    keys: Hashes  # Of the n-grams that may repeat,
    starts: Numbers  # and their first tokens.
    table: Numbers
    firsts: Numbers  # For each key, the first that equals it.
    counts: Numbers  # For each first one, how many equal it.


def measure_statistics(text: Bytes, bounds: Positions) -> dict[str, NDArray[np.int32 | np.float32]]:
    """A column for each of `STATISTICS`."""
    size = int(np.diff(bounds).max(initial=0)) + 2  # Room that is never written to takes no memory.
    tokens, lines, paragraphs = (_Items(np.empty(size, u64), np.empty(size, np.int32)) for _ in range(3))
    starts, table, firsts, counts = (np.empty(size * times, np.int32) for times in (1, 8, 1, 1))
    scratch = _Scratch(tokens, lines, paragraphs, np.empty(size, u64), starts, table, firsts, counts)
    found = np.zeros((len(bounds) - 1, len(STATISTICS)))
    _measure(text, bounds, _kinds(), _stop_words(), scratch, found)
    columns = zip(STATISTICS, found.T, strict=True)
    return {name: column.astype(np.int32 if name in COUNTS else np.float32) for name, column in columns}


@cache
def _kinds() -> Bytes:
    by_category = {"L": _LETTER, "M": _LETTER, "N": _DIGIT, "S": _SYMBOL, "Z": _SPACE}
    categories = map(unicodedata.category, map(chr, range(_CLASSIFIED)))
    kinds = np.array([*(by_category.get(category[0], _MARK) for category in categories), _LETTER], np.uint8)
    for characters, kind in (*_KINDS.items(), ("\t\n\v\f\r\x85", _SPACE)):
        kinds[list(map(ord, characters))] = kind
    return kinds


@cache
def _stop_words() -> Hashes:
    hashes = np.zeros(len(_ENGLISH), u64)
    for number, word in enumerate(_ENGLISH):
        for byte in word.encode():
            hashes[number] = (int(hashes[number]) ^ byte) * int(_PRIME) % 2**64
    return hashes


@inline
def _character(text: Bytes, at: int, end: int, kinds: Bytes) -> tuple[int, int, int]:
    """Its code point, its kind and where the next begins. The document's end reads as a line feed."""
    if at >= end:
        return _FEED, _SPACE, at + 1
    point, width = int(np.int64(text[u64(at)])), 1
    if point >= 0x80:
        width = 2 + (point >= 0xE0) + (point >= 0xF0)
        point &= 0xFF >> (width + 1)
        for k in range(1, width):
            point = point << 6 | text[u64(at + k)] & 0x3F
    return point, int(np.int64(kinds[u64(point if point < _CLASSIFIED else _CLASSIFIED)])), at + width


@inline
def _append(items: _Items, count: int, hashed: u64, characters: int) -> int:
    items.hashes[u64(count)] = hashed
    items.ends[u64(count + 1)] = items.ends[u64(count)] + characters
    return count + 1


@step
def _scan(
    text: Bytes, at: int, end: int, kinds: Bytes, stop_words: Hashes, scratch: _Scratch, row: Row
) -> tuple[int, int, int]:
    """List the tokens and lines, and put counts in the row. Gives the numbers of tokens, paragraphs and characters."""
    tokens = lines = paragraphs = characters = stops = 0
    line_start = paragraph_start = line_first = 0  # In characters; and the line's first token.
    line_hash = paragraph_hash = u64(0)
    is_sentence_open = is_url = ends_in_stop = ends_in_ellipsis = False
    scratch.tokens.ends[0] = scratch.lines.ends[0] = scratch.paragraphs.ends[0] = 0
    point, kind, after = _character(text, at, end, kinds)
    while at <= end + 1:  # The two line feeds beyond the end close its line and its paragraph.
        if kind == _SPACE:
            is_url = False
            if point == _FEED:
                row[_LINE_BREAKS] += at < end
                if tokens > line_first:
                    lines = _append(scratch.lines, lines, line_hash, characters - line_start)
                    paragraph_hash = (paragraph_hash ^ line_hash) * _SPREAD
                    row[_SHORT] += characters - line_start <= _SHORT_LINE
                    row[_PUNCTUATED] += ends_in_stop
                    row[_ELLIPSIS_LINES] += ends_in_ellipsis
                elif paragraph_hash:
                    length = line_start - 1 - paragraph_start
                    paragraphs = _append(scratch.paragraphs, paragraphs, paragraph_hash, length)
                    paragraph_hash = u64(0)
                line_start, line_first, line_hash, is_sentence_open = characters + 1, tokens, u64(0), False
                paragraph_start = paragraph_start if paragraph_hash else line_start
            characters += at < end
            at = after
            point, kind, after = _character(text, at, end, kinds)
            continue

        first, first_kind, hashed, length = point, kind, u64(0), 0
        is_word = kind <= _DIGIT or (kind == _APOSTROPHE and _joins(text, at, after, end, kinds))
        has_letter = False
        while True:
            hashed, length, has_letter = (
                (hashed ^ u64(point)) * _PRIME,
                length + 1,
                has_letter | (kind == _LETTER),
            )
            at, previous = after, point
            point, kind, after = _character(text, at, end, kinds)
            if is_word & (kind <= _DIGIT):
                continue
            if kind == _SPACE:
                break
            if not is_word:
                if point == _DOT and first == _DOT:
                    continue
                break
            is_url |= at + 2 < end and text[at + 1] == _SLASH and text[at + 2] == _SLASH
            is_inner = _character(text, after, end, kinds)[1] <= _DIGIT and kind != _APOSTROPHE
            if not (is_url or (is_inner and (kind != _PARTING or (point == _SLASH and previous <= 0x39)))):
                break

        row[_BULLETS] += tokens == line_first and first in (_HYPHEN, _BULLET)
        tokens, characters = _append(scratch.tokens, tokens, hashed, length), characters + length
        line_hash = (line_hash ^ hashed) * _SPREAD
        ends_in_stop, ends_in_ellipsis = first_kind == _STOP, False
        if is_word or first_kind == _SYMBOL:
            row[_WORDS] += 1
            row[_WORD_LENGTH] += length
            row[_LETTER_WORDS] += has_letter
            row[_SENTENCES] += not is_sentence_open
            is_sentence_open = True
            for k in range(len(_ENGLISH)):
                stops |= (hashed == stop_words[k]) << k
        else:
            ends_in_ellipsis = first == _ELLIPSIS or length >= 3
            row[_ELLIPSES] += ends_in_ellipsis
            row[_HASH_MARKS] += first == _HASH_MARK
            is_sentence_open &= not ends_in_stop or length > 1
    row[_LINES] = lines
    for k in range(len(_ENGLISH)):
        row[_STOP_WORDS] += stops >> k & 1
    return tokens, paragraphs, characters


@inline
def _joins(text: Bytes, at: int, after: int, end: int, kinds: Bytes) -> bool:
    """Whether an apostrophe begins the end of a word, as in 's."""
    return at > 0 and text[at - 1] > 0x40 and _character(text, after, end, kinds)[1] == _LETTER


@step
def _group(keys: Hashes, count: int, scratch: _Scratch) -> None:
    """Fill `firsts` and `counts`."""
    table, bits = scratch.table, 1
    while 1 << bits < 4 * count:
        bits += 1
    for slot in range(1 << bits):
        table[slot] = -1
    for k in range(count):
        place = (keys[k] * _SPREAD) >> u64(64 - bits)
        while table[place] >= 0 and keys[u64(table[place])] != keys[k]:
            place = (place + u64(1)) & u64((1 << bits) - 1)
        first = table[place] = k if table[place] < 0 else table[place]
        scratch.firsts[k], scratch.counts[k] = first, 0
        scratch.counts[u64(first)] += 1


@step
def _count_repeated(
    items: _Items, count: int, characters: int, scratch: _Scratch, row: Row, column: int
) -> None:
    _group(items.hashes, count, scratch)
    for k in range(count):
        if scratch.firsts[k] != k:
            row[column] += 1
            row[column + 1] += items.ends[k + 1] - items.ends[k]
    row[column] /= max(count, 1)
    row[column + 1] /= max(characters, 1)


@step
def _count_grams(tokens: int, characters: int, scratch: _Scratch, row: Row) -> None:
    """The share of the characters that the commonest n-gram holds; from five tokens on, that all repeats hold."""
    (hashes, ends), keys, starts, counts = scratch.tokens, scratch.keys, scratch.starts, scratch.counts
    for k in range(tokens):
        keys[k], starts[k] = hashes[k], k
    count = tokens
    for n in range(2, min(_LONGEST_GRAM, tokens) + 1):
        count -= count > 0 and starts[count - 1] + n > tokens
        for k in range(count):
            keys[k] = (keys[k] ^ keys[k] >> u64(29)) * _SPREAD + hashes[u64(starts[k] + n - 1)]
        _group(keys, count, scratch)
        left, most, top = 0, 1, 0
        for k in range(count):
            first = scratch.firsts[k]
            times = counts[u64(first)]
            if times > most:
                most, top = times, starts[k]
            keys[u64(left)], starts[u64(left)], scratch.firsts[u64(left)] = keys[k], starts[k], first
            left += times > 1
        count, held = left, most * (ends[top + n] - ends[top] + n - 1)
        if n > _LONGEST_TOP_GRAM:
            held = resume = 0
            for k in range(count):  # A count of zero marks an n-gram that has been passed.
                if starts[k] >= resume and counts[scratch.firsts[k]] == 0:
                    resume = starts[k] + n
                    held += ends[resume] - ends[starts[k]]
                elif starts[k] >= resume:
                    counts[scratch.firsts[k]] = 0
        row[_PAIRS + n - 2] = held / characters


@kernel
def _measure(
    text: Bytes, bounds: Positions, kinds: Bytes, stop_words: Hashes, scratch: _Scratch, found: Row
) -> None:
    for doc in range(len(found)):
        row, document = found[doc], text[bounds[doc] : bounds[doc + 1]]
        tokens, paragraphs, characters = _scan(document, 0, len(document), kinds, stop_words, scratch, row)
        lines, in_lines = int(row[_LINES]), characters - int(row[_LINE_BREAKS])
        _count_repeated(scratch.lines, lines, in_lines, scratch, row, _REPEATED_LINES)
        _count_repeated(scratch.paragraphs, paragraphs, characters, scratch, row, _REPEATED_PARAGRAPHS)
        _count_grams(tokens, characters, scratch, row)
        row[_WORD_LENGTH] /= max(row[_WORDS], 1)
        for column in range(_LETTER_WORDS, _BULLETS):
            row[column] /= max(tokens, 1)
        for column in range(_BULLETS, _REPEATED_LINES):
            row[column] /= max(lines, 1)
