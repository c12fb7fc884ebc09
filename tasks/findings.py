"""Findings: what a build says of itself beyond its counts. They are notes, warnings and examples."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from corpusmill.curation.rules import REASONS, rules_for
from corpusmill.encoders.base import Encoder
from corpusmill.encoders.unknown import commonest
from corpusmill.errors import Diagnostic
from corpusmill.readers.types import ReadPlan
from corpusmill.runs.plan import Job, RunPlan
from corpusmill.settings.model import FilterOptions, Pack
from corpusmill.store.manifest import BenchmarkField, Findings
from corpusmill.store.parts import read_details
from corpusmill.tasks.count import SIMILARITY, Tally
from corpusmill.tasks.examples import gather_examples
from corpusmill.tasks.select import Selection
from corpusmill.text import storable

if TYPE_CHECKING:
    from corpusmill.chat.encoder import ChatEncoder

NOTABLE_UNKNOWN_RATE = 0.01
_SHOWN = 200  # Characters at each end of a stretch of a conversation.
_MARKER = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,30}\]")


def gather_findings(
    reading: ReadPlan,
    selection: Selection,
    tally: Tally,
    job: Job,
    plan: RunPlan,
    more_warnings: list[str],
) -> Findings:
    encoder, tests = plan.encoder, {rule.reason: rule.test for rule in rules_for(job.options) if rule.test}
    conditions = {reason: test.condition for reason, test in tests.items() if test.condition}
    scales = {name: scale for test in tests.values() for name, scale in test.scales.items()}
    if "similarity" in tally.histograms:
        conditions[SIMILARITY.reason] = f"similarity < {plan.settings.similarity:g}"
        scales["similarity"] = SIMILARITY.model_copy(update={"thresholds": [plan.settings.similarity]})
    counts = (read_details(part.path)["unknown_characters"] for part in selection.records.parts)
    unknown = commonest(counts) if tally.sums["unknown_tokens"] else []
    benchmarks = _benchmark_fields(selection, tally)
    notes = [*reading.notes, *_benchmark_notes(benchmarks, job.options)]
    warnings = [
        *reading.warnings,
        *more_warnings,
        *_warnings(reading, selection, tally, unknown),
        *_benchmark_warnings(benchmarks),
        *(selection.benchmarks.warnings if selection.benchmarks else []),
    ]
    if job.chat and job.token_files:
        from corpusmill.chat.encoder import chat_encoder

        chats = chat_encoder(job.chat, encoder)
        notes += _chat_notes(chats, tally, job.packing.pack)
        warnings += _marker_warnings(chats)
    if job.chat:
        warnings += _chat_warnings(selection, tally)
    return Findings(
        text_fields=list(map(storable, reading.text_fields)),
        text_unit=reading.text_unit,
        notes=list(map(storable, notes)),
        warnings=list(map(storable, warnings)),
        left_out=[(storable(path), storable(why)) for path, why in reading.left_out],
        places={
            what: [seen.place for seen in occurrences] for what, occurrences in tally.occurrences.items()
        },
        lengths=np.trim_zeros(tally.histograms["length"], "b").tolist(),
        unknown_characters=unknown,
        histograms={name: counts.tolist() for name, counts in tally.histograms.items() if name != "length"},
        conditions=conditions,
        scales=scales,
        examples=gather_examples(selection, tally, encoder),
        benchmarks=benchmarks,
        conversation=_first_conversation(selection, encoder) if job.chat and job.token_files else [],
    )


def _warnings(
    reading: ReadPlan, selection: Selection, tally: Tally, unknown: list[tuple[str, int]]
) -> Iterator[str]:
    if (rate := tally.sums["unknown_tokens"] / max(tally.sums["text_tokens"], 1)) > NOTABLE_UNKNOWN_RATE:
        examples = " ".join(repr(character) for character, _ in unknown[:3])
        yield Diagnostic(
            "unknown_tokens",
            f"{rate:.1%} of tokens are unknown to the tokenizer{f', most often {examples}' if examples else ''}. "
            "The report lists the characters.",
        )
    for reason, count, what in (
        ("malformed", tally.dropped["malformed"], "malformed records dropped"),
        ("repaired", tally.sums["repaired"], "records with invalid bytes, now U+FFFD"),
    ):
        if count:
            yield Diagnostic(reason, f"{what}: {count:,}, first at {tally.occurrences[reason][0].place}.")
    for name, count in (+tally.by_name["unscored"]).items():
        yield Diagnostic("unscored", f"records that the table of --score {name} does not list: {count:,}.")
    if len({name.lower() for name in reading.text_fields}) > 1 and not selection.options.text_column:
        yield Diagnostic(
            "text_fields",
            f"its files give their text in different fields: {', '.join(reading.text_fields)}. "
            "If one of them is not text, pass --exclude or --text-column.",
        )
    if not tally.sums["documents"] and not tally.dropped["in_validation"]:
        yield "its dataset is empty: all its documents are duplicates. --prefer ranks it higher."


def _benchmark_fields(selection: Selection, tally: Tally) -> list[BenchmarkField]:
    """A row for each field of each benchmark."""
    if not (loaded := selection.benchmarks):
        return []
    index, unsearched = loaded.index, loaded.index.count_unsearched_items()
    is_found = np.zeros(len(index.item), np.bool_)
    is_found[list(tally.benchmark_strings)] = True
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


def _benchmark_notes(fields: list[BenchmarkField], options: FilterOptions) -> Iterator[str]:
    if fields and (worst := max(fields, key=lambda field: field.tokens)).documents:
        count = sum(field.documents for field in fields)
        outcome = "dropped" if options.drop_contaminated else "kept"
        yield (
            f"Documents that hold a benchmark's item: {count:,}, {outcome}. The field {worst.field!r} of "
            f"{worst.benchmark} costs most, {worst.tokens:,} tokens. PATH::FIELD searches for one field alone."
        )


def _benchmark_warnings(fields: list[BenchmarkField]) -> Iterator[str]:
    # A benchmark may be given twice, whole and by one field. The count of the one that finds more stands.
    ranked = sorted(fields, key=lambda field: -field.unsearched_items)
    for name, field in {field.benchmark: field for field in ranked}.items():
        if field.unsearched_items:
            yield Diagnostic(
                "unsearched_items",
                f"{field.unsearched_items:,} of the {field.items:,} items of {name} cannot be found, so documents "
                "that hold them stay. They are too short, or nothing but what many items share. "
                "A lower --overlap finds more.",
            )


def _first_conversation(selection: Selection, encoder: Encoder) -> list[str]:
    """The first that is kept, cut so that every second stretch is trained on."""
    from corpusmill.chat.display import decode_stretches

    for page in selection.records.pages:
        if len(kept := np.flatnonzero(selection.verdicts[page.records].kept)):
            ids, mask = (page.stored.read_opening(kept[0], 1 << 14, array) for array in ("ids", "mask"))
            return [
                text if len(text) <= 2 * _SHOWN else f"{text[:_SHOWN]} … {text[-_SHOWN:]}"
                for text in decode_stretches(encoder, ids, mask)[:9]
            ]
    return []


def _chat_notes(chats: "ChatEncoder", tally: Tally, pack: Pack) -> Iterator[str]:
    if typed := tally.sums["typed_specials"]:
        yield f"Special tokens that are typed inside messages stay text: {typed:,}."
    if ending := chats.renderer.ending:
        last = chats.special.findall(ending)[-1:]
        token = chats.encoder.token_id(last[0] if last else ending)
        if token is None or token != chats.encoder.info.eos_id:
            which = repr(ending) if token is None else f"{last[0] if last else ending} (id {token})"
            yield f"Answers end with {which}, which is not the tokenizer's EOS. Stop generating on it."
    if pack != "best-fit":
        yield (
            "A training window can part an answer from its question. "
            "--pack best-fit with --seq-len keeps each conversation in one block."
        )


def _marker_warnings(chats: "ChatEncoder") -> Iterator[str]:
    markers = dict.fromkeys(_MARKER.findall(chats.renderer.trial_text))
    if split := [marker for marker in markers if chats.encoder.token_id(marker) is None]:
        yield Diagnostic(
            "split_markers",
            f"the template's markers are not single tokens of this tokenizer: {' '.join(split)}. "
            "Check that the two belong together. --chat-template plain needs no markers.",
        )


def _chat_warnings(selection: Selection, tally: Tally) -> Iterator[str]:
    if unknown := tally.sums["trained_unknown"]:
        yield Diagnostic(
            "trained_unknown",
            f"trained tokens that are unknown to the tokenizer: {unknown:,}. A model will learn to write them.",
        )
    causes = selection.records.causes
    if "malformed" in causes:
        yield Diagnostic(
            "malformed_chat",
            f"{tally.occurrences['malformed'][0].place} is malformed: {causes['malformed']}.",
        )
    for reason in ("no_answer", "template", "too_long"):
        if count := tally.dropped[reason]:
            cause = causes.get(reason, REASONS[reason][1])
            place = tally.occurrences[reason][0].place
            yield Diagnostic(
                reason, f"conversations dropped as {reason}: {count:,}, first at {place} ({cause})."
            )
