"""SentencePiece's normaliser, from UTF-8 to code points.

Most words hold no character that a rule can end in, so `decode_plain` is tried first.
"""

from numpy import uint64 as u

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
    Bytes,
    Model,
    Numbers,
)
from corpusmill.native.intrinsics import load64
from corpusmill.native.jit import inline, step

FAILED = -1
_MOST_RULES, _MOST_USER_PIECES = 32, 64  # SentencePiece looks at no more nested matches than these.


@inline
def _decode(text: Bytes, at: int) -> tuple[int, int]:
    """The code point at `text[at]`, and where the next begins."""
    bits = load64(text, at)
    if bits & 0x80 == 0:
        return bits & 0x7F, at + 1
    if bits & 0xF0 == 0xE0:
        return (bits & 0x0F) << 12 | (bits >> 2) & 0xFC0 | (bits >> 16) & 0x3F, at + 3
    if bits & 0x20 == 0:
        return (bits & 0x1F) << 6 | (bits >> 8) & 0x3F, at + 2
    return (bits & 7) << 18 | (bits << 4) & 0x3F000 | (bits >> 10) & 0xFC0 | (bits >> 24) & 0x3F, at + 4


@inline
def decode_plain(model: Model, text: Bytes, start: int, stop: int, points: Numbers, count: int) -> int:
    """Append a word that is already normal, and return the new count; or FAILED if it may not be."""
    if start == stop or count + 1 + stop - start > len(points):
        return FAILED
    points[u(count)] = model.space
    flags = 0
    while start < stop:
        count += 1
        point, start = _decode(text, start)
        points[u(count)] = point
        flags |= model.symbols[u(point)]
    return FAILED if flags & MAPPED else count + 1


@inline
def _user_piece_end(model: Model, text: Bytes, at: int, stop: int) -> int:
    """Where the longest user-defined piece at `text[at]` ends, or 0."""
    end = matches = base = 0
    node = NO_NODE
    while at < stop and matches < _MOST_USER_PIECES:
        point, at = _decode(text, at)
        child = base + (model.symbols[u(point)] & SYMBOL)
        link, edge = model.trie[u(child * NODE + LINK)], model.trie[u(child * NODE + EDGE)]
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
def _longest_rule(model: Model, text: Bytes, at: int, stop: int) -> tuple[int, int]:
    """Where the longest rule at `text[at]` ends (or 0), and where its replacement begins."""
    end = replacement = matches = 0
    state = _offset(model.rules[0])
    while at < stop and matches < _MOST_RULES:
        state ^= text[u(at)]
        unit = model.rules[u(state)]
        if unit & 0x800000FF != text[u(at)]:
            break
        state ^= _offset(unit)
        at += 1
        if unit & 0x100:
            end, replacement, matches = at, model.rules[u(state)] & 0x7FFFFFFF, matches + 1
    return end, replacement


@step
def normalise(model: Model, text: Bytes, start: int, stop: int, points: Numbers, count: int) -> int:
    """Append a word, or a whole document if the model is not wordwise. Returns the count, or FAILED if full."""
    first, after_space, blank = count, model.squeeze, model.squeeze
    if count + 2 > len(points):
        return FAILED
    if model.dummy_prefix:
        points[count] = model.space
        count += 1
    while start < stop:
        source, at = text, start
        start = end = _user_piece_end(model, text, at, stop) if len(model.user_defined) else 0
        if end == 0 and len(model.rules):
            start, replacement = _longest_rule(model, text, at, stop)
            if start:
                source, at, end = model.replacements, replacement, replacement
                while source[u(end)]:
                    end += 1
        if start == 0:
            start = end = _decode(text, at)[1]
        if count + end - at + 1 > len(points):
            return FAILED
        blank = blank and end - at == 1 and source[u(at)] == 0x20
        while after_space and at < end and source[u(at)] == 0x20:
            at += 1
        while at < end:
            point, at = _decode(source, at)
            points[u(count)] = model.space if point == 0x20 else point
            count += 1
            after_space = model.squeeze and point == 0x20
    if model.wordwise:
        return count - after_space  # The next word brings that space.
    while model.squeeze and count > first and points[count - 1] == model.space:
        count -= 1
    if model.dummy_suffix and not blank:
        points[count] = model.space
        count += 1
    return count
