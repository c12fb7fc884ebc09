"""Write: copy tokens from the parts to their planned places, in parallel."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.store.manifest import FileRecord, TokenSet
from corpusmill.store.tables import INDEX_SCHEMA, PADDING
from corpusmill.store.writer import TokenFileWriter
from corpusmill.tasks.frame import frame
from corpusmill.tasks.jobs import Job
from corpusmill.tasks.layout import count_cut, last_padding, lay_out
from corpusmill.tasks.pack import SEGMENT, Segments, Sheet, kept_documents
from corpusmill.tasks.pool import Team
from corpusmill.tasks.reorder import write_reordered
from corpusmill.tasks.split import advise, draw, tokens_by_fraction

_INDEX_ROWS = 1 << 18
_Sides = dict[str, Segments]


@dataclass(frozen=True)
class Written:
    sides: dict[str, TokenSet]
    files: dict[str, FileRecord]
    warnings: list[str]


def write(
    job: Job, sheets: list[Sheet], paths: list[str], dtype: np.dtype[Any], folder: Path, team: Team
) -> Written:
    """Write each side's token file, offsets and index into `folder`."""
    layout = job.settings
    by_fraction = tokens_by_fraction(np.zeros(0), np.zeros(0, np.int64)).astype(np.float64)

    def divided() -> Iterator[_Sides]:
        nonlocal by_fraction
        for sides, tokens in team.map(lambda sheet: _divide(sheet, job), sheets):
            by_fraction += tokens
            yield sides

    with ExitStack() as stack:
        writers = {
            side: stack.enter_context(TokenFileWriter(folder / file, dtype, layout.seq_len))
            for side, file in job.token_files.items()
        }
        stack.callback(team.settle)  # No thread may write to a file that is closed.
        writing = _Writing(job, sheets, pa.array(paths, pa.string()), writers, team)
        reorders = layout.shuffle or layout.pack == "best-fit"
        (writing.in_new_order if reorders else writing.in_reading_order)(divided())
        finished = {side: writer.finish() for side, writer in writers.items()}
    sides = {side: token_set for side, (token_set, _) in finished.items()}
    files = {name: record for _, records in finished.values() for name, record in records.items()}
    val_tokens = sides["val"].tokens - sides["val"].padding if "val" in sides else 0
    return Written(sides, files, advise(val_tokens, by_fraction, layout))


def _divide(sheet: Sheet, job: Job) -> tuple[_Sides, NDArray[np.float64]]:
    documents = kept_documents(sheet, job.options, job.specials)
    draws = draw(documents["hash"], sheet.first_document, job.settings)
    to_val = draws < job.settings.val_fraction
    sides = {side: documents.compress(to_val if side == "val" else ~to_val) for side in job.token_files}
    return sides, tokens_by_fraction(draws, documents["length"])


@dataclass(frozen=True)
class _Writing:
    job: Job
    sheets: list[Sheet]
    paths: pa.Array
    writers: dict[str, TokenFileWriter]
    team: Team

    def in_reading_order(self, divided: Iterator[_Sides]) -> None:
        """Sheet by sheet, so that nothing is held for all documents."""
        copying: deque[Future[None]] = deque()
        for sheet, sides in zip(self.sheets, divided, strict=True):
            placed = []
            for side, segments in sides.items():
                if len(segments):
                    writer = self.writers[side]
                    segments["doc"] = writer.documents + np.arange(len(segments))
                    cut = count_cut(segments["length"], writer.tokens, writer.seq_len)
                    position = writer.add_segments(self._index(segments), documents_cut=cut)
                    placed.append((writer, position, segments))
            copying.append(self.team.submit(self._copy, sheet, placed))
            if len(copying) > self.team.depth:
                self._await_copy(copying.popleft())
        for future in copying:
            self._await_copy(future)
        for writer in self.writers.values():
            if len(tail := last_padding(writer.tokens, writer.seq_len)):
                padding = np.full(tail["length"][0], self.job.specials.pad, writer.dtype)
                writer.write_block(writer.add_segments(self._index(tail)), padding)

    def in_new_order(self, divided: Iterator[_Sides]) -> None:
        """Plan each side whole, then move the tokens through buckets."""
        gathered = {side: bytearray() for side in self.writers}  # These grow in place, unlike arrays.
        for sides in divided:
            for side, segments in sides.items():
                gathered[side] += segments.view(np.uint8).data
        plans = []
        for side, writer in self.writers.items():
            segments, cut = lay_out(np.frombuffer(gathered.pop(side), SEGMENT), self.job.settings)
            for first in range(0, len(segments), _INDEX_ROWS):
                self.team.check()
                index = self._index(segments[first : first + _INDEX_ROWS])
                writer.add_segments(index, documents_cut=0 if first else cut)
            plans.append((writer, segments))
        write_reordered(plans, self.sheets, self.job.specials, self.team)

    def _copy(self, sheet: Sheet, placed: list[tuple[TokenFileWriter, int, Segments]]) -> None:
        ids = sheet.page.read_ids()
        for writer, position, segments in placed:
            writer.write_block(position, frame(ids, segments["start"], segments, self.job.specials))

    def _await_copy(self, copy: Future[None]) -> None:
        copy.result()
        self.writers["train"].start_sync()  # From here, since it can wait for the disk.

    def _index(self, segments: Segments) -> pa.Table:
        padding = segments["doc"] == PADDING
        mask = padding if padding.any() else None
        columns = {name: pa.array(segments[name].copy()) for name in ("length", "doc", "row", "hash")}
        columns["file"] = self.paths.take(pa.array(segments["file"].copy(), mask=mask))
        firsts = pa.array(np.zeros(len(segments), np.int8), mask=mask)
        columns["source"] = pa.array([self.job.label]).take(firsts)
        return pa.table(columns).select(INDEX_SCHEMA.names)
