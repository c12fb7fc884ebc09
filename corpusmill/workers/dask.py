"""Workers on a Dask cluster. They fill the part cache on shared storage; only counts travel back."""

import json
import logging
import os
import socket
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Generic

from corpusmill import __version__
from corpusmill.encoders.base import Encoder, TokenizerInfo
from corpusmill.errors import CorpusmillError, SettingsError
from corpusmill.folders import private_temp_folder
from corpusmill.readers.types import Span
from corpusmill.settings.model import is_scheduler_file
from corpusmill.sources.locations import public_location
from corpusmill.workers.threads import Advance, R, SpanWork, ThreadPool, Workers, same_encoder, usable_cores

log = logging.getLogger(__name__)
_CONNECT_S = 10
_NO_WORKERS_S = 120  # How long a source waits for a cluster that has no worker.
_PAUSED_S = 45  # How long it waits for one whose workers are all paused or silent.
_SILENT_S = 20  # A worker that has sent no heartbeat for so long counts as paused.
_POLL_S, _ROLL_CALL_S = 0.05, 2


@dataclass(frozen=True)
class _Request(Generic[R]):
    """What a worker needs beside the span."""

    work: SpanWork[R]
    version: str
    tokenizer: TokenizerInfo
    shared: list[Path]
    beacon: Path  # A file on the shared storage, which lives as long as the attempt.


class DaskWorkers(Workers):
    def __init__(self, pool: ThreadPool, client: Any) -> None:
        super().__init__(pool)
        self._client = client

    def distribute(
        self, work: SpanWork[R], spans: list[Span], encoder: Encoder, advance: Advance, *, shared: list[Path]
    ) -> list[R]:
        beacon = shared[0] / f"{os.urandom(16).hex()}.beacon"
        request, results = _Request(work, __version__, encoder.info, shared[1:], beacon), {}
        beacon.touch()
        try:
            with _explained(self._client):
                for number, result in self._as_completed(request, spans):
                    results[number] = result
                    advance(spans[number].size)
        finally:
            beacon.unlink(missing_ok=True)
        return [results[number] for number in range(len(spans))]

    def _as_completed(self, request: _Request[R], spans: list[Span]) -> Iterator[tuple[int, R]]:
        """Each span's number and result. Dask moves a dead worker's spans elsewhere, but not a paused one's."""
        client, roll = self._client, _Roll(self._client)
        pending = dict(enumerate(client.map(_work_on_span, spans, request=request, pure=False)))
        last_running = last_roll_call = time.monotonic()
        try:
            while pending:
                self.raise_if_stopped()
                if client.status != "running":
                    raise CancelledError
                finished = [number for number, future in pending.items() if future.done()]
                with suppress(TimeoutError):  # A frozen worker holds one of them.
                    if finished:
                        futures = [pending[number] for number in finished]
                        gathering = client.sync(client.gather, futures, callback_timeout=_SILENT_S)
                        for number, result in zip(finished, gathering, strict=True):
                            pending.pop(number).release()
                            yield number, result
                if pending and time.monotonic() - last_roll_call > _ROLL_CALL_S:
                    running, paused = roll.call()
                    last_roll_call = time.monotonic()
                    last_running = last_roll_call if running else last_running
                    _refuse_to_wait(paused, last_roll_call - last_running)
                    for number in _held_by(paused, pending, client) if running else []:
                        pending[number].release()
                        pending[number] = client.submit(
                            _work_on_span,
                            spans[number],
                            request=request,
                            pure=False,
                            workers=running,
                            allow_other_workers=True,
                        )
                time.sleep(_POLL_S)
        finally:
            for future in pending.values():
                future.release()


class _Roll:
    """Tells the workers that take work from those that are paused, or frozen and so without a heartbeat."""

    def __init__(self, client: Any) -> None:
        self._client = client
        # The last heartbeat, by the scheduler's clock and ours.
        self._heard: dict[str, tuple[float, float]] = {}

    def call(self) -> tuple[list[str], list[str]]:
        """The addresses of the running workers, and of the others."""
        workers, now, running = self._client.scheduler_info(n_workers=-1)["workers"], time.monotonic(), []
        for address, worker in workers.items():
            if self._heard.get(address, (None,))[0] != worker["last_seen"]:
                self._heard[address] = worker["last_seen"], now
            if worker["status"] != "paused" and now - self._heard[address][1] < _SILENT_S:
                running.append(address)
        return running, [address for address in workers if address not in running]


def _held_by(paused: list[str], pending: dict[int, Any], client: Any) -> list[int]:
    """The spans that these workers have taken, or whose results they hold."""
    if not paused:
        return []
    listings = client.processing(paused), client.has_what(paused)
    keys = {key for listing in listings for its_keys in listing.values() for key in its_keys}
    return [number for number, future in pending.items() if future.key in keys]


def _refuse_to_wait(paused: list[str], waited_s: float) -> None:
    if paused and waited_s > _PAUSED_S:
        raise CorpusmillError(
            f"Every Dask worker is paused or silent, such as {paused[0]}. Dask pauses a worker that nears its "
            "--memory-limit: raise that, or start more workers. Finished parts are kept."
        )
    if waited_s > _NO_WORKERS_S:
        raise CorpusmillError("The Dask cluster has no workers. Start some.")


@contextmanager
def _explained(client: Any) -> Iterator[None]:
    from distributed import KilledWorker
    from distributed.client import ClosedClientError
    from distributed.comm.core import CommClosedError

    try:
        yield
    except KilledWorker:
        raise CorpusmillError(
            "One chunk killed several Dask workers in turn. Give them more memory, or lower --chunk-mb."
        ) from None
    except Exception as error:
        # A client that has lost its scheduler fails in many ways, and may not know of the loss yet.
        is_lost = isinstance(error, CancelledError | ClosedClientError | CommClosedError)
        if isinstance(error, CorpusmillError) or (client.status == "running" and not is_lost):
            raise
        raise CorpusmillError(
            "Encoding ended, since the Dask scheduler has gone. Start it and run again; finished parts are kept."
        ) from None


def _has_no_traceback(record: logging.LogRecord) -> bool:
    """Dask logs several for a lost scheduler, of which the run tells in its own words."""
    return not record.exc_info


@contextmanager
def connect(dask: str, workers: int | None) -> Iterator[Any]:
    """Join a scheduler, or start one on loopback for `local`, and check its workers' versions. Yields a client."""
    from distributed import Client

    with ExitStack() as stack:
        for name in [
            name for name in logging.root.manager.loggerDict.copy() if name.startswith("distributed")
        ]:
            logging.getLogger(name).addFilter(_has_no_traceback)
            stack.callback(logging.getLogger(name).removeFilter, _has_no_traceback)
        target: Any = _address_in(Path(dask)) if is_scheduler_file(dask) else dask
        if dask == "local":
            target = stack.enter_context(_local_cluster(workers or usable_cores()))
        try:
            client = stack.enter_context(Client(target, timeout=_CONNECT_S, set_as_default=False))
        except (OSError, ValueError, TypeError, RuntimeError) as error:  # The last two are about TLS.
            where = f"at {public_location(target)}" if is_scheduler_file(dask) else "there"
            raise SettingsError(
                f"--dask {public_location(dask)}: no Dask scheduler answers {where} ({type(error).__name__}). "
                "Check that it is running at that address, which begins with tls:// if it uses TLS, and that this "
                "run has its TLS settings (see docs/clusters.md). Or pass --dask local."
            ) from None

        def version() -> str | None:  # Nested, so that it is sent whole and runs under any release.
            with suppress(ImportError):
                return str(__import__("corpusmill").__version__)
            return None

        with _explained(client):
            running, paused = _Roll(client).call()
        # On a timeout, a worker is frozen. Each one checks its version again before it works.
        with _explained(client), suppress(TimeoutError):
            found = client.run(version, workers=running, callback_timeout=_CONNECT_S) if running else {}
            for worker, theirs in found.items():
                _require_version(worker, theirs, __version__)
        if not running and not paused:
            log.warning("The Dask cluster has no workers yet. Waiting up to %d s for one.", _NO_WORKERS_S)
        yield client


def _local_cluster(workers: int) -> Any:
    """Dask runs any code that it is sent, so this cluster takes only clients with its own, new TLS key."""
    import dask.config
    from distributed import LocalCluster

    private: dict[str, Any] = {
        # The HTTP ports cannot be closed and ask for no key, so they serve nothing.
        "distributed.scheduler.http.routes": [],
        "distributed.worker.http.routes": [],
        # Dask imports from this folder, and its default is one that any user can make first.
        "temporary-directory": str(private_temp_folder("dask")),
    }
    with dask.config.set(private):
        return LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            processes=True,
            memory_limit=None,  # With one, Dask would pause workers that this machine has room for.
            host="127.0.0.1",
            security=True,
            dashboard_address=None,
            silence_logs=logging.CRITICAL,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        )


def _address_in(scheduler_file: Path) -> str:
    """Dask's own client would wait for ever for a file that never comes."""
    deadline = time.monotonic() + _CONNECT_S
    while True:
        try:
            return str(json.loads(scheduler_file.expanduser().read_bytes())["address"])
        except (OSError, ValueError, LookupError, TypeError) as error:
            if time.monotonic() > deadline:  # Until then, a scheduler that is starting may still write it.
                cause = error.strerror if isinstance(error, OSError) else "it names no address"
                raise SettingsError(
                    f"--dask {scheduler_file}: this is no Dask scheduler file ({cause}). Give the file that "
                    "`dask scheduler --scheduler-file` writes, an address such as tls://HOST:8786, or local."
                ) from None
        time.sleep(_POLL_S)


def _require_version(worker: str, theirs: str | None, ours: str) -> None:
    if theirs != ours:
        raise SettingsError(
            f"The Dask worker {worker} has {f'corpusmill {theirs}' if theirs else 'no corpusmill'}, "
            f"and this run has {ours}. Install the same version on every worker."
        )


def _work_on_span(span: Span, *, request: _Request[R]) -> R:
    """Runs on a worker."""
    from distributed import get_worker

    worker = get_worker()
    name = f"{worker.address} on {socket.gethostname()}"
    _require_version(name, __version__, request.version)  # It may have joined since the check.
    for path in (request.beacon, *request.shared):
        if not path.exists():
            raise CorpusmillError(
                f"The Dask worker {name} cannot see {path.parent if path == request.beacon else path}. "
                "Mount the input and the cache at the same paths on every worker."
            )
    try:
        encoder = same_encoder(request.tokenizer)
    except SettingsError as error:
        raise CorpusmillError(f"The Dask worker {name} cannot use the tokenizer: {error}") from None
    with Workers(_pool(worker.state.nthreads)) as threads:

        def advance(_: int) -> None:
            if not request.beacon.exists():  # The run has stopped or failed.
                raise CorpusmillError("The run has ended.")

        return request.work([span], encoder, threads, advance)[0]


@cache
def _pool(threads: int) -> ThreadPool:
    return ThreadPool(threads)
