"""Compiled loops over plain text. All but `utf8_prefix` may touch 64 bytes past the text's end.

UTF-8 is checked 64 bytes at a time: the bytes that continue a character must be exactly those that
the lead bytes announce, which is three shifts of a mask. Arrow's own check goes byte by byte.
"""

import numpy as np
from numpy.typing import NDArray

from corpusmill.native.intrinsics import LANES, bytes_above, bytes_equal, copy64, trailing_zeros
from corpusmill.native.jit import kernel

Bytes = NDArray[np.uint8]
Positions = NDArray[np.int64]
TAB, LF, CR, SPACE = b"\t\n\r "


@kernel
def utf8_prefix(data: Bytes) -> int:
    """A length up to which the data is whole, valid characters. If all are valid, it is near the end."""
    at = 0
    while at + LANES <= len(data):
        high = bytes_above(data, at, 0x7F)
        if high == 0:
            at += LANES
            continue
        leads, of_three = bytes_above(data, at, 0xBF), bytes_above(data, at, 0xDF)
        of_four = bytes_above(data, at, 0xEF)
        above_8f, above_9f = bytes_above(data, at, 0x8F), bytes_above(data, at, 0x9F)
        wrong = (leads << 1 | of_three << 2 | of_four << 3) ^ (high & ~leads)
        wrong |= leads & ~bytes_above(data, at, 0xC1) | bytes_above(data, at, 0xF4)
        # Overlong forms, surrogates, and code points past U+10FFFF.
        wrong |= bytes_equal(data, at, 0xE0) << 1 & ~above_9f | bytes_equal(data, at, 0xED) << 1 & above_9f
        wrong |= bytes_equal(data, at, 0xF0) << 1 & ~above_8f | bytes_equal(data, at, 0xF4) << 1 & above_8f
        if wrong:
            break
        at += 60 + trailing_zeros((leads | ~high) >> 60)  # To a character that starts in the last four.
    return at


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
