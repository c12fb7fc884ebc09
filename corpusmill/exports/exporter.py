"""What the writers of all formats share: reading a staged token file, and recording the files they make."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from corpusmill.store.checksums import RANGE_BYTES, read_array, record_file
from corpusmill.store.manifest import FileRecord, Manifest, TokenSet
from corpusmill.store.tables import PADDING

_NO_HARD_LINKS = {errno.EPERM, errno.EACCES, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV, errno.EMLINK}


@dataclass(frozen=True)
class Exporter:
    """Reads one staged token file for a format's writer, and records the files that the writer makes."""

    folder: Path
    manifest: Manifest
    role: str  # "train" or "val"
    records: dict[str, FileRecord]
    check_stop: Callable[[], object]

    @property
    def side(self) -> TokenSet:
        return self.manifest.sides[self.role]

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.manifest.dtype).newbyteorder("<")

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            yield file
        self.records[name] = record_file(path)

    def link_tokens(self, name: str) -> None:
        self.link(self.side.file, name)

    def link(self, original: str, name: str) -> None:
        """Give a file of the set another name, or copy it where the file system cannot."""
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(self.folder / original, self.folder / name)
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            self.copy(original, name, 0, self.manifest.files[original].size)
        self.records[name] = self.manifest.files[original]

    def copy(self, original: str, name: str, start: int, end: int) -> None:
        """Make a file of these bytes of another."""
        with self.create(name) as file:
            for first in range(start, end, RANGE_BYTES):
                self.check_stop()
                file.write(
                    read_array(self.folder / original, "u1", first, min(RANGE_BYTES, end - first)).data
                )

    def tokens(self, start: int, end: int) -> Iterator[NDArray[Any]]:
        path, step = self.folder / self.side.file, RANGE_BYTES // self.dtype.itemsize
        for first in range(start, end, step):
            self.check_stop()
            yield read_array(path, self.dtype, first * self.dtype.itemsize, min(step, end - first))

    def segments(self, *columns: str) -> Iterator[pa.RecordBatch]:
        """The index without its padding, in batches, with each segment's `start` and `end` added."""
        position = 0
        with pq.ParquetFile(self.folder / self.side.index_file, pre_buffer=False) as index:
            for batch in index.iter_batches(columns=["length", "doc", *columns], use_threads=False):
                self.check_stop()
                lengths = batch["length"].to_numpy()
                ends = position + np.cumsum(lengths)
                position += int(lengths.sum())
                batch = batch.append_column("start", pa.array(ends - lengths))
                yield batch.append_column("end", pa.array(ends)).filter(pc.not_equal(batch["doc"], PADDING))
