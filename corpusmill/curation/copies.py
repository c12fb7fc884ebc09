"""The result of a comparison: which records are copies, and where the document that stays lies."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from corpusmill.curation.verdicts import Verdict, Verdicts
from corpusmill.store.records import SourceRecords

NO_ORIGINAL = -1
_STEP = 1 << 18  # Records looked at together.


@dataclass(frozen=True)
class Places:
    """Where the compared records lie. Records and files are numbered through all sources, in rank order."""

    file: NDArray[np.int32]  # By record.
    row: NDArray[np.int64]  # By record.
    sources: pa.Array  # By file.
    paths: pa.Array  # By file.
    compared: list[SourceRecords]

    def find(self, number: int) -> tuple[SourceRecords, int]:
        """A record's source, and its number there."""
        for records in self.compared:
            if number < len(records):
                return records, number
            number -= len(records)
        raise IndexError(number)

    @cached_property
    def file_hashes(self) -> NDArray[np.uint64]:
        """By file. Unlike its number, this does not depend on which other sources there are."""
        names = zip(self.sources.to_pylist(), self.paths.to_pylist(), strict=True)
        return np.array(
            [xxhash.xxh3_64_intdigest(f"{source}\0{path}".encode()) for source, path in names], np.uint64
        )


@dataclass(frozen=True)
class Copies:
    """The copies among one source's records."""

    originals: NDArray[Any]  # By record: the number of the document that stays, or `NO_ORIGINAL`.
    similarity: NDArray[np.float32] | None  # By record: that of a near copy, or 0. None if none were sought.
    places: Places

    def add_to(self, filtered: Verdicts) -> Verdicts:
        verdicts = filtered.copy()
        for records in self._found():
            verdicts[records] = np.where(self._near(records) > 0, Verdict.near_duplicate, Verdict.duplicate)
        return verdicts

    def matches(self, records: NDArray[np.int64]) -> dict[str, pa.Array]:
        """The columns of the dropped list that name what these records copy; null where they are no copies."""
        originals, near = self.originals[records], self._near(records)
        unmatched = originals == NO_ORIGINAL
        files = pa.array(self.places.file[originals], mask=unmatched)
        return {
            "match_source": self.places.sources.take(files),
            "match_file": self.places.paths.take(files),
            "match_row": pa.array(self.places.row[originals], mask=unmatched),
            "similarity": pa.array(np.where(near > 0, near, 1), mask=unmatched),
        }

    @cached_property
    def by_source(self) -> dict[str, int]:
        """How many are copies of each source's documents."""
        counts: Counter[str] = Counter()
        for records in self._found():
            files, numbers = np.unique(self.places.file[self.originals[records]], return_counts=True)
            for source, number in zip(
                self.places.sources.take(files).to_pylist(), numbers.tolist(), strict=True
            ):
                counts[source] += number
        return dict(sorted(counts.items()))

    @cached_property
    def digest(self) -> str:
        """Of which records are copies, and of what. Empty if there are none."""
        state = xxhash.xxh3_128()
        for records in self._found():
            originals = self.originals[records]
            for column in (
                records,
                self.places.file_hashes[self.places.file[originals]],
                self.places.row[originals],
                self._near(records),
            ):
                state.update(column.data)
        return state.hexdigest() if self.by_source else ""

    def _near(self, records: NDArray[np.int64]) -> NDArray[np.float32]:
        return np.zeros(len(records), np.float32) if self.similarity is None else self.similarity[records]

    def _found(self) -> Iterator[NDArray[np.int64]]:
        for start in range(0, len(self.originals), _STEP):
            if len(found := np.flatnonzero(self.originals[start : start + _STEP] != NO_ORIGINAL)):
                yield start + found
