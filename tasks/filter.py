"""Filter: judge each record by itself, with the rules in `curation.rules`, and fail a source that loses too much.

This comes before the search for duplicates, so that none is dropped in favour of a document that a rule drops.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill.curation.cleaning import Cleaning
from corpusmill.curation.derived import Derived
from corpusmill.curation.rules import Verdicts, judge, rules_for
from corpusmill.errors import DataError, TooMuchLost
from corpusmill.readers.encoding import refuse_other_encoding
from corpusmill.readers.spans import Span, refuse_rare_accents
from corpusmill.readers.types import is_garbled, is_repaired
from corpusmill.settings.model import SourceOptions
from corpusmill.store.parts import SourcePage, SourceRecords, faulty
from corpusmill.workers.threads import Workers


class Filtered(NamedTuple):
    """A source after its filters."""

    records: SourceRecords
    verdicts: Verdicts
    options: SourceOptions
    derived: Derived
    fails_several: NDArray[np.bool_]  # Of the rules, so that none of them drops it alone.


class _Faults(NamedTuple):
    """By kind of fault, the records that have it and the places of the first."""

    counts: Counter[str]
    places: dict[str, list[str]]


def apply_filters(
    records: SourceRecords, options: SourceOptions, cleaning: Cleaning, workers: Workers
) -> Filtered:
    """Raises `DataError` if the source is too damaged, or if nothing is left of it."""
    rules, derived = rules_for(options), Derived.of(cleaning, records, workers)
    # Zeros take no memory until they are written to.
    verdicts, fails_several = Verdicts.keeping_all(len(records), rules), np.zeros(len(records), np.bool_)

    def filter_page(page: SourcePage) -> tuple[dict[str, int], _Faults]:
        judged, several = judge(rows := derived.judged(page), rules)
        fails_several[page.records][several] = True
        verdicts.codes[page.records] = judged.codes
        kinds = faulty(rows) if options.chat else {"malformed": judged.are("malformed")}
        found = {
            kind: np.flatnonzero(has)
            for kind, has in {**kinds, "repaired": is_repaired(rows["status"])}.items()
        }
        places = {kind: records.describe_places(rows, at[:3]) for kind, at in found.items()}
        return judged.count(), _Faults(Counter({kind: len(at) for kind, at in found.items()}), places)

    dropped, faults = Counter[str](), _Faults(Counter(), defaultdict(list))
    for reasons, (counts, places) in workers.map(filter_page, records.pages):
        dropped.update(reasons)
        faults.counts.update(counts)
        for kind, first in places.items():
            faults.places[kind] = [*faults.places[kind], *first][:3]
    filtered = Filtered(records, verdicts, options, derived, fails_several)
    if faults.counts["repaired"]:
        _refuse_other_encodings(records, options, workers)
    if options.chat:
        _refuse_conversations(filtered, dropped, faults)
    _refuse_losses(filtered, dropped, faults)
    return filtered


def _refuse_other_encodings(records: SourceRecords, options: SourceOptions, workers: Workers) -> None:
    """Judge each file's encoding by all of its records."""
    totals, garbled = np.zeros((2, len(records.inputs)), np.int64)
    first_rows = np.full(len(records.inputs), np.iinfo(np.int64).max)
    repaired: dict[str, Span] = {}
    for page, rows in zip(records.pages, workers.map(SourcePage.read_rows, records.pages), strict=True):
        np.add.at(totals, rows["file"], 1)
        for at in np.flatnonzero(np.isin(page.files, rows["file"][is_repaired(rows["status"])])).tolist():
            repaired[page.span.files[at].path] = page.span
        rows = rows.take(np.flatnonzero(is_garbled(rows["status"])))
        np.add.at(garbled, rows["file"], 1)
        np.minimum.at(first_rows, rows["file"], rows["row"])
    for number in np.flatnonzero(garbled).tolist():
        file = records.inputs[number]
        counts = {"records": totals[number], "garbled": garbled[number], "first_row": first_rows[number]}
        refuse_other_encoding(file.path, file.format, **{name: int(count) for name, count in counts.items()})
    refuse_rare_accents(repaired, options.encoding)


def _refuse_conversations(filtered: Filtered, dropped: Counter[str], faults: _Faults) -> None:
    """Fail a source for any conversation that needs a decision, or for too many that cannot be written."""
    source, records, causes = filtered.records.source, len(filtered.records), filtered.records.causes
    counts, places = faults
    if counts["refused"]:
        others = f" Records that stop the run: {counts['refused']:,} of {records:,}."
        raise DataError(f"{places['refused'][0]}: {causes['refused']}{others}", source=source)
    is_empty = dropped.total() == records
    for kind, fault, way_out in (
        ("malformed", "are malformed", "Mend them"),
        ("template", "are rejected by the chat template", "Mend them, or pass another --chat-template"),
    ):
        if (count := counts[kind]) and (
            is_empty or (count > 1 and count / records > filtered.options.max_malformed)
        ):
            way_out += "" if is_empty else ", or raise --max-malformed to drop them"
            raise TooMuchLost(
                f"{count:,} of {records:,} records {fault}, first at {places[kind][0]}: "
                f"{causes[kind].rstrip('.')}. {way_out}.",
                records,
                dropped,
                source,
            )


def _refuse_losses(filtered: Filtered, dropped: Counter[str], faults: _Faults) -> None:
    """Fail a source that is too malformed, or of which the rules leave nothing."""
    source, records, malformed = filtered.records.source, len(filtered.records), dropped["malformed"]
    if malformed > 1 and malformed / records > filtered.options.max_malformed:
        places = ", ".join(dict.fromkeys(faults.places["malformed"]))
        raise TooMuchLost(
            f"{malformed:,} of {records:,} records ({malformed / records:.1%}) are malformed, first at "
            f"{places}. Mend them, check --text-column, or raise --max-malformed to drop them.",
            records,
            dropped,
            source,
        )
    if dropped.total() == records:
        options = {rule.reason: rule.option for rule in rules_for(filtered.options)}
        reasons = "; ".join(f"{n:,} {reason} ({options[reason]})" for reason, n in sorted(dropped.items()))
        raise TooMuchLost(
            f"no document is left of {records:,} records: {reasons}. Change those options."
            if records
            else "no document is left, since its files hold no records. Add data, or skip the source.",
            records,
            dropped,
            source,
        )
