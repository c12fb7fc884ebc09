"""One source through the stages. There are two halves, since other sources may be compared between them."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from corpusmill.assemble.finish import add_exports
from corpusmill.assemble.parts import Parts
from corpusmill.assemble.splits import Splitting
from corpusmill.assemble.write import Target, Written, write
from corpusmill.curation.duplicates import Duplicates
from corpusmill.curation.leaks import Leaks
from corpusmill.curation.signals import choose_signals
from corpusmill.readers.types import ReadPlan
from corpusmill.runs.attempt import Attempt, part_cache
from corpusmill.runs.inputs import Inputs
from corpusmill.store.checksums import record_file
from corpusmill.store.manifest import Manifest
from corpusmill.store.parts import join_parts
from corpusmill.store.publish import staging
from corpusmill.store.space import require_space
from corpusmill.store.status import Content, status
from corpusmill.store.summary import SourceSummary
from corpusmill.store.tables import DROPPED_SUFFIX
from corpusmill.tasks.compare import compare
from corpusmill.tasks.count import Decided, Tally, count_records
from corpusmill.tasks.detect import detect
from corpusmill.tasks.filter import Filtered, apply_filters
from corpusmill.tasks.findings import gather_findings, with_conversations
from corpusmill.tasks.pack import pack
from corpusmill.tasks.select import Selection, select
from corpusmill.tasks.split import advise_fraction, split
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

    def copies_digest(self, copies: Duplicates | None) -> str:
        return "".join(found.digest for found in (copies, self.leaks) if found)


def own_duplicates(attempt: Attempt, encoded: EncodedSource) -> Duplicates | None:
    """The duplicates of a source that is deduplicated by itself."""
    plan = attempt.plan
    return compare([encoded.filtered], plan.settings.similarity, plan.cache, attempt.workers, {})[0]


def encode(attempt: Attempt) -> EncodedSource:
    """The first half: detect, tokenize, filter."""
    job, plan, inputs, workers = attempt.job, attempt.plan, attempt.inputs, attempt.workers
    reading, files = detect(
        inputs.listing, job.options, job.condition, plan.settings.limit, workers, attempt.previous
    )
    size = attempt.progress.total_bytes = sum(span.size for span in reading.spans)
    attempt.progress.done_bytes = 0
    engine = "the reference" if attempt.trust.needs_reference else plan.encoder.engine
    attempt.enter("tokenize", f"{format_bytes(size)} in {len(files):,} files, by {engine}")
    parts = tokenize(
        reading.spans, job.source.location, _recipe(attempt), plan.encoder, workers, attempt.advance
    )
    records = join_parts(job.label, files, reading.spans, parts)
    attempt.enter("filter", f"{len(records.parts):,} chunks, of which {records.reused:,} were reused")
    attempt.progress.counts = {"records": len(records)}
    splitting = Splitting(inputs.listing, job.options, plan.settings)
    filtered = apply_filters(records, job.options, workers)
    return EncodedSource(inputs, reading, filtered, splitting, attempt.seconds)


def _make_set(attempt: Attempt, encoded: EncodedSource, copies: Duplicates | None, staged: Path) -> Manifest:
    """The second half: select, split, pack, write, validate."""
    job, plan, workers = attempt.job, attempt.plan, attempt.workers
    selection = select(encoded.filtered, copies, plan.specials_of(job))
    accounts = _account_for(attempt, selection, copies, encoded.leaks, staged)
    splitting = encoded.splitting
    shuffle_seed = plan.settings.seed if plan.settings.shuffle else None
    pages, parts = split(selection, splitting, workers), Parts.of(selection.records, selection.specials)
    written = write(pack(pages, parts, job.packing, shuffle_seed), _target(attempt, staged), workers)
    if (dropped := staged / (job.name + DROPPED_SUFFIX)).exists():
        written.files[dropped.name] = record_file(dropped)
    manifest = _describe(
        attempt, encoded, accounts, advise_fraction(selection, written.tokens, splitting), written
    )
    manifest = add_exports(staged, manifest, plan.settings.export, workers)
    attempt.enter(
        "validate", ", ".join(f"{side.tokens:,} {name} tokens" for name, side in written.sides.items())
    )
    validate(staged, manifest, selection, plan.encoder, job.chat, workers)
    return manifest


def write_dataset(
    attempt: Attempt, encoded: EncodedSource, copies: Duplicates | None, dependencies: str = ""
) -> SourceSummary:
    """Make and publish a new set, unless the present one has the same text and the same verdicts.

    `dependencies` is a digest of the other sources that it was compared with.
    """
    plan, records = attempt.plan, encoded.filtered.records
    searched = attempt.job.benchmarks.load().index.fingerprint if attempt.job.benchmarks else ""
    content = Content(records.text_digest + searched, encoded.copies_digest(copies))
    current, reason = status(
        plan.output,
        replace(encoded.inputs.build, content=content),
        attempt.run.is_intact,
        force=plan.settings.force,
    )
    if current:
        outcome = attempt.keep(current, dependencies)
    else:
        with staging(attempt.plan.output.folder, attempt.job.name) as staged:
            manifest = _make_set(attempt, encoded, copies, staged).model_copy(update=content._asdict())
            attempt.enter("publish", f"{len(manifest.files):,} files")
            outcome = attempt.replace(staged, manifest, dependencies)
    if not attempt.plan.is_trial:
        part_cache(attempt.job, attempt.plan).keep_only([part.path for part in records.parts])
    return outcome.model_copy(
        update={"chunks_reused": records.reused, "reason": reason, "elapsed_s": attempt.seconds}
    )


def _recipe(attempt: Attempt) -> Recipe:
    job, plan = attempt.job, attempt.plan
    signals = choose_signals(job.options, job.benchmarks, sketches=plan.needs_sketches(job))
    return Recipe(part_cache(job, plan), signals, attempt.trust, plan.settings.force, job.chat, job.condition)


def _target(attempt: Attempt, staged: Path) -> Target:
    job, plan = attempt.job, attempt.plan
    paths = {side: staged / name for side, name in job.token_files.items()}
    pad_id = plan.specials_of(job).pad
    return Target(paths, plan.encoder.info.dtype, job.packing.seq_len, pad_id, masked=bool(job.chat))


def _account_for(
    attempt: Attempt, selection: Selection, copies: Duplicates | None, leaks: Leaks | None, staged: Path
) -> tuple[Decided, Tally]:
    """Count the records, list the dropped ones in a file, and check that the disk has room for the others."""
    job, plan = attempt.job, attempt.plan
    benchmarks = job.benchmarks.load() if job.benchmarks else None
    decided = Decided(selection.records, selection.verdicts, copies, job.options, benchmarks, leaks)
    tally = count_records(decided, staged / (job.name + DROPPED_SUFFIX), attempt.workers)
    counts = tally.accounts(decided)
    attempt.progress.counts |= {"dropped": counts.dropped}
    attempt.enter("write", f"splitting {counts.documents:,} documents; dropped: {counts.dropped or 'none'}")
    require_space(plan.output.folder, plan.bytes_needed(job, counts))
    return decided, tally


def _describe(
    attempt: Attempt,
    encoded: EncodedSource,
    accounts: tuple[Decided, Tally],
    warnings: list[str],
    written: Written,
) -> Manifest:
    job, plan, (decided, tally) = attempt.job, attempt.plan, accounts
    findings = gather_findings(
        encoded.reading, decided, tally, plan.encoder, warnings + attempt.trust.warnings()
    )
    if job.chat:
        findings = with_conversations(findings, job.chat, decided, tally, plan.encoder, job.packing.pack)
    return attempt.draft(
        inputs=decided.records.inputs,
        chunks=len(decided.records.parts),
        counts=tally.accounts(decided),
        findings=findings,
        **written._asdict(),
    )
