"""What a run would do, judged from a sample of each source. Nothing is written."""

import shutil
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from corpusmill.encoders.base import Encoder
from corpusmill.errors import CorpusmillError, DataError
from corpusmill.readers.batches import assemble
from corpusmill.readers.plan import plan_reading
from corpusmill.readers.sample import SPOT_BYTES, Spot, choose_files, choose_spots, read_spot
from corpusmill.readers.types import BATCH_BYTES, Listing
from corpusmill.settings import Settings
from corpusmill.store.manifest import Accounts, Manifest
from corpusmill.store.summary import SourceSummary
from corpusmill.store.tables import describe_place
from corpusmill.tasks.accounts import Ledger, refuse_losses
from corpusmill.tasks.detect import detect, refreshed
from corpusmill.tasks.jobs import Agenda, Job, plan_jobs
from corpusmill.tasks.pack import Fate, Rows, judge
from corpusmill.tasks.pool import Pool, Team, usable_cores
from corpusmill.tasks.scripts import script_ranges
from corpusmill.tasks.source import explain
from corpusmill.tasks.stages import bytes_needed
from corpusmill.tasks.tokenize import describe_records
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


class _Measured(NamedTuple):
    rows: Rows  # Their `file` is the number of their spot.
    factors: list[tuple[float, float]]  # For each spot: per record and per byte.
    seconds: float  # For all that the spots stand for.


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
            return SourceEstimate(status="to build", **facts | _sampled(job, spots, encoder, team))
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
    notes = [storable(note) for note in plan.notes]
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
    )
    return choose_spots(plan.spans, chosen, budget)


def _groups(spots: list[Spot]) -> Iterator[dict[int, Spot]]:
    """The spots by number. Small files are encoded together, as in a run."""
    group, size = {}, 0
    for number, spot in enumerate(spots):
        group[number] = spot
        size += min(spot.span.size, spot.limit)
        if size >= SPOT_BYTES or number == len(spots) - 1:
            yield group
            group, size = {}, 0


def _measure(group: dict[int, Spot], job: Job, encoder: Encoder) -> _Measured:
    scripts = tuple(script_ranges(name) for name in sorted(job.options.keep_script))
    encoder.encode(["A thread sets up its engine on first use."])
    readings = [read_spot(spot) for spot in group.values()]
    blocks = [b._replace(file=number) for number, r in zip(group, readings, strict=True) for b in r.blocks]
    started = time.perf_counter()
    rows = [
        describe_records(batch, encoder.encode(batch.texts), encoder.info.unk_id, scripts)
        for batch in assemble(blocks, BATCH_BYTES)
    ]
    pace = (time.perf_counter() - started) / max(sum(block.size for block in blocks), 1)
    seconds = sum(r.seconds + pace * r.per_byte * sum(block.size for block in r.blocks) for r in readings)
    return _Measured(np.concatenate(rows), [(r.per_record, r.per_byte) for r in readings], seconds)


def _sampled(job: Job, spots: list[Spot], encoder: Encoder, team: Team) -> dict[str, Any]:
    for spot in {spot.span.layouts: spot for spot in spots}.values():
        _measure({0: replace(spot, limit=1)}, job, encoder)  # Loads or compiles the kernels, untimed.
    samples = team.gather(lambda group: _measure(group, job, encoder), _groups(spots))
    rows = np.concatenate([sample.rows for sample in samples])
    factors = np.concatenate([sample.factors for sample in samples])
    exact = bool((factors == 1).all())
    per_record, per_byte = factors[rows["file"]].T
    fates = judge(rows, job.options, _duplicates(rows) if job.options.dedup and exact else None)
    _refuse_losses(job, spots, rows, fates, exact=exact)

    by_fate = np.bincount(fates, per_record, len(Fate)).round().astype(int).tolist()
    kept, longest = fates == Fate.kept, job.options.max_doc_tokens or np.inf
    lengths = np.where(rows["length"] > longest, per_record * min(longest, 2**62), per_byte * rows["length"])
    counts = Accounts(documents=by_fate[Fate.kept], text_tokens=round(lengths[kept].sum()))
    ids_bytes = per_byte @ rows["length"] * encoder.info.dtype.itemsize
    warnings = []
    if (rate := per_byte[kept] @ rows["unknown"][kept] / (per_byte[kept] @ rows["length"][kept])) > 0.01:
        warnings.append(f"{'' if exact else 'about '}{rate:.1%} of tokens are unknown to the tokenizer.")
    if job.options.dedup and not exact:
        warnings.append("a sample cannot tell how much --dedup drops, so duplicates are counted as kept.")
    return {
        "exact": exact,
        "records": sum(by_fate),
        "documents": counts.documents,
        "dropped": {fate.name: by_fate[fate] for fate in Fate if fate != Fate.kept and by_fate[fate]},
        "tokens": counts.text_tokens + counts.documents * job.specials.per_document,
        "output_bytes": bytes_needed(job, counts, encoder.info),
        "cache_bytes": round(ids_bytes) + sum(by_fate) * rows.dtype.itemsize,
        "core_seconds": round(sum(sample.seconds for sample in samples), 3),
        "warnings": warnings,
    }


def _duplicates(rows: Rows) -> NDArray[np.bool_]:
    repeated = np.ones(len(rows), np.bool_)
    repeated[np.unique(np.c_[rows["hash"], rows["ids_hash"]], axis=0, return_index=True)[1]] = False
    return repeated


def _refuse_losses(job: Job, spots: list[Spot], rows: Rows, fates: NDArray[np.uint8], *, exact: bool) -> None:
    """Fail as a run would on these records."""
    dropped = Counter({fate.name: int((fates == fate).sum()) for fate in Fate})
    documents = dropped.pop(Fate.kept.name)
    places = []
    for number, row in rows[fates == Fate.malformed][["file", "row"]][:3].tolist():
        span = spots[number].span
        path = storable(span.files[0].path)
        places.append(describe_place(path, span.layouts[0].format, row) if exact else path)
    sums = Counter(records=len(rows), documents=documents)
    ledger = Ledger(sums, +dropped, places={"malformed": list(dict.fromkeys(places))})
    try:
        refuse_losses(job.label, ledger, job.options)
    except DataError as error:
        if exact:
            raise
        raise DataError(f"{job.label}: in a sample, {str(error).removeprefix(f'{job.label}: ')}") from None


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
