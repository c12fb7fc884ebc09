"""Viterbi exactly as the references run it. A tie goes to the piece that starts earliest.

SentencePiece adds in float32, from the document's running score, so rounding at that score decides near
ties. The tokenizers library adds in float64, from 0 at each word.

Text of any length needs a byte of memory for each character since the last place that no piece reaches
across: the length of the best piece that ends there. Scores are needed only as far ahead as a piece is long.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint64 as u
from numpy.typing import NDArray

from corpusmill.encoders.compiled.stream import SPACE, Bytes, decode, i64, to_utf8
from corpusmill.encoders.compiled.word_cache import write_id
from corpusmill.encoders.unigram.model import (
    BASE_AT,
    EDGE,
    ID,
    LENGTH_BITS,
    LINK,
    LONGEST_PIECE,
    NO_EDGE,
    NO_NODE,
    NODE,
    RECENTRE,
    SIEVE_BITS,
    SYMBOL,
    Pieces,
)
from corpusmill.native.intrinsics import pick
from corpusmill.native.jit import inline, step

_FLUSH_CHARACTERS = 4096  # After this many characters, the ids are written out as soon as they are certain.


class Paths(NamedTuple):
    """By character: the best path that ends with it."""

    score: NDArray[np.float64]  # A ring, which is all -inf between searches.
    length: Bytes  # Of its last piece.


def make_paths(characters: int) -> Paths:
    return Paths(np.full(LONGEST_PIECE + 1, -np.inf), np.empty(characters, np.uint8))


@inline
def _character(pieces: Pieces, text: Bytes, at: int) -> tuple[int, int]:
    point, after = decode(text, at)
    return pick(point == SPACE, pieces.space, point), after


@inline
def _rounded(pieces: Pieces, score: float) -> float:
    """Rounding the float64 sum of two float32 numbers gives their float32 sum."""
    return float(np.float64(np.float32(score))) if pieces.in_float32 else score


@inline
def _offer_pieces(
    pieces: Pieces, text: Bytes, at: int, stop: int, paths: Paths, end: int, running: float
) -> int:
    """Extend the best path by each piece at `text[at]`, character number `end`. Returns how far they looked."""
    trie, start = pieces.trie, end
    point, at = _character(pieces, text, at)
    node = pieces.symbols[u(point)] & SYMBOL
    while True:
        edge = trie[u(node * NODE + EDGE)]
        score = _rounded(pieces, pieces.scores[u(edge >> LENGTH_BITS & ID)] + running)
        best = paths.score[u(end & LONGEST_PIECE)]
        better = (edge != NO_EDGE) & (score > best)
        paths.score[u(end & LONGEST_PIECE)] = score if better else best
        paths.length[u(end)] = pick(better, end + 1 - start, paths.length[u(end)])
        end += 1
        if at >= stop:
            return end
        point, at = _character(pieces, text, at)
        child = (trie[u(node * NODE + LINK)] >> BASE_AT) + (pieces.symbols[u(point)] & SYMBOL)
        if trie[u(child * NODE + LINK)] >> SIEVE_BITS & NO_NODE != node:
            return end
        node = child


@inline
def _write_path(
    pieces: Pieces,
    text: Bytes,
    at: int,
    length: Bytes,
    count: int,
    ids: Bytes,
    written: int,
    width: int,
    last: int,
) -> tuple[int, int]:
    """Write the best path through `count` characters, after the id `last`. Returns `written` and the new `last`."""
    start = count
    while start > 0:  # Note each piece's length at its first character, to read them forwards.
        size = length[u(start - 1)]
        start -= size
        length[u(start)] = size
    while start < count:
        point, at = _character(pieces, text, at)
        node = pieces.symbols[u(point)] & SYMBOL
        for _ in range(length[u(start)] - 1):
            point, at = _character(pieces, text, at)
            node = (pieces.trie[u(node * NODE + LINK)] >> BASE_AT) + (pieces.symbols[u(point)] & SYMBOL)
        piece = pieces.trie[u(node * NODE + EDGE)] >> LENGTH_BITS & ID
        if piece == pieces.unknown and len(pieces.byte_ids):
            bits, size = to_utf8(point)
            for byte in range(size):
                written = write_id(ids, written, width, pieces.byte_ids[u(bits >> 8 * byte & 0xFF)] & ID)
        elif piece != pieces.unknown or last != piece:
            written = write_id(ids, written, width, piece)
        start, last = start + length[u(start)], piece
    return written, last


@step
def viterbi(
    pieces: Pieces,
    text: Bytes,
    at: int,
    stop: int,
    running: float,
    paths: Paths,
    ids: Bytes,
    written: int,
    width: int,
) -> tuple[float, int]:
    """Write the ids of normalised text, in which a space stands for the model's own.

    Returns the running score after it, and where the ids end.
    """
    last = i64(-1)
    while at < stop:
        first, count, frontier = at, i64(0), i64(0)
        while at < stop and (count < _FLUSH_CHARACTERS or count < frontier):
            if pieces.in_float32 and abs(running) > RECENTRE:
                for i in range(count, frontier):
                    paths.score[u(i & LONGEST_PIECE)] = _rounded(
                        pieces, paths.score[u(i & LONGEST_PIECE)] - running
                    )
                running = 0.0
            frontier = max(frontier, _offer_pieces(pieces, text, at, stop, paths, count, running))
            running = paths.score[u(count & LONGEST_PIECE)]
            paths.score[u(count & LONGEST_PIECE)] = -np.inf
            count, at = count + 1, decode(text, at)[1]
        written, last = _write_path(pieces, text, first, paths.length, count, ids, written, width, last)
    return running, written
