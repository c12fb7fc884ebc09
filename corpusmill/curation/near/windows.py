"""Deciding linked documents in rank order, a window at a time.

What a bucket remembers is handed along its links, from each document to the next, and a document
that stays adds itself. Whatever is bound for a later window waits on disk as messages, which have
the form of links. So memory holds no bucket for longer than a window, however many there are.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill.curation.near.bands import REMEMBERED, Banding
from corpusmill.curation.near.head import Documents, Verdicts
from corpusmill.curation.near.links import make_link, read_link
from corpusmill.curation.near.pages import Numbers, SketchReader
from corpusmill.curation.near.sketches import count_differences
from corpusmill.curation.near.spill import Bins, Records, Spill
from corpusmill.curation.sorted_arrays import last_at_most
from corpusmill.native.jit import inline, kernel


class _Window(NamedTuple):
    """By document within the window, then by band. Deciding a document clears its part again."""

    following: NDArray[np.uint32]  # The next document of the bucket, or 0.
    counts: NDArray[np.uint8]  # How many documents the bucket remembers.
    remembered: NDArray[np.uint32]  # Their numbers.
    linked: NDArray[np.bool_]  # By document alone: whether it is in a bucket with another.


def decide_windows(
    reader: SketchReader, links: Spill, messages: Spill, size: int, banding: Banding, verdicts: Verdicts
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
        earlier = _distinct(received.astype(np.uint32))
        numbers = np.concatenate([earlier, np.flatnonzero(window.linked) + start])
        documents = Documents(numbers, reader.read(numbers), reader.are_protected(numbers))
        sent = np.empty(len(own_links) * REMEMBERED, np.uint64)
        targets = np.empty(len(sent), np.uint16)
        count = _decide(window, start, documents, len(earlier), banding, verdicts, sent, targets)
        messages.add(sent[:count], targets[:count])


def _distinct(numbers: NDArray[np.uint32]) -> Numbers:
    """As `np.unique`, which takes several times as long."""
    numbers.sort()
    return np.concatenate([numbers[:1], numbers[1:][numbers[1:] != numbers[:-1]]]).astype(np.int64)


@inline
def _deliver(window: _Window, doc: int, band: int, number: int) -> None:
    window.remembered[doc, band, window.counts[doc, band]] = number
    window.counts[doc, band] += 1


@kernel
def _open(window: _Window, start: int, links: Records, messages: Records) -> None:
    for k in range(len(links)):
        doc, band, following = read_link(links[k])
        window.following[doc, band], window.linked[doc] = following, True
        if following - start < len(window.linked):
            window.linked[following - start] = True
    for k in range(len(messages)):
        doc, band, number = read_link(messages[k])
        _deliver(window, doc, band, number)
        window.linked[doc] = True


@inline
def _confirm(
    window: _Window, doc: int, documents: Documents, row: int, banding: Banding, verdicts: Verdicts
) -> bool:
    """Compare a document with all that its buckets remember, and note the best-ranked that it copies."""
    number = documents.numbers[row]
    best = compared = number
    for band in range(banding.bands):
        for k in range(window.counts[doc, band]):
            other = window.remembered[doc, band, k]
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
    documents: Documents,
    first_row: int,
    banding: Banding,
    verdicts: Verdicts,
    messages: Records,
    targets: Bins,
) -> int:
    size, sent = len(window.linked), 0
    for row in range(first_row, len(documents.numbers)):
        number = documents.numbers[row]
        doc = number - start
        stays = documents.protected[row] or not _confirm(window, doc, documents, row, banding, verdicts)
        for band in range(banding.bands):
            following = window.following[doc, band]
            if following:
                if stays and window.counts[doc, band] < REMEMBERED:
                    _deliver(window, doc, band, number)
                for k in range(window.counts[doc, band]):
                    other = window.remembered[doc, band, k]
                    if following - start < size:
                        _deliver(window, following - start, band, other)
                    else:
                        messages[sent], targets[sent] = (
                            make_link(following, band, other, size),
                            following // size,
                        )
                        sent += 1
            window.following[doc, band] = window.counts[doc, band] = 0
        window.linked[doc] = False
    return sent
