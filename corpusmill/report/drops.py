"""Showing what the filters did: a few dropped documents beside what they matched, and what benchmarks cost."""

from collections import Counter
from contextlib import suppress

import numpy as np

from corpusmill.curation.verdicts import REASONS
from corpusmill.encoders.base import Encoder
from corpusmill.report.accounts import Decided, Occurrence, Tally
from corpusmill.settings.model import FilterOptions
from corpusmill.store.manifest import BenchmarkField, Example
from corpusmill.store.records import SourceRecords
from corpusmill.store.tables import describe_place
from corpusmill.text import storable

_EXAMPLES = 3  # For each reason.
_TOKENS, _CHARACTERS = 300, 400  # Of a document's opening.


def drop_examples(decided: Decided, tally: Tally, encoder: Encoder) -> list[Example]:
    """The texts are decoded from the parts, since a compressed input cannot be read from the middle."""

    def opening(records: SourceRecords, record: int) -> str:
        with suppress(OSError):  # Another source's parts may have been cleaned away.
            return storable(encoder.decode(records.read_opening(record, _TOKENS))[:_CHARACTERS])
        return ""

    def example(reason: str, seen: Occurrence) -> Example:
        match_place = match_text = measure = None
        if reason == "repetitive":
            measure = float(seen.row["repetition"])
        elif reason == "contaminated" and decided.benchmarks:
            benchmark, file, row = decided.benchmarks.locate(string := int(seen.row["benchmark_string"]))
            match_place, match_text = f"{benchmark}: {file} row {row}", decided.benchmarks.openings[string]
        elif reason.endswith("duplicate") and (copies := decided.copies):
            match = {
                name: column[0].as_py() for name, column in copies.matches(np.array([seen.record])).items()
            }
            source, record = copies.places.find(int(copies.originals[seen.record]))
            file_format = next(file.format for file in source.inputs if file.path == match["match_file"])
            match_place = (
                f"{source.source}: {describe_place(match['match_file'], file_format, match['match_row'])}"
            )
            match_text, measure = opening(source, record), match["similarity"]
        return Example(
            reason=reason,
            place=seen.place,
            text=opening(decided.records, seen.record),
            match_place=match_place,
            match_text=match_text,
            measure=measure and round(measure, 3),
        )

    return [
        example(reason, seen)
        for reason in REASONS
        for seen in tally.occurrences.get(reason, [])[:_EXAMPLES]
        if seen.row["length"]
    ]


def benchmark_fields(decided: Decided, tally: Tally) -> list[BenchmarkField]:
    """A row for each field of each benchmark."""
    if not (loaded := decided.benchmarks):
        return []
    index, unsearched = loaded.index, loaded.index.count_unsearched_items()
    is_found = np.zeros(len(index.item), np.bool_)
    for part in decided.records.parts:
        is_found[part.benchmark_strings] = True
    is_found = is_found[index.original]
    documents, tokens = Counter[tuple[int, int]](), Counter[tuple[int, int]]()
    for string, count in tally.contaminated.items():
        key = int(index.benchmark[string]), int(index.field[string])
        documents[key] += count
        tokens[key] += tally.contaminated_tokens[string]
    rows = []
    for pair in np.unique(index.benchmark * len(index.fields) + index.field).tolist():
        benchmark, field = divmod(pair, len(index.fields))
        items = np.zeros(len(loaded.items[benchmark]), np.bool_)
        items[index.item[is_found & (index.benchmark == benchmark) & (index.field == field)]] = True
        rows.append(
            BenchmarkField(
                benchmark=loaded.names[benchmark],
                field=index.fields[field],
                items=len(items),
                unsearched_items=unsearched[benchmark],
                found=f"{int.from_bytes(np.packbits(items, bitorder='little').tobytes(), 'little'):x}",
                documents=documents[benchmark, field],
                tokens=tokens[benchmark, field],
            )
        )
    return rows


def tell_of_benchmarks(fields: list[BenchmarkField], options: FilterOptions) -> tuple[list[str], list[str]]:
    """A note on the field that costs most, and a warning for each benchmark with items that cannot be found."""
    notes = []
    if fields and (worst := max(fields, key=lambda field: field.tokens)).documents:
        count, outcome = (
            sum(field.documents for field in fields),
            "dropped" if options.drop_contaminated else "kept",
        )
        notes.append(
            f"Documents that hold a benchmark's item: {count:,}, {outcome}. The field {worst.field!r} of "
            f"{worst.benchmark} costs most, {worst.tokens:,} tokens. PATH::FIELD searches for one field alone."
        )
    # A benchmark may be given twice, whole and by one field. The count of the one that finds more stands.
    ranked = sorted(fields, key=lambda field: -field.unsearched_items)
    return notes, [
        f"{field.unsearched_items:,} of the {field.items:,} items of {name} cannot be found, so documents that "
        "hold them stay. They are too short, or nothing but what many items share. A lower --overlap finds more."
        for name, field in {field.benchmark: field for field in ranked}.items()
        if field.unsearched_items
    ]
