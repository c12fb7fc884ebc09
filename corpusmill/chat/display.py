"""A conversation as text, with its trained part marked."""

import os
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill.encoders.base import Encoder, Ids

OPEN, CLOSE = "⟪", "⟫"


def decode_stretches(encoder: Encoder, ids: Ids, mask: NDArray[Any]) -> list[str]:
    """The text, cut so that every second stretch is trained on.

    Openings are decoded, since a stretch alone could lose its leading space.
    """
    text, changes = encoder.decode(ids), np.flatnonzero(np.diff(mask, prepend=0)).tolist()
    cuts = [len(os.path.commonprefix([encoder.decode(ids[:at]), text])) for at in changes]  # noqa: RUF071
    return [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]


def with_marks(stretches: list[str]) -> str:
    return "".join(f"{OPEN}{text}{CLOSE}" if at % 2 else text for at, text in enumerate(stretches))
