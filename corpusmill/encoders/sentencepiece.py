"""SentencePiece models of every type, whose ids the sentencepiece library defines."""

import hashlib
from typing import Any

import pyarrow as pa
import sentencepiece
from google.protobuf.message import DecodeError
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from corpusmill.encoders.base import (
    Encoded,
    Engine,
    Ids,
    LibraryEncoder,
    SpecialToken,
    SpecialTokens,
    TokenizerInfo,
    UnsupportedError,
    from_rows,
)
from corpusmill.errors import SettingsError

_UNIGRAM_VERSIONS = {"0.2.3"}  # Other releases differ in their arithmetic for Unigram.


class SentencePieceEncoder(LibraryEncoder):
    def __init__(self, model: bytes, name: str) -> None:
        super().__init__("sentencepiece")
        self._proto = parse_model(model, name)
        self.processor = sentencepiece.SentencePieceProcessor(num_threads=1)
        try:
            self.processor.load_from_serialized_proto(model)
        except (RuntimeError, ValueError) as error:
            raise _damaged(name) from error
        self.info = TokenizerInfo(
            name=name,
            fingerprint=hashlib.sha256(model).hexdigest(),
            versions={"sentencepiece": sentencepiece.__version__},
            vocab_size=self.processor.get_piece_size(),
            bos_id=_defined(self.processor.bos_id()),
            eos_id=_defined(self.processor.eos_id()),
            pad_id=_defined(self.processor.pad_id()),
            unk_id=_defined(self.processor.unk_id()),
        )

    def decode(self, ids: Ids) -> str:
        # The library leaves control pieces out, so decode the runs between them.
        tokens, parts, start = ids.tolist(), [], 0
        for position, token in enumerate(tokens):
            if self.processor.is_control(token):
                parts += [self.processor.decode(tokens[start:position]), self.processor.id_to_piece(token)]
                start = position + 1
        return "".join([*parts, self.processor.decode(tokens[start:])])

    def token_id(self, token: str) -> int | None:
        found: int = self.processor.piece_to_id(token)
        return found if self.processor.id_to_piece(found) == token else None

    def special_tokens(self, *, legacy: bool = False) -> SpecialTokens:
        by_text = {
            piece.piece: SpecialToken(token)
            for token, piece in enumerate(self._proto.pieces)
            if piece.type in (piece.CONTROL, piece.UNKNOWN)
        }
        # A model that strips a text's own leading space needs the dummy prefix in its place.
        if legacy or self._proto.normalizer_spec.remove_extra_whitespaces:
            return SpecialTokens(by_text, self)
        unprefixed = ModelProto.FromString(self._proto.SerializeToString())
        unprefixed.normalizer_spec.add_dummy_prefix = False
        return SpecialTokens(by_text, SentencePieceEncoder(unprefixed.SerializeToString(), self.info.name))

    def _compile(self) -> Engine:
        trainer = self._proto.trainer_spec
        if trainer.model_type == trainer.BPE:
            from corpusmill.encoders.bpe.engine import from_sentencepiece

            return from_sentencepiece(self, self._proto)
        if trainer.model_type != trainer.UNIGRAM:
            raise UnsupportedError("its model is neither BPE nor Unigram")
        if sentencepiece.__version__ not in _UNIGRAM_VERSIONS:
            raise UnsupportedError(f"sentencepiece {sentencepiece.__version__} is installed")
        from corpusmill.encoders.unigram.sentencepiece import UnigramEngine

        return UnigramEngine(self._proto, self.info.dtype)

    def _encode_reference(self, texts: pa.Array) -> Encoded:
        documents = texts.view(pa.large_binary()).to_numpy(zero_copy_only=False).tolist()
        if (
            len(documents) == 1
        ):  # For a list the library starts a thread, which takes longer than a short text.
            return from_rows([self.processor.encode_as_numpy(documents[0])], self.info.dtype)
        return from_rows(self.processor.encode_as_numpy(documents), self.info.dtype)


def parse_model(model: bytes, name: str) -> Any:
    """The `ModelProto` in a `.model` file."""
    proto = ModelProto()
    try:
        proto.ParseFromString(model)
    except DecodeError as error:
        raise _damaged(name) from error
    # A file cut between two fields still parses, but these two come last.
    if not (proto.HasField("trainer_spec") and proto.HasField("normalizer_spec")):
        raise _damaged(name)
    return proto


def _damaged(name: str) -> SettingsError:
    return SettingsError(
        f"{name}: not a SentencePiece model or a tokenizer.json, or cut short. "
        "Download it again, or pass another --tokenizer."
    )


def _defined(token: int) -> int | None:
    return token if token >= 0 else None
