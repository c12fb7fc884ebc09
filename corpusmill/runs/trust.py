"""Checking a fast engine against the reference library, and doing without it once they disagree."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill import __version__
from corpusmill.encoders.base import Encoded, Encoder, TokenizerInfo
from corpusmill.errors import CorpusmillError
from corpusmill.store.checksums import fingerprint
from corpusmill.store.publish import write_atomically
from corpusmill.text import storable

_FIRST_BYTES = 8192
# The slowest reference, at a hundredth of the speed, then costs under 3% of the time.
_CHECKED_SHARE = 1 / 4096


class TokenizerMismatch(CorpusmillError):
    def __str__(self) -> str:
        return "The fast engine disagreed with the reference tokenizer, which now encodes every source again."


@dataclass(frozen=True)
class EngineTrust:
    """Whether a tokenizer's fast engine has disagreed with the reference, as a note in the cache remembers.

    The note is in the key of every part and output, so nothing that the engine made before is used again.
    A later release may use its own engine.
    """

    note: Path
    caught_in: str | None  # The release of corpusmill.

    @classmethod
    def read(cls, cache: Path, tokenizer: TokenizerInfo) -> Self:
        note = cache / "distrusted" / fingerprint(tokenizer.fingerprint, tokenizer.versions)
        with suppress(FileNotFoundError):
            return cls(note, note.read_text())
        return cls(note, None)

    @property
    def needs_reference(self) -> bool:
        return self.caught_in == __version__

    @property
    def key(self) -> tuple[str | None, bool]:
        return self.caught_in, self.needs_reference

    def warnings(self) -> list[str]:
        warning = (
            "the fast engine disagreed with the reference tokenizer, so the slower reference encoded it. "
            f"Please report this bug. Deleting {self.note} lets the engine try again."
        )
        return [storable(warning)] if self.needs_reference else []

    def disable_fast_path(self) -> None:
        self.note.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.note, __version__)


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
