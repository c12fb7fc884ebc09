"""One attempt at one source: take its locks, and build it unless its output is current."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from corpusmill.encoders.base import Encoder
from corpusmill.errors import CorpusmillError, OutputError
from corpusmill.store.lock import locked
from corpusmill.store.manifest import DamagedManifest, Manifest, find_manifest, manifest_path
from corpusmill.store.publish import STATE_FOLDER, finish_publishing, write_atomically
from corpusmill.store.summary import SourceSummary
from corpusmill.tasks.detect import detect, refreshed
from corpusmill.tasks.jobs import Job
from corpusmill.tasks.pool import Team
from corpusmill.tasks.progress import Progress
from corpusmill.text import storable

if TYPE_CHECKING:
    from corpusmill.tasks.cluster import Cluster

# Faults that waiting does not mend, each with its way out.
_FULL = "Free some space, or move --output or --cache-dir; finished parts are kept."
_FORBIDDEN = "Change the permissions, or use another folder."
_LASTING = {
    errno.ENOSPC: _FULL,
    errno.EDQUOT: _FULL,
    errno.EFBIG: "Raise the limit on file size, or write to another file system.",
    errno.EACCES: _FORBIDDEN,
    errno.EPERM: _FORBIDDEN,
    errno.EROFS: "Use a folder that can be written to.",
    errno.ENAMETOOLONG: "Use a shorter name.",
    errno.ENOTDIR: "Move the file that is in the way.",
    errno.EEXIST: "Move the file that is in the way.",
}


def attempt_source(
    job: Job, encoder: Encoder, team: Team, cluster: "Cluster | None", progress: Progress
) -> SourceSummary:
    with _locks(job):
        finish_publishing(job.output, job.name)
        detected = detect(job, encoder.info, map=team.map)
        previous = detected.previous
        if previous and detected.current:
            if (manifest := refreshed(previous, job, detected.listing)) != previous:
                write_atomically(manifest_path(job.output, job.name), manifest.model_dump_json(indent=1))
            return SourceSummary.of(manifest)
        _refuse_others_files(job, previous)
        from corpusmill.tasks.stages import build_source  # Loads Numba, which a current output does not need.

        try:
            return build_source(job, detected, encoder, team, cluster, progress)
        finally:
            team.close()  # Before the locks go.


def _refuse_others_files(job: Job, previous: Manifest | None) -> None:
    """A build replaces only its own earlier output: not a merged file, or one that another name made."""
    owners: list[Manifest] = []
    for file in job.token_files.values():
        if (not previous or file not in previous.files) and (job.output / file).exists():
            with suppress(DamagedManifest):  # Building again is the cure for that.
                owners += (find_manifest(job.output / file) or ())[:1]
    if previous and (not previous.key or previous.sides["train"].file != job.token_files["train"]):
        owners.append(previous)
    if owners:
        raise OutputError(
            f"{job.output / next(iter(owners[0].files))}, which this source did not make, would be harmed. "
            "Move it away with the files of its manifest, or choose another --name."
        )


@contextmanager
def _locks(job: Job) -> Iterator[None]:
    """The output's lock, and the cache's if it lies elsewhere: runs with other outputs may share it."""
    with ExitStack() as stack:
        for folder in dict.fromkeys(path.resolve() for path in (job.output / STATE_FOLDER, job.cache)):
            stack.enter_context(locked(folder, job.name))
        yield


def is_passing(error: BaseException) -> bool:
    """Whether trying again may help: after an I/O fault, but never for bad data or settings."""
    return (
        isinstance(error, OSError) and error.errno not in _LASTING and not isinstance(error, PermissionError)
    )


def explain(error: BaseException, place: object) -> str:
    """A fault as one message that names place, cause and way out."""
    if isinstance(error, CorpusmillError):
        message = str(error)
    elif isinstance(error, OSError):
        way_out = _LASTING.get(error.errno or 0, "Check the storage and run again; finished parts are kept.")
        message = f"{error.filename or place}: {str(error.strerror or error).rstrip('.')}. {way_out}"
    elif isinstance(error, MemoryError):
        message = f"{place}: out of memory. Lower --workers, or leave out --dedup, --shuffle and best-fit."
    else:
        message = f"{place}: {type(error).__name__}: {error}. Please report this bug."
    return storable(message)
