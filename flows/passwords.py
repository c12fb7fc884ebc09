"""The file in which `corpusmill serve` leaves its server's password for the user and the user's other commands.

`serve` locks the file for as long as it holds the port. Without that lock, whoever listens there is a stranger.
"""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from corpusmill.flows.environment import prefect_home


def _file_name(port: int | str) -> str:
    return f"corpusmill-{port}@{socket.gethostname()}.password"  # Several machines may share a home.


@contextmanager
def password_file(port: int, password: str) -> Iterator[Path]:
    """Hold the port until this has ended."""
    path = prefect_home() / _file_name(port)
    path.unlink(missing_ok=True)  # That of a killed `serve`.
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        print(password, file=file, flush=True)
        with suppress(OSError):  # On a file system without locks, runs use a temporary server.
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)


def served_passwords() -> dict[str, str]:
    """By API URL, for each server that this user's `serve` runs on this machine right now."""
    passwords = {}
    for path in sorted(prefect_home().glob(_file_name("*"))):
        with suppress(OSError), path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                if os.fstat(file.fileno()).st_uid == os.geteuid():
                    port = path.name.removeprefix("corpusmill-").partition("@")[0]
                    passwords[f"http://127.0.0.1:{port}/api"] = file.read().removesuffix("\n")
    return passwords
