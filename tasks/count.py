"""Count: what became of every record, as sums, histograms, first occurrences and a list of the dropped ones."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from corpusmill.curation.rules import edit_column, rules_for
from corpusmill.curation.signal_names import column_of
from corpusmill.readers.types import Status
from corpusmill.store.manifest import Accounts, Scale
from corpusmill.store.parts import Rows, SourcePage
from corpusmill.store.tables import DROPPED_SCHEMA, TableWriter
from corpusmill.tasks.select import Selection
from corpusmill.workers.threads import Workers

_PLACES = 10  # Named for each reason.
_BINS = 20
SIMILARITY = Scale(reason="near_duplicate", column="similarity", thresholds=[])
_NEAREST = 2  # Kept documents that are shown for each rule.
# Columns that a sample has: the records that each record stands for, and the bytes that each of its bytes does.
RECORD_WEIGHT, BYTE_WEIGHT = "record_weight", "byte_weight"
# The columns that are summed over the kept documents, if a part has them, and the names of their sums.
_SUMS = {
    "length": "text_tokens",
    "bytes": "text_bytes",
    "unknown": "unknown_tokens",
    "cut_tokens": "truncated_tokens",
    "typed_specials": "typed_specials",
    "trained_unknown": "trained_unknown",
}


class Occurrence(NamedTuple):
    """One of the first records that something happened to."""

    record: int
    place: str
    row: pa.RecordBatch

    def value(self, column: str) -> Any:
        return self.row[column][0].as_py()


@dataclass
class Tally:
    """The counts of a page, or of a whole source."""

    sums: Counter[str] = field(default_factory=Counter)  # By field of `Accounts`.
    # The fields of `Accounts` that have a count for each reason, edit or score.
    by_name: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    # Of "length" by power of two, and of each rule's scales.
    histograms: dict[str, NDArray[np.int64]] = field(default_factory=dict)
    # By reason, "repaired", "truncated" and each edit's column.
    occurrences: dict[str, list[Occurrence]] = field(default_factory=dict)
    # By reason, the kept documents that are nearest to a threshold, each after its distance.
    nearest: dict[str, list[tuple[float, Occurrence]]] = field(default_factory=dict)
    benchmark_strings: set[int] = field(default_factory=set)  # All that any record holds.
    # By the benchmark's string that they hold first, the documents that no earlier rule drops, and their tokens.
    contaminated: Counter[int] = field(default_factory=Counter)
    contaminated_tokens: Counter[int] = field(default_factory=Counter)

    @property
    def dropped(self) -> Counter[str]:
        return self.by_name["dropped"]

    def add(self, other: "Tally") -> None:
        for name, by_name in other.by_name.items():
            self.by_name[name].update(by_name)
        for reason, nearest in other.nearest.items():
            self.nearest[reason] = sorted(self.nearest.get(reason, []) + nearest)[:_NEAREST]
        for name, mine in vars(self).items():
            if isinstance(mine, Counter | set):
                mine.update(getattr(other, name))
        for name, counts in other.histograms.items():
            self.histograms[name] = self.histograms.get(name, 0) + counts
        for what, occurrences in other.occurrences.items():
            self.occurrences[what] = (self.occurrences.get(what, []) + occurrences)[:_PLACES]

    def accounts(self, selection: Selection) -> Accounts:
        by_reason = {name: dict(sorted(counts.items())) for name, counts in self.by_name.items()}
        matches = {"copies_of": selection.duplicates, "in_validation_of": selection.leaks}
        by_source = {name: found.by_source for name, found in matches.items() if found}
        return Accounts.model_validate({**self.sums, **by_reason, **by_source})


def count_records(selection: Selection, dropped_file: Path, workers: Workers) -> Tally:
    """Count every record, and list the dropped ones in a file if there are any. A sample's counts are scaled up."""
    paths = pa.array([file.path for file in selection.records.inputs], pa.string())

    def count_page(page: SourcePage) -> tuple[Tally, pa.Table | None]:
        rows = selection.derived.measured(page)
        return _tally(page, rows, selection), _list_dropped(page, rows, selection, paths)

    total, writer = Tally(), None
    with ExitStack() as stack:
        for tally, table in workers.map(count_page, selection.records.pages):
            total.add(tally)
            if table is not None:
                writer = writer or stack.enter_context(TableWriter(dropped_file, DROPPED_SCHEMA))
                writer.write(table)
    return total


def _list_dropped(page: SourcePage, rows: Rows, selection: Selection, paths: pa.Array) -> pa.Table | None:
    if not len(dropped := np.flatnonzero(~selection.verdicts[page.records].kept)):
        return None
    verdicts = selection.verdicts[page.records][dropped]
    columns = {column.name: pa.nulls(len(dropped), column.type) for column in DROPPED_SCHEMA}
    columns["reason"] = pa.array(verdicts.reasons).take(verdicts.codes)
    columns["file"], columns["row"] = paths.take(rows["file"][dropped]), pa.array(rows["row"][dropped])

    def fill(where: NDArray[np.bool_], matches: Mapping[str, pa.Array]) -> None:
        for name, values in matches.items():
            columns[name] = pc.replace_with_mask(
                columns[name], pa.array(where), values.cast(columns[name].type)
            )

    for found in filter(None, (selection.duplicates, selection.leaks)):
        if len(records := found.records[chosen := found.within(page.records)]):
            fill(np.isin(page.records.start + dropped, records), found.columns(chosen))
    if selection.benchmarks and (is_contaminated := verdicts.are("contaminated")).any():
        items = map(selection.benchmarks.locate, rows["benchmark_string"][dropped[is_contaminated]].tolist())
        places = map(pa.array, zip(*items, strict=True))
        fill(is_contaminated, dict(zip(("match_source", "match_file", "match_row"), places, strict=True)))
    return pa.table(columns)


def _tally(page: SourcePage, rows: Rows, selection: Selection) -> Tally:
    verdicts, lengths = selection.verdicts[page.records], rows["length"]
    limit, cleaning = selection.options.max_doc_tokens, selection.derived.cleaning
    kept, weights = verdicts.kept, rows[RECORD_WEIGHT] if BYTE_WEIGHT in rows else None

    def count(chosen: NDArray[np.bool_]) -> int:
        return int(np.count_nonzero(chosen)) if weights is None else round(weights[chosen].sum())

    def total(column: str, chosen: NDArray[np.bool_]) -> int:
        values = rows[column][chosen]
        return (
            int(values.astype(np.int64).sum())
            if weights is None
            else round(values @ rows[BYTE_WEIGHT][chosen])
        )

    tally = Tally(Counter({name: total(column, kept) for column, name in _SUMS.items() if column in rows}))
    tally.dropped.update(verdicts.count(weights))
    tokens = verdicts.count(lengths if weights is None else lengths * rows[BYTE_WEIGHT])
    tally.by_name["dropped_tokens"].update(tokens)
    for rule in rules_for(selection.options):
        if rule.test and rule.test.condition and rule.reason in tokens:
            alone = verdicts.are(rule.reason) & ~selection.fails_several[page.records]
            tally.by_name["dropped_alone"][rule.reason] = count(alone)
            tally.by_name["dropped_alone_tokens"][rule.reason] = total("length", alone)
    for table in cleaning.tables:
        is_unlisted = np.asarray(rows.table[column_of(table.name)].is_null())
        tally.by_name["unscored"][table.name] = count(is_unlisted & rows.has_text)
    _add_thresholds(tally, page, rows, selection)
    tally.histograms["length"] = np.bincount(np.frexp(lengths[kept])[1] - 1, minlength=64)
    changed = {"repaired": (rows["status"] == Status.REPAIRED) | (rows["status"] == Status.GARBLED)}
    if "cut_tokens" in rows:  # Conversations are shortened before they are stored.
        changed["truncated"] = kept & (rows["cut_tokens"] > 0)
        tally.sums["text_tokens"] += tally.sums["truncated_tokens"]
    elif limit:
        truncated = changed["truncated"] = kept & (lengths > limit)
        tally.sums["truncated_tokens"] = total("length", truncated) - limit * count(truncated)
    tally.sums.update({what: count(chosen) for what, chosen in changed.items()}, documents=count(kept))
    tally.sums["records"] = tally.sums["documents"] + tally.dropped.total()

    marked = {reason: verdicts.are(reason) for reason in tally.dropped} | changed
    for name in cleaning.edits:
        is_edited = np.asarray(rows.table[column := edit_column(name)].is_valid())
        tally.by_name["edited"][name] = count(is_edited)
        tally.by_name["edited_bytes"][name] = total(column, is_edited)
        marked[column] = is_edited & ~verdicts.are("blocked")
    if selection.benchmarks:
        tally.benchmark_strings.update(rows.table["benchmark_strings"].flatten().unique().to_pylist())
        held = marked["contaminated"] = (rows["benchmark_string"] >= 0) & verdicts.reached("contaminated")
        for string, length in zip(
            rows["benchmark_string"][held].tolist(), lengths[held].tolist(), strict=True
        ):
            tally.contaminated[string] += 1
            tally.contaminated_tokens[string] += length
    for what, chosen in marked.items():
        if len(first := np.flatnonzero(chosen)[:_PLACES]):
            tally.occurrences[what] = _occurrences(page, rows, selection, first)
    return tally


def _occurrences(
    page: SourcePage, rows: Rows, selection: Selection, chosen: NDArray[np.intp]
) -> list[Occurrence]:
    places, values = (
        selection.records.describe_places(rows, chosen),
        [rows.table.slice(at, 1) for at in chosen.tolist()],
    )
    return list(map(Occurrence, (page.records.start + chosen).tolist(), places, values))


def _add_thresholds(tally: Tally, page: SourcePage, rows: Rows, selection: Selection) -> None:
    """The histograms of what rules have a threshold on, and the kept documents that are nearest to failing each."""
    has_text, kept = rows.has_text, np.flatnonzero(selection.verdicts[page.records].kept)
    for rule in rules_for(selection.options):
        distances = []
        for name, scale in rule.test.scales.items() if rule.test else ():
            values = rows[scale.column].astype(np.float64)
            tally.histograms[name] = _histogram(values[has_text & ~np.isnan(values)], scale)
            distances += [abs(values[kept] - its) / (scale.high - scale.low) for its in scale.thresholds]
        if distances:
            distance = np.nan_to_num(np.fmin.reduce(distances), nan=np.inf)
            nearest = np.argsort(distance, kind="stable")[:_NEAREST]
            found = _occurrences(page, rows, selection, kept[nearest])
            tally.nearest[rule.reason] = list(zip(distance[nearest].tolist(), found, strict=True))
    if (duplicates := selection.duplicates) and duplicates.similarity is not None:
        near = duplicates.similarity[duplicates.within(page.records)]
        tally.histograms["similarity"] = _histogram(near[near > 0], SIMILARITY)


def _histogram(values: NDArray[np.floating], scale: Scale) -> NDArray[np.int64]:
    bins = ((values - scale.low) * (_BINS / (scale.high - scale.low))).clip(0, _BINS - 1)
    return np.bincount(bins.astype(np.int64), minlength=_BINS)
