"""One writer for a set of files. A second is told who holds the lock; a killed one blocks nobody."""

import errno
import fcntl
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from corpusmill.errors import OutputError

log = logging.getLogger(__name__)
_UNSUPPORTED = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP}


@contextmanager
def locked(state_folder: Path, name: str) -> Iterator[None]:
    """Hold the lock on `name`, or raise at once if another writer has it."""
    path = state_folder / "locks" / f"{name}.corpusmill-lock"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b", buffering=0) as file:
        file.seek(0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _held(path, file.read().decode(), "Wait for it to end, or stop it.") from None
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            # Some NFS mounts lack flock. The holder's note then stands in for it.
            if _may_be_alive(holder := file.read().decode()):
                raise _held(path, holder, f"Wait for it to end; if it has died, delete {path}.") from None
            log.warning(
                "%s: this file system has no locks; runs that start together can collide.", state_folder
            )
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()} since {time.strftime('%F %T')}".encode())
        try:
            yield
        finally:
            with suppress(OSError):
                file.truncate(0)


def _held(path: Path, holder: str, way_out: str) -> OutputError:
    return OutputError(f"{path.stem} is locked by another run ({holder or 'just starting'}). {way_out}")


def _may_be_alive(holder: str) -> bool:
    match holder.split():
        case ["process", pid, "on", host, *_] if host == socket.gethostname():
            try:
                os.kill(int(pid), 0)
            except ProcessLookupError:
                return False
            except PermissionError:
                pass
    return bool(holder)
