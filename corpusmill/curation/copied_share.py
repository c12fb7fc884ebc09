"""Estimating how much of each set of token files is copies, from their indexes alone.

A sample of each set, spread evenly over its tokens, is looked up in all the hashes of that set and of the
better-ranked ones. So a small source inside a large one shows, which two samples would miss.
"""

from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill.store.manifest import Manifest
from corpusmill.store.tables import PADDING, read_index
from corpusmill.workers.threads import Workers

SAMPLE = 4096  # Points a set, for a standard error below 0.8% of its tokens. A smaller set is taken whole.
_SIEVE_BITS = 22  # A table of the sampled hashes' last bits spares most other hashes the search.
Hashes = NDArray[np.uint64]


class CopiedShare(NamedTuple):
    share: float  # Of the set's tokens.
    mostly_of: str | None  # The source that has most of the originals.


def estimate_copied_shares(folder: Path, ranked: list[Manifest], workers: Workers) -> list[CopiedShare]:
    """For each set, best first, the tokens that exact deduplication across all of them would drop."""
    samples = [_sample(folder, manifest, workers) for manifest in ranked]
    sought = np.unique(np.concatenate([hashes for hashes, _ in samples]))
    sieve = np.zeros(1 << _SIEVE_BITS, np.bool_)
    sieve[sought % len(sieve)] = True
    holder, shares = np.full(len(sought), -1), []  # For each hash, the best set so far that has it.
    for rank, (manifest, (hashes, tokens)) in enumerate(zip(ranked, samples, strict=True)):
        counts = _count_documents(folder, manifest, sought, sieve, workers)
        holder[(holder < 0) & (counts > 0)] = rank
        at = sought.searchsorted(hashes)
        lost = tokens * np.where(holder[at] < rank, 1, 1 - 1 / counts[at])
        mostly_of = ranked[int(np.bincount(holder[at], lost, 1).argmax())].source
        share = float(lost.sum() / max(tokens.sum(), 1))
        shares.append(CopiedShare(round(share, 4), mostly_of if share else None))
    return shares


def _sample(folder: Path, manifest: Manifest, workers: Workers) -> tuple[Hashes, NDArray[np.int64]]:
    """Some segments' hashes, and the weight of each in tokens."""
    sides = manifest.sides.values()
    is_small = sum(side.segments for side in sides) <= SAMPLE
    # One point at a random place in each of so many equal stretches, so that no regular pattern can mislead.
    places = np.arange(SAMPLE) + np.random.Generator(np.random.PCG64(0)).random(SAMPLE)
    places *= sum(side.tokens for side in sides) / SAMPLE
    hashes, weights, passed = [np.zeros(0, np.uint64)], [np.zeros(0, np.int64)], 0
    groups = (read_index(folder / side.index_file, ["hash", "doc", "length"], workers.map) for side in sides)
    for its_hashes, docs, lengths in chain.from_iterable(groups):
        ends = passed + np.cumsum(lengths)
        points = lengths if is_small else np.diff(places.searchsorted(np.r_[passed, ends]))
        chosen, passed = (points > 0) & (docs != PADDING), int(ends[-1])
        hashes.append(its_hashes[chosen])
        weights.append(points[chosen])
    return np.concatenate(hashes), np.concatenate(weights)


def _count_documents(
    folder: Path, manifest: Manifest, sought: Hashes, sieve: NDArray[np.bool_], workers: Workers
) -> NDArray[np.int64]:
    """How many of the set's documents have each of these hashes."""
    counts = np.zeros(len(sought), np.int64)
    for side in manifest.sides.values():
        highest = PADDING
        for hashes, docs in read_index(folder / side.index_file, ["hash", "doc"], workers.map):
            # Documents are numbered as they first appear, so a later piece of one sets no new record.
            before = np.maximum.accumulate(np.r_[highest, docs])
            highest = before[-1]
            hashes = hashes[(docs > before[:-1]) & sieve[hashes & np.uint64(len(sieve) - 1)]]
            at = sought.searchsorted(hashes).clip(max=len(sought) - 1)
            np.add.at(counts, at[sought[at] == hashes], 1)
    return counts
