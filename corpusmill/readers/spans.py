"""Spans, their chunks, and the batches that a reader's excerpts become. This is the same for every format."""

import io
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import accumulate, chain, groupby, pairwise
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64

from corpusmill.arrow import Bytes, Positions, cut_points, string_buffers
from corpusmill.errors import DataError
from corpusmill.readers.columns import WHOLE_RECORD, concatenate
from corpusmill.readers.encoding import NAME_THE_ENCODING, count_invalid_bytes, is_all_utf8, repair
from corpusmill.readers.formats import READERS
from corpusmill.readers.lines import LineReader, text_pieces
from corpusmill.readers.reader import MB, Excerpt, Extent, Layout, Parsed, Reader, Records
from corpusmill.readers.streams import read_tiny
from corpusmill.readers.types import BATCH_BYTES, READER_VERSION, Status, TextBatch
from corpusmill.sources.locations import Storage
from corpusmill.sources.types import InputFile

_SMALLEST_READ = 64


@dataclass(frozen=True)
class Span:
    """What one worker can read by itself: an extent of a file, a bundle of files, or an unsplittable file.

    It is small and picklable. Successive chunks of the same single file continue each other's rows.
    """

    storage: Storage = field(repr=False, compare=False)
    files: tuple[InputFile, ...]
    layouts: tuple[Layout, ...]
    extent: Extent | None = None
    chunk_bytes: int | None = None  # Given if it is sequential.
    limit: tuple[int, int] | None = None  # It ends after so many chunks, and so many records of the next.

    @property
    def reader(self) -> Reader:
        """That of its first file."""
        return READERS[self.layouts[0].format]

    @property
    def size(self) -> int:
        """Stored bytes, for showing progress."""
        return self.extent.size if self.extent else sum(file.size for file in self.files)

    @property
    def sequential(self) -> bool:
        """Whether it can give several chunks, which are then held in memory. Otherwise it gives one."""
        return self.chunk_bytes is not None

    @cached_property
    def identity(self) -> str:
        """All that decides its chunks and their records."""
        numbers = {layout: number for number, layout in enumerate(dict.fromkeys(self.layouts))}
        files = [
            (file.path, file.size, file.version, numbers[layout])
            for file, layout in zip(self.files, self.layouts, strict=True)
        ]
        extent = self.extent and self.extent[:2]
        return json.dumps([READER_VERSION, files, [*numbers], extent, self.chunk_bytes, self.limit])

    def chunks(self) -> Iterator["Chunk"]:
        chunks = self._held_chunks(self.chunk_bytes) if self.chunk_bytes else [Chunk(self, self.size)]
        for number, chunk in enumerate(chunks):
            if self.limit and number == self.limit[0]:
                yield replace(chunk, limit=self.limit[1])
                return
            yield chunk

    def batches(self, batch_bytes: int = BATCH_BYTES) -> Iterator[TextBatch]:
        """All of its records as one stream, whatever its chunks and its limit."""
        return assemble(self._all_excerpts(batch_bytes), batch_bytes)

    def count_invalid_bytes(self, path: str) -> int:
        """Those at the start of one of its files, if that is read as UTF-8 and shows no sign of being so."""
        index = [file.path for file in self.files].index(path)
        file, layout = self.files[index], self.layouts[index]
        if layout.encoding != "utf-8" or not READERS[layout.format].is_text:
            return 0
        with self.storage.open(file) as stream:
            return count_invalid_bytes(text_pieces(stream, layout, MB, self.storage.place(path)))

    def _all_excerpts(self, size: int) -> Iterator[Excerpt]:
        is_plain = cache(_is_plain)
        contents = [None] if self.extent else read_tiny(self.storage, self.files)
        for index, (file, layout, content) in enumerate(zip(self.files, self.layouts, contents, strict=True)):
            if content and is_plain(layout):  # With very many files, each step that is spared counts.
                lines = content if content.endswith(b"\n") else content + b"\n"
                yield Excerpt(lines, len(lines), layout, self.storage.place(file.path), index)
                continue
            with self.storage.open(file) if content is None else io.BytesIO(content) as stream:
                for excerpt in self._excerpts(stream, index, size):
                    yield excerpt._replace(file=index) if index else excerpt

    def _held_chunks(self, chunk_bytes: int) -> Iterator["Chunk"]:
        excerpts: list[Excerpt] = []
        held = reported = 0
        with self.storage.open(self.files[0]) as stream:
            origin = None if self.extent else 0
            for excerpt in self._excerpts(stream, 0, min(chunk_bytes, BATCH_BYTES // 4)):
                origin = stream.tell() if origin is None else origin
                if held >= chunk_bytes:
                    passed = min(max(stream.tell() - origin, reported), self.size)
                    yield Chunk(excerpts, passed - reported)
                    excerpts, held, reported = [], 0, passed
                excerpts.append(excerpt)
                held += excerpt.held_bytes
        yield Chunk(excerpts, self.size - reported)

    def _excerpts(self, stream: BinaryIO, index: int, size: int) -> Iterator[Excerpt]:
        layout, place = self.layouts[index], self.storage.place(self.files[index].path)
        reader, size = READERS[layout.format], max(size, _SMALLEST_READ)
        if layout.compression is None and reader.is_text:
            size = min(size, max(self.files[index].size, _SMALLEST_READ))  # A read allocates all it asks for.
        return reader.read(stream, layout, self.extent, size, place)


def _is_plain(layout: Layout) -> bool:
    """Whether a file's bytes are its lines, just as they are."""
    reader, by_line = READERS[layout.format], layout._replace(unit="line")
    return isinstance(reader, LineReader) and layout.encoding == "utf-8" and reader.can_seek(by_line)


@dataclass(frozen=True)
class Chunk:
    """About `chunk_mb` of text: the unit that is encoded and cached. Any thread may read it."""

    records: Span | list[Excerpt] = field(repr=False)  # A span still to be read, or what is held of one.
    size: int  # Its share of the span's `size`.
    limit: int | None = None  # It ends after so many records.

    @property
    def digest(self) -> str:
        """Of a held chunk's content, since a stream's own checksum comes only at its end. Otherwise ""."""
        if isinstance(self.records, Span):
            return ""
        state = xxh3_64()
        for content in (excerpt.content for excerpt in self.records):
            if not isinstance(content, Records):
                state.update(content if isinstance(content, bytes) else content.data)
                continue
            for array in string_buffers(content.texts):
                state.update(array.data)
            for values in chain.from_iterable(content.columns.values()):
                state.update(pa.record_batch([values.records, values.array], ["", ""]).serialize())
        return state.hexdigest()

    def batches(self, batch_bytes: int = BATCH_BYTES) -> Iterator[TextBatch]:
        if isinstance(self.records, Span):
            batches = self.records.batches(batch_bytes)
        else:
            batches = assemble(self.records, batch_bytes)
        return batches if self.limit is None else _first_records(batches, self.limit)


def _first_records(batches: Iterable[TextBatch], wanted: int) -> Iterator[TextBatch]:
    for batch in batches:
        if len(batch.texts) >= wanted:
            yield replace(batch.slice(0, wanted), next_row=int(batch.row[wanted - 1]) + 1)
            return
        wanted -= len(batch.texts)
        yield batch


def single_files(spans: Iterable[Span]) -> Iterator[Span]:
    """The spans of a plan, with each bundle taken apart."""
    for span in spans:
        for file, layout in zip(span.files, span.layouts, strict=True):
            yield replace(span, files=(file,), layouts=(layout,))


def refuse_rare_accents(repaired: Mapping[str, Span], given: str | None) -> None:
    """Fail where the files with repaired records, each given with a span of it, are not UTF-8 at all.

    Western text can have so few accents that each looks like a stray byte. Only the whole file tells.
    """
    invalid = 0
    for path, span in () if given else repaired.items():
        if (invalid := invalid + span.count_invalid_bytes(path)) > 1:
            raise DataError(
                f"{path}: what is not ASCII in it is not valid UTF-8. {NAME_THE_ENCODING} "
                "If it is damaged UTF-8, --encoding utf-8 replaces those bytes with U+FFFD."
            )


class SingleRecord(NamedTuple):
    row: int
    status: Status
    text: str
    whole: Any  # Its value in the column `WHOLE_RECORD`, if that was read: a dict or bytes.


def single_records(span: Span, rows: Collection[int] | None = None) -> Iterator[SingleRecord]:
    """The records of a span of one whole file as Python values, or only those in some rows."""
    for batch in span.batches():
        chosen = np.full(len(batch.row), True) if rows is None else np.isin(batch.row, list(rows))
        whole: dict[int, Any] = {}
        for values in batch.columns.get(WHOLE_RECORD, ()):
            values = values.only(chosen[values.records])
            whole.update(zip(values.records.tolist(), values.array.to_pylist(), strict=True))
        for at in np.flatnonzero(chosen).tolist():
            yield SingleRecord(
                int(batch.row[at]), Status(batch.status[at]), batch.texts[at].as_py(), whole.get(at)
            )


def assemble(excerpts: Iterable[Excerpt], batch_bytes: int) -> Iterator[TextBatch]:
    """One chunk's batches: at least one, and each across as many files as it takes to fill it."""
    file = passed = 0
    for group in _groups(excerpts, batch_bytes):
        records, counts, rows = _parse(group)
        files = [excerpt.file for excerpt in group]
        places = {excerpt.file: excerpt.place for excerpt in group}
        layouts = {excerpt.file: excerpt.layout for excerpt in group}
        group.clear()  # Frees the unparsed lines, which are as large as their texts.
        first_rows = []
        for number, count in zip(files, rows, strict=True):
            if number != file:
                file, passed = number, 0
            first_rows.append(passed)
            passed += count
        row = records.row + np.repeat(np.array(first_rows, np.int64), counts)
        file_of = np.repeat(np.array(files, np.int32), counts)
        whole = TextBatch(*_checked(records), file_of, row, passed, records.columns, places, layouts)
        batches = [whole.slice(*bounds) for bounds in pairwise(cut_points(whole.texts, batch_bytes))]
        del records, whole  # So a stage that replaces a batch's text frees the old one.
        while batches:
            yield batches.pop(0)


def _groups(excerpts: Iterable[Excerpt], batch_bytes: int) -> Iterator[list[Excerpt]]:
    group: list[Excerpt] = []
    size, any_given = 0, False
    for excerpt in excerpts:
        group.append(excerpt)
        size += excerpt.held_bytes
        if size >= batch_bytes * 0.75:  # An excerpt cut to `batch_bytes` falls a little short of it.
            yield group
            group, size, any_given = [], 0, True
    if group or not any_given:
        yield group


def _parse(group: Sequence[Excerpt]) -> Parsed:
    parsed = []
    for layout, run in groupby(group, key=lambda excerpt: excerpt.layout):
        alike = list(run)
        if isinstance(alike[0].content, Records):
            contents = (cast(Records, excerpt.content) for excerpt in alike)
            parsed += [(records, [len(records.row)], [records.rows]) for records in contents]
        else:
            parsed.append(READERS[layout.format].parse_excerpts(alike))
    if len(parsed) == 1:
        return parsed[0]
    rows = [count for _, _, counts in parsed for count in counts]
    firsts = accumulate((len(records.row) for records, _, _ in parsed), initial=0)
    whole = Records(
        pa.concat_arrays([records.texts for records, _, _ in parsed] or [pa.nulls(0, pa.large_binary())]),
        np.concatenate([np.zeros(0, np.uint8), *(records.status for records, _, _ in parsed)]),
        np.concatenate([np.zeros(0, np.int64), *(records.row for records, _, _ in parsed)]),
        sum(rows),
        concatenate(zip(firsts, (records.columns for records, _, _ in parsed), strict=False)),
    )
    return whole, [count for _, counts, _ in parsed for count in counts], rows


def _checked(records: Records) -> tuple[pa.Array, NDArray[np.uint8]]:
    """The texts as valid UTF-8, with U+FFFD for what was not, and each record's status."""
    data, bounds = string_buffers(records.texts)
    status = records.status.copy()
    status[(bounds[1:] == bounds[:-1]) & (status == Status.OK)] = Status.EMPTY
    if is_all_utf8(data, bounds):
        return records.texts.view(pa.large_string()), status
    values = records.texts.to_pylist()
    for index in _invalid_records(data, bounds, 0, len(values)):
        values[index], status[index] = repair(values[index])
    return pa.array(values, pa.large_binary()).view(pa.large_string()), status


def _invalid_records(data: Bytes, bounds: Positions, start: int, stop: int) -> Iterator[int]:
    """The records that may not be UTF-8, found by halving so that a few cost little."""
    if stop - start <= 16:
        yield from (index for index in range(start, stop) if bounds[index] < bounds[index + 1])
        return
    for low, high in pairwise([start, (start + stop) // 2, stop]):
        if not is_all_utf8(data[bounds[low] : bounds[high]], bounds[low : high + 1] - bounds[low]):
            yield from _invalid_records(data, bounds, low, high)
