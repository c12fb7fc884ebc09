"""Parts: the cached ids of one chunk, without BOS or EOS, and an Arrow table with a row for each of its records.

A part is a run of pages, a JSON footer, and the footer's size and checksum. A page holds its rows and some
named arrays: the ids, and any mask, sketches and fields. Later stages read one of these at a time, which bounds their
memory whatever the documents' size. Parts are not synced: one that a crash damaged fails its checksums and is
encoded again.

Every table has these columns. `curation.signals` and `chat.encoder` add the others.

    status   a `readers.types.Status`
    file     the index of the record's file in its span
    row      its line or row in that file, from where the chunk begins
    hash     XXH64 of its text
    length   its tokens
"""

import json
import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.readers.columns import FieldColumns, FieldPath, Form, Values
from corpusmill.readers.types import Status
from corpusmill.store.checksums import checksum, fingerprint, read_array
from corpusmill.store.manifest import InputRecord
from corpusmill.store.tables import describe_place
from corpusmill.text import storable

if TYPE_CHECKING:
    from corpusmill.readers.spans import Span

PART_VERSION = 8  # In the key of every part and output. Raise it when a part would come out differently.
PAGE_BYTES, PAGE_ROWS = 8 << 20, 1 << 16  # Of ids, and of records.
_TAIL = 8 + 16
_SMALL_ROWS_BYTES = 512 << 10

Columns = dict[str, Any]  # NumPy or Arrow arrays of one length.


@dataclass(frozen=True)
class Rows:
    """A table with a row for each record, whose columns are read as NumPy arrays without a copy."""

    table: pa.RecordBatch

    @classmethod
    def concat(cls, pieces: Iterable["Rows"]) -> Self:
        return cls(pa.concat_batches([piece.table for piece in pieces]))

    def __len__(self) -> int:
        return len(self.table)

    def __contains__(self, column: str) -> bool:
        return column in self.table.schema.names

    def __getitem__(self, column: str) -> NDArray[Any]:
        values: NDArray[Any] = self.table.column(column).to_numpy(zero_copy_only=False)
        return values

    @property
    def has_text(self) -> NDArray[np.bool_]:
        return self["bytes"] > 0

    def take(self, indices: NDArray[np.intp]) -> "Rows":
        return Rows(self.table.take(indices))

    def with_columns(self, **columns: Any) -> "Rows":
        if not columns:
            return self
        return Rows(
            pa.record_batch(dict(zip(self.table.schema.names, self.table.columns, strict=True)) | columns)
        )


def faulty(conversations: Rows | Columns) -> dict[str, NDArray[np.bool_]]:
    """The records that have each kind of fault whose cause a part keeps."""
    return {
        "refused": conversations["refused"] > 0,
        "malformed": conversations["status"] == Status.MALFORMED,
        "template": conversations["status"] == Status.TEMPLATE,
    }


class DamagedPart(OSError):
    """A transient fault: the next attempt encodes the part again."""


class Section(NamedTuple):
    """Where a page's rows, or one of its arrays, lie in the part."""

    offset: int
    items: int
    dtype: str
    checksum: str

    def read(self, part: Path) -> NDArray[Any]:
        array = read_array(part, self.dtype, self.offset, self.items)
        if checksum(array.view(np.uint8)) != self.checksum:
            raise DamagedPart(f"{part}: this cached part is damaged. The next run encodes it again.")
        return array

    def read_rows(self, part: Path) -> Rows:
        return Rows(pa.ipc.open_stream(pa.py_buffer(self.read(part))).read_next_batch())


_recent_rows = lru_cache(32)(Section.read_rows)  # Several stages in turn read those of a small source.


@dataclass(frozen=True, slots=True)
class Page:
    path: Path
    records: int
    sections: dict[str, Section]

    @property
    def tokens(self) -> int:
        return self.sections["ids"].items

    def read(self, name: str) -> NDArray[Any]:
        return self.sections[name].read(self.path)

    def read_rows(self) -> Rows:
        section = self.sections["rows"]
        return (_recent_rows if section.items <= _SMALL_ROWS_BYTES else Section.read_rows)(section, self.path)

    def read_fields(self, name: str = "fields") -> FieldColumns:
        """The fields of its records that were stored."""
        fields: dict[FieldPath, list[Values]] = {}
        stored = pa.BufferReader(pa.py_buffer(self.read(name)) if name in self.sections else b"")
        while stored.tell() < stored.size():
            records, array = (table := pa.ipc.open_stream(stored).read_all()).combine_chunks().columns
            path, form, keys_left = json.loads(table.column_names[1])
            fields.setdefault(tuple(path), []).append(
                Values(records.to_numpy(), array.chunk(0), Form[form], keys_left)
            )
        return fields

    def read_opening(self, record: int, tokens: int, name: str = "ids") -> NDArray[Any]:
        """At most so many of one record's ids, or of its mask."""
        lengths, (offset, _, dtype, _) = self.read_rows()["length"], self.sections[name]
        start = offset + int(lengths[:record].sum()) * np.dtype(dtype).itemsize
        return read_array(self.path, dtype, start, min(int(lengths[record]), tokens))


@dataclass(frozen=True)
class Part:
    path: Path
    pages: list[Page]
    next_row: int  # Where the next chunk of the same file takes up.
    text_digest: str  # Of its records' text and places.
    stamp: str  # Of the files that it was read from.
    reused: bool = False
    causes: dict[str, str] = field(default_factory=dict)  # Of the first record of each kind in `faulty`.


def read_details(part: Path) -> dict[str, Any]:
    """What is too large to hold for every part: its `unknown_characters`, and the examples of its `edits`."""
    details: dict[str, Any] = (_read_footer(part) or {}).get("details", {})
    return {"unknown_characters": ([], []), "edits": {}} | details


def _serialize_fields(fields: FieldColumns, first: int) -> NDArray[np.uint8]:
    """For a batch whose records are numbered from `first` in its page."""
    stream = pa.BufferOutputStream()
    for path, column in fields.items():
        for records, array, form, keys_left in (values for values in column if len(values.records)):
            table = pa.table([records + first, array], ["record", json.dumps([path, form.name, keys_left])])
            with pa.ipc.new_stream(stream, table.schema) as writer:
                writer.write_table(table)
    return np.frombuffer(stream.getvalue(), np.uint8)


class PartWriter:
    """Writes a part under a temporary name, so that it is either whole or absent."""

    def __init__(self, path: Path) -> None:
        self._path, self._draft = path, path.with_name(f"{path.name}.{os.urandom(4).hex()}.draft")
        self._file = self._draft.open("wb")
        self._pages: list[tuple[int, dict[str, Section]]] = []
        self._rows: list[Rows] = []
        self._arrays = defaultdict[str, list[NDArray[Any]]](list)

    def add(
        self, columns: Columns, arrays: Mapping[str, NDArray[Any]], fields: Mapping[str, FieldColumns]
    ) -> None:
        """Add a batch. A column of two dimensions is stored as an array, to keep the rows quick to read."""
        for name in filter(fields.get, fields):
            self._arrays[name].append(_serialize_fields(fields[name], sum(map(len, self._rows))))
        wide = {name: values.ravel() for name, values in columns.items() if getattr(values, "ndim", 1) > 1}
        self._rows.append(
            Rows(pa.record_batch({name: columns[name] for name in columns if name not in wide}))
        )
        for name, values in {**arrays, **wide}.items():
            self._arrays[name].append(values)
        largest = max(sum(piece.nbytes for piece in self._arrays.get(name, ())) for name in ("ids", *fields))
        if largest >= PAGE_BYTES or sum(map(len, self._rows)) >= PAGE_ROWS:
            self._end_page()

    def _end_page(self) -> None:
        if not self._rows:
            return
        table, stream = (
            (self._rows[0] if len(self._rows) == 1 else Rows.concat(self._rows)).table,
            pa.BufferOutputStream(),
        )
        with pa.ipc.new_stream(stream, table.schema) as writer:
            writer.write_batch(table)
        self._arrays["rows"].append(np.frombuffer(stream.getvalue(), np.uint8))
        self._pages.append((len(table), {name: self._write(pieces) for name, pieces in self._arrays.items()}))
        self._rows.clear()
        self._arrays.clear()

    def _write(self, pieces: list[NDArray[Any]]) -> Section:
        offset, raw = self._file.tell(), [piece.view(np.uint8) for piece in pieces]
        self._file.writelines(piece.data for piece in raw)
        return Section(offset, sum(map(len, pieces)), pieces[0].dtype.str, checksum(*raw))

    def commit(self, **facts: Any) -> Part:
        """Takes the other fields of the `Part`, and its `details`."""
        self._end_page()
        footer: dict[str, Any] = {"pages": self._pages, **facts}
        self._file.write(_footer_bytes(footer))
        self._file.close()
        self._draft.replace(self._path)
        return _part(self._path, **footer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._file.close()
        self._draft.unlink(missing_ok=True)


def open_part(path: Path) -> Part | None:
    """A cached part, checked in full. None if it is absent or damaged."""
    try:
        if (footer := _read_footer(path)) is None:
            return None
        part = _part(path, reused=True, **footer)
        for page in part.pages:
            for name in page.sections:
                page.read(name)
    except (FileNotFoundError, DamagedPart):
        return None
    return part


def restamp(part: Part, stamp: str) -> Part:
    """Note that a part also stands for other files, whose text was found to be the same."""
    footer = (_read_footer(part.path) or {}) | {"stamp": stamp}
    with part.path.open("ab") as file:
        file.write(_footer_bytes(footer))
    return replace(part, stamp=stamp)


def _part(path: Path, *, pages: list[tuple[int, dict[str, Any]]], **facts: Any) -> Part:
    facts.pop("details", None)
    opened = [
        Page(path, records, {name: Section(*section) for name, section in sections.items()})
        for records, sections in pages
    ]
    return Part(path, opened, **facts)


def _footer_bytes(footer: dict[str, Any]) -> bytes:
    encoded = json.dumps(footer).encode()
    return encoded + len(encoded).to_bytes(8, "little") + checksum(encoded).encode()


def _read_footer(path: Path) -> dict[str, Any] | None:
    size = path.stat().st_size
    tail = read_array(path, "u1", max(size - _TAIL, 0), _TAIL).tobytes()
    length = int.from_bytes(tail[:8], "little")
    if length > size - _TAIL:
        return None
    footer = read_array(path, "u1", size - _TAIL - length, length).tobytes()
    return json.loads(footer) if checksum(footer).encode() == tail[8:] else None


@dataclass(frozen=True)
class SourcePage:
    """A page of a part, and where its records lie in the source."""

    stored: Page
    number: int
    records: slice  # Within the source.
    files: NDArray[np.int32]  # The source's number for each of the span's files.
    first_row: int  # The row of its file at which its chunk begins.
    span: "Span"
    chunk: int  # Within the span.
    first_in_chunk: int  # The records of its chunk that come before it.

    def read_rows(self) -> Rows:
        """Its rows, with files and rows counted as in the source."""
        rows = self.stored.read_rows()
        return rows.with_columns(file=self.files[rows["file"]], row=rows["row"] + self.first_row)


@dataclass(frozen=True)
class SourceRecords:
    """A whole source as its parts describe it."""

    source: str
    inputs: list[InputRecord]
    parts: list[Part]
    pages: list[SourcePage]
    is_sample: bool = False  # Reading began within files, so the records' rows are not known.

    def __len__(self) -> int:
        return self.pages[-1].records.stop if self.pages else 0

    @property
    def reused(self) -> int:
        """How many of the parts came from the cache."""
        return sum(part.reused for part in self.parts)

    @property
    def text_digest(self) -> str:
        return fingerprint([part.text_digest for part in self.parts])

    @property
    def causes(self) -> dict[str, str]:
        """Of the first conversation that has each kind of fault."""
        return {kind: cause for part in reversed(self.parts) for kind, cause in part.causes.items()}

    def page_of(self, record: int) -> SourcePage:
        return self.pages[bisect_right(self.pages, record, key=lambda page: page.records.start) - 1]

    def read_opening(self, record: int, tokens: int, name: str = "ids") -> NDArray[Any]:
        """At most so many of one record's ids, or of its mask."""
        page = self.page_of(record)
        return page.stored.read_opening(record - page.records.start, tokens, name)

    def describe_places(self, rows: Rows, chosen: NDArray[np.intp]) -> list[str]:
        """Where some of these records are, as in "a.jsonl line 3"."""
        files = [self.inputs[number] for number in rows["file"][chosen]]
        return [
            file.path if self.is_sample else describe_place(file.path, file.format, row)
            for file, row in zip(files, rows["row"][chosen].tolist(), strict=True)
        ]


def join_parts(
    source: str, inputs: list[InputRecord], spans: Sequence["Span"], parts: list[list[Part]]
) -> SourceRecords:
    """Put the parts of each span in a row. Successive chunks of one file continue each other's rows."""
    numbers = {file.path: number for number, file in enumerate(inputs)}
    pages: list[SourcePage] = []
    previous, first_row, passed = None, 0, 0
    for span, its_parts in zip(spans, parts, strict=True):
        files = np.array([numbers[storable(file.path)] for file in span.files], np.int32)
        for chunk, part in enumerate(its_parts):
            if span.files != previous:
                previous, first_row = span.files, 0
            before = passed
            for page in part.pages:
                records = slice(passed, passed + page.records)
                pages.append(
                    SourcePage(page, len(pages), records, files, first_row, span, chunk, passed - before)
                )
                passed = records.stop
            first_row += part.next_row if len(span.files) == 1 else 0
    return SourceRecords(source, inputs, [part for its_parts in parts for part in its_parts], pages)
