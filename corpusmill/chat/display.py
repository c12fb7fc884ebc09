"""A conversation as text, with its trained part marked."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill.encoders.base import Encoder, Ids

OPEN, CLOSE = "⟪", "⟫"


def decode_stretches(encoder: Encoder, ids: Ids, mask: NDArray[Any]) -> list[str]:
    """The text, cut so that every second stretch is trained on.

    Each is decoded between its neighbours, since alone it could lose its leading space or part of a character.
    """
    bounds = [0, 0, *np.flatnonzero(np.diff(mask, prepend=0)).tolist(), len(ids), len(ids)]
    stretches = []
    for at in range(len(bounds) - 3):
        before, through, text = (encoder.decode(ids[bounds[at] : stop]) for stop in bounds[at + 1 : at + 4])
        start, stop = (len(os.path.commonprefix([its, text])) for its in (before, through))  # noqa: RUF071
        stretches.append(text[start:stop])
    return stretches


def with_marks(stretches: list[str]) -> str:
    return "".join(f"{OPEN}{text}{CLOSE}" if at % 2 else text for at, text in enumerate(stretches))
