"""Compare: among the documents that passed the filters, find validation leaks and then duplicates.

Leaks come first. Deduplication would otherwise keep the training document and drop the one in validation.
"""

from bisect import bisect_right
from collections.abc import Mapping
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.assemble.splits import Splitting
from corpusmill.curation.duplicates import (
    ENTRY,
    EXAMPLES,
    Duplicates,
    Entries,
    Original,
    find_exact_duplicates,
)
from corpusmill.curation.leaks import Leaks, Validation
from corpusmill.process import return_freed_memory
from corpusmill.store.parts import Rows, SourcePage
from corpusmill.store.tables import describe_place
from corpusmill.tasks.filter import Filtered
from corpusmill.workers.threads import Workers

GivenFiles = Mapping[str, NDArray[np.bool_]]  # By source, which of its files are its own validation split.
_NO_ORIGINAL = -1


def upcoming_validation(source: Filtered, splitting: Splitting, workers: Workers) -> pa.Table:
    """The documents that passed a source's filters and go to validation."""
    paths = [file.path for file in source.records.inputs]
    is_given = splitting.are_given(paths)

    def held_out(page: SourcePage) -> Rows:
        rows = page.read_rows()
        chosen = np.flatnonzero(source.verdicts[page.records].kept & splitting.holds_out(rows, is_given))
        return Rows(rows.table.select(["hash", "file", "row"])).take(chosen)

    rows = Rows.concat(workers.gather(held_out, source.records.pages))
    names = pa.DictionaryArray.from_arrays(np.zeros(len(rows), np.int32), [source.records.source])
    files = pa.DictionaryArray.from_arrays(rows["file"], paths)
    return pa.table({"hash": rows["hash"], "source": names, "file": files, "row": rows["row"]})


def find_leaks(
    source: Filtered, splitting: Splitting, validation: Validation, workers: Workers
) -> Leaks | None:
    is_given = splitting.are_given([file.path for file in source.records.inputs])

    def search(page: SourcePage) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
        rows = page.read_rows()
        is_trained = source.verdicts[page.records].kept & ~splitting.holds_out(rows, is_given)
        found = np.flatnonzero(is_trained & validation.holds(rows["hash"]))
        return page.records.start + found, rows["hash"][found]

    records, hashes = map(np.concatenate, zip(*workers.gather(search, source.records.pages), strict=True))
    return Leaks(records, validation.places(hashes)) if len(records) else None


class _RankedPage(NamedTuple):
    """A page among those of all sources."""

    page: SourcePage
    source: Filtered
    first_record: int  # Counted through all sources.
    first_file: int  # The number of its source's first file, counted likewise.

    @property
    def records(self) -> slice:
        return slice(self.first_record, self.first_record + self.page.stored.records)

    @property
    def is_kept(self) -> NDArray[np.bool_]:
        return self.source.verdicts[self.page.records].kept

    def entries(self) -> Entries:
        rows, kept = self.page.stored.read_rows(), np.flatnonzero(self.is_kept)
        entries = np.empty(len(kept), ENTRY)
        entries["hash"], entries["ids_hash"] = rows["hash"][kept], rows["ids_hash"][kept]
        entries["number"] = self.first_record + kept
        return entries


def compare(
    sources: list[Filtered], similarity: float, scratch: Path, workers: Workers, given: GivenFiles
) -> list[Duplicates | None]:
    """The duplicates in each source; None for one that keeps them. Sources come best first.

    Records are numbered through all sources, and of equal documents the one with the lowest number stays.
    Among near-duplicates, the documents of a source's own validation files come before those.
    """
    if not any(source.options.dedup for source in sources):
        return [None] * len(sources)
    return workers.delegate(partial(_compare, sources, similarity, scratch, given), shared=scratch)


def _compare(
    sources: list[Filtered], similarity: float, scratch: Path, given: GivenFiles, workers: Workers
) -> list[Duplicates | None]:
    starts = [0, *accumulate(len(source.records) for source in sources)]
    first_files = accumulate((len(source.records.inputs) for source in sources), initial=0)
    pages = [
        _RankedPage(page, source, start + page.records.start, first_file)
        for source, start, first_file in zip(sources, starts, first_files, strict=False)
        for page in source.records.pages
    ]
    originals = np.full(starts[-1], _NO_ORIGINAL, np.min_scalar_type(-starts[-1] - 1))
    page_starts = [*(page.first_record for page in pages), starts[-1]]
    find_exact_duplicates(lambda number: pages[number].entries(), page_starts, originals, scratch, workers)
    near = None
    if any(source.options.near_dedup for source in sources):
        near = _add_near_duplicates(pages, originals, similarity, scratch, workers, given)
    places = _Places(sources, pages, int(originals.max()), workers)
    return [
        places.duplicates(originals[start:stop], None if near is None else near[start:stop])
        if source.options.dedup
        else None
        for source, (start, stop) in zip(sources, pairwise(starts), strict=True)
    ]


def _add_near_duplicates(
    pages: list[_RankedPage],
    originals: NDArray[Any],
    similarity: float,
    scratch: Path,
    workers: Workers,
    given: GivenFiles,
) -> NDArray[np.float32]:
    """Add them to `originals`, which has the exact ones. Returns each one's similarity, and 0 for other records."""
    from corpusmill.curation.minhash import SketchPage
    from corpusmill.curation.near_duplicates import find_near_duplicates

    def sketch_page(ranked: _RankedPage, chosen: NDArray[np.bool_] | bool) -> SketchPage:
        stored = ranked.page.stored
        return SketchPage(
            stored.path,
            stored.sections["sketches"].offset,
            stored.records,
            read_mask=lambda: ranked.is_kept & (originals[ranked.records] == _NO_ORIGINAL) & chosen,
            protected=not ranked.source.options.near_dedup,
        )

    return_freed_memory()
    ordered = _validation_first(pages, given)
    found = find_near_duplicates(
        [sketch_page(*each) for each in ordered], similarity, scratch, workers.gather
    )
    return_freed_memory()
    starts = np.cumsum([0, *(ranked.page.stored.records for ranked, _ in ordered)])[:-1]
    shifts = np.array([ranked.first_record for ranked, _ in ordered]) - starts
    dropped, match = (
        its + shifts[starts.searchsorted(its, "right") - 1] for its in (found.dropped, found.match)
    )
    near = np.zeros(len(originals), np.float32)
    originals[dropped], near[dropped] = match, found.similarity
    stand_ins: dict[int, int] = {}
    for ranked in pages:  # An exact duplicate of a near-duplicate must name a document that stays.
        exact = ranked.first_record + np.flatnonzero(originals[ranked.records] != _NO_ORIGINAL)
        exact = exact[near[originals[exact]] > 0]
        if ranked.source.options.near_dedup:
            near[exact], originals[exact] = near[originals[exact]], originals[originals[exact]]
            continue
        for record in exact.tolist():  # Its source drops no near-duplicates, so the first one stays.
            first = stand_ins.setdefault(int(originals[record]), record)
            originals[record] = _NO_ORIGINAL if first == record else first
    return near


def _validation_first(
    pages: list[_RankedPage], given: GivenFiles
) -> list[tuple[_RankedPage, NDArray[np.bool_] | bool]]:
    """The pages in the order of the search, each with the records that take part there.

    A page with validation files comes twice. Sources that lose no duplicates stay ahead of all.
    """
    first, rest = [], list[tuple[_RankedPage, NDArray[np.bool_] | bool]]()
    for ranked in pages:
        is_given = given.get(ranked.source.records.source)
        if is_given is None or not is_given[ranked.page.files].any():
            rest.append((ranked, True))
        else:
            first.append((ranked, held_out := is_given[ranked.page.read_rows()["file"]]))
            rest.append((ranked, ~held_out))
    return sorted([*first, *rest], key=lambda each: each[0].source.options.dedup)


class _Places:
    """The file and row of every record up to the last original. Files too are numbered through all sources."""

    def __init__(
        self, sources: list[Filtered], pages: list[_RankedPage], last: int, workers: Workers
    ) -> None:
        files = [(source.records.source, file.path) for source in sources for file in source.records.inputs]
        self._labels, self._paths = map(pa.array, zip(*files, strict=True))
        self._pages = [page for page in pages if page.first_record <= last]
        count = self._pages[-1].records.stop if self._pages else 0
        self._files, self._rows = np.empty(count, np.int32), np.empty(count, np.int64)
        workers.gather(self._locate, self._pages)
        self._rows = self._rows.astype(np.min_scalar_type(self._rows.max(initial=0)))

    def _locate(self, ranked: _RankedPage) -> None:
        rows = ranked.page.read_rows()
        self._files[ranked.records], self._rows[ranked.records] = (
            rows["file"] + ranked.first_file,
            rows["row"],
        )

    def duplicates(self, originals: NDArray[Any], near: NDArray[np.float32] | None) -> Duplicates:
        """Of one source, with nothing in it that grows with the others."""
        records = np.flatnonzero(originals != _NO_ORIGINAL).astype(originals.dtype)
        originals, near = originals[records], None if near is None else near[records]
        is_used = np.zeros(len(self._paths), np.bool_)
        is_used[files := self._files[originals]] = True
        files = (is_used.cumsum(dtype=np.int32) - 1)[files]
        labels, paths = (
            pa.DictionaryArray.from_arrays(files, names.filter(is_used))
            for names in (self._labels, self._paths)
        )
        places = pa.table({"source": labels, "file": paths, "row": self._rows[originals]})
        is_near = np.zeros(len(records), np.bool_) if near is None else near > 0
        shown = {
            int(records[at]): self._original(int(originals[at]), 1 if near is None else float(near[at] or 1))
            for kind in (is_near, ~is_near)
            for at in np.flatnonzero(kind)[:EXAMPLES]
        }
        return Duplicates(records, places, near, shown)

    def _original(self, number: int, similarity: float) -> Original:
        ranked = self._pages[bisect_right(self._pages, number, key=lambda page: page.first_record) - 1]
        records = ranked.source.records
        file = records.inputs[self._files[number] - ranked.first_file]
        place = describe_place(file.path, file.format, int(self._rows[number]))
        return Original(
            f"{records.source}: {place}", ranked.page.stored, number - ranked.first_record, similarity
        )
