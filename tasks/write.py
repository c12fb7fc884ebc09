"""Write: copy tokens from the parts to their planned places, in parallel, and write each file's index."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from corpusmill.exports import write_exports
from corpusmill.packing.reorder import write_reordered
from corpusmill.packing.segments import Segments, Stretch, frame
from corpusmill.settings.model import Export
from corpusmill.store.checksums import record_file
from corpusmill.store.manifest import FileRecord, Manifest, SpecialIds, TokenSet
from corpusmill.store.parts import Page
from corpusmill.store.records import SourceRecords
from corpusmill.store.tables import DROPPED_SUFFIX, INDEX_SCHEMA, PADDING
from corpusmill.store.writer import ArrayWriter, TokenFileWriter
from corpusmill.tasks.pack import Packed
from corpusmill.tasks.select import Selection
from corpusmill.workers.threads import Workers

_MASK_SPECIALS = SpecialIds(bos=None, eos=None, pad=0)
_INDEX_ROWS = 1 << 18  # Rows of the index that are made at a time.


class Written(NamedTuple):
    sides: dict[str, TokenSet]
    files: dict[str, FileRecord]

    @property
    def tokens(self) -> dict[str, int]:
        """By side, without padding."""
        return {name: side.tokens - side.padding for name, side in self.sides.items()}


class TokenFiles(NamedTuple):
    """The files to write."""

    paths: dict[str, Path]  # By side.
    dtype: np.dtype[Any]
    seq_len: int | None
    masked: bool  # A loss mask lies beside each.


def write(packed: Packed, selection: Selection, target: TokenFiles, workers: Workers) -> Written:
    """Write each side's token file, with its offsets and index beside it."""
    (paths, dtype, seq_len, masked), records, specials = target, selection.records, selection.specials
    with ExitStack() as stack:
        writers = {
            side: stack.enter_context(TokenFileWriter(path, dtype, seq_len, masked=masked))
            for side, path in paths.items()
        }
        stack.callback(workers.cancel_and_wait)  # No thread may write to a file that is closed.
        input_paths = pa.array([file.path for file in records.inputs], pa.string())
        copier = _Copier(records, input_paths, writers, specials, workers)
        (copier.in_reading_order if packed.in_reading_order else copier.in_new_order)(packed)
        finished = {side: writer.finish() for side, writer in writers.items()}
    sides = {side: token_set for side, (token_set, _) in finished.items()}
    return Written(sides, {name: record for _, files in finished.values() for name, record in files.items()})


def write_companions(
    staged: Path, manifest: Manifest, exports: Sequence[Export], workers: Workers
) -> Manifest:
    """Write the exports, and add them and the list of dropped records to the manifest."""
    files = manifest.files | write_exports(staged, manifest, exports, check_stop=workers.raise_if_stopped)
    if manifest.counts.dropped:
        files[manifest.name + DROPPED_SUFFIX] = record_file(staged / (manifest.name + DROPPED_SUFFIX))
    return manifest.model_copy(update={"files": files})


@dataclass(frozen=True)
class _Copier:
    records: SourceRecords
    input_paths: pa.Array
    writers: dict[str, TokenFileWriter]
    specials: SpecialIds
    workers: Workers

    def in_reading_order(self, packed: Packed) -> None:
        copying: deque[Future[None]] = deque()
        for stretches in packed.stretches:
            positions = [self._add_to_index(stretch) for stretch in stretches]
            copying.append(self.workers.submit(self._copy_page, stretches, positions))
            if len(copying) > self.workers.depth:
                self._await_copy(copying.popleft())
        for future in copying:
            self._await_copy(future)

    def in_new_order(self, packed: Packed) -> None:
        (stretches,) = packed.stretches
        for stretch in stretches:
            self._add_to_index(stretch)
        sides = [(self.writers[stretch.side], stretch.segments) for stretch in stretches]
        pages = [page.stored for page in self.records.pages]
        write_reordered(sides, pages, self.specials, self.workers)
        if masks := [(writer.mask, segments) for writer, segments in sides if writer.mask]:
            write_reordered(masks, [page.mask for page in pages], _MASK_SPECIALS, self.workers)

    def _copy_page(self, stretches: list[Stretch], positions: list[int]) -> None:
        number, writers = stretches[0].segments["page"][0], [self.writers[each.side] for each in stretches]
        page = None if number == PADDING else self.records.pages[number].stored
        _copy(page, writers, stretches, positions, self.specials)
        if masks := [writer.mask for writer in writers if writer.mask]:
            _copy(page and page.mask, masks, stretches, positions, _MASK_SPECIALS)

    def _await_copy(self, copy: Future[None]) -> None:
        copy.result()
        self.writers["train"].start_sync()  # From this thread, since it can wait for the disk.

    def _add_to_index(self, stretch: Stretch) -> int:
        """Returns the position at which the stretch's tokens belong."""
        writer = self.writers[stretch.side]
        position = writer.tokens
        for first in range(0, len(stretch.segments), _INDEX_ROWS):
            self.workers.raise_if_stopped()
            index = self._index_rows(stretch.segments[first : first + _INDEX_ROWS])
            writer.add_segments(index, documents_cut=0 if first else stretch.documents_cut)
        return position

    def _index_rows(self, segments: Segments) -> pa.Table:
        padding = segments["doc"] == PADDING
        mask = padding if padding.any() else None
        columns = {name: pa.array(segments[name].copy()) for name in ("length", "doc", "row", "hash")}
        columns["file"] = self.input_paths.take(pa.array(segments["file"].copy(), mask=mask))
        columns["text_bytes"] = pa.array(segments["text_bytes"].copy(), mask=segments["text_bytes"] < 0)
        firsts = pa.array(np.zeros(len(segments), np.int8), mask=mask)
        columns["source"] = pa.array([self.records.source]).take(firsts)
        return pa.table(columns).select(INDEX_SCHEMA.names)


def _copy(
    page: Page | None,
    writers: Sequence[ArrayWriter],
    stretches: list[Stretch],
    positions: list[int],
    specials: SpecialIds,
) -> None:
    """Without a page, the stretches are padding."""
    ids = page.read_ids() if page else None
    for writer, stretch, position in zip(writers, stretches, positions, strict=True):
        segments = stretch.segments
        if ids is None:
            writer.write_final(position, np.full(segments["length"].sum(), specials.pad, writer.dtype))
        else:
            writer.write_final(position, frame(ids, segments["start"], segments, specials))
