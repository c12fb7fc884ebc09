"""One source through the stages. There are two halves, since other sources may be compared between them."""

from dataclasses import dataclass
from pathlib import Path

from corpusmill.curation.copies import Copies
from corpusmill.curation.measures import Measures
from corpusmill.exports import write_exports
from corpusmill.packing.sides import Splitting
from corpusmill.readers.types import ReadPlan
from corpusmill.report.accounts import Decided, count_records
from corpusmill.report.findings import gather_findings
from corpusmill.runs.output import part_cache
from corpusmill.runs.run import Attempt
from corpusmill.runs.state import Inputs
from corpusmill.store.checksums import record_file
from corpusmill.store.manifest import Manifest
from corpusmill.store.publish import staging
from corpusmill.store.records import join_parts
from corpusmill.store.space import require_space
from corpusmill.store.summary import SourceSummary
from corpusmill.store.tables import DROPPED_SUFFIX
from corpusmill.tasks.compare import Filtered, compare
from corpusmill.tasks.detect import detect
from corpusmill.tasks.pack import pack
from corpusmill.tasks.select import apply_filters, select
from corpusmill.tasks.split import advise_fraction, split
from corpusmill.tasks.tokenize import Recipe, tokenize
from corpusmill.tasks.validate import validate
from corpusmill.tasks.write import write


@dataclass(frozen=True)
class EncodedSource:
    """What the first half hands to the second."""

    inputs: Inputs
    reading: ReadPlan
    filtered: Filtered


def build_source(attempt: Attempt) -> SourceSummary:
    """Both halves, for a source that is compared with no other."""
    encoded = encode_source(attempt)
    (copies,) = compare(
        [encoded.filtered], attempt.plan.settings.similarity, attempt.plan.cache, attempt.workers
    )
    return write_source(attempt, encoded, copies, rivals="")


def encode_source(attempt: Attempt) -> EncodedSource:
    job, plan, inputs, workers = attempt.job, attempt.plan, attempt.output.inputs, attempt.workers
    reading, files = detect(inputs.listing, job.options, job.condition, plan.settings.limit, workers)
    attempt.start_encoding(sum(span.size for span in reading.spans), len(files))
    recipe = Recipe(
        part_cache(job, plan),
        Measures.for_filters(job.options, job.benchmarks, sketches=plan.needs_sketches(job)),
        attempt.trust,
        plan.settings.force,
        job.chat,
    )
    parts = tokenize(reading.spans, job.source.location, recipe, plan.encoder, workers, attempt.advance)
    records = join_parts(job.label, files, reading.spans, parts)
    attempt.enter("select", f"{len(records.parts):,} chunks, of which {records.reused:,} were reused")
    verdicts = apply_filters(records, job.options, workers)
    attempt.progress.counts = {"records": len(records)}
    return EncodedSource(inputs, reading, Filtered(records, verdicts, job.options))


def write_source(
    attempt: Attempt, encoded: EncodedSource, copies: Copies | None, rivals: str
) -> SourceSummary:
    """Publish a new set, unless the present one was made from the same text and has the same verdicts."""
    output, records = attempt.output, encoded.filtered.records
    searched = attempt.job.benchmarks.load().index.fingerprint if attempt.job.benchmarks else ""
    digests = {
        "text_digest": records.text_digest + searched,
        "copies_digest": copies.digest if copies else "",
    }
    if previous := output.previous_with(digests, attempt.workers):
        outcome = output.keep(previous, rivals)
    else:
        with staging(attempt.plan.output.folder, attempt.job.name) as staged:
            manifest = _stage(attempt, encoded, copies, staged).model_copy(update=digests)
            attempt.enter("publish", f"{len(manifest.files):,} files")
            outcome = output.replace(staged, manifest, rivals, attempt.raise_if_stopped)
    if not attempt.plan.is_trial:
        part_cache(attempt.job, attempt.plan).keep_only([part.path for part in records.parts])
    return outcome.model_copy(update={"chunks_reused": records.reused})


def _stage(attempt: Attempt, encoded: EncodedSource, copies: Copies | None, staged: Path) -> Manifest:
    job, plan, workers, (records, filtered, _) = attempt.job, attempt.plan, attempt.workers, encoded.filtered
    layout, dtype, limit = plan.settings, plan.encoder.info.dtype, job.options.max_doc_tokens

    specials = plan.specials_of(job)
    selection = select(records, filtered, copies, limit, specials)
    decided = Decided(
        records, selection.verdicts, copies, job.options, job.benchmarks.load() if job.benchmarks else None
    )
    dropped_file = staged / (job.name + DROPPED_SUFFIX)
    tally = count_records(decided, dropped_file, workers)
    counts = tally.accounts(copies)
    attempt.progress.counts |= {"dropped": counts.dropped}

    attempt.enter("write", f"splitting {counts.documents:,} documents; dropped: {counts.dropped or 'none'}")
    require_space(plan.output.folder, plan.bytes_needed(job, counts))
    splitting = Splitting(encoded.inputs.listing, job.options, layout)
    packed = pack(split(selection, splitting, workers), layout)
    paths = {side: staged / name for side, name in job.token_files.items()}
    sides, files = write(
        packed, records, paths, dtype, layout.seq_len, specials, workers, masked=bool(job.chat)
    )

    tokens = {name: side.tokens - side.padding for name, side in sides.items()}
    warnings = advise_fraction(selection, tokens, splitting) + attempt.trust.warnings()
    findings = gather_findings(encoded.reading, decided, tally, plan.encoder, warnings)
    if job.chat:
        from corpusmill.report.conversations import with_conversations

        findings = with_conversations(findings, job.chat, decided, tally, plan.encoder, layout.pack)
    manifest = attempt.output.draft(
        inputs=records.inputs,
        chunks=len(records.parts),
        counts=counts,
        findings=findings,
        sides=sides,
        files=files,
    )
    files = files | write_exports(staged, manifest, layout.export, check_stop=workers.raise_if_stopped)
    files |= {dropped_file.name: record_file(dropped_file)} if counts.dropped else {}
    manifest = manifest.model_copy(update={"files": files})

    attempt.enter("validate", ", ".join(f"{side.tokens:,} {name} tokens" for name, side in sides.items()))
    validate(staged, manifest, selection, plan.encoder, job.chat, workers)
    return manifest
