"""One writer for a set of files. A second is told who holds the lock; a killed one blocks nobody."""

import errno
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from filelock import FileLock, SoftFileLock, Timeout

from corpusmill.errors import OutputError

log = logging.getLogger(__name__)


@contextmanager
def locked(state_folder: Path, name: str) -> Iterator[None]:
    """Hold the lock on `name`, or raise at once if another writer has it."""
    path = state_folder / "locks" / f"{name}.corpusmill-lock"
    try:
        held = _acquire(path)
    except Timeout as error:
        holder = path.exists() and path.read_text()
        marker = error.lock_file
        way_out = ", or stop it" if marker == str(path) else f"; if it has died, delete {marker}"
        raise OutputError(
            f"{name} is locked by another run ({holder or 'just starting'}). Wait for it to end{way_out}."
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
