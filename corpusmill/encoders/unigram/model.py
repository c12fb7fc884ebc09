"""A Unigram model as the arrays that the kernels read, and how they are built.

The pieces lie in a double-array trie over characters, not bytes. A Hangul syllable is then one step
instead of three, and a 64k model's trie is under 2 MB.

The normalizer's precompiled character map is a darts-clone trie over UTF-8: a state's child by byte b is
the unit at `state ^ b`, if that unit's label is b.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill.encoders.base import UnsupportedError
from corpusmill.encoders.compiled.stream import Bytes, Int32s, Int64s
from corpusmill.native.jit import kernel

NAME = "the compiled Unigram encoder"
LONGEST_PIECE = 255  # In characters.

# An entry of `Pieces.symbols`: the character's number in the trie's alphabet (0 if it is in no piece),
# and a flag that is set if a rule of the character map can end in it.
SYMBOL, MAPPED = 0x7FFF, 0x8000

# A node of `Pieces.trie` is two numbers. Nodes 0 to the alphabet's size are the single symbols; one
# without a piece holds the unknown piece.
NODE, LINK, EDGE = 2, 0, 1

# A link is the node's base, its parent and a sieve (a one-word Bloom filter).
# The child by symbol s is node base + s, if that
# names this one as its parent. The sieve has bit s % SIEVE_BITS set for each child.
_NODE_BITS, SIEVE_BITS = 23, 16
BASE_AT, NO_NODE = _NODE_BITS + SIEVE_BITS, (1 << _NODE_BITS) - 1

# An edge is a piece's weight (its score in fixed point), its id and its length.
_WEIGHT_BITS, ID_BITS, LENGTH_BITS = 20, 21, 7
WEIGHT_AT, ID, LENGTH = ID_BITS + LENGTH_BITS, (1 << ID_BITS) - 1, (1 << LENGTH_BITS) - 1
NO_EDGE = -(1 << 62)

RECENTRE = 100_000  # SentencePiece moves the running score back to 0 when its magnitude passes this.
_NORMAL, _UNKNOWN, _USER_DEFINED, _BYTE = 1, 2, 4, 6  # SentencePiece's types of piece.
UNKNOWN_PENALTY = np.float32(10)
_LARGEST_SCORE = 10_000
_NO_BYTES = np.zeros(0, np.int32)
Units = NDArray[np.uint32]


class Pieces(NamedTuple):
    """What the search for the best path needs."""

    symbols: NDArray[np.uint16]  # By code point.
    trie: Int64s
    scores: NDArray[np.float64]  # By id.
    byte_ids: Int32s  # By byte; empty without byte fallback.
    unknown: int
    space: int  # The code point that stands for a space.
    in_float32: bool


class Model(NamedTuple):
    """A SentencePiece model."""

    pieces: Pieces
    scores: NDArray[np.float32]  # By id. Of an unknown character's bytes, the first carries its score.
    user_defined: NDArray[np.bool_]  # By id; empty if there are no such pieces.
    rules: NDArray[np.uint32]  # The character map: a darts-clone trie over bytes,
    replacements: Bytes  # whose values point into these NUL-ended strings.
    space_id: int
    dummy_prefix: bool
    dummy_suffix: bool
    squeeze: bool  # Runs of spaces become one, and those at a document's ends go.
    wordwise: bool  # Every space begins a word, and neither a rule nor a piece reaches across it.
    largest: int  # Above the magnitude of every score.
    scale: float  # Weights for a score of 1.


def build_pieces(
    texts: list[str], ids: Int64s, scores: NDArray[np.float64], unknown: int, *, space: int, in_float32: bool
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
    scale = (1 << _WEIGHT_BITS) / _largest(scores[np.append(ids, unknown)])

    def edges(of: Any, length: Any) -> Any:
        return np.rint(scores[of] * scale).astype(np.int64) << WEIGHT_AT | of << LENGTH_BITS | length

    alphabet = int(symbols[points].max())
    trie, nodes = _build_trie(symbols[points].astype(np.int64), lengths, alphabet)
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
    rules, replacements = parse_charmap(spec.precompiled_charsmap)
    mapped, rule_has_space = rule_endings(rules)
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
        scale=(1 << _WEIGHT_BITS) / largest,  # The sum of a whole lattice's weights then stays above NO_EDGE.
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


def _build_trie(symbols: Int64s, lengths: Int64s, alphabet: int) -> tuple[Int64s, Int64s]:
    """The nodes for these strings of symbols (end to end, each from 1 to `alphabet`), and each string's node.

    The nodes have no pieces yet.
    """
    starts = np.cumsum(lengths) - lengths
    node, count = symbols[starts], alphabet + 1
    edges = [np.zeros(0, np.int64)]  # parent * (alphabet + 1) + symbol, in the order of the children.
    longer = np.flatnonzero(lengths > 1)
    for depth in range(1, int(lengths.max())):
        longer = longer[lengths[longer] > depth]
        level, which = np.unique(
            node[longer] * (alphabet + 1) + symbols[starts[longer] + depth], return_inverse=True
        )
        node[longer] = count + which
        count += len(level)
        edges.append(level)
    parents, labels = np.divmod(np.concatenate(edges), alphabet + 1)
    children = np.bincount(parents, minlength=count)
    widest_first = np.argsort(-children, kind="stable")[: np.count_nonzero(children)]

    bases, size = np.zeros(count, np.int64), 2 * count + 4 * alphabet
    while not _place(
        widest_first, np.cumsum(children), children, labels, alphabet, np.zeros(size, np.bool_), bases
    ):
        size *= 2
    slots = np.concatenate([np.arange(alphabet + 1), bases[parents] + labels])
    links = bases << BASE_AT
    links[: alphabet + 1] |= NO_NODE << SIEVE_BITS
    links[alphabet + 1 :] |= slots[parents] << SIEVE_BITS
    np.bitwise_or.at(links, parents, 1 << labels % SIEVE_BITS)
    trie = np.empty((int(bases.max()) + alphabet + 1, NODE), np.int64)
    trie[:, LINK], trie[:, EDGE] = NO_NODE << SIEVE_BITS, NO_EDGE
    trie[slots, LINK] = links
    return trie, slots[node]


@kernel
def _place(
    nodes: Int64s,
    ends: Int64s,
    children: Int64s,
    labels: Int64s,
    alphabet: int,
    taken: NDArray[np.bool_],
    bases: Int64s,
) -> bool:
    """Find each node a base at which its children's slots are free. False if `taken` is too short."""
    slot = width = 0
    for node in nodes:
        first, stop = ends[node] - children[node], ends[node]
        # Among nodes of one width the search goes on from the last fit, which keeps it linear.
        if children[node] != width:
            slot, width = alphabet + 1, children[node]
        while True:
            base = slot - labels[first]
            if slot + alphabet >= len(taken):
                return False
            k = first
            while k < stop and not taken[base + labels[k]]:
                k += 1
            if k == stop:
                break
            slot += 1
        bases[node] = base
        for k in range(first, stop):
            taken[base + labels[k]] = True
    return True


def parse_charmap(blob: bytes) -> tuple[Units, Bytes]:
    """The trie, and the replacements with room to read past their end."""
    size = int.from_bytes(blob[:4], "little")
    rules, replacements = blob[4 : 4 + size], blob[4 + size :] + bytes(8)
    return np.frombuffer(rules, "<u4").copy(), np.frombuffer(replacements, "u1").copy()


def rule_endings(rules: Units) -> tuple[Int64s, bool]:
    """The code points in which a rule ends, and whether any rule holds a space.

    Text without any of those code points matches no rule, so it is already normalised.
    """
    if not len(rules):
        return np.zeros(0, np.int64), False
    units = rules.astype(np.int64)
    positions = np.arange(len(units))
    labels, child = units & 0x800000FF, positions ^ ((units >> 10) << ((units & 0x200) >> 6))
    edges = positions[(labels > 0) & (labels < 256)]
    parents = edges ^ labels[edges]

    reached = np.zeros(len(units), np.bool_)
    reached[child[0]] = True
    while len(new := (found := child[edges[reached[parents]]])[~reached[found]]):
        reached[new] = True
    edges = edges[reached[parents]]
    has_space = bool((labels[edges] == 0x20).any())

    ends = []
    leads = edges[labels[edges] & 0xC0 != 0x80]
    missing = np.searchsorted([0xC0, 0xE0, 0xF0], labels[leads], side="right")  # Bytes of the character.
    points = labels[leads] & np.array([0x7F, 0x1F, 0x0F, 0x07])[missing]
    while len(leads):
        ends.append(points[(missing == 0) & (units[leads] & 0x100 != 0)])
        leads, points, missing = leads[missing > 0], points[missing > 0], missing[missing > 0]
        following = child[leads][:, None] ^ np.arange(0x80, 0xC0)
        which, bits = np.nonzero(labels[following] == np.arange(0x80, 0xC0))
        leads, points, missing = following[which, bits], points[which] << 6 | bits, missing[which] - 1
    return np.unique(np.concatenate(ends)), has_space
