"""Outputs whose source has gone."""

import os
from contextlib import suppress
from pathlib import Path

from corpusmill.errors import CorpusmillError
from corpusmill.runs.output import input_label
from corpusmill.runs.plan import RunPlan
from corpusmill.runs.state import Inputs
from corpusmill.sources.find import find_sources
from corpusmill.sources.locations import Storage
from corpusmill.store.manifest import SUFFIX, Manifest
from corpusmill.text import storable


def mark_orphans(plan: RunPlan, listed: dict[str, Inputs]) -> list[str]:
    """Mark as stale what was built from a source that has gone or been emptied.

    Nothing is deleted, and a source that fails in any other way keeps its previous output as it was.
    """
    ours, warnings = {job.name: job.source.location for job in plan.jobs}, []
    for name in plan.output.names():
        if name in ours and name in listed and listed[name].listing.files:
            continue
        with suppress(CorpusmillError, OSError):  # Another run's business, or for `verify` to name.
            manifest = plan.output.read_manifest(name)
            if _has_its_files(manifest, ours[name]) if name in ours else not _has_gone(manifest, plan):
                continue
            stale = (
                f"{name}{SUFFIX}: its source {manifest.source} is no longer in {manifest.location}, so its files "
                "are not current. Put the source back, or delete the manifest and the files that it lists."
            )
            warnings.append(stale)
            mark_stale(plan, manifest, stale)
    return warnings


def mark_stale(plan: RunPlan, manifest: Manifest, why: str) -> None:
    """Make `verify` fail on a set, until a run finds it current or replaces it."""
    with suppress(CorpusmillError, OSError), plan.output.locked(manifest.name):
        if manifest.stale != why and plan.output.published(manifest.name) == manifest:
            plan.output.write_manifest(manifest.model_copy(update={"stale": why}))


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
