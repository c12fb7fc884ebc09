"""Viterbi over the lattices of many words at once, with each best path's margin against rounding.

Walking the trie from one character after another mispredicts a branch and waits for a load at each
step. Here all starting points advance one level at a time: the live ones are compacted and their
next nodes prefetched, so loads overlap and hardly anything branches. A node's sieve stops most of
those that would find no child. Pieces of up to DENSE characters go in a table by their last
character; the rare longer ones go in linked lists.

Scores are integers, so a word's split does not depend on what precedes it. SentencePiece's float32
search finds the same split as long as its rounding errors stay below the word's margin: the least
lead, at any piece of the best path, of that piece over the next best that ends there.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint64 as u

from corpusmill.encoders.compiled.stream import Bytes, Int32s, Int64s, to_utf8
from corpusmill.encoders.unigram.model import (
    BASE_AT,
    EDGE,
    ID,
    LENGTH,
    LENGTH_BITS,
    LINK,
    NO_EDGE,
    NO_NODE,
    NODE,
    RECENTRE,
    SIEVE_BITS,
    SYMBOL,
    WEIGHT_AT,
    Model,
    Pieces,
)
from corpusmill.encoders.unigram.normalizer import ROOM
from corpusmill.native.intrinsics import copy16, pick, prefetch
from corpusmill.native.jit import inline, step

CHARACTERS = 8192
LONGEST_WORD = 96  # In characters. A longer one seldom has a safe margin throughout.
_DENSE = 4
_NO_EDGES = np.full(2, NO_EDGE, np.int64)
_WEIGHT = -1 << WEIGHT_AT
# A walker is laid out as a link: the node to try, the parent that it must name, and its character.
_PARENT, _POSITION = NO_NODE << SIEVE_BITS, (1 << SIEVE_BITS) - 1


class Lattice(NamedTuple):
    word: Bytes  # One word, as the normaliser writes it.
    points: Int32s  # The words end to end, each with its leading space.
    symbols: Int64s
    walkers: Int64s
    edges: Int64s  # DENSE a character: the pieces of each length that end with it.
    newest_long: Int32s  # By character: the head of its list in `long`, or 0.
    long: Int64s  # Pairs: a longer piece's edge, and the next entry.
    # Before each character: the edge that ends the best path there, with the whole path's weight,
    best: Int64s
    second: Int64s  # and the next best.


def make_lattice() -> Lattice:
    size = CHARACTERS + 2
    return Lattice(
        word=np.empty(4 * LONGEST_WORD + ROOM, np.uint8),
        points=np.empty(CHARACTERS, np.int32),
        symbols=np.empty(size, np.int64),
        walkers=np.empty(size, np.int64),
        edges=np.empty(size * _DENSE, np.int64),
        newest_long=np.empty(size, np.int32),
        long=np.empty(size * 2 * LONGEST_WORD, np.int64),
        best=np.zeros(size, np.int64),
        second=np.empty(size, np.int64),
    )


@step
def find_pieces(pieces: Pieces, lattice: Lattice, count: int) -> None:
    """Find every piece in `lattice.points[:count]`."""
    trie, symbols, walkers, edges = pieces.trie, lattice.symbols, lattice.walkers, lattice.edges
    zero = lattice.best[0]  # For a literal 0, Numba would compile a step a second time.
    alive = node = link = zero
    for i in range(count):
        symbol = pieces.symbols[u(lattice.points[u(i)])] & SYMBOL
        alive += _walk_on(trie, walkers, alive, node, link, symbol, i)
        node, link = symbol, trie[u(symbol * NODE + LINK)]
        symbols[u(i)], lattice.newest_long[u(i)] = symbol, 0
        edges[u(i * _DENSE)], edges[u(i * _DENSE + 1)] = trie[u(symbol * NODE + EDGE)], NO_EDGE
        copy16(edges, i * _DENSE + 2, _NO_EDGES, 0)
    symbols[count] = symbols[count + 1] = 0

    length, used = 1, 2
    while alive:
        length, walking, alive = length + 1, alive, zero
        for k in range(walking):
            walker = walkers[u(k)]
            node, end = walker >> BASE_AT, walker & _POSITION
            link, edge = trie[u(node * NODE + LINK)], trie[u(node * NODE + EDGE)]
            found = (link ^ walker) & _PARENT == 0
            if length <= _DENSE:
                edges[u(end * _DENSE + length - 1)] = pick(found, edge, NO_EDGE)
            elif found & (edge != NO_EDGE):
                lattice.long[u(used)], lattice.long[u(used + 1)] = edge, lattice.newest_long[u(end)]
                lattice.newest_long[u(end)], used = used, used + 2
            alive += found & _walk_on(trie, walkers, alive, node, link, symbols[u(end + 1)], end + 1)


@inline
def _walk_on(trie: Int64s, walkers: Int64s, at: int, node: int, link: int, symbol: int, position: int) -> int:
    """Write the walker that goes on from a node by a symbol. Gives 1 if it may find a child there."""
    child = (link >> BASE_AT) + symbol
    walkers[u(at)] = child << BASE_AT | node << SIEVE_BITS | position
    prefetch(trie, child * NODE)
    return link >> (symbol & SIEVE_BITS - 1) & 1


@inline
def _max_and_min(a: int, b: int) -> tuple[int, int]:
    return pick(a > b, a, b), pick(a > b, b, a)


@step
def choose_pieces(lattice: Lattice, count: int) -> None:
    """Viterbi. A sum's low bits tell which piece made it, so comparing sums is all there is to do."""
    edges, long, best = lattice.edges, lattice.long, lattice.best
    back1 = back2 = back3 = back4 = best[0]
    for i in range(count):
        at = i * _DENSE
        top, second = _max_and_min(back4 + edges[u(at + 3)], back3 + edges[u(at + 2)])
        top, loser = _max_and_min(top, back2 + edges[u(at + 1)])
        second = _max_and_min(second, loser)[0]
        top, loser = _max_and_min(top, back1 + edges[u(at)])
        second = _max_and_min(second, loser)[0]
        entry = lattice.newest_long[u(i)]
        while entry:
            edge, entry = long[u(entry)], long[u(entry + 1)]
            top, loser = _max_and_min(top, (best[u(i + 1 - (edge & LENGTH))] & _WEIGHT) + edge)
            second = _max_and_min(second, loser)[0]
        best[u(i + 1)], lattice.second[u(i + 1)] = top, second
        back4, back3, back2, back1 = back3, back2, back1, top & _WEIGHT


@inline
def _prepend(pieces: Pieces, piece: int, point: int, ids: Int32s, at: int) -> int:
    """Write a piece's ids so that they end before `ids[at]`, and return where they begin."""
    if not len(pieces.byte_ids) or piece != pieces.unknown:
        ids[u(at - 1)] = piece
        return at - 1
    bits, size = to_utf8(point)
    for byte in range(size):
        ids[u(at - size + byte)] = pieces.byte_ids[u(bits >> 8 * byte & 0xFF)]
    return at - size


@inline
def trace_word(
    pieces: Pieces, lattice: Lattice, start: int, stop: int, ids: Int32s, at: int
) -> tuple[int, int]:
    """Write a word's ids so that they end before `ids[at]`.

    Returns where they begin, and the word's margin in units of weight. Fixed point errs by half a unit a
    piece on each of two paths, and the bits below the weights by less than one, which is taken off.
    """
    lead, error = 1 << WEIGHT_AT + 30, stop - start + 2
    while stop > start:
        top = lattice.best[u(stop)]
        at = _prepend(pieces, top >> LENGTH_BITS & ID, lattice.points[u(stop - 1)], ids, at)
        lead = _max_and_min(lead, top - lattice.second[u(stop)])[1]
        stop -= top & LENGTH
    return at, (lead >> WEIGHT_AT) - error


@inline
def word_limit(model: Model, margin: int, characters: int) -> int:
    """In float32, a word's split holds while the running score's magnitude is below this.

    Each of the at most n additions on each of two paths errs by at most 2**-24 of the magnitude, which
    grows by less than `largest` a piece, and must not reach RECENTRE.
    """
    n = characters + 1
    magnitude = np.int64(margin * 2.0**23 / (n * model.scale))
    limit: int = pick(magnitude > RECENTRE, RECENTRE, magnitude) - n * model.largest
    return max(limit, 0)
