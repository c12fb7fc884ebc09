"""Counting and locating what became of every record."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from corpusmill.curation.benchmarks import LoadedBenchmarks
from corpusmill.curation.copies import Copies
from corpusmill.curation.leaks import Leaks
from corpusmill.curation.verdicts import REASONS, Verdict, Verdicts, count_reasons, script_shares
from corpusmill.errors import TooMuchLost
from corpusmill.readers.types import Status
from corpusmill.settings.model import SourceOptions
from corpusmill.store.manifest import Accounts
from corpusmill.store.parts import Rows, is_chat
from corpusmill.store.records import SourcePage, SourceRecords
from corpusmill.store.tables import DROPPED_SCHEMA, TableWriter
from corpusmill.workers.threads import Workers

_PLACES = 10  # Named for each reason.
_BINS = 20


class Decided(NamedTuple):
    """A source's final verdicts, and what they rest on."""

    records: SourceRecords
    verdicts: Verdicts
    copies: Copies | None
    options: SourceOptions
    benchmarks: LoadedBenchmarks | None
    leaks: Leaks | None


class Occurrence(NamedTuple):
    """One of the first records that something happened to."""

    record: int
    place: str
    row: np.void


@dataclass
class Tally:
    """The counts of a page, or of a whole source."""

    sums: Counter[str] = field(default_factory=Counter)  # By field of `Accounts`.
    dropped: Counter[str] = field(default_factory=Counter)
    dropped_tokens: Counter[str] = field(default_factory=Counter)
    histograms: dict[str, NDArray[np.int64]] = field(
        default_factory=dict
    )  # Of "length" by power of two, and of shares.
    occurrences: dict[str, list[Occurrence]] = field(
        default_factory=dict
    )  # By reason, "repaired" and "truncated".
    # By the benchmark's string that they hold first, the documents that no earlier filter drops, and their tokens.
    contaminated: Counter[int] = field(default_factory=Counter)
    contaminated_tokens: Counter[int] = field(default_factory=Counter)

    def add(self, other: "Tally") -> None:
        for name in ("sums", "dropped", "dropped_tokens", "contaminated", "contaminated_tokens"):
            getattr(self, name).update(getattr(other, name))
        for name, counts in other.histograms.items():
            self.histograms[name] = self.histograms.get(name, 0) + counts
        for what, occurrences in other.occurrences.items():
            self.occurrences[what] = (self.occurrences.get(what, []) + occurrences)[:_PLACES]

    def accounts(self, decided: Decided) -> Accounts:
        by_reason = {
            name: dict(sorted(getattr(self, name).items())) for name in ("dropped", "dropped_tokens")
        }
        matches = {"copies_of": decided.copies, "in_validation_of": decided.leaks}
        by_source = {name: found.by_source for name, found in matches.items() if found}
        return Accounts.model_validate({**self.sums, **by_reason, **by_source})


def count_records(decided: Decided, dropped_file: Path, workers: Workers) -> Tally:
    """Count every record, and list the dropped ones in a file if there are any."""
    paths = pa.array([file.path for file in decided.records.inputs], pa.string())

    def count_page(page: SourcePage) -> tuple[Tally, pa.Table | None]:
        rows = page.read_rows()
        return _tally(page, rows, decided), _list_dropped(page, rows, decided, paths)

    total, writer = Tally(), None
    with ExitStack() as stack:
        for tally, table in workers.map(count_page, decided.records.pages):
            total.add(tally)
            if table is not None:
                writer = writer or stack.enter_context(TableWriter(dropped_file, DROPPED_SCHEMA))
                writer.write(table)
    return total


def _list_dropped(page: SourcePage, rows: Rows, decided: Decided, paths: pa.Array) -> pa.Table | None:
    if not len(dropped := np.flatnonzero(decided.verdicts[page.records])):
        return None
    verdicts = decided.verdicts[page.records][dropped]
    columns = {column.name: pa.nulls(len(dropped), column.type) for column in DROPPED_SCHEMA}
    columns["reason"] = pa.array([verdict.name for verdict in Verdict]).take(verdicts)
    columns["file"], columns["row"] = paths.take(rows["file"][dropped]), pa.array(rows["row"][dropped])

    def add_matches(where: NDArray[np.bool_], places: Iterable[pa.Array]) -> None:
        for name, values in zip(("match_source", "match_file", "match_row"), places, strict=True):
            columns[name] = pc.replace_with_mask(columns[name], pa.array(where), values)

    if decided.copies:
        columns |= decided.copies.matches(page.records.start + dropped)
    if decided.benchmarks and (is_contaminated := verdicts == Verdict.contaminated).any():
        items = map(decided.benchmarks.locate, rows["benchmark_string"][dropped[is_contaminated]].tolist())
        add_matches(is_contaminated, map(pa.array, zip(*items, strict=True)))
    if decided.leaks and (is_leak := verdicts == Verdict.in_validation).any():
        add_matches(is_leak, decided.leaks.matches(page.records.start + dropped[is_leak]))
    return pa.table(columns)


def _tally(page: SourcePage, rows: Rows, decided: Decided) -> Tally:
    verdicts, limit = decided.verdicts[page.records], decided.options.max_doc_tokens
    kept = verdicts == Verdict.kept
    lengths = rows["length"][kept]
    tally = Tally(
        dropped=Counter(count_reasons(verdicts)),
        dropped_tokens=Counter(count_reasons(verdicts, rows["length"])),
    )
    tally.histograms = {name: _histogram(shares) for name, shares in _shares(page, rows, decided)}
    tally.histograms["length"] = np.bincount(np.frexp(lengths)[1] - 1, minlength=64)

    changed = {"repaired": (rows["status"] == Status.REPAIRED) | (rows["status"] == Status.GARBLED)}
    if is_chat(rows):  # They were shortened before they were stored.
        changed["truncated"] = kept & (rows["cut_tokens"] > 0)
        cut = int(rows["cut_tokens"][kept].sum())
        tally.sums.update(truncated_tokens=cut, text_tokens=cut)
        tally.sums.update(
            {name: int(rows[name][kept].sum()) for name in ("typed_specials", "trained_unknown")}
        )
    elif limit:
        changed["truncated"] = kept & (rows["length"] > limit)
        tally.sums["truncated_tokens"] = int((lengths - limit).clip(min=0).sum())
    marked = {reason: verdicts == Verdict[reason] for reason in tally.dropped} | changed
    if decided.benchmarks:
        held = marked["contaminated"] = (rows["benchmark_string"] >= 0) & (
            kept | (verdicts >= Verdict.contaminated)
        )
        for string, length in rows[held][["benchmark_string", "length"]].tolist():
            tally.contaminated[string] += 1
            tally.contaminated_tokens[string] += length
    for what, mask in marked.items():
        if len(found := np.flatnonzero(mask)[:_PLACES]):
            numbers, places = (
                (page.records.start + found).tolist(),
                decided.records.describe_places(rows[found]),
            )
            tally.occurrences[what] = list(map(Occurrence, numbers, places, rows[found]))
    tally.sums.update(
        {what: int(mask.sum()) for what, mask in changed.items()},
        records=len(rows),
        documents=len(lengths),
        text_tokens=int(lengths.sum()),
        text_bytes=int(rows["bytes"][kept].sum(dtype=np.int64)),
        unknown_tokens=int(rows["unknown"][kept].sum(dtype=np.int64)),
    )
    return tally


def _shares(page: SourcePage, rows: Rows, decided: Decided) -> Iterator[tuple[str, NDArray[np.floating]]]:
    """The measures that have a threshold, of the records that have text; similarity only of near copies."""
    options, has_text = decided.options, rows["bytes"] > 0
    if options.keep_script:
        yield from zip(
            (f"script {name}" for name in sorted(options.keep_script)),
            script_shares(rows)[has_text].T,
            strict=True,
        )
    if options.max_repetition is not None:
        yield "repetition", rows["repetition"][has_text]
    if decided.copies and decided.copies.similarity is not None:
        near = decided.copies.similarity[page.records]
        yield "similarity", near[near > 0]


def _histogram(shares: NDArray[np.floating]) -> NDArray[np.int64]:
    return np.bincount((shares * _BINS).astype(np.int64).clip(max=_BINS - 1), minlength=_BINS)


def refuse_losses(
    source: str, records: int, dropped: dict[str, int], malformed_at: list[str], max_malformed: float
) -> None:
    """Fail a source that is too malformed, or of which the filters leave nothing."""
    malformed = dropped.get("malformed", 0)
    if malformed > 1 and malformed / records > max_malformed:
        raise TooMuchLost(
            f"{malformed:,} of {records:,} records ({malformed / records:.1%}) are malformed, first at "
            f"{', '.join(malformed_at[:3])}. Mend them, check --text-column, or raise --max-malformed to drop them.",
            records,
            dropped,
            source,
        )
    if sum(dropped.values()) == records:
        reasons = "; ".join(f"{n:,} {reason} ({REASONS[reason][1]})" for reason, n in sorted(dropped.items()))
        raise TooMuchLost(
            f"no document is left of {records:,} records: {reasons}. Change those options."
            if records
            else "no document is left, since its files hold no records. Add data, or skip the source.",
            records,
            dropped,
            source,
        )
