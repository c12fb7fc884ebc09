"""Encoding a sample of a source, and scaling its counts and time to the whole."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill.assemble.splits import Splitting, split_hashes
from corpusmill.curation.exact import ENTRY, pair_with_first
from corpusmill.curation.measures import Measures, identify_records, measure_records
from corpusmill.curation.near import SKETCH_BYTES
from corpusmill.curation.verdicts import Verdict, Verdicts, count_reasons, judge
from corpusmill.encoders.base import Encoder
from corpusmill.errors import DataError, explain
from corpusmill.estimate.preview import Opening, length_percentiles, openings, sample_documents
from corpusmill.estimate.validation import Documents, estimate_validation
from corpusmill.readers.batches import assemble
from corpusmill.readers.encoding import refuse_other_encoding, refuse_rare_accents
from corpusmill.readers.first_records import plan_first_records
from corpusmill.readers.sample import SPOT_BYTES, Spot, read_spot
from corpusmill.readers.spans import FileSpan
from corpusmill.readers.types import BATCH_BYTES, ReadPlan, TextBatch, is_garbled, is_repaired
from corpusmill.report.accounts import refuse_losses
from corpusmill.report.findings import NOTABLE_UNKNOWN_RATE
from corpusmill.report.unknown import UnknownCharacters, commonest
from corpusmill.runs.plan import Job, RunPlan
from corpusmill.sources.types import Listing
from corpusmill.store.manifest import Accounts
from corpusmill.store.parts import CharacterCounts, Rows
from corpusmill.store.summary import main_loss
from corpusmill.store.tables import describe_place
from corpusmill.text import storable
from corpusmill.workers.threads import Workers


class _Measured(NamedTuple):
    rows: Rows  # Their `file` is the number of their spot.
    factors: list[tuple[float, float]]  # For each spot: per record and per byte.
    seconds: float  # For all that the spots stand for.
    openings: list[Opening]
    unknown: CharacterCounts
    causes: dict[str, str]  # As in a part of conversations.


def extrapolate(
    job: Job, plan: RunPlan, listing: Listing, spots: list[Spot], workers: Workers
) -> dict[str, Any]:
    """Fields of a `SourceEstimate`, and `is_validation_in_doubt`. Raises as a run would on these records."""
    encoder, measures = plan.encoder, _measures(job, plan)
    for spot in {spot.span.layouts: spot for spot in spots}.values():
        _measure(
            {0: replace(spot, limit=1)}, job, measures, encoder
        )  # Loads or compiles the kernels, untimed.
    samples = workers.gather(lambda group: _measure(group, job, measures, encoder), _groups(spots))
    return _count(job, plan, listing, [spot.span for spot in spots], samples)


def count_trial(job: Job, plan: RunPlan, listing: Listing, limit: int) -> tuple[ReadPlan, dict[str, Any]]:
    """As `extrapolate`, for a run with --limit. Its records are all encoded, so the counts are exact."""
    encoder, measures = plan.encoder, _measures(job, plan)
    encoder.encode(["A thread sets up its engine on first use."])
    spans: list[FileSpan] = []
    samples: list[_Measured] = []

    def measure(span: FileSpan, batch: TextBatch) -> None:
        is_new_file = span not in spans[-1:]
        spans.extend([span] * is_new_file)
        numbered = replace(batch, file=np.full_like(batch.file, len(spans) - 1))
        samples.append(_encode([numbered], job, measures, encoder)._replace(factors=[(1, 1)] * is_new_file))

    reading = plan_first_records(listing, job.options, job.condition, limit, measure)
    return reading, _count(job, plan, listing, spans, samples)


def _measures(job: Job, plan: RunPlan) -> Measures:
    return Measures.for_filters(job.options, job.benchmarks, sketches=plan.needs_sketches(job))


def _count(
    job: Job, plan: RunPlan, listing: Listing, spans: list[FileSpan], samples: list[_Measured]
) -> dict[str, Any]:
    rows = np.concatenate([sample.rows for sample in samples])
    factors = np.array([pair for sample in samples for pair in sample.factors], np.float64)
    exact = bool((factors == 1).all())
    per_record, per_byte = factors[rows["file"]].T
    verdicts = judge(rows, job.options)
    causes = {kind: cause for sample in reversed(samples) for kind, cause in sample.causes.items()}
    _refuse_losses(job, spans, rows, verdicts, causes, exact=exact)
    exact &= not job.options.dedup or not (plan.compares_sources or job.options.near_dedup)
    if job.options.dedup and exact:
        verdicts[_duplicates(rows, verdicts)] = Verdict.duplicate

    kept, longest = verdicts == Verdict.kept, job.options.max_doc_tokens or np.inf
    lengths = np.where(rows["length"] > longest, per_record * min(longest, 2**62), per_byte * rows["length"])
    counts = Accounts(documents=round(per_record[kept].sum()), text_tokens=round(lengths[kept].sum()))
    dropped = count_reasons(verdicts, per_record)
    records = counts.documents + sum(dropped.values())
    ids_bytes = per_byte @ rows["length"] * (plan.encoder.info.dtype.itemsize + bool(job.chat))
    whole = {column: per_byte[kept] @ rows[column][kept] for column in ("length", "bytes", "unknown")}

    paths, delimiters = [storable(span.files[0].path) for span in spans], plan.specials_of(job).per_document
    splitting = Splitting(listing, job.options, plan.settings)
    documents = Documents(
        hashes=split_hashes(rows)[kept],
        is_given=splitting.are_given(paths)[rows["file"][kept]],
        lengths=rows["length"][kept].clip(max=min(longest, 2**62)) + delimiters,
        documents=per_record[kept],
        tokens=(lengths + per_record * delimiters)[kept],
    )
    validation = estimate_validation(documents, splitting, exact=exact)
    warnings = main_loss(records, dropped) + validation.warnings
    if (rate := whole["unknown"] / whole["length"]) > NOTABLE_UNKNOWN_RATE:
        warnings.append(f"{'' if exact else 'about '}{rate:.1%} of tokens are unknown to the tokenizer.")
    if job.options.dedup and not exact:
        flag = "--near-dedup" if job.options.near_dedup else "--dedup"
        warnings.append(f"a sample cannot tell how much {flag} drops, so duplicates are counted as kept.")
    return {
        "exact": exact,
        "records": records,
        "documents": counts.documents,
        "dropped": dropped,
        "tokens": counts.text_tokens + counts.documents * delimiters,
        "val_documents": validation.documents,
        "val_tokens": validation.tokens,
        "is_validation_in_doubt": validation.is_in_doubt,
        "bytes_per_token": whole["bytes"] / whole["length"],
        "unknown_rate": rate,
        "unknown_characters": commonest(sample.unknown for sample in samples),
        "lengths": length_percentiles(rows["length"][kept], per_record[kept]),
        "samples": sample_documents((one for each in samples for one in each.openings), paths, plan.encoder),
        "output_bytes": plan.bytes_needed(job, counts),
        "cache_bytes": round(ids_bytes)
        + records * (rows.dtype.itemsize + SKETCH_BYTES * plan.needs_sketches(job)),
        "core_seconds": round(sum(sample.seconds for sample in samples), 3),
        "warnings": warnings,
    }


def _groups(spots: list[Spot]) -> Iterator[dict[int, Spot]]:
    """The spots by number. Small files are encoded together, as in a run."""
    group, size = {}, 0
    for number, spot in enumerate(spots):
        group[number] = spot
        size += min(spot.span.size, spot.limit)
        if size >= SPOT_BYTES or number == len(spots) - 1:
            yield group
            group, size = {}, 0


def _measure(group: dict[int, Spot], job: Job, measures: Measures, encoder: Encoder) -> _Measured:
    encoder.encode(["A thread sets up its engine on first use."])
    readings = [read_spot(spot) for spot in group.values()]
    excerpts = [
        e._replace(file=number) for number, r in zip(group, readings, strict=True) for e in r.excerpts
    ]
    measured = _encode(assemble(excerpts, BATCH_BYTES), job, measures, encoder)
    pace = measured.seconds / max(sum(e.size for e in excerpts), 1)
    seconds = sum(r.seconds + pace * r.per_byte * sum(e.size for e in r.excerpts) for r in readings)
    return measured._replace(factors=[(r.per_record, r.per_byte) for r in readings], seconds=seconds)


def _encode(batches: Iterable[TextBatch], job: Job, measures: Measures, encoder: Encoder) -> _Measured:
    """With no factors yet, and the seconds that these batches alone took."""
    started, unknown = time.perf_counter(), UnknownCharacters(encoder)
    found, all_rows, causes = [], [], dict[str, str]()
    for batch in batches:
        rows = identify_records(batch, measures)
        if job.chat:
            from corpusmill.chat.rows import measure_conversations

            chats, _ = measure_conversations(rows, batch, job.chat, encoder, Encoder.encode, measures)
            batch, encoded = chats.batch, (chats.tokens.ids, chats.tokens.offsets)
            causes = chats.causes | causes
        else:
            encoded = encoder.encode(batch.texts)
            measure_records(rows, batch, encoded, encoder.info.unk_id, measures)
        all_rows.append(rows)
        found += openings(rows, judge(rows, job.options) == Verdict.kept, encoded)
        paused = time.perf_counter()  # The first count loads a kernel.
        unknown.add(batch.texts, rows)
        started += time.perf_counter() - paused
    return _Measured(
        np.concatenate(all_rows), [], time.perf_counter() - started, found, unknown.counts(), causes
    )


def _duplicates(rows: Rows, verdicts: Verdicts) -> NDArray[np.int64]:
    entries = np.empty(len(rows), ENTRY)
    entries["hash"], entries["ids_hash"], entries["number"] = (
        rows["hash"],
        rows["ids_hash"],
        np.arange(len(rows)),
    )
    return pair_with_first(entries[verdicts == Verdict.kept])[0]


def _refuse_losses(
    job: Job, spans: list[FileSpan], rows: Rows, verdicts: Verdicts, causes: dict[str, str], *, exact: bool
) -> None:
    """Fail as a run would on these records."""
    files = [(storable(span.files[0].path), span.layouts[0].format) for span in spans]

    def describe(some: Rows) -> list[str]:
        places: list[tuple[int, int]] = some[["file", "row"]].tolist()
        return [describe_place(*files[spot], row) if exact else files[spot][0] for spot, row in places]

    garbled = rows[is_garbled(rows["status"])]
    try:
        for spot in np.unique(garbled["file"]).tolist():
            its, records = garbled["row"][garbled["file"] == spot], int((rows["file"] == spot).sum())
            refuse_other_encoding(*files[spot], records=records, garbled=len(its), first_row=int(its[0]))
        repaired = (spans[spot] for spot in np.unique(rows["file"][is_repaired(rows["status"])]).tolist())
        refuse_rare_accents({span.files[0].path: span for span in repaired}, job.options.encoding)
        if job.chat:
            from corpusmill.report.conversations import refuse_faults

            refuse_faults(job.label, [rows], describe, causes, job.options)
        dropped, places = count_reasons(verdicts), describe(rows[verdicts == Verdict.malformed][:3])
        refuse_losses(job.label, len(rows), dropped, list(dict.fromkeys(places)), job.options.max_malformed)
    except DataError as error:
        if exact:
            raise
        raise DataError(
            f"in a sample, {explain(error, job.label).about(job.label)}", source=job.label
        ) from None
