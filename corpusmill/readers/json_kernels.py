"""Compiled loops over JSON. They may touch 64 bytes past the end of the text.

`extract_texts` checks each line's grammar and unescapes its text straight into an Arrow buffer.
Strings are copied 64 bytes at a time up to the next quote or backslash. Every string is copied,
and only the wanted ones are kept: one routine then serves keys, texts and the rest. It answers only
where it finds text and nothing odd, and is exactly as lenient as `json_values.parse`, which gets every
other line. The line feed that ends each line stops every loop.

`extract_fields` is the same scan, which also notes where the values of some keys lie. Numba compiles it
apart, so reading text alone pays nothing for it.
"""

from typing import NamedTuple

import numpy as np

from corpusmill.arrow import Bytes, Positions
from corpusmill.native.intrinsics import LANES, bytes_equal, copy64, load64, trailing_zeros
from corpusmill.native.jit import inline, kernel, step

TAB, LF, CR, SPACE, QUOTE, BACKSLASH, COMMA, COLON = b'\t\n\r "\\,:'
OPEN_OBJECT, CLOSE_OBJECT, OPEN_ARRAY, CLOSE_ARRAY = b"{}[]"
PLUS, MINUS, DOT, ZERO, NINE, LETTER_E, LETTER_N, LETTER_U = b"+-.09enu"
UNSURE = -1
DAMAGE = 0xFF
# A value's place is the count of the path's bytes that lead to it, or one of these.
ASIDE, WANTED = -1, -2
_TAKEN = 1 << 32  # Added to an object's place once one of its keys has led along the path.
ROOT, NOWHERE = -1, -2  # In place of a key's parent, or of a position.
MISSING, STRING, LITERAL, STRINGS, NESTED = range(5)  # The kinds of a field's values.
_CAPITAL_A, _CAPITAL_Z = b"AZ"

_ESCAPED = np.zeros(256, np.uint8)
_ESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_HEX = np.full(256, -1, np.int64)
_HEX[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]
_TRUE, _FALSE, _NULL, _NAN, _INFINITY = (
    int.from_bytes(word, "little") for word in (b"true", b"false", b"null", b"NaN", b"Infinity")
)


class Search(NamedTuple):
    """What to look for in each line, and room to note the objects and arrays that are open."""

    names: Bytes  # End to end.
    name_bounds: Positions
    is_path: bool  # There is one name, and its dots step into objects.
    takes_strings: bool  # A line that is a bare string is a document.
    closers: Bytes
    places: Positions


class Keys(NamedTuple):
    """The keys whose values are wanted, each followed by those inside it, and what one line has of them."""

    names: Bytes  # End to end.
    name_bounds: Positions
    parents: Positions
    stops: Positions  # For each key, the first later one that is not inside it.
    starts: Positions  # Of each key's value.
    ends: Positions  # Only of objects and arrays.
    likeness: Bytes  # Of the key that gave each value.
    opened: Positions  # The start of each object or array that is open.


@inline
def _past_space(data: Bytes, at: int) -> int:
    while data[at] == SPACE or data[at] == TAB or data[at] == CR:
        at += 1
    return at


@inline
def _past_digits(data: Bytes, at: int) -> int:
    start = at
    while ZERO <= data[at] <= NINE:
        at += 1
    return at if at > start else UNSURE


@inline
def _hex4(data: Bytes, at: int) -> int:
    """Negative unless all four are hexadecimal digits."""
    code: int = _HEX[data[at]] << 12 | _HEX[data[at + 1]] << 8 | _HEX[data[at + 2]] << 4 | _HEX[data[at + 3]]
    return code


@step
def _past_scalar(data: Bytes, at: int) -> int:
    word = load64(data, at)
    if word & 0xFFFFFFFF == _TRUE or word & 0xFFFFFFFF == _NULL:
        return at + 4
    if word & 0xFFFFFFFFFF == _FALSE:
        return at + 5
    if word & 0xFFFFFF == _NAN:
        return at + 3
    at += 1 if data[at] == MINUS else 0
    if load64(data, at) == _INFINITY:
        return at + 8
    at = at + 1 if data[at] == ZERO else _past_digits(data, at)
    if at != UNSURE and data[at] == DOT:
        at = _past_digits(data, at + 1)
    if at != UNSURE and data[at] | 0x20 == LETTER_E:
        at = _past_digits(data, at + (2 if data[at + 1] == PLUS or data[at + 1] == MINUS else 1))
    return at


@inline
def _put_character(out: Bytes, to: int, code: int) -> int:
    if code < 0x80 or 0xD800 <= code < 0xE000:
        out[to] = code if code < 0x80 else DAMAGE
        return to + 1
    more = 1 if code < 0x800 else 2 if code < 0x10000 else 3
    out[to] = (0xFF80 >> more | code >> 6 * more) & 0xFF
    code <<= 18 - 6 * more  # Three bytes are always written; those past the character do not count.
    out[to + 1] = 0x80 | code >> 12 & 0x3F
    out[to + 2] = 0x80 | code >> 6 & 0x3F
    out[to + 3] = 0x80 | code & 0x3F
    return to + more + 1


@step
def _copy_string(data: Bytes, at: int, out: Bytes, to: int) -> tuple[int, int]:
    """Unescape the string that opens at `at`. Gives the positions past it, in the data and the output."""
    at += 1
    while True:
        if data[at] != BACKSLASH:
            copy64(out, to, data, at)
            stops = bytes_equal(data, at, QUOTE) | bytes_equal(data, at, BACKSLASH)
            run = trailing_zeros(stops | bytes_equal(data, at, LF))
            at += run
            to += run
            if run < LANES and data[at] != BACKSLASH:
                return at + 1 if data[at] == QUOTE else UNSURE, to
        elif data[at + 1] == LETTER_U:
            code = _hex4(data, at + 2)
            if code < 0:
                return UNSURE, to
            at += 6
            if code >> 10 == 0x36 and data[at] == BACKSLASH and data[at + 1] == LETTER_U:
                low = _hex4(data, at + 2)
                if low >> 10 == 0x37:
                    code = 0x10000 + ((code & 0x3FF) << 10 | low & 0x3FF)
                    at += 6
            to = _put_character(out, to, code)
        else:
            out[to] = _ESCAPED[data[at + 1]]
            if out[to] == 0:
                return UNSURE, to
            at += 2
            to += 1


@step
def _rank(out: Bytes, start: int, stop: int, names: Bytes, name_bounds: Positions) -> int:
    """Which of the names the key in `out[start:stop]` is, or UNSURE."""
    for rank in range(len(name_bounds) - 1):
        at, name = start, name_bounds[rank]
        if name_bounds[rank + 1] - name == stop - start:
            while at < stop and out[at] == names[name + at - start]:
                at += 1
            if at == stop:
                return rank
    return UNSURE


@step
def _follow(out: Bytes, start: int, stop: int, path: Bytes, place: int) -> int:
    """The place of the value under the key `out[start:stop]`, in an object at `place`."""
    end = place + stop - start
    if end > len(path) or (end < len(path) and path[end] != DOT):
        return ASIDE
    is_one_step = True
    for at in range(stop - start):
        if out[start + at] != path[place + at]:
            return ASIDE
        is_one_step &= out[start + at] != DOT
    return WANTED if end == len(path) else end + 1 if is_one_step else ASIDE


@inline
def _lower(byte: int) -> int:
    return byte | 0x20 if _CAPITAL_A <= byte <= _CAPITAL_Z else byte


@inline
def _likeness(out: Bytes, start: int, stop: int, keys: Keys, key: int) -> int:
    """2 if `out[start:stop]` is the key's name, 1 if it is but for case, else 0."""
    name, likeness = keys.name_bounds[key], 2
    if keys.name_bounds[key + 1] - name != stop - start:
        return 0
    for at in range(stop - start):
        if out[start + at] != keys.names[name + at]:
            if _lower(out[start + at]) != _lower(keys.names[name + at]):
                return 0
            likeness = 1
    return likeness


@inline
def _forget(keys: Keys, first: int, stop: int) -> None:
    for key in range(first, stop):
        keys.starts[key], keys.ends[key], keys.likeness[key] = NOWHERE, NOWHERE, 1


@inline
def _note_start(out: Bytes, start: int, stop: int, keys: Keys, depth: int, value: int) -> None:
    """Note where the value starts, if the key `out[start:stop]` is a wanted one. Of equal keys, the last wins."""
    for key in range(len(keys.parents)):
        parent = keys.parents[key]
        if depth == 1 if parent == ROOT else keys.starts[parent] == keys.opened[depth - 1]:
            likeness = _likeness(out, start, stop, keys, key)
            if likeness >= keys.likeness[key]:
                _forget(keys, key, keys.stops[key])
                keys.starts[key], keys.likeness[key] = value, likeness


@inline
def _note_end(keys: Keys, depth: int, end: int) -> None:
    for key in range(len(keys.parents)):
        if keys.starts[key] == keys.opened[depth]:
            keys.ends[key] = end


@step
def _copy_text(data: Bytes, at: int, search: Search, out: Bytes, start: int, keys: Keys | None) -> int:
    """Copy one line's text to `out[start:]` and give its end; `start` if it is not sure of the line."""
    closers, places = search.closers, search.places
    stop, depth, best, strings, is_odd = start, 0, len(search.name_bounds), 0, False
    while True:
        at = _past_space(data, at)
        if depth == 0:
            is_document = data[at] == QUOTE and search.takes_strings
            place = WANTED if is_document else 0 if data[at] == OPEN_OBJECT else ASIDE
        elif closers[depth - 1] == CLOSE_ARRAY:
            place = places[depth - 1]
        else:
            if data[at] != QUOTE:
                return start
            key_start = stop
            at, key_stop = _copy_string(data, at, out, key_start)
            if at == UNSURE:
                return start
            place, parent = ASIDE, places[depth - 1]
            if search.is_path and parent >= 0:
                place = _follow(out, stop, key_stop, search.names, parent & ~_TAKEN)
                if place != ASIDE:
                    is_odd |= parent >= _TAKEN
                    places[depth - 1] |= _TAKEN
            elif depth == 1:
                rank = _rank(out, stop, key_stop, search.names, search.name_bounds)
                if rank != UNSURE and rank <= best:  # Of equal keys, the last wins.
                    place, best, stop, strings, is_odd = WANTED, rank, start, 0, False
            at = _past_space(data, at)
            if data[at] != COLON:
                return start
            at = _past_space(data, at + 1)
            if keys is not None:
                _note_start(out, key_start, key_stop, keys, depth, at)

        if data[at] == QUOTE:
            out[stop] = LF  # It stays if a wanted string came before.
            at, copied = _copy_string(data, at, out, stop + (1 if strings else 0))
            if place == WANTED:
                stop, strings = copied, strings + 1
        elif data[at] == OPEN_OBJECT or data[at] == OPEN_ARRAY:
            if depth == len(closers):
                return start
            is_odd |= place == WANTED and data[at] == OPEN_OBJECT
            closers[depth], places[depth] = data[at] + 2, place
            if keys is not None:
                keys.opened[depth] = at
            depth += 1
            at = _past_space(data, at + 1)
            if data[at] != closers[depth - 1]:
                continue
        else:
            is_odd |= place == WANTED and data[at] != LETTER_N
            at = _past_scalar(data, at)
        if at == UNSURE:
            return start

        at = _past_space(data, at)
        while depth > 0 and data[at] == closers[depth - 1]:
            depth -= 1
            if keys is not None:
                _note_end(keys, depth, at + 1)
            at = _past_space(data, at + 1)
        if depth == 0 or data[at] != COMMA:
            has_text = stop - start >= strings  # More than the line feeds between empty strings.
            return stop if depth == 0 and data[at] == LF and has_text and not is_odd else start
        at += 1


@kernel
def extract_texts(data: Bytes, starts: Positions, search: Search, out: Bytes, bounds: Positions) -> None:
    """Copy the text under the first of the names that each line has. An empty one means: not sure."""
    for line in range(len(starts)):
        bounds[line + 1] = _copy_text(data, starts[line], search, out, bounds[line], None)


@kernel
def extract_fields(
    data: Bytes,
    starts: Positions,
    search: Search,
    out: Bytes,
    bounds: Positions,
    keys: Keys,
    found: Positions,
) -> None:
    """As `extract_texts`. Also notes the start and end of each key's value in `found[key, :, line]`."""
    for line in range(len(starts)):
        at = first = _past_space(data, starts[line])
        while data[at] != LF and not SPACE < data[at] < 0x80:  # The slow path skips a byte order mark.
            at += 1
        _forget(keys, 0, len(keys.parents))
        stop = _copy_text(data, at, search, out, bounds[line], keys)
        bounds[line + 1] = stop if at == first else bounds[line]
        for key in range(len(keys.parents)):
            found[key, 0, line], found[key, 1, line] = keys.starts[key], keys.ends[key]


@step
def _copy_strings(data: Bytes, at: int, out: Bytes, bounds: Positions, first: int) -> int:
    """Unescape a string or a list of strings, as items from `first` on. Gives their count, or 0 for other values."""
    is_list, count = data[at] == OPEN_ARRAY, 0
    at = _past_space(data, at + 1) if is_list else at
    while data[at] == QUOTE:
        at, bounds[first + count + 1] = _copy_string(data, at, out, bounds[first + count])
        if at == UNSURE:
            break
        at, count = _past_space(data, at), count + 1
        if not is_list or data[at] == CLOSE_ARRAY:
            return count
        if data[at] != COMMA:
            break
        at = _past_space(data, at + 1)
    return 0


@kernel
def copy_values(
    data: Bytes, found: Positions, out: Bytes, bounds: Positions, firsts: Positions, kinds: Bytes
) -> None:
    """Copy the values that were found for one key: each as an item, or a list of strings as an item each.

    `bounds` parts the items in `out`, and `firsts` gives each value's first item.
    """
    for line in range(len(kinds)):
        start, end, first = found[0, line], found[1, line], firsts[line]
        kind, count = MISSING, 0 if start == NOWHERE else _copy_strings(data, start, out, bounds, first)
        if count:
            kind = STRING if data[start] == QUOTE else STRINGS
        elif start != NOWHERE:
            size = (_past_scalar(data, start) if end == NOWHERE else end) - start
            if size > 0:  # Otherwise the line is malformed.
                for at in range(size):
                    out[bounds[first] + at] = data[start + at]
                kind, count = LITERAL if end == NOWHERE else NESTED, 1
                bounds[first + 1] = bounds[first] + size
        kinds[line], firsts[line + 1] = kind, first + count


@kernel
def elements_to_lines(data: Bytes, out: Bytes, state: Positions) -> int:
    """Write each element of an array, or each value outside one, as a line. Gives the bytes written.

    `state` carries on from piece to piece, and is all zeros between whole values.
    """
    in_array, depth, in_string, escaped, in_line = state[0], state[1], state[2], state[3], state[4]
    at = to = 0
    while at < len(data):
        if in_string and not escaped and at + LANES <= len(data):
            copy64(out, to, data, at)
            stops = bytes_equal(data, at, QUOTE) | bytes_equal(data, at, BACKSLASH)
            run = trailing_zeros(stops | bytes_equal(data, at, LF))
            at += run
            to += run
            if run == LANES:
                continue
        byte = data[at]
        at += 1
        if in_string:
            if byte == LF:
                out[to], byte = BACKSLASH, LETTER_N
                to += 1
            in_string = 0 if byte == QUOTE and not escaped else 1
            escaped = 1 if byte == BACKSLASH and not escaped else 0
        elif depth == 0 and (
            byte <= SPACE or byte == COMMA or byte == (CLOSE_ARRAY if in_array else OPEN_ARRAY)
        ):
            in_array ^= 1 if byte > COMMA else 0
            if not in_line:
                continue
            byte, in_line = LF, 0
        else:
            in_line, in_string = 1, 1 if byte == QUOTE else 0
            if byte | 0x20 == OPEN_OBJECT:  # Or OPEN_ARRAY, which differs in that bit.
                depth += 1
            elif depth > 0 and byte | 0x20 == CLOSE_OBJECT:
                depth -= 1
                if depth == 0:
                    out[to], byte, in_line = byte, LF, 0
                    to += 1
            elif byte == LF:
                byte = SPACE
        out[to] = byte
        to += 1
    state[0], state[1], state[2], state[3], state[4] = in_array, depth, in_string, escaped, in_line
    return to
