"""Building `(ids, offsets)`: rows of unequal length in one flat array."""

from collections.abc import Callable, Sequence
from itertools import pairwise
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
    lengths = np.zeros(len(texts) + 1, np.int64)
    lengths[1:][~marked], lengths[1:][marked] = (np.diff(offsets) for _, offsets in parts)
    # Marked texts are usually few, so the ids are joined a run of like texts at a time.
    runs, taken = [], [0, 0]
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(marked)) + 1).tolist(), len(texts)]):
        kind = int(marked[start])
        ids, offsets = parts[kind]
        runs.append(ids[offsets[taken[kind]] : offsets[taken[kind] + stop - start]])
        taken[kind] += stop - start
    return np.concatenate(runs), np.cumsum(lengths)


def same(left: Encoded, right: Encoded) -> bool:
    return all(map(np.array_equal, left, right))
