"""Binary search for kernels, without a branch on the data."""

from corpusmill.arrow import Positions
from corpusmill.native.jit import inline


@inline
def last_at_most(ascending: Positions, value: int) -> int:
    """The index of the last element that is at most `value`. The first must be."""
    low, size = 0, len(ascending)
    while size > 1:
        low += (size >> 1) * (ascending[low + (size >> 1)] <= value)
        size -= size >> 1
    return low
