"""Building `(ids, offsets)`: rows of unequal length in one flat array."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from corpusmill.encoders.base import Encoded, Ids


def offsets_of(lengths: ArrayLike) -> NDArray[np.int64]:
    """The bounds of rows with these lengths, starting at 0."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(lengths, dtype=np.int64)])


def from_rows(rows: Sequence[Ids], dtype: np.dtype[Any]) -> Encoded:
    """Lay rows end to end. Every id must fit `dtype`."""
    ids = np.concatenate(rows, dtype=dtype, casting="unsafe") if rows else np.empty(0, dtype)
    return ids, offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
