"""Copying many runs of tokens, or of text, at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill.arrow import Positions, bounds_of
from corpusmill.native.intrinsics import copy64, prefetch
from corpusmill.native.jit import kernel


def copy_runs(
    target: NDArray[Any],
    to: NDArray[np.int64],
    source: NDArray[Any],
    starts: NDArray[np.int64],
    lengths: NDArray[np.int64],
) -> None:
    """For each i, copy `lengths[i]` items from `source[starts[i]]` to `target[to[i]]`."""
    if len(lengths) and (
        min(to.min(), starts.min(), lengths.min()) < 0
        or (to + lengths).max() > len(target)
        or (starts + lengths).max() > len(source)
    ):
        raise IndexError("a run of tokens lies outside its array")
    width = source.itemsize  # Copying bytes lets one compiled kernel serve both dtypes.
    _copy_runs(target.view(np.uint8), to * width, source.view(np.uint8), starts * width, lengths * width)


def gathered(values: NDArray[Any], starts: Positions, lengths: Positions) -> NDArray[Any]:
    """These runs of the values, end to end."""
    bounds = bounds_of(lengths)
    result = np.empty(bounds[-1], values.dtype)
    copy_runs(result, bounds[:-1], values, starts, lengths)
    return result


@kernel
def _copy_runs(
    target: NDArray[np.uint8],
    to: NDArray[np.int64],
    source: NDArray[np.uint8],
    starts: NDArray[np.int64],
    sizes: NDArray[np.int64],
) -> None:
    for i in range(len(sizes)):
        if i + 8 < len(sizes) and sizes[i + 8]:  # Shuffled runs each begin with a wait for memory.
            prefetch(source, starts[i + 8])
        write, read, size = to[i], starts[i], sizes[i]
        if size >= 64:
            for k in range(0, size - 64, 64):
                copy64(target, write + k, source, read + k)
            copy64(target, write + size - 64, source, read + size - 64)
        else:
            for k in range(size):
                target[write + k] = source[read + k]
