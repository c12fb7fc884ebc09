"""What building an index and searching it share: the runs of letters, and how they are looked up.

A run is `overlap` letters in a row, or the whole of an anchor: a shorter string from which the rest of
its item is looked for. An entry stands for one run: half of a hash, and below it the run's position in
the benchmarks' letters.

Few places in a document are looked up. Every long run holds a seed, a shorter run that starts at a
multiple of `stride` in the document. So only those seeds are tried, in a Bloom filter of all that the
benchmarks have: at the default overlap, one place in 37. Anchors are tried where a word starts. Their
opening gives the sizes to try, and they are hashed whole, so it costs nothing if many open alike.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint64 as u64
from numpy.typing import NDArray

from corpusmill.arrow import Bytes, Positions
from corpusmill.curation.letters import mix
from corpusmill.native.intrinsics import load64
from corpusmill.native.jit import inline
from corpusmill.native.slices import P1

Hashes = NDArray[np.uint64]


class Lengths(NamedTuple):
    overlap: int
    shortest: int  # The least that an item needs in order to match whole, and the widest gap in a match.
    opening: int  # The least that an anchor needs.
    seed: int
    stride: int


class Runs(NamedTuple):
    letters: Bytes  # Of all strings.
    bounds: Positions  # Of each string in them.
    entries: Hashes  # Sorted.
    directory: NDArray[np.uint32]  # Where the entries of each range of hashes start.
    seeds: Hashes  # The Bloom filter, of seeds and anchors.
    sizes: Hashes  # By the hash of an opening, a bit for each size, modulo 64, of an anchor that has it.


def choose_lengths(overlap: int) -> Lengths:
    seed = -(-2 * overlap // 5)
    return Lengths(overlap, -(-2 * overlap // 3), min(-(-overlap // 3), 8), seed, overlap - seed + 1)


@inline
def _last_word(letters: Bytes, at: int, size: int) -> u64:
    """The one to eight letters that are left of a run after its whole words."""
    whole = (size - 1) & ~7
    return u64(load64(letters, at + whole)) << u64(64 - 8 * (size - whole))


@inline
def hash_run(letters: Bytes, at: int, size: int) -> u64:
    state = u64(size)
    for k in range((size - 1) >> 3):
        state = (state ^ state >> u64(32) ^ u64(load64(letters, at + 8 * k))) * P1
    last = _last_word(letters, at, size)
    return mix((state ^ state >> u64(32) ^ mix(last)) * P1)


@inline
def same_run(one: Bytes, at: int, other: Bytes, other_at: int, size: int) -> bool:
    for k in range((size - 1) >> 3):
        if load64(one, at + 8 * k) != load64(other, other_at + 8 * k):
            return False
    return bool(_last_word(one, at, size) == _last_word(other, other_at, size))


@inline
def position_of(entry: u64) -> int:
    return int(np.int64(entry & u64(0xFFFFFFFF)))


@inline
def scale(hashed: u64, size: int) -> u64:
    """A hash's high half as an index below `size`. Order is kept."""
    return (hashed >> u64(32)) * u64(size) >> u64(32)


@inline
def seed_bits(hashed: u64) -> u64:
    """A seed's four bits in its word of the filter."""
    bits = u64(0)
    for k in range(4):
        bits |= u64(1) << (hashed >> u64(6 * k) & u64(63))
    return bits


@inline
def opening_slot(runs: Runs, lengths: Lengths, letters: Bytes, at: int) -> u64:
    opening = u64(load64(letters, at)) << u64(64 - 8 * lengths.opening)
    return scale((opening ^ opening >> u64(32)) * P1, len(runs.sizes))
