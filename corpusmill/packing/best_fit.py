"""Best-fit-decreasing bin packing (Ding et al. 2024, "Fewer Truncations Improve Language Modeling").

Open blocks are kept in one stack for each amount of room. A bit for each stack, and a bit for each
word of those bits, find the tightest fit in a few steps however many blocks there are.
"""

import numpy as np
from numpy.typing import NDArray

from corpusmill.native.intrinsics import trailing_zeros
from corpusmill.native.jit import inline, kernel

Numbers = NDArray[np.int64]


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
