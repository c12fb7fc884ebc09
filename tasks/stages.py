"""The stages in order, from a source's listing to its published files."""

import logging
from collections import Counter
from pathlib import Path

from corpusmill.encoders.base import Encoder, TokenizerInfo
from corpusmill.readers.plan import plan_reading
from corpusmill.readers.types import ReadPlan
from corpusmill.settings.model import SourceOptions
from corpusmill.store.checksums import record_file
from corpusmill.store.exports import export_bytes, write_exports
from corpusmill.store.manifest import Accounts, Findings, InputRecord, Manifest, TokenizerRecord
from corpusmill.store.parts import Part, parts_folder, remove_stale_parts
from corpusmill.store.publish import publish, staging
from corpusmill.store.space import require_space
from corpusmill.store.summary import SourceSummary
from corpusmill.store.verify import leftovers, note_intact
from corpusmill.tasks.accounts import Ledger, refuse_losses, take_stock
from corpusmill.tasks.cluster import Cluster
from corpusmill.tasks.detect import Detected, recorded_settings, refreshed
from corpusmill.tasks.jobs import Job
from corpusmill.tasks.pack import mark_duplicates, place_pages
from corpusmill.tasks.pool import Team
from corpusmill.tasks.progress import Progress
from corpusmill.tasks.scripts import script_ranges
from corpusmill.tasks.tokenize import Recipe, tokenize
from corpusmill.tasks.validate import validate
from corpusmill.tasks.write import Written, write
from corpusmill.text import format_bytes, storable

log = logging.getLogger(__name__)
_INDEX_BYTES = 24  # Offsets and index, for each document.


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
    scripts = tuple(script_ranges(name) for name in sorted(job.options.keep_script))
    recipe = Recipe(parts_folder(job.cache, job.name), scripts, job.settings.force)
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
        findings = _findings(plan, parts, ledger, written, encoder, job.options)
        manifest = _manifest(job, detected, encoder.info, inputs, len(parts), counts, findings, written)
        manifest = _with_companions(manifest, job, folder, dropped_file, team)

        enter("validate", ", ".join(f"{side.tokens:,} {name} tokens" for name, side in written.sides.items()))
        validate(job, manifest, sheets, encoder, folder, team)
        team.check()
        removed = publish(folder, job.output, manifest)
    note_intact(job.output, manifest)
    remove_stale_parts(recipe.folder, [part.path for part in parts])

    warnings = manifest.findings.warnings + _replacement_warnings(detected.previous, manifest, removed)
    warnings += leftovers(job.output, manifest)
    return SourceSummary.of(manifest).model_copy(
        update={"status": "built", "chunks_reused": reused, "warnings": warnings}
    )


def bytes_needed(job: Job, counts: Accounts, tokenizer: TokenizerInfo) -> int:
    tokens = counts.text_tokens - counts.truncated_tokens + counts.documents * job.specials.per_document
    size = tokens * tokenizer.dtype.itemsize
    exports = export_bytes(job.settings.export, token_bytes=size, segments=counts.documents)
    return size + counts.documents * _INDEX_BYTES + exports


def _findings(
    plan: ReadPlan,
    parts: list[Part],
    ledger: Ledger,
    written: Written,
    encoder: Encoder,
    options: SourceOptions,
) -> Findings:
    unknown: Counter[str] = Counter()
    for part in parts:
        unknown.update(part.unknown_characters)
    commonest = sorted(unknown.items(), key=lambda item: (-item[1], item[0]))[:20]
    warnings = list(written.warnings)
    if (rate := ledger.sums["unknown_tokens"] / ledger.sums["text_tokens"]) > 0.01:
        examples = " ".join(repr(character) for character, _ in commonest[:3])
        warnings.append(
            f"{rate:.1%} of tokens are unknown to the tokenizer{f', most often {examples}' if examples else ''}. "
            "report.html lists the characters."
        )
    for reason, count, what in (
        ("malformed", ledger.dropped["malformed"], "malformed records dropped"),
        ("repaired", ledger.sums["repaired"], "records with invalid bytes, now U+FFFD"),
    ):
        if count:
            warnings.append(f"{what}: {count:,}, first at {ledger.places[reason][0]}.")
    if len({name.lower() for name in plan.text_fields}) > 1 and not options.text_column:
        warnings.append(
            f"its files give their text in different fields: {storable(', '.join(plan.text_fields))}. "
            "If one of them is not text, pass --exclude or --text-column."
        )
    if redone := sum(part.redone for part in parts):
        warnings.append(
            f"{encoder.engine} disagreed with the reference tokenizer in {redone:,} chunks, "
            "which the reference then encoded. Please report this bug."
        )
    return Findings(
        text_fields=[storable(name) for name in plan.text_fields],
        notes=[storable(note) for note in plan.notes],
        warnings=warnings,
        left_out=[(storable(path), storable(why)) for path, why in plan.left_out],
        places=ledger.places,
        lengths=ledger.lengths[: ledger.lengths.nonzero()[0][-1] + 1].tolist(),
        unknown_characters=commonest,
    )


def _manifest(
    job: Job,
    detected: Detected,
    tokenizer: TokenizerInfo,
    inputs: list[InputRecord],
    chunks: int,
    counts: Accounts,
    findings: Findings,
    written: Written,
) -> Manifest:
    manifest = Manifest(
        name=job.name,
        source=job.label,
        key=detected.key,
        dtype="uint16" if tokenizer.dtype.itemsize == 2 else "uint32",
        tokenizer=TokenizerRecord.model_validate(tokenizer, from_attributes=True),
        bos_id=job.specials.bos,
        eos_id=job.specials.eos,
        pad_id=job.specials.pad,
        pack=job.settings.pack,
        seq_len=job.settings.seq_len,
        settings=recorded_settings(job),
        inputs=inputs,
        chunks=chunks,
        counts=counts,
        findings=findings,
        sides=written.sides,
        exports=list(job.settings.export),
        files=written.files,
    )
    return refreshed(manifest, job, detected.listing)


def _with_companions(manifest: Manifest, job: Job, folder: Path, dropped_file: Path, team: Team) -> Manifest:
    files = manifest.files | write_exports(folder, manifest, job.settings.export, check_stop=team.check)
    if dropped_file.exists():
        files[dropped_file.name] = record_file(dropped_file)
    return manifest.model_copy(update={"files": files})


def _replacement_warnings(previous: Manifest | None, manifest: Manifest, removed: list[str]) -> list[str]:
    warnings = []
    if gone := [name for name in removed if not name.endswith(".dropped.parquet")]:
        warnings.append(f"removed what these settings no longer make: {', '.join(gone)}.")
    if previous and previous.location != manifest.location:
        warnings.append(f"replaced an output that was built from {previous.location}.")
    return warnings
