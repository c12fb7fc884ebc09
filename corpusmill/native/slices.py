"""Copying and hashing many slices of an array in one call, without a Python object for each."""

from typing import Any

import numpy as np
from numpy import uint64 as u64
from numpy.typing import NDArray

from corpusmill.arrow import Positions, bounds_of
from corpusmill.native.intrinsics import copy64, load64, prefetch
from corpusmill.native.jit import inline, kernel

# The primes of XXH64.
P1, P2, P3 = u64(0x9E3779B185EBCA87), u64(0xC2B2AE3D27D4EB4F), u64(0x165667B19E3779F9)
P4, P5 = u64(0x85EBCA77C2B2AE63), u64(0x27D4EB2F165667C5)


def copy_runs(
    target: NDArray[Any],
    to: NDArray[np.int64],
    source: NDArray[Any],
    starts: NDArray[np.int64],
    lengths: NDArray[np.int64],
) -> None:
    """For each i, copy `lengths[i]` items from `source[starts[i]]` to `target[to[i]]`."""
    if len(lengths) and (
        min(to.min(), starts.min(), lengths.min()) < 0
        or (to + lengths).max() > len(target)
        or (starts + lengths).max() > len(source)
    ):
        raise IndexError("a run of tokens lies outside its array")
    width = source.itemsize  # Copying bytes lets one compiled kernel serve both dtypes.
    _copy_runs(target.view(np.uint8), to * width, source.view(np.uint8), starts * width, lengths * width)


def gathered(values: NDArray[Any], starts: Positions, lengths: Positions) -> NDArray[Any]:
    """These runs of the values, end to end."""
    bounds = bounds_of(lengths)
    result = np.empty(bounds[-1], values.dtype)
    copy_runs(result, bounds[:-1], values, starts, lengths)
    return result


@kernel
def _copy_runs(
    target: NDArray[np.uint8],
    to: NDArray[np.int64],
    source: NDArray[np.uint8],
    starts: NDArray[np.int64],
    sizes: NDArray[np.int64],
) -> None:
    for i in range(len(sizes)):
        if i + 8 < len(sizes) and sizes[i + 8]:  # Shuffled runs each begin with a wait for memory.
            prefetch(source, starts[i + 8])
        write, read, size = to[i], starts[i], sizes[i]
        if size >= 64:
            for k in range(0, size - 64, 64):
                copy64(target, write + k, source, read + k)
            copy64(target, write + size - 64, source, read + size - 64)
        else:
            for k in range(size):
                target[write + k] = source[read + k]


def count_in_slices(values: NDArray[Any], bounds: Positions, wanted: int) -> NDArray[np.uint32]:
    """How often each `values[bounds[i]:bounds[i + 1]]` holds this value."""
    counts = np.empty(len(bounds) - 1, np.uint32)
    _count_in_slices((values == wanted).view(np.uint8), bounds.copy(), counts)
    return counts


@kernel
def _count_in_slices(flags: NDArray[np.uint8], bounds: Positions, counts: NDArray[np.uint32]) -> None:
    for i in range(len(counts)):
        total = 0
        for at in range(bounds[i], bounds[i + 1]):
            total += flags[u64(at)]
        counts[i] = total


def hash_slices(data: NDArray[Any], bounds: NDArray[np.int64]) -> NDArray[np.uint64]:
    """The XXH64 hash, with seed 0, of the bytes of each `data[bounds[i]:bounds[i + 1]]`."""
    raw = data.view(np.uint8)
    raw.flags.writeable = False
    hashes = np.empty(len(bounds) - 1, np.uint64)
    _hash_slices(raw, bounds * data.itemsize, hashes)
    return hashes


@inline
def _rotate(value: u64, bits: u64) -> u64:
    return (value << bits) | (value >> u64(64) - bits)


@inline
def _round(lane: u64, word: u64) -> u64:
    return _rotate(lane + word * P2, u64(31)) * P1


@inline
def _merge(state: u64, lane: u64) -> u64:
    return (state ^ _round(u64(0), lane)) * P1 + P4


@kernel
def _hash_slices(data: NDArray[np.uint8], bounds: NDArray[np.int64], hashes: NDArray[np.uint64]) -> None:
    for i in range(len(hashes)):
        at, end = bounds[i], bounds[i + 1]
        state = P5
        if end - at >= 32:
            a, b, c, d = P1 + P2, P2, u64(0), u64(0) - P1
            while at + 32 <= end:
                a, b = _round(a, u64(load64(data, at))), _round(b, u64(load64(data, at + 8)))
                c, d = _round(c, u64(load64(data, at + 16))), _round(d, u64(load64(data, at + 24)))
                at += 32
            state = _rotate(a, u64(1)) + _rotate(b, u64(7)) + _rotate(c, u64(12)) + _rotate(d, u64(18))
            state = _merge(_merge(_merge(_merge(state, a), b), c), d)
        state += u64(end - bounds[i])
        while at + 8 <= end:
            state = _rotate(state ^ _round(u64(0), u64(load64(data, at))), u64(27)) * P1 + P4
            at += 8
        if at + 4 <= end:
            word = u64(0)
            for k in range(4):
                word |= u64(data[at + k]) << u64(8 * k)
            state = _rotate(state ^ (word * P1), u64(23)) * P2 + P3
            at += 4
        while at < end:
            state = _rotate(state ^ (u64(data[at]) * P5), u64(11)) * P1
            at += 1
        state = (state ^ (state >> u64(33))) * P2
        state = (state ^ (state >> u64(29))) * P3
        hashes[i] = state ^ (state >> u64(32))
