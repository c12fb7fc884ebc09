"""Running the steps of a build side by side, and trying them again. Prefect only records what happens here."""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import Any, Generic, Literal, TypeVar

from corpusmill.errors import Stopped, explain, is_transient

log = logging.getLogger(__name__)
T = TypeVar("T")
R = TypeVar("R")
StepKind = Literal["tokenize-source", "encode-source", "compare-sources", "write-source", "mix-sources"]


def retry_delays(retries: int) -> list[float]:
    """The seconds to wait before each new attempt."""
    return [min(4.0**attempt, 300) for attempt in range(retries)]


class Step(Generic[T]):
    """Work that succeeds or fails as one, and is one task in Prefect.

    It is no dataclass, since Prefect would search and copy the fields of one for every task.
    """

    def __init__(
        self, kind: StepKind, subject: str, work: Callable[[], T], after: Sequence["Step[Any]"] = ()
    ) -> None:
        self.kind, self.subject, self.after = kind, subject, after
        self._work = work
        self.attempts = 0
        self.result: T | None = None
        self.error: Exception | None = None  # Of the last attempt.
        self.ended = threading.Event()  # Set after the last attempt.

    def attempt(self) -> None:
        self.attempts += 1
        try:
            self.result, self.error = self._work(), None
        except Exception as error:
            self.error = error


class Scheduler:
    def __init__(self, concurrency: int, retries: int, stop: threading.Event) -> None:
        self._concurrency, self._stop = concurrency, stop
        self.delays = retry_delays(retries)
        self.perform: Callable[[Step[Any]], None] = (
            self._attempt_with_retries
        )  # The flow puts a Prefect task here.

    def run(self, steps: Sequence[Step[Any]]) -> None:
        """Perform the steps. Each keeps its own result or error, and only a stop is raised.

        They start in order, so one may wait for an earlier one to end.
        """

        def perform(step: Step[Any]) -> None:
            try:
                self.perform(step)
            finally:
                step.ended.set()

        self.map(perform, steps)

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Call a function on threads that are not the pool's, so that it may wait for the pool."""
        with ThreadPoolExecutor(self._concurrency, "step") as threads:
            try:
                futures = [threads.submit(copy_context().run, function, item) for item in items]
                return [self._result(future) for future in futures]
            except BaseException:
                self._stop.set()
                threads.shutdown(cancel_futures=True)
                raise

    def wait_to_retry(self, step: Step[Any]) -> bool:
        """The retry rule: after a transient fault, wait longer each time. Returns whether to try again."""
        if step.error is None or not is_transient(step.error) or step.attempts > len(self.delays):
            return False
        delay = self.delays[step.attempts - 1]
        log.warning("%s Trying again in %g s.", explain(step.error, step.subject), delay)
        return not self._stop.wait(delay)

    def _attempt_with_retries(self, step: Step[Any]) -> None:
        step.attempt()
        while self.wait_to_retry(step):
            step.attempt()

    def _result(self, future: Future[R]) -> R:
        """Wait in short spells: a signal that lands on another thread is handled only when this one wakes."""
        while not wait([future], timeout=0.2).done:
            pass
        if self._stop.is_set():
            raise Stopped
        return future.result()
