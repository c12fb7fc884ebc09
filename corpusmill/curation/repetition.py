"""Repetition: the share of a document's shingles that came earlier in the same document.

That is one less the share of distinct shingles, which a hash table counts. The count is exact up to
`EXACT_SHINGLES`. A longer document would need a table too large for the processor's cache, so only
the shingles with the lowest hashes are counted, about `EXACT_SHINGLES` of them, and the count is
scaled up. The standard error is then below 0.003. Scaling the distinct shingles, and not the repeated
ones, keeps it so when one shingle is repeated a million times and the sample misses it.
"""

import numpy as np
from numpy import uint64 as u64
from numpy.typing import NDArray

from corpusmill.arrow import Bytes, Positions
from corpusmill.curation.letters import SHINGLE, Letters, hash_shingles
from corpusmill.native.intrinsics import pick
from corpusmill.native.jit import inline, kernel

EXACT_SHINGLES = 1 << 17
_SLOTS_A_SHINGLE = 4  # Most shingles then find their first slot empty.
_HASHED_AT_ONCE = 2048


def measure_repetition(letters: Letters) -> NDArray[np.float32]:
    """A share from 0 to 1 for each document. It is 0 for one that is shorter than a shingle."""
    shares = np.zeros(len(letters.bounds) - 1, np.float32)
    table = np.empty(EXACT_SHINGLES * _SLOTS_A_SHINGLE, np.uint32)
    _measure(*letters, table, np.empty(_HASHED_AT_ONCE, u64), shares)
    return shares


@inline
def _keep_sampled(hashes: NDArray[np.uint64], count: int, sampled_below: int) -> int:
    kept = 0
    for k in range(count):
        hashed = hashes[u64(kept)] = hashes[k]
        kept += hashed >> u64(32) < u64(sampled_below)
    return kept


@inline
def _count_new(table: NDArray[np.uint32], mask: u64, hashes: NDArray[np.uint64], count: int) -> int:
    """Put hashes into the table. One whose slot is taken waits for the next round, so no step branches."""
    new, probe = 0, u64(0)
    while count:
        waiting = 0
        for k in range(count):
            hashed = hashes[u64(waiting)] = hashes[u64(k)]
            slot, mark = (hashed + probe) & mask, np.uint32(hashed >> u64(19) | u64(1))
            is_empty = table[slot] == 0
            held = table[slot] = pick(is_empty, mark, table[slot])
            new += is_empty
            waiting += held != mark
        count, probe = waiting, probe + u64(1)
    return new


@kernel
def _measure(
    data: Bytes,
    bounds: Positions,
    table: NDArray[np.uint32],
    hashes: NDArray[np.uint64],
    shares: NDArray[np.float32],
) -> None:
    """A hash's low half chooses the slot. Its high half decides on sampling, and its middle is stored."""
    for doc in range(len(shares)):
        end = bounds[doc + 1] - SHINGLE + 1
        shingles = end - bounds[doc]
        if shingles < 2:
            continue
        slots = 16
        while slots < min(shingles, EXACT_SHINGLES) * _SLOTS_A_SHINGLE:
            slots *= 2
        for k in range(slots):
            table[k] = 0
        mask = u64(slots - 1)
        sampled_below = min((EXACT_SHINGLES << 32) // shingles, 1 << 32)
        distinct = 0
        for start in range(bounds[doc], end, _HASHED_AT_ONCE):
            count = min(end - start, _HASHED_AT_ONCE)
            hash_shingles(data, start, count, hashes)
            if shingles > EXACT_SHINGLES:
                count = _keep_sampled(hashes, count, sampled_below)
            distinct += _count_new(table, mask, hashes, count)
            if distinct > 2 * EXACT_SHINGLES:  # Twice the sample's size: only text made for it gets here.
                break
        shares[doc] = max(1 - distinct * ((1 << 32) / sampled_below) / shingles, 0)
