"""Counting the characters of valid UTF-8, by script or by code point, 64 bytes at a time."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from corpusmill.arrow import padded_tail
from corpusmill.native.intrinsics import (
    LANES,
    bytes_below,
    bytes_equal,
    count_ones,
    load64,
    pick,
    trailing_zeros,
)
from corpusmill.native.jit import inline, kernel
from corpusmill.text import Ranges

_EVERYTHING: Ranges = ((0, 0x10FFFF),)
_REACH = LANES + 3  # The bytes that one step reads.
CODE_POINTS = 0x110000
PLAIN = range(0x20, 0x7F)  # Printable ASCII.
Counts = NDArray[np.uint32]


def count_characters(
    text: NDArray[np.uint8], bounds: NDArray[np.int64], scripts: Sequence[Ranges]
) -> NDArray[np.int64]:
    """A row for each document: the number of its characters, then of those in each script.

    Nothing is decoded. UTF-8 sorts as code points do, so the characters in a range are the positions whose
    bytes compare at or above the range's start, less those at or above its end.
    """
    counts = np.zeros((len(bounds) - 1, len(scripts) + 1), np.int64)
    limits = _limits((_EVERYTHING, *scripts))
    inner, tail, tail_bounds = padded_tail(text, bounds, _REACH)
    _count_scripts(text, bounds[: inner + 1], limits, counts[:inner])
    _count_scripts(tail, tail_bounds, limits, counts[inner:])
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
def _count_scripts(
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


def count_code_points(
    text: NDArray[np.uint8],
    bounds: NDArray[np.int64],
    documents: NDArray[np.intp],
    counts: Counts,
    *,
    plain: bool,
) -> None:
    """Add the characters of these documents, whose numbers ascend, to `counts`. `plain` includes printable ASCII.

    Text mixes characters of different widths at random, so a branch on the width is often mispredicted.
    Instead, bit masks give the lead bytes, and three-byte characters have a loop of their own.
    """
    inner, tail, tail_bounds = padded_tail(text, bounds, LANES + 8)
    cut = documents.searchsorted(inner)
    _count_code_points(text, bounds, documents[:cut], counts, plain)
    _count_code_points(tail, tail_bounds, documents[cut:] - inner, counts, plain)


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
def _count_code_points(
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
