"""Records with all of their fields, as Python values. This is for benchmarks, which are small.

No text field is needed or guessed. A benchmark must be read whole, so a malformed record is an error.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, BinaryIO

from corpusmill.errors import DataError
from corpusmill.readers.batches import assemble
from corpusmill.readers.csv.probe import choose_dialect, is_surely_header
from corpusmill.readers.csv.rows import cells_of, split_rows
from corpusmill.readers.encoding import repair
from corpusmill.readers.fields import Record, flat, text_sizes
from corpusmill.readers.json import values
from corpusmill.readers.json.elements import find_records, json_pieces
from corpusmill.readers.layout import MB, Layout
from corpusmill.readers.plan import nothing_to_read
from corpusmill.readers.probe import probe_file
from corpusmill.readers.spans import read_excerpts
from corpusmill.readers.tables.files import whole_rows
from corpusmill.readers.text.lines import text_pieces, whole_records
from corpusmill.readers.text.units import choose_unit
from corpusmill.readers.types import Status
from corpusmill.settings.model import ReadOptions
from corpusmill.sources import names
from corpusmill.sources.locations import Storage
from corpusmill.sources.types import Listing

Numbered = Iterator[tuple[int, Any]]
_SURROGATE = re.compile("[\ud800-\udfff]")
_LIST_SHARE = 0.9  # An object only wraps its lists if they hold this much of its text.
_LONGEST_TITLE = 100  # Characters. A longer string beside an inner list is a passage that belongs to it.


def read_whole_records(
    listing: Listing, options: ReadOptions | None = None
) -> Iterator[tuple[str, int, Any]]:
    """Each record's file, its row as the index counts it, and its value.

    A text file's record is a string. A CSV file's is a dict of strings, whose keys are `column1`,
    `column2` and so on if it has no header. A lone JSON object that wraps lists gives their elements.
    """
    options = options or ReadOptions()
    storage = Storage.of(listing)
    if not listing.files:
        raise DataError(nothing_to_read(storage, listing))
    files = [(file, probe_file(storage, file, options, find_text=False).layout) for file in listing.files]
    texts = [(file, layout) for file, layout in files if layout.format == "text" and not layout.separator]
    unit = options.text_unit or (choose_unit(storage, texts) if texts else "line")
    for file, layout in files:
        if layout.format == "text" and not layout.separator:
            layout = layout._replace(unit=unit, unit_is_guessed=not options.text_unit)
        place = storage.place(file.path)
        with storage.open(file) as stream:
            for row, value in _records(stream, layout, options, place):
                try:
                    yield file.path, row, _plain(value)
                except RecursionError:
                    raise _malformed(place, row, "is nested too deeply") from None


def _records(stream: BinaryIO, layout: Layout, options: ReadOptions, place: str) -> Numbered:
    if layout.format in ("parquet", "arrow"):
        return enumerate(whole_rows(stream, layout, place))
    if layout.format == "text":
        return _text_records(stream, layout, place)
    if layout.format == "csv":
        return _csv_records(stream, layout, options, place)
    if options.records:
        prefix = find_records(stream, layout, options.records, place)
        return _json_records(stream, layout._replace(format="json", records=prefix), place)
    records = _json_records(stream, layout, place)
    first = list(islice(records, 2))
    may_wrap = layout.format == "json" or names.FORMATS.get(names.suffix(place)) != "jsonl"
    if may_wrap and len(first) == 1 and isinstance(first[0][1], dict):
        return enumerate(_unwrapped([first[0][1]], is_outermost=True))
    return chain(first, records)


def _text_records(stream: BinaryIO, layout: Layout, place: str) -> Numbered:
    for batch in assemble(read_excerpts(stream, layout, None, MB, place), MB):
        for row, status, text in zip(batch.row.tolist(), batch.status, batch.texts.to_pylist(), strict=True):
            if status == Status.GARBLED:
                raise _garbled(place, row)
            yield row, text


def _json_records(stream: BinaryIO, layout: Layout, place: str) -> Numbered:
    pieces = whole_records(json_pieces(stream, layout, MB, place), layout, place)
    noun = "line" if layout.format == "jsonl" else "record"
    for row, line in enumerate(line for lines in pieces for line in lines.tobytes().split(b"\n")[:-1]):
        value = values.parse(_as_utf8(line, place, row))
        if value is values.NOT_JSON:
            raise _malformed(place, row, "is not valid JSON", noun)
        if value is not values.BLANK:
            yield row, value


def _csv_records(stream: BinaryIO, layout: Layout, options: ReadOptions, place: str) -> Numbered:
    if not (chosen := choose_dialect(stream, layout, options, place)):
        return
    dialect, body = chosen
    if not is_surely_header(dialect.header, body):
        dialect = dialect._replace(header=(), header_line=-1)
    rows = split_rows([*text_pieces(stream, layout, MB, place), b"\n"], dialect, is_last=True)
    for index, (row, count) in enumerate(zip(rows.lines.tolist(), rows.cells.tolist(), strict=False)):
        if row <= dialect.header_line or not count:
            continue
        if count < 0:
            raise _malformed(place, row, "has a stray quote, or more cells than the header", "line")
        cells = cells_of(_as_utf8(rows.raw(index), place, row).replace(b"\r\n", b"\n"), dialect)
        keys = dialect.header + ("",) * (len(cells) - len(dialect.header))
        if tuple(map(str.strip, cells)) != dialect.header:  # Files that were joined repeat their header.
            yield row, {keys[at] or f"column{at + 1}": cell for at, cell in enumerate(cells)}


def _unwrapped(objects: list[Record], *, is_outermost: bool) -> list[Record]:
    """The elements of the innermost lists that can be taken out of the objects with no passage lost."""
    inner: list[Record] = []
    beside: list[str] = []
    pending: list[Any] = list(reversed(objects))
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            pending += reversed(value.values())
        elif isinstance(value, list) and all(isinstance(item, dict) for item in flat(value)):
            inner += flat(value)
        else:
            beside += _strings(flat(value))
    inside, outside = text_sizes(inner).total(), text_sizes(objects).total()
    has_passage = not is_outermost and any(len(text) > _LONGEST_TITLE for text in beside)
    if not inside or inside < _LIST_SHARE * outside or has_passage:
        return objects
    return _unwrapped(inner, is_outermost=False)


def _strings(items: Iterable[Any]) -> Iterator[str]:
    return (item for item in items if isinstance(item, str))


def _plain(value: Any) -> Any:
    """The value with lists for tuples, and with valid text for strings and for bytes that are text."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes) and b"\0" not in value:  # Images and sound have NULs.
        return value.decode(errors="replace")
    return _SURROGATE.sub("\ufffd", value) if isinstance(value, str) else value


def _as_utf8(record: bytes, place: str, row: int) -> bytes:
    mended, status = repair(record)
    if status == Status.GARBLED:
        raise _garbled(place, row)
    return mended


def _garbled(place: str, row: int) -> DataError:
    return DataError(f"{place}: line {row + 1} is not valid UTF-8. Convert the file to UTF-8.")


def _malformed(place: str, row: int, cause: str, noun: str = "record") -> DataError:
    return DataError(f"{place}: {noun} {row + 1} {cause}. Mend it, or download the file again.")
