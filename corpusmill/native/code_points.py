"""Counting each code point of valid UTF-8.

Text mixes characters of different widths at random, so a branch on the width is often mispredicted.
Instead, masks give the first bytes among 64, and the commonest width beyond ASCII has a loop of its own.
"""

import numpy as np
from numpy.typing import NDArray

from corpusmill.arrow import padded_tail
from corpusmill.native.intrinsics import LANES, bytes_below, load64, pick, trailing_zeros
from corpusmill.native.jit import inline, kernel

CODE_POINTS = 0x110000
PLAIN = range(0x20, 0x7F)  # Printable ASCII.
Counts = NDArray[np.uint32]


def count_code_points(
    text: NDArray[np.uint8],
    bounds: NDArray[np.int64],
    documents: NDArray[np.intp],
    counts: Counts,
    *,
    plain: bool,
) -> None:
    """Add the characters of these documents, whose numbers ascend, to `counts`. Those in `PLAIN` only if asked."""
    inner, tail, tail_bounds = padded_tail(text, bounds, LANES + 8)
    cut = documents.searchsorted(inner)
    _count(text, bounds, documents[:cut], counts, plain)
    _count(tail, tail_bounds, documents[cut:] - inner, counts, plain)


@inline
def _three_bytes(word: int) -> int:
    return (word & 0x0F) << 12 | (word >> 2 & 0xFC0) | (word >> 16 & 0x3F)


@inline
def _other_width(word: int) -> int:
    two = (word & 0x1F) << 6 | (word >> 8 & 0x3F)
    four = min(
        (word & 0x07) << 18 | (word << 4 & 0x3F000) | (word >> 10 & 0xFC0) | (word >> 24 & 0x3F),
        CODE_POINTS - 1,
    )
    point: int = pick(word & 0xFF < 0x80, word & 0xFF, pick(word & 0xFF < 0xE0, two, four))
    return point


@kernel
def _count(
    text: NDArray[np.uint8],
    bounds: NDArray[np.int64],
    documents: NDArray[np.intp],
    counts: Counts,
    plain: bool,
) -> None:
    for document in documents:
        end = bounds[document + 1]
        for at in range(bounds[document], end, LANES):
            skipped = bytes_below(text, at, 0xC0) & ~bytes_below(text, at, 0x80)  # They continue a character.
            skipped |= 0 if plain else bytes_below(text, at, 0x7F) & ~bytes_below(text, at, 0x20)
            firsts = ~skipped if end - at >= LANES else ~skipped & (1 << (end - at)) - 1
            threes = firsts & bytes_below(text, at, 0xF0) & ~bytes_below(text, at, 0xE0)
            others = firsts ^ threes
            while threes:
                counts[np.uint64(_three_bytes(load64(text, at + trailing_zeros(threes))))] += 1
                threes &= threes - 1
            while others:
                counts[np.uint64(_other_width(load64(text, at + trailing_zeros(others))))] += 1
                others &= others - 1
