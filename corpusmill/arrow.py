"""Arrow strings as NumPy arrays, without copying the text, and what else both libraries lack."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Positions = NDArray[np.int64]


def string_buffers(texts: pa.Array) -> tuple[Bytes, Positions]:
    """The UTF-8 bytes of a `large_string` array, and each string's bounds in them, starting at 0.

    Both are always read-only, because Numba compiles a kernel anew for each kind of array.
    """
    _, offsets, data = texts.buffers()
    if len(texts) == 0:
        bounds = np.zeros(1, np.int64)
    else:
        bounds = np.frombuffer(offsets, np.int64, len(texts) + 1, texts.offset * 8)
    text = np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]]
    bounds = bounds - bounds[0]
    text.flags.writeable = bounds.flags.writeable = False
    return text, bounds


def sizes_of(texts: pa.Array) -> Positions:
    """The bytes of each string of a `large_string` array."""
    return np.diff(string_buffers(texts)[1])


def bounds_of(lengths: NDArray[np.int64]) -> Positions:
    """Where each length begins when they are laid end to end, and the end."""
    bounds = np.zeros(len(lengths) + 1, np.int64)
    bounds[1:] = lengths
    return np.cumsum(bounds, out=bounds)


def binary_array(data: Bytes, bounds: Positions) -> pa.Array:
    """The slices of `data` between neighbouring bounds, as a `large_binary` array."""
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)


def cut_points(texts: pa.Array, size: int) -> list[int]:
    """Where to cut an array of texts so that no slice is much over `size` bytes; 0 and its end included."""
    bounds = string_buffers(texts)[1]
    if bounds[-1] <= 2 * size:
        return [0, len(texts)]
    return [0, *(np.flatnonzero(np.diff(bounds[:-1] // size)) + 1).tolist(), len(texts)]


def padded_tail(text: Bytes, bounds: Positions, reach: int) -> tuple[int, Bytes, Positions]:
    """For a kernel that reads up to `reach` bytes past a string: how many strings leave room for that,
    and a padded copy of the others with their bounds, as `string_buffers` would give them."""
    inner = max(int(bounds.searchsorted(len(text) - reach, "right")) - 1, 0)
    tail = np.concatenate([text[bounds[inner] :], np.zeros(reach, np.uint8)])
    tail_bounds = bounds[inner:] - bounds[inner]
    tail.flags.writeable = tail_bounds.flags.writeable = False
    return inner, tail, tail_bounds


def join_columns(columns: list[pa.Array]) -> pa.Array:
    """Join `large_binary` arrays row by row, with a line feed between the values that are not empty."""
    if len(columns) == 1:
        return columns[0]
    import pyarrow.compute as pc  # It takes long to import, and a cached run does without it.

    texts = columns[0]
    nothing, line_feed = (pa.scalar(value, pa.large_binary()) for value in (b"", b"\n"))
    for column in columns[1:]:
        both = pc.and_(pc.not_equal(texts, nothing), pc.not_equal(column, nothing))
        texts = pc.binary_join_element_wise(texts, column, pc.if_else(both, line_feed, nothing))
    return texts


def distinct(values: NDArray[Any]) -> NDArray[Any]:
    """As `np.unique`, which takes several times the time and memory. It sorts `values` in place."""
    values.sort()
    return np.delete(values, np.flatnonzero(values[1:] == values[:-1]))
