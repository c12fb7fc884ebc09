"""Counting the characters of scripts without decoding them.

UTF-8 sorts as code points do, so the characters in a range are the positions whose bytes compare at
or above the range's start, less those at or above its end. Each comparison covers 64 bytes at once.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from corpusmill.arrow import padded_tail
from corpusmill.native.intrinsics import LANES, bytes_below, bytes_equal, count_ones
from corpusmill.native.jit import inline, kernel
from corpusmill.text import Ranges

_EVERYTHING: Ranges = ((0, 0x10FFFF),)
_REACH = LANES + 3  # The bytes that one step reads.


def count_characters(
    text: NDArray[np.uint8], bounds: NDArray[np.int64], scripts: Sequence[Ranges]
) -> NDArray[np.int64]:
    """A row a document: the number of its characters, then of those in each script."""
    counts = np.zeros((len(bounds) - 1, len(scripts) + 1), np.int64)
    limits = _limits((_EVERYTHING, *scripts))
    inner, tail, tail_bounds = padded_tail(text, bounds, _REACH)
    _count(text, bounds[: inner + 1], limits, counts[:inner])
    _count(tail, tail_bounds, limits, counts[inner:])
    return counts


@cache
def _limits(scripts: tuple[Ranges, ...]) -> NDArray[np.int64]:
    """A row a comparison: the column to count in, the sign, and four bytes."""

    def utf8(point: int) -> bytes:
        return chr(point).encode(errors="surrogatepass") if point <= 0x10FFFF else b"\xff"

    rows = []
    for column, ranges in enumerate(scripts):
        for first, last in ranges:
            limits = [(1, utf8(first)), (-1, utf8(last + 1))]
            if first < 0x80 <= last + 1:  # Continuation bytes sort between ASCII and the rest.
                limits += [(-1, b"\x80"), (1, b"\xc2")]
            rows += [[column, sign, *limit.ljust(4, b"\0")] for sign, limit in limits]
    return np.array(rows, np.int64)


@inline
def _reaching(text: NDArray[np.uint8], at: int, a: int, b: int, c: int, d: int) -> int:
    """A bit for each of 64 positions from which the text sorts at or above these bytes."""
    reached: int = ~bytes_below(text, at, a)
    tied = bytes_equal(text, at, a)
    if b and tied:
        third = bytes_below(text, at + 2, c) | bytes_equal(text, at + 2, c) & bytes_below(text, at + 3, d)
        reached &= ~(tied & (bytes_below(text, at + 1, b) | bytes_equal(text, at + 1, b) & third))
    return reached


@kernel
def _count(
    text: NDArray[np.uint8], bounds: NDArray[np.int64], limits: NDArray[np.int64], counts: NDArray[np.int64]
) -> None:
    for doc in range(len(counts)):
        end = bounds[doc + 1]
        for k in range(len(limits)):
            total, a, b, c, d = 0, limits[k, 2], limits[k, 3], limits[k, 4], limits[k, 5]
            last = end - (end - bounds[doc]) % LANES
            for at in range(bounds[doc], last, LANES):
                total += count_ones(_reaching(text, at, a, b, c, d))
            total += count_ones(_reaching(text, last, a, b, c, d) & ((1 << (end - last)) - 1))
            counts[doc, limits[k, 0]] += limits[k, 1] * total
