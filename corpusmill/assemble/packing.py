"""Packing documents into blocks of a fixed length, as arithmetic on their lengths.

Best fit is best-fit-decreasing bin packing (Ding et al. 2024, "Fewer Truncations Improve Language Modeling").
Open blocks are kept in one stack for each amount of room. A bit for each stack, and a bit for each
word of those bits, find the tightest fit in a few steps however many blocks there are.
"""

import numpy as np

from corpusmill.assemble.order import (
    Integers,
    Layout,
    Numbers,
    Order,
    compact_arange,
    downcast,
    int_type_for,
    shuffled,
)
from corpusmill.native.intrinsics import trailing_zeros
from corpusmill.native.jit import inline, kernel
from corpusmill.settings.model import Packing
from corpusmill.store.tables import PADDING


def lay_out(order: Order, packing: Packing, seed: int | None) -> Layout:
    """A whole token file. The seed shuffles best-fit blocks, of which those of short documents would come first."""
    seq_len = packing.seq_len
    if packing.pack == "best-fit" and seq_len:
        return _in_best_fit_blocks(order, seq_len, seed)
    layout = end_to_end(order, 0, seq_len)
    if not seq_len or not (room := -int(order.lengths.sum()) % seq_len):
        return layout
    padding = zip((*order, layout.numbers), (0, room, False, PADDING), strict=True)
    documents, lengths, is_truncated, numbers = (
        np.append(its, its.dtype.type(last)) for its, last in padding
    )
    return Layout(documents, lengths, is_truncated, numbers, _zeros(len(numbers)), layout.documents_cut)


def end_to_end(order: Order, position: int, seq_len: int | None) -> Layout:
    """Whole documents from this position in a file on, without padding."""
    count, cut = len(order.lengths), 0
    if seq_len:
        ends = position + np.cumsum(order.lengths)
        cut = int(np.count_nonzero((ends - order.lengths) // seq_len != (ends - 1) // seq_len))
    return Layout(*order, compact_arange(count), _zeros(count), cut)


def _zeros(count: int) -> Integers:
    """They take no memory."""
    return np.broadcast_to(np.int32(0), count)


def _in_best_fit_blocks(order: Order, seq_len: int, seed: int | None) -> Layout:
    """Cut long documents into full blocks and a last piece, and pack the last pieces by best fit.

    A packed block comes right after the full blocks of its documents, so that a document's pieces
    stay near each other and in order. Unshuffled, packed blocks go in the order of their first document.
    """
    lengths = order.lengths
    arrival, block = _by_block(lengths, seq_len, seed)
    ends = downcast(np.flatnonzero(np.diff(block, append=block.dtype.type(-1))) + 1)
    del block
    doc, skipped, length = _segments(lengths[arrival], ends, seq_len)
    owners = arrival[doc]
    del arrival
    is_truncated = order.is_truncated[owners]
    cut = np.flatnonzero(is_truncated)
    is_truncated[cut] = skipped[cut] + length[cut] == lengths[owners[cut]]
    documents_cut = int(np.count_nonzero(lengths > seq_len))
    return Layout(order.documents[owners], length, is_truncated, doc, skipped, documents_cut)


def _by_block(lengths: Integers, seq_len: int, seed: int | None) -> tuple[Integers, Integers]:
    """The documents in the order of their last pieces, and the block of each of those pieces."""
    count = len(lengths)
    arrival = compact_arange(count) if seed is None else shuffled(count, seed)
    block = best_fit((lengths[arrival] - 1) % seq_len + 1, seq_len=seq_len)
    blocks = int(block.max(initial=-1)) + 1
    if seed is None:
        first = np.empty(blocks, arrival.dtype)
        first[block[::-1]] = arrival[::-1]
        block = downcast(np.argsort(np.argsort(first)))[block]
    else:
        block = shuffled(blocks, seed + 1)[block]
    # Within a block, documents with full blocks come first, and so are also the first to be numbered.
    keys = block.astype(np.int64)
    keys *= 2
    keys += (lengths <= seq_len)[arrival]
    keys *= count
    keys += compact_arange(count)
    keys.sort()
    keys %= max(count, 1)
    return arrival[keys], block[keys]


def _segments(lengths: Integers, ends: Integers, seq_len: int) -> tuple[Integers, Integers, Integers]:
    """Each segment's document, skipped tokens and length. `ends` parts the documents by their packed block."""
    dtype = int_type_for(max(len(lengths), seq_len, int(lengths.max(initial=0))))
    most = len(lengths) + int(lengths.sum()) // seq_len + len(ends)
    doc, skipped, length = (np.empty(most, dtype) for _ in range(3))
    count = _cut(lengths, ends, seq_len, doc, skipped, length)
    return doc[:count], skipped[:count], length[:count]


@kernel
def _cut(
    lengths: Integers, ends: Integers, seq_len: int, doc: Integers, skipped: Integers, length: Integers
) -> int:
    """For each packed block: the full blocks of its documents, then their last pieces, then any padding."""
    at = first = 0
    for stop in ends:
        for number in range(first, stop):
            for piece in range((lengths[number] - 1) // seq_len):
                doc[at], skipped[at], length[at] = number, piece * seq_len, seq_len
                at += 1
        room = seq_len
        for number in range(first, stop):
            rest = (lengths[number] - 1) % seq_len + 1
            doc[at], skipped[at], length[at] = number, lengths[number] - rest, rest
            at, room = at + 1, room - rest
        if room:
            doc[at], skipped[at], length[at] = PADDING, 0, room
            at += 1
        first = stop
    return at


def best_fit(lengths: Integers, *, seq_len: int) -> Integers:
    """The block of each length (1 to `seq_len`), with blocks numbered as they are opened."""
    if len(lengths) and not 1 <= lengths.min() <= lengths.max() <= seq_len:
        raise ValueError("every length must fit a block")
    # NumPy sorts 16-bit keys by radix, ten times faster than wider ones.
    keys = (seq_len - lengths).astype(np.min_scalar_type(seq_len))
    longest_first = downcast(np.argsort(keys, kind="stable"))
    placed = np.empty_like(longest_first)
    _place(
        downcast(lengths[longest_first]),
        seq_len,
        np.full(seq_len + 1, -1, np.int64),
        np.empty_like(placed),
        np.zeros(seq_len // 64 + 2, np.int64),
        np.zeros(seq_len // 4096 + 2, np.int64),
        placed,
    )
    blocks = np.empty_like(placed)
    blocks[longest_first] = placed
    return blocks


@inline
def _tightest(rooms: Numbers, words: Numbers, length: int) -> int:
    """The least room of at least `length` that an open block has, or -1."""
    word = length >> 6
    bits = rooms[word] & (-1 << (length & 63))
    if bits == 0:
        group = (word + 1) >> 6
        later = words[group] & (-1 << ((word + 1) & 63))
        while later == 0:
            group += 1
            if group == len(words):
                return -1
            later = words[group]
        word = (group << 6) + trailing_zeros(later)
        bits = rooms[word]
    room: int = (word << 6) + trailing_zeros(bits)
    return room


@kernel
def _place(
    lengths: Integers,
    seq_len: int,
    top: Numbers,
    below: Integers,
    rooms: Numbers,
    words: Numbers,
    out: Integers,
) -> None:
    opened = 0
    for i in range(len(lengths)):
        room = _tightest(rooms, words, lengths[i])
        if room < 0:
            block, room = opened, seq_len
            opened += 1
        else:
            block = top[room]
            top[room] = below[block]
            if top[room] < 0:
                rooms[room >> 6] &= ~(1 << (room & 63))
                if rooms[room >> 6] == 0:
                    words[room >> 12] &= ~(1 << ((room >> 6) & 63))
        out[i] = block
        room -= lengths[i]
        below[block], top[room] = top[room], block
        rooms[room >> 6] |= 1 << (room & 63)
        words[room >> 12] |= 1 << ((room >> 6) & 63)
