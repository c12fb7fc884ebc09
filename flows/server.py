"""Prefect's server as a child process on loopback, and the note by which other commands find it.

Prefect's own launchers (SubprocessASGIServer, `prefect server start`) leave their server running when the
parent is killed, let Ctrl-C end it before the run is recorded as stopped, and cannot be told to stop
waiting. So the process is started here, around Prefect's public `create_app`.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import prefect
from prefect.settings import get_current_settings

from corpusmill.errors import CorpusmillError, SettingsError, Stopped
from corpusmill.flows.environment import prefect_home
from corpusmill.folders import is_writable
from corpusmill.store.publish import write_atomically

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


class ServerError(CorpusmillError):
    """Prefect's server cannot be started or reached."""


class Server:
    """Starts at once; `wait` returns when it answers. Without a port it is a temporary one, with no UI."""

    def __init__(self, port: int | None = None) -> None:
        self._port = port
        self._start(port)

    def restart(self) -> None:
        self.stop()
        self._start(self._port)

    def _start(self, port: int | None) -> None:
        try:
            listener = socket.create_server(("127.0.0.1", port or 0))
        except OSError as error:
            cause = os.strerror(error.errno or 0)
            raise SettingsError(
                f"--port {port}: {cause}. Choose another, or set PREFECT_API_URL to join a running server."
            ) from None
        with listener:
            self.address = f"http://127.0.0.1:{listener.getsockname()[1]}"
            self.api_url = f"{self.address}/api"
            self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `stop`
            script = Path(__file__).with_name("server_process.py")
            self._process = subprocess.Popen(
                [sys.executable, "-P", script, str(listener.fileno()), "full" if port else "temporary"],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[listener.fileno()],
                env=self._environment(temporary=not port),
                start_new_session=True,  # Ctrl-C must leave it to record that the run was stopped.
            )

    def _environment(self, *, temporary: bool) -> dict[str, str]:
        defaults = _BATCHED | (_TEMPORARY if temporary else {})
        # Prefect would let any web page call the API.
        origins = f"{self.address},{self.address.replace('127.0.0.1', 'localhost')}"
        defaults["PREFECT_SERVER_CORS_ALLOWED_ORIGINS"] = origins
        defaults["PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT"] = "false"
        if not temporary and not is_writable(prefect.__ui_static_path__.parent):
            defaults["PREFECT_SERVER_UI_STATIC_DIRECTORY"] = str(prefect_home() / "ui")
        settings = get_current_settings().to_environment_variables(exclude_unset=True)
        addresses = {"PREFECT_SERVER_UI_API_URL": self.api_url, "PREFECT_API_URL": self.api_url}
        return {**defaults, **settings, **addresses, **os.environ}

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def wait(self, stop: threading.Event | None = None) -> None:
        deadline = time.monotonic() + _START_S
        while self.alive and time.monotonic() < deadline:
            if stop and stop.is_set():
                raise Stopped
            with suppress(httpx.TransportError):  # The socket listens already, so this waits for the start.
                if httpx.get(f"{self.api_url}/health", timeout=1, trust_env=False).is_success:
                    return
            time.sleep(0.1)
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


def _note() -> Path:
    return prefect_home() / "corpusmill-server.json"


@contextmanager
def announced(api_url: str) -> Iterator[None]:
    """Let this user's other commands find the server."""
    note = {"api_url": api_url, "host": socket.gethostname(), "pid": os.getpid()}
    write_atomically(_note(), json.dumps(note))
    try:
        yield
    finally:
        if announced_url() == api_url:
            _note().unlink(missing_ok=True)


def announced_url() -> str | None:
    """The API of the server that `corpusmill serve` runs on this machine, if it still does."""
    try:
        note = json.loads(_note().read_text())
        os.kill(note["pid"], 0)
        return str(note["api_url"]) if note["host"] == socket.gethostname() else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
