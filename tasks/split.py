"""Split: send whole documents to training or validation.

Each document gets a draw in [0, 1), and goes to validation if that is below the fraction.
"""

import numpy as np
from numpy.typing import NDArray

from corpusmill.settings.model import LayoutOptions

_FRACTIONS = np.array([0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5])
_WINDOW = 2048  # A usual training window, for streams.


def mix(values: NDArray[np.uint64], seed: int) -> NDArray[np.uint64]:
    """SplitMix64's output function of `value + (seed + 1) * 0x9E3779B97F4A7C15`.

    Stored splits rest on this formula, so it can never change.
    """
    z: NDArray[np.uint64] = values + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    z ^= z >> np.uint64(31)
    return z


def draw(hashes: NDArray[np.uint64], first_document: int, layout: LayoutOptions) -> NDArray[np.float64]:
    """The draws of consecutive kept documents.

    Under the hash split they depend on content alone, so copies of a document land on the same side
    and new files never move old documents across.
    """
    if layout.split == "hash":
        return (mix(hashes, layout.seed) >> np.uint64(11)) * 2.0**-53
    return np.random.Generator(np.random.PCG64(layout.seed).advance(first_document)).random(len(hashes))


def tokens_by_fraction(draws: NDArray[np.float64], lengths: NDArray[np.int64]) -> NDArray[np.float64]:
    """The validation tokens that each of some round fractions would give; last, all tokens."""
    return np.cumsum(np.bincount(_FRACTIONS.searchsorted(draws, side="right"), lengths, len(_FRACTIONS) + 1))


def advise(val_tokens: int, by_fraction: NDArray[np.float64], layout: LayoutOptions) -> list[str]:
    """A warning if a side cannot fill one window, with a fraction at which both can."""
    window, total = (layout.seq_len or _WINDOW) + 1, int(by_fraction[-1])
    if not layout.val_fraction or (val_tokens >= window and val_tokens < total):
        return []
    works = _FRACTIONS[(by_fraction[:-1] >= window) & (total - by_fraction[:-1] >= window)]
    cause = (
        "every document went to validation"
        if val_tokens == total
        else f"validation has {val_tokens:,} tokens, too few for one window of {window - 1:,}"
    )
    if len(works):
        return [f"{cause}. --val-fraction {works[0]:g} gives enough."]
    return [f"{cause}. The source is too small to split: pass --val-fraction 0."]
