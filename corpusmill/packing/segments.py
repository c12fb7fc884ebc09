"""Segments, which describe the output before any token is copied, and the tokens that they stand for."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill.native.runs import copy_runs
from corpusmill.store.manifest import SpecialIds
from corpusmill.store.tables import PADDING

Numbers = NDArray[np.int64]
Segments = NDArray[np.void]
Sides = dict[str, Segments]  # By "train" and "val".

# A stretch of a token file: a document, a piece of one, or padding.
SEGMENT = np.dtype(
    [
        ("start", "<i8"),  # Where its ids begin within its page.
        ("length", "<i8"),  # With BOS and EOS.
        ("doc", "<i8"),
        ("row", "<i8"),
        ("hash", "<u8"),
        ("text_bytes", "<i4"),  # As in the index, with a negative number for null.
        ("file", "<i4"),
        ("page", "<i4"),
        ("bos", "?"),
        ("eos", "?"),
    ]
)


@dataclass(frozen=True)
class Stretch:
    """Segments that follow each other in one side's token file, with their documents numbered."""

    side: str
    segments: Segments
    documents_cut: int = 0  # Those that lie in more than one block.


def padding(lengths: NDArray[np.int64] | list[int]) -> Segments:
    segments = np.zeros(len(lengths), SEGMENT)
    segments["length"] = lengths
    for column in ("doc", "row", "file", "page"):
        segments[column] = PADDING
    return segments


def frame(
    ids: NDArray[Any], starts: NDArray[np.int64], segments: Segments, specials: SpecialIds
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
