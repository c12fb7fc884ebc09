"""Outputs whose source has gone."""

from contextlib import suppress

from corpusmill.errors import OutputError
from corpusmill.store.lock import locked
from corpusmill.store.manifest import SUFFIX, manifest_paths, read_manifest
from corpusmill.store.publish import STATE_FOLDER, write_atomically
from corpusmill.tasks.detect import input_label
from corpusmill.tasks.jobs import Agenda


def mark_orphans(agenda: Agenda) -> list[str]:
    """Mark as stale what was built from a source that this input no longer has. Nothing is deleted."""
    job, ours = agenda.jobs[0], {job.name for job in agenda.jobs}
    warnings = []
    for path in manifest_paths(agenda.output):
        if (name := path.name.removesuffix(SUFFIX)) in ours:
            continue
        with suppress(OutputError, FileNotFoundError):  # Another run's business, or for `verify` to name.
            manifest = read_manifest(path)
            same_view = (
                manifest.input == input_label(job) and manifest.settings["single"] == job.settings.single
            )
            if not same_view or manifest.source in agenda.present:
                continue
            stale = (
                f"{path.name}: its source {manifest.source} is no longer in {manifest.input}, so its files "
                "are not current. Put the source back, or delete the manifest and the files that it lists."
            )
            warnings.append(stale)
            with locked(agenda.output / STATE_FOLDER, name):
                if manifest.stale != stale and read_manifest(path) == manifest:
                    write_atomically(
                        path, manifest.model_copy(update={"stale": stale}).model_dump_json(indent=1)
                    )
    return warnings
