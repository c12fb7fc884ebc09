"""Locking, staging and atomic publishing of a dataset's files in a local folder.

A dataset is built in a staging folder. One rename of that folder commits it; its files are then moved
to their final names, the manifest last. While the committed folder holds a manifest, readers refuse
the dataset, and any later writer finishes the move.
"""

import errno
import logging
import os
import shutil
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, SoftFileLock, Timeout

from corpusmill.errors import OutputError
from corpusmill.store.manifest import Manifest, manifest_path, manifest_paths, read_manifest
from corpusmill.text import format_bytes

log = logging.getLogger(__name__)
STATE_FOLDER = ".corpusmill"


@contextmanager
def locked(state_folder: Path, name: str) -> Iterator[None]:
    """Hold the lock on `name`, or raise at once and say who holds it. A killed holder blocks nobody."""
    path = state_folder / "locks" / f"{name}.corpusmill-lock"
    try:
        held = _acquire(path)
    except Timeout as error:
        holder = path.exists() and path.read_text()
        marker = error.lock_file
        hint = ", or stop it" if marker == str(path) else f"; if it has died, delete {marker}"
        raise OutputError(
            f"{name} is locked by another run ({holder or 'just starting'}). Wait for it to end{hint}."
        ) from None
    with held:
        path.write_text(f"process {os.getpid()} on {socket.gethostname()} since {time.strftime('%F %T')}")
        yield


def _acquire(path: Path) -> AbstractContextManager[object]:
    try:
        return FileLock(path, timeout=0, thread_local=False, fallback_to_soft=False).acquire()
    except OSError as error:
        # filelock would fall back by itself for ENOSYS only, but NFS mounts without flock give ENOLCK.
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
    log.warning("%s: this file system has no locks, so a marker file stands in.", path.parent)
    # The first attempt only clears a dead holder's marker, so there must be time for a second.
    return SoftFileLock(path.with_suffix(".marker"), timeout=0.2, thread_local=False).acquire()


def require_space(folder: Path, needed_bytes: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed_bytes > free:
        raise OutputError(
            f"{folder}: the disk is too full: writing needs {format_bytes(needed_bytes)} and "
            f"{format_bytes(free)} is free. Free some space, or move --output or --cache-dir."
        )


def _commit_folder(output: Path, name: str) -> Path:
    return output / STATE_FOLDER / "publishing" / name


def unfinished(output: Path) -> list[str]:
    """The names of the datasets that are half published."""
    folders = (output / STATE_FOLDER / "publishing").glob("*")
    return sorted(folder.name for folder in folders if manifest_paths(folder))


def refuse_unfinished(output: Path, name: str) -> None:
    if manifest_path(_commit_folder(output, name), name).exists():
        raise OutputError(
            f"{manifest_path(output, name)}: publishing has not finished, so old and new files may be mixed. "
            "Wait for the running command, or run it again."
        )


@contextmanager
def staging(output: Path, name: str) -> Iterator[Path]:
    """An empty folder on the output's file system, removed afterwards. Hold the dataset's lock."""
    folder = output / STATE_FOLDER / "staging" / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned_staging(output: Path) -> None:
    """Delete what killed runs had staged. A live run keeps its own."""
    for folder in (output / STATE_FOLDER / "staging").glob("*"):
        with suppress(OutputError), locked(output / STATE_FOLDER, folder.name):
            shutil.rmtree(folder, ignore_errors=True)


def publish(staged: Path, output: Path, manifest: Manifest) -> list[str]:
    """Move a staged dataset, whose files are synced, into place. Returns the old files that were removed."""
    for name in manifest.files:
        if (output / name).is_dir():
            raise OutputError(f"{output / name}: a folder is in the way of this file. Move it away.")
    _check_folders(staged, output, manifest)
    write_atomically(manifest_path(staged, manifest.name), manifest.model_dump_json(indent=1))
    for folder in {(staged / name).parent for name in manifest.files} | {staged}:
        _sync_folder(folder)
    finish_publishing(output, manifest.name)
    committed = _commit_folder(output, manifest.name)
    committed.parent.mkdir(exist_ok=True)
    staged.rename(committed)
    _sync_folder(committed.parent)
    return finish_publishing(output, manifest.name, manifest)


def _check_folders(staged: Path, output: Path, manifest: Manifest) -> None:
    """Try a move into each subfolder that publishing will change, while the previous dataset is still whole."""
    names = set(manifest.files)
    with suppress(FileNotFoundError, OutputError):
        names.update(
            name
            for name in read_manifest(manifest_path(output, manifest.name)).files
            if (output / name).exists()
        )
    for folder in sorted({(output / name).parent for name in names} - {output}):
        probe = staged / f".{os.urandom(4).hex()}.trial"
        probe.touch()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            probe.rename(folder / probe.name).unlink()
        except OSError as error:
            raise OutputError(
                f"{folder}: files cannot be moved into this folder ({error.strerror}), so nothing was replaced. "
                "Make it a writable folder on the output's file system."
            ) from None


def finish_publishing(output: Path, name: str, manifest: Manifest | None = None) -> list[str]:
    """Complete the move of a committed dataset, if there is one. Safe to repeat after a kill at any point."""
    committed, removed = _commit_folder(output, name), []
    if manifest_path(committed, name).exists():
        files = (manifest or read_manifest(manifest_path(committed, name))).files
        _remove_megatron_caches(output, files)
        for file in files:
            if (committed / file).exists():
                (output / file).parent.mkdir(parents=True, exist_ok=True)
                (committed / file).replace(output / file)
        # Without a readable manifest, no old file is known to be ours.
        with suppress(FileNotFoundError, OutputError):
            removed = [file for file in read_manifest(manifest_path(output, name)).files if file not in files]
        for file in removed:
            (output / file).unlink(missing_ok=True)
        for folder in {(output / file).parent for file in files}:
            _sync_folder(folder)
        manifest_path(committed, name).replace(manifest_path(output, name))
        _sync_folder(output)
    shutil.rmtree(committed, ignore_errors=True)
    return removed


def _remove_megatron_caches(output: Path, files: Iterable[str]) -> None:
    """Megatron keeps sample indices below a dataset's prefix, and would reuse them for other tokens at that path."""
    for prefix in (file.removesuffix(".idx") for file in files if file.endswith(".idx")):
        for cache in (output / prefix / "cache").glob("*_indices/*"):
            cache.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace one small file, so that it is always whole."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with draft.open("wb") as file:
            file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems cannot sync a folder.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
