"""The one writer of datasets: token files with their offsets, indexes and masks.

Documents that keep their order stream through in batches, so nothing is held for all of them.
Any other order is laid out whole, and copied in two passes. A mask takes the same way as its ids.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.assemble.order import Layout, Narrow, Origins, Source
from corpusmill.store.manifest import FileRecord, Manifest, TokenSet
from corpusmill.store.tables import INDEX_SCHEMA, PADDING
from corpusmill.store.verify import Map
from corpusmill.store.writer import Array, TokenFileWriter
from corpusmill.workers.threads import Workers

_INDEX_ROWS = 1 << 17  # Made at a time.


class Reordered(NamedTuple):
    """A source's documents in any order."""

    source: Source
    layouts: dict[str, Layout]  # By split.


class Index(NamedTuple):
    """Rows of an index, whose documents are numbered from 0."""

    tables: Iterable[pa.Table]
    documents_cut: int


class Batch(NamedTuple):
    """The next documents of one or more splits, which one thread copies."""

    indexes: dict[str, Index]  # By split.
    read: Callable[[Array], Sequence[Iterable[NDArray[Any]]]]  # For each split, its values in chunks.

    @classmethod
    def of(cls, source: Source, layouts: dict[str, Layout]) -> "Batch":
        indexes = {split: _index(layout, source.origins(), map) for split, layout in layouts.items()}
        return cls(indexes, lambda array: [[values] for values in source.read([*layouts.values()], array)])


class Target(NamedTuple):
    """The files to write."""

    paths: dict[str, Path]  # By split.
    dtype: np.dtype[Any]
    seq_len: int | None
    pad_id: int | None
    masked: bool  # A loss mask lies beside each.

    @classmethod
    def of(cls, draft: Manifest, split: str, path: Path) -> "Target":
        return cls({split: path}, np.dtype(draft.dtype), draft.seq_len, draft.pad_id, draft.has_mask)


class Written(NamedTuple):
    sides: dict[str, TokenSet]
    files: dict[str, FileRecord]

    @property
    def tokens(self) -> dict[str, int]:
        """By split, without padding."""
        return {split: side.tokens - side.padding for split, side in self.sides.items()}


def write(documents: Iterable[Batch] | Reordered, target: Target, workers: Workers) -> Written:
    """Write and sync the token file of each split, with its offsets, its index and any mask."""
    paths, dtype, seq_len, pad_id, masked = target
    with ExitStack() as stack:
        writers = {
            split: stack.enter_context(TokenFileWriter(path, dtype, seq_len, pad_id, masked))
            for split, path in paths.items()
        }
        stack.callback(workers.cancel_and_wait)  # No thread may write to a file that is closed.
        if isinstance(documents, Reordered):
            _write_reordered(*documents, writers, workers)
        else:
            _write_batches(documents, writers, workers)
        finished = {split: writer.finish() for split, writer in writers.items()}
    sides = {split: side for split, (side, _) in finished.items()}
    return Written(sides, {name: record for _, files in finished.values() for name, record in files.items()})


def _write_batches(batches: Iterable[Batch], writers: dict[str, TokenFileWriter], workers: Workers) -> None:
    """This thread writes a batch's index, which tells where its tokens belong. A worker then copies them."""
    first_writer = next(iter(writers.values()))
    abandoned = threading.Event()  # A batch can be a whole file, which an interrupt must not wait for.

    def add_to_index(batch: Batch) -> tuple[Batch, dict[str, int]]:
        starts = {split: _append(writers[split], index) for split, index in batch.indexes.items()}
        return batch._replace(indexes={}), starts

    def copy(placed: tuple[Batch, dict[str, int]]) -> None:
        batch, starts = placed
        for array in first_writer.arrays:
            for (split, position), chunks in zip(starts.items(), batch.read(array), strict=True):
                for values in chunks:
                    if abandoned.is_set():
                        return
                    writers[split].arrays[array].write_final(position, values)
                    position += len(values)

    try:
        for _ in workers.map(copy, map(add_to_index, batches)):
            first_writer.start_sync()  # From this thread, since it can wait for the disk.
    finally:
        abandoned.set()
    for writer in writers.values():
        writer.pad_last_block()


def _write_reordered(
    source: Source, layouts: dict[str, Layout], writers: dict[str, TokenFileWriter], workers: Workers
) -> None:
    from corpusmill.assemble.reorder import write_in_two_passes

    if not layouts:  # Every document was dropped.
        return
    write_in_two_passes(source, list(layouts.values()), [writers[split] for split in layouts], workers)
    origins = source.origins()  # The index comes second, so that it is made while the disk takes the tokens.
    for split, layout in layouts.items():
        _append(writers[split], _index(layout, origins, workers.map))


def _append(writer: TokenFileWriter, index: Index) -> int:
    """Number the documents after those that the file has. Returns the position at which their tokens belong."""
    position, first = writer.tokens, writer.documents
    for table in index.tables:
        docs = table["doc"].to_numpy()
        writer.add_segments(table.set_column(1, "doc", [np.where(docs == PADDING, PADDING, docs + first)]))
    writer.documents_cut += index.documents_cut
    return position


def _index(layout: Layout, origins: Origins, map: Map) -> Index:
    rows = partial(_index_rows, layout, origins, layout.numbers[layout.is_truncated])
    return Index(map(rows, range(0, len(layout.numbers), _INDEX_ROWS)), layout.documents_cut)


def _index_rows(layout: Layout, origins: Origins, truncated: Narrow, first: int) -> pa.Table:
    """`truncated` has the numbers of the documents whose text bytes are therefore not known."""
    segments = layout.take(slice(first, first + _INDEX_ROWS))
    rows, is_padding = np.take(origins.rows, segments.documents), segments.numbers == PADDING
    rows["row"][is_padding], rows["hash"][is_padding] = PADDING, 0
    files = pa.array(rows["file"].copy(), mask=is_padding if is_padding.any() else None)
    text_bytes = rows["text_bytes"].astype(np.int64)
    text_bytes[np.isin(segments.numbers, truncated)] = -1
    text_bytes[is_padding | (segments.skipped > 0)] = 0
    columns = {
        "length": segments.lengths.astype(np.int64),
        "doc": segments.numbers.astype(np.int64),
        "source": origins.sources.take(files),
        "file": origins.files.take(files),
        "row": rows["row"].copy(),
        "hash": rows["hash"].copy(),
        "text_bytes": pa.array(text_bytes, mask=text_bytes < 0),
    }
    return pa.table(columns, schema=INDEX_SCHEMA)
