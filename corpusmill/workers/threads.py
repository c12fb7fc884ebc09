"""The threads that all sources share, and the interface through which the stages use them."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from corpusmill.children import Children
from corpusmill.errors import SettingsError, Stopped
from corpusmill.process import keep_pandas_out

if TYPE_CHECKING:
    from corpusmill.encoders.base import Encoder, TokenizerInfo
    from corpusmill.readers.spans import Span

T = TypeVar("T")
R = TypeVar("R")
Advance = Callable[[int], None]  # Told of each amount of input that is done, in stored bytes.
SpanWork = Callable[["list[Span]", "Encoder", "Workers", Advance], list[R]]  # Gives a result for each span.
_WORTH_A_PROCESS = 4 << 20  # Starting one takes as long as rendering several such chunks.


def usable_cores() -> int:
    """The cores that this process may use, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, -(-int(quota) // int(period)))
    except (OSError, ValueError):
        return cores


def same_encoder(tokenizer: "TokenizerInfo") -> "Encoder":
    """The run's tokenizer in another process, which keeps it for life. Raises `SettingsError` if it differs there."""
    return _encoder(tokenizer.name, tokenizer.fingerprint, str(tokenizer.versions))


@cache
def _encoder(name: str, fingerprint: str, versions: str) -> "Encoder":
    from corpusmill.encoders import load_encoder

    encoder = load_encoder(name)
    if (encoder.info.fingerprint, str(encoder.info.versions)) != (fingerprint, versions):
        raise SettingsError(
            f"its {name} differs from this run's, or its libraries do ({encoder.info.versions}, not {versions}). "
            "Make them the same on every worker."
        )
    return encoder


def completed(result: R) -> Future[R]:
    future: Future[R] = Future()
    future.set_result(result)
    return future


class ThreadPool:
    def __init__(
        self, size: int | None = None, turn: Callable[[int], AbstractContextManager[object]] = nullcontext
    ) -> None:
        """Each call runs within `turn(size)`, by which pools in several processes can share the cores."""
        self.size, self.turn = size or usable_cores(), turn
        self.depth = 2 * self.size  # Calls under way: one running and one waiting for each thread.
        self.stop = threading.Event()
        self.pending: set[Future[Any]] = set()
        self.executor = ThreadPoolExecutor(self.size, thread_name_prefix="corpusmill")
        self.children, self.own_gil = Children(), threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.executor.shutdown()
        self.children.close()


class Workers:
    """One attempt's use of the pool. When it is closed, none of its calls is still running.

    `DaskWorkers` has the same interface, and differs only in where `distribute`, `spread` and `delegate` run.
    What these are given must pickle.
    """

    is_cluster = False  # There, a call may be cut short, made twice, or end long after its attempt.

    def __init__(self, pool: ThreadPool) -> None:
        self._pool = pool
        self.depth = pool.depth
        self._closed = False
        self._pending: set[Future[Any]] = set()

    def raise_if_stopped(self) -> None:
        """Long work calls this now and then."""
        if self._closed or self._pool.stop.is_set():
            raise Stopped

    def submit(self, function: Callable[..., R], *args: Any) -> Future[R]:
        def run() -> R:
            with self._pool.turn(self._pool.size):
                self.raise_if_stopped()
                return function(*args)

        self.raise_if_stopped()
        future = self._pool.executor.submit(run)
        for pending in (self._pending, self._pool.pending):
            pending.add(future)
            future.add_done_callback(pending.discard)
        return future

    def offer(self, function: Callable[..., R], *args: Any) -> Future[R]:
        """From a worker thread: hand work to another thread if one will soon be free, else do it here."""
        if self._pool.size > 1 and len(self._pool.pending) < self.depth:
            return self.submit(function, *args)
        return completed(function(*args))

    def hold_gil(self, work: "Callable[[Encoder, Workers], R]", encoder: "Encoder", size: int) -> R:
        """From a worker thread: work on `size` bytes that is mostly Python. It must pickle, for a child process."""
        if self._pool.own_gil.acquire(blocking=False):  # One thread at a time needs no child.
            try:
                return work(encoder, self)
            finally:
                self._pool.own_gil.release()
        if size < _WORTH_A_PROCESS and not self._pool.children.idle:
            return work(encoder, self)
        return self._pool.children.call(partial(_in_child, work, encoder.info), self.raise_if_stopped)

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Results in order, of which only a few are held at a time. Never call it from a worker thread."""
        window: deque[Future[R]] = deque()
        for item in items:
            window.append(self.submit(function, item))
            if len(window) >= self.depth:
                yield window.popleft().result()
        while window:
            yield window.popleft().result()

    def gather(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """All results in order. A slow call holds up no other, and the first fault is raised at once."""
        futures: list[Future[R]] = []
        running: set[Future[R]] = set()

        def drain(keep: int) -> None:
            while len(running) > keep:
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    running.remove(future)
                    future.result()

        for item in items:
            drain(self.depth - 1)
            futures.append(self.submit(function, item))
            running.add(futures[-1])
        drain(0)
        return [future.result() for future in futures]

    def distribute(
        self,
        work: SpanWork[R],
        spans: "list[Span]",
        encoder: "Encoder",
        advance: Advance,
        *,
        shared: list[Path],
    ) -> list[R]:
        """Do work that other machines could do too, if they see the paths in `shared`. It writes to the first."""
        return work(spans, encoder, self, advance)

    def spread(self, function: Callable[[T], R], items: Iterable[T], *, shared: Path) -> Iterator[R]:
        """As `map`, for calls that other machines could make too, if they see this folder of the output."""
        return self.map(function, items)

    def delegate(self, work: "Callable[[Workers], R]", *, shared: Path) -> R:
        """Do work whose threads share memory. One other machine could do it too, if it sees this folder."""
        return work(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed = True
        self.cancel_and_wait()

    def cancel_and_wait(self) -> None:
        """Drop the calls that have not begun, and wait for the others."""
        while running := [
            future for future in self._pending.copy() if not future.cancel() and not future.done()
        ]:
            wait(running)


def _in_child(work: "Callable[[Encoder, Workers], R]", tokenizer: "TokenizerInfo") -> R:
    keep_pandas_out()
    return work(same_encoder(tokenizer), Workers(ThreadPool(1)))
