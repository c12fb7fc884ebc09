"""Exact duplicates, and the form in which any comparison says what it drops.

Documents are exact duplicates if their text and their ids have the same hashes, which is 128 bits. The hashes go
to a scratch file, in buckets by their first bits. Each bucket is then sorted by itself, so memory does not grow
with the corpus.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from corpusmill.curation.rules import Verdicts
from corpusmill.store.parts import Page
from corpusmill.workers.threads import Workers

ENTRY = np.dtype([("hash", "<u8"), ("ids_hash", "<u8"), ("number", "<i8")])
Entries = NDArray[np.void]
BUCKET_ENTRIES = 1 << 18  # Until there are 256 buckets. As many are stored at a time.
EXAMPLES = 3  # The dropped documents that the report shows for each reason.
_STEP = 1 << 18  # Matches that are looked at together.


@dataclass(frozen=True)
class Matches:
    """The records of one source that are dropped for the sake of other documents, and where those lie."""

    records: NDArray[Any]  # Ascending.
    places: pa.Table  # For each, a `source` and a `file`, both dictionary-encoded, and a `row`.

    def within(self, records: slice) -> slice:
        """Which of them lie in this range of the source."""
        bounds = np.array([records.start, records.stop], self.records.dtype)  # Another type would copy all.
        return slice(*self.records.searchsorted(bounds).tolist())

    def columns(self, chosen: slice) -> dict[str, pa.Array]:
        """What the dropped list says of some of them."""
        places = self.places[chosen]
        return {f"match_{name}": places[name].combine_chunks() for name in places.column_names}

    @cached_property
    def by_source(self) -> dict[str, int]:
        """How many match each source's documents."""
        counts = Counter[str]()
        for _, places in self._batches():
            sources, numbers = _decoded(places["source"])
            for source, count in zip(sources, np.bincount(numbers).tolist(), strict=True):
                counts[source] += count
        return dict(sorted(counts.items()))

    @property
    def digest(self) -> str:
        """Of the records and their matches, whichever other sources there are. Empty if there are none."""

        def hashed(column: pa.DictionaryArray) -> NDArray[np.uint64]:
            names, numbers = _decoded(column)
            return np.array([xxhash.xxh3_64_intdigest(name.encode()) for name in names], np.uint64)[numbers]

        state = xxhash.xxh3_128()
        for records, places in self._batches():
            columns = [records, hashed(places["source"]), hashed(places["file"]), places["row"].to_numpy()]
            state.update(np.stack(columns, axis=1, dtype=np.uint64, casting="unsafe").data)
        return state.hexdigest() if len(self.records) else ""

    def _batches(self) -> Iterator[tuple[NDArray[Any], pa.RecordBatch]]:
        start = 0
        for places in self.places.to_batches(_STEP):
            yield self.records[start : start + len(places)], places
            start += len(places)


def _decoded(column: pa.DictionaryArray) -> tuple[list[str], NDArray[np.intp]]:
    """The entries of its dictionary that it uses, and each value's index among them."""
    used, numbers = np.unique(column.indices.to_numpy(), return_inverse=True)
    return column.dictionary.take(used).to_pylist(), numbers


class Original(NamedTuple):
    """The document that stays in the place of a duplicate, for the report's examples."""

    place: str
    page: Page
    record: int  # Within the page.
    similarity: float


@dataclass(frozen=True)
class Duplicates(Matches):
    """The duplicates and near-duplicates among one source's records."""

    similarity: NDArray[np.float32] | None  # That of a near-duplicate, or 0. None if none were sought.
    originals: dict[int, Original]  # By record, for the first few of each kind.

    def add_to(self, verdicts: Verdicts) -> Verdicts:
        verdicts = verdicts.dropping(self.records, "duplicate")
        if self.similarity is None:
            return verdicts
        return verdicts.dropping(self.records[self.similarity > 0], "near_duplicate")

    def columns(self, chosen: slice) -> dict[str, pa.Array]:
        near = np.zeros(len(self.records[chosen])) if self.similarity is None else self.similarity[chosen]
        return super().columns(chosen) | {"similarity": pa.array(np.where(near > 0, near, 1))}

    @property
    def digest(self) -> str:
        state = xxhash.xxh3_128((matches := super().digest).encode())
        if self.similarity is not None and self.similarity.any():
            state.update(self.similarity.data)
        return matches and state.hexdigest()


def find_exact_duplicates(
    read_page: Callable[[int], Entries],
    page_starts: Sequence[int],
    originals: NDArray[Any],
    scratch: Path,
    workers: Workers,
) -> None:
    """Set `originals[number]`, for each duplicate, to the lowest number that has the same hashes.

    Page `n` gives at most `page_starts[n + 1] - page_starts[n]` entries.
    """
    from corpusmill.curation.spill import Spill  # It loads Numba, which `verify` does without.

    starts = np.array(page_starts)
    groups = np.unique(
        np.append(starts.searchsorted(np.arange(0, starts[-1], BUCKET_ENTRIES)), len(starts) - 1)
    )

    def store(pages: tuple[int, int]) -> None:
        entries = np.concatenate([read_page(page) for page in range(*pages)])
        buckets = ((entries["hash"] >> 32) * spill.bins >> 32).astype(np.uint16)
        spill.add(entries.view(np.uint64), buckets.repeat(3))  # An entry's three numbers stay together.

    def search(bucket: int) -> None:
        duplicates, firsts = _pair_with_first(spill.read(bucket).view(ENTRY))
        originals[duplicates] = firsts

    with closing(Spill(scratch, min(len(groups), 256))) as spill:
        try:
            workers.gather(store, pairwise(groups.tolist()))
            workers.gather(search, range(spill.bins))
        finally:
            workers.cancel_and_wait()  # No thread may use a file that is closed.


def _pair_with_first(entries: Entries) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The numbers of the duplicates among these entries, and the number of the first of each."""
    hashes = np.sort(entries["hash"])
    if not len(repeated := hashes[1:][hashes[1:] == hashes[:-1]]):
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    order = np.argsort(entries["hash"])
    shared = entries.take(order[repeated.take(repeated.searchsorted(hashes), mode="clip") == hashes])
    shared = shared.take(np.lexsort((shared["number"], shared["ids_hash"], shared["hash"])))
    is_duplicate = np.r_[False, (np.diff(shared["hash"]) == 0) & (np.diff(shared["ids_hash"]) == 0)]
    first = np.maximum.accumulate(np.where(is_duplicate, 0, np.arange(len(shared))))
    return shared["number"][is_duplicate], shared["number"][first[is_duplicate]]
