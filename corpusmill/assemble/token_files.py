"""The documents of several token files, packed or not, as if they lay whole and end to end in one."""

import os
import threading
from collections.abc import Sequence
from functools import partial
from operator import call
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from corpusmill.arrow import bounds_of
from corpusmill.assemble.order import ORIGIN, Layout, Numbers, Origins, Read
from corpusmill.assemble.reorder import bucket_tokens, sum_by_group
from corpusmill.native.slices import copy_runs
from corpusmill.process import return_freed_memory
from corpusmill.store.checksums import read_array
from corpusmill.store.manifest import Array, Manifest
from corpusmill.store.opening import mismatch
from corpusmill.store.tables import PADDING
from corpusmill.workers.threads import Workers

Runs = tuple[Numbers, Numbers]  # Their starts and their lengths.
_ORIGIN_COLUMNS = ["doc", "file", "row", "hash", "text_bytes"]
SEEK_BYTES = 64 << 10  # Runs that lie further apart than this, on average, are read one by one.
_AT_ONCE = 1 << 17  # Segments that are worked on at a time.


class TokenFiles:
    """A `Source`: one split of several datasets in a folder, with their documents numbered through."""

    def __init__(self, folder: Path, datasets: Sequence[Manifest], split_name: str, workers: Workers) -> None:
        self._workers = workers
        with_split = [its for its in datasets if split_name in its.sides]
        self.files = workers.gather(lambda its: SourceFile(folder, its, split_name), with_split)
        self.first_documents = bounds_of(np.array([file.split.documents for file in self.files], np.int64))

    def origins(self) -> Origins:
        return_freed_memory()
        return _read_origins(self.files, self.first_documents, self._workers)

    def group(self, layouts: Sequence[Layout]) -> tuple[int, list[NDArray[Any]]]:
        """A group is a range of one file. A range that is repeated often is spread over several groups."""
        (layout,) = layouts
        size = bucket_tokens(int(layout.lengths.sum()))
        firsts = [
            first + file.bounds[:-1].searchsorted(np.arange(0, file.bounds[-1], size))
            for first, file in zip(self.first_documents, self.files, strict=False)
        ]
        counts = np.diff(np.concatenate([*firsts, self.first_documents[-1:]]))
        ranges = np.repeat(np.arange(len(counts), dtype=np.min_scalar_type(len(counts))), counts)
        ranges = ranges[layout.documents]
        tokens = sum_by_group(ranges, layout.lengths, len(counts))
        groups_of_range = np.ceil(tokens / (1.5 * size)).astype(np.int64)
        first_groups = 1 + bounds_of(groups_of_range)
        groups: NDArray[Any] = first_groups.astype(np.min_scalar_type(first_groups[-1]))[ranges]
        if groups_of_range.max(initial=0) > 1:
            for first in range(0, len(groups), _AT_ONCE):
                among = groups_of_range[ranges[first : first + _AT_ONCE]]
                groups[first : first + _AT_ONCE] += (np.arange(len(among)) % among).astype(groups.dtype)
        return size, [groups]

    def locate(self, layouts: Sequence[Layout]) -> Read:
        (segments,) = layouts
        at = int(self.first_documents.searchsorted(segments.documents[0], "right")) - 1
        file, lengths = self.files[at], segments.lengths.astype(np.int64)
        starts = file.bounds[segments.documents - self.first_documents[at]] + segments.skipped
        cut_ends = np.cumsum(lengths)[segments.is_truncated] - 1
        return partial(_read, file.arrays, file.runs(starts, lengths), cut_ends, file.manifest.eos_id)


def _read(
    arrays: dict[Array, tuple[Path, str]], runs: Runs, cut_ends: Numbers, eos_id: int | None, array: Array
) -> list[NDArray[Any]]:
    """`cut_ends` are the last tokens of truncated documents, which become EOS."""
    if array not in arrays:
        return [np.ones(runs[1].sum(), np.uint8)]  # The mask of plain text, all of which is trained on.
    values = _read_runs(arrays[array][0], np.dtype(arrays[array][1]), *runs)
    if array == "ids" and eos_id is not None:
        values[cut_ends] = eos_id
    return [values]


class SourceFile:
    """One split of one dataset. Positions count as if its documents were whole, in order and unpadded."""

    def __init__(self, folder: Path, manifest: Manifest, split_name: str) -> None:
        self.manifest, self.split = manifest, manifest.sides[split_name]
        self.arrays = {
            array: (folder / file, dtype) for array, (file, dtype) in manifest.arrays(self.split).items()
        }
        self.index = folder / self.split.index_file
        self.bounds: Numbers = np.fromfile(folder / self.split.offsets_file, "<i8")  # Of its documents.
        # In a packed file: where each contiguous extent begins, by position and in the file.
        self._extents: tuple[Numbers, Numbers] | None = None
        if self.split.segments != self.split.documents:
            self._join_pieces()

    def _join_pieces(self) -> None:
        with pq.ParquetFile(self.index) as index:
            docs = index.read(["doc"], use_threads=False)["doc"].to_numpy()
        pieces = np.argsort(docs, kind="stable")[np.count_nonzero(docs == PADDING) :]
        places, joined = self.bounds[pieces], bounds_of(np.diff(self.bounds)[pieces])
        self.bounds = joined[np.flatnonzero(np.diff(docs[pieces], prepend=-1, append=-2))]
        gaps = np.flatnonzero(np.diff(pieces, prepend=-2) != 1)
        self._extents = np.append(joined[gaps], joined[-1]), places[gaps]

    def runs(self, starts: Numbers, lengths: Numbers) -> Runs:
        """Where these runs lie in the file."""
        return _split_at_gaps(starts, lengths, *self._extents) if self._extents else (starts, lengths)


def _read_runs(path: Path, dtype: np.dtype[Any], starts: Numbers, lengths: Numbers) -> NDArray[Any]:
    bounds, width = bounds_of(lengths), dtype.itemsize
    tokens, low, high = np.empty(bounds[-1], dtype), int(starts.min()), int((starts + lengths).max())
    if (high - low) * width <= len(starts) * SEEK_BYTES:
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


def _split_at_gaps(starts: Numbers, lengths: Numbers, bounds: Numbers, places: Numbers) -> Runs:
    """The runs as they lie in a packed file, given the bounds of its extents and their places there."""
    ends = starts + lengths
    first = bounds.searchsorted(starts, "right") - 1
    counts = bounds.searchsorted(ends) - first
    run = np.repeat(np.arange(len(starts)), counts)
    extent = np.arange(len(run)) + (first - bounds_of(counts)[:-1])[run]
    low, high = np.maximum(starts[run], bounds[extent]), np.minimum(ends[run], bounds[extent + 1])
    return places[extent] + low - bounds[extent], high - low


def _read_origins(files: list[SourceFile], firsts: Numbers, workers: Workers) -> Origins:
    rows, names, names_lock = np.zeros(firsts[-1], ORIGIN), dict[tuple[str, str], int](), threading.Lock()

    def read(file: SourceFile, its_rows: NDArray[np.void], metadata: Any, group: int) -> None:
        with pq.ParquetFile(file.index, metadata=metadata, read_dictionary=["file"]) as index:
            table = index.read_row_group(group, _ORIGIN_COLUMNS, use_threads=False)
        if "text_bytes" not in table.column_names:  # Version 0.1.0 wrote none.
            table = table.append_column("text_bytes", pa.nulls(len(table), pa.int64()))
        table = table.set_column(table.num_columns - 1, "text_bytes", table["text_bytes"].fill_null(-1))
        for batch in table.drop_null().to_batches():  # Padding has no file.
            docs, paths = batch["doc"].to_numpy(), batch["file"].dictionary.to_pylist()
            with names_lock:
                codes = [names.setdefault((file.manifest.source, path), len(names)) for path in paths]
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
