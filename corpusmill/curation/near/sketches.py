"""A document's sketch: 256 bytes from which its Jaccard similarity to any other can be estimated.

This is a one-permutation MinHash. Each shingle's hash falls into one of 256 bins, and a bin keeps
the least. Two documents have the same least hash in a bin as often as they share a shingle. One byte
of it is stored, so they also agree by chance in one bin of 256, which the estimate allows for.

A short document leaves bins empty, and empty bins must not count as agreement. So its shingles are
hashed anew, round after round, until none is empty, and an earlier round always wins a bin. The
estimate is then as good for two short documents as for two long ones.
"""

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
_REMEMBERED = 1 << 13  # The most hashes kept for later rounds. So many distinct ones leave no bin empty.


def sketch(letters: Letters) -> Sketches:
    """A sketch of each document. One that is shorter than a shingle gets zeros, and has no near copy."""
    sketches = np.zeros((len(letters.bounds) - 1, SKETCH_BYTES), np.uint8)
    _sketch(
        *letters,
        np.empty(SKETCH_BYTES, u64),
        np.empty(_REMEMBERED, u64),
        np.empty(_REMEMBERED, u64),
        sketches,
    )
    return sketches


def estimate_similarity(differences: NDArray[np.uint8]) -> NDArray[np.float32]:
    """The Jaccard similarity of documents whose sketches differ in so many bins."""
    return ((255 - np.arange(256)) / 255).astype(np.float32)[differences]


def allowed_differences(similarity: float) -> int:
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
    for k in range(_REMEMBERED):
        table[k] = _EMPTY
    distinct = 0
    for at in range(start, end, _HASHED_AT_ONCE):
        count = min(end - at, _HASHED_AT_ONCE)
        hash_shingles(data, at, count, hashes)
        for k in range(count):
            slot = hashes[k] % u64(_REMEMBERED)
            while table[slot] != _EMPTY and table[slot] != hashes[k]:
                slot = (slot + u64(1)) % u64(_REMEMBERED)
            if table[slot] == _EMPTY and distinct < _REMEMBERED - 1:  # Only text made for it fills the table.
                table[slot], distinct = hashes[k], distinct + 1
    distinct = 0
    for k in range(_REMEMBERED):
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
