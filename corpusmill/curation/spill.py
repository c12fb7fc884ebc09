"""Sorting 64-bit records into numbered bins on disk, so that memory holds one bin at a time."""

import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from corpusmill.native.jit import kernel

Spilled = NDArray[np.uint64]
Bins = NDArray[np.uint16]


class Spill:
    """A file of runs, each grouped by bin. It has no name, so even a killed process leaves nothing behind."""

    def __init__(self, folder: Path, bins: int) -> None:
        self.bins = bins
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._lock = threading.Lock()
        self._runs: dict[int, tuple[int, NDArray[np.uint32]]] = {}  # Its first byte, and its bins' bounds.
        self._size = 0

    def add(self, records: Spilled, bins: Bins, order: int | None = None) -> None:
        """Store a run, from any thread. Give every run an `order`, or none."""
        if not len(records):
            return
        grouped, bounds = np.empty_like(records), np.zeros(self.bins + 2, np.uint32)
        _group(records, bins, grouped, bounds)
        with self._lock:
            at, self._size = self._size, self._size + grouped.nbytes
            self._runs[len(self._runs) if order is None else order] = at, bounds
        unwritten = grouped.view(np.uint8).data
        while unwritten:
            written = os.pwrite(self._file.fileno(), unwritten, at)
            unwritten, at = unwritten[written:], at + written

    def portions(self, number: int, size: int) -> Iterator[Spilled]:
        """A bin's records, in the order of their runs, and in portions of about `size` that split no run."""
        places, total = [], 0
        for _, (at, bounds) in sorted(self._runs.items()):
            start, stop = bounds[number : number + 2].tolist()
            if start < stop:
                places.append((at + 8 * start, stop - start))
                total += stop - start
            if total >= size:
                yield self._read(places, total)
                places, total = [], 0
        if total:
            yield self._read(places, total)

    def read(self, number: int) -> Spilled:
        """All of a bin's records."""
        return next(self.portions(number, 1 << 62), np.empty(0, np.uint64))

    def _read(self, places: list[tuple[int, int]], total: int) -> Spilled:
        records = np.empty(total, np.uint64)
        unread = records.data
        for at, count in places:
            if os.preadv(self._file.fileno(), [unread[:count]], at) < 8 * count:
                raise OSError("A scratch file of the search for duplicates was cut short. Run again.")
            unread = unread[count:]
        return records

    def close(self) -> None:
        self._file.close()


@kernel
def _group(records: Spilled, bins: Bins, grouped: Spilled, bounds: NDArray[np.uint32]) -> None:
    """A stable counting sort. Bin b ends up from `bounds[b]` to `bounds[b + 1]`."""
    for k in range(len(bins)):
        bounds[np.uint64(bins[k] + 2)] += 1
    for k in range(1, len(bounds)):
        bounds[k] += bounds[k - 1]
    for k in range(len(bins)):
        cursor = np.uint64(bins[k] + 1)
        grouped[bounds[cursor]] = records[k]
        bounds[cursor] += 1
