"""Exact copies: documents whose text and ids have the same hashes, which is 128 bits.

The hashes go to a scratch file, divided into buckets by their first bits. Each bucket is then sorted
by itself, so memory does not grow with the corpus.
"""

import os
import tempfile
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill.workers.threads import Workers

ENTRY = np.dtype([("hash", "<u8"), ("ids_hash", "<u8"), ("number", "<i8")])
Entries = NDArray[np.void]
_PIECE = 1 << 18  # The entries in a group of pages, and in a bucket until there are 256 buckets.


def find_exact_copies(
    read_page: Callable[[int], Entries],
    page_starts: Sequence[int],
    originals: NDArray[Any],
    scratch: Path,
    workers: Workers,
) -> None:
    """Set `originals[number]`, for each later copy, to the lowest number that has the same hashes.

    Page `n` gives at most `page_starts[n + 1] - page_starts[n]` entries.
    """
    starts = np.array(page_starts)
    groups = np.unique(np.append(starts.searchsorted(np.arange(0, starts[-1], _PIECE)), len(starts) - 1))
    buckets = min(len(groups), 256)
    with tempfile.TemporaryFile(dir=scratch) as file:

        def spill(pages: tuple[int, int]) -> NDArray[np.int64]:
            """Store a group's entries by bucket. Returns the byte at which each bucket begins, and the end."""
            entries = np.concatenate([read_page(page) for page in range(*pages)])
            bucket = ((entries["hash"] >> 32) * buckets >> 32).astype(np.uint8)
            bounds = (
                starts[pages[0]] + np.r_[0, np.bincount(bucket, minlength=buckets).cumsum()]
            ) * ENTRY.itemsize
            rest = entries.take(np.argsort(bucket, kind="stable")).view(np.uint8).data
            while rest:
                rest = rest[os.pwrite(file.fileno(), rest, bounds[-1] - len(rest)) :]
            return np.asarray(bounds)

        def search(bucket: int) -> None:
            ranges = (bounds[bucket : bucket + 2].tolist() for bounds in spilled)
            data = b"".join(os.pread(file.fileno(), stop - start, start) for start, stop in ranges)
            copies, firsts = pair_with_first(np.frombuffer(data, ENTRY))
            originals[copies] = firsts

        try:
            spilled = workers.gather(spill, pairwise(groups.tolist()))
            workers.gather(search, range(buckets))
        finally:
            workers.cancel_and_wait()  # No thread may use a file that is closed.


def pair_with_first(entries: Entries) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The numbers of the later copies among these entries, and the number of the first of each."""
    hashes = np.sort(entries["hash"])
    if not len(repeated := hashes[1:][hashes[1:] == hashes[:-1]]):
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    order = np.argsort(entries["hash"])
    shared = entries.take(order[repeated.take(repeated.searchsorted(hashes), mode="clip") == hashes])
    shared = shared.take(np.lexsort((shared["number"], shared["ids_hash"], shared["hash"])))
    is_copy = np.r_[False, (np.diff(shared["hash"]) == 0) & (np.diff(shared["ids_hash"]) == 0)]
    first = np.maximum.accumulate(np.where(is_copy, 0, np.arange(len(shared))))
    return shared["number"][is_copy], shared["number"][first[is_copy]]
