"""Compiled loops that find and type the values that a condition names.

The text's own scanner decides which lines are malformed, so grammar is not checked again here. Strings are
passed by looking only for quotes, 64 bytes at a time, which makes this second pass cheap. The line feed that
ends each line stops every loop, and up to 64 bytes past it may be touched.
"""

from typing import NamedTuple

from corpusmill.arrow import Bytes, Positions
from corpusmill.native.intrinsics import LANES, bytes_equal, trailing_zeros
from corpusmill.native.jit import inline, kernel, step
from corpusmill.readers.json.kernels import (
    BACKSLASH,
    CLOSE_ARRAY,
    CLOSE_OBJECT,
    COLON,
    COMMA,
    DOT,
    LETTER_E,
    LF,
    MINUS,
    NINE,
    OPEN_ARRAY,
    OPEN_OBJECT,
    PLUS,
    QUOTE,
    SPACE,
    UNSURE,
    ZERO,
    copy_string,
    past_space,
)

MISSING, STRING, BARE, STRINGS, NESTED = range(5)  # JSON values. Bare ones are numbers, true, false and null.
WORD, INTEGER, LONG_INTEGER, FLOAT = range(4)  # Spellings.
ROOT = NOWHERE = -1
_CAPITAL_A, _CAPITAL_Z = b"AZ"


class Tree(NamedTuple):
    """The keys to look for. Each is followed by those inside it."""

    names: Bytes  # End to end.
    name_bounds: Positions
    parents: Positions
    stops: Positions  # For each key, the first later one that is not inside it.


@inline
def _lower(byte: int) -> int:
    return byte | 0x20 if _CAPITAL_A <= byte <= _CAPITAL_Z else byte


@step
def _past_string(data: Bytes, at: int) -> int:
    at += 1
    while True:
        run: int = trailing_zeros(bytes_equal(data, at, QUOTE) | bytes_equal(data, at, LF))
        at += run
        if run < LANES:
            if data[at] == LF:
                return at
            escapes = 0
            while data[at - 1 - escapes] == BACKSLASH:
                escapes += 1
            at += 1
            if escapes % 2 == 0:
                return at


@step
def _past_value(data: Bytes, at: int) -> int:
    depth = 0
    while data[at] != LF:
        closes = data[at] == CLOSE_OBJECT or data[at] == CLOSE_ARRAY
        if depth == 0 and (closes or data[at] == COMMA or data[at] <= SPACE):
            break
        depth += -1 if closes else 1 if data[at] == OPEN_OBJECT or data[at] == OPEN_ARRAY else 0
        at = _past_string(data, at) if data[at] == QUOTE else at + 1
    return at


@step
def _likeness(key: Bytes, size: int, tree: Tree, node: int) -> int:
    """2 if the key is the node's name, 1 if it is but for case, else 0."""
    start, likeness = tree.name_bounds[node], 2
    if tree.name_bounds[node + 1] - start != size:
        return 0
    for at in range(size):
        if key[at] != tree.names[start + at]:
            if _lower(key[at]) != _lower(tree.names[start + at]):
                return 0
            likeness = 1
    return likeness


@kernel
def find_values(
    data: Bytes, starts: Positions, tree: Tree, key: Bytes, best: Bytes, found: Positions
) -> None:
    """Note in `found[node, line]` where each key's value starts. `key` and `best` are room to work in."""
    nodes = len(tree.parents)
    for line in range(len(starts)):
        at, parent = starts[line], ROOT
        for node in range(nodes):
            found[node, line], best[node] = NOWHERE, 1
        while data[at] != OPEN_OBJECT and data[at] != QUOTE and data[at] != LF:
            at += 1
        if data[at] != OPEN_OBJECT:
            continue
        while data[at] != LF:
            if data[at] != QUOTE:
                if data[at] == CLOSE_OBJECT and parent != ROOT:
                    parent = tree.parents[parent]
                at += 1
                continue
            at, size = copy_string(data, at, key, 0)
            if at == UNSURE or data[past_space(data, at)] != COLON:
                break
            at, is_entered = past_space(data, past_space(data, at) + 1), False
            for node in range(nodes):
                likeness = _likeness(key, size, tree, node) if tree.parents[node] == parent else 0
                if likeness >= best[node] and not is_entered:  # Of equal keys, the last wins.
                    found[node, line], best[node] = at, likeness
                    for inner in range(node + 1, tree.stops[node]):
                        found[inner, line], best[inner] = NOWHERE, 1
                    if tree.stops[node] > node + 1 and data[at] == OPEN_OBJECT:
                        parent, is_entered = node, True
                        break
            at = at + 1 if is_entered else _past_value(data, at)


@kernel
def copy_values(
    data: Bytes, found: Positions, out: Bytes, bounds: Positions, firsts: Positions, kinds: Bytes
) -> None:
    """Copy each value as one item, or a list of strings as an item each. Strings are unescaped.

    `bounds` parts the items in `out`, and `firsts` gives each value's first item.
    """
    count = 0
    for line in range(len(found)):
        start, kind, first = found[line], MISSING, count
        if start != NOWHERE:
            is_list = data[start] == OPEN_ARRAY
            kind = NESTED if is_list or data[start] == OPEN_OBJECT else BARE
            at = past_space(data, start + 1) if is_list else start
            while data[at] == QUOTE:
                at, bounds[count + 1] = copy_string(data, at, out, bounds[count])
                if at == UNSURE:
                    break
                at, count = past_space(data, at), count + 1
                if not is_list or data[at] == CLOSE_ARRAY:
                    kind = STRINGS if is_list else STRING
                if not is_list or data[at] != COMMA:
                    break
                at = past_space(data, at + 1)
            if kind in (BARE, NESTED):
                size = _past_value(data, start) - start
                for at in range(size):
                    out[bounds[first] + at] = data[start + at]
                bounds[first + 1], count = bounds[first] + size, first + 1
        kinds[line], firsts[line + 1] = kind, count


@inline
def _count_digits(data: Bytes, at: int, stop: int) -> int:
    count = 0
    while at + count < stop and ZERO <= data[at + count] <= NINE:
        count += 1
    return count


@inline
def _past_sign(data: Bytes, at: int, stop: int) -> int:
    return at + 1 if at < stop and (data[at] == MINUS or data[at] == PLUS) else at


@kernel
def tell_numbers(data: Bytes, bounds: Positions, spellings: Bytes) -> None:
    """Note how each string is spelled. An integer is long if 64 bits may not hold it, but 128 do."""
    for item in range(len(spellings)):
        start, stop = bounds[item], bounds[item + 1]
        at = _past_sign(data, start, stop)
        digits = _count_digits(data, at, stop)
        at += digits
        if digits and at == stop and digits <= 38 and data[start] != PLUS:
            spellings[item] = INTEGER if digits <= 18 else LONG_INTEGER
            continue
        if at < stop and data[at] == DOT:
            decimals = _count_digits(data, at + 1, stop)
            at, digits = at + 1 + decimals, digits + decimals
        if digits and at < stop and data[at] | 0x20 == LETTER_E:
            at = _past_sign(data, at + 1, stop)
            digits = _count_digits(data, at, stop)
            at += digits
        spellings[item] = FLOAT if digits and at == stop else WORD
