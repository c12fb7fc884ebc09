"""One source through the stages. There are two halves, since other sources may be compared between them."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from corpusmill.assemble.splits import Splitting
from corpusmill.assemble.write import Target, Written, write
from corpusmill.curation.duplicates import Duplicates
from corpusmill.curation.leaks import Leaks
from corpusmill.curation.signals import choose_signals
from corpusmill.exports import add_exports
from corpusmill.readers.spans import Span
from corpusmill.readers.types import ReadPlan
from corpusmill.runs.attempt import Attempt, part_cache
from corpusmill.runs.inputs import Inputs
from corpusmill.runs.plan import Job, RunPlan
from corpusmill.runs.trust import EngineTrust
from corpusmill.store.checksums import record_file
from corpusmill.store.manifest import InputRecord, Manifest
from corpusmill.store.parts import SourceRecords, join_parts
from corpusmill.store.publish import require_space, staging
from corpusmill.store.status import Content, status
from corpusmill.store.summary import SourceSummary
from corpusmill.store.tables import DROPPED_SUFFIX
from corpusmill.tasks.compare import compare
from corpusmill.tasks.count import Tally, count_records
from corpusmill.tasks.detect import detect
from corpusmill.tasks.export_text import export_text
from corpusmill.tasks.filter import Filtered, apply_filters
from corpusmill.tasks.findings import gather_findings
from corpusmill.tasks.pack import pack
from corpusmill.tasks.select import Selection, select
from corpusmill.tasks.split import advise_fraction, split
from corpusmill.tasks.text_records import TextExport
from corpusmill.tasks.tokenize import Recipe, tokenize
from corpusmill.tasks.validate import validate
from corpusmill.text import format_bytes


@dataclass(frozen=True)
class EncodedSource:
    """What the first half hands to the second."""

    inputs: Inputs
    reading: ReadPlan
    filtered: Filtered
    splitting: Splitting
    seconds: float
    leaks: Leaks | None = None

    @property
    def given_files(self) -> NDArray[np.bool_]:
        """Which of its files are its own validation split."""
        return self.splitting.are_given([file.path for file in self.filtered.records.inputs])

    def without(self, leaks: Leaks | None) -> "EncodedSource":
        if not leaks:
            return self
        filtered = self.filtered._replace(verdicts=leaks.add_to(self.filtered.verdicts))
        return replace(self, filtered=filtered, leaks=leaks)

    def matches_digest(self, duplicates: Duplicates | None) -> str:
        """As a manifest's `copies_digest`."""
        return "".join(found.digest for found in (duplicates, self.leaks) if found)


def own_duplicates(attempt: Attempt, encoded: EncodedSource) -> Duplicates | None:
    """The duplicates of a source that is deduplicated by itself."""
    plan = attempt.plan
    return compare([encoded.filtered], plan.settings.similarity, plan.cache, attempt.workers, {})[0]


def encode(attempt: Attempt) -> EncodedSource:
    """The first half: detect, tokenize, filter."""
    job, plan, inputs, workers = attempt.job, attempt.plan, attempt.inputs, attempt.workers
    reading, files = detect(inputs.listing, job, plan.settings.limit, workers, attempt.previous)
    records = _tokenize(replace(attempt, job=job.for_pairs(reading)), reading.spans, files)
    filtered = apply_filters(records, job.options, job.cleaning, workers)
    splitting = Splitting(inputs.listing, job.options, plan.settings)
    return EncodedSource(inputs, reading, filtered, splitting, attempt.seconds)


def _build(attempt: Attempt, encoded: EncodedSource, duplicates: Duplicates | None, staged: Path) -> Manifest:
    """The second half: select, count, split, pack, write, validate."""
    job, plan, workers = attempt.job, attempt.plan, attempt.workers
    selection = select(encoded.filtered, duplicates, encoded.leaks, job.benchmarks, plan.specials_of(job))
    tally = _count(attempt, selection, staged)
    splits, written = partial(split, selection, encoded.splitting, workers), Written({}, {})
    exported: dict[str, int] = {}
    if kind := plan.settings._text_format:
        exported, files = export_text(selection, splits(), kind, job.name, staged, workers)
        written.files.update(files)
    if job.token_files:
        parts = selection.parts()
        layout = pack(
            splits(), parts, job.packing, plan.settings.seed if plan.settings.shuffle else None, workers
        )
        sides, files = write(layout, _target(attempt, staged), workers)
        written = Written(sides, files | written.files)
    manifest = _describe(attempt, encoded, selection, tally, written, staged)
    manifest = manifest.model_copy(update={"exported_text": exported})
    manifest = add_exports(staged, manifest, plan.settings._token_exports, workers.raise_if_stopped)
    attempt.enter(
        "validate", ", ".join(f"{its.tokens:,} {name} tokens" for name, its in written.sides.items())
    )
    validate(staged, manifest, selection, plan.encoder, recipe_for(job, plan, attempt.trust), workers)
    return manifest


def write_dataset(
    attempt: Attempt, encoded: EncodedSource, duplicates: Duplicates | None, dependencies: str = ""
) -> SourceSummary:
    """Build and publish a new dataset, unless the present one has the same text and the same verdicts.

    `dependencies` is a digest of the other sources that it was compared with.
    """
    attempt = replace(attempt, job=attempt.job.for_pairs(encoded.reading))
    job, plan, records = attempt.job, attempt.plan, encoded.filtered.records
    searched = job.benchmarks.load().index.fingerprint if job.benchmarks else ""
    content = Content(records.text_digest + searched, encoded.matches_digest(duplicates))
    build = replace(encoded.inputs.build, content=content)
    current, reason = status(plan.output, build, attempt.run.is_intact, force=plan.settings.force)
    if current:
        outcome = attempt.keep(current, dependencies)
    else:
        with staging(plan.output.folder, job.name) as staged:
            manifest = _build(attempt, encoded, duplicates, staged).model_copy(update=content._asdict())
            attempt.enter("publish", f"{len(manifest.files):,} files")
            outcome = attempt.replace(staged, manifest, dependencies)
    if not plan.is_trial:
        part_cache(job, plan).keep_only([part.path for part in records.parts])
    return outcome.model_copy(
        update={"chunks_reused": records.reused, "reason": reason, "elapsed_s": attempt.seconds}
    )


def recipe_for(job: Job, plan: RunPlan, trust: EngineTrust) -> Recipe:
    signals = choose_signals(job.options, job.cleaning, job.benchmarks, sketches=plan.needs_sketches(job))
    export = TextExport(job.kept_fields) if job.exports_text else None
    return Recipe(
        part_cache(job, plan),
        signals,
        trust,
        plan.settings.force,
        job.chat,
        job.condition,
        job.cleaning,
        export,
    )


def _tokenize(attempt: Attempt, spans: list[Span], files: list[InputRecord]) -> SourceRecords:
    """The stage, with its progress."""
    job, plan, progress = attempt.job, attempt.plan, attempt.progress
    progress.total_bytes, progress.done_bytes = sum(span.size for span in spans), 0
    engine = "the reference" if attempt.trust.needs_reference else plan.encoder.engine
    attempt.enter("tokenize", f"{format_bytes(progress.total_bytes)} in {len(files):,} files, by {engine}")
    recipe = recipe_for(job, plan, attempt.trust)
    parts = tokenize(spans, job.source.location, recipe, plan.encoder, attempt.workers, attempt.advance)
    records = join_parts(job.label, files, spans, parts)
    attempt.enter("filter", f"{len(records.parts):,} chunks, of which {records.reused:,} were reused")
    progress.counts = {"records": len(records)}
    return records


def _count(attempt: Attempt, selection: Selection, staged: Path) -> Tally:
    """Count the records, list the dropped ones in a file, and check that the disk has room for the others."""
    tally = count_records(selection, staged / (attempt.job.name + DROPPED_SUFFIX), attempt.workers)
    counts = tally.accounts(selection)
    attempt.progress.counts |= {"dropped": counts.dropped}
    attempt.enter("write", f"splitting {counts.documents:,} documents; dropped: {counts.dropped or 'none'}")
    require_space(attempt.plan.output.folder, attempt.plan.bytes_needed(attempt.job, counts))
    return tally


def _target(attempt: Attempt, staged: Path) -> Target:
    job, plan = attempt.job, attempt.plan
    paths = {name: staged / file for name, file in job.token_files.items()}
    pad_id = plan.specials_of(job).pad
    return Target(paths, plan.encoder.info.dtype, job.packing.seq_len, pad_id, masked=bool(job.chat))


def _describe(
    attempt: Attempt,
    encoded: EncodedSource,
    selection: Selection,
    tally: Tally,
    written: Written,
    staged: Path,
) -> Manifest:
    if (dropped := staged / (attempt.job.name + DROPPED_SUFFIX)).exists():
        written.files[dropped.name] = record_file(dropped)
    advice = advise_fraction(selection, written.tokens, encoded.splitting) if written.sides else []
    warnings = advice + attempt.trust.warnings()
    return attempt.draft(
        inputs=selection.records.inputs,
        chunks=len(selection.records.parts),
        counts=tally.accounts(selection),
        findings=gather_findings(encoded.reading, selection, tally, attempt.job, attempt.plan, warnings),
        **written._asdict(),
    )
