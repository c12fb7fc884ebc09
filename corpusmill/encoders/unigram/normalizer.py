"""A Unigram model's character map, as each reference library applies it.

SentencePiece takes the longest rule at each place (`normalize`). Most words hold no character that a rule
can end in, so `decode_plain` is tried first.

The tokenizers library goes by graphemes (`charmap_pass`). One of under six bytes is replaced whole, by the
shortest rule that it begins with. In any other, each character is replaced by itself.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy import uint64 as u

from corpusmill.encoders.compiled import unicode
from corpusmill.encoders.compiled.rewriting import Pass
from corpusmill.encoders.compiled.stream import (
    FALLBACK,
    FULL,
    MARKER,
    PADDING_BYTES,
    SPACE,
    Bytes,
    Int32s,
    copy,
    decode,
    i64,
    lacks_room,
    next_stop,
    previous,
    put,
    stop_table,
)
from corpusmill.encoders.unigram.model import (
    BASE_AT,
    EDGE,
    ID,
    LENGTH_BITS,
    LINK,
    MAPPED,
    NO_EDGE,
    NO_NODE,
    NODE,
    SIEVE_BITS,
    SYMBOL,
    Model,
    Units,
    parse_charmap,
    rule_endings,
)
from corpusmill.native.intrinsics import load64
from corpusmill.native.jit import inline, kernel, step

FAILED = -1
ROOM = 128  # The bytes that a target needs beyond the normalised text.
_MOST_RULES, _MOST_USER_PIECES = 32, 64  # SentencePiece looks at no more nested matches than these.
_EXTENDING, _PREPENDED, _CONTROL = 1, 2, 3
_CRLF = 0x0A0D
_WHOLE_GRAPHEME_BYTES = 6


@inline
def decode_plain(model: Model, text: Bytes, start: int, stop: int, points: Int32s, count: int) -> int:
    """Append a word that is already normal, and return the new count; or FAILED if it may not be."""
    if start == stop or count + 1 + stop - start > len(points):
        return FAILED
    points[u(count)] = model.pieces.space
    flags = 0
    while start < stop:
        count += 1
        point, start = decode(text, start)
        points[u(count)] = point
        flags |= model.pieces.symbols[u(point)]
    return FAILED if flags & MAPPED else count + 1


@inline
def _user_piece_end(model: Model, text: Bytes, at: int, stop: int) -> int:
    """Where the longest user-defined piece at `text[at]` ends, or 0."""
    end = matches = base = 0
    node = NO_NODE
    while at < stop and matches < _MOST_USER_PIECES:
        point, at = decode(text, at)
        child = base + (model.pieces.symbols[u(point)] & SYMBOL)
        link, edge = model.pieces.trie[u(child * NODE + LINK)], model.pieces.trie[u(child * NODE + EDGE)]
        if link >> SIEVE_BITS & NO_NODE != node:
            break
        node, base = child, link >> BASE_AT
        if edge != NO_EDGE and model.user_defined[u(edge >> LENGTH_BITS & ID)]:
            end, matches = at, matches + 1
        if base == 0:
            break
    return end


@inline
def _offset(unit: int) -> int:
    return (unit >> 10) << ((unit & 0x200) >> 6)


@inline
def _first_state(rules: Units) -> int:
    return _offset(i64(rules[0]))


@inline
def _follow_rule(rules: Units, state: int, byte: int) -> tuple[int, bool]:
    """The character map's state after a byte, or -1, and whether a rule ends there."""
    unit = i64(rules[u(state ^ byte)])
    if unit & 0x800000FF != byte:
        return -1, False
    return state ^ byte ^ _offset(unit), unit & 0x100 != 0


@inline
def _longest_rule(rules: Units, text: Bytes, at: int, stop: int) -> tuple[int, int]:
    """Where the longest rule at `text[at]` ends (or 0), and where its replacement begins."""
    end = replacement = matches = 0
    state = _first_state(rules)
    while at < stop and matches < _MOST_RULES and state >= 0:
        state, ends = _follow_rule(rules, state, i64(text[u(at)]))
        at += 1
        if ends:
            end, replacement, matches = at, rules[u(state)] & 0x7FFFFFFF, matches + 1
    return end, replacement


@inline
def _is_plain(model: Model, text: Bytes, start: int, stop: int) -> bool:
    while start < stop:
        point, start = decode(text, start)
        if model.pieces.symbols[u(point)] & MAPPED:
            return False
    return True


@step
def normalize(model: Model, text: Bytes, start: int, stop: int, target: Bytes) -> int:
    """Write a word, or a whole document if the model is not wordwise, with a space for the model's own.

    Returns its size, or FAILED if the target is too short.
    """
    after_space = blank = model.squeeze
    target[0], size = SPACE, i64(model.dummy_prefix)
    if stop - start + ROOM > len(target):
        return FAILED
    if model.wordwise and start < stop and _is_plain(model, text, start, stop):
        return copy(target, size, text, start, stop)
    while start < stop:
        source, at = text, start
        start = end = _user_piece_end(model, text, at, stop) if len(model.user_defined) else 0
        if end == 0 and len(model.rules):
            start, replacement = _longest_rule(model.rules, text, at, stop)
            if start:
                source, at, end = model.replacements, replacement, replacement
                while source[u(end)]:
                    end += 1
        if start == 0:
            start = end = decode(text, at)[1]
        if size + end - at + ROOM > len(target):
            return FAILED
        blank = blank and end - at == 1 and source[u(at)] == SPACE
        while after_space and at < end and source[u(at)] == SPACE:
            at += 1
        while at < end:
            point, at = decode(source, at)
            size = put(target, size, SPACE if point == model.pieces.space else point)
            after_space = model.squeeze and point == SPACE
    if model.wordwise:
        return size - after_space  # The next word brings that space.
    while model.squeeze and size > 0 and target[size - 1] == SPACE:
        size -= 1
    return put(target, size, SPACE) if model.dummy_suffix and not blank else size


class _Map(NamedTuple):
    stops: Bytes
    kinds: Bytes  # By code point.
    rules: Units
    replacements: Bytes
    longest: int  # Of the replacements.


def charmap_pass(charmap: bytes) -> Pass:
    rules, replacements = parse_charmap(charmap)
    values = {
        "grapheme_extending": _EXTENDING,
        "grapheme_prepended": _PREPENDED,
        "grapheme_control": _CONTROL,
    }
    kinds = unicode.class_table(values, np.uint8)
    kinds[MARKER:] = _CONTROL
    # A rule of several characters can match only if the last extends a grapheme, or is the line feed.
    joining = [*unicode.points("grapheme_extending"), *unicode.points("grapheme_prepended"), 0x0D]
    stops = stop_table(chr(point).encode() for point in (*rule_endings(rules)[0].tolist(), *joining))
    longest = int(np.diff(np.flatnonzero(replacements == 0), prepend=-1).max())
    return partial(_map_graphemes, _Map(stops, kinds, rules, replacements, longest))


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
    state = _first_state(rules)
    while at < stop and state >= 0:
        state, ends = _follow_rule(rules, state, i64(text[u(at)]))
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
def _map_graphemes(charmap: _Map, source: Bytes, target: Bytes) -> int:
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
            if at < end < start + _WHOLE_GRAPHEME_BYTES:
                found = _shortest_rule(charmap.rules, source, start, end)
            if found >= 0:
                at = end
                if _has_further_rules(charmap.kinds, source, start, point):
                    to = put(target, to, FALLBACK)
        if found < 0:
            found = _shortest_rule(charmap.rules, source, start, at)
        to = (
            put(target, to, point) if found < 0 else _put_replacement(target, to, charmap.replacements, found)
        )
    return to
