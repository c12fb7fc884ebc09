"""Counting and locating what became of every record."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.curation.copies import Copies
from corpusmill.curation.verdicts import REASONS, Verdict, Verdicts, count_reasons
from corpusmill.errors import DataError
from corpusmill.readers.types import Status
from corpusmill.store.manifest import Accounts
from corpusmill.store.records import SourcePage, SourceRecords
from corpusmill.store.tables import DROPPED_SCHEMA, TableWriter
from corpusmill.workers.threads import Workers

_PLACES = 10  # Named for each reason.


@dataclass
class Tally:
    """The counts of a page, or of a whole source."""

    sums: Counter[str] = field(default_factory=Counter)  # By field of `Accounts`.
    dropped: Counter[str] = field(default_factory=Counter)
    dropped_tokens: Counter[str] = field(default_factory=Counter)
    lengths: NDArray[np.int64] = field(default_factory=lambda: np.zeros(64, np.int64))  # By power of two.
    places: dict[str, list[str]] = field(default_factory=dict)

    def add(self, other: "Tally") -> None:
        self.sums.update(other.sums)
        self.dropped.update(other.dropped)
        self.dropped_tokens.update(other.dropped_tokens)
        self.lengths += other.lengths
        for reason, places in other.places.items():
            self.places[reason] = (self.places.get(reason, []) + places)[:_PLACES]

    def accounts(self, copies: Copies | None) -> Accounts:
        by_reason = {
            name: dict(sorted(getattr(self, name).items())) for name in ("dropped", "dropped_tokens")
        }
        return Accounts.model_validate(
            {**self.sums, **by_reason, "copies_of": copies.by_source if copies else {}}
        )


def count_records(
    records: SourceRecords,
    verdicts: Verdicts,
    copies: Copies | None,
    max_doc_tokens: int | None,
    dropped_file: Path,
    workers: Workers,
) -> Tally:
    """Count every record, and list the dropped ones in a file if there are any."""
    paths = pa.array([file.path for file in records.inputs], pa.string())

    def count_page(page: SourcePage) -> tuple[Tally, pa.Table | None]:
        rows, its_verdicts = page.read_rows(), verdicts[page.records]
        tally, dropped = _tally(rows, its_verdicts, records, max_doc_tokens), np.flatnonzero(its_verdicts)
        if not len(dropped):
            return tally, None
        columns = {name: pa.nulls(len(dropped)) for name in DROPPED_SCHEMA.names}
        columns["reason"] = pa.array([verdict.name for verdict in Verdict]).take(its_verdicts[dropped])
        columns["file"], columns["row"] = paths.take(rows["file"][dropped]), rows["row"][dropped]
        return tally, pa.table(columns | (copies.matches(page.records.start + dropped) if copies else {}))

    total, writer = Tally(), None
    with ExitStack() as stack:
        for tally, table in workers.map(count_page, records.pages):
            total.add(tally)
            if table is not None:
                writer = writer or stack.enter_context(TableWriter(dropped_file, DROPPED_SCHEMA))
                writer.write(table)
    return total


def _tally(
    rows: NDArray[np.void], verdicts: Verdicts, records: SourceRecords, max_doc_tokens: int | None
) -> Tally:
    kept = verdicts == Verdict.kept
    lengths = rows["length"][kept]
    tally = Tally(
        dropped=Counter(count_reasons(verdicts)),
        dropped_tokens=Counter(count_reasons(verdicts, rows["length"])),
        lengths=np.bincount(np.frexp(lengths)[1] - 1, minlength=64),
    )
    changed = {"repaired": (rows["status"] == Status.REPAIRED) | (rows["status"] == Status.GARBLED)}
    if max_doc_tokens:
        changed["truncated"] = kept & (rows["length"] > max_doc_tokens)
        tally.sums["truncated_tokens"] = int((lengths - max_doc_tokens).clip(min=0).sum())
    for what, mask in ({reason: verdicts == Verdict[reason] for reason in tally.dropped} | changed).items():
        if len(found := np.flatnonzero(mask)):
            tally.places[what] = records.describe_places(rows[found[:_PLACES]])
    tally.sums.update(
        {what: int(mask.sum()) for what, mask in changed.items()},
        records=len(rows),
        documents=len(lengths),
        text_tokens=int(lengths.sum()),
        text_bytes=int(rows["bytes"][kept].sum(dtype=np.int64)),
        unknown_tokens=int(rows["unknown"][kept].sum(dtype=np.int64)),
    )
    return tally


def refuse_losses(
    source: str, records: int, dropped: dict[str, int], malformed_at: list[str], max_malformed: float
) -> None:
    """Fail a source that is too malformed, or of which the filters leave nothing."""
    malformed = dropped.get("malformed", 0)
    if malformed > 1 and malformed / records > max_malformed:
        raise DataError(
            f"{source}: {malformed:,} of {records:,} records ({malformed / records:.1%}) are malformed, first at "
            f"{', '.join(malformed_at[:3])}. Mend them, check --text-column, or raise --max-malformed to drop them."
        )
    if sum(dropped.values()) == records:
        reasons = "; ".join(f"{n:,} {reason} ({REASONS[reason][1]})" for reason, n in sorted(dropped.items()))
        raise DataError(
            f"{source}: no document is left of {records:,} records: {reasons}. Change those options."
            if records
            else f"{source}: no document is left, since its files hold no records. Add data, or skip the source."
        )
