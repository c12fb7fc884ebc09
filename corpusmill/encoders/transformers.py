"""A transformers tokenizer as an encoder. Unlike the others, it adds the tokenizer's own template."""

import hashlib
import inspect
import tempfile
import threading
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import transformers

from corpusmill.encoders.base import Encoded, Encoder, Ids, TokenizerInfo, from_rows
from corpusmill.encoders.binaryllm import BinaryLLMEncoder
from corpusmill.encoders.tokenizer_json import TokenizerJsonEncoder
from corpusmill.hf import BinaryLLMTokenizer

_PROBE = "The 12 Größen,  서울 and 东京."
_CALL_TEXTS = 1000


class TransformersEncoder(Encoder):
    """Gives `tokenizer(text)["input_ids"]`, through a faster encoder where one does the same."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._lock = tokenizer, threading.Lock()
        self._inner = _bare_encoder(tokenizer)
        probe = tokenizer(_PROBE, return_special_tokens_mask=True, verbose=False)
        ids, mask = probe["input_ids"], probe["special_tokens_mask"]
        if 0 in mask:
            self._before, self._after = ids[: mask.index(0)], ids[len(ids) - mask[::-1].index(0) :]
        if 0 not in mask or len(self._before) + len(self._after) != sum(mask):
            self._inner = None  # Its template is more than a prefix and a suffix.

        versions = {"transformers": transformers.__version__}
        if self._inner:
            content, vocab_size = self._inner.info.fingerprint, self._inner.info.vocab_size
            versions |= self._inner.info.versions
        else:
            content, vocab_size = _digest(tokenizer), max(tokenizer.get_vocab().values()) + 1
        self.info = TokenizerInfo(
            name=tokenizer.name_or_path or type(tokenizer).__name__,
            fingerprint=hashlib.sha256(f"{content} {ids}".encode()).hexdigest(),
            versions=versions,
            vocab_size=max(vocab_size, tokenizer.vocab_size, max(ids, default=0) + 1),
            eos_id=tokenizer.eos_token_id,
        )

    @property
    def engine(self) -> str:
        return self._inner.engine if self._inner else "transformers"

    def decode(self, ids: Ids) -> str:
        return str(self._tokenizer.decode(ids.tolist()))

    def token_id(self, token: str) -> int | None:
        found: int | None = self._tokenizer.get_vocab().get(token)
        return found

    def _encode(self, texts: pa.Array) -> Encoded:
        if self._inner is None:
            return self._encode_reference(texts)
        ids, offsets = self._inner.encode(texts)
        ids, template = ids.astype(self.info.dtype, copy=False), [*self._before, *self._after]
        if not template:
            return ids, offsets
        places = np.column_stack([offsets[:-1]] * len(self._before) + [offsets[1:]] * len(self._after))
        ids = np.insert(ids, places.ravel(), np.tile(template, len(texts)))
        return ids, offsets + np.arange(len(offsets)) * len(template)

    def _encode_reference(self, texts: pa.Array) -> Encoded:
        batches = (texts[at : at + _CALL_TEXTS].to_pylist() for at in range(0, len(texts), _CALL_TEXTS))
        with self._lock:  # A call changes the tokenizer's state.
            rows = chain.from_iterable(
                self._tokenizer(batch, verbose=False)["input_ids"] for batch in batches
            )
            return from_rows([np.array(row, self.info.dtype) for row in rows], self.info.dtype)


def _bare_encoder(tokenizer: Any) -> Encoder | None:
    """An encoder with the tokenizer's ids less its template, if the tokenizer has no code of its own."""
    kind, plain = type(tokenizer), transformers.PreTrainedTokenizerFast
    if kind is BinaryLLMTokenizer and not tokenizer.added_tokens_encoder:
        return BinaryLLMEncoder()
    if not isinstance(tokenizer, plain) or tokenizer.split_special_tokens:
        return None
    if any(
        getattr(kind, call, None) is not getattr(plain, call, None) for call in ("__call__", "_encode_plus")
    ):
        return None
    if type(tokenizer.backend_tokenizer.model).__name__ == "Unigram":
        return None  # The library reads its own scores back a last bit off, which decides ties.
    content = tokenizer.backend_tokenizer.to_str().encode()
    return TokenizerJsonEncoder(content, tokenizer.name_or_path or kind.__name__, match_special=True)


def _digest(tokenizer: Any) -> str:
    """Of all that can be seen of any tokenizer: its vocabulary, its code and the files that it saves."""
    digest = hashlib.sha256(repr(sorted(tokenizer.get_vocab().items())).encode())
    with suppress(OSError, TypeError):  # A class typed at a prompt has no source.
        digest.update(inspect.getsource(type(tokenizer)).encode())
    with tempfile.TemporaryDirectory() as folder:
        with suppress(NotImplementedError):
            tokenizer.save_pretrained(folder)
        for path in sorted(Path(folder).rglob("*")):
            if path.is_file():
                digest.update(path.read_bytes())
    return digest.hexdigest()
