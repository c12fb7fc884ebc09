"""From a Unigram model's description to the kernels' arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill.encoders.base import UnsupportedError
from corpusmill.encoders.compiled.stream import Wide
from corpusmill.encoders.unigram.charmap import split_map, survey
from corpusmill.encoders.unigram.model import (
    EDGE,
    ID,
    ID_BITS,
    LENGTH,
    LENGTH_BITS,
    LONGEST_PIECE,
    MAPPED,
    NO_NODE,
    NODE,
    SYMBOL,
    WEIGHT_AT,
    WEIGHT_BITS,
    Model,
    Pieces,
)
from corpusmill.encoders.unigram.trie import build_trie

_NORMAL, _UNKNOWN, _USER_DEFINED, _BYTE = 1, 2, 4, 6
UNKNOWN_PENALTY = np.float32(10)
_LARGEST_SCORE = 10_000
_NO_BYTES = np.zeros(0, np.int32)


def build_pieces(
    texts: list[str], ids: Wide, scores: NDArray[np.float64], unknown: int, *, space: int, in_float32: bool
) -> Pieces:
    """The trie of the pieces with these ids, which are those that text can match."""
    if len(texts) > 1 << ID_BITS or not len(ids):
        raise UnsupportedError(f"it has more than {1 << ID_BITS:,} pieces, or no ordinary ones")
    matching = [texts[i] for i in ids.tolist()]
    lengths = np.fromiter(map(len, matching), np.int64)
    if lengths.max() > LONGEST_PIECE:
        raise UnsupportedError(f"a piece is longer than {LONGEST_PIECE} characters")
    points = np.frombuffer("".join(matching).encode("utf-32-le"), "<u4")
    symbols = _number_symbols(points)
    scale = (1 << WEIGHT_BITS) / _largest(scores[np.append(ids, unknown)])

    def edges(of: Any, length: Any) -> Any:
        return np.rint(scores[of] * scale).astype(np.int64) << WEIGHT_AT | of << LENGTH_BITS | length

    alphabet = int(symbols[points].max())
    trie, nodes = build_trie(symbols[points].astype(np.int64), lengths, alphabet)
    if len(trie) > NO_NODE:
        raise UnsupportedError("its pieces are too many or too long")
    trie[: alphabet + 1, EDGE], trie[nodes, EDGE] = edges(unknown, 1), edges(ids, lengths.clip(max=LENGTH))
    return Pieces(symbols, trie.ravel(), scores, _NO_BYTES, unknown, space, in_float32)


def build_model(proto: Any) -> Model:
    entries = list(proto.pieces)
    texts = [entry.piece for entry in entries]
    kinds = np.array([entry.type for entry in entries])
    if not all(isinstance(text, str) for text in texts):
        raise UnsupportedError("a piece is not UTF-8")
    if not (kinds == _UNKNOWN).any() or not (kinds == _NORMAL).any():
        raise UnsupportedError("it has no unknown piece, or no ordinary ones")
    unknown = int(np.argmax(kinds == _UNKNOWN))
    byte_ids = np.array(sorted(np.flatnonzero(kinds == _BYTE).tolist(), key=texts.__getitem__), np.int32)
    scores = _scores(np.array([entry.score for entry in entries], np.float32), kinds, texts, byte_ids)

    spec, as_suffix = proto.normalizer_spec, proto.trainer_spec.treat_whitespace_as_suffix
    space = 0x2581 if spec.escape_whitespaces else 0x20
    ids = np.flatnonzero((kinds == _NORMAL) | (kinds == _USER_DEFINED))  # No other piece ever matches.
    pieces = build_pieces(texts, ids, scores.astype(np.float64), unknown, space=space, in_float32=True)
    space_id = int(pieces.trie[int(pieces.symbols[space]) * NODE + EDGE]) >> LENGTH_BITS & ID
    rules, replacements = split_map(spec.precompiled_charsmap)
    mapped, rule_has_space = survey(rules)
    pieces.symbols[np.append(mapped, 0x20)] |= MAPPED
    inner = "".join([texts[i].removeprefix("\u2581") for i in ids.tolist()])
    piece_has_space = " " in inner or chr(space) in inner
    dummy_prefix = spec.add_dummy_prefix and not as_suffix
    largest = _largest(scores[np.append(ids, unknown)])
    return Model(
        pieces=pieces._replace(byte_ids=byte_ids),
        scores=scores,
        user_defined=kinds == _USER_DEFINED if _USER_DEFINED in kinds else np.zeros(0, np.bool_),
        rules=rules,
        replacements=replacements,
        space_id=space_id,
        dummy_prefix=dummy_prefix,
        dummy_suffix=spec.add_dummy_prefix and as_suffix,
        squeeze=spec.remove_extra_whitespaces,
        wordwise=dummy_prefix and space_id != unknown and not rule_has_space and not piece_has_space,
        largest=largest,
        scale=(1 << WEIGHT_BITS) / largest,  # The sum of a whole lattice's weights then stays above NO_EDGE.
    )


def _largest(scores: NDArray[Any]) -> int:
    if not np.abs(scores).max() < _LARGEST_SCORE - 1:
        raise UnsupportedError(f"a score is beyond {_LARGEST_SCORE:,}")
    return int(np.abs(scores).max()) + 2


def _scores(
    scores: NDArray[np.float32], kinds: NDArray[Any], texts: list[str], byte_ids: NDArray[np.int32]
) -> NDArray[np.float32]:
    """What each id adds to the running score."""
    unknown = scores[kinds == _NORMAL].min() - UNKNOWN_PENALTY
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
        raise UnsupportedError(f"its pieces have more than {SYMBOL:,} different characters")
    symbols = np.zeros(1 << 21, np.uint16)  # As many as four bytes can spell, valid or not.
    symbols[alphabet[np.argsort(-counts, kind="stable")]] = np.arange(1, len(alphabet) + 1)
    return symbols
