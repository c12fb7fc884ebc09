"""Encoding a sample of a source, and scaling its counts and time to the whole."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill.curation.exact import ENTRY, pair_with_first
from corpusmill.curation.measures import Measures, identify_records, measure_records
from corpusmill.curation.near import SKETCH_BYTES
from corpusmill.curation.verdicts import Verdict, Verdicts, count_reasons, judge
from corpusmill.encoders.base import Encoder
from corpusmill.errors import DataError
from corpusmill.readers.batches import assemble
from corpusmill.readers.encoding import refuse_other_encoding
from corpusmill.readers.first_records import plan_first_records
from corpusmill.readers.sample import SPOT_BYTES, Spot, read_spot
from corpusmill.readers.spans import FileSpan
from corpusmill.readers.types import BATCH_BYTES, ReadPlan, Status, TextBatch
from corpusmill.report.accounts import refuse_losses
from corpusmill.report.findings import NOTABLE_UNKNOWN_RATE
from corpusmill.runs.plan import Job, RunPlan
from corpusmill.sources.types import Listing
from corpusmill.store.manifest import Accounts
from corpusmill.store.parts import Rows
from corpusmill.store.tables import describe_place
from corpusmill.text import storable
from corpusmill.workers.threads import Workers


class _Measured(NamedTuple):
    rows: Rows  # Their `file` is the number of their spot.
    factors: list[tuple[float, float]]  # For each spot: per record and per byte.
    seconds: float  # For all that the spots stand for.


def extrapolate(job: Job, plan: RunPlan, spots: list[Spot], workers: Workers) -> dict[str, Any]:
    """Fields of a `SourceEstimate`. Raises as a run would if the records are not fit to build."""
    encoder, measures = plan.encoder, _measures(job, plan)
    for spot in {spot.span.layouts: spot for spot in spots}.values():
        _measure({0: replace(spot, limit=1)}, measures, encoder)  # Loads or compiles the kernels, untimed.
    samples = workers.gather(lambda group: _measure(group, measures, encoder), _groups(spots))
    return _count(job, plan, [spot.span for spot in spots], samples)


def count_trial(job: Job, plan: RunPlan, listing: Listing, limit: int) -> tuple[ReadPlan, dict[str, Any]]:
    """As `extrapolate`, for a run with --limit. Its records are all encoded, so the counts are exact."""
    encoder, measures = plan.encoder, _measures(job, plan)
    encoder.encode(["A thread sets up its engine on first use."])
    spans: list[FileSpan] = []
    samples: list[_Measured] = []

    def measure(span: FileSpan, batch: TextBatch) -> None:
        started, rows = time.perf_counter(), identify_records(batch, measures)
        measure_records(rows, batch, encoder.encode(batch.texts), encoder.info.unk_id, measures)
        is_new_file = span not in spans[-1:]
        spans.extend([span] * is_new_file)
        rows["file"] = len(spans) - 1
        samples.append(_Measured(rows, [(1, 1)] * is_new_file, time.perf_counter() - started))

    reading = plan_first_records(listing, job.options, limit, measure)
    return reading, _count(job, plan, spans, samples)


def _measures(job: Job, plan: RunPlan) -> Measures:
    return Measures.for_filters(job.options, job.benchmarks, sketches=plan.needs_sketches(job))


def _count(job: Job, plan: RunPlan, spans: list[FileSpan], samples: list[_Measured]) -> dict[str, Any]:
    rows = np.concatenate([sample.rows for sample in samples])
    factors = np.array([pair for sample in samples for pair in sample.factors], np.float64)
    exact = bool((factors == 1).all())
    per_record, per_byte = factors[rows["file"]].T
    verdicts = judge(rows, job.options)
    _refuse_losses(job, spans, rows, verdicts, exact=exact)
    exact &= not job.options.dedup or not (plan.compares_sources or job.options.near_dedup)
    if job.options.dedup and exact:
        verdicts[_duplicates(rows, verdicts)] = Verdict.duplicate

    kept, longest = verdicts == Verdict.kept, job.options.max_doc_tokens or np.inf
    lengths = np.where(rows["length"] > longest, per_record * min(longest, 2**62), per_byte * rows["length"])
    counts = Accounts(documents=round(per_record[kept].sum()), text_tokens=round(lengths[kept].sum()))
    dropped = count_reasons(verdicts, per_record)
    records = counts.documents + sum(dropped.values())
    ids_bytes = per_byte @ rows["length"] * plan.encoder.info.dtype.itemsize
    warnings = []
    if (
        rate := per_byte[kept] @ rows["unknown"][kept] / (per_byte[kept] @ rows["length"][kept])
    ) > NOTABLE_UNKNOWN_RATE:
        warnings.append(f"{'' if exact else 'about '}{rate:.1%} of tokens are unknown to the tokenizer.")
    if job.options.dedup and not exact:
        flag = "--near-dedup" if job.options.near_dedup else "--dedup"
        warnings.append(f"a sample cannot tell how much {flag} drops, so duplicates are counted as kept.")
    return {
        "exact": exact,
        "records": records,
        "documents": counts.documents,
        "dropped": dropped,
        "tokens": counts.text_tokens + counts.documents * plan.specials.per_document,
        "output_bytes": plan.bytes_needed(counts),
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


def _measure(group: dict[int, Spot], measures: Measures, encoder: Encoder) -> _Measured:
    encoder.encode(["A thread sets up its engine on first use."])
    readings = [read_spot(spot) for spot in group.values()]
    excerpts = [
        e._replace(file=number) for number, r in zip(group, readings, strict=True) for e in r.excerpts
    ]
    started = time.perf_counter()
    rows = []
    for batch in assemble(excerpts, BATCH_BYTES):
        rows.append(identify_records(batch, measures))
        measure_records(rows[-1], batch, encoder.encode(batch.texts), encoder.info.unk_id, measures)
    pace = (time.perf_counter() - started) / max(sum(e.size for e in excerpts), 1)
    seconds = sum(r.seconds + pace * r.per_byte * sum(e.size for e in r.excerpts) for r in readings)
    return _Measured(np.concatenate(rows), [(r.per_record, r.per_byte) for r in readings], seconds)


def _duplicates(rows: Rows, verdicts: Verdicts) -> NDArray[np.int64]:
    entries = np.empty(len(rows), ENTRY)
    entries["hash"], entries["ids_hash"], entries["number"] = (
        rows["hash"],
        rows["ids_hash"],
        np.arange(len(rows)),
    )
    return pair_with_first(entries[verdicts == Verdict.kept])[0]


def _refuse_losses(job: Job, spans: list[FileSpan], rows: Rows, verdicts: Verdicts, *, exact: bool) -> None:
    """Fail as a run would on these records."""
    files = [(storable(span.files[0].path), span.layouts[0].format) for span in spans]
    malformed = rows[verdicts == Verdict.malformed][["file", "row"]][:3].tolist()
    places = [
        describe_place(files[spot][0], files[spot][1], row) if exact else files[spot][0]
        for spot, row in malformed
    ]
    garbled = rows[rows["status"] == Status.GARBLED]
    try:
        for spot in np.unique(garbled["file"]).tolist():
            its, records = garbled["row"][garbled["file"] == spot], int((rows["file"] == spot).sum())
            refuse_other_encoding(*files[spot], records=records, garbled=len(its), first_row=int(its[0]))
        dropped = count_reasons(verdicts)
        refuse_losses(job.label, len(rows), dropped, list(dict.fromkeys(places)), job.options.max_malformed)
    except DataError as error:
        if exact:
            raise
        raise DataError(f"{job.label}: in a sample, {str(error).removeprefix(f'{job.label}: ')}") from None
