"""The sets in an output that a run does not write, and those among them whose source has gone."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from corpusmill.errors import CorpusmillError
from corpusmill.runs.inputs import Inputs
from corpusmill.runs.plan import RunPlan
from corpusmill.settings import Settings
from corpusmill.sources.find import find_sources
from corpusmill.sources.locations import Storage, public_location
from corpusmill.store.manifest import SUFFIX, Manifest
from corpusmill.text import storable


def other_sets(plan: RunPlan, written: Collection[str]) -> list[Manifest]:
    """The sets of sources that belong with this run's in its output, and that it does not write.

    Those whose source has gone do not count, nor do other builds of the run's own sources under another --name.
    """
    names = {job.name for job in plan.ranked}
    locations = {storable(public_location(job.source.location)) for job in plan.ranked}
    sets = [its for its in plan.output.manifests(but=written) if its.key and not its.mix]
    return [
        its
        for its in sets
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


def input_label(settings: Settings) -> str:
    """The run's input, the same from any working folder."""
    given = settings.input
    return storable(public_location(given) if "://" in given else str(Path(given).expanduser().resolve()))
