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
from corpusmill.native.intrinsics import prefetch
from corpusmill.native.jit import inline, kernel

EXACT_SHINGLES = 1 << 17
_SLOTS_A_SHINGLE = 4  # Most shingles then find their first slot empty, and the branch is predicted.
_HASHED_AT_ONCE = 2048
_AHEAD = 32  # How many shingles early a slot is asked for from memory.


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
            for k in range(count):
                prefetch(table, hashes[u64(min(k + _AHEAD, count - 1))] & mask)
                slot, mark = hashes[k] & mask, np.uint32(hashes[k] >> u64(19) | u64(1))
                while table[slot] != 0 and table[slot] != mark:
                    slot = (slot + u64(1)) & mask
                distinct += table[slot] == 0
                table[slot] = mark
            if distinct > 2 * EXACT_SHINGLES:  # Twice the sample's size: only text made for it gets here.
                break
        shares[doc] = max(1 - distinct * ((1 << 32) / sampled_below) / shingles, 0)
