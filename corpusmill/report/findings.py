"""What a build says of itself beyond its counts: its notes and its warnings."""

import numpy as np

from corpusmill.encoders.base import Encoder
from corpusmill.errors import Diagnostic
from corpusmill.readers.types import ReadPlan
from corpusmill.report.accounts import Decided, Tally
from corpusmill.report.drops import benchmark_fields, drop_examples, tell_of_benchmarks
from corpusmill.report.unknown import commonest
from corpusmill.store.manifest import Findings
from corpusmill.text import storable

NOTABLE_UNKNOWN_RATE = 0.01


def gather_findings(
    plan: ReadPlan, decided: Decided, tally: Tally, encoder: Encoder, more_warnings: list[str]
) -> Findings:
    counts = (part.read_unknown_characters() for part in decided.records.parts)
    unknown = commonest(counts) if tally.sums["unknown_tokens"] else []
    warnings = [*map(storable, plan.warnings), *more_warnings]
    if (rate := tally.sums["unknown_tokens"] / max(tally.sums["text_tokens"], 1)) > NOTABLE_UNKNOWN_RATE:
        examples = " ".join(repr(character) for character, _ in unknown[:3])
        warnings.append(
            Diagnostic(
                "unknown_tokens",
                f"{rate:.1%} of tokens are unknown to the tokenizer{f', most often {examples}' if examples else ''}. "
                "The report lists the characters.",
            )
        )
    for reason, count, what in (
        ("malformed", tally.dropped["malformed"], "malformed records dropped"),
        ("repaired", tally.sums["repaired"], "records with invalid bytes, now U+FFFD"),
    ):
        if count:
            warnings.append(
                Diagnostic(reason, f"{what}: {count:,}, first at {tally.occurrences[reason][0].place}.")
            )
    if len({name.lower() for name in plan.text_fields}) > 1 and not decided.options.text_column:
        warnings.append(
            Diagnostic(
                "text_fields",
                f"its files give their text in different fields: {storable(', '.join(plan.text_fields))}. "
                "If one of them is not text, pass --exclude or --text-column.",
            )
        )
    if not tally.sums["documents"] and not tally.dropped["in_validation"]:
        warnings.append("its set is empty: all its documents are copies. --prefer ranks it higher.")
    benchmarks = benchmark_fields(decided, tally)
    notes, doubts = tell_of_benchmarks(benchmarks, decided.options)
    return Findings(
        text_fields=[storable(name) for name in plan.text_fields],
        text_unit=plan.text_unit,
        notes=[storable(note) for note in plan.notes] + notes,
        warnings=warnings + doubts + (decided.benchmarks.warnings if decided.benchmarks else []),
        left_out=[(storable(path), storable(why)) for path, why in plan.left_out],
        places={
            what: [seen.place for seen in occurrences] for what, occurrences in tally.occurrences.items()
        },
        lengths=np.trim_zeros(tally.histograms["length"], "b").tolist(),
        unknown_characters=unknown,
        histograms={name: counts.tolist() for name, counts in tally.histograms.items() if name != "length"},
        examples=drop_examples(decided, tally, encoder),
        benchmarks=benchmarks,
    )
