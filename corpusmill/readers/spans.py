"""Spans and their chunks: the same two ways of reading for every format."""

import io
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import BinaryIO

from xxhash import xxh3_64

from corpusmill.arrow import string_buffers
from corpusmill.readers.batches import assemble
from corpusmill.readers.csv.rows import read_rows
from corpusmill.readers.encoding import count_invalid_bytes
from corpusmill.readers.json.elements import json_pieces
from corpusmill.readers.layout import MB, Excerpt, Extent, Layout, Records
from corpusmill.readers.tables.files import read_table
from corpusmill.readers.text.lines import range_pieces, text_pieces, whole_records
from corpusmill.readers.text.records import read_separated
from corpusmill.readers.tiny_files import read_tiny
from corpusmill.readers.types import BATCH_BYTES, READER_VERSION, Chunk, TextBatch
from corpusmill.sources.locations import Storage
from corpusmill.sources.types import InputFile

_SMALLEST_READ = 64


@dataclass(frozen=True)
class FileSpan:
    """Whole files, or an extent of one. Unless it is sequential, it is its own only chunk."""

    storage: Storage = field(repr=False, compare=False)
    files: tuple[InputFile, ...]
    layouts: tuple[Layout, ...]
    extent: Extent | None = None
    chunk_bytes: int | None = None  # Given if it is sequential.
    digest = ""

    @property
    def size(self) -> int:
        return self.extent.size if self.extent else sum(file.size for file in self.files)

    @property
    def sequential(self) -> bool:
        return self.chunk_bytes is not None

    @cached_property
    def identity(self) -> str:
        numbers = {layout: number for number, layout in enumerate(dict.fromkeys(self.layouts))}
        files = [
            (file.path, file.size, file.version, numbers[layout])
            for file, layout in zip(self.files, self.layouts, strict=True)
        ]
        layouts = [[*layout[:-1], *([layout.where.identity] if layout.where else [])] for layout in numbers]
        return json.dumps([READER_VERSION, files, layouts, self.extent and self.extent[:2], self.chunk_bytes])

    def chunks(self) -> Iterator[Chunk]:
        return iter([self]) if self.chunk_bytes is None else self._held_chunks(self.chunk_bytes)

    def batches(self, batch_bytes: int = BATCH_BYTES) -> Iterator[TextBatch]:
        return assemble(self._all_excerpts(batch_bytes), batch_bytes)

    def count_invalid_bytes(self, path: str) -> int:
        file, layout = next(
            each for each in zip(self.files, self.layouts, strict=True) if each[0].path == path
        )
        if layout.encoding != "utf-8" or layout.format in ("parquet", "arrow"):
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

    def _held_chunks(self, chunk_bytes: int) -> Iterator[Chunk]:
        excerpts: list[Excerpt] = []
        held = reported = 0
        with self.storage.open(self.files[0]) as stream:
            origin = None if self.extent else 0
            for excerpt in self._excerpts(stream, 0, min(chunk_bytes, BATCH_BYTES // 4)):
                origin = stream.tell() if origin is None else origin
                if held >= chunk_bytes:
                    passed = min(max(stream.tell() - origin, reported), self.size)
                    yield _HeldChunk(excerpts, passed - reported)
                    excerpts, held, reported = [], 0, passed
                excerpts.append(excerpt)
                held += excerpt.held_bytes
        yield _HeldChunk(excerpts, self.size - reported)

    def _excerpts(self, stream: BinaryIO, index: int, size: int) -> Iterator[Excerpt]:
        layout, place = self.layouts[index], self.storage.place(self.files[index].path)
        size = max(size, _SMALLEST_READ)
        if layout.compression is None and layout.format not in ("parquet", "arrow"):
            size = min(size, max(self.files[index].size, _SMALLEST_READ))  # A read allocates all it asks for.
        return read_excerpts(stream, layout, self.extent, size, place)


def _is_plain(layout: Layout) -> bool:
    """Whether a file's bytes are its lines, just as they are."""
    return layout.encoding == "utf-8" and layout._replace(unit="line").splits_by_bytes


def read_excerpts(
    stream: BinaryIO, layout: Layout, extent: Extent | None, size: int, place: str
) -> Iterator[Excerpt]:
    """A file of any format, or an extent of it, in excerpts of about `size` bytes."""
    if layout.format in ("parquet", "arrow"):
        return read_table(stream, layout, extent, size, place)
    if extent is not None:
        pieces = range_pieces(stream, layout, extent, size, place)
    else:
        pieces = (json_pieces if layout.format == "json" else text_pieces)(stream, layout, size, place)
    if layout.format == "csv":
        return read_rows(pieces, layout, place)
    if layout.separator:
        return read_separated(pieces, layout, place)
    return (Excerpt(lines, len(lines), layout, place) for lines in whole_records(pieces, layout, place))


@dataclass(frozen=True)
class _HeldChunk:
    excerpts: list[Excerpt] = field(repr=False)
    size: int

    @property
    def digest(self) -> str:
        state = xxh3_64()
        for content in (excerpt.content for excerpt in self.excerpts):
            for array in string_buffers(content.texts) if isinstance(content, Records) else [content]:
                state.update(array if isinstance(array, bytes) else array.data)
            for group in content.groups if isinstance(content, Records) else ():
                state.update(group.serialized())
        return state.hexdigest()

    def batches(self, batch_bytes: int = BATCH_BYTES) -> Iterator[TextBatch]:
        return assemble(self.excerpts, batch_bytes)
