"""CSV and TSV rows to records. A kernel finds the rows and pyarrow.csv their cells, both outside the GIL."""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.arrow import Bytes, Positions, binary_array, join_columns, string_buffers
from corpusmill.errors import DataError
from corpusmill.readers.conversations import as_json
from corpusmill.readers.encoding import to_text, to_utf8
from corpusmill.readers.layout import MB, Dialect, Excerpt, Layout, Records
from corpusmill.readers.text.lines import TAIL, joined, line_ends
from corpusmill.readers.where.columns import csv_groups, named_columns


class CsvRows(NamedTuple):
    """Text cut into rows, up to the last that is finished.

    Row 0 is a blank line of our own, at line -1. It keeps pyarrow from taking a byte order mark off
    whichever row happens to come first.
    """

    data: Bytes
    bounds: Positions
    cells: Positions  # How many each row has: 0 if it is blank, negative if it is malformed.
    lines: Positions  # The line of each bound.

    def raw(self, index: int) -> bytes:
        return self.data[self.bounds[index] : self.bounds[index + 1]].tobytes()


def split_rows(pieces: Iterable[bytes | Bytes], dialect: Dialect, *, is_last: bool) -> CsvRows:
    from corpusmill.readers.csv.kernels import Grammar, find_rows

    data = joined([b"\n", *pieces, TAIL])
    feeds = line_ends(data)
    grammar = Grammar(ord(dialect.delimiter), dialect.quoted, dialect.spaced, len(dialect.header))
    bounds, cells = np.zeros(len(feeds) + 1, np.int64), np.empty(len(feeds), np.int64)
    count = find_rows(data, feeds[-1] + 1, grammar, is_last, bounds, cells)
    return CsvRows(data, bounds[: count + 1], cells[:count], feeds.searchsorted(bounds[: count + 1]) - 1)


def cells_of(row: bytes, dialect: Dialect) -> list[str]:
    """The cells of one well-formed row."""
    if not dialect.quoted or b'"' not in row:
        return to_text(row).rstrip("\r\n").split(dialect.delimiter)
    csv.field_size_limit(max(csv.field_size_limit(), len(row)))
    return next(csv.reader([to_text(row)], delimiter=dialect.delimiter, skipinitialspace=dialect.spaced))


def unquoted_rows(rows: CsvRows, dialect: Dialect) -> Iterator[int]:
    """The rows of a TSV that are faulty or span lines, but would be whole rows if quotes were text."""
    tabs = len(dialect.header) - 1
    for index in np.flatnonzero((rows.cells < 0) | (np.diff(rows.lines) > 1)).tolist():
        lines = rows.raw(index).split(b"\n")[:-1]
        is_indented = any(line.startswith(b"\t") for line in lines[1:])
        if b'"' in lines[0] and not is_indented and all(line.count(b"\t") == tabs for line in lines):
            yield index


def ask_about_quotes(place: str, line: int) -> DataError:
    return DataError(
        f"{place}: the quotes on line {line + 1} can be read in two ways. Pass --format tsv-unquoted if "
        "they are part of the text, or --format tsv if they enclose cells."
    )


def read_rows(pieces: Iterable[bytes], layout: Layout, place: str) -> Iterator[Excerpt]:
    held: list[bytes] = []
    size = unfinished = line = 0
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        # A row that is not finished is scanned again only when there is twice as much, to stay linear.
        if size > 2 * unfinished or size > layout.max_record:
            records = _take_records(held, line, layout, place, is_last=False)
            unfinished = len(held[0])
            if records.rows:
                yield Excerpt(records, size - unfinished, layout, place)
            size, line = unfinished, line + records.rows
    if size:
        held += [] if next(filter(None, reversed(held))).endswith(b"\n") else [b"\n"]
        yield Excerpt(_take_records(held, line, layout, place, is_last=True), size, layout, place)


def _take_records(held: list[bytes], line: int, layout: Layout, place: str, *, is_last: bool) -> Records:
    """The records of the finished rows in `held`, which start at `line`. Only the rest stays there."""
    rows = split_rows(held, layout.dialect, is_last=is_last)
    held.clear()
    _refuse_unreadable(rows, line, layout, place)
    held.append(rows.data[rows.bounds[-1] : -len(TAIL)].tobytes())
    return _records(rows, layout, layout.dialect.header_line - line)


def _refuse_unreadable(rows: CsvRows, line: int, layout: Layout, place: str) -> None:
    sizes = np.diff(rows.bounds, append=len(rows.data) - len(TAIL))
    if len(large := np.flatnonzero(sizes > layout.max_record + 2)):
        raise DataError(
            f"{place}: a record is larger than {round(layout.max_record / MB, 5):g} MB. It starts on line "
            f"{line + rows.lines[large[0]] + 1}. If a quote there is never closed, mend it. If it really is "
            "one document, raise --max-record-mb."
        )
    if layout.dialect.quoting_is_assumed and (index := next(unquoted_rows(rows, layout.dialect), 0)):
        raise ask_about_quotes(place, line + int(rows.lines[index]))


def _records(rows: CsvRows, layout: Layout, header_line: int) -> Records:
    """The records of the rows below the header. Those of each width are parsed together."""
    header = layout.dialect.header
    columns = [len(header) - 1 - header[::-1].index(name) for name in layout.fields.names]
    is_record = (rows.cells != 0) & (rows.lines[:-1] > header_line)
    is_good = is_record & (rows.cells > max(columns))
    found: list[pa.Array] = []
    named, named_cells = named_columns(header, layout.fields, layout.where), []
    order = np.full(len(rows.cells), is_good.sum())
    for width in np.unique(rows.cells[is_good]).tolist():
        chosen = is_good & (rows.cells == width)
        order[chosen] = sum(map(len, found)) + np.arange(chosen.sum())
        present = {path: column for path, column in named.items() if column < width and len(path) == 1}
        cells = _parse(rows, chosen, width, [*columns, *present.values()], layout.dialect)
        named_cells += [(path, np.flatnonzero(chosen), cells.pop()) for path in reversed(present)]
        if width == len(header) > 1:  # Files that were joined repeat their header.
            for index in np.flatnonzero(chosen)[_may_be(cells[0], header[columns[0]])]:
                is_record[index] = tuple(map(str.strip, cells_of(rows.raw(index), layout.dialect))) != header
        found.append(join_columns(cells) if layout.fields.chat is None else _as_json(cells, layout))
    if len(found) != 1 or not np.array_equal(is_good, is_record):
        found = [pa.concat_arrays([*found, pa.array([b""], pa.large_binary())]).take(order[is_record])]
    groups = csv_groups(is_record, named_cells, layout.where) if layout.where else []
    return Records(found[0], ~is_good[is_record], rows.lines[:-1][is_record], int(rows.lines[-1]), groups)


def _as_json(cells: list[pa.Array], layout: Layout) -> pa.Array:
    rows = pa.table(cells, layout.fields.names).to_pylist()
    return pa.array([as_json({k: v or None for k, v in row.items()}) for row in rows], pa.large_binary())


def _parse(
    rows: CsvRows, chosen: NDArray[np.bool_], width: int, columns: list[int], dialect: Dialect
) -> list[pa.Array]:
    """Some columns of the chosen rows, which all have `width` cells."""
    import pyarrow.compute as pc
    import pyarrow.csv

    raw = binary_array(rows.data, rows.bounds)
    if not chosen[1:].all():
        raw = raw.filter(np.append(True, chosen[1:]))
    if dialect.spaced:  # pyarrow has no option to skip the spaces before a cell.
        cell = r' *("(?:[^"]|"")*"|[^{0}\n]*)([{0}\n])'.format(re.escape(dialect.delimiter))
        raw = pc.replace_substring_regex(raw, cell, r"\1\2")
    data, names = string_buffers(raw)[0], list(map(str, range(width)))
    table = pyarrow.csv.read_csv(
        pa.BufferReader(pa.py_buffer(data)),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter, quote_char=dialect.quoted and '"', newlines_in_values=True
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.large_binary()),
            include_columns=[names[column] for column in set(columns)],
        ),
    )
    found = [table[names[column]] for column in columns]
    found = [cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks() for cells in found]
    has_breaks = len(rows.cells) <= rows.lines[-1]
    return [pc.replace_substring(cells, "\r\n", "\n") for cells in found] if has_breaks else found


def _may_be(cells: pa.Array, name: str) -> Positions:
    """The cells that could be the name, with or without spaces around it."""
    import pyarrow.compute as pc

    spelled = to_utf8(name)
    short = np.flatnonzero(np.diff(string_buffers(cells)[1]) <= len(spelled) + 8)
    return short[np.asarray(pc.match_substring(cells.take(short), spelled))] if len(short) else short
