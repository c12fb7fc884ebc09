"""Prefect's server as a child process on loopback, behind a password.

Prefect's own launchers (SubprocessASGIServer, `prefect server start`) leave their server running when the
parent is killed, let Ctrl-C end it before the run is recorded as stopped, and cannot be told to stop
waiting. So the process is started here, around Prefect's public `create_app`. It needs seconds for its
imports, so this module can start it before this process has imported Prefect.

`corpusmill serve` leaves its server's password in a file, for the user's other commands. It locks that file for as
long as it holds the port. Without that lock, whoever listens there is a stranger.
"""

import atexit
import fcntl
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, cast

from corpusmill.errors import CorpusmillError, SettingsError, Stopped
from corpusmill.flows.environment import prefect_home
from corpusmill.folders import is_writable

_START_S = 180
# Task runs are written in batches: one at a time, they keep a core from the encoder.
_BATCHED = {
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "300",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
}
# A temporary server keeps runs, logs and artifacts, and does nothing else.
_TEMPORARY = {
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
}

temporary_servers: list["Server"] = []  # At most one, which all runs of this process share.


class ServerError(CorpusmillError):
    """Prefect's server cannot be started or reached."""


def listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise SettingsError(
            f"--port {port}: {cause}. Choose another, or set PREFECT_API_URL to join a running server."
        ) from None


class Server:
    """Begins its imports at once, and leaves its database alone until `serve`. A temporary one has no UI.

    The password is new each time, because a browser's tab goes on sending it to whoever has the port next.
    """

    def __init__(self, listener: socket.socket, settings: dict[str, str], *, temporary: bool) -> None:
        """`settings` are Prefect's, as variables. The server reads the environment and the profile itself."""
        self._listener, self._settings, self._temporary = listener, settings, temporary
        self.address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.api_url = f"{self.address}/api"
        chosen = None if temporary else settings.get("PREFECT_SERVER_API_AUTH_STRING")
        self.password = chosen or f"admin:{secrets.token_hex(16)}"
        self._start()

    def restart(self) -> None:
        """The listener must still be open, so that nobody else can have taken the port."""
        self.stop()
        self._start()
        self.serve()

    def _start(self) -> None:
        self.is_serving = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `stop`
        script, descriptor = Path(__file__).with_name("server_process.py"), self._listener.fileno()
        self._process = subprocess.Popen(
            [sys.executable, "-P", script, str(descriptor), "temporary" if self._temporary else "full"],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[descriptor],
            env=self._environment(),
            start_new_session=True,  # Ctrl-C must leave it to record that the run was stopped.
        )

    def _environment(self) -> dict[str, str]:
        defaults = _BATCHED | (_TEMPORARY if self._temporary else {})
        defaults["PREFECT_SERVER_UI_API_URL"] = "/api"  # Relative, so that a tunnel may have any port.
        defaults["PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT"] = "false"
        if not self._temporary:
            import prefect

            if not is_writable(prefect.__ui_static_path__.parent):
                defaults["PREFECT_SERVER_UI_STATIC_DIRECTORY"] = str(prefect_home() / "ui")
        own = {"PREFECT_API_URL": self.api_url, "PREFECT_SERVER_API_AUTH_STRING": self.password}
        return {**defaults, **self._settings, **os.environ, **own}

    def serve(self) -> None:
        self.is_serving = True
        with suppress(BrokenPipeError):  # `wait` tells why it has ended.
            os.write(cast(IO[bytes], self._process.stdin).fileno(), b"\n")

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def wait(self, stop: threading.Event | None = None) -> None:
        """Returns when it answers."""
        import httpx

        deadline = time.monotonic() + _START_S
        # Plain HTTP needs no certificates, which are slow to load.
        with httpx.Client(timeout=1, trust_env=False, verify=False) as client:
            while self.alive and time.monotonic() < deadline:
                if stop and stop.is_set():
                    raise Stopped
                with suppress(httpx.TransportError):  # The socket listens already, so this waits for it.
                    if client.get(f"{self.api_url}/health").is_success:
                        return
                time.sleep(0.02)
        cause = f"no answer in {_START_S} s" if self.alive else self._last_words()
        self.stop()
        raise ServerError(
            f"Prefect's server did not start: {cause.rstrip('.')}. Its database is in {prefect_home()}; "
            "set PREFECT_HOME to another folder, or pass --no-prefect."
        )

    def _last_words(self) -> str:
        lines = []
        with suppress(ValueError):  # Closed by `stop`.
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").splitlines()
        errors = [line for line in lines if line.partition(":")[0].endswith(("Error", "Exception"))]
        return errors[-1] if errors else f"it ended with status {self._process.returncode}"

    def stop(self, grace_s: float = 0) -> None:
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_s)
        self._process.kill()
        self._process.wait()
        for stream in (self._process.stdin, self._log):
            if stream:
                stream.close()


def start_temporary_server(settings: dict[str, str]) -> None:
    stop_temporary_server()
    with listen(0) as listener:
        temporary_servers.append(Server(listener, settings, temporary=True))


@atexit.register
def stop_temporary_server() -> None:
    while temporary_servers:
        temporary_servers.pop().stop()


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
