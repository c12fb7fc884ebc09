"""The scheduler's steps as Prefect tasks.

Prefect stores no results: its cache would know nothing of output that was deleted, or built without it.
The manifest decides, and a task ends in the state Cached when that says that there is nothing to do.
"""

from typing import Any
from uuid import UUID

from prefect import State, Task, allow_failure, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import TaskRun
from prefect.runtime import task_run
from prefect.states import Cancelled, Completed, Failed

from corpusmill.errors import Stopped, explain
from corpusmill.store.mixes import MixSummary
from corpusmill.store.summary import SourceSummary
from corpusmill.text import printable
from corpusmill.workers.scheduler import Scheduler, Step

_RUN_NAMES = {
    "tokenize-source": "{source}",
    "encode-source": "encode {source}",
    "compare-sources": "compare",
    "write-source": "write {source}",
    "mix-sources": "mix",
}


class TaskRecorder:
    """Makes a scheduler perform each of its steps as a task of the running flow."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler, scheduler.perform = scheduler, self._perform
        self.task_runs: dict[Step[Any], UUID] = {}
        self._states: dict[Step[Any], State[Any]] = {}
        self._tasks = {
            kind: _run_step.with_options(name=kind, task_run_name=name, retries=len(scheduler.delays))
            for kind, name in _RUN_NAMES.items()
        }

    def _perform(self, step: Step[Any]) -> None:
        # The earlier steps have ended by now. Naming them draws the edges of the graph in the UI.
        earlier: Any = [allow_failure(self._states[before]) for before in step.after]
        self._states[step] = self._tasks[step.kind](
            printable(step.subject), step, self, wait_for=earlier, return_state=True
        )


def _wait_to_retry(_task: Task[..., Any], _run: TaskRun, _state: State[Any]) -> bool:
    """The wait is the scheduler's, because Prefect's own sleeps through Ctrl-C and Cancel."""
    parameters = task_run.parameters
    return bool(parameters["recorder"].scheduler.wait_to_retry(parameters["step"]))


@task(retry_delay_seconds=0, retry_condition_fn=_wait_to_retry, cache_policy=NO_CACHE, persist_result=False)
def _run_step(source: str, step: Step[Any], recorder: TaskRecorder) -> State[Any]:
    """One step towards a source's token files."""
    recorder.task_runs[step] = UUID(task_run.id)
    step.attempt()
    if isinstance(step.error, Stopped):
        return Cancelled(message=str(step.error))
    if step.error:
        return Failed(message=printable(explain(step.error, step.subject)), data=step.error)
    if isinstance(step.result, MixSummary):
        name = "Cached" if step.result.status == "cached" else "Completed"
        return Completed(name=name, message=f"{step.result.tokens:,} tokens")
    if not isinstance(outcome := step.result, SourceSummary):
        return Completed(name="Cached" if outcome is None else "Completed")
    return Completed(
        name="Cached" if outcome.status == "cached" else "Completed",
        message=f"{outcome.train_tokens:,} train and {outcome.val_tokens:,} validation tokens",
        data=outcome,
    )
