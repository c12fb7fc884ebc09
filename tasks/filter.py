"""Filter: judge each record by itself. The filters are in `curation.verdicts`.

This comes before the search for copies, so that no copy is dropped in favour of a document that a filter drops.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from corpusmill.curation.verdicts import Verdict, Verdicts, count_reasons, judge
from corpusmill.readers.encoding import refuse_other_encoding, refuse_rare_accents
from corpusmill.readers.types import Span, is_garbled, is_repaired
from corpusmill.report.accounts import refuse_losses
from corpusmill.settings.model import SourceOptions
from corpusmill.store.parts import Rows
from corpusmill.store.records import SourcePage, SourceRecords
from corpusmill.workers.threads import Workers


class Filtered(NamedTuple):
    """A source after its filters."""

    records: SourceRecords
    verdicts: Verdicts
    options: SourceOptions


def apply_filters(records: SourceRecords, options: SourceOptions, workers: Workers) -> Filtered:
    """Raises `DataError` if the source is too damaged, or if nothing is left of it."""
    verdicts = np.empty(len(records), np.uint8)

    def filter_page(page: SourcePage) -> tuple[dict[str, int], Rows, bool]:
        rows = page.read_rows()
        found = verdicts[page.records] = judge(rows, options)
        malformed = rows[np.flatnonzero(found == Verdict.malformed)[:3]]
        return count_reasons(found), malformed, bool(is_repaired(rows["status"]).any())

    dropped, malformed_at, any_repaired = Counter[str](), [], False
    for reasons, malformed, has_repaired in workers.map(filter_page, records.pages):
        dropped.update(reasons)
        malformed_at += records.describe_places(malformed)
        any_repaired |= has_repaired
    if any_repaired:
        _refuse_other_encodings(records, options, workers)
    if options.chat:
        from corpusmill.report.conversations import refuse_faults

        rows = workers.map(SourcePage.read_rows, records.pages)
        refuse_faults(records.source, rows, records.describe_places, records.causes, options)
    refuse_losses(records.source, len(records), dropped, malformed_at, options.max_malformed)
    return Filtered(records, verdicts, options)


def _refuse_other_encodings(records: SourceRecords, options: SourceOptions, workers: Workers) -> None:
    """Judge each file's encoding by all of its records."""
    totals, garbled = np.zeros((2, len(records.inputs)), np.int64)
    first_rows = np.full(len(records.inputs), np.iinfo(np.int64).max)
    repaired: dict[str, Span] = {}
    for page, rows in zip(records.pages, workers.map(SourcePage.read_rows, records.pages), strict=True):
        np.add.at(totals, rows["file"], 1)
        for at in np.flatnonzero(np.isin(page.files, rows["file"][is_repaired(rows["status"])])).tolist():
            repaired[page.span.files[at].path] = page.span
        rows = rows[is_garbled(rows["status"])]
        np.add.at(garbled, rows["file"], 1)
        np.minimum.at(first_rows, rows["file"], rows["row"])
    for number in np.flatnonzero(garbled).tolist():
        file = records.inputs[number]
        counts = {"records": totals[number], "garbled": garbled[number], "first_row": first_rows[number]}
        refuse_other_encoding(file.path, file.format, **{name: int(count) for name, count in counts.items()})
    refuse_rare_accents(repaired, options.encoding)
