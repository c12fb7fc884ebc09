"""A Unigram model as the arrays that the kernels read."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill.encoders.compiled.stream import Bytes, Narrow, Wide

NAME = "the compiled Unigram encoder"
LONGEST_PIECE = 255  # In characters.

# An entry of `Pieces.symbols`: the character's number in the trie's alphabet (0 if it is in no piece),
# and a flag that is set if a rule of the character map can end in it.
SYMBOL, MAPPED = 0x7FFF, 0x8000

# A node of `Pieces.trie` is two numbers. Nodes 0 to the alphabet's size are the single symbols; one
# without a piece holds the unknown piece.
NODE, LINK, EDGE = 2, 0, 1

# A link is the node's base, its parent and a sieve. The child by symbol s is node base + s, if that
# names this one as its parent. The sieve has bit s % SIEVE_BITS set for each child.
NODE_BITS, SIEVE_BITS = 23, 16
BASE_AT, NO_NODE = NODE_BITS + SIEVE_BITS, (1 << NODE_BITS) - 1

# An edge is a piece's weight (its score in fixed point), its id and its length.
WEIGHT_BITS, ID_BITS, LENGTH_BITS = 20, 21, 7
WEIGHT_AT, ID, LENGTH = ID_BITS + LENGTH_BITS, (1 << ID_BITS) - 1, (1 << LENGTH_BITS) - 1
NO_EDGE = -(1 << 62)

RECENTRE = 100_000  # SentencePiece moves the running score back to 0 when its magnitude passes this.


class Pieces(NamedTuple):
    """What the search for the best path needs."""

    symbols: NDArray[np.uint16]  # By code point.
    trie: Wide
    scores: NDArray[np.float64]  # By id.
    byte_ids: Narrow  # By byte; empty without byte fallback.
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
