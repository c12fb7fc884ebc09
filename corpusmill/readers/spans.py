"""Spans and their chunks: the same two ways of reading for every format."""

import json
from collections.abc import Iterator
from dataclasses import astuple, dataclass, field
from functools import cached_property
from typing import BinaryIO

from xxhash import xxh3_64

from corpusmill.arrow import string_buffers
from corpusmill.readers.batches import assemble
from corpusmill.readers.delimited import read_delimited
from corpusmill.readers.layout import Block, Layout, Part, Records
from corpusmill.readers.lines import read_lines
from corpusmill.readers.tables import read_table
from corpusmill.readers.types import BATCH_BYTES, READER_VERSION, Chunk, TextBatch
from corpusmill.sources.locations import Storage
from corpusmill.sources.types import InputFile

_SMALLEST_READ = 64


@dataclass(frozen=True)
class FileSpan:
    """Whole files, or a part of one. Unless it is sequential, it is its own only chunk."""

    storage: Storage = field(repr=False, compare=False)
    files: tuple[InputFile, ...]
    layouts: tuple[Layout, ...]
    part: Part | None = None
    chunk_bytes: int | None = None  # Given if it is sequential.
    digest = ""

    @property
    def size(self) -> int:
        return self.part.size if self.part else sum(file.size for file in self.files)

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
        layouts = [astuple(layout) for layout in numbers]
        return json.dumps([READER_VERSION, files, layouts, self.part and self.part[:2], self.chunk_bytes])

    def chunks(self) -> Iterator[Chunk]:
        return iter([self]) if self.chunk_bytes is None else self._held_chunks(self.chunk_bytes)

    def batches(self, batch_bytes: int = BATCH_BYTES) -> Iterator[TextBatch]:
        return assemble(self._all_blocks(batch_bytes), batch_bytes)

    def _all_blocks(self, size: int) -> Iterator[Block]:
        for index, file in enumerate(self.files):
            with self.storage.open(file) as stream:
                for block in self._blocks(stream, index, size):
                    yield block._replace(file=index) if index else block

    def _held_chunks(self, chunk_bytes: int) -> Iterator[Chunk]:
        blocks: list[Block] = []
        held = reported = 0
        with self.storage.open(self.files[0]) as stream:
            origin = None if self.part else 0
            for block in self._blocks(stream, 0, min(chunk_bytes, BATCH_BYTES // 4)):
                origin = stream.tell() if origin is None else origin
                if held >= chunk_bytes:
                    passed = min(max(stream.tell() - origin, reported), self.size)
                    yield _HeldChunk(blocks, passed - reported)
                    blocks, held, reported = [], 0, passed
                blocks.append(block)
                held += block.size
        yield _HeldChunk(blocks, self.size - reported)

    def _blocks(self, stream: BinaryIO, index: int, size: int) -> Iterator[Block]:
        layout, place = self.layouts[index], self.storage.place(self.files[index].path)
        size = max(size, _SMALLEST_READ)
        if layout.format in ("parquet", "arrow"):
            return read_table(stream, layout, self.part, size, place)
        if layout.compression is None:
            size = min(size, max(self.files[index].size, _SMALLEST_READ))  # A read allocates all it asks for.
        if layout.format == "csv":
            return read_delimited(stream, layout, size, place)
        return read_lines(stream, layout, self.part, size, place)


@dataclass(frozen=True)
class _HeldChunk:
    blocks: list[Block] = field(repr=False)
    size: int

    @property
    def digest(self) -> str:
        state = xxh3_64()
        for content in (block.content for block in self.blocks):
            for array in string_buffers(content.texts) if isinstance(content, Records) else [content]:
                state.update(array.data)
        return state.hexdigest()

    def batches(self, batch_bytes: int = BATCH_BYTES) -> Iterator[TextBatch]:
        return assemble(self.blocks, batch_bytes)
