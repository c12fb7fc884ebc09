"""SentencePiece's normaliser.

Most words hold no character that a rule can end in, so `decode_plain` is tried first.
"""

from numpy import uint64 as u

from corpusmill.encoders.compiled.stream import SPACE, Bytes, Narrow, copy, decode, i64, put
from corpusmill.encoders.unigram.charmap import Units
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
)
from corpusmill.native.jit import inline, step

FAILED = -1
ROOM = 128  # The bytes that a target needs beyond the normalised text.
_MOST_RULES, _MOST_USER_PIECES = 32, 64  # SentencePiece looks at no more nested matches than these.


@inline
def decode_plain(model: Model, text: Bytes, start: int, stop: int, points: Narrow, count: int) -> int:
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
def first_state(rules: Units) -> int:
    return _offset(i64(rules[0]))


@inline
def follow_rule(rules: Units, state: int, byte: int) -> tuple[int, bool]:
    """The character map's state after a byte, or -1, and whether a rule ends there."""
    unit = i64(rules[u(state ^ byte)])
    if unit & 0x800000FF != byte:
        return -1, False
    return state ^ byte ^ _offset(unit), unit & 0x100 != 0


@inline
def _longest_rule(rules: Units, text: Bytes, at: int, stop: int) -> tuple[int, int]:
    """Where the longest rule at `text[at]` ends (or 0), and where its replacement begins."""
    end = replacement = matches = 0
    state = first_state(rules)
    while at < stop and matches < _MOST_RULES and state >= 0:
        state, ends = follow_rule(rules, state, i64(text[u(at)]))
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
def normalise(model: Model, text: Bytes, start: int, stop: int, target: Bytes) -> int:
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
