"""CSV and TSV: finding the dialect and the header, and reading the rows."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from corpusmill.errors import DataError
from corpusmill.readers.fields import USUAL, Kind, pick_columns
from corpusmill.readers.layout import Block, Dialect, Layout, Records
from corpusmill.readers.lines import text_pieces, whole_records
from corpusmill.readers.streams import to_text, to_utf8
from corpusmill.settings.model import ReadOptions

Row = tuple[int, int, list[str] | None]  # Its first line, the line after it, and its cells unless malformed.
_NUMBER_OR_DATE = re.compile(r"(?=\W*\d)[\W\deETZ]+")
_NO_DELIMITER = "\x1f"  # For one column, where spreadsheets leave other locales' delimiters unquoted.
_SAMPLE_ROWS = 200


def read_delimited(stream: BinaryIO, layout: Layout, size: int, place: str) -> Iterator[Block]:
    header = layout.dialect.header
    columns = [len(header) - 1 - header[::-1].index(name) for name in layout.fields.names]
    texts: list[bytes | None] = []
    lines: list[int] = []
    start = end = held = 0
    for line, end, cells in _rows(_lines(stream, layout, size, place), layout, place):
        is_header = len(header) > 1 and cells is not None and tuple(map(str.strip, cells)) == header
        if line <= layout.dialect.header_line or is_header or _is_blank(cells, len(header)):
            continue
        if cells is None or len(cells) <= max(columns) or any(map(str.strip, cells[len(header) :])):
            text = None
        else:
            text = to_utf8("\n".join(filter(None, (cells[column] for column in columns))))
        texts.append(text)
        lines.append(line - start)
        held += len(text or b"") + 1
        if held >= size:
            yield _block(texts, lines, end - start, layout, place)
            texts, lines, start, held = [], [], end, 0
    yield _block(texts, lines, end - start, layout, place)


def probe_delimited(stream: BinaryIO, layout: Layout, options: ReadOptions, place: str) -> Layout | None:
    """The layout with its dialect and text field, or None if the file is blank."""
    lines = _sample_lines(stream, layout, place)
    if not "".join(lines).strip():
        return None
    wanted = {*(name.lower() for name in options.text_column), *USUAL}
    dialects = [Dialect(delimiter) for delimiter in ("\t", ",", ";", "|", _NO_DELIMITER)]
    dialects += [Dialect("\t", quoted=False)]
    trials = [_trial(lines, replace(layout, dialect=dialect), wanted, place) for dialect in dialects]
    _, dialect, body = max(trials, key=lambda trial: trial[0])

    seen = {}
    for column, name in enumerate(dialect.header):
        cells = [row[column].strip() for row in body if column < len(row) and row[column].strip()]
        is_text = name.lower() in wanted or not all(map(_NUMBER_OR_DATE.fullmatch, cells))
        seen[name] = Kind.STRING if is_text else Kind.OTHER
    if not wanted & {name.lower() for name in seen} and any(map(_is_value, dialect.header)):
        raise DataError(
            f"{place}: line {dialect.header_line + 1} looks like data, not like a header. "
            "Add a first line that names the columns, with `text` for the text."
        )
    return replace(layout, dialect=dialect, fields=pick_columns(seen, options, place))


def _trial(
    lines: list[str], layout: Layout, wanted: set[str], place: str
) -> tuple[tuple[bool, float, bool], Dialect, list[list[str]]]:
    """How well a dialect fits the sample, the dialect with its header, and the rows below that."""
    parsed = [row for row in _rows(lines, layout, place) if row[2] is None or "".join(row[2]).strip()]
    rows = [(line, end, cells) for line, end, cells in parsed if cells and not cells[0].startswith("sep=")]
    if not rows:
        return (False, 0, False), layout.dialect, []
    filled = [sum(bool(cell.strip()) for cell in cells) for _, _, cells in rows]
    width = max(Counter(len(cells) for _, _, cells in rows).items(), key=lambda item: item[::-1])[0]
    # Titles stand apart from the header, or fill fewer cells than it does.
    candidates = [
        index
        for index in range(min(len(rows), 30))
        if filled[index] > max(filled[:index], default=0) or rows[index][0] > rows[index - 1][1] or width == 1
    ]
    named = [index for index in candidates if wanted & {cell.strip().lower() for cell in rows[index][2]}]
    full = [index for index in candidates if len(rows[index][2]) >= width and filled[index] * 2 >= width]
    at = (named or full or [0])[0]
    line, _, header = rows[at]
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    if spaced and not layout.dialect.spaced:
        return _trial(lines, replace(layout, dialect=replace(layout.dialect, spaced=True)), wanted, place)
    below = [cells for first, _, cells in parsed if first >= line]
    fit = sum(cells is not None and len(cells) == len(header) for cells in below) / len(below)
    if (len(header) == 1) != (layout.dialect.delimiter == _NO_DELIMITER):
        fit = 0
    elif len(header) == 1:
        fit /= 2  # Any file fits one column.
    dialect = replace(layout.dialect, header=tuple(map(str.strip, header)), header_line=line)
    score = bool(named) and fit > 0, fit, dialect.quoted
    return score, dialect, [cells for _, _, cells in rows[at + 1 :]]


def _is_value(cell: str) -> bool:
    return bool(_NUMBER_OR_DATE.fullmatch(cell)) or len(cell.split()) > 3 or cell.endswith((".", "!", "。"))


def _is_blank(cells: list[str] | None, width: int) -> bool:
    """Whether a row is a blank line. In a file of one column, spaces are text."""
    return cells == [] or (cells is not None and width > 1 and len(cells) == 1 and not cells[0].strip())


def _sample_lines(stream: BinaryIO, layout: Layout, place: str) -> list[str]:
    """The first lines, up to one that is outside quotes if there is one in reach."""
    lines: list[str] = []
    quotes = size = 0
    for line in _lines(stream, layout, 64 << 10, place):
        lines.append(line)
        quotes += line.count('"')
        size += len(line)
        if (len(lines) >= _SAMPLE_ROWS and quotes % 2 == 0) or (size > 1 << 20 and len(lines) > 5):
            break
    return lines


def _lines(stream: BinaryIO, layout: Layout, size: int, place: str) -> Iterator[str]:
    for block in whole_records(text_pieces(stream, layout, size, place), layout, place):
        for line in to_text(block.tobytes()).split("\n")[:-1]:
            yield line.removesuffix("\r") + "\n"


def _rows(lines: Iterable[str], layout: Layout, place: str) -> Iterator[Row]:
    """Parse strictly. A bad quote costs only its own line: the lines that it took in are parsed again."""
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
    source, dialect = iter(lines), layout.dialect
    again: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        size = 0
        while line := again.popleft() if again else next(source, ""):
            size = len(to_utf8(line)) + (size if taken else 0)
            if size > layout.max_record + 1:
                raise layout.too_large(place)
            taken.append(line)
            yield line

    number = 0
    while True:
        try:
            for cells in csv.reader(
                feed(),
                delimiter=dialect.delimiter,
                quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
                skipinitialspace=dialect.spaced,
                strict=True,
            ):
                if len(taken) > 2 and _are_rows(taken, dialect):
                    yield from ((n, n + 1, line[:-1].split("\t")) for n, line in enumerate(taken, number))
                else:
                    yield number, number + len(taken), cells
                number += len(taken)
                taken.clear()
            return
        except csv.Error:
            yield number, number + 1, None
            number += 1
            again.extendleft(reversed(taken[1:]))
            taken.clear()


def _are_rows(lines: list[str], dialect: Dialect) -> bool:
    """Whether what parsed as one row is whole rows of an unquoted TSV, of which one starts with a quote.

    Two lines, or lines indented by tabs, can well be one quoted cell.
    """
    tabs = len(dialect.header) - 1
    return (
        dialect.delimiter == "\t"
        and tabs > 0
        and all(ln.count("\t") == tabs and ln[0] != "\t" for ln in lines)
    )


def _block(texts: list[bytes | None], lines: list[int], rows: int, layout: Layout, place: str) -> Block:
    values = pa.array([text or b"" for text in texts], pa.large_binary())
    malformed = np.array([text is None for text in texts], np.bool_)
    return Block(Records(values, malformed, np.array(lines, np.int64), rows), values.nbytes, layout, place)
