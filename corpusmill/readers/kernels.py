"""Compiled loops over plain text and CSV. Those that scan may touch 64 bytes past the end of the text."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill.arrow import Bytes, Positions
from corpusmill.native.intrinsics import LANES, bytes_equal, copy64, trailing_zeros
from corpusmill.native.jit import inline, kernel, step

TAB, LF, CR, SPACE, QUOTE = b'\t\n\r "'
BLANK, BAD_QUOTE, TOO_MANY, OPEN = 0, -1, -2, -3  # In place of a row's count of cells.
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
    """Whether a byte is valid depends only on the three before it. That check has no branch, so the compiler
    turns it into vector code: 6 GB/s on Korean, where Arrow's own check does 0.5."""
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


class Grammar(NamedTuple):
    """A CSV file's dialect."""

    delimiter: int
    quoted: bool
    spaced: bool
    width: int  # Cells past this many must be blank. 0 where the header is not known yet.


@inline
def _next_of(data: Bytes, at: int, byte: int, other: int) -> int:
    """The next of the two bytes, or the next line feed."""
    while True:
        run: int = trailing_zeros(
            bytes_equal(data, at, byte) | bytes_equal(data, at, other) | bytes_equal(data, at, LF)
        )
        at += run
        if run < LANES:
            return at


@step
def _is_blank(data: Bytes, at: int, stop: int) -> bool:
    while at < stop and (data[at] == SPACE or TAB <= data[at] <= CR):
        at += 1
    return at == stop


@step
def _scan_row(data: Bytes, at: int, size: int, grammar: Grammar, doomed: int) -> tuple[int, int]:
    """The count of a row's cells and the position of its line feed, or a fault and its position."""
    start, cells, too_many = at, 0, False
    while True:
        while grammar.spaced and data[at] == SPACE:
            at += 1
        first = at
        if grammar.quoted and data[at] == QUOTE:
            first, at = at + 1, _next_of(data, at + 1, QUOTE, QUOTE)
            while data[at] == LF or data[at + 1] == QUOTE:
                if data[at] == LF and (at < doomed or at + 1 == size):
                    return BAD_QUOTE if at < doomed else OPEN, at + 1
                at = _next_of(data, at + (1 if data[at] == LF else 2), QUOTE, QUOTE)
            last, at = at, at + 1
        else:
            last = at = _next_of(data, at, grammar.delimiter, CR)
        cells += 1
        too_many |= 0 < grammar.width < cells and not _is_blank(data, first, last)
        if data[at] != grammar.delimiter:
            break
        at += 1
    end = at
    while data[at] == CR:
        at += 1
    if data[at] != LF:
        return BAD_QUOTE, at
    if end == start or (cells == 1 and grammar.width > 1 and _is_blank(data, first, last)):
        return BLANK, at
    return TOO_MANY if too_many else cells, at


@kernel
def find_rows(
    data: Bytes, size: int, grammar: Grammar, is_last: bool, bounds: Positions, cells: Positions
) -> int:
    """Note the bounds of the CSV rows in whole lines, and the cells of each. Gives the count of rows.

    It stops before a row that is still open at the end, unless these are the file's last lines.

    A row with a bad quote costs only its first line, and the search starts again on the next one. That is
    linear because of `doomed`: a row that is within quotes at a line's end, where a failed row also was, is
    in the same state as that row and must fail too.
    """
    count = at = doomed = 0
    while at < size:
        found, end = _scan_row(data, at, size, grammar, doomed)
        if found == OPEN and not is_last:
            break
        if found in (OPEN, BAD_QUOTE):
            found, doomed, end = BAD_QUOTE, end if end > doomed else doomed, _next_of(data, at, LF, LF)
        cells[count] = found
        count += 1
        bounds[count] = at = end + 1
    return count
