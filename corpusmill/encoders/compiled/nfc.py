"""Unicode normalisation (NFC or NFKC) as a pass, limited to the characters that the tokenizers library knows.

A character's decomposition and combining class never change, so Python's serve for those.
"""

import unicodedata
from functools import cache, partial
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np
from numpy import uint64 as u

from corpusmill.encoders.compiled import unicode
from corpusmill.encoders.compiled.rewriting import Pass, fallback_pass
from corpusmill.encoders.compiled.stream import (
    FALLBACK,
    FULL,
    PADDING_BYTES,
    Bytes,
    Int32s,
    Int64s,
    copy,
    decode,
    i64,
    lacks_room,
    next_stop,
    previous,
    put,
    stop_table,
)
from corpusmill.native.jit import inline, kernel

# An entry of `_Forms.entries`: the combining class, two flags, and where the decomposition begins.
_CLASS, _JOINS, _CHANGES, _PARTS_AT = 0xFF, 0x100, 0x200, 10
_LONGEST_RUN = 1024  # Sorting a run of marks is quadratic, so a longer one is left to the reference.
# tokenizers 0.2x composes by Unicode 9, and 1.x by a later one. They differ on the marks that were added
# since, and on five scripts with new compositions, so a document with one of these is left to the reference.
_NEWER = """
    7FD 897-89F 8CA-8D3 9FE C3C D3B-D3C EBA 1715 1ABF-1AFF 1DF6-1DFA A82C 10D24-10D27 10D69-10D6D 10EAB-10EAC
    10EFA-10EFF 10F46-10F50 10F82-10F85 11070 1133B 1145E 11839-1183A 119E0 11A34 11A47 11A99 11D42-11D45 11D97
    11F41-11F42 16FF0-16FF1 1E08F 1E130-1E136 1E2AE 1E2EC-1E2EF 1E4EC-1E4EF 1E5EE-1E5EF 1E6E3-1E6F5
    105C0-105FF 11380-113FF 11900-1195F 16100-1613F 16D40-16D7F
"""
# NFKC is applied to the characters of Unicode 3.2. Later ones that it changes, as these, go to the reference.
_NEWEST_COMPATIBLE = "A7F1 1CCD6-1CCF9 1E030-1E06D"
_COMPATIBLE = (
    "A0-33FF A69C-AB69 FB00-FFEE 10781-107BA 1D400-1D7FF 1EE00-1F251 1FBF0-1FBF9"  # Where the others lie.
)
_LONGEST_PARTS = 18
_LEADS, _VOWELS, _TAILS, _SYLLABLES = 0x1100, 0x1161, 0x11A7, 0xAC00  # Hangul composes by arithmetic.


class _Forms(NamedTuple):
    stops: Bytes
    entries: Int32s  # By code point.
    parts: Int32s  # Decompositions, each ended by 0.
    pairs: Int64s  # In order: the first character, the second and what they compose to, 21 bits each.


def nfc_passes(*, compatibility: bool = False) -> list[Pass]:
    """With `compatibility`, NFKC."""
    newer, folded = unicode.parse_ranges(_NEWER), []
    if compatibility:
        points = chain.from_iterable(unicode.parse_ranges(_COMPATIBLE))
        folded = [point for point in points if _decomposed("NFKD", point) != _decomposed("NFD", point)]
        newer += unicode.parse_ranges(_NEWEST_COMPATIBLE)
        newer += [range(at, at + 1) for at in folded if unicodedata.ucd_3_2_0.category(chr(at)) == "Cn"]
    return [fallback_pass(newer), partial(_compose_pass, _forms(tuple(folded)))]


def _decomposed(form: Literal["NFD", "NFKD"], point: int) -> str:
    return unicodedata.normalize(form, chr(point))


def _compose_pass(forms: _Forms, source: Bytes, target: Bytes) -> int:
    return _compose_stream(forms, source, target, np.empty(_LONGEST_RUN + _LONGEST_PARTS, np.int64))


@cache
def _forms(folded: tuple[int, ...]) -> _Forms:
    """`folded` are the characters that are replaced by their compatibility decomposition."""
    entries, parts, pairs = np.zeros(unicode.POINTS, np.int32), [0], []
    decomposed = {point: _decomposed("NFD", point) for point in unicode.points("decomposing")}
    joining = {*range(_VOWELS, _VOWELS + 21), *range(_TAILS + 1, _TAILS + 28), *unicode.points("combining")}
    changing = [point for point in decomposed if not unicodedata.is_normalized("NFC", chr(point))]
    for point in decomposed.keys() - changing:
        first, second = (int(part, 16) for part in unicodedata.decomposition(chr(point)).split())
        pairs.append(first << 42 | second << 21 | point)
        joining.add(second)
    decomposed |= {point: _decomposed("NFKD", point) for point in folded}
    changing += folded
    joining |= {point for point, text in decomposed.items() if ord(text[0]) in joining}
    for point, text in decomposed.items():
        entries[point] = len(parts) << _PARTS_AT
        parts += [*map(ord, text), 0]
    entries[changing] |= _CHANGES
    for point in joining:
        entries[point] |= _JOINS | unicodedata.combining(chr(point))
    stops = stop_table(chr(point).encode() for point in (*joining, *changing))
    return _Forms(stops, entries, np.array(parts, np.int32), np.array(sorted(pairs), np.int64))


@inline
def _insert(forms: _Forms, run: Int64s, count: int, point: int) -> int:
    """Add a character to the run, before any marks of a higher class."""
    order, at = forms.entries[u(point)] & _CLASS, count
    while order and at and forms.entries[u(run[u(at - 1)])] & _CLASS > order:
        run[u(at)] = run[u(at - 1)]
        at -= 1
    run[u(at)] = point
    return count + 1


@inline
def _composite(forms: _Forms, first: int, second: int) -> int:
    """What two characters compose to, or 0."""
    if 0 <= first - _LEADS < 19 and 0 <= second - _VOWELS < 21:
        return _SYLLABLES + ((first - _LEADS) * 21 + second - _VOWELS) * 28
    if 0 <= first - _SYLLABLES < 11172 and (first - _SYLLABLES) % 28 == 0 and 0 < second - _TAILS < 28:
        return first + second - _TAILS
    key, low, high = first << 21 | second, 0, len(forms.pairs) - 1
    while low < high:
        middle = (low + high) >> 1
        if forms.pairs[u(middle)] >> 21 < key:
            low = middle + 1
        else:
            high = middle
    pair: int = forms.pairs[u(low)]
    return pair & 0x1FFFFF if pair >> 21 == key else 0


@inline
def _compose_run(forms: _Forms, run: Int64s, count: int) -> int:
    """Compose a decomposed run in place, and return its new length."""
    kept, starter, last_order = 0, -1, 0
    for i in range(count):
        point = run[u(i)]
        order = forms.entries[u(point)] & _CLASS
        if starter >= 0 and (starter == kept - 1 or last_order < order):
            composite = _composite(forms, run[u(starter)], point)
            if composite:
                run[u(starter)] = composite
                continue
        if order == 0:
            starter = kept
        run[u(kept)], last_order, kept = point, order, kept + 1
    return kept


@kernel
def _compose_stream(forms: _Forms, source: Bytes, target: Bytes, run: Int64s) -> int:
    at = to = i64(0)
    size = len(source) - PADDING_BYTES
    while at < size:
        if lacks_room(target, to, source, at, i64(4 * len(run) + 64)):
            return FULL
        stop = next_stop(source, at, forms.stops)
        if stop > at and forms.entries[u(decode(source, stop)[0])] & _JOINS:
            stop = previous(source, stop, at)
        to = copy(target, to, source, at, stop)
        count, (point, after) = i64(0), decode(source, stop)
        while True:
            part = forms.entries[u(point)] >> _PARTS_AT
            if part == 0:
                count = _insert(forms, run, count, point)
            while forms.parts[u(part)]:
                count, part = _insert(forms, run, count, i64(forms.parts[u(part)])), part + 1
            at = after
            point, after = decode(source, at)
            if count >= _LONGEST_RUN or not forms.entries[u(point)] & _JOINS:
                break
        if count >= _LONGEST_RUN:
            to = put(target, to, FALLBACK)
            continue
        for i in range(_compose_run(forms, run, count)):
            to = put(target, to, run[u(i)])
    return to
