"""SentencePiece BPE models, through gigatoken where that is exact.

SentencePiece merges any two neighbours that spell a piece, best score first. A list of every split
of every piece, ordered by score, does the same as long as no two scores tie.
"""

from typing import Any

import pyarrow as pa

from corpusmill.encoders import gigatoken
from corpusmill.encoders.base import Encoded
from corpusmill.encoders.gigatoken import Plan, UnsupportedError, literal
from corpusmill.encoders.once import once
from corpusmill.encoders.sentencepiece import SentencePieceEncoder, parse_model

_MARK = "\u2581"  # How pieces spell a space.


class SentencePieceBpeEncoder(SentencePieceEncoder):
    def __init__(self, model: bytes, name: str) -> None:
        super().__init__(model, name)
        self._fast = once(lambda: gigatoken.start(self, lambda: _plan(parse_model(model, name))))

    @property
    def engine(self) -> str:
        return "gigatoken" if self._fast() else super().engine

    def _encode(self, texts: pa.Array) -> Encoded:
        fast = self._fast()
        return fast.encode(texts) if fast else self._encode_reference(texts)


def _plan(proto: Any) -> Plan:
    trainer, rules = proto.trainer_spec, proto.normalizer_spec
    if not trainer.byte_fallback:
        raise UnsupportedError("the model has no byte fallback")
    if rules.precompiled_charsmap or rules.remove_extra_whitespaces:
        raise UnsupportedError("the model normalises text")
    if trainer.treat_whitespace_as_suffix or not rules.escape_whitespaces:
        raise UnsupportedError("the model has its own way to mark spaces")

    vocab, scores, avoid = {}, {}, []
    kinds = proto.SentencePiece
    for index, entry in enumerate(proto.pieces):
        piece, kind = entry.piece, entry.type
        if kind == kinds.NORMAL:
            vocab[piece], scores[piece] = index, entry.score
        elif kind == kinds.BYTE:
            vocab[piece] = index
        elif kind == kinds.USER_DEFINED:
            # A leading mark may be the one that the model itself puts before the text.
            avoid.append(f"[ {_MARK}]".join(map(literal, piece.removeprefix(_MARK).split(_MARK))))
        elif kind == kinds.UNUSED or len(piece) == 1:
            raise UnsupportedError(f"the model reserves the piece {piece!r}")

    steps: list[dict[str, Any]] = [{"type": "Prepend", "prepend": _MARK}] if rules.add_dummy_prefix else []
    steps.append({"type": "Replace", "pattern": {"String": " "}, "content": _MARK})
    model = {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": _merges(scores)}
    return Plan({"normalizer": {"type": "Sequence", "normalizers": steps}, "model": model}, avoid)


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    if not scores.keys() >= set("".join(scores)):
        raise UnsupportedError("a piece holds a character that is not a piece itself")
    words = [score for piece, score in scores.items() if len(piece) > 1 and piece.strip(_MARK)]
    spaces = {score for piece, score in scores.items() if len(piece) > 1 and not piece.strip(_MARK)}
    # Runs of spaces may tie with each other (Llama's and Mistral's do); `gigatoken.start` tries them.
    if len(spaces.union(words)) < len(words) + len(spaces):
        raise UnsupportedError("pieces have equal scores")
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: (-scores[piece], -len(piece)))
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in scores and piece[cut:] in scores
    ]
