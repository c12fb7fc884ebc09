"""The one writer of datasets: token files with their offsets, indexes and masks, and the read-back check.

Documents that keep their order stream through in batches, so nothing is held for all of them.
Any other order is laid out whole, and copied in two passes. A mask is copied exactly as its ids are.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.assemble.order import Integers, Layout, Origins, Read, Source
from corpusmill.errors import OutputError, SettingsError
from corpusmill.exports import export_bytes
from corpusmill.settings.model import Export
from corpusmill.store.checksums import read_array
from corpusmill.store.manifest import Array, FileRecord, Manifest, SplitRecord
from corpusmill.store.tables import INDEX_SCHEMA, PADDING
from corpusmill.store.verify import Map, find_faults
from corpusmill.store.writer import ArrayFile, Range, TokenFileWriter
from corpusmill.workers.threads import Workers

_Key = tuple[str, Array]  # A split's ids, or its mask.
_INDEX_ROWS = 1 << 17  # Index rows that are made at a time.
_BYTES_PER_SEGMENT = 24  # In the offsets and the index, roughly.
_MUST_AGREE: dict[str, Callable[[Manifest], str | None]] = {
    "tokenizers": lambda m: m.tokenizer.fingerprint if m.tokenizer else None,
    "dtypes": lambda m: m.dtype,
    "packing": lambda m: f"{m.pack} of {m.seq_len}" if m.seq_len else m.pack,
    "special ids": lambda m: None if m.has_mask else f"BOS {m.bos_id}, EOS {m.eos_id}",
    "special ids for padding": lambda m: f"pad {m.pad_id}" if m.seq_len else None,
}


class Reordered(NamedTuple):
    """A source's documents in any order."""

    source: Source
    layouts: dict[str, Layout]  # By split.


class Index(NamedTuple):
    """Rows of an index, whose documents are numbered from 0."""

    tables: Iterable[pa.Table]
    documents_cut: int


class Batch(NamedTuple):
    """The next documents of one or more splits, which one worker copies."""

    indexes: dict[str, Index]  # By split.
    read: Callable[[Array], Sequence[Iterable[NDArray[Any]]]]  # For each split, its values in chunks.

    @classmethod
    def of(cls, source: Source, layouts: dict[str, Layout]) -> "Batch":
        """Its index is made at once, so the writer's own thread has only to store it."""
        origins, indexes = source.origins(), {}
        for split_name, layout in layouts.items():
            tables, documents_cut = _index(layout, origins, map)
            indexes[split_name] = Index(list(tables), documents_cut)
        return cls(indexes, partial(_in_one_chunk, source.locate([*layouts.values()])))


def _in_one_chunk(read: Read, array: Array) -> list[list[NDArray[Any]]]:
    return [[values] for values in read(array)]


class Target(NamedTuple):
    """The files to write."""

    paths: dict[str, Path]  # By split.
    dtype: np.dtype[Any]
    seq_len: int | None
    pad_id: int | None
    masked: bool  # A loss mask lies beside each.

    @classmethod
    def of(cls, draft: Manifest, split_name: str, path: Path) -> "Target":
        return cls({split_name: path}, np.dtype(draft.dtype), draft.seq_len, draft.pad_id, draft.has_mask)


class Written(NamedTuple):
    sides: dict[str, SplitRecord]
    files: dict[str, FileRecord]

    @property
    def tokens(self) -> dict[str, int]:
        """By split, without padding."""
        return {split_name: split.tokens - split.padding for split_name, split in self.sides.items()}


def write(documents: Iterable[Batch] | Reordered, target: Target, workers: Workers) -> Written:
    """Write and sync the token file of each split, with its offsets, its index and any mask."""
    paths, dtype, seq_len, pad_id, masked = target
    with ExitStack() as stack:
        # After a fault the drafts go first, which ends a long copy at its next write.
        stack.callback(workers.cancel_and_wait)
        writers = {
            split_name: stack.enter_context(
                TokenFileWriter(path, dtype, seq_len, pad_id, masked, syncs=workers.is_cluster)
            )
            for split_name, path in paths.items()
        }
        if isinstance(documents, Reordered):
            _write_reordered(*documents, writers, workers)
        else:
            _write_batches(documents, writers, workers)
        written = Written({}, {})
        for split_name, writer in writers.items():
            written.sides[split_name], files = writer.finish()
            written.files.update(files)
    return written


def _write_batches(batches: Iterable[Batch], writers: dict[str, TokenFileWriter], workers: Workers) -> None:
    """This thread writes a batch's index, which tells where its tokens belong. A worker then copies them."""
    targets = {
        (split_name, array): target
        for split_name, writer in writers.items()
        for array, target in writer.arrays.items()
    }

    def add_to_index(batch: Batch) -> tuple[Batch, dict[str, int]]:
        starts = {
            split_name: _append(writers[split_name], index) for split_name, index in batch.indexes.items()
        }
        return batch._replace(indexes={}), starts

    files = {key: target.file for key, target in targets.items()}
    first_writer = next(iter(writers.values()))
    copy = partial(_copy, files, [*first_writer.arrays])
    for written in workers.spread(copy, map(add_to_index, batches), shared=first_writer.path.parent):
        for key, its_range in written:
            targets[key].ranges.append(its_range)
        for writer in first_writer.arrays.values():
            writer.start_sync()  # From this thread, since it can wait for the disk.
    for file in writers.values():
        file.pad_last_block()


def _copy(
    files: dict[_Key, ArrayFile], arrays: list[Array], placed: tuple[Batch, dict[str, int]]
) -> list[tuple[_Key, Range]]:
    (batch, starts), written = placed, []
    for array in arrays:
        for (split_name, position), chunks in zip(starts.items(), batch.read(array), strict=True):
            for values in chunks:
                written.append(((split_name, array), files[split_name, array].write_range(position, values)))
                position += len(values)
    return written


def _write_reordered(
    source: Source, layouts: dict[str, Layout], writers: dict[str, TokenFileWriter], workers: Workers
) -> None:
    from corpusmill.assemble.reorder import write_in_two_passes

    if not layouts:  # Every document was dropped.
        return
    write_in_two_passes(
        source, list(layouts.values()), [writers[split_name] for split_name in layouts], workers
    )
    origins = source.origins()  # The index comes second, so that it is made while the disk takes the tokens.
    for split_name, layout in layouts.items():
        _append(writers[split_name], _index(layout, origins, workers.map))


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


def _index_rows(layout: Layout, origins: Origins, truncated: Integers, first: int) -> pa.Table:
    """`truncated` numbers the documents that a mix has cut short, whose size as text is not known."""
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


def check_alike(
    datasets: Sequence[tuple[Path | str, Manifest]], aspects: Iterable[str] = _MUST_AGREE
) -> None:
    """Refuse to join datasets that differ in these aspects. Each comes with its name in messages."""
    for what in aspects:
        paths = {value: path for path, manifest in datasets if (value := _MUST_AGREE[what](manifest))}
        if len(paths) > 1:
            names = " and ".join(f"{path} ({value})" for value, path in paths.items())
            same = "--pack and --seq-len" if what == "packing" else "settings"
            raise SettingsError(f"{names} have different {what}. Build them with the same {same}.")


def dataset_bytes(tokens: int, segments: int, width: int, exports: Sequence[Export], *, masked: bool) -> int:
    """Roughly the disk that a dataset takes, with its mask, index and exports. An id has `width` bytes."""
    exported = export_bytes(exports, token_bytes=tokens * width, segments=segments)
    return tokens * (width + masked) + segments * _BYTES_PER_SEGMENT + exported


def validate_staged(staged: Path, manifest: Manifest, sample_faults: Iterable[str], workers: Workers) -> None:
    """Read a staged dataset back, and raise `OutputError` unless it is fit to be published.

    `sample_faults` compares some documents with their source. It is run only if all else is right.
    """
    spread = partial(workers.spread, shared=staged)
    faults = chain(_count_faults(manifest), find_faults(staged, manifest, map=spread), sample_faults)
    if fault := next(faults, None):
        raise OutputError(
            f"validation failed, so nothing was published: {fault} "
            "Try --force; if that fails too, check the disk and report a bug.",
            source=manifest.source,
        )


def _count_faults(manifest: Manifest) -> Iterator[str]:
    counts, sides = manifest.counts, manifest.sides.values()
    documents = sum(split.documents for split in sides) if sides else sum(manifest.exported_text.values())
    if counts.records != documents + sum(counts.dropped.values()):
        yield f"{counts.records:,} records were read, but {documents:,} written and {counts.dropped} dropped."
    expected = counts.text_tokens - counts.truncated_tokens + documents * manifest.specials.per_document
    if expected != (written := sum(split.tokens - split.padding for split in sides)):
        yield f"{expected:,} tokens were kept, but {written:,} written."


def read_segment(
    folder: Path, manifest: Manifest, split: SplitRecord, segment: int, array: Array
) -> NDArray[Any]:
    file, dtype = manifest.arrays(split)[array]
    start, end = read_array(folder / split.offsets_file, "<u8", segment * 8, 2).tolist()
    return read_array(folder / file, dtype, start * np.dtype(dtype).itemsize, end - start)
