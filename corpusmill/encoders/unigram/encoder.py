"""The compiled encoder for Unigram models, with the library behind it for what it does not cover."""

import logging
import threading
from typing import TYPE_CHECKING

import pyarrow as pa
import sentencepiece

from corpusmill.arrow import string_buffers
from corpusmill.encoders.base import Encoded
from corpusmill.encoders.once import once
from corpusmill.encoders.sentencepiece import SentencePieceEncoder, parse_model

if TYPE_CHECKING:
    from corpusmill.encoders.unigram.model import Model

log = logging.getLogger(__name__)
KERNEL = "the compiled Unigram encoder"
_MATCHED_VERSIONS = {"0.2.3"}  # Other releases differ in their arithmetic.


class UnigramEncoder(SentencePieceEncoder):
    def __init__(self, model: bytes, name: str) -> None:
        super().__init__(model, name)
        self._model = once(lambda: _compile(model, name))
        self._thread = threading.local()

    @property
    def engine(self) -> str:
        return super().engine if self._model() is None else KERNEL

    def forget(self) -> None:
        if space := getattr(self._thread, "space", None):
            space.window.forget()

    def _encode(self, texts: pa.Array) -> Encoded:
        model = self._model()
        if model is None:
            return self._encode_reference(texts)
        from corpusmill.encoders.unigram.documents import Workspace, encode

        if not hasattr(self._thread, "space"):
            self._thread.space = Workspace()
        return encode(model, *string_buffers(texts), self._thread.space, self.info.dtype)


def _compile(model: bytes, name: str) -> "Model | None":
    from corpusmill.encoders.unigram.tables import Unsupported, build_model

    try:
        if sentencepiece.__version__ not in _MATCHED_VERSIONS:
            raise Unsupported(f"sentencepiece {sentencepiece.__version__} is installed")
        return build_model(parse_model(model, name))
    except Unsupported as reason:
        log.warning("%s goes through the sentencepiece library, which is slower, because %s.", name, reason)
        return None
