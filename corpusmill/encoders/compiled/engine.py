"""An engine that rewrites a batch's text in passes, and then encodes it word by word."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from corpusmill.encoders.base import Encoded, Encoder, Ids
from corpusmill.encoders.compiled import unicode
from corpusmill.encoders.compiled.rewriting import Pass, deferring, rewrite
from corpusmill.encoders.compiled.stream import Buffers, Bytes
from corpusmill.encoders.compiled.word_cache import IdsOut, Window, make_window
from corpusmill.encoders.ragged import replace_rows


def shrink(ids: Bytes, size: int, dtype: np.dtype[Any]) -> Ids:
    """The first `size` bytes as ids. The rest of the memory is given back, without a copy."""
    ids.resize(size, refcheck=False)
    return ids.view(dtype)


@dataclass
class WordEngine:
    """Threads share the tables, and each has its own cache of words."""

    name: str
    encoder: Encoder  # Its reference gets the rare documents that a kernel defers.
    passes: Sequence[Pass]
    encode_words: Callable[[Bytes, Window, IdsOut], None]
    cache_mb: int  # For each thread.
    _thread: threading.local = field(default_factory=threading.local)

    def __post_init__(self) -> None:
        if not unicode.is_compared(self.encoder.info.versions):
            self.passes = [deferring(unicode.ranges("unassigned")), *self.passes]

    def encode(self, texts: pa.Array) -> Encoded:
        if not hasattr(self._thread, "window"):
            self._thread.window, self._thread.buffers = make_window(self.cache_mb), Buffers()
        stream = rewrite(texts, self.passes, self._thread.buffers)
        dtype = self.encoder.info.dtype
        out = IdsOut(
            ids=np.empty(len(stream) * dtype.itemsize, np.uint8),  # No byte gives more than one id.
            width=dtype.itemsize,
            offsets=np.zeros(len(texts) + 1, np.int64),
            deferred=np.zeros(len(texts), np.bool_),
        )
        self.encode_words(stream, self._thread.window, out)
        encoded = shrink(out.ids, out.offsets[-1], dtype), out.offsets // dtype.itemsize
        if out.deferred.any():
            again = self.encoder.encode_reference(texts.filter(out.deferred))
            return replace_rows(encoded, out.deferred, again)
        return encoded
