"""Packing documents into blocks of a fixed length, as arithmetic on their lengths.

Best fit is best-fit-decreasing bin packing (Ding et al. 2024, "Fewer Truncations Improve Language Modeling").
Open blocks are kept in one stack for each amount of room. A bit for each stack, and a bit for each
word of those bits, find the tightest fit in a few steps however many blocks there are.
"""

import numpy as np
from numpy.typing import NDArray

from corpusmill.assemble.order import Integers, Layout, Numbers, Order, compact_arange, int_type_for, shuffled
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
    count, lengths = len(order.lengths), order.lengths
    arrival = np.arange(count) if seed is None else shuffled(count, seed)
    full, rest = np.divmod(lengths[arrival].astype(np.int64) - 1, seq_len)
    rest += 1
    block = best_fit(rest, seq_len=seq_len)
    blocks = int(block.max(initial=-1)) + 1
    if seed is None:
        first = np.empty(blocks, np.int64)
        first[block[::-1]] = np.arange(count)[::-1]
        block = np.argsort(np.argsort(first))[block]
    else:
        block = shuffled(blocks, seed + 1)[block]
    # Within a block, documents with full blocks come first, and so are also the first to be numbered.
    by_block = np.argsort((block * 2 + (full == 0)) * count + np.arange(count))
    arrival, full, rest, block = arrival[by_block], full[by_block], rest[by_block], block[by_block]
    del by_block

    room = seq_len - np.bincount(block, rest, blocks).astype(np.int64)
    members = np.bincount(block, minlength=blocks)
    leading = np.bincount(block, full, blocks).astype(np.int64)
    pads: NDArray[np.int64] = np.cumsum(room > 0)
    pads_before = pads - (room > 0)
    last_at = np.arange(count) + (np.cumsum(leading) + pads_before)[block]
    owner = np.repeat(np.arange(count), full)  # The document that each full block comes from.
    piece = np.arange(len(owner)) - (np.cumsum(full) - full)[owner]  # Its number in that document.
    full_at = np.arange(len(owner)) + (np.cumsum(members) - members + pads_before)[block[owner]]
    pad_at = (np.cumsum(members + leading) + pads - 1)[room > 0]

    dtype = int_type_for(max(count, seq_len, int(lengths.max(initial=0))))
    doc, skipped, length = (np.zeros(count + len(owner) + len(pad_at), dtype) for _ in range(3))
    doc[last_at], doc[full_at], doc[pad_at] = np.arange(count), owner, PADDING
    skipped[last_at], skipped[full_at] = full * seq_len, piece * seq_len
    length[last_at], length[full_at], length[pad_at] = rest, seq_len, room[room > 0]
    pieces = order.take(arrival[doc])
    is_truncated = pieces.is_truncated & (skipped + length == pieces.lengths)
    return Layout(
        pieces.documents, length, is_truncated, doc, skipped, int(np.count_nonzero(lengths > seq_len))
    )


def best_fit(lengths: Numbers, *, seq_len: int) -> Numbers:
    """The block of each length (1 to `seq_len`), with blocks numbered as they are opened."""
    if len(lengths) and not 1 <= lengths.min() <= lengths.max() <= seq_len:
        raise ValueError("every length must fit a block")
    # NumPy sorts 16-bit keys by radix, ten times faster than wider ones.
    longest_first = np.argsort((seq_len - lengths).astype(np.min_scalar_type(seq_len)), kind="stable")
    placed = np.empty(len(lengths), np.int64)
    _place(
        lengths[longest_first].astype(np.int64, copy=False),
        seq_len,
        np.full(seq_len + 1, -1, np.int64),
        np.empty(len(lengths), np.int64),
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
    lengths: Numbers, seq_len: int, top: Numbers, below: Numbers, rooms: Numbers, words: Numbers, out: Numbers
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
