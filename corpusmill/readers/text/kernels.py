"""Compiled loops over plain text. `copy_texts` may touch 64 bytes past the text's end.

Whether a byte is valid UTF-8 depends only on the three before it. That check has no branch, so the
compiler turns it into vector code: 6 GB/s on Korean, where Arrow's own check does 0.5.
"""

import numpy as np
from numpy.typing import NDArray

from corpusmill.arrow import Bytes, Positions
from corpusmill.native.intrinsics import LANES, bytes_equal, copy64, trailing_zeros
from corpusmill.native.jit import inline, kernel

TAB, LF, CR, SPACE = b"\t\n\r "
_ONE, _TWO, _THREE = np.arange(1, 4, dtype=np.uint64)


@inline
def _is_wrong(third: int, second: int, last: int, byte: int) -> bool:
    """Whether a byte cannot follow the three before it."""
    is_announced = (last >= 0xC0) | (second >= 0xE0) | (third >= 0xF0)
    wrong = is_announced != ((byte >= 0x80) & (byte < 0xC0))
    # Overlong forms, surrogates, and code points past U+10FFFF.
    wrong |= (byte == 0xC0) | (byte == 0xC1) | (last == 0xE0) & (byte < 0xA0) | (last == 0xF0) & (byte < 0x90)
    return wrong | (last == 0xED) & (byte > 0x9F) | (last == 0xF4) & (byte > 0x8F) | (byte > 0xF4)


@kernel
def _follows_on(data: Bytes) -> bool:
    """Whether each byte from the fourth can follow the three before it."""
    wrong = False
    for at in range(len(data) - 3):
        i = np.uint64(at)  # Unsigned, or the test for negative indices would keep the loop scalar.
        wrong |= _is_wrong(data[i], data[i + _ONE], data[i + _TWO], data[i + _THREE])
    return not wrong


def is_utf8(data: Bytes) -> bool:
    nuls = bytes(3)  # Around the data, they give its first bytes a past and its last ones a sequel.
    ends = (nuls + data[:3].tobytes(), (nuls + data[-3:].tobytes())[-3:] + nuls[:1])
    return all(map(_follows_on, (data, *(np.frombuffer(end, np.uint8) for end in ends))))


@kernel
def find_line_feeds(data: Bytes, size: int, ends: Positions) -> int:
    """Count those in `data[:size]`, after which come 64 NULs, and note as many as `ends` has room for."""
    count = 0
    for at in range(0, size, LANES):
        feeds = bytes_equal(data, at, LF)
        while feeds:
            if count < len(ends):
                ends[count] = at + trailing_zeros(feeds)
            count += 1
            feeds &= feeds - 1
    return count


@kernel
def mark_blank(data: Bytes, starts: Positions, ends: Positions, blank: NDArray[np.bool_]) -> None:
    """Mark the lines that hold only spaces, tabs and carriage returns."""
    for line in range(len(starts)):
        at = starts[line]
        while data[at] == SPACE or data[at] == TAB or data[at] == CR:
            at += 1
        blank[line] = at == ends[line]


@kernel
def copy_texts(data: Bytes, starts: Positions, ends: Positions, out: Bytes, bounds: Positions) -> None:
    """Copy ranges end to end, with CRLF as LF and without the line breaks at either end of each."""
    to = 0
    for record in range(len(starts)):
        at, end = starts[record], ends[record]
        while at < end and (data[at] == LF or data[at] == CR):
            at += 1
        while at < end and (data[end - 1] == LF or data[end - 1] == CR):
            end -= 1
        while at < end:
            copy64(out, to, data, at)
            run = trailing_zeros(bytes_equal(data, at, CR))
            if run > end - at:
                run = end - at
            at += run
            to += run
            if run < LANES and at < end:
                at += 1
                if data[at] != LF:
                    to += 1
        bounds[record + 1] = to
