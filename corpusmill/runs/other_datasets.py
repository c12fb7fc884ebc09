"""The datasets that lie in an output already: those that a run must not spoil, and those whose source has gone."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from corpusmill.encoders.base import Encoder
from corpusmill.errors import CorpusmillError, SettingsError
from corpusmill.runs.inputs import Inputs, input_label
from corpusmill.runs.plan import Job, RunPlan, plan_run
from corpusmill.settings import Settings
from corpusmill.sources.find import find_sources
from corpusmill.sources.locations import Storage, public_location
from corpusmill.sources.names import some_of
from corpusmill.store.manifest import SUFFIX, Manifest
from corpusmill.text import storable


def other_datasets(plan: RunPlan, written: Collection[str]) -> list[Manifest]:
    """The datasets that belong with this run's in its output, and that it does not write.

    Those whose source has gone do not count, nor do other builds of the run's own sources under another --name.
    """
    names = {job.name for job in plan.ranked}
    locations = {storable(public_location(job.source.location)) for job in plan.ranked}
    datasets = [its for its in plan.output.manifests(but=written) if its.key and its.sides and not its.mix]
    return [
        its
        for its in datasets
        if (its.name in names or its.location not in locations) and not _is_orphan(its, plan)
    ]


def mark_orphans(plan: RunPlan, listed: dict[str, Inputs]) -> list[str]:
    """Mark as stale what was built from a source that has gone or been emptied.

    Nothing is deleted, and a source that fails in any other way keeps its previous output as it was.
    """
    present = {job.name for job in plan.jobs if job.name in listed and listed[job.name].listing.files}
    warnings = []
    for manifest in plan.output.manifests(but=present):
        if _is_orphan(manifest, plan):
            warnings.append(
                f"{manifest.name}{SUFFIX}: its source {manifest.source} is no longer in {manifest.location}, "
                "so its files are not current. Put the source back, or delete the manifest and the files that it lists."
            )
            plan.output.mark_stale(manifest, warnings[-1])
    return warnings


def mark_unblocked(plan: RunPlan, current: Collection[str]) -> list[str]:
    """Mark as stale what the run has not brought up to date with a blocklist, since it may hold what is listed."""
    warnings = []
    for job in (job for job in plan.ranked if job.cleaning.blocklists and job.name not in current):
        manifest = plan.output.published(job.name)
        if manifest and manifest.settings.get("blocklists_key") != job.cleaning.blocklists_key:
            warnings.append(
                f"{manifest.name}{SUFFIX} was built without the present blocklist, so it may hold what is listed. "
                f"Build {job.label!r} again. To take it down whole, skip it, and delete that manifest and its files."
            )
            plan.output.mark_stale(manifest, warnings[-1])
    return warnings


def _is_orphan(manifest: Manifest, plan: RunPlan) -> bool:
    job = next((job for job in plan.jobs if job.name == manifest.name), None)
    with suppress(CorpusmillError, OSError):  # Another run's business, or for `verify` to name.
        return not _has_its_files(manifest, job.source.location) if job else _has_gone(manifest, plan)
    return False


def _has_its_files(manifest: Manifest, location: str) -> bool:
    """Whether a file that it was made from is still there, as when only a mistyped glob hides them."""
    storage = Storage(location)
    root = storage.entry()
    return root is not None and (
        root.kind == "file" or any(storage.entry(file.path) for file in manifest.inputs)
    )


def _has_gone(manifest: Manifest, plan: RunPlan) -> bool:
    """Whether it came from this run's input, seen the same way, and that has no such source now."""
    settings = plan.settings
    if manifest.input != input_label(settings) or manifest.settings["single"] != settings.single:
        return False
    # A source that lies elsewhere is known only to the config that gave its path.
    is_loose = "://" not in manifest.location and os.path.realpath(manifest.location) == manifest.input
    is_here = is_loose or manifest.location.startswith(manifest.input.rstrip("/") + "/")
    is_there = "://" in manifest.location or Path(manifest.location).exists()
    if manifest.source in plan.present or (is_there and not is_here):
        return False
    # It may have come since this run began, and have been built by another.
    now = find_sources(settings.input, single=settings.single, ignore=plan.ignore, options=settings)
    if any(storable(source.name) == manifest.source for source in now):
        return False
    # Which files directly in the input are a source depends on the globs.
    return not (is_loose and _has_its_files(manifest, manifest.location))


def checked_plan(settings: Settings, encoder: Encoder | None = None) -> RunPlan:
    """As `plan_run`. It also refuses what a run does to an output only with --force."""
    plan = plan_run(settings, encoder)
    refuse_to_replace_whole(plan, plan.jobs)
    _refuse_other_tokenizers(plan)
    return plan


def refuse_to_replace_whole(plan: RunPlan, jobs: list[Job]) -> None:
    if not plan.is_trial or plan.settings.force:
        return
    for job in jobs:
        if (previous := plan.output.published(job.name)) and not previous.partial:
            raise SettingsError(
                f"{plan.output} holds a whole dataset of {job.label!r}, which --limit would make partial. "
                "Choose another --output, or pass --force."
            )


def _refuse_other_tokenizers(plan: RunPlan) -> None:
    """No model can train on a folder whose datasets were made by two tokenizers."""
    if plan.settings.force or plan.settings.train_file:  # The second names one file, not a folder's dataset.
        return

    if not plan.settings.tokenizer:
        if with_tokens := [
            job.name for job in plan.jobs if (its := plan.output.published(job.name)) and its.sides
        ]:
            raise SettingsError(
                f"{plan.output} holds the token files of {some_of(with_tokens)}, which a run without --tokenizer "
                "would remove. Pass --tokenizer, choose another --output, or pass --force."
            )
        return

    def is_ours(manifest: Manifest | None) -> bool:
        made_with = manifest and manifest.tokenizer
        return bool(made_with and made_with.fingerprint == plan.encoder.info.fingerprint)

    others = [its for its in other_datasets(plan, {job.name for job in plan.jobs}) if not is_ours(its)]
    if others and not all(is_ours(plan.output.published(job.name)) for job in plan.jobs):
        made_by = others[0].tokenizer.name if others[0].tokenizer else "another tokenizer"
        first = "Run without --only, choose" if plan.settings.only else "Choose"
        raise SettingsError(
            f"{plan.output} holds {some_of([its.name for its in others])}, made by {made_by}, and this run "
            f"would add tokens of {plan.encoder.info.name}. No model can train on both. "
            f"{first} another --output, or pass --force."
        )
