"""Workers on a Dask cluster. They read and write on shared storage, so no token travels through Dask."""

import json
import logging
import math
import os
import pickle
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from operator import call
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from corpusmill import __version__
from corpusmill.encoders.base import Encoder, TokenizerInfo
from corpusmill.errors import CorpusmillError, SettingsError
from corpusmill.folders import private_temp_folder
from corpusmill.settings.model import is_scheduler_file
from corpusmill.sources.locations import public_location
from corpusmill.workers.threads import (
    Advance,
    R,
    SpanWork,
    T,
    ThreadPool,
    Workers,
    same_encoder,
    usable_cores,
)

if TYPE_CHECKING:
    from corpusmill.readers.spans import Span

log = logging.getLogger(__name__)
_CONNECT_S = 10
_NO_WORKERS_S = 120  # How long a source waits for a cluster that has no worker.
_PAUSED_S = 45  # How long it waits for one whose workers are all paused or silent.
_SILENT_S = 20  # A worker that has sent no heartbeat for so long counts as paused.
_POLL_S, _ROLL_CALL_S = 0.03, 2
_CALLS_PER_THREAD = 3  # Under way at a time, of one source.
_sees_output = WeakKeyDictionary[Any, bool]()  # By client.


class _Unseen(CorpusmillError):
    """A worker lacks a path."""


@dataclass(frozen=True)
class _Request:
    """What a worker needs beside an item."""

    function: bytes  # Pickled. It takes the item and the worker's threads.
    version: str
    threads: int | None  # If not those that Dask gave the worker.
    beacon: Path  # A file on the shared storage, which lives as long as results are awaited.
    shared: list[Path]


class DaskWorkers(Workers):
    is_cluster = True

    def __init__(self, pool: ThreadPool, client: Any) -> None:
        super().__init__(pool)
        self._client, self._roll = client, _Roll(client)

    def distribute(
        self,
        work: SpanWork[R],
        spans: list["Span"],
        encoder: Encoder,
        advance: Advance,
        *,
        shared: list[Path],
    ) -> list[R]:
        results = {}
        for number, result in self._send(partial(_encode, work, encoder.info), spans, shared):
            results[number] = result
            advance(spans[number].size)
        return [results[number] for number in range(len(spans))]

    def spread(self, function: Callable[[T], R], items: Iterable[T], *, shared: Path) -> Iterator[R]:
        if not self._can_see(shared):
            yield from self.map(function, items)
            return
        early, upcoming = dict[int, R](), 0
        for number, result in self._send(partial(_call, function), items, [shared]):
            early[number] = result
            while upcoming in early:
                yield early.pop(upcoming)
                upcoming += 1

    def delegate(self, work: Callable[[Workers], R], *, shared: Path) -> R:
        ((_, result),) = self._send(call, [work], [shared], self._pool.size)
        return result

    def _can_see(self, output: Path) -> bool:
        """Workers may share only the cache. A worker is asked once a run."""
        if self._client not in _sees_output:
            try:
                list(self._send(partial(_call, bool), [None], [output]))
                _sees_output[self._client] = True
            except _Unseen:
                log.info("The Dask workers cannot see the output, so this process writes it.")
                _sees_output[self._client] = False
        return _sees_output[self._client]

    def _send(
        self,
        function: Callable[[T, Workers], R],
        items: Iterable[T],
        shared: list[Path],
        threads: int | None = None,
    ) -> Iterator[tuple[int, R]]:
        """Each item's number and result, as they come. The first of the shared paths is a folder that takes files."""
        from distributed.protocol.pickle import dumps

        beacon = shared[0] / f"{os.urandom(16).hex()}.beacon"
        request = _Request(dumps(function), __version__, threads, beacon, shared[1:])
        beacon.touch()
        try:
            with _explained(self._client):
                yield from self._as_completed(request, enumerate(map(dumps, items)))
        finally:
            beacon.unlink(missing_ok=True)

    def _as_completed(
        self, request: _Request, items: Iterator[tuple[int, bytes]]
    ) -> Iterator[tuple[int, Any]]:
        """Dask moves a dead worker's calls elsewhere, but not a paused one's."""
        client, roll = self._client, self._roll
        pending, sent = dict[int, Any](), dict[int, bytes]()

        def submit(number: int, item: bytes, **where: Any) -> None:
            key, sent[number] = f"corpusmill-{os.urandom(16).hex()}", item
            pending[number] = client.submit(_work, item, request=request, key=key, **where)

        last_running = time.monotonic()
        try:
            while True:
                self.raise_if_stopped()
                if client.status != "running":
                    raise CancelledError
                finished = [number for number, future in pending.items() if future.done()]
                room = _CALLS_PER_THREAD * max(roll.threads, self._pool.size) - len(pending) + len(finished)
                for number, item in islice(items, max(room, 0)):
                    submit(number, item)
                with suppress(TimeoutError):  # A frozen worker holds one of them.
                    if finished:
                        futures = [pending[number] for number in finished]
                        gathering = client.sync(client.gather, futures, callback_timeout=_SILENT_S)
                        for number, result in zip(finished, gathering, strict=True):
                            pending.pop(number).release()
                            del sent[number]
                            yield number, result
                if not pending:
                    return
                if time.monotonic() - roll.called_at > _ROLL_CALL_S:
                    running, paused = roll.call()
                    last_running = roll.called_at if running else last_running
                    _refuse_to_wait(paused, roll.called_at - last_running)
                    for number in _held_by(paused, pending, client) if running else []:
                        pending[number].release()
                        submit(number, sent[number], workers=running, allow_other_workers=True)
                time.sleep(_POLL_S)
        finally:
            for future in pending.values():
                future.release()


class _Roll:
    """Tells the workers that take work from those that are paused, or frozen and so without a heartbeat."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self.called_at, self.threads = -math.inf, 0  # The last call, and the threads of all workers then.
        # The last heartbeat, by the scheduler's clock and ours.
        self._heard: dict[str, tuple[float, float]] = {}

    def call(self) -> tuple[list[str], list[str]]:
        """The addresses of the running workers, and of the others."""
        workers, now, running = self._client.scheduler_info(n_workers=-1)["workers"], time.monotonic(), []
        self.called_at, self.threads = now, sum(worker["nthreads"] for worker in workers.values())
        for address, worker in workers.items():
            if self._heard.get(address, (None,))[0] != worker["last_seen"]:
                self._heard[address] = worker["last_seen"], now
            if worker["status"] != "paused" and now - self._heard[address][1] < _SILENT_S:
                running.append(address)
        return running, [address for address in workers if address not in running]


def _held_by(paused: list[str], pending: dict[int, Any], client: Any) -> list[int]:
    """The calls that these workers have taken, or whose results they hold."""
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
            "One piece of work killed several Dask workers in turn. Give them more memory, or lower --chunk-mb."
        ) from None
    except Exception as error:
        # A client that has lost its scheduler fails in many ways, and may not know of the loss yet.
        is_lost = isinstance(error, CancelledError | ClosedClientError | CommClosedError)
        if isinstance(error, CorpusmillError) or (client.status == "running" and not is_lost):
            raise
        raise CorpusmillError(
            "The work ended, since the Dask scheduler has gone. Start it and run again; finished parts are kept."
        ) from None


def _has_no_traceback(record: logging.LogRecord) -> bool:
    """Dask logs several for a lost scheduler, of which the run tells in its own words."""
    return not record.exc_info


@contextmanager
def connect(dask: str, workers: int | None) -> Iterator[Any]:
    """Join a scheduler, or start one on loopback for `local`, and check its workers' versions. Yields a client."""
    from dask import config
    from distributed import Client

    with ExitStack() as stack:
        # A call brings the places of its documents, and Dask would advise against that at 10 MB.
        stack.enter_context(config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}))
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
                "run has its TLS settings (see docs/guides/clusters.md). Or pass --dask local."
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


class _WorkerThreads(Workers):
    """One call's use of a Dask worker's threads."""

    def __init__(self, pool: ThreadPool, beacon: Path) -> None:
        super().__init__(pool)
        self._beacon = beacon

    def raise_if_stopped(self) -> None:
        super().raise_if_stopped()
        if not self._beacon.exists():  # The run has stopped or failed.
            raise CorpusmillError("The run has ended.")


def _work(item: bytes, *, request: _Request) -> Any:
    """Runs on a worker, as do the functions below."""
    from distributed import get_worker

    _require_version(_own_name(), __version__, request.version)  # It may have joined since the check.
    for path in (request.beacon, *request.shared):
        if not path.exists():
            raise _Unseen(
                f"The Dask worker {_own_name()} cannot see {path.parent if path == request.beacon else path}. "
                "Mount the input, the cache and the output at the same paths on every worker."
            )
    size = min(request.threads, usable_cores()) if request.threads else get_worker().state.nthreads
    with _WorkerThreads(_pool(size), request.beacon) as threads:
        return pickle.loads(request.function)(pickle.loads(item), threads)


def _own_name() -> str:
    from distributed import get_worker

    return f"{get_worker().address} on {socket.gethostname()}"


def _call(function: Callable[[T], R], item: T, _threads: Workers) -> R:
    return function(item)


def _encode(work: SpanWork[R], tokenizer: TokenizerInfo, span: "Span", threads: Workers) -> R:
    try:
        encoder = same_encoder(tokenizer)
    except SettingsError as error:
        raise CorpusmillError(f"The Dask worker {_own_name()} cannot use the tokenizer: {error}") from None
    return work([span], encoder, threads, lambda _: None)[0]


@cache
def _pool(threads: int) -> ThreadPool:
    return ThreadPool(threads)
