"""Counting and locating what became of every record."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.errors import DataError
from corpusmill.readers.types import Status
from corpusmill.settings.model import SourceOptions
from corpusmill.store.manifest import Accounts, InputRecord
from corpusmill.store.tables import DROPPED_SCHEMA, TableWriter, describe_place
from corpusmill.tasks.pack import Fate, Sheet, judge
from corpusmill.tasks.pool import Team

_PLACES = 10
_FLAGS = {
    "empty": "no text in the field read; see --text-column",
    "malformed": "see --text-column and --encoding",
    "script": "--keep-script",
    "too_short": "--min-doc-tokens",
    "duplicate": "--dedup",
}


@dataclass
class Ledger:
    """A sheet's records, or a whole source's."""

    sums: Counter[str] = field(default_factory=Counter)  # By field of `Accounts`.
    dropped: Counter[str] = field(default_factory=Counter)
    lengths: NDArray[np.int64] = field(default_factory=lambda: np.zeros(64, np.int64))
    places: dict[str, list[str]] = field(default_factory=dict)

    def add(self, other: "Ledger") -> None:
        self.sums.update(other.sums)
        self.dropped.update(other.dropped)
        self.lengths += other.lengths
        for reason, places in other.places.items():
            self.places[reason] = (self.places.get(reason, []) + places)[:_PLACES]

    def accounts(self) -> Accounts:
        return Accounts.model_validate({**self.sums, "dropped": dict(sorted(self.dropped.items()))})


def take_stock(
    sheets: list[Sheet], inputs: list[InputRecord], options: SourceOptions, dropped_file: Path, team: Team
) -> tuple[list[Sheet], Ledger]:
    """Count every record, and list the dropped ones in a file if there are any.

    Returns the sheets that hold documents, each knowing how many come before it.
    """
    total = Ledger()
    numbered: list[Sheet] = []
    paths = pa.array([file.path for file in inputs], pa.string())
    with ExitStack() as stack:
        writer = None
        tallies = team.map(lambda sheet: _tally(sheet, inputs, paths, options), sheets)
        for sheet, (ledger, dropped) in zip(sheets, tallies, strict=True):
            if ledger.sums["documents"]:
                numbered.append(replace(sheet, number=len(numbered), first_document=total.sums["documents"]))
            total.add(ledger)
            if dropped is not None:
                writer = writer or stack.enter_context(TableWriter(dropped_file, DROPPED_SCHEMA))
                writer.write(dropped)
    return numbered, total


def _tally(
    sheet: Sheet, inputs: list[InputRecord], paths: pa.Array, options: SourceOptions
) -> tuple[Ledger, pa.Table | None]:
    rows = sheet.read_rows()
    fates = judge(rows, options, sheet.duplicates)
    kept = fates == Fate.kept
    lengths = rows["length"][kept]
    excess = (lengths - options.max_doc_tokens).clip(min=0) if options.max_doc_tokens else lengths[:0]
    ledger = Ledger(lengths=np.bincount(np.frexp(lengths)[1] - 1, minlength=64))
    marked = {fate.name: fates == fate for fate in Fate if fate != Fate.kept}
    marked["repaired"] = rows["status"] == Status.REPAIRED
    if len(excess):
        marked["truncated"] = kept & (rows["length"] > options.max_doc_tokens)
    for reason, mask in marked.items():
        if len(found := np.flatnonzero(mask)):
            (ledger.dropped if reason in Fate.__members__ else ledger.sums)[reason] = len(found)
            ledger.places[reason] = [
                describe_place(inputs[file].path, inputs[file].format, row)
                for file, row in rows[found[:_PLACES]][["file", "row"]].tolist()
            ]
    ledger.sums.update(
        records=len(rows),
        documents=len(lengths),
        truncated_tokens=int(excess.sum()),
        text_tokens=int(lengths.sum()),
        text_bytes=int(rows["bytes"][kept].sum(dtype=np.int64)),
        unknown_tokens=int(rows["unknown"][kept].sum(dtype=np.int64)),
    )
    if len(lengths) == len(rows):
        return ledger, None
    reasons = pa.array([fate.name for fate in Fate]).take(fates[~kept])
    return ledger, pa.table(
        [reasons, paths.take(rows["file"][~kept]), rows["row"][~kept]], DROPPED_SCHEMA.names
    )


def refuse_losses(source: str, ledger: Ledger, options: SourceOptions) -> None:
    """Fail a source that is too malformed, or of which nothing is left."""
    records, malformed = ledger.sums["records"], ledger.dropped["malformed"]
    if malformed > 1 and malformed / records > options.max_malformed:
        raise DataError(
            f"{source}: {malformed:,} of {records:,} records ({malformed / records:.1%}) are malformed, first at "
            f"{', '.join(ledger.places['malformed'][:3])}. Mend them, check --text-column, "
            "or raise --max-malformed to drop them."
        )
    if not ledger.sums["documents"]:
        reasons = "; ".join(
            f"{n:,} {reason} ({_FLAGS[reason]})" for reason, n in sorted(ledger.dropped.items())
        )
        raise DataError(
            f"{source}: no document is left of {records:,} records: {reasons}. Change those options."
            if records
            else f"{source}: no document is left, since its files hold no records. Add data, or skip the source."
        )
