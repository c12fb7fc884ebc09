"""What rendering conversations needs to know of a tokenizer, beyond how it encodes text."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import orjson

from corpusmill.encoders.base import Encoder
from corpusmill.encoders.sentencepiece import SentencePieceEncoder
from corpusmill.encoders.tiktoken import TiktokenEncoder
from corpusmill.encoders.tokenizer_json import TokenizerJsonEncoder


class SpecialToken(NamedTuple):
    id: int
    lstrip: bool = False  # It swallows the white space before it,
    rstrip: bool = False  # or after it.


@dataclass(frozen=True)
class ChatVocabulary:
    special: dict[str, SpecialToken]  # The tokens that text never gives, by spelling.
    opening: Encoder  # For the text that opens a conversation.
    continuing: Encoder  # For text after a special token, to which some tokenizers add no leading space.
    # The tokenizer.json that finds special tokens only after normalising, if this is such a one.
    normalising: bytes | None = None

    @property
    def pattern(self) -> str:
        """Matches the longest special token at a place."""
        return "|".join(map(re.escape, sorted(self.special, key=len, reverse=True))) or "(?!)"


def read_vocabulary(encoder: Encoder, *, legacy: bool) -> ChatVocabulary:
    if isinstance(encoder, TokenizerJsonEncoder):
        return _of_json(encoder)
    if isinstance(encoder, SentencePieceEncoder):
        return _of_model(encoder, legacy)
    if isinstance(encoder, TiktokenEncoder):
        ids = encoder.special_ids
    else:
        roles = encoder.info.bos_id, encoder.info.eos_id, encoder.info.pad_id
        ids = {encoder.decode(np.array([token])): token for token in roles if token is not None}
    return ChatVocabulary(
        {spelling: SpecialToken(token) for spelling, token in ids.items()}, encoder, encoder
    )


def _of_json(encoder: TokenizerJsonEncoder) -> ChatVocabulary:
    config, ids = encoder.read_config(), encoder.added_ids | encoder.declared_ids
    added = [token for token in config["added_tokens"] if token.get("special")]
    special = {spelling: SpecialToken(ids[spelling]) for spelling in encoder.declared_ids} | {
        token["content"]: SpecialToken(ids[token["content"]], token["lstrip"], token["rstrip"])
        for token in added
    }
    splitter = _without_first_space(config.get("pre_tokenizer"))
    continuing = encoder
    if splitter != config.get("pre_tokenizer"):
        continuing = TokenizerJsonEncoder(
            orjson.dumps(config | {"pre_tokenizer": splitter}), encoder.info.name
        )
    is_normalising = config.get("normalizer") and any(token["normalized"] for token in added)
    return ChatVocabulary(special, encoder, continuing, orjson.dumps(config) if is_normalising else None)


def _without_first_space(step: Any) -> Any:
    if step and step["type"] == "Sequence":
        return step | {"pretokenizers": list(map(_without_first_space, step["pretokenizers"]))}
    return step | {"prepend_scheme": "never"} if step and step.get("prepend_scheme") == "first" else step


def _of_model(encoder: SentencePieceEncoder, legacy: bool) -> ChatVocabulary:
    proto, continuing = encoder.proto, encoder
    special = {
        piece.piece: SpecialToken(token)
        for token, piece in enumerate(proto.pieces)
        if piece.type in (piece.CONTROL, piece.UNKNOWN)
    }
    # A model that removes a text's own leading space needs the added one in its place.
    if not legacy and not proto.normalizer_spec.remove_extra_whitespaces:
        changed = type(proto).FromString(proto.SerializeToString())
        changed.normalizer_spec.add_dummy_prefix = False
        continuing = SentencePieceEncoder(changed.SerializeToString(), encoder.info.name)
    return ChatVocabulary(special, encoder, continuing)
