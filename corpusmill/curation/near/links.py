"""Sorting the keys of all bands on disk, to link each document of a bucket to the next one in rank.

An entry is a key with its document's number below it. The key's highest bits choose the piece of the
sort, so those that do not fit into 64 bits are not missed. A link is a place, which is a band of
one document in its window, with the number of another document below it.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint64 as u64
from numpy.typing import NDArray

from corpusmill.curation.near.bands import BAND_BITS, KEY_BITS
from corpusmill.curation.spill import Bins, Spill, Spilled
from corpusmill.native.intrinsics import prefetch
from corpusmill.native.jit import inline, kernel

_WINDOW_RECORDS = 1 << 14
_MOST_WINDOWS = 512  # Each window reads from every earlier one, so past this number they grow instead.
_AHEAD = 32  # How many entries early a slot is asked for from memory.


class WorkShape(NamedTuple):
    """How the work is cut up. No verdict depends on it."""

    number_bits: int
    piece_bits: int
    portion: int  # The entries of a piece that are linked at a time: all, unless a crowded bucket swells it.
    window: int  # The records that are decided at a time.


def choose_shape(records: int, bands: int) -> WorkShape:
    """A piece holds the entries of up to 32,768 documents, until there would be too many to read well."""
    number_bits = records.bit_length()
    piece_bits = max(min(number_bits - 15, 10), KEY_BITS + number_bits - 64, 2)
    portion = (records * bands >> piece_bits) * 5 // 4 + 1
    return WorkShape(number_bits, piece_bits, portion, max(_WINDOW_RECORDS, records // _MOST_WINDOWS + 1))


def add_entries(
    entries: Spill, keys: Spilled, owners: NDArray[np.uint32], shape: WorkShape, order: int
) -> None:
    """Store the keys of one run of documents. `keys` is overwritten."""
    pieces = np.empty(len(keys), np.uint16)
    _make_entries(keys, owners, shape, pieces)
    entries.add(keys, pieces, order)


def link_piece(entries: Spill, piece: int, shape: WorkShape, links: Spill) -> None:
    """Link the documents of each bucket in one piece."""
    table = np.empty(0, u64)  # A hash table of each bucket's last entry so far.
    for portion in entries.portions(piece, shape.portion):
        ranked = np.concatenate([table[table != 0], portion]) if len(table) else portion
        table = np.zeros(2 << len(ranked).bit_length(), u64)
        windows = np.empty(len(ranked), np.uint16)
        count = _link(ranked, shape, table, windows)
        links.add(ranked[:count], windows[:count])


@inline
def _signed(value: u64) -> int:
    return int(np.int64(value))


@inline
def make_link(owner: int, band: int, other: int, window: int) -> u64:
    return u64((owner % window) << BAND_BITS | band) << u64(32) | u64(other)


@inline
def read_link(link: u64) -> tuple[int, int, int]:
    """The document within its window, the band, and the other document."""
    place = _signed(link >> u64(32))
    return place >> BAND_BITS, place % (1 << BAND_BITS), _signed(link & u64(0xFFFFFFFF))


@kernel
def _make_entries(keys: Spilled, owners: NDArray[np.uint32], shape: WorkShape, pieces: Bins) -> None:
    for k in range(len(keys)):
        pieces[k] = keys[k] >> u64(KEY_BITS - shape.piece_bits)
        keys[k] = keys[k] << u64(shape.number_bits) | u64(owners[k])


@kernel
def _link(entries: Spilled, shape: WorkShape, table: Spilled, windows: Bins) -> int:
    """Overwrite the first entries with links. Entries come in rank order, and none is 0."""
    bits, last_slot = u64(shape.number_bits), u64(len(table) - 1)
    number_mask, hash_shift = (u64(1) << bits) - u64(1), bits + u64(BAND_BITS)
    count = 0
    for k in range(len(entries)):
        prefetch(table, entries[min(k + _AHEAD, len(entries) - 1)] >> hash_shift & last_slot)
        entry = entries[k]
        slot = entry >> hash_shift & last_slot
        while table[slot] and (table[slot] ^ entry) >> bits:
            slot = (slot + u64(1)) & last_slot
        if table[slot]:
            owner, band = _signed(table[slot] & number_mask), _signed(entry >> bits) % (1 << BAND_BITS)
            entries[count] = make_link(owner, band, _signed(entry & number_mask), shape.window)
            windows[count] = owner // shape.window
            count += 1
        table[slot] = entry
    return count
