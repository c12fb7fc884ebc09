"""The map from a sample number to a file and a window in it. It is pure arithmetic, so resuming takes no replay.

Saved states depend on these formulas: a change needs a new state version.
"""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from corpusmill.store.checksums import splitmix64

Numbers = NDArray[np.int64]

_ROUNDS = 4
_MAX_DENOMINATOR = 1 << 40


class WeightedSampler:
    """Assigns sample numbers to files in proportion to their weights, deterministically and evenly spaced.

    The files form a binary tree. Of its first n samples, a node gives exactly floor(n * share) to its left
    half, as in Bresenham's algorithm, so a file is never off by more than one sample for each level.
    """

    def __init__(self, weights: Sequence[Fraction]) -> None:
        self._middle = middle = len(weights) // 2
        if middle:
            self._share = Fraction(sum(weights[:middle]), sum(weights)).limit_denominator(_MAX_DENOMINATOR)
            self._halves = WeightedSampler(weights[:middle]), WeightedSampler(weights[middle:])

    def sample(self, samples: Numbers) -> tuple[Numbers, Numbers]:
        """Each sample's file, and how many samples that file has had before it."""
        files = np.zeros_like(samples)
        if not self._middle or not len(samples):
            return files, samples
        given = _floor_times(samples, self._share)
        first = _floor_times(samples + 1, self._share) > given
        ordinals = np.empty_like(samples)
        files[first], ordinals[first] = self._halves[0].sample(given[first])
        files[~first], ordinals[~first] = self._halves[1].sample((samples - given)[~first])
        return files + self._middle * ~first, ordinals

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


def shuffled_windows(ordinals: Numbers, sizes: Numbers, files: Numbers, seed: int) -> Numbers:
    """The window for each sample of a file with `sizes` windows: a new permutation in every epoch.

    `ordinals` count the samples that the file has given before. A Feistel network permutes the cells of a
    near-square grid. Cycle walking brings the few cells past the last window back inside.
    """
    epochs, windows = np.divmod(ordinals, sizes)
    keys = splitmix64(np.full(len(ordinals), seed, np.uint64))
    keys = splitmix64(splitmix64(keys + files.view(np.uint64)) + epochs.view(np.uint64))
    widths = np.sqrt(sizes).astype(np.int64) + 1
    heights = -(-sizes // widths)
    todo = np.arange(len(ordinals))
    while len(todo):
        key, width, height = keys[todo], widths[todo], heights[todo]
        row, column = np.divmod(windows[todo], width)
        for _ in range(_ROUNDS):
            row = (row + _round_function(key, column)) % height
            column = (column + _round_function(~key, row)) % width
            key = splitmix64(key)
        windows[todo] = row * width + column
        todo = todo[windows[todo] >= sizes[todo]]
    return windows


def _round_function(keys: NDArray[np.uint64], values: Numbers) -> Numbers:
    return (splitmix64(keys + values.view(np.uint64)) >> np.uint64(2)).view(np.int64)
