"""Searching a batch of documents for the strings of an index. Every match is confirmed letter by letter."""

from typing import NamedTuple

import numpy as np
from numpy import uint64 as u64
from numpy.typing import NDArray

from corpusmill.arrow import Bytes, Positions
from corpusmill.curation.contamination.index import BenchmarkIndex
from corpusmill.curation.contamination.runs import (
    Lengths,
    Runs,
    Words,
    hash_run,
    position_of,
    same_run,
    scale,
    seed_bits,
)
from corpusmill.curation.letters import Letters
from corpusmill.curation.sorted_arrays import last_at_most
from corpusmill.native.intrinsics import prefetch
from corpusmill.native.jit import inline, kernel, step

_SEEDS_AT_ONCE = 64  # Their words of the filter are on the way from memory while the rest are hashed.


class Matches(NamedTuple):
    first: NDArray[np.int64]  # For each document, the string that is found earliest in it, or -1.
    # Every distinct pair of a document and a string that it holds, by document.
    documents: NDArray[np.int64]
    strings: NDArray[np.int64]


class _Found(NamedTuple):
    documents: Positions
    strings: Positions
    last_holder: Positions  # For each string, the last document that held it, counted from 1.


def find_matches(index: BenchmarkIndex, letters: Letters) -> Matches:
    first, room = np.full(len(letters.bounds) - 1, -1, np.int64), 1 << 16
    while True:
        found = _Found(
            np.empty(room, np.int64), np.empty(room, np.int64), np.zeros(len(index.item), np.int64)
        )
        count = _search(*letters, index.runs, index.lengths, np.empty(_SEEDS_AT_ONCE, u64), found)
        if count <= room:
            break
        room = count
    documents, strings = found.documents[:count].copy(), found.strings[:count].copy()
    starts = np.flatnonzero(np.diff(documents, prepend=-1))
    first[documents[starts]] = strings[starts]
    return Matches(first, documents, strings)


@inline
def _has_seed(runs: Runs, hashed: u64) -> bool:
    return bool(runs.seeds[scale(hashed, len(runs.seeds))] & seed_bits(hashed) == seed_bits(hashed))


@inline
def _has_neighbour(data: Bytes, seed_at: int, start: int, end: int, runs: Runs, lengths: Lengths) -> bool:
    """A run also holds the seed half a stride before or after this one. Few chance hits pass this test."""
    reach = (lengths.stride - 1) // 2
    for at in (seed_at - reach, seed_at + reach):
        if start <= at <= end - lengths.seed and _has_seed(runs, hash_run(data, at, lengths.seed)):
            return True
    return False


@step
def _look_up(
    data: Bytes, doc: int, at: int, end: int, runs: Runs, lengths: Lengths, found: _Found, count: int
) -> int:
    """Note the strings that have a run at this place. Those past the room for them are only counted."""
    for hashed_size in (lengths.overlap, lengths.shortest):
        if at + hashed_size > end:
            continue
        hashed = hash_run(data, at, hashed_size)
        place = scale(hashed, len(runs.directory) - 1)
        for k in range(runs.directory[place], runs.directory[place + u64(1)]):
            if runs.entries[k] >> u64(32) != hashed >> u64(32):
                continue
            position = position_of(runs.entries[k])
            string = last_at_most(runs.bounds, position)
            size = min(runs.bounds[string + 1] - position, lengths.overlap)
            is_new = found.last_holder[string] != doc + 1
            if is_new and at + size <= end and same_run(data, at, runs.letters, position, size):
                found.last_holder[string] = doc + 1
                if count < len(found.documents):
                    found.documents[count], found.strings[count] = doc, string
                count += 1
    return count


@kernel
def _search(
    data: Bytes, bounds: Positions, runs: Runs, lengths: Lengths, hashes: Words, found: _Found
) -> int:
    count, stride = 0, lengths.stride
    for doc in range(len(bounds) - 1):
        start, end = bounds[doc], bounds[doc + 1]
        for first in range(start, end - lengths.seed + 1, stride * _SEEDS_AT_ONCE):
            seeds = min((end - lengths.seed - first) // stride + 1, _SEEDS_AT_ONCE)
            for k in range(seeds):
                hashes[k] = hash_run(data, first + k * stride, lengths.seed)
                prefetch(runs.seeds, scale(hashes[k], len(runs.seeds)))
            for k in range(seeds):
                seed_at = first + k * stride
                if _has_seed(runs, hashes[k]) and _has_neighbour(data, seed_at, start, end, runs, lengths):
                    for at in range(max(seed_at - stride + 1, start), seed_at + 1):
                        count = _look_up(data, doc, at, end, runs, lengths, found, count)
    return count
