"""The stand-in for a tokenizer in a run that writes only text. Its ids are the bytes, and no file holds them."""

from typing import Any

import numpy as np
import pyarrow as pa

from corpusmill.arrow import string_buffers
from corpusmill.encoders.base import Encoded, Encoder, Ids, TokenizerInfo

NO_TOKENIZER = "no tokenizer"


class _OfBytes(TokenizerInfo):
    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("u1")


class Untokenized(Encoder):
    info = _OfBytes(name=NO_TOKENIZER, fingerprint="", versions={}, vocab_size=256)
    engine = NO_TOKENIZER

    def decode(self, ids: Ids) -> str:
        return ids.astype(np.uint8).tobytes().decode(errors="replace")

    def token_id(self, token: str) -> int | None:
        return None

    def _encode_reference(self, texts: pa.Array) -> Encoded:
        return string_buffers(texts)
