"""Encoding on a Dask cluster. Workers fill the part cache on shared storage; only counts travel back."""

import logging
import os
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from corpusmill import __version__
from corpusmill.encoders import load_encoder
from corpusmill.encoders.base import Encoder, TokenizerInfo
from corpusmill.errors import CorpusmillError, SettingsError
from corpusmill.readers.types import Span
from corpusmill.sources.locations import public_location
from corpusmill.sources.types import Source
from corpusmill.store.parts import Part
from corpusmill.tasks.pool import Pool, Team, usable_cores
from corpusmill.tasks.tokenize import Recipe, tokenize

log = logging.getLogger(__name__)
_CONNECT_S = 10
_NO_WORKERS_S = 120  # How long a source waits for a cluster that has no worker.
_POLL_S = 0.05


@dataclass(frozen=True)
class _Order:
    """What a worker needs beside the span."""

    version: str
    tokenizer: TokenizerInfo
    recipe: Recipe
    location: str
    beacon: Path  # A file in the cache, which lives as long as the attempt.


@dataclass(frozen=True)
class Cluster:
    client: Any
    tokenizer: TokenizerInfo

    def tokenize(
        self,
        spans: list[Span],
        recipe: Recipe,
        source: Source,
        check: Callable[[], None],
        advance: Callable[[int], None],
    ) -> list[list[Part]]:
        """As `tokenize.tokenize`. Dask runs a dead worker's spans again elsewhere."""
        from distributed import as_completed

        beacon = recipe.folder / f"{os.urandom(16).hex()}.beacon"
        order = _Order(__version__, self.tokenizer, recipe, source.location, beacon)
        beacon.touch()
        futures = []
        try:
            with _explained(source):
                futures = self.client.map(_encode_span, spans, order=order, pure=False)
                sizes = {future.key: span.size for future, span in zip(futures, spans, strict=True)}
                parts: dict[str, list[Part]] = {}
                waiting, manned = as_completed(futures, loop=self.client.loop), time.monotonic()
                while not waiting.is_empty():
                    check()
                    if self.client.status != "running":
                        raise CancelledError
                    if finished := waiting.next_batch(block=False):
                        parts.update(
                            zip((f.key for f in finished), self.client.gather(finished), strict=True)
                        )
                        advance(sum(sizes[future.key] for future in finished))
                    if finished or (time.monotonic() - manned > 2 and self.client.nthreads()):
                        manned = time.monotonic()
                    elif time.monotonic() - manned > _NO_WORKERS_S:
                        raise CorpusmillError(f"{source.name}: the Dask cluster has no workers. Start some.")
                    time.sleep(_POLL_S)
                return [parts[future.key] for future in futures]
        finally:
            beacon.unlink(missing_ok=True)
            for future in futures:
                future.release()


@contextmanager
def _explained(source: Source) -> Iterator[None]:
    from distributed import KilledWorker
    from distributed.client import ClosedClientError
    from distributed.comm.core import CommClosedError

    try:
        yield
    except KilledWorker:
        raise CorpusmillError(
            f"{source.name}: one chunk killed several Dask workers in turn. Give them more memory, "
            "or lower --chunk-mb."
        ) from None
    except (CancelledError, ClosedClientError, CommClosedError):
        raise CorpusmillError(
            f"{source.name}: the Dask scheduler has gone. Start it and run again; finished parts are kept."
        ) from None


@contextmanager
def connect(address: str, workers: int | None, tokenizer: TokenizerInfo) -> Iterator[Cluster]:
    """Join a scheduler, or start one on loopback for `local`, and check its workers' versions."""
    from distributed import Client, LocalCluster

    with ExitStack() as stack:
        target: Any = address
        if address == "local":
            target = stack.enter_context(
                LocalCluster(
                    n_workers=workers or usable_cores(),
                    threads_per_worker=1,
                    processes=True,
                    host="127.0.0.1",
                    dashboard_address=None,
                    silence_logs=logging.CRITICAL,
                    scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
                )
            )
        try:
            client = stack.enter_context(Client(target, timeout=_CONNECT_S, set_as_default=False))
        except (OSError, ValueError) as error:
            raise SettingsError(
                f"--dask {public_location(address)}: no Dask scheduler answers there ({type(error).__name__}). "
                "Check the address, or pass --dask local."
            ) from None

        def version() -> str | None:  # Nested, so that it is sent whole and runs under any release.
            with suppress(ImportError):
                return str(__import__("corpusmill").__version__)
            return None

        found = client.run(version)
        for worker, theirs in found.items():
            _require_version(worker, theirs, __version__)
        if not found:
            log.warning("The Dask cluster has no workers yet. Waiting up to %d s for one.", _NO_WORKERS_S)
        yield Cluster(client, tokenizer)


def _require_version(worker: str, theirs: str | None, ours: str) -> None:
    if theirs != ours:
        raise SettingsError(
            f"The Dask worker {worker} has {f'corpusmill {theirs}' if theirs else 'no corpusmill'}, "
            f"and this run has {ours}. Install the same version on every worker."
        )


def _encode_span(span: Span, *, order: _Order) -> list[Part]:
    """Runs on a worker."""
    from distributed import get_worker

    worker = get_worker()
    name = f"{worker.address} on {socket.gethostname()}"
    _require_version(name, __version__, order.version)  # It may have joined since the check.
    local = [order.location] if "://" not in order.location else []
    for path in (order.beacon, *map(Path, local)):
        if not path.exists():
            raise CorpusmillError(
                f"The Dask worker {name} cannot see {path.parent if path == order.beacon else path}. "
                "Mount the input and the cache at the same paths on every worker."
            )
    try:
        encoder = _encoder(order.tokenizer.name, order.tokenizer.fingerprint, str(order.tokenizer.versions))
    except SettingsError as error:
        raise CorpusmillError(f"The Dask worker {name} cannot use the tokenizer: {error}") from None
    with Team(_pool(worker.state.nthreads)) as team:

        def advance(_: int) -> None:
            if not order.beacon.exists():  # The run has stopped or failed.
                raise CorpusmillError("The run has ended.")

        return tokenize([span], order.recipe, encoder, team, advance)[0]


@cache
def _encoder(name: str, fingerprint: str, versions: str) -> Encoder:
    """Kept for the worker's life, if it is the right one."""
    encoder = load_encoder(name)
    if (encoder.info.fingerprint, str(encoder.info.versions)) != (fingerprint, versions):
        raise SettingsError(
            f"its {name} differs from this run's, or its libraries do ({encoder.info.versions}, not {versions}). "
            "Make them the same on every worker."
        )
    return encoder


@cache
def _pool(threads: int) -> Pool:
    return Pool(threads)
