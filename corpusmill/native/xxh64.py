"""XXH64 with seed 0 over many slices at once, so that hashing needs no Python object a document."""

from typing import Any

import numpy as np
from numpy import uint64 as u64
from numpy.typing import NDArray

from corpusmill.native.intrinsics import load64
from corpusmill.native.jit import inline, kernel

P1, P2, P3 = u64(0x9E3779B185EBCA87), u64(0xC2B2AE3D27D4EB4F), u64(0x165667B19E3779F9)
P4, P5 = u64(0x85EBCA77C2B2AE63), u64(0x27D4EB2F165667C5)


def hash_slices(data: NDArray[Any], bounds: NDArray[np.int64]) -> NDArray[np.uint64]:
    """The hash of the bytes of each `data[bounds[i]:bounds[i + 1]]`."""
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
