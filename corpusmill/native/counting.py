"""Counting the characters of scripts without decoding them.

UTF-8 sorts as code points do, so the characters in a range are the positions whose bytes compare at
or above the range's start, less those at or above its end. Each comparison covers 64 bytes at once.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from corpusmill.native.intrinsics import LANES, bytes_above, bytes_equal, count_ones
from corpusmill.native.jit import kernel

Ranges = tuple[tuple[int, int], ...]
_EVERYTHING: Ranges = ((0, 0x10FFFF),)
_REACH = LANES + 3  # The bytes that one step reads.


def count_characters(
    text: NDArray[np.uint8], bounds: NDArray[np.int64], scripts: Sequence[Ranges]
) -> NDArray[np.int64]:
    """A row a document: the number of its characters, then of those in each script."""
    counts = np.zeros((len(bounds) - 1, len(scripts) + 1), np.int64)
    padded = np.concatenate([text, np.zeros(_REACH, np.uint8)])
    _count(padded, bounds, _limits((_EVERYTHING, *scripts)), counts)
    return counts


@cache
def _limits(scripts: tuple[Ranges, ...]) -> NDArray[np.int64]:
    """A row a comparison: the column to count in, the sign, the number of bytes, and the bytes."""

    def utf8(point: int) -> bytes:
        return chr(point).encode(errors="surrogatepass") if point <= 0x10FFFF else b"\xff"

    rows = []
    for column, ranges in enumerate(scripts):
        for first, last in ranges:
            limits = [(1, utf8(first)), (-1, utf8(last + 1))]
            if first < 0x80 <= last + 1:  # Continuation bytes sort between ASCII and the rest.
                limits += [(-1, b"\x80"), (1, b"\xc2")]
            rows += [[column, sign, len(limit), *limit.ljust(4, b"\0")] for sign, limit in limits]
    return np.array(rows, np.int64)


@kernel
def _count(
    text: NDArray[np.uint8], bounds: NDArray[np.int64], limits: NDArray[np.int64], counts: NDArray[np.int64]
) -> None:
    for doc in range(len(counts)):
        end = bounds[doc + 1]
        for limit in limits:
            total, last = 0, limit[2] - 1
            for at in range(bounds[doc], end, LANES):
                reached = bytes_above(text, at + last, limit[3 + last]) | bytes_equal(
                    text, at + last, limit[3 + last]
                )
                for k in range(last - 1, -1, -1):
                    reached = bytes_above(text, at + k, limit[3 + k]) | (
                        bytes_equal(text, at + k, limit[3 + k]) & reached
                    )
                total += count_ones(reached if end - at >= LANES else reached & ((1 << (end - at)) - 1))
            counts[doc, limit[0]] += limit[1] * total
