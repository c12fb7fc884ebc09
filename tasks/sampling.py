"""Small looks at a chunk while it is encoded: are the ids right, and which characters are unknown?"""

from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.encoders.base import Encoded, Encoder

_FIRST_BYTES = 8192
_CHECKED_SHARE = 1 / 1024  # At a tenth of the speed, this costs 1% of the time.
_BLOCK = 256
_verdicts: WeakKeyDictionary[Encoder, NDArray[np.int8]] = WeakKeyDictionary()


class SpotCheck:
    """Has the reference library encode some of a chunk's documents again."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._credit = float(_FIRST_BYTES)
        self._checked = False

    def passes(self, texts: pa.Array, bounds: NDArray[np.int64], encoded: Encoded) -> bool:
        ids, offsets = encoded
        self._credit += bounds[-1] * _CHECKED_SHARE
        if self._credit < _FIRST_BYTES:
            return True
        # A batch's last documents meet the fullest word cache.
        first = max(int(bounds.searchsorted(bounds[-1] - int(self._credit))), len(texts) - 64)
        if bounds[first] < bounds[-1]:
            self._credit -= max(bounds[-1] - bounds[first], _FIRST_BYTES)
            self._checked = True
            expected, ends = self._encoder.encode_reference(texts.slice(first))
            return np.array_equal(expected, ids[offsets[first] :]) and np.array_equal(
                ends, offsets[first:] - offsets[first]
            )
        if self._checked:
            return True
        self._checked = True  # The last document is too long, so both engines get its opening.
        opening = [texts[first - 1].as_buffer()[:_FIRST_BYTES].to_pybytes().decode(errors="ignore")]
        return np.array_equal(self._encoder.encode(opening)[0], self._encoder.encode_reference(opening)[0])


class UnknownCharacters:
    """Estimates how often the characters that the tokenizer lacks occur in a chunk."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._pieces: list[bytes] = []
        self._seen = 0

    def sample(self, text: NDArray[np.uint8]) -> None:
        """Take evenly spaced blocks: all of a small batch, more sparsely as the chunk goes on."""
        self._seen += len(text)
        stride = len(text) // (4096 if self._pieces else 16384)
        if stride > 1:
            text = text[: len(text) // _BLOCK * _BLOCK].reshape(-1, _BLOCK)[::stride].copy()
            text[:, 0] = 0xFF  # Not UTF-8, so that the halves of two cut characters cannot make a third.
        self._pieces.append(text.tobytes())

    def commonest(self) -> dict[str, int]:
        if not self._pieces:
            return {}
        sample = b"".join(self._pieces)
        points = np.frombuffer(sample.decode(errors="ignore").encode("utf-32-le"), "<u4")
        points, counts = np.unique(points, return_counts=True)
        counts[~self._is_unknown(points)] = 0
        top = np.argsort(-counts, kind="stable")[:50]
        return {chr(points[i]): round(counts[i] * self._seen / len(sample)) for i in top if counts[i]}

    def _is_unknown(self, points: NDArray[np.uint32]) -> NDArray[np.bool_]:
        if self._encoder not in _verdicts:
            _verdicts[self._encoder] = np.full(0x110000, -1, np.int8)
        verdicts = _verdicts[self._encoder]
        new = points[verdicts[points] < 0]
        if len(new):
            ids, offsets = self._encoder.encode([chr(point) for point in new.tolist()])
            before = np.flatnonzero(ids == self._encoder.info.unk_id).searchsorted(offsets)
            verdicts[new] = before[1:] > before[:-1]
        return np.asarray(verdicts[points] == 1)
