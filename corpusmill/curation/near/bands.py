"""Bands: slices of a sketch. Documents that agree on a whole band are in one bucket, and worth comparing."""

from typing import NamedTuple

from numpy import uint64 as u64

from corpusmill.arrow import Bytes
from corpusmill.curation.letters import mix
from corpusmill.curation.near.sketches import SKETCH_BYTES, allowed_differences
from corpusmill.native.intrinsics import load64
from corpusmill.native.jit import inline
from corpusmill.native.slices import P1

BAND_BITS = 6  # A key's lowest bits say which band it is of.
KEY_BITS = 40 + BAND_BITS
# A bucket remembers only the first few of its documents that stay. So boilerplate that a million
# documents share costs each a few comparisons, and their other bands still find their copies.
REMEMBERED = 4
_MISSED = 0.02  # The most pairs, of those exactly at the threshold, that may share no band.


class Banding(NamedTuple):
    bands: int
    width: int  # The bins in a band.
    allowed: int  # The most bins in which near copies may differ.


def choose_banding(similarity: float) -> Banding:
    """The widest bands that miss few near copies: from 64 bands of 4 bins at 0.5, to 32 of 8 from 0.77."""
    if not 0.5 <= similarity <= 1:
        raise ValueError(f"The similarity must be from 0.5 to 1, not {similarity}.")
    width = max(w for w in range(4, 9) if (1 - similarity**w) ** (SKETCH_BYTES // w) <= _MISSED)
    return Banding(SKETCH_BYTES // width, width, allowed_differences(similarity))


@inline
def band_key(row: Bytes, band: int, width: int) -> u64:
    """The bucket of one band of a sketch, in `KEY_BITS` bits."""
    start = band * width
    at = min(start, SKETCH_BYTES - 8)
    bins = u64(load64(row, at)) >> u64(8 * (start - at)) << u64(64 - 8 * width)
    hashed = mix((bins ^ bins >> u64(32)) * P1 + u64(band))
    return hashed >> u64(64 - KEY_BITS + BAND_BITS) << u64(BAND_BITS) | u64(band)
