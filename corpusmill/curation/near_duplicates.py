"""Finding near-duplicates among any number of documents by LSH, with a few bytes of memory for each.

Documents are decided in rank order. Each is compared, sketch against sketch, with the documents
that its buckets remember, and buckets remember only documents that stay. So nothing is dropped for a
shared band alone, or for resembling a document that was itself dropped, and no verdict depends on a
worse-ranked document. There are three steps.

1. Screen. The head is the best-ranked few thousand documents, whose buckets fit in the processor's cache. A page
   with a million duplicates, or boilerplate in a million documents, is likely to show among them. Every later
   document is screened against the head as its sketch is first read. A duplicate is then decided at once, and
   neither it nor a band whose bucket is already full has to be sorted on disk.
2. Link. The keys of all bands are sorted on disk, to link each document of a bucket to the next in rank. An entry
   is a key with its document's number below it. The key's highest bits choose the piece of the sort, so those
   that do not fit into 64 bits are not missed. A link is a place, which is a band of one document in its
   window, with the number of another document below it.
3. Decide, a window of documents at a time. What a bucket remembers is handed along its links, and a document
   that stays adds itself. Whatever is bound for a later window waits on disk as messages, which have the form
   of links. So memory holds no bucket for longer than a window, however many there are.

The inner loops have unsigned indexes, which spare Numba's check for negative ones.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy import uint64 as u64
from numpy.typing import NDArray

from corpusmill.arrow import distinct
from corpusmill.curation.letters import last_at_most
from corpusmill.curation.minhash import (
    BAND_BITS,
    KEY_BITS,
    Banding,
    Numbers,
    Sketches,
    SketchPage,
    SketchReader,
    band_key,
    choose_banding,
    count_differences,
    estimate_similarity,
    has_shingles,
)
from corpusmill.curation.spill import Bins, Spill, Spilled
from corpusmill.errors import DataError
from corpusmill.native.intrinsics import prefetch
from corpusmill.native.jit import inline, kernel

Map = Callable[[Callable[[int], None], Sequence[int]], Iterable[None]]
RUN_RECORDS = 1 << 15  # The records whose bands one thread makes at a time.
_MOST_RECORDS = 2**32 - 1
# A bucket remembers only the first few of its documents that stay. So boilerplate that a million
# documents share costs each a few comparisons, and their other bands still find their duplicates.
_REMEMBERED = 4
HEAD_RECORDS = 1 << 12
_SLOTS = 1 << 19  # Twice the most keys that the head can have.
_FILTER_WORDS = 1 << 15
_ROW_BITS = 16  # A slot holds a key, and below it a row of the head, counted from 1.
_WINDOW_RECORDS = 1 << 14
_MOST_WINDOWS = 512  # Each window reads from every earlier one, so past this number they grow instead.
_AHEAD = 32  # How many entries early a slot is asked for from memory.


class NearDuplicates(NamedTuple):
    """A row for each dropped document. Numbers count all records of all pages, from 0."""

    dropped: NDArray[np.uint32]  # Ascending.
    match: NDArray[np.uint32]  # The best-ranked document that stays and is confirmed as similar.
    similarity: NDArray[np.float32]  # As their sketches estimate it.


class _Matches(NamedTuple):
    """For every record, by its number."""

    match: NDArray[np.uint32]  # The number of the document that it duplicates, counted from 1; or 0.
    differences: NDArray[np.uint8]  # The bins in which their sketches differ.


def find_near_duplicates(
    pages: Sequence[SketchPage], similarity: float, scratch: Path, map: Map
) -> NearDuplicates:
    """The near-duplicates in these pages, which come best-ranked first. `map` may spread its work over threads."""
    reader, banding = SketchReader(pages), choose_banding(similarity)
    if reader.records > _MOST_RECORDS:
        raise DataError(
            f"Near-duplicates can be sought among {_MOST_RECORDS:,} records at most, and here are "
            f"{reader.records:,}. Compare fewer sources at a time."
        )
    scratch.mkdir(parents=True, exist_ok=True)
    verdicts = _Matches(np.zeros(reader.records, np.uint32), np.zeros(reader.records, np.uint8))
    _decide(reader, banding, verdicts, scratch, map)

    is_dropped = verdicts.match != 0
    match, differences = verdicts.match[is_dropped], verdicts.differences[is_dropped]
    del verdicts  # Where nearly all are dropped, the result would otherwise double the memory.
    match -= 1
    dropped = np.arange(reader.records, dtype=np.uint32)[is_dropped]
    return NearDuplicates(dropped, match, estimate_similarity(differences))


def _decide(reader: SketchReader, banding: Banding, verdicts: _Matches, scratch: Path, map: Map) -> None:
    def read(start: int, count: int) -> _SketchedDocuments:
        numbers = reader.taking_part(start, start + count)
        return _SketchedDocuments(numbers, reader.read(numbers), reader.are_protected(numbers))

    def make_bands(start: int) -> None:
        keys, owners = _screen(head, read(start, RUN_RECORDS), banding, verdicts)
        _add_entries(entries, keys, owners, shape, order=start)

    head = _decide_head(read(0, HEAD_RECORDS), banding, verdicts)
    shape = choose_shape(reader.records, banding.bands)
    windows = reader.records // shape.window + 1
    with closing(Spill(scratch, windows)) as links:
        with closing(Spill(scratch, 1 << shape.piece_bits)) as entries:
            list(map(make_bands, range(HEAD_RECORDS, reader.records, RUN_RECORDS)))
            list(map(lambda piece: _link_piece(entries, piece, shape, links), range(entries.bins)))
        with closing(Spill(scratch, windows)) as messages:
            _decide_windows(reader, links, messages, shape.window, banding, verdicts)


class _SketchedDocuments(NamedTuple):
    numbers: Numbers  # Ascending.
    sketches: Sketches
    protected: NDArray[np.bool_]


class _Head(NamedTuple):
    numbers: Numbers
    sketches: Sketches
    slots: NDArray[np.uint64]  # A hash table with an entry for each document that a bucket remembers.
    filter: NDArray[np.uint64]  # A Bloom filter, which spares most keys a look at the table.


def _decide_head(documents: _SketchedDocuments, banding: Banding, verdicts: _Matches) -> _Head:
    """Give the head's documents their verdicts, and remember those that stay."""
    head = _Head(documents.numbers, documents.sketches, np.zeros(_SLOTS, u64), np.zeros(_FILTER_WORDS, u64))
    _screen_documents(
        head, documents, banding, verdicts, True, np.empty(banding.bands, u64), np.empty(0, np.uint32)
    )
    return head


def _screen(
    head: _Head, documents: _SketchedDocuments, banding: Banding, verdicts: _Matches
) -> tuple[NDArray[np.uint64], NDArray[np.uint32]]:
    """Drop the head's near-duplicates. Returns the others' keys, and the number of each key's document."""
    keys = np.empty(len(documents.numbers) * banding.bands, u64)
    owners = np.empty(len(keys), np.uint32)
    count = _screen_documents(head, documents, banding, verdicts, False, keys, owners)
    return keys[:count], owners[:count]


@inline
def _filter_place(key: u64) -> tuple[u64, u64]:
    """A key's word of the filter, and its three bits there."""
    bits = u64(1) << (key >> u64(28) & u64(63)) | u64(1) << (key >> u64(34) & u64(63))
    return (key >> u64(BAND_BITS)) % u64(_FILTER_WORDS), bits | u64(1) << (key >> u64(40))


@inline
def _remember(head: _Head, key: u64, row: int) -> None:
    word, bits = _filter_place(key)
    head.filter[word] |= bits
    slot = (key >> u64(BAND_BITS)) % u64(_SLOTS)
    while head.slots[slot]:
        slot = (slot + u64(1)) % u64(_SLOTS)
    head.slots[slot] = key << u64(_ROW_BITS) | u64(row + 1)


@kernel
def _screen_documents(
    head: _Head,
    documents: _SketchedDocuments,
    banding: Banding,
    verdicts: _Matches,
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
                while head.slots[slot] and members < _REMEMBERED:
                    if head.slots[slot] >> u64(_ROW_BITS) == key:
                        members += 1
                        other = int(np.int64(head.slots[slot] % u64(1 << _ROW_BITS))) - 1
                        if other < best and not documents.protected[doc]:
                            differences = count_differences(row, head.sketches[other])
                            if differences <= banding.allowed:
                                best, verdicts.differences[number] = other, differences
                    slot = (slot + u64(1)) % u64(_SLOTS)
            keys[u64(end)] = key
            end += members < _REMEMBERED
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


def _add_entries(
    entries: Spill, keys: Spilled, owners: NDArray[np.uint32], shape: WorkShape, order: int
) -> None:
    """Store the keys of one run of documents. `keys` is overwritten."""
    pieces = np.empty(len(keys), np.uint16)
    _make_entries(keys, owners, shape, pieces)
    entries.add(keys, pieces, order)


def _link_piece(entries: Spill, piece: int, shape: WorkShape, links: Spill) -> None:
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
def _make_link(owner: int, band: int, other: int, window: int) -> u64:
    return u64((owner % window) << BAND_BITS | band) << u64(32) | u64(other)


@inline
def _read_link(link: u64) -> tuple[int, int, int]:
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
            entries[count] = _make_link(owner, band, _signed(entry & number_mask), shape.window)
            windows[count] = owner // shape.window
            count += 1
        table[slot] = entry
    return count


class _Window(NamedTuple):
    """By document within the window, then by band. Deciding a document clears its part again."""

    following: NDArray[np.uint32]  # The next document of the bucket, or 0.
    counts: NDArray[np.uint8]  # How many documents the bucket remembers.
    remembered: NDArray[np.uint32]  # Their numbers.
    linked: NDArray[np.bool_]  # By document alone: whether it is in a bucket with another.


def _decide_windows(
    reader: SketchReader, links: Spill, messages: Spill, size: int, banding: Banding, verdicts: _Matches
) -> None:
    places = size, banding.bands
    window = _Window(
        np.zeros(places, np.uint32),
        np.zeros(places, np.uint8),
        np.zeros((*places, _REMEMBERED), np.uint32),
        np.zeros(size, np.bool_),
    )
    for index in range(links.bins):
        start, own_links, received = index * size, links.read(index), messages.read(index)
        if not len(own_links) and not len(received):
            continue
        _open(window, start, own_links, received)
        earlier = distinct(received.astype(np.uint32)).astype(np.int64)
        numbers = np.concatenate([earlier, np.flatnonzero(window.linked) + start])
        documents = _SketchedDocuments(numbers, reader.read(numbers), reader.are_protected(numbers))
        sent = np.empty(len(own_links) * _REMEMBERED, np.uint64)
        targets = np.empty(len(sent), np.uint16)
        count = _decide_window(window, start, documents, len(earlier), banding, verdicts, sent, targets)
        messages.add(sent[:count], targets[:count])


@kernel
def _open(window: _Window, start: int, links: Spilled, messages: Spilled) -> None:
    for k in range(len(links)):
        doc, band, following = _read_link(links[k])
        window.following[u64(doc), u64(band)], window.linked[u64(doc)] = following, True
        if following - start < len(window.linked):
            window.linked[u64(following - start)] = True
    for k in range(len(messages)):
        doc, band, number = _read_link(messages[k])
        window.remembered[doc, band, window.counts[doc, band]] = number
        window.counts[doc, band] += 1
        window.linked[doc] = True


@inline
def _confirm(
    window: _Window, doc: int, documents: _SketchedDocuments, row: int, banding: Banding, verdicts: _Matches
) -> bool:
    """Compare a document with all that its buckets remember, and note the best-ranked that it duplicates."""
    number = documents.numbers[row]
    best = compared = number
    for band in range(banding.bands):
        for k in range(window.counts[u64(doc), u64(band)]):
            other = window.remembered[u64(doc), u64(band), u64(k)]
            if other < best and other != compared:
                compared = other
                theirs = documents.sketches[last_at_most(documents.numbers, other)]
                differences = count_differences(documents.sketches[row], theirs)
                if differences <= banding.allowed:
                    best = other
                    verdicts.match[number], verdicts.differences[number] = other + 1, differences
    return bool(best != number)


@kernel
def _decide_window(
    window: _Window,
    start: int,
    documents: _SketchedDocuments,
    first_row: int,
    banding: Banding,
    verdicts: _Matches,
    messages: Spilled,
    targets: Bins,
) -> int:
    size, sent = len(window.linked), 0
    for row in range(first_row, len(documents.numbers)):
        number = documents.numbers[row]
        doc = number - start
        stays = documents.protected[row] or not _confirm(window, doc, documents, row, banding, verdicts)
        for band in range(banding.bands):
            following, count = window.following[u64(doc), u64(band)], window.counts[u64(doc), u64(band)]
            window.following[u64(doc), u64(band)] = window.counts[u64(doc), u64(band)] = 0
            if not following:
                continue
            if stays and count < _REMEMBERED:
                window.remembered[u64(doc), u64(band), u64(count)], count = number, count + 1
            if following - start < size:
                # A document has one predecessor in each band, so its entry can be overwritten whole.
                window.counts[u64(following - start), u64(band)] = count
                for k in range(_REMEMBERED):
                    window.remembered[u64(following - start), u64(band), k] = window.remembered[
                        u64(doc), u64(band), k
                    ]
            else:
                for k in range(count):
                    messages[sent] = _make_link(following, band, window.remembered[doc, band, k], size)
                    targets[sent], sent = following // size, sent + 1
        window.linked[doc] = False
    return sent
