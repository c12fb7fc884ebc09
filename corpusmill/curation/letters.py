"""Folding a text for comparison, so that white space, case and Unicode composition make no difference.

Near-duplicates and repetition see every other character. Benchmarks see only letters, marks and digits,
and where words break. Each character that is kept becomes one byte, called a letter, so that a run is
hashed eight at a time. A wide character (Hangul, Han, kana, emoji) becomes two, and so counts as two
letters. A byte tells the letters of one alphabet apart, but not those of all alphabets: two unrelated
letters may share one, which is harmless in runs of dozens.

A combining mark is added to the byte before it, and a composed character is the sum of its parts. So
all canonically equivalent spellings fold alike, in one pass and without sorting marks.

Characters are classed by Unicode 3.2, the one version that every Python carries, so that no result
depends on the interpreter. A later character counts as a letter unless it lies among the symbols.

Raise `store.parts.PART_VERSION` when letters, sketches, repetition or matches would change.
"""

from functools import cache
from typing import NamedTuple
from unicodedata import normalize, ucd_3_2_0

import numpy as np
from numpy import uint64 as u64
from numpy.typing import NDArray

from corpusmill.arrow import Bytes, Positions
from corpusmill.encoders.compiled import unicode
from corpusmill.native.intrinsics import LANES, bytes_below, load64, pick, trailing_zeros
from corpusmill.native.jit import inline, kernel, step
from corpusmill.native.slices import P1, P2, P3

SHINGLE = 24  # Letters in a row.
# What lies before a letter, in `Words.breaks`: nothing, only points and commas, or from BREAK up anything else.
POINT, BREAK = 1, 2

_WIDE = (
    (0x1100, 0x11FF),
    (0x2E80, 0x9FFF),
    (0xA960, 0xA97F),
    (0xAC00, 0xD7FF),
    (0xF900, 0xFAFF),
    (0xFF66, 0xFFDC),
    (0x1F300, 0x1FAFF),
    (0x20000, 0x3FFFF),
)
# Stretches that hold letters without case and nothing else, and so need no look at each character.
_PLAIN = ((0x3400, 0x4DBF), (0x4E00, 0x9FFF), (0xAC00, 0xD7FF), (0x10500, 0x1CFFF), (0x20000, 0x3FFFF))
_LISTED = (
    (0, 0x33FF),
    (0xA000, 0xABFF),
    (0xF900, 0xFDFF),
    (0xFE20, 0xFFEF),
    (0x10000, 0x104FF),
    (0x1D400, 0x1EFFF),
)
_SYMBOLS = ((0x2000, 0x2BFF), (0x2E00, 0x303F), (0x31C0, 0x33FF), (0xFE30, 0xFE6F))
# Each of these is a word of its own: Han and kana, which take no spaces, and the circled numbers of options.
_UNSPACED = ((0x2460, 0x24FF), (0x2776, 0x2793), (0x2E80, 0x30FF), (0x3200, 0x9FFF), (0x20000, 0x3FFFF))
_NEGATION = 0x338  # The mark in a decomposed "≠".
# Alphabets that gained letters with case up to Unicode 14, whose case folding later versions keep.
_LATER_CASED = (
    (0x180, 0x52F),
    (0x10A0, 0x10CD),
    (0x13F8, 0x13FD),
    (0x1C80, 0x1C88),
    (0x1C90, 0x1EFF),
    (0x2C00, 0x2CF3),
    (0xA640, 0xA7CA),
    (0xAB70, 0xABBF),
)

# Hangul, as Unicode composes it: a leading consonant, a vowel and perhaps a trailing consonant.
_LEAD, _VOWEL, _TRAIL, _SYLLABLE = 0x1100, 0x1161, 0x11A7, 0xAC00
_LEADS, _VOWELS, _TRAILS = 19, 21, 28

# An entry of the table holds up to three letters, lowest byte first. Above them are their number, the
# break on each side of the character, and two flags.
_COUNT_SHIFT, _BREAK_SHIFT = 24, 26
_IS_MARK = 1 << 28  # Its byte is added to the letter before it.
_UNUSUAL = 1 << 29  # A mark, three letters, or Hangul that may compose.
_MARK_FACTOR = 9  # Of all factors, it makes the fewest letters of one European alphabet share a byte.
_REACH = LANES + 8  # The bytes that one step reads.


class Letters(NamedTuple):
    """Document i has the letters `data[bounds[i]:bounds[i + 1]]`. Eight zero bytes follow the last."""

    data: Bytes
    bounds: Positions


class Words(NamedTuple):
    """As `Letters`, with the word break before each. Documents start and end at one."""

    data: Bytes
    bounds: Positions
    breaks: Bytes


def fold_letters(text: Bytes, bounds: Positions) -> Letters:
    """Each document without its white space, from valid UTF-8 as `string_buffers` gives it."""
    return _fold_with(text, bounds, _table(symbols=True), None)


def fold_words(text: Bytes, bounds: Positions) -> Words:
    """Each document without its white space, punctuation and symbols."""
    breaks = np.empty(len(text) * 3 // 2 + _REACH, np.uint8)
    letters = _fold_with(text, bounds, _table(symbols=False), breaks)
    end = letters.bounds[-1]
    breaks[end : end + _REACH] = BREAK
    return Words(*letters, breaks[: end + _REACH])


def _fold_with(text: Bytes, bounds: Positions, table: NDArray[np.int32], breaks: Bytes | None) -> Letters:
    tail_start = max(len(text) - _REACH, 0)
    tail = np.concatenate([text[tail_start:], np.zeros(_REACH, np.uint8)])
    tail.flags.writeable = False
    # Two bytes fold to three letters at most. Memory that is not written to is never taken.
    data = np.empty(len(text) * 3 // 2 + 8, np.uint8)
    letter_bounds = np.zeros(len(bounds), np.int64)
    _fold(text, bounds, tail, tail_start, table, data, letter_bounds, breaks)
    data = data[: letter_bounds[-1] + 8]
    data[-8:] = 0
    return Letters(data, letter_bounds)


def _within(point: int, ranges: tuple[tuple[int, int], ...]) -> bool:
    return any(first <= point <= last for first, last in ranges)


@cache
def _classify() -> tuple[NDArray[np.bool_], list[int], dict[int, str]]:
    """Which code points are letters, which are white space, and what others decompose and fold to."""
    is_letter, spaces, cased = np.zeros(0x110000, np.bool_), [], {}
    for first, last in _PLAIN:
        is_letter[first : last + 1] = True
    for first, last in _LISTED:
        for point in range(first, last + 1):
            character = chr(point)
            category = ucd_3_2_0.category(character)
            is_letter[point] = not _within(point, _SYMBOLS) if category == "Cn" else category[0] in "LMN"
            folded = character.upper().casefold()
            if folded != character and (category != "Cn" or _within(point, _LATER_CASED)):
                cased[point] = normalize("NFD", folded)
            if character.isspace():
                spaces.append(point)
    is_letter[_NEGATION] = False
    decomposed = {point: normalize("NFD", chr(point)) for point in unicode.points("decomposing")}
    return is_letter, spaces, cased | {point: parts.translate(cased) for point, parts in decomposed.items()}


@cache
def _table(*, symbols: bool) -> NDArray[np.int32]:
    """An entry for each code point."""
    is_letter, spaces, spellings = _classify()
    points = np.arange(len(is_letter), dtype=np.int32)
    table = np.where(points < 128, points, 128 + points % 127) | 1 << _COUNT_SHIFT
    for first, last in _WIDE:
        table[first : last + 1] = points[first : last + 1] & 0xFFFF | 2 << _COUNT_SHIFT
    for first, last in _UNSPACED:
        table[first : last + 1] |= BREAK << _BREAK_SHIFT
    marks = unicode.points("combining")
    table[marks] = 1 + points[marks] * _MARK_FACTOR % 255 | _IS_MARK | _UNUSUAL
    table[spaces if symbols else ~is_letter] = BREAK << _BREAK_SHIFT
    if not symbols:
        table[[ord("."), ord(",")]] = POINT << _BREAK_SHIFT
    for point, spelling in spellings.items():
        table[point] = _join_entries([int(table[ord(part)]) for part in spelling])
    table[_VOWEL : _VOWEL + _VOWELS] |= _UNUSUAL
    table[_TRAIL + 1 : _TRAIL + _TRAILS] |= _UNUSUAL
    return table


def _join_entries(entries: list[int]) -> int:
    """The entry of a character that folds as these do in turn."""
    letters, edge = bytearray(1), 0  # The first byte takes the marks that come before any letter.
    for entry in entries:
        if entry & _IS_MARK:
            letters[-1] = (letters[-1] + entry) & 0xFF
        letters += entry.to_bytes(4, "little")[: entry >> _COUNT_SHIFT & 3]
        edge |= entry & 3 << _BREAK_SHIFT
    if letters[0]:
        return letters[0] | edge | _IS_MARK | _UNUSUAL
    count = len(letters) - 1
    return int.from_bytes(letters[1:], "little") | count << _COUNT_SHIFT | edge | _UNUSUAL * (count == 3)


@inline
def _decode(word: int) -> int:
    """The code point that starts in the lowest byte. Text mixes lengths, so branches would be mispredicted."""
    lead = word & 0xFF
    two = (lead & 0x1F) << 6 | (word >> 8) & 0x3F
    three = two << 6 | (word >> 16) & 0x3F
    if lead >= 0xF0:
        return (three & 0x7FFF) << 6 | (word >> 24) & 0x3F
    point: int = pick(lead < 0x80, lead, pick(lead < 0xE0, two, three))
    return point


@inline
def _compose(previous: int, point: int) -> int:
    """The syllable that a vowel or a trailing consonant makes with the character before it, or 0."""
    if point >= _TRAIL + _TRAILS or point < _VOWEL:
        return 0
    if point < _TRAIL:
        if _LEAD <= previous < _LEAD + _LEADS:
            return _SYLLABLE + ((previous - _LEAD) * _VOWELS + point - _VOWEL) * _TRAILS
    elif 0 <= previous - _SYLLABLE < _LEADS * _VOWELS * _TRAILS and (previous - _SYLLABLE) % _TRAILS == 0:
        return previous + point - _TRAIL
    return 0


@inline
def _note_break(breaks: Bytes, count: int, pending: int, entry: int) -> int:
    """Write the break before a character's letters, and return the one that is pending after it."""
    edge = entry >> _BREAK_SHIFT & 3
    breaks[u64(count)] = pending | edge
    after: int = pick(entry >> _COUNT_SHIFT & 3 == 0, pending | edge, edge)
    return after


@kernel
def _fold(
    text: Bytes,
    bounds: Positions,
    tail: Bytes,
    tail_start: int,
    table: NDArray[np.int32],
    letters: Bytes,
    letter_bounds: Positions,
    breaks: Bytes | None,
) -> None:
    """Take 64 bytes at a time. Every character is written, and the count moves on by as much as it keeps.

    Numba compiles it once with breaks and once without, so the tests for None cost nothing.
    """
    count = 0
    for doc in range(len(bounds) - 1):
        previous, pending = 0, BREAK
        for start in range(bounds[doc], bounds[doc + 1], LANES):
            source, at = (text, start) if start < tail_start else (tail, start - tail_start)
            size = min(bounds[doc + 1] - start, LANES)
            ascii_bytes = bytes_below(source, at, 0x80)
            if ascii_bytes == -1:
                for k in range(size):
                    entry = table[source[u64(at + k)]]
                    letters[u64(count)] = entry
                    if breaks is not None:
                        pending = _note_break(breaks, count, pending, entry)
                    count += entry >> _COUNT_SHIFT & 3
                previous = 0
                continue
            leads = ascii_bytes | ~bytes_below(source, at, 0xC0)
            if size < LANES:
                leads &= (1 << size) - 1
            while leads:
                point = _decode(load64(source, at + trailing_zeros(leads)))
                leads &= leads - 1
                entry = table[u64(point)]
                if entry >= _UNUSUAL:
                    letters[count + 2] = entry >> 16
                    if entry & _IS_MARK and count > letter_bounds[doc]:
                        letters[count - 1] += entry
                    if breaks is not None:
                        breaks[count + 2] = 0
                    syllable = _compose(previous, point)
                    if syllable:
                        point, entry, count = syllable, table[syllable], count - 2
                        if breaks is not None:
                            pending = breaks[count]
                letters[u64(count)], letters[u64(count + 1)] = entry, entry >> 8
                if breaks is not None:
                    pending = _note_break(breaks, count, pending, entry)
                    breaks[u64(count + 1)] = 0
                count += entry >> _COUNT_SHIFT & 3
                previous = point
        letter_bounds[doc + 1] = count


@inline
def mix(value: u64) -> u64:
    """Spread each bit over the others, without losing any."""
    value = (value ^ value >> u64(32)) * P3
    return value ^ value >> u64(29)


@inline
def _multiply_halves(word: int, key: u64) -> u64:
    keyed = u64(word) ^ key
    return (keyed & u64(0xFFFFFFFF)) * (keyed >> u64(32))


@inline
def _hash_shingle(data: Bytes, at: int) -> u64:
    """A sum of 32-bit products, as in UMAC's NH. Most processors have no vector multiply of 64 bits."""
    return mix(
        _multiply_halves(load64(data, at), P1)
        + _multiply_halves(load64(data, at + 8), P2)
        + _multiply_halves(load64(data, at + 16), P3)
    )


@step
def hash_shingles(data: Bytes, start: int, count: int, hashes: NDArray[np.uint64]) -> None:
    """The hashes of `count` shingles from `start`, in no particular order.

    Shingles eight letters apart are made of consecutive words, so the compiler hashes several of them
    in one instruction. A rolling hash, in which each waits for the last, could not be.
    """
    rounds = count // 64 * 8
    for offset in range(8):
        for k in range(rounds):
            hashes[u64(offset * rounds + k)] = _hash_shingle(data, start + offset + 8 * k)
    for k in range(8 * rounds, count):
        hashes[u64(k)] = _hash_shingle(data, start + k)


@inline
def last_at_most(ascending: Positions, value: int) -> int:
    """The index of the last element that is at most `value`, found without a branch on the data. The first must be."""
    low, size = 0, len(ascending)
    while size > 1:
        low += (size >> 1) * (ascending[low + (size >> 1)] <= value)
        size -= size >> 1
    return low
