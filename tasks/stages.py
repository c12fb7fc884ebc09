"""The stages in order, from a source's listing to its published files."""

import logging
from pathlib import Path

from corpusmill.encoders.base import Encoder, TokenizerInfo
from corpusmill.exports import export_bytes, write_exports
from corpusmill.readers.plan import plan_reading
from corpusmill.store.checksums import record_file
from corpusmill.store.manifest import Accounts, InputRecord, Manifest
from corpusmill.store.parts import parts_folder, remove_stale_parts
from corpusmill.store.publish import publish, staging
from corpusmill.store.space import BYTES_PER_SEGMENT, require_space
from corpusmill.store.summary import SourceSummary
from corpusmill.store.verify import leftovers, note_intact
from corpusmill.tasks.accounts import refuse_losses, take_stock
from corpusmill.tasks.cluster import Cluster
from corpusmill.tasks.describe import gather_findings, make_manifest, replacement_warnings
from corpusmill.tasks.detect import Detected
from corpusmill.tasks.jobs import Job
from corpusmill.tasks.pack import mark_duplicates, place_pages
from corpusmill.tasks.pool import Team
from corpusmill.tasks.progress import Progress
from corpusmill.tasks.tokenize import Recipe, tokenize
from corpusmill.tasks.validate import validate
from corpusmill.tasks.write import write
from corpusmill.text import format_bytes, storable

log = logging.getLogger(__name__)


def build_source(
    job: Job, detected: Detected, encoder: Encoder, team: Team, cluster: Cluster | None, progress: Progress
) -> SourceSummary:
    """Build and publish one source. The caller holds its locks."""

    def enter(stage: str, detail: str) -> None:
        team.check()
        progress.stage = stage
        log.info("%s: %s: %s", job.label, stage, detail)

    plan = plan_reading(detected.listing, job.options, map=team.map)
    files = [file for file in detected.listing.files if file.path in plan.formats]
    inputs = [
        InputRecord(
            path=storable(file.path), size=file.size, version=file.version, format=plan.formats[file.path]
        )
        for file in files
    ]
    progress.total, progress.done = sum(span.size for span in plan.spans), 0

    enter("tokenize", f"{format_bytes(progress.total)} in {len(files):,} files, by {encoder.engine}")
    recipe = Recipe(parts_folder(job.cache, job.name), job.scripts, job.settings.force)
    recipe.folder.mkdir(parents=True, exist_ok=True)
    if cluster:
        by_span = cluster.tokenize(plan.spans, recipe, job.source, team.check, progress.advance)
    else:
        by_span = tokenize(plan.spans, recipe, encoder, team, progress.advance)
    parts = [part for its_parts in by_span for part in its_parts]
    reused = sum(part.reused for part in parts)

    with staging(job.output, job.name) as folder:
        enter("pack", f"{len(parts):,} chunks, of which {reused:,} were reused")
        sheets = place_pages(plan.spans, by_span, files)
        if job.options.dedup:
            sheets = mark_duplicates(sheets, team)
        dropped_file = folder / f"{job.name}.dropped.parquet"
        sheets, ledger = take_stock(sheets, inputs, job.options, dropped_file, team)
        refuse_losses(job.label, ledger, job.options)
        counts = ledger.accounts()

        enter("write", f"splitting {counts.documents:,} documents; dropped: {counts.dropped or 'none'}")
        require_space(job.output, bytes_needed(job, counts, encoder.info))
        written = write(job, sheets, [file.path for file in inputs], encoder.info.dtype, folder, team)
        findings = gather_findings(plan, parts, ledger, written, encoder, job.options)
        manifest = make_manifest(job, detected, encoder.info, inputs, len(parts), counts, findings, written)
        manifest = _with_companions(manifest, job, folder, dropped_file, team)

        enter("validate", ", ".join(f"{side.tokens:,} {name} tokens" for name, side in written.sides.items()))
        validate(job, manifest, sheets, encoder, folder, team)
        team.check()
        removed = publish(folder, job.output, manifest)
    note_intact(job.output, manifest)
    remove_stale_parts(recipe.folder, [part.path for part in parts])

    warnings = manifest.findings.warnings + replacement_warnings(detected.previous, manifest, removed)
    warnings += leftovers(job.output, manifest)
    return SourceSummary.of(manifest).model_copy(
        update={"status": "built", "chunks_reused": reused, "warnings": warnings}
    )


def bytes_needed(job: Job, counts: Accounts, tokenizer: TokenizerInfo) -> int:
    tokens = counts.text_tokens - counts.truncated_tokens + counts.documents * job.specials.per_document
    size = tokens * tokenizer.dtype.itemsize
    exports = export_bytes(job.settings.export, token_bytes=size, segments=counts.documents)
    return size + counts.documents * BYTES_PER_SEGMENT + exports


def _with_companions(manifest: Manifest, job: Job, folder: Path, dropped_file: Path, team: Team) -> Manifest:
    files = manifest.files | write_exports(folder, manifest, job.settings.export, check_stop=team.check)
    if dropped_file.exists():
        files[dropped_file.name] = record_file(dropped_file)
    return manifest.model_copy(update={"files": files})
