"""Writing one token file with its offsets, its index and any mask."""

import ctypes
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.errors import OutputError
from corpusmill.store.checksums import checksum, record_file
from corpusmill.store.manifest import Array as Array
from corpusmill.store.manifest import FileRecord, SplitRecord
from corpusmill.store.tables import INDEX_SCHEMA, PADDING, TableWriter

_MASK = np.dtype("u1")
_SYNC_FILE_RANGE_WRITE = 2
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)  # Linux alone has it.


class Range(NamedTuple):
    """Values that lie in their final place."""

    position: int
    size: int  # In bytes.
    checksum: str
    trained: int  # Of a mask.


@dataclass(frozen=True)
class ArrayFile:
    """A file with a value for each token, which any thread or machine that is given this can write to.

    Its name is new for each attempt. So a worker that was frozen, and writes late, cannot reach a later file.
    """

    path: Path
    dtype: np.dtype[Any]
    pad: int
    # Each write waits for the disk. One machine cannot sync another's writes, and NFS would widen them to pages.
    syncs: bool

    def write(self, pieces: Iterable[tuple[int, NDArray[Any]]]) -> None:
        """Put values at their positions. By `pwrite`: a writable memory map dies of SIGBUS on a full disk."""
        descriptor = os.open(self.path, os.O_WRONLY | (os.O_DSYNC if self.syncs else 0))
        try:
            for position, values in pieces:
                rest, offset = values.view(np.uint8).data, position * self.dtype.itemsize
                while rest:
                    written = os.pwrite(descriptor, rest, offset)
                    rest, offset = rest[written:], offset + written
        finally:
            os.close(descriptor)

    def write_range(self, position: int, values: NDArray[Any]) -> Range:
        self.write([(position, values)])
        trained = int(np.count_nonzero(values)) if self.dtype == _MASK else 0
        return Range(position, values.nbytes, checksum(values), trained)


@contextmanager
def draft_file(folder: Path, dtype: np.dtype[Any], pad: int, syncs: bool) -> Iterator[ArrayFile]:
    """An empty file, which is removed afterwards unless it has been renamed."""
    path = folder / f"{os.urandom(16).hex()}.draft"
    path.touch()
    try:
        yield ArrayFile(path, dtype, pad, syncs)
    finally:
        path.unlink(missing_ok=True)


class ArrayWriter:
    """Collects the ranges that were written to an `ArrayFile`, and gives the file its name."""

    def __init__(self, path: Path, dtype: np.dtype[Any], pad: int, syncs: bool, stack: ExitStack) -> None:
        self.path, self.file = path, stack.enter_context(draft_file(path.parent, dtype, pad, syncs))
        self.ranges: list[Range] = []
        self._handle = stack.enter_context(self.file.path.open("wb", buffering=0))

    def write_final(self, position: int, values: NDArray[Any]) -> None:
        self.ranges.append(self.file.write_range(position, values))

    def start_sync(self, first: int = 0, stop: int = 0) -> None:
        """Let the disk take these tokens, or all, while the rest is made. Any fault shows in `finish`."""
        if _sync_file_range:
            extent = (ctypes.c_int64(tokens * self.file.dtype.itemsize) for tokens in (first, stop - first))
            _sync_file_range(self._handle.fileno(), *extent, _SYNC_FILE_RANGE_WRITE)

    def sync(self, tokens: int) -> FileRecord:
        """Sync and name a file that should now have so many values, and describe it."""
        os.fsync(self._handle.fileno())
        blocks = [(its.size, its.checksum) for its in sorted(self.ranges) if its.size]
        record = FileRecord(size=tokens * self.file.dtype.itemsize, blocks=blocks)
        if sum(size for size, _ in blocks) != record.size:
            raise OutputError(
                f"{self.path}: the tokens written do not match the plan. Please report this bug."
            )
        self.file.path.replace(self.path)
        return record


class TokenFileWriter(ArrayWriter):
    """Takes segments in order from one thread, and their tokens in any order from many."""

    def __init__(
        self,
        path: Path,
        dtype: np.dtype[Any],
        seq_len: int | None,
        pad_id: int | None = None,
        masked: bool = False,
        *,
        syncs: bool = False,
    ) -> None:
        self.seq_len = seq_len
        self.tokens = self.documents = 0  # In the segments added so far.
        self.documents_cut = 0  # Those that lie in more than one block, which the caller counts.
        self._names = SplitRecord(file=path.name, tokens=0, documents=0, segments=0)
        self._segments = self._padding = 0
        self._text_bytes: int | None = 0
        with ExitStack() as stack:
            super().__init__(path, dtype, pad_id or 0, syncs, stack)
            self._mask = (
                ArrayWriter(path.with_name(self._names.mask_file), _MASK, 0, syncs, stack) if masked else None
            )
            self._offsets = stack.enter_context(path.with_name(self._names.offsets_file).open("wb"))
            self._index = stack.enter_context(
                TableWriter(path.with_name(self._names.index_file), INDEX_SCHEMA)
            )
            if seq_len:
                self._fill = stack.enter_context(path.with_name(self._names.fill_file).open("wb"))
            self._open = stack.pop_all()
        self._offsets.write(bytes(8))

    @property
    def arrays(self) -> dict[Array, ArrayWriter]:
        return {"ids": self, "mask": self._mask} if self._mask else {"ids": self}

    def add_segments(self, index: pa.Table) -> int:
        """Append rows of `INDEX_SCHEMA`, and return the position at which their tokens belong.

        Documents are numbered from 0 as they first appear. Padding ends a block.
        The `text_bytes` column may be absent, as it is from the indexes of version 0.1.0.
        """
        start = self.tokens
        if not len(index):
            return start
        lengths, docs = index["length"].to_numpy(), index["doc"].to_numpy()
        ends = start + np.cumsum(lengths, dtype=np.int64)
        self.tokens = int(ends[-1])
        self._offsets.write(ends.astype("<u8").data)
        padding = docs == PADDING
        if "text_bytes" not in index.column_names:
            index = index.append_column("text_bytes", pa.array(np.zeros_like(lengths), mask=~padding))
        self._index.write(index)
        if self._text_bytes is not None:
            sizes = index["text_bytes"]
            self._text_bytes = None if sizes.null_count else self._text_bytes + int(sizes.to_numpy().sum())
        if self.seq_len:
            fill = np.full(self.tokens // self.seq_len - start // self.seq_len, self.seq_len, "<u4")
            fill[(ends[padding] - 1) // self.seq_len - start // self.seq_len] = (
                self.seq_len - lengths[padding]
            )
            self._fill.write(fill.data)
        self._segments += len(index)
        self.documents = max(self.documents, int(docs.max()) + 1)
        self._padding += int(lengths[padding].sum())
        return start

    def pad_last_block(self) -> None:
        if self.seq_len and (room := -self.tokens % self.seq_len):
            row = {"length": room, "doc": PADDING, "row": PADDING, "hash": 0, "text_bytes": 0}
            position = self.add_segments(pa.Table.from_pylist([row], INDEX_SCHEMA))
            for writer in self.arrays.values():
                writer.write_final(position, np.full(room, writer.file.pad, writer.file.dtype))

    def finish(self) -> tuple[SplitRecord, dict[str, FileRecord]]:
        """Sync and close the files, and describe them for the manifest."""
        files = {each.path.name: each.sync(self.tokens) for each in self.arrays.values()}
        self._open.close()
        names = [self._names.offsets_file, self._names.index_file]
        names += [self._names.fill_file] if self.seq_len else []
        split = SplitRecord(
            file=self.path.name,
            tokens=self.tokens,
            documents=self.documents,
            segments=self._segments,
            padding=self._padding,
            documents_cut=self.documents_cut,
            trained_tokens=sum(its.trained for its in self._mask.ranges) if self._mask else None,
            text_bytes=self._text_bytes,
        )
        return split, files | {name: record_file(self.path.with_name(name)) for name in names}

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._open.__exit__(kind, error, trace)
