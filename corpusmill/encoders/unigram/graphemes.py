"""A character map as the tokenizers library applies it, which is not as SentencePiece does.

It goes by graphemes. One of under six bytes is replaced whole, by the shortest rule that it begins with.
In any other, each character is replaced by itself.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy import uint64 as u

from corpusmill.encoders.compiled import unicode
from corpusmill.encoders.compiled.rewriting import Pass
from corpusmill.encoders.compiled.stream import (
    DEFER,
    FULL,
    MARKER,
    PADDING_BYTES,
    Bytes,
    copy,
    decode,
    i64,
    lacks_room,
    next_stop,
    previous,
    put,
    stop_table,
)
from corpusmill.encoders.unigram.charmap import Units, split_map, survey
from corpusmill.encoders.unigram.normalise import first_state, follow_rule
from corpusmill.native.intrinsics import load64
from corpusmill.native.jit import inline, kernel

_EXTENDING, _PREPENDED, _CONTROL = 1, 2, 3
_CRLF = 0x0A0D
_SHORT = 6


class _Map(NamedTuple):
    stops: Bytes
    kinds: Bytes  # By code point.
    rules: Units
    replacements: Bytes
    longest: int  # Of the replacements.


def mapping(charmap: bytes) -> Pass:
    rules, replacements = split_map(charmap)
    values = {
        "grapheme_extending": _EXTENDING,
        "grapheme_prepended": _PREPENDED,
        "grapheme_control": _CONTROL,
    }
    kinds = unicode.class_table(values, np.uint8)
    kinds[MARKER:] = _CONTROL
    # A rule of several characters can match only if the last extends a grapheme, or is the line feed.
    joining = [*unicode.points("grapheme_extending"), *unicode.points("grapheme_prepended"), 0x0D]
    stops = stop_table(chr(point).encode() for point in (*survey(rules)[0].tolist(), *joining))
    longest = int(np.diff(np.flatnonzero(replacements == 0), prepend=-1).max())
    return partial(_apply, _Map(stops, kinds, rules, replacements, longest))


@inline
def _grapheme_end(kinds: Bytes, text: Bytes, start: int) -> int:
    point, at = decode(text, start)
    if kinds[u(point)] == _CONTROL:
        return at + 1 if load64(text, start) & 0xFFFF == _CRLF else at
    while True:
        following, after = decode(text, at)
        kind = kinds[u(following)]
        if kind != _EXTENDING and (kinds[u(point)] != _PREPENDED or kind == _CONTROL):
            return at
        point, at = following, after


@inline
def _has_further_rules(kinds: Bytes, text: Bytes, start: int, point: int) -> bool:
    """Whether the rules for Hangul, Indic conjuncts or emoji may join this character to a neighbour."""
    if point == 0xA9 or point == 0xAE or 0x1100 <= point < 0x1200 or 0xA960 <= point < 0xD800:
        return True
    if point < 0x900 or start == 0:
        return False
    return bool(kinds[u(decode(text, previous(text, start, i64(0)))[0])] == _EXTENDING)


@inline
def _shortest_rule(rules: Units, text: Bytes, at: int, stop: int) -> int:
    """Where the replacement begins, or -1."""
    state = first_state(rules)
    while at < stop and state >= 0:
        state, ends = follow_rule(rules, state, i64(text[u(at)]))
        if ends:
            return i64(rules[u(state)] & 0x7FFFFFFF)
        at += 1
    return -1


@inline
def _put_replacement(target: Bytes, to: int, replacements: Bytes, at: int) -> int:
    while replacements[u(at)]:
        target[u(to)] = replacements[u(at)]
        to, at = to + 1, at + 1
    return to


@kernel
def _apply(charmap: _Map, source: Bytes, target: Bytes) -> int:
    at = to = end = i64(0)  # Up to `end`, the characters of a grapheme are replaced one by one.
    while at < len(source) - PADDING_BYTES:
        if lacks_room(target, to, source, at, charmap.longest + 8):
            return FULL
        start = at
        if at >= end:
            start = next_stop(source, at, charmap.stops)
            if start > at and charmap.kinds[u(decode(source, start)[0])] == _EXTENDING:
                start = previous(source, start, at)
            to = copy(target, to, source, at, start)
        point, at = decode(source, start)
        found = -1
        if start >= end:
            end = _grapheme_end(charmap.kinds, source, start)
            if at < end < start + _SHORT:
                found = _shortest_rule(charmap.rules, source, start, end)
            if found >= 0:
                at = end
                if _has_further_rules(charmap.kinds, source, start, point):
                    to = put(target, to, DEFER)
        if found < 0:
            found = _shortest_rule(charmap.rules, source, start, at)
        to = (
            put(target, to, point) if found < 0 else _put_replacement(target, to, charmap.replacements, found)
        )
    return to
