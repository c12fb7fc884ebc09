"""MinHash sketches: 256 bytes a document, from which its Jaccard similarity to any other can be estimated.

This is a one-permutation MinHash. Each shingle's hash falls into one of 256 bins, and a bin keeps
the least. Two documents have the same least hash in a bin as often as they share a shingle. One byte
of it is stored, so they also agree by chance in one bin of 256, which the estimate allows for.

A short document leaves bins empty, and empty bins must not count as agreement. So its shingles are
hashed anew, round after round, until none is empty, and an earlier round always wins a bin. The
estimate is then as good for two short documents as for two long ones.

For locality-sensitive hashing (LSH), a sketch is cut into bands. Documents that agree on a whole band are in
one bucket, and are candidates to be compared.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy import uint64 as u64
from numpy.typing import NDArray

from corpusmill.arrow import Bytes, Positions
from corpusmill.curation.letters import SHINGLE, Letters, hash_shingles, mix
from corpusmill.native.intrinsics import load64
from corpusmill.native.jit import inline, kernel
from corpusmill.native.slices import P1

SKETCH_BYTES = 256
Sketches = NDArray[np.uint8]  # A row a document.
Hashes = NDArray[np.uint64]

_EMPTY = u64(2**64 - 1)
_VALUE_BITS = u64(40)  # A bin holds the round's number above this much of the hash.
_HASHED_AT_ONCE = 2048
_HASHES_KEPT = 1 << 13  # The most hashes kept for later rounds. So many distinct ones leave no bin empty.
BAND_BITS = 6  # A key's lowest bits say which band it is of.
KEY_BITS = 40 + BAND_BITS
_MISSED = 0.02  # The most pairs, of those exactly at the threshold, that may share no band.
Numbers = NDArray[np.int64]
_GAP_ROWS = 32  # Reading this many unwanted rows costs no more than another call to the system.
_READ_ROWS = 4096  # The most that are read at once in order to pick some out.


def sketch(letters: Letters) -> Sketches:
    """A sketch of each document. One that is shorter than a shingle gets zeros, and has no near-duplicate."""
    sketches = np.zeros((len(letters.bounds) - 1, SKETCH_BYTES), np.uint8)
    _sketch(
        *letters,
        np.empty(SKETCH_BYTES, u64),
        np.empty(_HASHES_KEPT, u64),
        np.empty(_HASHES_KEPT, u64),
        sketches,
    )
    return sketches


def estimate_similarity(differences: NDArray[np.uint8]) -> NDArray[np.float32]:
    """The Jaccard similarity of documents whose sketches differ in so many bins."""
    return ((255 - np.arange(256)) / 255).astype(np.float32)[differences]


def _allowed_differences(similarity: float) -> int:
    """The most bins in which two sketches may differ and still confirm this similarity."""
    return int(255 * (1 - similarity) + 1e-9)


@inline
def count_differences(one: Bytes, other: Bytes) -> int:
    count = np.uint16(0)  # So narrow that many bins are compared in one instruction.
    for k in range(SKETCH_BYTES):
        count = np.uint16(count + (one[k] != other[k]))
    return int(count)


@inline
def has_shingles(row: Bytes) -> bool:
    return bool(load64(row, 0) | load64(row, 8))


@inline
def _offer(bins: Hashes, hashes: Hashes, count: int, round_number: int) -> None:
    for k in range(count):
        value = u64(round_number) << _VALUE_BITS | hashes[k] & (u64(1) << _VALUE_BITS) - u64(1)
        bins[hashes[k] >> u64(56)] = min(bins[hashes[k] >> u64(56)], value)


@inline
def _count_empty(bins: Hashes) -> int:
    count = 0
    for k in range(SKETCH_BYTES):
        count += bins[k] == _EMPTY
    return count


@inline
def _gather_distinct(data: Bytes, start: int, end: int, hashes: Hashes, table: Hashes) -> int:
    """Put the distinct hashes of these shingles at the front of `hashes`."""
    for k in range(_HASHES_KEPT):
        table[k] = _EMPTY
    distinct = 0
    for at in range(start, end, _HASHED_AT_ONCE):
        count = min(end - at, _HASHED_AT_ONCE)
        hash_shingles(data, at, count, hashes)
        for k in range(count):
            slot = hashes[k] % u64(_HASHES_KEPT)
            while table[slot] != _EMPTY and table[slot] != hashes[k]:
                slot = (slot + u64(1)) % u64(_HASHES_KEPT)
            if (
                table[slot] == _EMPTY and distinct < _HASHES_KEPT - 1
            ):  # Only text made for it fills the table.
                table[slot], distinct = hashes[k], distinct + 1
    distinct = 0
    for k in range(_HASHES_KEPT):
        hashes[distinct] = table[k]
        distinct += table[k] != _EMPTY
    return distinct


@inline
def _offer_again(bins: Hashes, hashes: Hashes, count: int, round_number: int, spare: Hashes) -> None:
    for k in range(count):
        spare[k] = mix((hashes[k] ^ u64(round_number)) * P1)
    _offer(bins, spare, count, round_number)


@kernel
def _sketch(
    data: Bytes, bounds: Positions, bins: Hashes, hashes: Hashes, spare: Hashes, sketches: Sketches
) -> None:
    for doc in range(len(sketches)):
        start, end = bounds[doc], bounds[doc + 1] - SHINGLE + 1
        shingles = end - start
        if shingles < 1:
            continue
        for k in range(SKETCH_BYTES):
            bins[k] = _EMPTY
        for at in range(start, end, _HASHED_AT_ONCE):
            count = min(end - at, _HASHED_AT_ONCE)
            hash_shingles(data, at, count, hashes)
            _offer(bins, hashes, count, 0)
        empty, round_number = _count_empty(bins), 0
        # Later rounds need all hashes at hand, and would be slow if most of them were repeats.
        if empty and shingles > min(_HASHED_AT_ONCE, 32 * (SKETCH_BYTES - empty)):
            shingles = _gather_distinct(data, start, end, hashes, spare)
        while empty:
            for _ in range(1 + SKETCH_BYTES // shingles):
                round_number += 1
                _offer_again(bins, hashes, shingles, round_number, spare)
            empty = _count_empty(bins)
        for k in range(SKETCH_BYTES):
            sketches[doc, k] = bins[k]


class Banding(NamedTuple):
    bands: int
    width: int  # The bins in a band.
    allowed: int  # The most bins in which near-duplicates may differ.


def choose_banding(similarity: float) -> Banding:
    """The most bins a band that give at least 98% recall: from 64 bands of 4 at 0.5, to 32 of 8 from 0.77."""
    if not 0.5 <= similarity <= 1:
        raise ValueError(f"The similarity must be from 0.5 to 1, not {similarity}.")
    width = max(w for w in range(4, 9) if (1 - similarity**w) ** (SKETCH_BYTES // w) <= _MISSED)
    return Banding(SKETCH_BYTES // width, width, _allowed_differences(similarity))


@inline
def band_key(row: Bytes, band: int, width: int) -> u64:
    """The bucket of one band of a sketch, in `KEY_BITS` bits."""
    start = band * width
    at = min(start, SKETCH_BYTES - 8)
    bins = u64(load64(row, at)) >> u64(8 * (start - at)) << u64(64 - 8 * width)
    hashed = mix((bins ^ bins >> u64(32)) * P1 + u64(band))
    return hashed >> u64(64 - KEY_BITS + BAND_BITS) << u64(BAND_BITS) | u64(band)


@dataclass(frozen=True)
class SketchPage:
    """Where the sketches of some consecutive records lie: a row each, from byte `offset` of `path`."""

    path: Path
    offset: int
    records: int
    read_mask: Callable[[], NDArray[np.bool_]]  # Which records take part. Called often, on any thread.
    protected: bool = False  # Its documents always stay, and others may be dropped as their near-duplicates.


class SketchReader:
    """Reads stored sketches by their documents' numbers, which run through all pages in rank order."""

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
