"""Compare: find the copies among the documents that passed the filters, in one source or in all."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.curation.copies import NO_ORIGINAL, Copies, Places
from corpusmill.curation.exact import ENTRY, Entries, find_exact_copies
from corpusmill.curation.verdicts import Verdict
from corpusmill.process import return_freed_memory
from corpusmill.store.records import SourcePage
from corpusmill.tasks.filter import Filtered
from corpusmill.workers.threads import Workers

GivenFiles = Mapping[str, NDArray[np.bool_]]  # By source, which of its files are its own validation split.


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
        return np.asarray(self.source.verdicts[self.page.records] == Verdict.kept)

    def entries(self) -> Entries:
        rows, kept = self.page.stored.read_rows(), np.flatnonzero(self.is_kept)
        entries = np.empty(len(kept), ENTRY)
        entries["hash"], entries["ids_hash"] = rows["hash"][kept], rows["ids_hash"][kept]
        entries["number"] = self.first_record + kept
        return entries


def compare(
    sources: list[Filtered], similarity: float, scratch: Path, workers: Workers, given: GivenFiles
) -> list[Copies | None]:
    """The copies in each source; None for one that keeps them. Sources come best first.

    Records are numbered through all sources, so the copy with the lowest number is the one that stays.
    Among near-duplicates, the documents of a source's own validation files come before those.
    """
    if not any(source.options.dedup for source in sources):
        return [None] * len(sources)
    starts = [0, *accumulate(len(source.records) for source in sources)]
    first_files = accumulate((len(source.records.inputs) for source in sources), initial=0)
    pages = [
        _RankedPage(page, source, start + page.records.start, first_file)
        for source, start, first_file in zip(sources, starts, first_files, strict=False)
        for page in source.records.pages
    ]
    originals = np.full(starts[-1], NO_ORIGINAL, np.min_scalar_type(-starts[-1] - 1))
    page_starts = [*(page.first_record for page in pages), starts[-1]]
    find_exact_copies(lambda number: pages[number].entries(), page_starts, originals, scratch, workers)
    near = None
    if any(source.options.near_dedup for source in sources):
        near = _add_near_copies(pages, originals, similarity, scratch, workers, given)
    last_original = originals.max()
    places = _locate(
        sources, [page for page in pages if page.first_record <= last_original], starts[-1], workers
    )
    return [
        Copies(originals[start:stop], None if near is None else near[start:stop], places)
        if source.options.dedup
        else None
        for source, (start, stop) in zip(sources, pairwise(starts), strict=True)
    ]


def _add_near_copies(
    pages: list[_RankedPage],
    originals: NDArray[Any],
    similarity: float,
    scratch: Path,
    workers: Workers,
    given: GivenFiles,
) -> NDArray[np.float32]:
    """Add them to `originals`, which has the exact copies. Returns the similarity of each, and 0 for other records."""
    from corpusmill.curation.near import SketchPage, find_near_copies

    def sketch_page(ranked: _RankedPage, chosen: NDArray[np.bool_] | bool) -> SketchPage:
        stored = ranked.page.stored
        return SketchPage(
            stored.path,
            stored.sketches_offset,
            stored.records,
            read_mask=lambda: ranked.is_kept & (originals[ranked.records] == NO_ORIGINAL) & chosen,
            protected=not ranked.source.options.near_dedup,
        )

    return_freed_memory()
    ordered = _validation_first(pages, given)
    found = find_near_copies([sketch_page(*each) for each in ordered], similarity, scratch, workers.gather)
    return_freed_memory()
    starts = np.cumsum([0, *(ranked.page.stored.records for ranked, _ in ordered)])[:-1]
    shifts = np.array([ranked.first_record for ranked, _ in ordered]) - starts
    dropped, match = (
        its + shifts[starts.searchsorted(its, "right") - 1] for its in (found.dropped, found.match)
    )
    near = np.zeros(len(originals), np.float32)
    originals[dropped], near[dropped] = match, found.similarity
    stand_ins: dict[int, int] = {}
    for ranked in pages:  # An exact copy of a near copy must name a document that stays.
        copies = ranked.first_record + np.flatnonzero(originals[ranked.records] != NO_ORIGINAL)
        copies = copies[near[originals[copies]] > 0]
        if ranked.source.options.near_dedup:
            near[copies], originals[copies] = near[originals[copies]], originals[originals[copies]]
            continue
        for copy in copies.tolist():  # Its source drops no near copies, so the first one stays.
            first = stand_ins.setdefault(int(originals[copy]), copy)
            originals[copy] = NO_ORIGINAL if first == copy else first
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


def _locate(sources: list[Filtered], pages: list[_RankedPage], count: int, workers: Workers) -> Places:
    """The file and row of the records of these pages."""
    files = [(source.records.source, file.path) for source in sources for file in source.records.inputs]
    labels, paths = map(pa.array, zip(*files, strict=True))
    places = Places(
        np.zeros(count, np.int32),
        np.zeros(count, np.int64),
        labels,
        paths,
        [each.records for each in sources],
    )

    def locate(ranked: _RankedPage) -> None:
        rows = ranked.page.read_rows()
        places.file[ranked.records], places.row[ranked.records] = (
            rows["file"] + ranked.first_file,
            rows["row"],
        )

    workers.gather(locate, pages)
    return places
