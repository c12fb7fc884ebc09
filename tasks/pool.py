"""The threads that all sources share."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, Self, TypeVar

from corpusmill.errors import Stopped

T = TypeVar("T")
R = TypeVar("R")


def usable_cores() -> int:
    """The cores that this process may use, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, -(-int(quota) // int(period)))
    except (OSError, ValueError):
        return cores


class Pool:
    def __init__(self, workers: int | None = None) -> None:
        self.workers = workers or usable_cores()
        self.depth = 2 * self.workers  # Tasks in hand: one running and one waiting for each thread.
        self.stop = threading.Event()
        self.pending: set[Future[Any]] = set()
        self.executor = ThreadPoolExecutor(self.workers, thread_name_prefix="corpusmill")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.executor.shutdown()


class Team:
    """One attempt's use of the pool. When it ends, none of its tasks is still running."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.depth = pool.depth
        self._over = False
        self._pending: set[Future[Any]] = set()

    def check(self) -> None:
        """Long tasks call this between steps."""
        if self._over or self._pool.stop.is_set():
            raise Stopped

    def submit(self, task: Callable[..., R], *args: Any) -> Future[R]:
        def run() -> R:
            self.check()
            return task(*args)

        self.check()
        future = self._pool.executor.submit(run)
        for pending in (self._pending, self._pool.pending):
            pending.add(future)
            future.add_done_callback(pending.discard)
        return future

    def offer(self, task: Callable[..., R], *args: Any) -> Future[R]:
        """From within a task: hand work to another thread if one will soon be free, else do it here."""
        if self._pool.workers > 1 and len(self._pool.pending) < self.depth:
            return self.submit(task, *args)
        done: Future[R] = Future()
        done.set_result(task(*args))
        return done

    def map(self, task: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Results in order, of which only a few are held at a time. Not from within a task."""
        window: deque[Future[R]] = deque()
        for item in items:
            window.append(self.submit(task, item))
            if len(window) >= self.depth:
                yield window.popleft().result()
        while window:
            yield window.popleft().result()

    def gather(self, task: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """All results in order. A slow task holds up no other, and the first fault is raised at once."""
        futures: list[Future[R]] = []
        running: set[Future[R]] = set()

        def drain(keep: int) -> None:
            while len(running) > keep:
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    running.remove(future)
                    future.result()

        for item in items:
            drain(self.depth - 1)
            futures.append(self.submit(task, item))
            running.add(futures[-1])
        drain(0)
        return [future.result() for future in futures]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._over = True
        self.settle()

    def settle(self) -> None:
        """Drop the tasks that have not begun, and wait for the others."""
        while running := [
            future for future in self._pending.copy() if not future.cancel() and not future.done()
        ]:
            wait(running)
