"""Outputs whose source has gone."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from corpusmill.errors import OutputError
from corpusmill.store.lock import locked
from corpusmill.store.manifest import SUFFIX, Manifest, manifest_paths, read_manifest
from corpusmill.store.publish import STATE_FOLDER, write_atomically
from corpusmill.tasks.detect import input_label
from corpusmill.tasks.jobs import Agenda


def mark_orphans(agenda: Agenda, emptied: Collection[str]) -> list[str]:
    """Mark as stale what was built from a source that had gone or been emptied when the run began.

    Nothing is deleted, and a source that fails in any other way keeps its previous output as it was.
    """
    ours, warnings = {job.name for job in agenda.jobs}, []
    for path in manifest_paths(agenda.output):
        name = path.name.removesuffix(SUFFIX)
        if name in ours and name not in emptied:
            continue
        with suppress(OutputError, FileNotFoundError):  # Another run's business, or for `verify` to name.
            manifest = read_manifest(path)
            if name not in ours and not _has_gone(manifest, agenda):
                continue
            stale = (
                f"{path.name}: its source {manifest.source} is no longer in {manifest.location}, so its files "
                "are not current. Put the source back, or delete the manifest and the files that it lists."
            )
            warnings.append(stale)
            with locked(agenda.output / STATE_FOLDER, name):
                if manifest.stale != stale and read_manifest(path) == manifest:
                    write_atomically(
                        path, manifest.model_copy(update={"stale": stale}).model_dump_json(indent=1)
                    )
    return warnings


def _has_gone(manifest: Manifest, agenda: Agenda) -> bool:
    """Whether it came from this run's input, seen the same way, and that has no such source now."""
    settings = agenda.jobs[0].settings
    if manifest.input != input_label(settings) or manifest.settings["single"] != settings.single:
        return False
    # A source that lies elsewhere is known only to the config that gave its path.
    is_loose = "://" not in manifest.location and os.path.realpath(manifest.location) == manifest.input
    is_here = is_loose or manifest.location.startswith(manifest.input.rstrip("/") + "/")
    is_there = "://" in manifest.location or Path(manifest.location).exists()
    return manifest.source not in agenda.present and (is_here or not is_there)
