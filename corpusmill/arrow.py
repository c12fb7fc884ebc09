"""Arrow strings as NumPy arrays, without copying the text."""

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


def padded_tail(text: Bytes, bounds: Positions, reach: int) -> tuple[int, Bytes, Positions]:
    """For a kernel that reads up to `reach` bytes past a string: how many strings leave room for that,
    and a padded copy of the others with their bounds, as `string_buffers` would give them."""
    inner = max(int(bounds.searchsorted(len(text) - reach, "right")) - 1, 0)
    tail = np.concatenate([text[bounds[inner] :], np.zeros(reach, np.uint8)])
    tail_bounds = bounds[inner:] - bounds[inner]
    tail.flags.writeable = tail_bounds.flags.writeable = False
    return inner, tail, tail_bounds
