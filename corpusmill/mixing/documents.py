"""The documents of several token files, packed or not, as if they lay whole and end to end in one."""

import os
import threading
from functools import partial
from operator import call
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from corpusmill.arrow import bounds_of
from corpusmill.native.runs import copy_runs
from corpusmill.packing.segments import Numbers
from corpusmill.store.checksums import read_array
from corpusmill.store.manifest import TokenSet
from corpusmill.store.opening import mismatch
from corpusmill.store.tables import PADDING
from corpusmill.workers.threads import Workers

ORIGIN = np.dtype([("row", "<i8"), ("hash", "<u8"), ("file", "<i4"), ("text_bytes", "<i4")])
_ORIGIN_COLUMNS = ["doc", "file", "row", "hash", "text_bytes"]
_SEEK_BYTES = 64 << 10  # Runs that lie further apart than this, on average, are read one by one.


class Origins(NamedTuple):
    """Where each document came from. Its `file` is a place in both arrays of names."""

    rows: NDArray[np.void]  # A negative `text_bytes` stands for null.
    sources: pa.Array
    files: pa.Array


class SourceFile:
    """One side of one source. Positions count as if its documents were whole, in order and unpadded."""

    def __init__(self, folder: Path, source: str, side: TokenSet, dtype: str, eos_id: int | None) -> None:
        self.eos_id, self.has_mask = eos_id, side.trained_tokens is not None
        self.source, self.side, self.dtype = source, side, np.dtype(dtype)
        self.path, self.index = folder / side.file, folder / side.index_file
        self.bounds: Numbers = np.fromfile(folder / side.offsets_file, "<i8")  # Of its documents.
        # In a packed file: where each stretch without a gap begins, by position and in the file.
        self._stretches: tuple[Numbers, Numbers] | None = None
        if side.segments != side.documents:
            self._join_pieces()

    def _join_pieces(self) -> None:
        with pq.ParquetFile(self.index) as index:
            docs = index.read(["doc"], use_threads=False)["doc"].to_numpy()
        pieces = np.argsort(docs, kind="stable")[np.count_nonzero(docs == PADDING) :]
        places, joined = self.bounds[pieces], bounds_of(np.diff(self.bounds)[pieces])
        self.bounds = joined[np.flatnonzero(np.diff(docs[pieces], prepend=-1, append=-2))]
        gaps = np.flatnonzero(np.diff(pieces, prepend=-2) != 1)
        self._stretches = np.append(joined[gaps], joined[-1]), places[gaps]

    def read(self, starts: Numbers, lengths: Numbers) -> NDArray[Any]:
        """These runs of tokens, end to end."""
        return self._read(self.path, self.dtype, starts, lengths)

    def read_mask(self, starts: Numbers, lengths: Numbers) -> NDArray[Any]:
        """Likewise of the mask. Text is trained on whole."""
        if not self.has_mask:
            return np.ones(lengths.sum(), np.uint8)
        return self._read(self.path.with_name(self.side.mask_file), np.dtype("u1"), starts, lengths)

    def _read(self, path: Path, dtype: np.dtype[Any], starts: Numbers, lengths: Numbers) -> NDArray[Any]:
        if self._stretches:
            starts, lengths = _split_at_gaps(starts, lengths, *self._stretches)
        bounds, width = bounds_of(lengths), dtype.itemsize
        tokens, low, high = np.empty(bounds[-1], dtype), int(starts.min()), int((starts + lengths).max())
        if (high - low) * width <= len(starts) * _SEEK_BYTES:
            nearby = read_array(path, dtype, low * width, high - low)
            if len(nearby) < high - low:
                raise mismatch(path, "it ends early")
            copy_runs(tokens, bounds[:-1], nearby, starts - low, lengths)
            return tokens
        with path.open("rb", buffering=0) as file:
            for at in np.argsort(starts).tolist():
                run = tokens[bounds[at] : bounds[at + 1]]
                if os.preadv(file.fileno(), [run.data], int(starts[at]) * width) < run.nbytes:
                    raise mismatch(path, "it ends early")
        return tokens


def _split_at_gaps(
    starts: Numbers, lengths: Numbers, bounds: Numbers, places: Numbers
) -> tuple[Numbers, Numbers]:
    """The runs as they lie in a packed file, given the bounds of its stretches and their places there."""
    ends = starts + lengths
    first = bounds.searchsorted(starts, "right") - 1
    counts = bounds.searchsorted(ends) - first
    run = np.repeat(np.arange(len(starts)), counts)
    stretch = np.arange(len(run)) + (first - bounds_of(counts)[:-1])[run]
    low, high = np.maximum(starts[run], bounds[stretch]), np.minimum(ends[run], bounds[stretch + 1])
    return places[stretch] + low - bounds[stretch], high - low


def read_origins(files: list[SourceFile], workers: Workers) -> Origins:
    """For the documents of all the files, numbered through."""
    firsts = bounds_of(np.array([file.side.documents for file in files], np.int64))
    rows, names, naming = np.zeros(firsts[-1], ORIGIN), dict[tuple[str, str], int](), threading.Lock()

    def read(file: SourceFile, its_rows: NDArray[np.void], metadata: Any, group: int) -> None:
        with pq.ParquetFile(file.index, metadata=metadata, read_dictionary=["file"]) as index:
            table = index.read_row_group(group, _ORIGIN_COLUMNS, use_threads=False)
        if "text_bytes" not in table.column_names:  # Version 0.1.0 wrote none.
            table = table.append_column("text_bytes", pa.nulls(len(table), pa.int64()))
        table = table.set_column(table.num_columns - 1, "text_bytes", table["text_bytes"].fill_null(-1))
        for batch in table.drop_null().to_batches():  # Padding has no file.
            docs, paths = batch["doc"].to_numpy(), batch["file"].dictionary.to_pylist()
            with naming:
                codes = [names.setdefault((file.source, path), len(names)) for path in paths]
            its_rows["row"][docs], its_rows["hash"][docs] = batch["row"].to_numpy(), batch["hash"].to_numpy()
            its_rows["file"][docs] = np.array(codes, np.int32)[batch["file"].indices.to_numpy()]
            sizes = batch["text_bytes"].to_numpy()
            its_rows["text_bytes"][docs[sizes != 0]] = sizes[sizes != 0]  # A document's later pieces have 0.

    calls = (
        partial(read, file, rows[first:], metadata, group)
        for file, first in zip(files, firsts, strict=False)
        for metadata in [pq.read_metadata(file.index)]
        for group in range(metadata.num_row_groups)
    )
    workers.gather(call, calls)
    sources, paths = (pa.array([name[at] for name in names], pa.string()) for at in (0, 1))
    return Origins(rows, sources, paths)
