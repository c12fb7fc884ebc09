"""CSV and TSV. A kernel finds the rows and pyarrow.csv their cells, both outside the GIL.

pyarrow.csv cannot be left to find the rows: it joins those after an open quote without an error, accepts text
after a closing quote, and tells no line numbers.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.arrow import Bytes, Positions, binary_array, join_columns, sizes_of, string_buffers
from corpusmill.errors import DataError
from corpusmill.readers.chat_fields import as_json, probe_conversations
from corpusmill.readers.columns import WHOLE_RECORD, FieldPath, Form, Values, find_name
from corpusmill.readers.encoding import to_text, to_utf8
from corpusmill.readers.fields import LISTS, PAIRS, USUAL, Kind, pick_columns
from corpusmill.readers.kernels import Grammar, find_rows
from corpusmill.readers.lines import TAIL, cut_at_records, joined, line_ends, text_pieces
from corpusmill.readers.reader import MB, Dialect, Excerpt, Extent, Head, Layout, Probe, Reader, Records
from corpusmill.readers.types import Status
from corpusmill.settings.model import ReadOptions

_NUMBER_OR_DATE = re.compile(r"(?=\W*\d)[\W\deETZ]+")
_NO_DELIMITER = "\x1f"  # For one column, where spreadsheets leave other locales' delimiters unquoted.
_DIALECTS = [*map(Dialect, ("\t", ",", ";", "|", _NO_DELIMITER)), Dialect("\t", quoted=False)]
_GIVEN = {"tsv": [Dialect("\t")], "tsv-unquoted": [Dialect("\t", quoted=False)]}
# A cell as only a writer that quotes would make it: with a doubled quote, a tab or a line break in it.
_NEEDS_QUOTES = re.compile(rb'[\t\n]"[^"\t\n]*+(?:""|\t|\n)(?:[^"]++|"")*+"(?=\r?\n|\t)')
_SAMPLE_ROWS, _TITLE_ROWS = 200, 30
_DIALECT_BYTES, _QUOTING_BYTES = 32 << 10, 8 * MB


class CsvReader(Reader):
    formats = ("csv",)

    def probe(self, head: Head, layout: Layout, options: ReadOptions) -> Probe:
        place = head.place
        if not (chosen := _choose_dialect(head.stream, layout, options, place)):
            return Probe(
                layout, no_data=f"{place}: the file has no header or rows. Give a source that holds text."
            )
        dialect, body = chosen
        if not head.find_text and not _is_surely_header(dialect.header, body):
            dialect = dialect._replace(header=(), header_line=-1)
        elif numbers_columns(options) and not _is_named(list(dialect.header), _wanted_names(options)):
            numbered = tuple(f"column{at + 1}" for at in range(len(dialect.header)))
            dialect = dialect._replace(
                header=numbered, header_line=0 if head.start.startswith(b"sep=") else -1
            )
        layout = layout._replace(dialect=dialect)
        if not head.find_text:
            return Probe(layout)
        if options.chat:
            return probe_conversations(dialect.header, layout, options.chat_field, place)
        return _probe_text(body, layout, options, place)

    def read(
        self, stream: BinaryIO, layout: Layout, extent: Extent | None, size: int, place: str
    ) -> Iterator[Excerpt]:
        held: list[bytes] = []
        held_bytes = unfinished = line = 0
        for piece in text_pieces(stream, layout, size, place):
            held.append(piece)
            held_bytes += len(piece)
            # A row that is not finished is scanned again only when there is twice as much, to stay linear.
            if held_bytes > 2 * unfinished or held_bytes > layout.max_record:
                records = _take_records(held, line, layout, place, is_last=False)
                unfinished = len(held[0])
                if records.rows:
                    yield Excerpt(records, held_bytes - unfinished, layout, place)
                held_bytes, line = unfinished, line + records.rows
        if held_bytes:
            held += [] if next(filter(None, reversed(held))).endswith(b"\n") else [b"\n"]
            yield Excerpt(_take_records(held, line, layout, place, is_last=True), held_bytes, layout, place)

    def field_names(self, stream: BinaryIO, layout: Layout, place: str) -> Iterable[str]:
        return layout.dialect.header

    def notes(self, layout: Layout, options: ReadOptions) -> Iterator[str]:
        if layout.dialect.header_line > 0:
            yield "Lines above the header are not read in {}."
        if not layout.dialect.quoted and not options.format:
            yield "Quotes are read as text in {} (--format tsv changes it)."

    def decode(self, record: bytes, layout: Layout, *, is_malformed: bool) -> Any:
        """The cells by their names. Those that have none are `column1`, `column2` and so on."""
        if is_malformed:
            raise ValueError("has a stray quote, or more cells than the header")
        cells = _cells_of(record.replace(b"\r\n", b"\n"), layout.dialect)
        header = layout.dialect.header + ("",) * len(cells)
        return {header[at] or f"column{at + 1}": cell for at, cell in enumerate(cells)}


class _Rows(NamedTuple):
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


def _split_rows(pieces: Iterable[bytes | Bytes], dialect: Dialect, *, is_last: bool) -> _Rows:
    data = joined([b"\n", *pieces, TAIL])
    feeds = line_ends(data)
    grammar = Grammar(ord(dialect.delimiter), dialect.quoted, dialect.spaced, len(dialect.header))
    bounds, cells = np.zeros(len(feeds) + 1, np.int64), np.empty(len(feeds), np.int64)
    count = find_rows(data, feeds[-1] + 1, grammar, is_last, bounds, cells)
    return _Rows(data, bounds[: count + 1], cells[:count], feeds.searchsorted(bounds[: count + 1]) - 1)


def _cells_of(row: bytes, dialect: Dialect) -> list[str]:
    """The cells of one well-formed row."""
    if not dialect.quoted or b'"' not in row:
        return to_text(row).rstrip("\r\n").split(dialect.delimiter)
    csv.field_size_limit(max(csv.field_size_limit(), len(row)))
    return next(csv.reader([to_text(row)], delimiter=dialect.delimiter, skipinitialspace=dialect.spaced))


def _unquoted_rows(rows: _Rows, dialect: Dialect) -> Iterator[int]:
    """The rows of a TSV that are faulty or span lines, but would be whole rows if quotes were text."""
    tabs = len(dialect.header) - 1
    for index in np.flatnonzero((rows.cells < 0) | (np.diff(rows.lines) > 1)).tolist():
        lines = rows.raw(index).split(b"\n")[:-1]
        is_indented = any(line.startswith(b"\t") for line in lines[1:])
        if b'"' in lines[0] and not is_indented and all(line.count(b"\t") == tabs for line in lines):
            yield index


def _ask_about_quotes(place: str, line: int) -> DataError:
    return DataError(
        f"{place}: the quotes on line {line + 1} can be read in two ways. Pass --format tsv-unquoted if "
        "they are part of the text, or --format tsv if they enclose cells."
    )


def _take_records(held: list[bytes], line: int, layout: Layout, place: str, *, is_last: bool) -> Records:
    """The records of the finished rows in `held`, which start at `line`. Only the rest stays there."""
    rows = _split_rows(held, layout.dialect, is_last=is_last)
    held.clear()
    _refuse_unreadable(rows, line, layout, place)
    held.append(rows.data[rows.bounds[-1] : -len(TAIL)].tobytes())
    return _records(rows, layout, layout.dialect.header_line - line)


def _refuse_unreadable(rows: _Rows, line: int, layout: Layout, place: str) -> None:
    sizes = np.diff(rows.bounds, append=len(rows.data) - len(TAIL))
    if len(large := np.flatnonzero(sizes > layout.max_record + 2)):
        raise DataError(
            f"{place}: a record is larger than {round(layout.max_record / MB, 5):g} MB. It starts on line "
            f"{line + rows.lines[large[0]] + 1}. If a quote there is never closed, mend it. If it really is "
            "one document, raise --max-record-mb."
        )
    if layout.dialect.quoting_is_assumed and (index := next(_unquoted_rows(rows, layout.dialect), 0)):
        raise _ask_about_quotes(place, line + int(rows.lines[index]))


def _records(rows: _Rows, layout: Layout, header_line: int) -> Records:
    """The records of the rows below the header. Those of each width are parsed together."""
    header, names, wanted = layout.dialect.header, layout.fields.names, layout.wanted_columns
    texts_at = [len(header) - 1 - header[::-1].index(name) for name in names] or [0]
    fields_at = {
        path: at for path in wanted if len(path) == 1 and (at := find_name(path[0], header)) is not None
    }
    is_record = (rows.cells != 0) & (rows.lines[:-1] > header_line)
    is_good = is_record & (rows.cells > max(texts_at))
    found: list[pa.Array] = []
    by_row: dict[FieldPath, list[Values]] = {path: [] for path in fields_at}
    order = np.full(len(rows.cells), is_good.sum())
    for width in np.unique(rows.cells[is_good]).tolist():
        chosen = is_good & (rows.cells == width)
        order[chosen] = sum(map(len, found)) + np.arange(chosen.sum())
        present = {path: at for path, at in fields_at.items() if at < width}
        cells = _parse_cells(rows, chosen, width, [*texts_at, *present.values()], layout.dialect)
        for path in reversed(present):
            by_row[path].append(Values(np.flatnonzero(chosen), cells.pop(), Form.CELL))
        if width == len(header) and (width > 1 or not names):  # Files that were joined repeat their header.
            for index in np.flatnonzero(chosen)[_may_be(cells[0], header[texts_at[0]])]:
                is_record[index] = tuple(map(str.strip, _cells_of(rows.raw(index), layout.dialect))) != header
        found.append(join_columns(cells) if layout.fields.chat is None else _as_json(cells, layout))
    if len(found) != 1 or not np.array_equal(is_good, is_record):
        found = [pa.concat_arrays([*found, pa.array([b""], pa.large_binary())]).take(order[is_record])]
    if WHOLE_RECORD in wanted:
        by_row[WHOLE_RECORD] = [
            Values(np.arange(len(is_record)), binary_array(rows.data, rows.bounds), Form.RECORD)
        ]
    columns = {path: [each.among(is_record) for each in column] for path, column in by_row.items()}
    status = ~is_good[is_record] * np.uint8(Status.MALFORMED)
    return Records(found[0], status, rows.lines[:-1][is_record], int(rows.lines[-1]), columns)


def _as_json(cells: list[pa.Array], layout: Layout) -> pa.Array:
    rows = pa.table(cells, layout.fields.names).to_pylist()
    return pa.array([as_json({k: v or None for k, v in row.items()}) for row in rows], pa.large_binary())


def _parse_cells(
    rows: _Rows, chosen: NDArray[np.bool_], width: int, columns: list[int], dialect: Dialect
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
    short = np.flatnonzero(sizes_of(cells) <= len(spelled) + 8)
    return short[np.asarray(pc.match_substring(cells.take(short), spelled))] if len(short) else short


class _Row(NamedTuple):
    line: int
    is_apart: bool  # A blank line stands above it.
    cells: list[str]  # Stripped. Empty if the row is malformed.
    is_spaced: bool


class _Trial(NamedTuple):
    score: tuple[bool, float, bool]
    dialect: Dialect  # With the header.
    body: list[list[str]]


def _choose_dialect(
    stream: BinaryIO, layout: Layout, options: ReadOptions, place: str
) -> tuple[Dialect, list[list[str]]] | None:
    """The dialect that fits best and the first rows below its header, or None if there is no row."""
    wanted = _wanted_names(options)
    sample, is_whole = _sample(stream, layout, place, _DIALECT_BYTES)
    present = b"".join(lines.data for lines in sample) + _NO_DELIMITER.encode()
    dialects = _GIVEN.get(options.format or "") or [d for d in _DIALECTS if ord(d.delimiter) in present]
    trials = [trial for dialect in dialects if (trial := _try(sample, is_whole, dialect, wanted))]
    if not trials:
        return None
    _, dialect, body = max(trials, key=lambda trial: trial.score)
    if dialect.delimiter == "\t" and options.format not in _GIVEN:
        dialect = _settle_quoting(*_sample(stream, layout, place, _QUOTING_BYTES), dialect, place)
    return dialect, body


def _sample(stream: BinaryIO, layout: Layout, place: str, size: int) -> tuple[list[Bytes], bool]:
    """The first lines, and whether they are all. Past `size`, it reads on a while for enough lines."""
    taken: list[Bytes] = []
    held = feeds = 0
    for lines in cut_at_records(text_pieces(stream, layout, _DIALECT_BYTES, place), layout, place):
        if held >= size and (feeds >= _SAMPLE_ROWS or held >= MB) and feeds > 1:
            return taken, False
        taken.append(lines if len(lines) <= MB else _shortened(lines))
        held, feeds = held + len(taken[-1]), feeds + int(np.count_nonzero(taken[-1] == ord("\n")))
    return taken, True


def _shortened(lines: Bytes) -> Bytes:
    """Lines of which one is very long, without its middle."""
    return np.concatenate([lines[:_DIALECT_BYTES], lines[-2 * _DIALECT_BYTES :]])


def _try(sample: list[Bytes], is_whole: bool, dialect: Dialect, wanted: set[str]) -> _Trial | None:
    """How well a dialect fits the sample, or None if it finds no row."""
    parsed = _first_rows(sample, is_whole, dialect)
    rows = [row for row in parsed if row.cells and not row.cells[0].startswith("sep=")]
    if not rows:
        return None
    at = _find_header(rows, wanted)
    line, _, header, is_spaced = rows[at]
    if is_spaced and not dialect.spaced:
        return _try(sample, is_whole, dialect._replace(spaced=True), wanted)
    below = [row.cells for row in parsed if row.line >= line]
    fit = sum(len(cells) == len(header) for cells in below) / len(below)
    if (len(header) == 1) != (dialect.delimiter == _NO_DELIMITER):
        fit = 0
    elif len(header) == 1:
        fit /= 2  # Any file fits one column.
    score = _is_named(header, wanted) and fit > 0, fit, dialect.quoted
    dialect = dialect._replace(header=tuple(header), header_line=line)
    return _Trial(score, dialect, [row.cells for row in rows[at + 1 :]])


def _first_rows(sample: list[Bytes], is_whole: bool, dialect: Dialect) -> list[_Row]:
    """The first rows that are not blank."""
    rows, parsed, is_apart = _split_rows(sample, dialect, is_last=is_whole), list[_Row](), False
    for index, count in enumerate(rows.cells[1:].tolist(), 1):
        cells = _cells_of(rows.raw(index), dialect) if count > 0 else []
        if count < 0 or any(map(str.strip, cells)):
            is_spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
            parsed.append(_Row(int(rows.lines[index]), is_apart, [cell.strip() for cell in cells], is_spaced))
        is_apart = count >= 0 and not any(map(str.strip, cells))
        if len(parsed) == _SAMPLE_ROWS:
            break
    return parsed


def _find_header(rows: list[_Row], wanted: set[str]) -> int:
    """The first row that can be the header. A later one wins only if what is above it is plainly a title."""
    width = max(Counter(len(row.cells) for row in rows).items(), key=lambda item: item[::-1])[0]
    first = None
    for index, (_, is_apart, cells, _) in enumerate(rows[:_TITLE_ROWS]):
        is_named = _is_named(cells, wanted) and (index == 0 or not any(map(_is_value, cells)))
        if first is None:
            if is_named:
                return index
            # pandas leaves the first cells empty, above its index. A title leaves the last ones empty.
            filled = len(cells) if cells[-1] and not cells[0] else sum(map(bool, cells))
            is_title = width > 1 and not any(cells[1:]) and any(any(row.cells[1:]) for row in rows[index:])
            if len(cells) >= width and filled * 2 >= width and not is_title:
                first = index
        elif is_named:
            above = [row.cells for row in rows[first:index]]
            are_titles = all(any(map(_is_value, row)) or (cells[-1] and not row[-1]) for row in above)
            if are_titles or (is_apart and not any(row.is_apart for row in rows[index + 1 : index + 3])):
                return index
    return first or 0


def _settle_quoting(sample: list[Bytes], is_whole: bool, dialect: Dialect, place: str) -> Dialect:
    """Whether a TSV quotes its cells. Many do not, and their first quote may come late."""
    quoted = dialect._replace(quoted=True)
    rows = _split_rows(sample, quoted, is_last=is_whole)
    header = rows.raw(int(rows.lines[:-1].searchsorted(dialect.header_line, "right")) - 1)
    if b'"' in header:
        return dialect
    width, data = len(dialect.header), rows.data.data
    doubtful = [i for i in _unquoted_rows(rows, quoted) if rows.cells[i] != width or b'""' not in rows.raw(i)]
    # Rows that fit only if quotes are text, or that would hold three whole rows in one cell.
    against = sum(rows.cells[index] != width or rows.raw(index).count(b"\n") > 2 for index in doubtful)
    is_sound = rows.cells == width
    is_sound[doubtful] = False
    is_sound &= np.diff(np.flatnonzero(rows.data == ord('"')).searchsorted(rows.bounds)) > 0
    sound = np.flatnonzero(is_sound).tolist()
    proofs = sum(bool(_NEEDS_QUOTES.search(data, rows.bounds[i] - 1, rows.bounds[i + 1])) for i in sound)
    if against > proofs:
        return dialect._replace(quoted=False)
    joining = [index for index in doubtful if rows.cells[index] == width and rows.raw(index).count(b"\n") > 2]
    if unsettled := joining if proofs else doubtful:
        raise _ask_about_quotes(place, int(rows.lines[unsettled[0]]))
    return quoted._replace(quoting_is_assumed=not proofs)


def _probe_text(body: list[list[str]], layout: Layout, options: ReadOptions, place: str) -> Probe:
    """Choose the text column, from the header and the first rows."""
    dialect, wanted = layout.dialect, _wanted_names(options)
    seen = _column_kinds(dialect.header, body, wanted)
    if not wanted & {name.lower() for name in seen} and any(map(_is_value, dialect.header)):
        raise DataError(
            f"{place}: line {dialect.header_line + 1} looks like data, not like a header. "
            "If it has none, name the text's column by its number, as in --text-column column1."
        )
    records = (
        {name: cell for name, cell in zip(dialect.header, row, strict=False) if not _is_number(cell)}
        for row in body
    )
    fields, example = pick_columns(seen, options, place, records)
    return Probe(layout._replace(fields=fields), fields.names, example=example)


def _is_surely_header(header: tuple[str, ...], body: list[list[str]]) -> bool:
    """Whether a first row only names columns: its cells are short, distinct, and seldom found again below."""
    names = [name for name in header if name]
    are_names = not any(_is_value(name) or len(name) > 30 or name.endswith("?") for name in names)
    rows = [row for row in body if tuple(row) != header]
    echoes = sum(any(name and name == cell for name, cell in zip(header, row, strict=False)) for row in rows)
    return are_names and len(set(names)) == len(names) and echoes * 10 <= len(rows)


def numbers_columns(options: ReadOptions) -> bool:
    """Whether --text-column names only `column1` and the like, as the columns of a file without a header are."""
    numbered = [re.fullmatch(r"column[1-9]\d*", name) for name in options.text_column]
    return bool(numbered) and all(numbered) and not options.text_fallback


def _wanted_names(options: ReadOptions) -> set[str]:
    if options.chat:
        return {*(pair.partition("=")[2].lower() for pair in options.chat_field), *LISTS, *dict(PAIRS)}
    return {*(name.lower() for name in options.text_column), *USUAL}


def _column_kinds(header: tuple[str, ...], body: list[list[str]], wanted: set[str]) -> dict[str, Kind]:
    """Which columns hold text. A few words among numbers, such as N/A, count only if nothing else does."""
    shares = {}
    for column, name in enumerate(header):
        cells = [row[column] for row in body if column < len(row) and row[column]]
        shares[name] = sum(not _is_number(cell) for cell in cells) / max(len(cells), 1)
    least = 0.5 if max(shares.values()) > 0.5 else 0
    return {
        name: Kind.STRING if name.lower() in wanted or share > least else Kind.OTHER
        for name, share in shares.items()
    }


def _is_named(cells: list[str], wanted: set[str]) -> bool:
    return any(cell.lower() in wanted for cell in cells)


def _is_number(cell: str) -> bool:
    return _NUMBER_OR_DATE.fullmatch(cell) is not None


def _is_value(cell: str) -> bool:
    return _is_number(cell) or len(cell.split()) > 3 or cell.endswith((".", "!", "。"))
