"""The head: the best-ranked few thousand documents, whose buckets fit in the processor's cache.

A page with a million copies, or boilerplate in a million documents, is likely to show among them.
Every later document is screened against the head as its sketch is first read. A copy is then decided
at once, and neither it nor a band whose bucket is already full has to be sorted on disk.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint64 as u64
from numpy.typing import NDArray

from corpusmill.curation.near.bands import BAND_BITS, REMEMBERED, Banding, band_key
from corpusmill.curation.near.pages import Numbers
from corpusmill.curation.near.sketches import Sketches, count_differences, has_shingles
from corpusmill.native.jit import inline, kernel

HEAD_RECORDS = 1 << 12
_SLOTS = 1 << 19  # Twice the most keys that the head can have.
_FILTER_WORDS = 1 << 15
_ROW_BITS = 16  # A slot holds a key, and below it a row of the head, counted from 1.


class Matches(NamedTuple):
    """For every record, by its number."""

    match: NDArray[np.uint32]  # The number of the document that it copies, counted from 1; or 0.
    differences: NDArray[np.uint8]  # The bins in which their sketches differ.


class SketchedDocuments(NamedTuple):
    numbers: Numbers  # Ascending.
    sketches: Sketches
    protected: NDArray[np.bool_]


class Head(NamedTuple):
    numbers: Numbers
    sketches: Sketches
    slots: NDArray[np.uint64]  # A hash table with an entry for each document that a bucket remembers.
    filter: NDArray[np.uint64]  # A Bloom filter, which spares most keys a look at the table.


def decide_head(documents: SketchedDocuments, banding: Banding, verdicts: Matches) -> Head:
    """Give the head's documents their verdicts, and remember those that stay."""
    head = Head(documents.numbers, documents.sketches, np.zeros(_SLOTS, u64), np.zeros(_FILTER_WORDS, u64))
    _screen(head, documents, banding, verdicts, True, np.empty(banding.bands, u64), np.empty(0, np.uint32))
    return head


def screen(
    head: Head, documents: SketchedDocuments, banding: Banding, verdicts: Matches
) -> tuple[NDArray[np.uint64], NDArray[np.uint32]]:
    """Drop the copies of the head. Returns the others' keys, and the number of each key's document."""
    keys = np.empty(len(documents.numbers) * banding.bands, u64)
    owners = np.empty(len(keys), np.uint32)
    count = _screen(head, documents, banding, verdicts, False, keys, owners)
    return keys[:count], owners[:count]


@inline
def _filter_place(key: u64) -> tuple[u64, u64]:
    """A key's word of the filter, and its three bits there."""
    bits = u64(1) << (key >> u64(28) & u64(63)) | u64(1) << (key >> u64(34) & u64(63))
    return (key >> u64(BAND_BITS)) % u64(_FILTER_WORDS), bits | u64(1) << (key >> u64(40))


@inline
def _remember(head: Head, key: u64, row: int) -> None:
    word, bits = _filter_place(key)
    head.filter[word] |= bits
    slot = (key >> u64(BAND_BITS)) % u64(_SLOTS)
    while head.slots[slot]:
        slot = (slot + u64(1)) % u64(_SLOTS)
    head.slots[slot] = key << u64(_ROW_BITS) | u64(row + 1)


@kernel
def _screen(
    head: Head,
    documents: SketchedDocuments,
    banding: Banding,
    verdicts: Matches,
    in_head: bool,
    keys: NDArray[np.uint64],
    owners: NDArray[np.uint32],
) -> int:
    count, nobody = 0, len(head.numbers)
    for doc in range(len(documents.numbers)):
        row, number = documents.sketches[doc], documents.numbers[doc]
        if not has_shingles(row):
            continue
        best, end = nobody, count
        for band in range(banding.bands):
            key, members = band_key(row, band, banding.width), 0
            word, bits = _filter_place(key)
            if head.filter[word] & bits == bits:
                slot = (key >> u64(BAND_BITS)) % u64(_SLOTS)
                while head.slots[slot] and members < REMEMBERED:
                    if head.slots[slot] >> u64(_ROW_BITS) == key:
                        members += 1
                        other = int(np.int64(head.slots[slot] % u64(1 << _ROW_BITS))) - 1
                        if other < best and not documents.protected[doc]:
                            differences = count_differences(row, head.sketches[other])
                            if differences <= banding.allowed:
                                best, verdicts.differences[number] = other, differences
                    slot = (slot + u64(1)) % u64(_SLOTS)
            keys[u64(end)] = key
            end += members < REMEMBERED
        if best != nobody:
            verdicts.match[number] = head.numbers[best] + 1
        elif in_head:
            for k in range(end):
                _remember(head, keys[k], doc)
        else:
            for k in range(count, end):
                owners[u64(k)] = number
            count = end
    return count
