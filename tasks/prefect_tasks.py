"""The work of a run as Prefect tasks, and the runner that submits them to the flow's task runner."""

from collections.abc import Callable
from functools import wraps
from typing import Any
from uuid import UUID

from prefect import State, Task, allow_failure, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import TaskRun
from prefect.context import TaskRunContext
from prefect.runtime import task_run
from prefect.states import Cancelled, Completed, Failed
from prefect.utilities.annotations import quote

from corpusmill.errors import Stopped, explain
from corpusmill.runs.run import Run
from corpusmill.store.mixes import MixSummary
from corpusmill.store.summary import SourceSummary
from corpusmill.tasks import work
from corpusmill.tasks.prefect_logs import forward_logs
from corpusmill.tasks.runner import (
    Arguments,
    Runner,
    Submitted,
    retry_delays,
    should_retry,
    subject_of,
    with_upstream,
)
from corpusmill.text import printable

forward_logs()
_DISTINCT_DELAYS = 6  # Prefect takes a short list, and repeats its last.


def _ending_in_state(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with a message for its state in place of a traceback or of nothing."""

    @wraps(function)
    def with_state(run: Run, *arguments: Any) -> State[Any]:
        try:
            return _completed(function(run, *arguments))
        except Stopped as stop:
            return Cancelled(message=str(stop), data=stop)
        except Exception as error:
            return Failed(message=printable(explain(error, subject_of(task_run.parameters))), data=error)

    return with_state


def _completed(result: object) -> State[Any]:
    if not isinstance(result, SourceSummary | MixSummary):
        return Completed(data=result)
    tokens = result.tokens if isinstance(result, MixSummary) else result.train_tokens + result.val_tokens
    # A dataset is also current if Prefect's cache has never seen it, as after --no-prefect or on another machine.
    name = "Cached" if result.status == "cached" else "Completed"
    return Completed(name=name, message=f"{tokens:,} tokens", data=result)


def _is_transient(_task: Task[..., Any], attempt: TaskRun, state: State[Any]) -> bool:
    parameters = task_run.parameters
    return isinstance(state.data, Exception) and should_retry(
        parameters["run"], parameters, state.data, attempt.run_count
    )


def _build_key(_context: TaskRunContext, parameters: dict[str, Any]) -> str | None:
    key: str | None = parameters["source"].cache_key
    return key


def _task(function: Callable[..., Any], run_name: str, *, cached: bool = False) -> Task[..., Any]:
    def name_run(parameters: dict[str, Any]) -> str:
        return run_name.format(printable(subject_of(parameters)))

    options: dict[str, Any] = {"cache_key_fn": _build_key} if cached else {"cache_policy": NO_CACHE}
    options["task_run_name"] = name_run  # Prefect's type for it admits no plain function.
    return task(
        name=function.__name__.replace("_", "-"),
        retry_condition_fn=_is_transient,
        persist_result=cached,
        **options,
    )(_ending_in_state(function))


_TASKS: dict[Callable[..., Any], Task[..., Any]] = {
    work.tokenize_source: _task(work.tokenize_source, "{}", cached=True),
    work.encode_source: _task(work.encode_source, "encode {}"),
    work.compare_sources: _task(work.compare_sources, "compare"),
    work.write_source: _task(work.write_source, "write {}", cached=True),
    work.make_mix: _task(work.make_mix, "mix"),
}


class PrefectRunner(Runner):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.task_runs: dict[UUID, str | None] = {}  # The output name of each one's source, if it has one.
        retries = run.plan.settings.retries
        delays = retry_delays(retries)[:_DISTINCT_DELAYS]
        self._tasks = {
            (function, refresh): its.with_options(
                retries=retries, retry_delay_seconds=delays, refresh_cache=refresh
            )
            for function, its in _TASKS.items()
            for refresh in (False, True)
        }

    def _start(self, task: Callable[..., Any], arguments: Arguments) -> Any:
        # The manifest is the authority: Prefect's cache knows nothing of files that were deleted or damaged.
        source = arguments.get("source")
        its = self._tasks[task, not (source and source.is_untouched)]
        given = with_upstream(arguments, lambda upstream: allow_failure(upstream.future))
        # Unless a value is quoted, Prefect searches it for futures, through every file of a listing.
        given |= {
            name: quote(value) for name, value in arguments.items() if not isinstance(value, Submitted | dict)
        }
        future = its.submit(self.run, **given)
        self.task_runs[future.task_run_id] = source.job.name if source else None
        return future

    def _outcome(self, future: Any) -> Any:
        try:
            return future.result(raise_on_failure=False)
        except Exception as error:  # Its process has died.
            return error
