"""Finding where the rows of a CSV file end. It may touch 64 bytes past the end of the text.

pyarrow.csv splits rows into cells, but it cannot be left to find the rows: it joins those after an open
quote without an error, accepts text after a closing quote, and tells no line numbers.

A row with a bad quote costs only its first line, and the search starts again on the next one. That is
linear because of `doomed`: a row that is within quotes at a line's end, where a failed row also was, is
in the same state as that row and must fail too.
"""

from typing import NamedTuple

from corpusmill.arrow import Bytes, Positions
from corpusmill.native.intrinsics import LANES, bytes_equal, trailing_zeros
from corpusmill.native.jit import inline, kernel, step

TAB, LF, CR, SPACE, QUOTE = b'\t\n\r "'
BLANK, BAD_QUOTE, TOO_MANY, OPEN = 0, -1, -2, -3  # In place of a row's count of cells.


class Grammar(NamedTuple):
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
    """Note the bounds of the rows in whole lines, and the cells of each. Gives the count of rows.

    It stops before a row that is still open at the end, unless these are the file's last lines.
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
