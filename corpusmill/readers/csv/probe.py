"""Looking into a CSV or TSV file: its delimiter, its quoting, its header and its text column."""

import re
from collections import Counter
from typing import BinaryIO, NamedTuple

import numpy as np

from corpusmill.arrow import Bytes
from corpusmill.errors import DataError
from corpusmill.readers.conversations import probe_conversations
from corpusmill.readers.csv.rows import ask_about_quotes, cells_of, split_rows, unquoted_rows
from corpusmill.readers.fields import LISTS, PAIRS, USUAL, Kind, pick_columns
from corpusmill.readers.layout import MB, Dialect, Layout, Probe
from corpusmill.readers.text.lines import text_pieces, whole_records
from corpusmill.settings.model import ReadOptions

_NUMBER_OR_DATE = re.compile(r"(?=\W*\d)[\W\deETZ]+")
_NO_DELIMITER = "\x1f"  # For one column, where spreadsheets leave other locales' delimiters unquoted.
_DIALECTS = [*map(Dialect, ("\t", ",", ";", "|", _NO_DELIMITER)), Dialect("\t", quoted=False)]
_GIVEN = {"tsv": [Dialect("\t")], "tsv-unquoted": [Dialect("\t", quoted=False)]}
# A cell as only a writer that quotes would make it: with a doubled quote, a tab or a line break in it.
_NEEDS_QUOTES = re.compile(rb'[\t\n]"[^"\t\n]*+(?:""|\t|\n)(?:[^"]++|"")*+"(?=\r?\n|\t)')
_SAMPLE_ROWS, _TITLE_ROWS = 200, 30
_DIALECT_BYTES, _QUOTING_BYTES = 32 << 10, 8 * MB


class _Row(NamedTuple):
    line: int
    is_apart: bool  # A blank line stands above it.
    cells: list[str]  # Stripped. Empty if the row is malformed.
    is_spaced: bool


class _Trial(NamedTuple):
    score: tuple[bool, float, bool]
    dialect: Dialect  # With the header.
    body: list[list[str]]


def choose_dialect(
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


def probe_csv(stream: BinaryIO, layout: Layout, options: ReadOptions, place: str) -> Probe:
    if not (chosen := choose_dialect(stream, layout, options, place)):
        return Probe(
            layout, no_data=f"{place}: the file has no header or rows. Give a source that holds text."
        )
    (dialect, body), wanted = chosen, _wanted_names(options)
    if options.chat:
        return probe_conversations(
            dialect.header, layout._replace(dialect=dialect), options.chat_field, place
        )
    seen = _column_kinds(dialect.header, body, wanted)
    if not wanted & {name.lower() for name in seen} and any(map(_is_value, dialect.header)):
        raise DataError(
            f"{place}: line {dialect.header_line + 1} looks like data, not like a header. "
            "Add a first line that names the columns, with `text` for the text."
        )
    records = (
        {name: cell for name, cell in zip(dialect.header, row, strict=False) if not _is_number(cell)}
        for row in body
    )
    fields, example = pick_columns(seen, options, place, records)
    return Probe(layout._replace(dialect=dialect, fields=fields), fields.names, example=example)


def is_surely_header(header: tuple[str, ...], body: list[list[str]]) -> bool:
    """Whether a first row only names columns: its cells are short, distinct, and seldom found again below."""
    names = [name for name in header if name]
    are_names = not any(_is_value(name) or len(name) > 30 or name.endswith("?") for name in names)
    rows = [row for row in body if tuple(row) != header]
    echoes = sum(any(name and name == cell for name, cell in zip(header, row, strict=False)) for row in rows)
    return are_names and len(set(names)) == len(names) and echoes * 10 <= len(rows)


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


def _sample(stream: BinaryIO, layout: Layout, place: str, size: int) -> tuple[list[Bytes], bool]:
    """The first lines, and whether they are all. Past `size`, it reads on a while for enough lines."""
    taken: list[Bytes] = []
    held = feeds = 0
    for lines in whole_records(text_pieces(stream, layout, _DIALECT_BYTES, place), layout, place):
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
    parsed = _parse(sample, is_whole, dialect)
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


def _parse(sample: list[Bytes], is_whole: bool, dialect: Dialect) -> list[_Row]:
    """The first rows that are not blank."""
    rows, parsed, is_apart = split_rows(sample, dialect, is_last=is_whole), list[_Row](), False
    for index, count in enumerate(rows.cells[1:].tolist(), 1):
        cells = cells_of(rows.raw(index), dialect) if count > 0 else []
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
    rows = split_rows(sample, quoted, is_last=is_whole)
    header = rows.raw(int(rows.lines[:-1].searchsorted(dialect.header_line, "right")) - 1)
    if b'"' in header:
        return dialect
    width, data = len(dialect.header), rows.data.data
    doubtful = [i for i in unquoted_rows(rows, quoted) if rows.cells[i] != width or b'""' not in rows.raw(i)]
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
        raise ask_about_quotes(place, int(rows.lines[unsettled[0]]))
    return quoted._replace(quoting_is_assumed=not proofs)


def _is_named(cells: list[str], wanted: set[str]) -> bool:
    return any(cell.lower() in wanted for cell in cells)


def _is_number(cell: str) -> bool:
    return _NUMBER_OR_DATE.fullmatch(cell) is not None


def _is_value(cell: str) -> bool:
    return _is_number(cell) or len(cell.split()) > 3 or cell.endswith((".", "!", "。"))
