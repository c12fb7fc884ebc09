"""Submitting a run's tasks, and the retry rule. This runner needs no Prefect; `PrefectRunner` extends it."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Generic, Self, TypeVar

from corpusmill.errors import Stopped, explain, is_transient
from corpusmill.runs.run import Run
from corpusmill.runs.survey import SourceStatus

log = logging.getLogger(__name__)
T = TypeVar("T")
Arguments = dict[str, Any]
_WAKE_S = 0.2  # A signal that lands on another thread is handled only when the main thread wakes.


def retry_delays(retries: int) -> list[float]:
    """The seconds to wait before each new attempt."""
    return [min(4.0**attempt, 300) for attempt in range(retries)]


def should_retry(run: Run, arguments: Arguments, error: BaseException, attempt: int) -> bool:
    """Whether a task whose attempt failed so gets another. If it does, the log tells of the wait."""
    delays = retry_delays(run.plan.settings.retries)
    if not is_transient(error) or attempt > len(delays) or run.stop.is_set():
        return False
    log.warning("%s Trying again in %g s.", explain(error, subject_of(arguments)), delays[attempt - 1])
    return True


def subject_of(arguments: Arguments) -> str:
    """What a task works on, for messages."""
    return str(arguments["source"].label if "source" in arguments else arguments.get("mix", "all sources"))


class Submitted(Generic[T]):
    """A task that has been submitted. A later task that is given it gets its result, or the error that ended it."""

    def __init__(self, future: Any) -> None:
        self.future = future  # The runner's own.
        self.outcome: Future[T | Exception] = Future()


def with_upstream(arguments: Arguments, resolve: Callable[[Submitted[Any]], Any]) -> Arguments:
    """The arguments, with each submitted task among them resolved. One may be a dict of tasks."""
    return {
        name: resolve(value)
        if isinstance(value, Submitted)
        else with_upstream(value, resolve)
        if isinstance(value, dict)
        else value
        for name, value in arguments.items()
    }


class Runner:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._threads = ThreadPoolExecutor(run.plan.sources_at_once, "task")
        self._free = threading.Semaphore(run.plan.sources_at_once)

    def submit(self, task: Callable[..., T], **arguments: Any) -> Submitted[T]:
        """Start `task(run, **arguments)`. This waits while enough are under way, which bounds open files and memory."""
        while not self._free.acquire(timeout=_WAKE_S):
            self._raise_if_stopped()
        self._raise_if_stopped()
        submitted = Submitted[T](self._start(task, arguments))

        def ended(future: Any) -> None:
            outcome = self._outcome(future)
            if isinstance(source := arguments.get("source"), SourceStatus):
                self.run.progress[source.job.name].end_task(failed=isinstance(outcome, Exception))
            submitted.outcome.set_result(outcome)
            self._free.release()

        submitted.future.add_done_callback(ended)
        return submitted

    def result(self, submitted: Submitted[T]) -> T | Exception:
        """Wait for a task. Its error is returned, and only a stop is raised."""
        while not wait([submitted.outcome], _WAKE_S).done:
            self._raise_if_stopped()
        self._raise_if_stopped()
        return submitted.outcome.result()

    def _start(self, task: Callable[..., Any], arguments: Arguments) -> Any:
        def attempts() -> Any:
            given = with_upstream(arguments, lambda upstream: upstream.outcome.result())
            attempt = 0
            while True:
                attempt += 1
                try:
                    return task(self.run, **given)
                except Exception as error:
                    if not should_retry(self.run, given, error, attempt):
                        raise
                if self.run.stop.wait(retry_delays(attempt)[-1]):
                    raise Stopped

        return self._threads.submit(attempts)

    def _outcome(self, future: Any) -> Any:
        return future.exception() or future.result()

    def _raise_if_stopped(self) -> None:
        if self.run.stop.is_set():
            raise Stopped

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            self.run.stop.set()
        self._threads.shutdown()
