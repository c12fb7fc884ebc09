"""Finding near copies among any number of documents, with a few bytes of memory for each.

Documents are decided in rank order. Each is compared, sketch against sketch, with the documents
that its buckets remember, and buckets remember only documents that stay. So nothing is dropped for a
shared band alone, or for resembling a document that was itself dropped, and no verdict depends on a
worse-ranked document.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill.curation.near.bands import Banding, choose_banding
from corpusmill.curation.near.head import HEAD_RECORDS, Matches, SketchedDocuments, decide_head, screen
from corpusmill.curation.near.links import add_entries, choose_shape, link_piece
from corpusmill.curation.near.pages import SketchPage, SketchReader
from corpusmill.curation.near.sketches import estimate_similarity
from corpusmill.curation.near.windows import decide_windows
from corpusmill.curation.spill import Spill
from corpusmill.errors import DataError

Map = Callable[[Callable[[int], None], Sequence[int]], Iterable[None]]
RUN_RECORDS = 1 << 15  # The records whose bands one thread makes at a time.
_MOST_RECORDS = 2**32 - 1


class NearCopies(NamedTuple):
    """A row for each dropped document. Numbers count all records of all pages, from 0."""

    dropped: NDArray[np.uint32]  # Ascending.
    match: NDArray[np.uint32]  # The best-ranked document that stays and is confirmed as similar.
    similarity: NDArray[np.float32]  # As their sketches estimate it.


def find_near_copies(pages: Sequence[SketchPage], similarity: float, scratch: Path, map: Map) -> NearCopies:
    """The near copies in these pages, which come best-ranked first. `map` may spread its work over threads."""
    reader, banding = SketchReader(pages), choose_banding(similarity)
    if reader.records > _MOST_RECORDS:
        raise DataError(
            f"Near copies can be sought among {_MOST_RECORDS:,} records at most, and here are "
            f"{reader.records:,}. Compare fewer sources at a time."
        )
    scratch.mkdir(parents=True, exist_ok=True)
    verdicts = Matches(np.zeros(reader.records, np.uint32), np.zeros(reader.records, np.uint8))
    _decide(reader, banding, verdicts, scratch, map)

    is_copy = verdicts.match != 0
    match, differences = verdicts.match[is_copy], verdicts.differences[is_copy]
    del verdicts  # Where nearly all are copies, the result would otherwise double the memory.
    match -= 1
    dropped = np.arange(reader.records, dtype=np.uint32)[is_copy]
    return NearCopies(dropped, match, estimate_similarity(differences))


def _decide(reader: SketchReader, banding: Banding, verdicts: Matches, scratch: Path, map: Map) -> None:
    def read(start: int, count: int) -> SketchedDocuments:
        numbers = reader.taking_part(start, start + count)
        return SketchedDocuments(numbers, reader.read(numbers), reader.are_protected(numbers))

    def make_bands(start: int) -> None:
        keys, owners = screen(head, read(start, RUN_RECORDS), banding, verdicts)
        add_entries(entries, keys, owners, shape, order=start)

    head = decide_head(read(0, HEAD_RECORDS), banding, verdicts)
    shape = choose_shape(reader.records, banding.bands)
    windows = reader.records // shape.window + 1
    with closing(Spill(scratch, windows)) as links:
        with closing(Spill(scratch, 1 << shape.piece_bits)) as entries:
            list(map(make_bands, range(HEAD_RECORDS, reader.records, RUN_RECORDS)))
            list(map(lambda piece: link_piece(entries, piece, shape, links), range(entries.bins)))
        with closing(Spill(scratch, windows)) as messages:
            decide_windows(reader, links, messages, shape.window, banding, verdicts)
