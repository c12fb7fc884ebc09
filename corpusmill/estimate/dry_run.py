"""What a run would do, judged from a sample of each source. The output and the cache are left as they are."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from corpusmill.assemble.mix import earlier_positions, prepare_mix, start_position
from corpusmill.assemble.mix_plan import Supply, match_sources, plan_mix, supply_of
from corpusmill.errors import CorpusmillError, DataError, explain
from corpusmill.estimate.sample import SampleDocument, bundle, describe_counts, estimate_from
from corpusmill.readers.plan import plan_reading
from corpusmill.readers.sample import Spot, choose_files, choose_spots
from corpusmill.readers.text import refuse_other_guess
from corpusmill.readers.types import ReadPlan
from corpusmill.runs.inputs import list_inputs, refreshed, warn_of_other_settings
from corpusmill.runs.other_datasets import checked_plan
from corpusmill.runs.plan import Job, RunPlan
from corpusmill.runs.survey import SourceStatus, Survey, survey_sources
from corpusmill.settings import Settings
from corpusmill.sources.types import Listing
from corpusmill.store.destinations import Destination
from corpusmill.store.manifest import InputRecord, Manifest, Message, TokenizerRecord
from corpusmill.store.mixes import MIXES_FOLDER, MixSummary
from corpusmill.store.status import Build, status
from corpusmill.store.summary import SourceSummary
from corpusmill.store.tokenizers import tokenizers_of, warn_of_several
from corpusmill.tasks.detect import check_pairs, detect
from corpusmill.tasks.where import find_missing_field
from corpusmill.text import format_bytes, quoted, storable
from corpusmill.workers.threads import ThreadPool, Workers, usable_cores

# For all sources together, then the least and the most for one.
SAMPLE_BYTES = 24 << 20, 128 << 10, 4 << 20
FILES_OPENED = 4096, 16, 1024
_WHOLE_IN_DOUBT = 8  # A source of up to so many samples is read whole, if its validation may be too small.
_COPY_BYTES_PER_S = 500e6  # Assumed for parts and output, since a sample stays in the page cache.
_LEAKS_NOTE = "Training documents whose text is in validation will be dropped. They are counted as kept here."


class SourceEstimate(BaseModel, frozen=True):
    source: str
    status: Literal["to build", "current", "would fail"]
    error: Message | None = None
    reason: str | None = None  # Why its present output is not current.
    exact: bool = False  # The counts are those of the whole source.
    format: str | None = None
    text_fields: list[str] = []
    files: int = 0
    input_bytes: int = 0
    records: int = 0
    documents: int = 0
    # These five are as in a manifest's counts.
    dropped: dict[str, int] = {}
    dropped_tokens: dict[str, int] = {}
    dropped_alone: dict[str, int] = {}
    edited: dict[str, int] = {}
    edited_bytes: dict[str, int] = {}
    tokens: int = 0  # Of both splits, with BOS and EOS but without padding.
    val_documents: int = 0
    val_tokens: int = 0
    # These three describe the kept documents whole: before truncation, BOS and EOS.
    bytes_per_token: float = 0
    unknown_rate: float = 0
    lengths: dict[str, int] = {}  # In tokens, by percentile, as in "p50". A current source has none.
    unknown_characters: list[tuple[str, int]] = []  # As often as they were seen, never scaled up.
    samples: list[SampleDocument] = []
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
    delimiters: str = ""  # As in a manifest.
    mix: MixSummary | None = None  # That of --mix.
    mixes: list[MixSummary] = []  # All that the run would make.


class _Budget(NamedTuple):
    """Of one source's sample."""

    size: int  # In bytes.
    files: int


def estimate(settings: Settings) -> Estimate:
    """Raises `CorpusmillError` for bad settings. A source that would fail does not raise."""
    plan = checked_plan(settings)
    limits = SAMPLE_BYTES, FILES_OPENED
    budget = _Budget(*(min(max(total // len(plan.jobs), least), most) for total, least, most in limits))
    # More threads than cores would wait for each other, and the wait would be timed.
    with ThreadPool(min(settings.workers or usable_cores(), usable_cores())) as pool:
        survey = survey_sources(plan, partial(_is_there, plan.output))
        sources = [_estimate_source(job, survey, plan, pool, budget) for job in plan.jobs]
    mixes: dict[str, MixSummary] = {}
    for its in () if settings.only else settings._each_mix:
        mixes[its.mix_name] = _estimate_mix(plan, its, sources, mixes.get(its.mix_after or ""))
    disks = _disks(plan, sources, sum(mix.bytes_needed for mix in mixes.values()))
    too_full = [
        f"{disk.folder}: the run needs about {format_bytes(disk.needed_bytes)} and "
        f"{format_bytes(disk.free_bytes)} is free. Free some space, or move --output or --cache-dir."
        for disk in disks
        if disk.needed_bytes > disk.free_bytes
    ]
    seconds = sum(source.core_seconds for source in sources) / pool.size
    seconds += sum(disk.needed_bytes for disk in disks) / _COPY_BYTES_PER_S
    return Estimate(
        sources=sources,
        disks=disks,
        workers=pool.size,
        seconds=round(seconds, 3),
        warnings=plan.warnings + _warn_of_tokenizers(plan, sources) + too_full,
        delimiters=plan.delimiters,
        mix=mixes.get(settings.mix_name) if settings.mix else None,
        mixes=list(mixes.values()),
    )


def _warn_of_tokenizers(plan: RunPlan, sources: list[SourceEstimate]) -> list[str]:
    """Of the folder as the run would leave it."""
    ours = TokenizerRecord.model_validate(plan.encoder.info, from_attributes=True)
    written = {
        job.name: ours
        for job, source in zip(plan.jobs, sources, strict=True)
        if job.token_files and not source.error
    }
    return warn_of_several(tokenizers_of(plan.output.manifests(but=written)) | written)


def _estimate_source(
    job: Job, survey: Survey, plan: RunPlan, pool: ThreadPool, budget: _Budget
) -> SourceEstimate:
    source = survey.sources[job.name]
    facts: dict[str, Any] = {"source": job.label, "reason": source.reason}  # Shown even after a fault.
    try:
        inputs = source.inputs or list_inputs(job, plan, source.trust)
        listing, previous = inputs.listing, plan.output.published(job.name)
        facts.update(files=len(listing.files), input_bytes=sum(file.size for file in listing.files))
        facts["left_out"] = [(storable(path), storable(why)) for path, why in listing.left_out]
        if source.current:
            built = _describe_built(refreshed(source.current, inputs, plan.settings))
            return SourceEstimate(status="current", **facts | built)
        with Workers(pool) as workers:
            figures = _sample(replace(source, inputs=inputs), plan, workers, budget, facts)
        if previous and not previous.partial and not job.options.text_unit:
            refuse_other_guess(job.label, facts["text_unit"], previous.findings.text_unit)
        figures["warnings"] += facts["warnings"] + warn_of_other_settings(previous, inputs)
        if job.name in survey.validation:
            figures |= {"exact": False, "notes": [*facts["notes"], _LEAKS_NOTE]}
        return SourceEstimate(status="to build", **facts | figures)
    except (CorpusmillError, OSError, MemoryError) as error:
        return SourceEstimate(status="would fail", error=explain(error, job.label), **facts)


def _sample(
    source: SourceStatus, plan: RunPlan, workers: Workers, budget: _Budget, facts: dict[str, Any]
) -> dict[str, Any]:
    """The figures of a sample. How the source would be read is added to `facts`."""
    assert source.inputs
    job, listing, size = source.job, source.inputs.listing, facts["input_bytes"]
    if plan.settings.limit:  # The sample is all that the run would read, so its counts are exact.
        reading, inputs = detect(listing, job, plan.settings.limit, workers)
        facts |= _describe(reading, listing)
        source = replace(source, job=job.for_pairs(reading))
        return estimate_from(reading.spans, inputs, source, plan, workers)
    spots = _choose_spots(job, listing, workers, budget, facts)
    inputs = [
        InputRecord(path=storable(file.path), size=file.size, version=file.version, format=layout.format)
        for file, layout in {spot.span.files[0]: spot.span.layouts[0] for spot in spots}.items()
    ]
    source = replace(source, job=job.for_pairs(facts["reading"]))
    figures = estimate_from(list(bundle(spots)), inputs, source, plan, workers)
    if figures.get("is_validation_in_doubt") and budget.size < size <= _WHOLE_IN_DOUBT * budget.size:
        return _sample(source, plan, workers, budget._replace(size=size), facts)
    return figures


def _is_there(output: Destination, manifest: Manifest) -> bool:
    """Judged by sizes alone, since a dry run neither reads the whole output nor notes that it did."""
    return all(output.size(file) == record.size for file, record in manifest.files.items())


def _describe_built(manifest: Manifest) -> dict[str, Any]:
    val = manifest.sides.get("val")
    return {
        **describe_counts(manifest.counts),
        "format": SourceSummary.of(manifest).format,
        **manifest.findings.model_dump(include={"text_fields", "left_out", "notes", "warnings"}),
        "tokens": sum(split.tokens - split.padding for split in manifest.sides.values()),
        "val_documents": val.documents if val else 0,
        "val_tokens": val.tokens - val.padding if val else 0,
        "unknown_characters": manifest.findings.unknown_characters,
        "files": len(manifest.inputs),
        "exact": True,
    }


def _choose_spots(
    job: Job, listing: Listing, workers: Workers, budget: _Budget, facts: dict[str, Any]
) -> list[Spot]:
    """Choose where to read, and add to `facts` how the source would be read."""
    # A given validation split has a sample of its own, since it may be too small for the other to touch.
    splits = [
        choose_files(
            [file for file in listing.files if (file.path in listing.validation) == is_val], budget.files
        )
        for is_val in (True, False)
    ]
    chosen = splits[0] | splits[1]
    # Chunks never change the output. At this size, a file that can be read whole is one span.
    options = job.options.model_copy(update={"chunk_mb": 64})
    reading = plan_reading(replace(listing, files=list(chosen)), options, job.columns, map=workers.map)
    check_pairs(reading, job)
    facts |= _describe(reading, listing)
    if unopened := len(listing.files) - len(chosen):
        facts["files"] += unopened
        facts["notes"].append(
            f"{len(chosen):,} of {len(listing.files):,} files were opened; the others are unchecked."
        )
    is_partial = bool(unopened) or facts["input_bytes"] > budget.size
    if missing := find_missing_field(reading.spans, job.field_uses, only_starts=is_partial):
        if not (unopened or (is_partial and "json" in facts["format"])):
            raise DataError(missing, source=job.label)
        facts["warnings"].append(f"in a sample, {missing}")
    return [spot for split in splits for spot in choose_spots(reading.spans, split, budget.size)]


def _describe(reading: ReadPlan, listing: Listing) -> dict[str, Any]:
    return {
        "files": len(reading.formats),
        "format": "+".join(sorted(set(reading.formats.values()))),
        "text_fields": [storable(name) for name in reading.text_fields],
        "left_out": [(storable(path), storable(why)) for path, why in reading.left_out],
        "text_unit": reading.text_unit,
        "reading": reading,
        "notes": [storable(note) for note in reading.notes + listing.notes],
        "warnings": [storable(text) for text in reading.warnings + listing.warnings],
    }


def _estimate_mix(
    plan: RunPlan, settings: Settings, sources: list[SourceEstimate], earlier: MixSummary | None
) -> MixSummary:
    """It is planned as the run would, if its sources and any earlier phase are current. Else estimates stand in."""
    output, mixes = plan.output, plan.output.below(MIXES_FOLDER)
    if earlier and not (earlier.error or earlier.reason) and mixes.published(earlier.name):
        earlier = None
    by_name = {job.name: source for job, source in zip(plan.jobs, sources, strict=True)}
    try:
        matched = match_sources(settings.mix, {job.name: job.label for job in plan.jobs})
        named = {name: by_name[name] for names in matched.values() for name in names}
        if failed := [source.source for source in named.values() if source.error]:
            raise DataError(f"its source {failed[0]!r} would fail.")
        current = {name: output.read_manifest(name) for name, its in named.items() if its.status == "current"}
        unbuilt = [source.source for name, source in named.items() if name not in current]
        if earlier and earlier.error:
            raise DataError(f"it follows {earlier.name!r}, which would fail.")
        if not unbuilt and not earlier:
            mix = prepare_mix(output, list(current.values()), settings, others=list(by_name.keys() - named))
            found = status(mixes, Build.of(mix.draft), partial(_is_there, mixes), force=settings.force)
            return MixSummary(**dict(mix.plan), status="planned", reason=found.reason)
        positions = earlier.planned_ends if earlier else earlier_positions(output, settings)
        supplies = {job.name: _estimated_supply(job, by_name[job.name]) for job in plan.jobs}
        for name, manifest in current.items():
            start_position(manifest, {} if earlier else positions, settings)  # Refuses one that has changed.
            supplies[name] = supply_of(output, manifest, settings)
        record = plan_mix(supplies, settings, positions, lambda _: plan.encoder.info.dtype.itemsize)
    except (CorpusmillError, OSError) as error:
        return MixSummary(name=settings.mix_name, status="failed", error=explain(error, settings.mix_name))
    unbuilt += [earlier.name] if earlier else []
    reason = f"it draws on {quoted(unbuilt)}, which the run builds" if mixes.published(record.name) else None
    return MixSummary(**dict(record), status="planned", reason=reason)


def _estimated_supply(job: Job, source: SourceEstimate) -> Supply:
    tokens, documents = source.val_tokens, source.val_documents
    training = source.tokens - tokens, source.documents - documents
    return Supply(job.label, *training, tokens, documents, has_mask=bool(job.chat))


def _disks(plan: RunPlan, sources: list[SourceEstimate], mix_bytes: int) -> list[Disk]:
    disks: dict[int, Disk] = {}
    needs: list[tuple[Path, int]] = [
        (plan.output.folder, mix_bytes + sum(source.output_bytes for source in sources)),
        (plan.cache, sum(source.cache_bytes for source in sources)),
    ]
    for folder, needed in needs:
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        empty = Disk(folder=storable(str(folder)), needed_bytes=0, free_bytes=shutil.disk_usage(nearest).free)
        disk = disks.get(device := nearest.stat().st_dev, empty)
        disks[device] = disk.model_copy(update={"needed_bytes": disk.needed_bytes + needed})
    return list(disks.values())
