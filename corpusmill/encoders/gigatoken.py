"""The gigatoken library as a fast engine for BPE, kept to the text on which it is exact."""

import logging
import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.arrow import string_buffers
from corpusmill.encoders.base import Encoded, Encoder
from corpusmill.encoders.ragged import replace_rows, same
from corpusmill.text import Ranges

log = logging.getLogger(__name__)

# A byte-level instance never evicts from its cache of words, so it is replaced after this many ids.
IDS_PER_INSTANCE = 80 << 20

# Runs of spaces are where SentencePiece's vocabularies have ties, which gigatoken breaks in its own way.
_PROBES = [
    *(before + " " * count + after for count in range(70) for before, after in ("a.", ".a", ("", ""))),
    "It's 12,345 o'clock\tin 서울,\r\n\n东京 and Zu\u0308rich \U0001f642 ",
]


class UnsupportedError(Exception):
    """gigatoken is not known to give this tokenizer's ids. The message says why."""


@dataclass(frozen=True)
class Plan:
    """How gigatoken stands in for one tokenizer."""

    config: dict[str, Any]  # In the form of a tokenizer.json, without added tokens.
    avoid: list[str]  # RE2 patterns. A text that holds a match goes to the reference.
    sieve: Ranges = ()  # If given, every match holds one of these characters, which are quicker to find.


def literal(text: str) -> str:
    """An RE2 pattern for exactly this text."""
    return re.sub(r"[^0-9A-Za-z]", lambda match: rf"\x{{{ord(match[0]):x}}}", text)


def _matches(texts: pa.Array, pattern: str) -> NDArray[np.bool_]:
    import pyarrow.compute as pc

    return np.asarray(pc.match_substring_regex(texts, pattern))


class Gigatoken:
    """Encodes on the calling thread, outside the GIL, from and to flat buffers."""

    def __init__(self, encoder: Encoder, plan: Plan) -> None:
        self._reference, self._dtype = encoder.encode_reference, encoder.info.dtype
        self._config, self._avoid = orjson.dumps(plan.config), "|".join(plan.avoid)
        self._sieve = plan.sieve
        # The byte-fallback kind makes a cache for each call. The byte-level kind keeps one behind
        # a lock, so each running call needs an instance of its own.
        self._shared = self._load() if plan.config["model"].get("byte_fallback") else None
        self._idle: deque[tuple[Any, int]] = deque()

    def encode(self, texts: pa.Array) -> Encoded:
        avoided = self._avoided(texts)
        if not avoided.any():
            return self._encode(texts)
        # Encoding the few avoided texts in vain costs less than copying all others apart from them.
        return replace_rows(self._encode(texts), avoided, self._reference(texts.filter(avoided)))

    def _avoided(self, texts: pa.Array) -> NDArray[np.bool_]:
        if not self._avoid:
            return np.zeros(len(texts), np.bool_)
        if not self._sieve:
            return _matches(texts, self._avoid)
        from corpusmill.native.counting import count_characters

        marked: NDArray[np.bool_] = count_characters(*string_buffers(texts), [self._sieve])[:, 1] > 0
        marked[marked] = _matches(texts.filter(marked), self._avoid)
        return marked

    def _encode(self, texts: pa.Array) -> Encoded:
        if self._shared is not None:
            return self._run(self._shared, texts)
        try:
            instance, written = self._idle.pop()
        except IndexError:
            instance, written = self._load(), 0
        ids, offsets = self._run(instance, texts)
        if written + len(ids) < IDS_PER_INSTANCE:
            self._idle.append((instance, written + len(ids)))
        return ids, offsets

    def _load(self) -> Any:
        import gigatoken

        try:
            return gigatoken.Tokenizer.from_json(self._config)
        except (RuntimeError, ValueError) as error:
            raise UnsupportedError(str(error).partition("\n")[0]) from error

    def _run(self, instance: Any, texts: pa.Array) -> Encoded:
        import awkward as ak

        data, bounds = string_buffers(texts)
        documents = ak.contents.ListOffsetArray(ak.index.Index64(bounds), ak.contents.NumpyArray(data))
        rows = instance.encode_batch(ak.Array(documents), parallel=False).layout
        return rows.content.data.astype(self._dtype, copy=False), rows.offsets.data.astype(np.int64)


def start(encoder: Encoder, make_plan: Callable[[], Plan]) -> Gigatoken | None:
    """The engine for this encoder; or None, with the reason in the log."""
    try:
        if find_spec("gigatoken") is None:
            raise UnsupportedError("it is not installed; pip install 'corpusmill[fast]' speeds up most BPE")
        engine, probes = Gigatoken(encoder, make_plan()), pa.array(_PROBES, pa.large_string())
        if not same(engine.encode(probes), encoder.encode_reference(probes)):
            raise UnsupportedError("it gives other ids for a test text")
    except (UnsupportedError, ImportError, pa.ArrowInvalid) as reason:
        log.info("%s is encoded without gigatoken: %s", encoder.info.name, reason)
        return None
    return engine
