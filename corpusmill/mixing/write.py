"""Writing the token files of a mix, with their indexes."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.arrow import bounds_of
from corpusmill.errors import OutputError, SettingsError
from corpusmill.mixing.conversations import longest_conversation
from corpusmill.mixing.documents import Origins, SourceFile, read_origins
from corpusmill.mixing.order import Drawn, MixOrder, Narrow, draw, draw_whole, join, lay_out, take_all
from corpusmill.packing.reorder import Scratch, bucket_tokens, sum_by_group, write_in_two_passes
from corpusmill.packing.segments import Numbers
from corpusmill.process import return_freed_memory
from corpusmill.store.checksums import read_array
from corpusmill.store.manifest import Accounts, FileRecord, Manifest, TokenSet
from corpusmill.store.mixes import MixPosition, MixRecord
from corpusmill.store.tables import INDEX_SCHEMA, PADDING
from corpusmill.store.writer import TokenFileWriter
from corpusmill.workers.threads import Workers

_AT_ONCE = 1 << 17  # Segments that are worked on at a time.
_SAMPLES = 64  # Segments of each file that are read back and compared with their source.


def write_mix(
    folder: Path, sets: list[Manifest], plan: MixRecord, draft: Manifest, staged: Path, workers: Workers
) -> Manifest:
    """Mix the sets in `folder`, which are in the order of the plan's rows. Returns the draft, completed."""
    train = _Side(folder, sets, "train", draft, workers)
    drawn, positions = _draw(train, plan, sets, workers)
    plan = plan.with_taken([int(its.lengths.sum()) for its in drawn])
    if not plan.tokens:
        raise SettingsError("--mix-tokens: the budget is too small for one whole conversation. Raise it.")
    cuts = sum(int(np.count_nonzero(its.is_cut)) for its in drawn)
    mixed = join(drawn, train.first_documents, [row.share for row in plan.sources])
    layout = lay_out(mixed, draft.pack, draft.seq_len, plan.seed)
    del mixed
    written = {"train": train.write(layout, staged / f"{plan.name}_train.bin")}
    if (val := _Side(folder, sets, "val", draft, workers)).files:
        taken = [take_all(file.bounds, val.longest if file.has_mask else None) for file in val.files]
        everything = join(taken, val.first_documents, None)
        layout = lay_out(everything, draft.pack, draft.seq_len, None)
        written["val"] = val.write(layout, staged / f"{plan.name}_val.bin")

    sides = {role: side for role, (side, _) in written.items()}
    documents = sum(side.documents for side in sides.values())
    cut_off = sum(positions[row.source].tokens - _before(plan, row.source).tokens for row in plan.sources)
    cut_off -= plan.tokens
    tokens = sum(side.tokens - side.padding for side in sides.values())
    too_long = sum(row.too_long for row in plan.sources)
    counts = Accounts(
        records=documents + too_long,
        dropped={"too_long": too_long} if too_long else {},
        documents=documents,
        truncated=cuts,
        truncated_tokens=cut_off,
        text_tokens=tokens + cut_off - documents * draft.specials.per_document,
    )
    files = {name: record for _, records in written.values() for name, record in records.items()}
    mix = plan.model_copy(update={"positions": positions})
    return draft.model_copy(update={"sides": sides, "files": files, "counts": counts, "mix": mix})


def _before(plan: MixRecord, source: str) -> MixPosition:
    return plan.positions.get(source, MixPosition())


def _draw(
    train: "_Side", plan: MixRecord, sets: list[Manifest], workers: Workers
) -> tuple[list[Drawn], dict[str, MixPosition]]:
    """Each source's documents, and where every source then stands."""

    def draw_one(at: int) -> tuple[Drawn, MixPosition]:
        row, bounds = plan.sources[at], train.files[at].bounds
        before, delimiters = _before(plan, row.source), sets[at].specials.per_document
        if sets[at].has_mask:
            drawn, passed = draw_whole(
                bounds,
                row.taken,
                source=row.source,
                seed=plan.seed,
                after=before.documents,
                longest=train.longest,
            )
            reached = {
                "documents": before.documents + passed,
                "tokens": before.tokens + int(drawn.lengths.sum()),
            }
            return drawn, before.model_copy(update=reached)
        drawn = draw(
            bounds,
            row.taken,
            source=row.source,
            seed=plan.seed,
            after=before.documents,
            delimiters=delimiters,
        )
        cut = drawn.documents[drawn.is_cut]
        cut_off = int((bounds[cut + 1] - bounds[cut] - drawn.lengths[drawn.is_cut]).sum())
        reached = {
            "documents": before.documents + len(drawn.documents),
            "tokens": before.tokens + row.taken + cut_off,
        }
        return drawn, before.model_copy(update=reached)

    found = workers.gather(draw_one, range(len(plan.sources)))
    reached = {row.source: position for row, (_, position) in zip(plan.sources, found, strict=True)}
    return [drawn for drawn, _ in found], plan.positions | reached


class _Side:
    """The sources' files of one side, with their documents numbered through, and one file made from them."""

    def __init__(
        self, folder: Path, sets: list[Manifest], role: str, draft: Manifest, workers: Workers
    ) -> None:
        self._draft, self._workers = draft, workers
        self.longest = longest_conversation(draft.pack, draft.seq_len)
        self.files = workers.gather(
            lambda its: SourceFile(folder, its.source, its.sides[role], its.dtype, its.eos_id),
            [its for its in sets if role in its.sides],
        )
        self.first_documents = bounds_of(np.array([file.side.documents for file in self.files], np.int64))

    def write(self, layout: MixOrder, path: Path) -> tuple[TokenSet, dict[str, FileRecord]]:
        draft, workers, size = self._draft, self._workers, bucket_tokens(int(layout.segments.lengths.sum()))
        with TokenFileWriter(path, np.dtype(draft.dtype), draft.seq_len, masked=draft.has_mask) as writer:
            try:
                write_in_two_passes(
                    [Scratch(writer, layout.segments.lengths, self._groups(layout, size))],
                    lambda _, members: [self._read(layout, members[0])],
                    size,
                    draft.pad_id,
                    workers,
                )
                if writer.mask:
                    write_in_two_passes(
                        [Scratch(writer.mask, layout.segments.lengths, self._groups(layout, size))],
                        lambda _, members: [self._read_mask(layout, members[0])],
                        size,
                        0,
                        workers,
                    )
                return_freed_memory()
                # The index comes second, so that it is made while the disk takes the tokens.
                cut = layout.numbers[layout.segments.is_cut]
                rows = partial(_index_rows, layout, read_origins(self.files, workers), cut)
                for table in workers.map(rows, range(0, len(layout.numbers), _AT_ONCE)):
                    writer.add_segments(table, documents_cut=0 if writer.tokens else layout.documents_cut)
            finally:
                workers.cancel_and_wait()  # No thread may write to a file that is closed.
            side, files = writer.finish()
        self._compare_samples(layout, path, side)
        return side, files

    def _groups(self, layout: MixOrder, size: int) -> NDArray[Any]:
        """Neighbours in a source are read together: `size` tokens of it, and not much more with repeats."""
        firsts = [
            first + file.bounds[:-1].searchsorted(np.arange(0, file.bounds[-1], size))
            for first, file in zip(self.first_documents, self.files, strict=False)
        ]
        counts = np.diff(np.concatenate([*firsts, self.first_documents[-1:]]))
        ranges = np.repeat(np.arange(len(counts), dtype=np.min_scalar_type(len(counts))), counts)
        ranges = ranges[layout.segments.documents]
        tokens = sum_by_group(ranges, layout.segments.lengths, len(counts))
        groups_of_range = np.ceil(tokens / (1.5 * size)).astype(np.int64)
        first_groups = 1 + bounds_of(groups_of_range)
        groups: NDArray[Any] = first_groups.astype(np.min_scalar_type(first_groups[-1]))[ranges]
        if groups_of_range.max(initial=0) > 1:
            for first in range(0, len(groups), _AT_ONCE):
                among = groups_of_range[ranges[first : first + _AT_ONCE]]
                groups[first : first + _AT_ONCE] += (np.arange(len(among)) % among).astype(groups.dtype)
        groups[layout.numbers == PADDING] = 0
        return groups

    def _locate(self, layout: MixOrder, members: Numbers) -> tuple[SourceFile, Numbers, Numbers]:
        """For segments that all lie in one file: that file, and their starts and lengths in it."""
        documents, lengths = layout.segments.documents[members], layout.segments.lengths[members]
        at = int(self.first_documents.searchsorted(documents[0], "right")) - 1
        starts = self.files[at].bounds[documents - self.first_documents[at]]
        if layout.skipped is not None:
            starts += layout.skipped[members]
        return self.files[at], starts, lengths.astype(np.int64)

    def _read(self, layout: MixOrder, members: Numbers) -> NDArray[Any]:
        file, starts, lengths = self._locate(layout, members)
        tokens, is_cut = file.read(starts, lengths), layout.segments.is_cut[members]
        if file.eos_id is not None and is_cut.any():
            tokens[np.cumsum(lengths)[is_cut] - 1] = file.eos_id
        return tokens

    def _read_mask(self, layout: MixOrder, members: Numbers) -> NDArray[Any]:
        file, starts, lengths = self._locate(layout, members)
        return file.read_mask(starts, lengths)

    def _compare_samples(self, layout: MixOrder, path: Path, side: TokenSet) -> None:
        dtype = np.dtype(self._draft.dtype)
        for at in range(0, side.segments, side.segments // _SAMPLES + 1):
            start, end = read_array(path.with_name(side.offsets_file), "<u8", at * 8, 2).tolist()
            written = read_array(path, dtype, start * dtype.itemsize, end - start)
            if layout.numbers[at] != PADDING and not np.array_equal(
                written, self._read(layout, np.array([at]))
            ):
                raise OutputError(
                    f"{path.name}: validation failed, so nothing was published: document {layout.numbers[at]} "
                    "differs from its source. Mix again; if that fails too, check the disk and report a bug."
                )


def _index_rows(layout: MixOrder, origins: Origins, cut: Narrow, first: int) -> pa.Table:
    """`cut` has the numbers of the documents that were cut short, whose text bytes are not known."""
    these = slice(first, first + _AT_ONCE)
    numbers, rows = layout.numbers[these], np.take(origins.rows, layout.segments.documents[these])
    padding = numbers == PADDING
    rows["row"][padding], rows["hash"][padding] = PADDING, 0
    files = pa.array(rows["file"].copy(), mask=padding if padding.any() else None)
    sizes = np.where(np.isin(numbers, cut), -1, rows["text_bytes"]).astype(np.int64)
    sizes[padding if layout.skipped is None else padding | (layout.skipped[these] > 0)] = 0
    columns = [
        layout.segments.lengths[these].astype(np.int64),
        numbers.astype(np.int64),
        origins.sources.take(files),
        origins.files.take(files),
        rows["row"].copy(),
        rows["hash"].copy(),
        pa.array(sizes, mask=sizes < 0),
    ]
    return pa.table(columns, schema=INDEX_SCHEMA)
