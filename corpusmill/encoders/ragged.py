"""Building `(ids, offsets)`: rows of unequal length in one flat array."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.encoders.base import Encoded, Ids

Encode = Callable[[pa.Array], Encoded]


def from_rows(rows: Sequence[Ids], dtype: np.dtype[Any]) -> Encoded:
    """Lay rows end to end. Every id must fit `dtype`."""
    ids = np.concatenate(rows, dtype=dtype, casting="unsafe") if rows else np.empty(0, dtype)
    offsets = np.zeros(len(rows) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, rows), np.int64, len(rows)), out=offsets[1:])
    return ids, offsets


def encode_either(texts: pa.Array, marked: NDArray[np.bool_], *, plain: Encode, special: Encode) -> Encoded:
    """Encode the marked texts with `special` and the others with `plain`, keeping their order."""
    if not marked.any():
        return plain(texts)
    parts = plain(texts.filter(~marked)), special(texts.filter(marked))
    rows = pa.concat_arrays([pa.LargeListArray.from_arrays(offsets, ids) for ids, offsets in parts])
    rows = rows.take(np.argsort(np.argsort(marked, kind="stable")))
    return rows.values.to_numpy().copy(), rows.offsets.to_numpy().copy()


def same(left: Encoded, right: Encoded) -> bool:
    return all(map(np.array_equal, left, right))
