"""Pre-tokenization without a regex engine: a function for each shape of pattern in `rules.py`.

All of them agree on the commonest word: perhaps a space, then ASCII letters or Hangul syllables, up to an
ASCII character; and on a comma or full stop before a space. Such words are found from bit masks of 64
bytes, without a branch for each character.
"""

from string import punctuation
from typing import NamedTuple

import numpy as np
from numpy import uint64 as u
from numpy.typing import NDArray

from corpusmill.encoders.bpe.rules import Rule, Shape
from corpusmill.encoders.compiled.stream import MARKER, PADDING_BYTES, SPACE, Bytes, Int64s, decode, i64
from corpusmill.encoders.compiled.unicode import class_table, points
from corpusmill.encoders.compiled.word_cache import WORDS
from corpusmill.native.intrinsics import (
    LANES,
    bytes_below,
    bytes_equal,
    count_ones,
    leading_zeros,
    load64,
    trailing_zeros,
)
from corpusmill.native.jit import inline, step

# The bits of a character's class.
_LETTER, _UPPER, _LOWER, _NUMBER, _SYMBOL, _WHITESPACE, _NEWLINE = (i64(1 << bit) for bit in range(7))
_PREFIX = i64(1 << 7)  # It may stand before a word's letters.
_TRAILING = i64(1 << 8)  # It may follow a word's symbols.
_EDGE = i64(1 << 9)  # The text was cut before it, so whitespace looks no further.
_CJK = i64(1 << 10)  # DeepSeek cuts out runs of these first.
_UNMATCHED = i64(1 << 11)  # No part of DeepSeek's pattern begins with it, unless as a prefix.
_ASCII_PUNCTUATION = i64(1 << 12)
_HAN = i64(1 << 13)  # Only for Kimi, where a word that begins with one is a run of them.
_APOSTROPHE, _COMMA, _FULL_STOP = b"',."
_CUTS_AT_ONCE = 14  # Written in one round, needed or not. `cuts` has room for the excess.


class Splitter(NamedTuple):
    classes: NDArray[np.uint16]  # By code point.
    shape: int
    digits: int
    contractions: bool
    keeps_last_whitespace: bool


def make_splitter(rule: Rule) -> Splitter:
    classes = np.zeros(0, np.uint16) if rule.shape == Shape.SPACES else _classes(rule)
    return Splitter(classes, int(rule.shape), rule.digits, rule.contractions, rule.keeps_last_whitespace)


def _classes(rule: Rule) -> NDArray[np.uint16]:
    other = _SYMBOL | _PREFIX
    values = {
        "upper": _LETTER | _UPPER,
        "lower": _LETTER | _LOWER,
        "caseless": _LETTER | _UPPER | _LOWER,
        "number": _NUMBER,
        "whitespace": _WHITESPACE | _PREFIX,
    }
    if rule.shape == Shape.GPT2 and rule.digits:
        values["digit"] = _NUMBER | _EDGE
    elif rule.marks_are_letters:
        values["mark"] = _LETTER
    elif rule.shape == Shape.O200K:
        values["mark"] = _SYMBOL | _UPPER | _LOWER
    elif rule.shape == Shape.DEEPSEEK:
        other = _UNMATCHED | _PREFIX
        values |= {"mark": _LETTER, "number": _NUMBER | _EDGE, "punctuation_or_symbol": _SYMBOL}
    classes = class_table({name: int(value) for name, value in values.items()}, np.uint16, int(other))
    classes[list(b"\r\n")] = _WHITESPACE | _NEWLINE
    classes[list(rule.trailing)] |= int(_TRAILING)
    classes[MARKER:] = _EDGE
    if rule.isolates_han:  # Its numerals and radicals still go on a run of digits or symbols.
        han = points("han")
        classes[han] = classes[han] & int(_NUMBER | _SYMBOL) | int(_HAN)
    elif rule.shape == Shape.DEEPSEEK:
        classes[list(punctuation.encode())] |= int(_ASCII_PUNCTUATION)
        classes[np.r_[0x3040:0x3100, 0x4E00:0x9FA6]] |= int(_CJK | _EDGE)
    return classes


@inline
def _class_at(splitter: Splitter, text: Bytes, at: int) -> tuple[int, int]:
    """The class of the character at `text[at]`, and where the next begins."""
    point, after = decode(text, at)
    return i64(splitter.classes[u(point)]), after


@inline
def _run(splitter: Splitter, text: Bytes, at: int, wanted: int) -> int:
    """Where the characters with these bits end. `_CJK` must be absent unless it is wanted."""
    while True:
        kind, after = _class_at(splitter, text, at)
        if kind & (wanted | _CJK) != wanted:
            return at
        at = after


@inline
def _digits(splitter: Splitter, text: Bytes, at: int) -> int:
    for _ in range(splitter.digits):
        kind, after = _class_at(splitter, text, at)
        if not kind & _NUMBER:
            break
        at = after
    return at


@inline
def _contraction(splitter: Splitter, text: Bytes, at: int) -> int:
    """Where the English contraction at `text[at]` ends; `at` if there is none."""
    if text[u(at)] != _APOSTROPHE or not splitter.contractions:
        return at
    two = load64(text, at + 1) & 0xFFFF
    if splitter.shape != Shape.GPT2.value:
        if two == 0xBFC5:  # A long s is an s where case is ignored.
            return at + 3
        two |= 0x2020
    one = two & 0xFF
    if (one == 0x73) | (one == 0x74) | (one == 0x6D) | (one == 0x64):  # s, t, m, d
        return at + 2
    return at + 3 if (two == 0x6572) | (two == 0x6576) | (two == 0x6C6C) else at  # re, ve, ll


@step
def _whitespace(splitter: Splitter, text: Bytes, start: int) -> int:
    """A run of whitespace up to its last line break, or else without the character that the next word takes."""
    at = last = after_newline = start
    while True:
        kind, after = _class_at(splitter, text, at)
        if not kind & _WHITESPACE:
            break
        last, at = at, after
        if kind & _NEWLINE and splitter.shape != Shape.GPT2.value:
            after_newline = at
    if after_newline > start and not (kind & _EDGE and splitter.keeps_last_whitespace):
        return after_newline
    return at if kind & _EDGE or last == start else last


@inline
def _cased_letters(splitter: Splitter, text: Bytes, at: int) -> int:
    """Upper case and then lower case, where a caseless letter is both."""
    after_lower = 0
    while True:
        kind, after = _class_at(splitter, text, at)
        if not kind & _UPPER:
            break
        at = after
        if kind & _LOWER:
            after_lower = at
    if kind & _LOWER:
        return _run(splitter, text, at, _LOWER)
    return after_lower if after_lower else at


@inline
def _gpt2_word(splitter: Splitter, text: Bytes, at: int, first: int, second_at: int, second: int) -> int:
    if _contraction(splitter, text, at) > at:
        return _contraction(splitter, text, at)
    if first & _EDGE:
        return second_at
    kind = (second if text[u(at)] == SPACE and not second & _EDGE else first) & (_LETTER | _NUMBER | _SYMBOL)
    return _run(splitter, text, second_at, kind) if kind else _whitespace(splitter, text, at)


@inline
def _word_without_letters(
    splitter: Splitter, text: Bytes, at: int, first: int, second_at: int, second: int
) -> int:
    """The words that are alike in all patterns but GPT-2's."""
    if first & _NUMBER:
        return _digits(splitter, text, at)
    if first & _SYMBOL or (text[u(at)] == SPACE and second & (_SYMBOL | _CJK) == _SYMBOL):
        end = _run(splitter, text, second_at, _SYMBOL | first & _CJK)
        return _run(splitter, text, end, _TRAILING | first & _CJK)
    return _whitespace(splitter, text, at) if first & _WHITESPACE else second_at


@inline
def _llama3_word(splitter: Splitter, text: Bytes, at: int, first: int, second_at: int, second: int) -> int:
    """Like the next two, gives `at` for a word that is left to `_word_without_letters`."""
    end = _contraction(splitter, text, at)
    if end == at and (first & _LETTER or (first & _PREFIX and second & _LETTER)):
        return _run(splitter, text, second_at, _LETTER)
    return end


@inline
def _o200k_word(splitter: Splitter, text: Bytes, at: int, first: int, second_at: int, second: int) -> int:
    if first & _HAN:
        return _run(splitter, text, second_at, _HAN)
    has_prefix = first & _PREFIX != 0
    if not (second if has_prefix else first) & (_UPPER | _LOWER):
        return at
    return _contraction(splitter, text, _cased_letters(splitter, text, second_at if has_prefix else at))


@inline
def _is_ascii_letter(byte: int) -> bool:
    return 0x61 <= byte | 0x20 <= 0x7A


@inline
def _deepseek_word(splitter: Splitter, text: Bytes, at: int, first: int, second_at: int, second: int) -> int:
    letter, unmatched = _LETTER | first & _CJK, _UNMATCHED | first & _CJK
    if first & _ASCII_PUNCTUATION and _is_ascii_letter(text[u(second_at)]):
        while _is_ascii_letter(text[u(second_at)]):
            second_at += 1
        return second_at
    if first & _LETTER or (first & _PREFIX and second & (_LETTER | _CJK) == letter):
        return _run(splitter, text, second_at, letter)
    # What the pattern does not match is a word too, up to a character that is the prefix of letters.
    while first & (_UNMATCHED | _CJK) == unmatched and second & (_LETTER | _CJK) != letter:
        at = second_at
        first, second_at = _class_at(splitter, text, at)
        second = _class_at(splitter, text, second_at)[0]
    return at


@inline
def _word_end(splitter: Splitter, text: Bytes, at: int) -> int:
    first, second_at = _class_at(splitter, text, at)
    second = _class_at(splitter, text, second_at)[0]
    if splitter.shape == Shape.GPT2.value:
        return _gpt2_word(splitter, text, at, first, second_at, second)
    if splitter.shape == Shape.LLAMA3.value:
        end = _llama3_word(splitter, text, at, first, second_at, second)
    elif splitter.shape == Shape.O200K.value:
        end = _o200k_word(splitter, text, at, first, second_at, second)
    else:
        end = _deepseek_word(splitter, text, at, first, second_at, second)
    return end if end > at else _word_without_letters(splitter, text, at, first, second_at, second)


@inline
def _masks(splitter: Splitter, text: Bytes, at: int) -> tuple[int, int]:
    """A bit for each of 64 bytes: those of the common letters, and those before which such a word must end."""
    upper = bytes_below(text, at, 0x5B) & ~bytes_below(text, at, 0x41)
    letters = bytes_below(text, at, 0x7B) & ~bytes_below(text, at, 0x61)
    if splitter.shape != Shape.O200K.value:
        letters |= upper
    # The lead bytes of U+AC00 to U+D77F.
    hangul = bytes_below(text, at, 0xED) & ~bytes_below(text, at, 0xEB)
    hangul |= bytes_equal(text, at, 0xEA) & ~bytes_below(text, at + 1, 0xB0)
    hangul |= bytes_equal(text, at, 0xED) & bytes_below(text, at + 1, 0x9E)
    ends = bytes_below(text, at, 0x80) & ~upper & ~bytes_equal(text, at, _APOSTROPHE)
    return letters | hangul | hangul << 1 | hangul << 2, ends


@step
def split_by_pattern(splitter: Splitter, text: Bytes, at: int, cuts: Int64s) -> int:
    """Cut a window of words from `at` on, and return their number."""
    size, count = len(text) - PADDING_BYTES, 0
    cuts[0] = at
    while count < WORDS and at < size:
        letters, ends = _masks(splitter, text, at)
        spaces = bytes_equal(text, at, SPACE)
        stops = (bytes_equal(text, at, _COMMA) | bytes_equal(text, at, _FULL_STOP)) & spaces >> 1
        common = letters | stops | (spaces & ((letters | stops) >> 1))
        reach = trailing_zeros(~common | 1 << LANES - 1)  # Up to here, all words are of the common kinds.
        # A cut follows each run of letters and each stop, up to `reach`.
        found = (((letters << 1) & ~letters & ends) | (stops << 1)) & ((2 << reach) - 1)
        first, count = count, count + count_ones(found)
        last = at + LANES - 1 - leading_zeros(found | 1)
        while True:  # Some cuts too many cost less than a mispredicted end of the loop.
            for k in range(1, _CUTS_AT_ONCE + 1):
                cuts[u(first + k)], found = at + trailing_zeros(found), found & found - 1
            first += _CUTS_AT_ONCE
            if not found:
                break
        if (reach < LANES - 1) | (last == at):  # The next word is of another kind, or longer than the masks.
            count, last = count + 1, _word_end(splitter, text, last)
            cuts[u(count)] = last
        at = last
    return count
