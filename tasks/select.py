"""Select: give each record its verdict, once. Every later stage reads these verdicts.

Filters come first and copies second, so that no copy is dropped in favour of a document that a filter drops.
The filters themselves are in `curation.verdicts`.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from corpusmill.curation.copies import Copies
from corpusmill.curation.verdicts import Verdict, Verdicts, count_reasons, judge
from corpusmill.errors import DataError
from corpusmill.packing.segments import SEGMENT, Segments
from corpusmill.readers.encoding import refuse_other_encoding
from corpusmill.readers.types import is_garbled
from corpusmill.report.accounts import refuse_losses
from corpusmill.settings.model import SourceOptions
from corpusmill.store.manifest import SpecialIds
from corpusmill.store.parts import Rows, is_chat
from corpusmill.store.records import SourcePage, SourceRecords
from corpusmill.workers.threads import Workers


def apply_filters(records: SourceRecords, options: SourceOptions, workers: Workers) -> Verdicts:
    """Raises `DataError` if the source is too damaged, or if nothing is left of it."""
    verdicts = np.empty(len(records), np.uint8)

    def filter_page(page: SourcePage) -> tuple[dict[str, int], Rows, bool]:
        rows = page.read_rows()
        found = verdicts[page.records] = judge(rows, options)
        malformed = rows[np.flatnonzero(found == Verdict.malformed)[:3]]
        return count_reasons(found), malformed, bool(is_garbled(rows["status"]).any())

    dropped, malformed_at, any_garbled = Counter[str](), [], False
    for reasons, malformed, has_garbled in workers.map(filter_page, records.pages):
        dropped.update(reasons)
        malformed_at += records.describe_places(malformed)
        any_garbled |= has_garbled
    if any_garbled:
        _refuse_other_encodings(records, workers)
    if dropped["template"] and dropped.total() == len(records):
        raise DataError(
            f"{records.source}: no conversation is left, and the chat template rejects {dropped['template']:,}: "
            f"{records.rejection}. Mend them, or pass another --chat-template."
        )
    refuse_losses(records.source, len(records), dropped, malformed_at, options.max_malformed)
    return verdicts


def _refuse_other_encodings(records: SourceRecords, workers: Workers) -> None:
    """Judge each file's encoding by all of its records."""
    totals, garbled = np.zeros((2, len(records.inputs)), np.int64)
    first_rows = np.full(len(records.inputs), np.iinfo(np.int64).max)
    for rows in workers.map(SourcePage.read_rows, records.pages):
        np.add.at(totals, rows["file"], 1)
        rows = rows[is_garbled(rows["status"])]
        np.add.at(garbled, rows["file"], 1)
        np.minimum.at(first_rows, rows["file"], rows["row"])
    for number in np.flatnonzero(garbled).tolist():
        file = records.inputs[number]
        counts = {"records": totals[number], "garbled": garbled[number], "first_row": first_rows[number]}
        refuse_other_encoding(file.path, file.format, **{name: int(count) for name, count in counts.items()})


@dataclass(frozen=True)
class Selection:
    """A source's final verdicts, and the documents that they keep."""

    records: SourceRecords
    verdicts: Verdicts
    max_doc_tokens: int | None
    specials: SpecialIds

    def count(self, page: SourcePage) -> int:
        return int(np.count_nonzero(self.verdicts[page.records] == Verdict.kept))

    def documents(self, page: SourcePage) -> Segments:
        """A segment for each of the page's documents, in reading order."""
        rows, kept = page.read_rows(), np.flatnonzero(self.verdicts[page.records] == Verdict.kept)
        lengths, segments = rows["length"][kept], np.zeros(len(kept), SEGMENT)
        segments["start"] = np.cumsum(rows["length"])[kept] - lengths
        segments["length"] = (
            lengths.clip(max=self.max_doc_tokens or np.iinfo(np.int64).max) + self.specials.per_document
        )
        segments["page"] = page.number
        segments["bos"], segments["eos"] = self.specials.bos is not None, self.specials.eos is not None
        for column in ("file", "row", "hash"):
            segments[column] = rows[column][kept]
        segments["text_bytes"] = rows["bytes"][kept]
        if self.max_doc_tokens:  # How much of a truncated document's text is left is not known.
            segments["text_bytes"][lengths > self.max_doc_tokens] = -1
        if is_chat(rows):
            segments["text_bytes"][rows["cut_tokens"][kept] > 0] = -1
        return segments

    def split_hashes(self, page: SourcePage, documents: Segments) -> NDArray[np.uint64]:
        """What decides each document's side: its text, or a conversation's first user message."""
        if not page.stored.mask_checksum:
            return documents["hash"]
        return page.read_rows()["question_hash"].compress(self.verdicts[page.records] == Verdict.kept)


def select(
    records: SourceRecords,
    filtered: Verdicts,
    copies: Copies | None,
    max_doc_tokens: int | None,
    specials: SpecialIds,
) -> Selection:
    """Add the copies to the verdicts of the filters."""
    if copies:
        copies.mark(filtered)
    return Selection(records, filtered, max_doc_tokens, specials)
