"""Splitting many words at once, with how safe each split is against rounding.

Walking the trie from one character after another mispredicts a branch and waits for a load at each
step. Here all starting points advance one level at a time: the live ones are compacted and their
next nodes prefetched, so loads overlap and hardly anything branches. Pieces of up to DENSE
characters go in a table by their last character; the rare longer ones go in linked lists.

Scores are integers, so a word's split does not depend on what precedes it. SentencePiece's float32
search finds the same split as long as its rounding errors stay below the word's margin: the least
lead, at any piece of the best path, of that piece over the next best that ends there.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint64 as u
from numpy.typing import NDArray

from corpusmill.encoders.unigram.exact import prepend
from corpusmill.encoders.unigram.model import (
    BASE,
    DENSE,
    NO_EDGE,
    NODE,
    NODE_BITS,
    PARENT,
    PIECE,
    RECENTRE,
    SYMBOL,
    TAG_BITS,
    WEIGHT,
    Model,
    Numbers,
)
from corpusmill.native.intrinsics import copy16, pick, prefetch
from corpusmill.native.jit import inline, step

CHARACTERS = 8192
LONGEST_WORD = 96  # In characters. A longer one seldom has a safe margin throughout.
_TAG = (1 << TAG_BITS) - 1
_NO_EDGES = np.full(DENSE, NO_EDGE, np.int32)
_NODE_AT = CHARACTERS.bit_length()
_BASE_AT, _POSITION, _NODES = _NODE_AT + NODE_BITS, (1 << _NODE_AT) - 1, (1 << NODE_BITS) - 1


class Lattice(NamedTuple):
    points: Numbers  # The words end to end, each with its leading space.
    symbols: Numbers
    live: NDArray[np.int64]  # Walkers: the last character reached, its node, and that node's base.
    weights: Numbers  # DENSE a character: of the pieces of each length that end with it,
    pieces: Numbers  # and their ids.
    newest_long: Numbers  # By character: the head of its list in `long`, or 0.
    long: Numbers  # Threes: a longer piece's node, its length, and the next entry.
    best: NDArray[np.int64]  # Before each character.
    choice: Numbers  # Threes by character: the best piece that ends with it, its length, and its lead.


def make_lattice() -> Lattice:
    def numbers(each: int) -> Numbers:
        return np.empty((CHARACTERS + 1) * each, np.int32)

    return Lattice(
        points=np.empty(CHARACTERS, np.int32),
        symbols=numbers(1),
        live=np.empty(CHARACTERS, np.int64),
        weights=numbers(DENSE),
        pieces=numbers(DENSE),
        newest_long=numbers(1),
        long=numbers(3 * LONGEST_WORD),
        best=np.zeros(CHARACTERS + 1, np.int64),
        choice=numbers(3),
    )


@step
def find_pieces(model: Model, lattice: Lattice, count: int) -> None:
    """Find every piece in `lattice.points[:count]`."""
    trie, symbols, live = model.trie, lattice.symbols, lattice.live
    for i in range(count):
        node = model.symbols[u(lattice.points[u(i)])] & SYMBOL
        symbols[u(i)], lattice.newest_long[u(i)] = node, 0
        copy16(lattice.weights, i * DENSE, _NO_EDGES, 0)
        lattice.weights[u(i * DENSE)] = trie[u(node * NODE + WEIGHT)]
        lattice.pieces[u(i * DENSE)] = trie[u(node * NODE + PIECE)]
        live[u(i)] = _walker(trie[u(node * NODE + BASE)], node, i)
    symbols[count] = 0

    length, used, alive = 1, 3, _advance(trie, symbols, live, count)
    while alive:
        length += 1
        for k in range(alive):
            walker = live[u(k)]
            node, end = walker >> _BASE_AT, walker & _POSITION
            found = trie[u(node * NODE + PARENT)] == (walker >> _NODE_AT) & _NODES
            piece = trie[u(node * NODE + PIECE)]
            if length <= DENSE:
                weight = trie[u(node * NODE + WEIGHT)]
                lattice.weights[u(end * DENSE + length - 1)] = pick(found, weight, NO_EDGE)
                lattice.pieces[u(end * DENSE + length - 1)] = piece
            elif found & (piece >= 0):
                long, head = lattice.long, lattice.newest_long[u(end)]
                long[u(used)], long[u(used + 1)], long[u(used + 2)] = node, length, head
                lattice.newest_long[u(end)], used = used, used + 3
            live[u(k)] = pick(found, _walker(trie[u(node * NODE + BASE)], node, end), 0)
        alive = _advance(trie, symbols, live, alive)


@inline
def _walker(base: int, node: int, position: int) -> int:
    return base << _BASE_AT | node << _NODE_AT | position


@inline
def _advance(trie: Numbers, symbols: Numbers, live: NDArray[np.int64], count: int) -> int:
    """Keep the walkers whose node has children, and turn each one's base into the child to try next."""
    alive = 0
    for k in range(count):
        walker = live[u(k)]
        live[u(alive)] = moved = walker + 1 + (symbols[u((walker & _POSITION) + 1)] << _BASE_AT)
        prefetch(trie, (moved >> _BASE_AT) * NODE)
        alive += walker >> _BASE_AT != 0
    return alive


@inline
def _ranked(a: int, b: int) -> tuple[int, int]:
    return pick(a > b, a, b), pick(a > b, b, a)


@step
def choose_pieces(model: Model, lattice: Lattice, count: int) -> None:
    """Viterbi. A sum's tag bits tell which piece made it, so comparing sums is all there is to do."""
    weights, long, choice = lattice.weights, lattice.long, lattice.choice
    back1 = back2 = back3 = back4 = lattice.best[0]
    for i in range(count):
        at = i * DENSE
        top, second = _ranked(back4 + weights[u(at + 3)], back3 + weights[u(at + 2)])
        top, loser = _ranked(top, back2 + weights[u(at + 1)])
        second = _ranked(second, loser)[0]
        top, loser = _ranked(top, back1 + weights[u(at)])
        second = _ranked(second, loser)[0]
        piece, length = lattice.pieces[u(at + (top & _TAG))], (top & _TAG) + 1
        entry = lattice.newest_long[u(i)]
        while entry:
            node, its_length, entry = long[u(entry)], long[u(entry + 1)], long[u(entry + 2)]
            score = lattice.best[u(i + 1 - its_length)] + model.trie[u(node * NODE + WEIGHT)]
            piece = pick(score > top, model.trie[u(node * NODE + PIECE)], piece)
            length = pick(score > top, its_length, length)
            top, loser = _ranked(top, score)
            second = _ranked(second, loser)[0]
        choice[u(3 * i)], choice[u(3 * i + 1)], choice[u(3 * i + 2)] = (
            piece,
            length,
            (top - second) >> TAG_BITS,
        )
        back4, back3, back2, back1 = back3, back2, back1, top & ~_TAG
        lattice.best[u(i + 1)] = back1


@inline
def trace_word(
    model: Model, lattice: Lattice, start: int, stop: int, ids: Numbers, at: int
) -> tuple[int, int]:
    """Write a word's ids so that they end before `ids[at]`.

    Returns where they begin, and the word's limit: its split holds while the running score's
    magnitude is below that. Each of the at most n additions on each of two paths errs by at most
    2**-24 of the magnitude, which grows by less than `largest` a piece, and must not reach RECENTRE.
    Fixed point adds half a unit a piece.
    """
    n = stop - start + 1
    margin = 1 << 30
    while stop > start:
        last = 3 * (stop - 1)
        at = prepend(model, lattice.choice[u(last)], lattice.points[u(stop - 1)], ids, at)
        margin = pick(lattice.choice[u(last + 2)] < margin, lattice.choice[u(last + 2)], margin)
        stop -= lattice.choice[u(last + 1)]
    magnitude = int((margin - n) * 2.0**23 / (n * model.scale))
    limit = pick(magnitude > RECENTRE, RECENTRE, magnitude) - n * model.largest
    return at, pick(limit > 0, limit, 0)
