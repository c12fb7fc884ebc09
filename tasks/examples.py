"""Examples for the report: documents on both sides of each rule, and changes that each edit made.

The texts of documents are decoded from the parts, since a compressed input cannot be read from the middle.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from corpusmill.curation.duplicates import EXAMPLES
from corpusmill.curation.excerpts import Excerpt, first_difference, repeated_passage
from corpusmill.curation.rules import Rule, edit_column, rules_for
from corpusmill.encoders.base import Encoder
from corpusmill.store.manifest import Example
from corpusmill.store.parts import Page, SourceRecords, read_details
from corpusmill.tasks.count import Occurrence, Tally
from corpusmill.tasks.select import Selection
from corpusmill.text import storable

_OPENING_TOKENS, _OPENING = 300, 400  # The second is in characters.
_SEARCHED_TOKENS = 8000  # For a repeated passage or a difference.
_OF_REPETITION = re.compile(r"repetition|signals\.(repeated|top)_.*")


def gather_examples(selection: Selection, tally: Tally, encoder: Encoder) -> list[Example]:
    """What a blocklist drops is not shown, since it may be there to be taken down."""
    examples = list(_edit_examples(selection, tally))
    for rule in rules_for(selection.options):
        dropped = [seen for seen in tally.occurrences.get(rule.reason, [])[:EXAMPLES] if seen.value("length")]
        if dropped and rule.reason != "blocked":
            examples += [_example(rule, seen, selection, encoder, is_kept=False) for seen in dropped]
            nearest = tally.nearest.get(rule.reason, [])
            examples += [_example(rule, seen, selection, encoder, is_kept=True) for _, seen in nearest]
    return examples


def _example(rule: Rule, seen: Occurrence, selection: Selection, encoder: Encoder, is_kept: bool) -> Example:
    def decode(stored: SourceRecords | Page, record: int, tokens: int = _SEARCHED_TOKENS) -> str:
        with suppress(OSError):  # Another source's parts may have been cleaned away.
            return storable(encoder.decode(stored.read_opening(record, tokens)))
        return ""

    columns = [scale.column for scale in rule.test.scales.values()] if rule.test else []
    facts: dict[str, Any] = {
        "text": decode(selection.records, seen.record, _OPENING_TOKENS)[:_OPENING],
        "values": {
            column: round(seen.value(column), 4) for column in columns if seen.value(column) is not None
        },
    }
    if rule.reason == "contaminated" and selection.benchmarks:
        benchmark, file, row = selection.benchmarks.locate(string := seen.value("benchmark_string"))
        facts.update(
            match_place=f"{benchmark}: {file} row {row}", match_text=selection.benchmarks.openings[string]
        )
    elif (
        not is_kept and selection.duplicates and (original := selection.duplicates.originals.get(seen.record))
    ):
        facts.update(match_place=original.place, measure=round(original.similarity, 3))
        facts["match_text"] = decode(original.page, original.record, _OPENING_TOKENS)[:_OPENING]
        if rule.reason == "near_duplicate":
            texts = decode(selection.records, seen.record), decode(original.page, original.record)
            facts |= _marked(*first_difference(*texts))
    elif any(map(_OF_REPETITION.fullmatch, columns)):
        facts |= _marked(*filter(None, [repeated_passage(decode(selection.records, seen.record))]))
    return Example(reason=rule.reason, place=seen.place, is_kept=is_kept, **facts)


def _edit_examples(selection: Selection, tally: Tally) -> Iterator[Example]:
    for name in selection.derived.cleaning.edits:
        for seen in tally.occurrences.get(edit_column(name), [])[:EXAMPLES]:
            page = selection.records.page_of(seen.record)
            in_part = page.first_in_chunk + seen.record - page.records.start
            if change := read_details(page.stored.path)["edits"].get(name, {}).get(str(in_part)):
                yield Example(reason=edit_column(name), place=seen.place, **_marked(*change))


def _marked(*excerpts: Excerpt) -> dict[str, Any]:
    """Fields of an `Example`: its text, and any match."""
    facts: dict[str, Any] = {}
    for prefix, (before, marked, after) in zip(("", "match_"), excerpts, strict=False):
        facts[f"{prefix}text"] = before + marked + after
        facts[f"{prefix}marked"] = len(before), len(before) + len(marked)
    return facts
