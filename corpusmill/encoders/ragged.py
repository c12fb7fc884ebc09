"""Building `(ids, offsets)`: rows of unequal length in one flat array."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill.arrow import bounds_of
from corpusmill.encoders.base import Encoded, Ids


def from_rows(rows: Sequence[Ids], dtype: np.dtype[Any]) -> Encoded:
    """Lay rows end to end. Every id must fit `dtype`."""
    ids = np.concatenate(rows, dtype=dtype, casting="unsafe") if rows else np.empty(0, dtype)
    return ids, bounds_of(np.fromiter(map(len, rows), np.int64, len(rows)))


def replace_rows(rows: Encoded, marked: NDArray[np.bool_], new: Encoded) -> Encoded:
    """Put the new rows in the places of the marked ones."""
    (ids, offsets), (new_ids, new_offsets) = rows, new
    runs, kept_from = [], 0
    for row, (start, stop) in zip(np.flatnonzero(marked), pairwise(new_offsets), strict=True):
        runs += [ids[kept_from : offsets[row]], new_ids[start:stop]]
        kept_from = offsets[row + 1]
    lengths = np.diff(offsets, prepend=0)
    lengths[1:][marked] = np.diff(new_offsets)
    return np.concatenate([*runs, ids[kept_from:]]), np.cumsum(lengths)


def same(left: Encoded, right: Encoded) -> bool:
    return all(map(np.array_equal, left, right))
