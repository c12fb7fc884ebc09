"""From bare ids to final tokens."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill.native.runs import copy_runs
from corpusmill.tasks.jobs import Specials
from corpusmill.tasks.pack import Segments


def frame(
    ids: NDArray[Any], starts: NDArray[np.int64], segments: Segments, specials: Specials
) -> NDArray[Any]:
    """The segments end to end, each with its BOS and EOS. Their bare ids begin at `starts`."""
    lengths, bos, eos = segments["length"], segments["bos"], segments["eos"]
    ends = np.cumsum(lengths)
    tokens = np.empty(ends[-1] if len(ends) else 0, ids.dtype)
    copy_runs(tokens, ends - lengths + bos, ids, starts, lengths - bos - eos)
    if specials.bos is not None:
        tokens[(ends - lengths)[bos]] = specials.bos
    if specials.eos is not None:
        tokens[ends[eos] - 1] = specials.eos
    return tokens
