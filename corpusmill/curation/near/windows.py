"""Deciding linked documents in rank order, a window at a time.

What a bucket remembers is handed along its links, from each document to the next, and a document
that stays adds itself. Whatever is bound for a later window waits on disk as messages, which have
the form of links. So memory holds no bucket for longer than a window, however many there are.

The inner loops have unsigned indexes, which spare Numba's check for negative ones.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint64 as u64
from numpy.typing import NDArray

from corpusmill.arrow import distinct
from corpusmill.curation.near.bands import REMEMBERED, Banding
from corpusmill.curation.near.head import Matches, SketchedDocuments
from corpusmill.curation.near.links import make_link, read_link
from corpusmill.curation.near.pages import SketchReader
from corpusmill.curation.near.sketches import count_differences
from corpusmill.curation.sorted_arrays import last_at_most
from corpusmill.curation.spill import Bins, Spill, Spilled
from corpusmill.native.jit import inline, kernel


class _Window(NamedTuple):
    """By document within the window, then by band. Deciding a document clears its part again."""

    following: NDArray[np.uint32]  # The next document of the bucket, or 0.
    counts: NDArray[np.uint8]  # How many documents the bucket remembers.
    remembered: NDArray[np.uint32]  # Their numbers.
    linked: NDArray[np.bool_]  # By document alone: whether it is in a bucket with another.


def decide_windows(
    reader: SketchReader, links: Spill, messages: Spill, size: int, banding: Banding, verdicts: Matches
) -> None:
    places = size, banding.bands
    window = _Window(
        np.zeros(places, np.uint32),
        np.zeros(places, np.uint8),
        np.zeros((*places, REMEMBERED), np.uint32),
        np.zeros(size, np.bool_),
    )
    for index in range(links.bins):
        start, own_links, received = index * size, links.read(index), messages.read(index)
        if not len(own_links) and not len(received):
            continue
        _open(window, start, own_links, received)
        earlier = distinct(received.astype(np.uint32)).astype(np.int64)
        numbers = np.concatenate([earlier, np.flatnonzero(window.linked) + start])
        documents = SketchedDocuments(numbers, reader.read(numbers), reader.are_protected(numbers))
        sent = np.empty(len(own_links) * REMEMBERED, np.uint64)
        targets = np.empty(len(sent), np.uint16)
        count = _decide(window, start, documents, len(earlier), banding, verdicts, sent, targets)
        messages.add(sent[:count], targets[:count])


@kernel
def _open(window: _Window, start: int, links: Spilled, messages: Spilled) -> None:
    for k in range(len(links)):
        doc, band, following = read_link(links[k])
        window.following[u64(doc), u64(band)], window.linked[u64(doc)] = following, True
        if following - start < len(window.linked):
            window.linked[u64(following - start)] = True
    for k in range(len(messages)):
        doc, band, number = read_link(messages[k])
        window.remembered[doc, band, window.counts[doc, band]] = number
        window.counts[doc, band] += 1
        window.linked[doc] = True


@inline
def _confirm(
    window: _Window, doc: int, documents: SketchedDocuments, row: int, banding: Banding, verdicts: Matches
) -> bool:
    """Compare a document with all that its buckets remember, and note the best-ranked that it copies."""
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
def _decide(
    window: _Window,
    start: int,
    documents: SketchedDocuments,
    first_row: int,
    banding: Banding,
    verdicts: Matches,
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
            if stays and count < REMEMBERED:
                window.remembered[u64(doc), u64(band), u64(count)], count = number, count + 1
            if following - start < size:
                # A document has one predecessor in each band, so its entry can be overwritten whole.
                window.counts[u64(following - start), u64(band)] = count
                for k in range(REMEMBERED):
                    window.remembered[u64(following - start), u64(band), k] = window.remembered[
                        u64(doc), u64(band), k
                    ]
            else:
                for k in range(count):
                    messages[sent] = make_link(following, band, window.remembered[doc, band, k], size)
                    targets[sent], sent = following // size, sent + 1
        window.linked[doc] = False
    return sent
