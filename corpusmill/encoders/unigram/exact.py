"""Viterbi exactly as SentencePiece runs it: in float32, from the document's running score.

Rounding at that score decides near ties, and a tie goes to the piece that starts earliest.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint64 as u
from numpy.typing import NDArray

from corpusmill.encoders.unigram.model import (
    BASE_AT,
    EDGE,
    ID,
    LENGTH_BITS,
    LINK,
    NO_EDGE,
    NO_NODE,
    NODE,
    RECENTRE,
    SIEVE_BITS,
    SYMBOL,
    Model,
    Numbers,
)
from corpusmill.native.intrinsics import pick
from corpusmill.native.jit import inline, step


class Paths(NamedTuple):
    """By character: the best path that ends with it."""

    points: Numbers
    score: NDArray[np.float32]
    piece: Numbers
    length: Numbers  # Of that piece.


def make_paths(characters: int) -> Paths:
    points, piece, length = (np.empty(characters, np.int32) for _ in range(3))
    return Paths(points, np.empty(characters, np.float32), piece, length)


@inline
def prepend(model: Model, piece: int, point: int, ids: Numbers, at: int) -> int:
    """Write a piece's ids so that they end before `ids[at]`, and return where they begin."""
    if not len(model.byte_ids) or piece != model.unknown:
        ids[u(at - 1)] = piece
        return at - 1
    more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000)
    for _ in range(more):
        at -= 1
        ids[u(at)] = model.byte_ids[u(0x80 | point & 0x3F)]
        point >>= 6
    ids[u(at - 1)] = model.byte_ids[u((0xF0E0C000 >> 8 * more) & 0xFF | point)]
    return at - 1


@step
def viterbi(model: Model, paths: Paths, count: int, running: np.float32) -> np.float32:
    """Find the best paths through `paths.points[:count]`, and return the running score after them."""
    trie, best = model.trie, paths.score
    for i in range(count):
        best[u(i)] = -np.inf
    frontier = 0
    for start in range(count):
        if abs(running) > RECENTRE:
            for i in range(start, frontier):
                best[u(i)] -= running
            running = np.float32(0)
        node, end = model.symbols[u(paths.points[u(start)])] & SYMBOL, start
        while True:
            edge = trie[u(node * NODE + EDGE)]
            if edge != NO_EDGE:
                piece = edge >> LENGTH_BITS & ID
                score = model.scores[u(piece)] + running
                better = score > best[u(end)]
                best[u(end)] = score if better else best[u(end)]
                paths.piece[u(end)] = pick(better, piece, paths.piece[u(end)])
                paths.length[u(end)] = pick(better, end + 1 - start, paths.length[u(end)])
            end += 1
            if end == count:
                break
            child = (trie[u(node * NODE + LINK)] >> BASE_AT) + (
                model.symbols[u(paths.points[u(end)])] & SYMBOL
            )
            if trie[u(child * NODE + LINK)] >> SIEVE_BITS & NO_NODE != node:
                break
            node = child
        frontier = pick(end > frontier, end, frontier)
        running = best[u(start)]
    return running


@inline
def append_path(model: Model, paths: Paths, count: int, ids: Numbers, written: int) -> int:
    """Append the best path's ids, and return their new count. There must be room for four a character."""
    first = stop = written + count * (4 if len(model.byte_ids) else 1)
    while count > 0:
        first = prepend(model, paths.piece[u(count - 1)] & ID, paths.points[u(count - 1)], ids, first)
        count -= paths.length[u(count - 1)]
    for i in range(stop - first):
        ids[u(written + i)] = ids[u(first + i)]
    return written + stop - first
