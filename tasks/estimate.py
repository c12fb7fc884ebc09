"""What a run would do, judged from a sample of each source. Nothing is written."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from corpusmill.encoders.base import Encoder
from corpusmill.errors import CorpusmillError
from corpusmill.readers.plan import plan_reading
from corpusmill.readers.sample import Spot, choose_files, choose_spots
from corpusmill.settings import Settings
from corpusmill.sources.types import Listing
from corpusmill.store.manifest import Manifest
from corpusmill.store.summary import SourceSummary
from corpusmill.tasks.detect import detect, refreshed
from corpusmill.tasks.extrapolate import extrapolate
from corpusmill.tasks.jobs import Agenda, Job, plan_jobs
from corpusmill.tasks.pool import Pool, Team, usable_cores
from corpusmill.tasks.source import explain
from corpusmill.text import format_bytes, storable

# For all sources together, then the least and the most for one.
_SAMPLE_BYTES = 24 << 20, 128 << 10, 4 << 20
_FILES_OPENED = 4096, 16, 1024
_COPY_BYTES_PER_S = 500e6  # Assumed for parts and output, since measuring it would mean writing.


class SourceEstimate(BaseModel, frozen=True):
    source: str
    status: Literal["to build", "current", "would fail"]
    error: str | None = None
    exact: bool = False  # The counts are those of the whole source.
    format: str | None = None
    text_fields: list[str] = []
    files: int = 0
    input_bytes: int = 0
    records: int = 0
    documents: int = 0
    dropped: dict[str, int] = {}
    tokens: int = 0  # Of both sides, with BOS and EOS but without padding.
    # What the run would still write and spend, so nothing for a current source.
    output_bytes: int = 0
    cache_bytes: int = 0
    core_seconds: float = 0  # Reading and encoding, on one core.
    left_out: list[tuple[str, str]] = []
    notes: list[str] = []
    warnings: list[str] = []


class Disk(BaseModel, frozen=True):
    folder: str
    needed_bytes: int
    free_bytes: int


class Estimate(BaseModel, frozen=True):
    sources: list[SourceEstimate]
    disks: list[Disk]  # The output's, and the cache's if that is another.
    workers: int
    seconds: float
    warnings: list[str]


def estimate(settings: Settings) -> Estimate:
    """Raises `CorpusmillError` for bad settings. A source that would fail does not raise."""
    agenda = plan_jobs(settings)
    budget, files = (
        min(max(total // len(agenda.jobs), least), most)
        for total, least, most in (_SAMPLE_BYTES, _FILES_OPENED)
    )
    # More threads than cores would wait for each other, and the wait would be timed.
    with Pool(min(settings.workers or usable_cores(), usable_cores())) as pool:
        sources = [_estimate_source(job, agenda.encoder, pool, budget, files) for job in agenda.jobs]
    disks = _disks(agenda, sources)
    too_full = [
        f"{disk.folder}: the run needs about {format_bytes(disk.needed_bytes)} and "
        f"{format_bytes(disk.free_bytes)} is free. Free some space, or move --output or --cache-dir."
        for disk in disks
        if disk.needed_bytes > disk.free_bytes
    ]
    seconds = sum(source.core_seconds for source in sources) / pool.workers
    seconds += sum(disk.needed_bytes for disk in disks) / _COPY_BYTES_PER_S
    return Estimate(
        sources=sources,
        disks=disks,
        workers=pool.workers,
        seconds=round(seconds, 3),
        warnings=agenda.warnings + too_full,
    )


def _estimate_source(job: Job, encoder: Encoder, pool: Pool, budget: int, files: int) -> SourceEstimate:
    facts: dict[str, Any] = {"source": job.label}  # What is learned before a fault is still shown.
    try:
        with Team(pool) as team:
            # Forced, since otherwise it may read the whole output to check it, and note that it did.
            forced = replace(job, settings=job.settings.model_copy(update={"force": True}))
            found = detect(forced, encoder.info, map=team.map)
            listing, previous = found.listing, found.previous
            facts.update(files=len(listing.files), input_bytes=sum(file.size for file in listing.files))
            facts["left_out"] = [(storable(path), storable(why)) for path, why in listing.left_out]
            if previous and previous.key == found.key and not job.settings.force and _is_there(job, previous):
                return SourceEstimate(status="current", **facts | _built(refreshed(previous, job, listing)))
            spots = _plan(job, listing, team, budget, files, facts)
            counts = extrapolate(job, spots, encoder, team)
            counts["warnings"] += facts["warnings"]
            return SourceEstimate(status="to build", **facts | counts)
    except (CorpusmillError, OSError, MemoryError) as error:
        return SourceEstimate(status="would fail", error=explain(error, job.label), **facts)


def _is_there(job: Job, manifest: Manifest) -> bool:
    return all(
        (path := job.output / name).is_file() and path.stat().st_size == record.size
        for name, record in manifest.files.items()
    )


def _built(manifest: Manifest) -> dict[str, Any]:
    return {
        **SourceSummary.of(manifest).model_dump(include={"format", "records", "documents", "dropped"}),
        **manifest.findings.model_dump(include={"text_fields", "left_out", "notes", "warnings"}),
        "tokens": sum(side.tokens - side.padding for side in manifest.sides.values()),
        "files": len(manifest.inputs),
        "exact": True,
    }


def _plan(
    job: Job, listing: Listing, team: Team, budget: int, files: int, facts: dict[str, Any]
) -> list[Spot]:
    """Choose where to read, and add to `facts` how the source would be read."""
    chosen = choose_files(listing.files, files)
    # Chunks never change the output. At this size, a file that can be read whole is one span.
    options = job.options.model_copy(update={"chunk_mb": 64})
    plan = plan_reading(replace(listing, files=list(chosen)), options, map=team.map)
    notes = [storable(note) for note in plan.notes + listing.notes]
    if len(chosen) < len(listing.files):
        notes.append(
            f"{len(chosen):,} of {len(listing.files):,} files were opened; the others are unchecked."
        )
    facts.update(
        files=len(listing.files) - len(chosen) + len(plan.formats),
        format="+".join(sorted(set(plan.formats.values()))),
        text_fields=[storable(name) for name in plan.text_fields],
        left_out=[(storable(path), storable(why)) for path, why in plan.left_out],
        notes=notes,
        warnings=[storable(text) for text in plan.warnings + listing.warnings],
    )
    return choose_spots(plan.spans, chosen, budget)


def _disks(agenda: Agenda, sources: list[SourceEstimate]) -> list[Disk]:
    disks: dict[int, Disk] = {}
    needs: list[tuple[Path, int]] = [
        (agenda.output, sum(source.output_bytes for source in sources)),
        (agenda.jobs[0].cache, sum(source.cache_bytes for source in sources)),
    ]
    for folder, needed in needs:
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        empty = Disk(folder=storable(str(folder)), needed_bytes=0, free_bytes=shutil.disk_usage(nearest).free)
        disk = disks.get(device := nearest.stat().st_dev, empty)
        disks[device] = disk.model_copy(update={"needed_bytes": disk.needed_bytes + needed})
    return list(disks.values())
