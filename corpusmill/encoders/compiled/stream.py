"""A batch of documents as one stream of UTF-8, and the steps that read and write it.

Code points above Unicode's last are in-band markers: a document's end, an added token that was cut out, or a
request for the reference library. So no inner loop compares its position with an end, and a window of
words runs on across documents. `PADDING_BYTES` bytes of 0xFF, which also decode as markers, follow the stream.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, cast

import numpy as np
from numpy import uint64 as u
from numpy.typing import NDArray

from corpusmill.native.intrinsics import copy64, load64, store32
from corpusmill.native.jit import inline, kernel, step

Bytes: TypeAlias = NDArray[np.uint8]
Int32s: TypeAlias = NDArray[np.int32]
Int64s: TypeAlias = NDArray[np.int64]

# Numba compiles a step anew for each literal that it is called with, so constants are passed as `i64(0)`.
i64 = cast(Callable[[Any], int], np.int64)

MARKER = END = i64(0x110000)
FALLBACK = i64(0x110001)  # The reference library is to encode this document.
FIRST_ID = i64(0x110002)  # An added token's marker is this plus its id.
SPACE, SPACE_MARK = i64(0x20), i64(0x2581)  # SentencePiece spells a space as the second.
PADDING_BYTES = 256
_USUAL_BYTES = 42 << 20  # A batch, with room to grow, is seldom larger.
FULL = -1  # In place of a size: the target is too short.


def marker_bytes(point: int) -> bytes:
    return bytes([0xF0 | point >> 18, *(0x80 | point >> shift & 0x3F for shift in (12, 6, 0))])


def stop_table(openings: Iterable[bytes]) -> Bytes:
    """For `next_stop`: marks every two bytes with which one of these strings, or a marker, can begin."""
    stops = np.zeros((256, 256), np.uint8)  # By second byte and first, as a little-endian load has them.
    stops[0x90:, 0xF4] = stops[:, 0xF5:] = 1
    for opening in {opening[:2] for opening in openings}:
        stops[opening[1] if len(opening) > 1 else slice(None), opening[0]] = 1
    return stops.ravel()


class Buffers:
    """Two buffers that a thread's passes write to in turn. Fresh memory for each would cost a tenth of the time."""

    def __init__(self) -> None:
        self._kept = [np.empty(_USUAL_BYTES, np.uint8) for _ in range(2)]  # Untouched memory costs nothing.

    def other_than(self, source: Bytes, size: int) -> Bytes:
        """At least `size` bytes that the source does not lie in."""
        return self._kept[source.base is self._kept[0]] if size <= _USUAL_BYTES else np.empty(size, np.uint8)


def join_documents(text: Bytes, bounds: Int64s, buffers: Buffers) -> Bytes:
    """The padded stream of these documents."""
    size = len(text) + 4 * (len(bounds) - 1) + PADDING_BYTES
    stream = buffers.other_than(text, size)[:size]
    _join(text, bounds, stream)
    stream[-PADDING_BYTES:] = 0xFF
    return stream


@inline
def decode(text: Bytes, at: int) -> tuple[int, int]:
    """The code point at `text[at]`, and where the next begins. Reads eight bytes."""
    bits = load64(text, at)
    if bits & 0x80 == 0:
        return bits & 0x7F, at + 1
    if bits & 0xF0 == 0xE0:
        return (bits & 0x0F) << 12 | (bits >> 2) & 0xFC0 | (bits >> 16) & 0x3F, at + 3
    if bits & 0x20 == 0:
        return (bits & 0x1F) << 6 | (bits >> 8) & 0x3F, at + 2
    return (bits & 7) << 18 | (bits << 4) & 0x3F000 | (bits >> 10) & 0xFC0 | (bits >> 24) & 0x3F, at + 4


@inline
def to_utf8(point: int) -> tuple[int, int]:
    """A code point's UTF-8 as a little-endian number, and its length."""
    if point < 0x80:
        return point, 1
    last, middle = 0x80 | point & 0x3F, 0x80 | point >> 6 & 0x3F
    if point < 0x800:
        return 0xC0 | point >> 6 | last << 8, 2
    if point < 0x10000:
        return 0xE0 | point >> 12 | middle << 8 | last << 16, 3
    return 0xF0 | point >> 18 | (0x80 | point >> 12 & 0x3F) << 8 | middle << 16 | last << 24, 4


@inline
def put(target: Bytes, to: int, point: int) -> int:
    """Write a code point, and return where it ends. Writes four bytes."""
    bits, size = to_utf8(point)
    store32(target, to, bits)
    return to + size


@inline
def previous(text: Bytes, at: int, floor: int) -> int:
    """Where the character that ends before `text[at]` begins, which is not before `floor`."""
    at -= 1
    while at > floor and text[u(at)] & 0xC0 == 0x80:
        at -= 1
    return at


@inline
def copy(target: Bytes, to: int, source: Bytes, start: int, stop: int) -> int:
    """Copy `source[start:stop]`, and return where it ends. Reads and writes up to 63 bytes more."""
    while start < stop:
        copy64(target, to, source, start)
        to, start = to + 64, start + 64
    return to + stop - start


@inline
def lacks_room(target: Bytes, to: int, source: Bytes, at: int, more: int) -> bool:
    """Whether the target is too short for the rest of the source, its padding and `more` bytes."""
    return to + len(source) - at + more > len(target)


@step
def next_stop(text: Bytes, at: int, stops: Bytes) -> int:
    """The first position from `at` on whose two bytes are in the `stop_table`."""
    while True:
        bits, found = load64(text, at), 0
        for shift in range(0, 56, 8):
            found |= stops[u(bits >> shift & 0xFFFF)]
        if found:
            break
        at += 7
    while not stops[u(load64(text, at) & 0xFFFF)]:
        at += 1
    return at


@kernel
def _join(text: Bytes, bounds: Int64s, stream: Bytes) -> None:
    to = i64(0)
    for doc in range(len(bounds) - 1):
        start, stop = bounds[doc], bounds[doc + 1]
        fast = max(min(stop, len(text) - 64), start)  # The text itself has no padding.
        to = copy(stream, to, text, start, fast)
        for at in range(fast, stop):
            stream[u(to + at - fast)] = text[u(at)]
        to = put(stream, to + stop - fast, END)
