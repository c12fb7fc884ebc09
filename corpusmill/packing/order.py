"""The order of one side's documents, and their fixed-length blocks."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill.packing.best_fit import best_fit
from corpusmill.packing.segments import SEGMENT, Numbers, Segments, padding
from corpusmill.store.tables import PADDING


class Placements(NamedTuple):
    """Documents in best-fit blocks: an entry for each piece of one, and for each padding, in file order."""

    arrival: Numbers  # Its document's place among those that were given. Padding has that of any.
    doc: Numbers  # Its document's number in the file, or PADDING.
    skipped: Numbers  # The tokens of its document that come before it.
    length: Numbers


def scramble(values: NDArray[np.uint64], seed: int) -> NDArray[np.uint64]:
    """SplitMix64's output function of `value + (seed + 1) * 0x9E3779B97F4A7C15`.

    Stored splits and orders rest on this formula, so it can never change.
    """
    z: NDArray[np.uint64] = values + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    z ^= z >> np.uint64(31)
    return z


def shuffled(count: int, seed: int) -> NDArray[np.intp]:
    """A permutation that no release of NumPy can change."""
    return np.argsort(scramble(np.arange(count, dtype=np.uint64), seed))


def last_padding(tokens: int, seq_len: int | None) -> Segments:
    """What fills the last block of so many tokens: one segment, or none."""
    return padding([-tokens % seq_len] if seq_len and tokens % seq_len else [])


def count_cut(lengths: NDArray[np.signedinteger[Any]], first: int, seq_len: int | None) -> int:
    """How many of these documents, laid end to end from `first`, lie in more than one block."""
    if not seq_len:
        return 0
    ends = first + np.cumsum(lengths)
    return int(np.count_nonzero((ends - lengths) // seq_len != (ends - 1) // seq_len))


def in_shuffled_order(documents: Segments, seq_len: int | None, seed: int) -> Segments:
    """The documents shuffled and numbered, and the padding of the last block."""
    tail = last_padding(int(documents["length"].sum()), seq_len)
    segments = np.empty(len(documents) + len(tail), SEGMENT)
    body = segments[: len(documents)]
    np.take(documents, shuffled(len(documents), seed), out=body, mode="clip")
    body["doc"], segments[len(documents) :] = np.arange(len(documents)), tail
    return segments


def in_best_fit_blocks(documents: Segments, seq_len: int, seed: int | None) -> Segments:
    pieces = best_fit_pieces(documents["length"], seq_len, seed)
    segments = np.take(documents, pieces.arrival)
    segments["start"] += pieces.skipped - (segments["bos"] & (pieces.skipped > 0))
    segments["bos"] &= pieces.skipped == 0
    segments["text_bytes"] *= pieces.skipped == 0
    segments["eos"] &= pieces.skipped + pieces.length == segments["length"]
    segments["doc"], segments["length"] = pieces.doc, pieces.length
    is_padding = pieces.doc == PADDING
    segments[is_padding] = padding(pieces.length[is_padding])
    return segments


def best_fit_pieces(lengths: Numbers, seq_len: int, seed: int | None) -> Placements:
    """Cut long documents into full blocks and a last piece, and pack the last pieces by best fit.

    A packed block comes right after the full blocks of its documents, so that a document's pieces
    stay near each other and in order. Unshuffled, packed blocks go in the order of their first document.
    """
    count = len(lengths)
    arrival = np.arange(count) if seed is None else shuffled(count, seed)
    full, rest = np.divmod(lengths[arrival] - 1, seq_len)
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
    order = np.argsort((block * 2 + (full == 0)) * count + np.arange(count))
    arrival, full, rest, block = arrival[order], full[order], rest[order], block[order]
    del order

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

    doc, skipped, length = (np.zeros(count + len(owner) + len(pad_at), np.int64) for _ in range(3))
    doc[last_at], doc[full_at], doc[pad_at] = np.arange(count), owner, PADDING
    skipped[last_at], skipped[full_at] = full * seq_len, piece * seq_len
    length[last_at], length[full_at], length[pad_at] = rest, seq_len, room[room > 0]
    return Placements(arrival[doc], doc, skipped, length)
