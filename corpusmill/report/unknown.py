"""Which characters the tokenizer lacks, from a sample of each chunk."""

from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from corpusmill.encoders.base import Encoder

_WINDOW = 256  # Bytes that are sampled together.
_is_unknown: WeakKeyDictionary[Encoder, NDArray[np.int8]] = (
    WeakKeyDictionary()
)  # By code point; -1 if untried.


class UnknownCharacters:
    """Estimates how often the characters that the tokenizer lacks occur in a chunk."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._pieces: list[bytes] = []
        self._seen = 0

    def sample(self, text: NDArray[np.uint8]) -> None:
        """Take evenly spaced windows: all of a small batch, more sparsely as the chunk goes on."""
        self._seen += len(text)
        stride = len(text) // (4096 if self._pieces else 16384)
        if stride > 1:
            text = text[: len(text) // _WINDOW * _WINDOW].reshape(-1, _WINDOW)[::stride].copy()
            text[:, 0] = 0xFF  # Not UTF-8, so that the halves of two cut characters cannot make a third.
        self._pieces.append(text.tobytes())

    def commonest(self) -> dict[str, int]:
        if not self._pieces:
            return {}
        sample = b"".join(self._pieces)
        points = np.frombuffer(sample.decode(errors="ignore").encode("utf-32-le"), "<u4")
        points, counts = np.unique(points, return_counts=True)
        counts[~self._are_unknown(points)] = 0
        top = np.argsort(-counts, kind="stable")[:50]
        return {chr(points[i]): round(counts[i] * self._seen / len(sample)) for i in top if counts[i]}

    def _are_unknown(self, points: NDArray[np.uint32]) -> NDArray[np.bool_]:
        if self._encoder not in _is_unknown:
            _is_unknown[self._encoder] = np.full(0x110000, -1, np.int8)
        known = _is_unknown[self._encoder]
        new = points[known[points] < 0]
        if len(new):
            ids, offsets = self._encoder.encode([chr(point) for point in new.tolist()])
            before = np.flatnonzero(ids == self._encoder.info.unk_id).searchsorted(offsets)
            known[new] = before[1:] > before[:-1]
        return np.asarray(known[points] == 1)
