"""From a SentencePiece model's description to the kernels' arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill.encoders.unigram.charmap import split_map, survey
from corpusmill.encoders.unigram.model import (
    EDGE,
    ID,
    ID_BITS,
    LENGTH,
    LENGTH_BITS,
    MAPPED,
    NO_NODE,
    SYMBOL,
    WEIGHT_AT,
    WEIGHT_BITS,
    Model,
)
from corpusmill.encoders.unigram.trie import build_trie

_NORMAL, _UNKNOWN, _USER_DEFINED, _BYTE = 1, 2, 4, 6
_UNKNOWN_PENALTY = np.float32(10)
_LARGEST_SCORE = 10_000


class Unsupported(Exception):
    """The model has something that the kernels do not cover."""


def build_model(proto: Any) -> Model:
    pieces = list(proto.pieces)
    texts = [piece.piece for piece in pieces]
    kinds = np.array([piece.type for piece in pieces])
    if len(pieces) > 1 << ID_BITS:
        raise Unsupported(f"it has more than {1 << ID_BITS:,} pieces")
    if not all(isinstance(text, str) for text in texts):
        raise Unsupported("a piece is not UTF-8")
    if not (kinds == _UNKNOWN).any() or not (kinds == _NORMAL).any():
        raise Unsupported("it has no unknown piece, or no ordinary ones")
    unknown = int(np.argmax(kinds == _UNKNOWN))
    byte_ids = np.array(sorted(np.flatnonzero(kinds == _BYTE).tolist(), key=texts.__getitem__), np.int32)
    scores = _scores(np.array([piece.score for piece in pieces], np.float32), kinds, texts, byte_ids)

    ids = np.flatnonzero((kinds == _NORMAL) | (kinds == _USER_DEFINED))  # No other piece ever matches.
    matching = [texts[i] for i in ids.tolist()]
    lengths = np.fromiter(map(len, matching), np.int64)
    points = np.frombuffer("".join(matching).encode("utf-32-le"), "<u4")
    symbols = _number_symbols(points)
    largest = int(np.abs(np.append(scores[ids], scores[unknown])).max()) + 2
    if largest > _LARGEST_SCORE:
        raise Unsupported(f"a score is beyond {_LARGEST_SCORE:,}")
    scale = (1 << WEIGHT_BITS) / largest  # The sum of a whole lattice's weights then stays above NO_EDGE.

    def edges(of: Any, length: Any) -> Any:
        weights = np.rint(scores[of].astype(np.float64) * scale).astype(np.int64)
        return weights << WEIGHT_AT | of << LENGTH_BITS | length

    alphabet = int(symbols.max())
    trie, nodes = build_trie(symbols[points].astype(np.int64), lengths, alphabet)
    if len(trie) > NO_NODE:
        raise Unsupported("its pieces are too many or too long")
    trie[: alphabet + 1, EDGE], trie[nodes, EDGE] = edges(unknown, 1), edges(ids, lengths.clip(max=LENGTH))

    spec, as_suffix = proto.normalizer_spec, proto.trainer_spec.treat_whitespace_as_suffix
    space = 0x2581 if spec.escape_whitespaces else 0x20
    space_id = int(trie[symbols[space], EDGE]) >> LENGTH_BITS & ID
    rules, replacements = split_map(spec.precompiled_charsmap)
    mapped, rule_has_space = survey(rules)
    symbols[np.append(mapped, 0x20)] |= MAPPED
    spaces = (points == space) | (points == 0x20)
    spaces[(np.cumsum(lengths) - lengths)[points[np.cumsum(lengths) - lengths] == 0x2581]] = False
    dummy_prefix = spec.add_dummy_prefix and not as_suffix
    return Model(
        symbols=symbols,
        trie=trie.ravel(),
        scores=scores,
        user_defined=kinds == _USER_DEFINED if _USER_DEFINED in kinds else np.zeros(0, np.bool_),
        byte_ids=byte_ids,
        rules=rules,
        replacements=replacements,
        unknown=unknown,
        space=space,
        space_id=space_id,
        dummy_prefix=dummy_prefix,
        dummy_suffix=spec.add_dummy_prefix and as_suffix,
        squeeze=spec.remove_extra_whitespaces,
        wordwise=dummy_prefix and space_id != unknown and not rule_has_space and not spaces.any(),
        largest=largest,
        scale=scale,
    )


def _scores(
    scores: NDArray[np.float32], kinds: NDArray[Any], texts: list[str], byte_ids: NDArray[np.int32]
) -> NDArray[np.float32]:
    """What each id adds to the running score."""
    unknown = scores[kinds == _NORMAL].min() - _UNKNOWN_PENALTY
    scores[kinds == _UNKNOWN] = unknown
    for i in np.flatnonzero(kinds == _USER_DEFINED).tolist():
        scores[i] = 0.1 * (len(texts[i].encode()) - 1)
    scores[byte_ids] = unknown
    scores[byte_ids[0x80:0xC0]] = 0
    return scores


def _number_symbols(points: NDArray[np.uint32]) -> NDArray[np.uint16]:
    """Number the pieces' characters from 1, the commonest first, which packs the trie tightly."""
    alphabet, counts = np.unique(points, return_counts=True)
    if len(alphabet) > SYMBOL:
        raise Unsupported(f"its pieces have more than {SYMBOL:,} different characters")
    symbols = np.zeros(1 << 21, np.uint16)  # As many as four bytes can spell, valid or not.
    symbols[alphabet[np.argsort(-counts, kind="stable")]] = np.arange(1, len(alphabet) + 1)
    return symbols
