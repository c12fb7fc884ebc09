"""Engines for SentencePiece's BPE with byte fallback, from a `.model` or a `tokenizer.json`.

It merges characters, and the whole text is one word. It is cut at each space that no merge reaches
across, which changes no id. Here a space is spelled as itself, in the text and in the vocabulary.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from corpusmill.encoders.base import Encoder, UnsupportedError
from corpusmill.encoders.bpe.documents import make_engine
from corpusmill.encoders.bpe.merging import Merges, make_merges
from corpusmill.encoders.bpe.rules import Rule, Shape
from corpusmill.encoders.bpe.vocabulary import (
    ABSENT,
    Pairs,
    Vocabulary,
    by_id,
    every_split,
    listed_pairs,
    make_vocabulary,
)
from corpusmill.encoders.compiled.description import Description, prepend_scheme, with_added_tokens
from corpusmill.encoders.compiled.engine import WordEngine
from corpusmill.encoders.compiled.rewriting import Prefix, Replacement, replacing, spacing, token_marker
from corpusmill.encoders.compiled.stream import SPACE
from corpusmill.encoders.compiled.unicode import POINTS

_MARK = "\u2581"
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _MARK}
_PREPEND_MARK = {"type": "Prepend", "prepend": _MARK}
_SCHEMES = {"always": Prefix.UNSPACED, "first": Prefix.FIRST_UNSPACED, "never": Prefix.NONE}
_NORMAL, _USER_DEFINED, _UNUSED = 1, 4, 5


def from_model(encoder: Encoder, proto: Any) -> WordEngine:
    trainer, rules = proto.trainer_spec, proto.normalizer_spec
    if not trainer.byte_fallback:
        raise UnsupportedError("it has no byte fallback")
    if rules.precompiled_charsmap or rules.remove_extra_whitespaces:
        raise UnsupportedError("it normalises text")
    if trainer.treat_whitespace_as_suffix or not rules.escape_whitespaces:
        raise UnsupportedError("it has its own way to mark spaces")

    pieces = [(piece.piece, piece.type, piece.score) for piece in proto.pieces]
    for text, kind, _ in pieces:
        if (
            not isinstance(text, str)
            or kind == _UNUSED
            or (len(text) == 1 and kind not in (_NORMAL, _USER_DEFINED))
        ):
            raise UnsupportedError(f"it reserves the piece {text!r}")
    ids = {text: index for index, (text, _, _) in enumerate(pieces)}
    normal = [text if kind == _NORMAL else "" for text, kind, _ in pieces]
    if not ids.keys() >= set("".join(normal)):
        raise UnsupportedError("a piece holds a character that is not a piece itself")

    passes = [spacing(Prefix.ALL if rules.add_dummy_prefix else Prefix.NONE)]
    user_defined = [text for text, kind, _ in pieces if kind == _USER_DEFINED and " " not in text]
    if user_defined:
        passes.append(
            replacing({_spelled(text): Replacement(token_marker(ids[text])) for text in user_defined})
        )
    vocabulary = make_vocabulary([_spelled(text) for text in normal])
    ranks = np.unique([-score for _, _, score in pieces], return_inverse=True)[
        1
    ]  # Of a tie, the leftmost wins.
    merges = _merges(ids, normal, vocabulary, every_split(vocabulary, ranks))
    return make_engine(encoder, passes, Rule(Shape.SPACES), merges)


def from_json(encoder: Encoder, description: Description) -> WordEngine:
    model = description.config["model"]
    if model.get("ignore_merges"):
        raise UnsupportedError("it has both byte fallback and ignore_merges")
    prefix, splits = _spacing(description)
    passes = with_added_tokens(description, [], changes_spaces=bool(description.normalizers))
    tokens = by_id(model["vocab"], "")
    merges = _merges(
        model["vocab"], tokens, make_vocabulary([_spelled(text) for text in tokens]), listed_pairs(model)
    )
    if splits:
        merges.joins.reshape(256, 256)[SPACE] = 0
    return make_engine(encoder, [*passes, spacing(prefix)], Rule(Shape.SPACES), merges)


def _spacing(description: Description) -> tuple[Prefix, bool]:
    """Which text gets a space before it, and whether every space begins a word."""
    match description.splitters:
        # Gemma splits at spaces after it has replaced them all.
        case [] | [{"type": "Split", "pattern": {"String": " "}, "invert": False}]:
            if description.normalizers == [_PREPEND_MARK, _MARK_SPACES]:
                return Prefix.ALL, False
            if description.normalizers == [_MARK_SPACES]:
                return Prefix.NONE, False
        case [{"type": "Metaspace", "replacement": "\u2581"} as step] if not description.normalizers:
            return _SCHEMES[prepend_scheme(step)], step.get("split") is not False
    raise UnsupportedError("it has a normalizer or a pre-tokenizer of its own")


def _spelled(token: str) -> bytes:
    """A token with a real space never matches, since the text's spaces have all become marks."""
    return b"" if " " in token else token.replace(_MARK, " ").encode()


def _merges(ids: Mapping[str, int], tokens: Sequence[str], vocabulary: Vocabulary, pairs: Pairs) -> Merges:
    character_ids = np.full(POINTS, ABSENT, np.int32)
    for index, token in enumerate(tokens):
        if len(token) == 1:
            character_ids[ord(token)] = index
    character_ids[SPACE] = character_ids[ord(_MARK)]
    byte_ids = np.array([ids.get(f"<0x{byte:02X}>", ABSENT) for byte in range(256)], np.int32)
    needed = np.r_[character_ids[:0x80] == ABSENT, np.ones(0x80, np.bool_)]  # Gemma has no byte for a tab.
    if ABSENT in byte_ids[needed] or _MARK not in ids:
        raise UnsupportedError("its vocabulary lacks a byte, or the mark for a space")
    if np.isin(np.r_[pairs.left, pairs.right], byte_ids).any():
        raise UnsupportedError("it merges the tokens that stand for bytes")
    return make_merges(vocabulary, pairs, byte_ids, character_ids, whole_words=False)
