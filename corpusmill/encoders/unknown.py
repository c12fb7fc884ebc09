"""Counting the characters that the tokenizer lacks. Only documents with an unknown token are looked at.

A character is unknown if, encoded alone, it gives the unknown token.
"""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.arrow import string_buffers
from corpusmill.encoders.base import Encoder
from corpusmill.native.characters import CODE_POINTS, PLAIN, count_code_points

CharacterCounts = tuple[list[int], list[int]]  # Code points, and how often each occurs.
_SHOWN = 20
# For each encoder, by code point: 1 if it is unknown, 0 if not, and -1 if it has not been tried.
_is_unknown: WeakKeyDictionary[Encoder, NDArray[np.int8]] = WeakKeyDictionary()


class UnknownCharacters:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._counts: NDArray[np.uint32] | None = None  # By code point.

    def add(self, texts: pa.Array, unknown_tokens: NDArray[np.uint32]) -> None:
        if len(documents := np.flatnonzero(unknown_tokens)):
            if self._counts is None:
                self._counts = np.zeros(CODE_POINTS, np.uint32)
            lacks_plain = bool(self._are_unknown(np.array(PLAIN)).any())
            count_code_points(*string_buffers(texts), documents, self._counts, plain=lacks_plain)

    def counts(self) -> CharacterCounts:
        if self._counts is None:
            return [], []
        points = np.flatnonzero(self._counts > 0)
        points = points[self._are_unknown(points)]
        return points.tolist(), self._counts[points].tolist()

    def _are_unknown(self, points: NDArray[np.intp]) -> NDArray[np.bool_]:
        if self._encoder not in _is_unknown:
            _is_unknown[self._encoder] = np.full(CODE_POINTS, -1, np.int8)
        known = _is_unknown[self._encoder]
        new = points[known[points] < 0]
        if len(new):
            ids, offsets = self._encoder.encode([chr(point) for point in new.tolist()])
            before = np.flatnonzero(ids == self._encoder.info.unk_id).searchsorted(offsets)
            known[new] = before[1:] > before[:-1]
        return np.asarray(known[points] == 1)


def commonest(tallies: Iterable[CharacterCounts]) -> list[tuple[str, int]]:
    """The leaders of several counts, added up."""
    points = total = np.zeros(0, np.int64)
    for more, counts in tallies:
        points, places = np.unique(np.append(points, np.array(more, np.int64)), return_inverse=True)
        total = np.bincount(places, np.append(total, counts))
    return [(chr(points[at]), int(total[at])) for at in np.argsort(-total, kind="stable")[:_SHOWN]]
