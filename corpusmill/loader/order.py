"""Which window of which file a sample number stands for. Pure arithmetic, so resuming is free.

Saved states depend on these formulas: a change needs a new state version.
"""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]

_ROUNDS = 4
_MAX_DENOMINATOR = 1 << 40


class Dealer:
    """Deals sample numbers to files in proportion to their weights, evenly and without drawing lots.

    The files are halved again and again. Of its first n samples, a group gives exactly
    floor(n * share) to its first half, so a file is never off by more than one sample a halving.
    """

    def __init__(self, weights: Sequence[Fraction]) -> None:
        self._middle = middle = len(weights) // 2
        if middle:
            self._share = Fraction(sum(weights[:middle]), sum(weights)).limit_denominator(_MAX_DENOMINATOR)
            self._halves = Dealer(weights[:middle]), Dealer(weights[middle:])

    def deal(self, samples: Numbers) -> tuple[Numbers, Numbers]:
        """Each sample's file, and how many samples that file has had before it."""
        files = np.zeros_like(samples)
        if not self._middle or not len(samples):
            return files, samples
        given = _floor_times(samples, self._share)
        first = _floor_times(samples + 1, self._share) > given
        turns = np.empty_like(samples)
        files[first], turns[first] = self._halves[0].deal(given[first])
        files[~first], turns[~first] = self._halves[1].deal((samples - given)[~first])
        return files + self._middle * ~first, turns

    def counts(self, samples: int) -> list[int]:
        """How many of the first `samples` each file gives."""
        if not self._middle:
            return [samples]
        given = samples * self._share.numerator // self._share.denominator
        return self._halves[0].counts(given) + self._halves[1].counts(samples - given)


def _floor_times(numbers: Numbers, share: Fraction) -> Numbers:
    """Exact although the product may pass 2**63: the small remainder survives wrapping around."""
    guess = (numbers * float(share)).astype(np.int64)
    return guess + (numbers * share.numerator - guess * share.denominator) // share.denominator


def shuffled(turns: Numbers, sizes: Numbers, files: Numbers, seed: int) -> Numbers:
    """The window for each turn of a file with `sizes` windows: a new permutation in every epoch.

    A Feistel network permutes the cells of a near-square grid. The few cells past the last window
    are permuted again until they fall inside, which keeps the mapping one to one.
    """
    epochs, windows = np.divmod(turns, sizes)
    keys = _scramble(np.full(len(turns), seed, np.uint64))
    keys = _scramble(_scramble(keys + files.view(np.uint64)) + epochs.view(np.uint64))
    widths = np.sqrt(sizes).astype(np.int64) + 1
    heights = -(-sizes // widths)
    todo = np.arange(len(turns))
    while len(todo):
        key, width, height = keys[todo], widths[todo], heights[todo]
        row, column = np.divmod(windows[todo], width)
        for _ in range(_ROUNDS):
            row = (row + _noise(key, column)) % height
            column = (column + _noise(~key, row)) % width
            key = _scramble(key)
        windows[todo] = row * width + column
        todo = todo[windows[todo] >= sizes[todo]]
    return windows


def _noise(keys: NDArray[np.uint64], values: Numbers) -> Numbers:
    return (_scramble(keys + values.view(np.uint64)) >> np.uint64(2)).view(np.int64)


def _scramble(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One step of SplitMix64."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
