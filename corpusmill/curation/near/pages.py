"""Reading stored sketches by their documents' numbers, which run through all pages in rank order."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from corpusmill.curation.near.sketches import SKETCH_BYTES, Sketches

Numbers = NDArray[np.int64]
_GAP_ROWS = 32  # Reading this many unwanted rows costs no more than another call to the system.
_READ_ROWS = 4096  # The most that are read at once in order to pick some out.


@dataclass(frozen=True)
class SketchPage:
    """Where the sketches of some consecutive records lie: a row each, from byte `offset` of `path`."""

    path: Path
    offset: int
    records: int
    read_mask: Callable[[], NDArray[np.bool_]]  # Which records take part. Called often, on any thread.
    protected: bool = False  # Its documents always stay, and others may be dropped as their copies.


class SketchReader:
    def __init__(self, pages: Sequence[SketchPage]) -> None:
        self._pages = [page for page in pages if page.records]
        self._starts = np.cumsum([0, *(page.records for page in self._pages)])
        self._protected = np.array([page.protected for page in self._pages], np.bool_)
        self.records = int(self._starts[-1])

    def taking_part(self, start: int, stop: int) -> Numbers:
        """The numbers in this range whose records take part."""
        found = [np.empty(0, np.int64)]
        for index in range(self._starts.searchsorted(start, "right") - 1, len(self._pages)):
            first = self._starts[index]
            if first >= stop:
                break
            skipped = max(start - first, 0)
            mask = self._pages[index].read_mask()[skipped : stop - first]
            found.append(np.flatnonzero(mask) + (first + skipped))
        return np.concatenate(found)

    def are_protected(self, numbers: Numbers) -> NDArray[np.bool_]:
        """For numbers in ascending order."""
        return self._protected.repeat(np.diff(numbers.searchsorted(self._starts)))

    def read(self, numbers: Numbers) -> Sketches:
        """The sketches of these documents, whose numbers ascend."""
        sketches = np.empty((len(numbers), SKETCH_BYTES), np.uint8)
        cuts = numbers.searchsorted(self._starts)
        for index in np.flatnonzero(np.diff(cuts)):
            page, wanted = self._pages[index], slice(cuts[index], cuts[index + 1])
            _read_rows(page, numbers[wanted] - self._starts[index], sketches[wanted])
        return sketches


def _stretches(rows: Numbers) -> Iterator[tuple[int, int]]:
    """Cut ascending rows into stretches that are each worth one read."""
    apart = (np.diff(rows) > _GAP_ROWS) | (np.diff(rows // _READ_ROWS) > 0)
    return pairwise([0, *(np.flatnonzero(apart) + 1).tolist(), len(rows)])


def _read_rows(page: SketchPage, rows: Numbers, sketches: Sketches) -> None:
    with page.path.open("rb", buffering=0) as file:
        for start, stop in _stretches(rows):
            first = int(rows[start])
            count = int(rows[stop - 1]) + 1 - first
            all_wanted = count == stop - start
            target = sketches[start:stop] if all_wanted else np.empty((count, SKETCH_BYTES), np.uint8)
            if os.preadv(file.fileno(), [target.data], page.offset + first * SKETCH_BYTES) < target.size:
                raise OSError(f"{page.path}: this file ends before its sketches do. Run again to remake it.")
            if not all_wanted:
                sketches[start:stop] = target[rows[start:stop] - first]
