"""The Prefect task for one source.

Prefect stores no results: its cache would know nothing of output that was deleted, or built without it.
The manifest decides, and the task ends in the state Cached when that says the output is current.
"""

import logging
from typing import Any
from uuid import UUID

from prefect import State, Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import TaskRun
from prefect.runtime import task_run
from prefect.states import Cancelled, Completed

from corpusmill.errors import Stopped
from corpusmill.store.summary import SourceSummary
from corpusmill.tasks.jobs import Job
from corpusmill.tasks.run import Run, retry_delays
from corpusmill.tasks.source import explain, is_passing

log = logging.getLogger(__name__)


class Assignment:
    """A source's share of a run. Not a dataclass, which Prefect would search and copy for every task."""

    def __init__(self, run: Run, job: Job) -> None:
        self.run, self.job = run, job
        self.delays = retry_delays(run.settings)
        self.task_run_id: UUID | None = None
        self.outcome: SourceSummary | None = None  # Known beforehand if the output is current.
        self.error: Exception | None = None

    def result(self) -> SourceSummary:
        return self.outcome or self.run.failure(self.job, self.error or Stopped())


def _retry_after_backoff(_task: Task[..., Any], _run: TaskRun, _state: State[Any]) -> bool:
    """The wait is here because Prefect's own sleeps through Ctrl-C and Cancel."""
    work: Assignment = task_run.parameters["work"]
    if work.error is None or not is_passing(work.error):
        return False
    delay = work.delays.pop(0)
    log.warning("%s Trying again in %g s.", explain(work.error, work.job.label), delay)
    return not work.run.stop.wait(delay)


@task(
    name="tokenize-source",
    task_run_name="{source}",
    retry_delay_seconds=0,
    retry_condition_fn=_retry_after_backoff,
    cache_policy=NO_CACHE,
    persist_result=False,
)
def tokenize_source(source: str, work: Assignment) -> State[Any]:
    """Bring one source's token files up to date."""
    work.task_run_id = UUID(task_run.id)
    try:
        outcome = work.outcome = work.outcome or work.run.attempt(work.job)
    except Stopped as stop:
        return Cancelled(message=str(stop))
    except Exception as error:
        work.error = error
        raise
    return Completed(
        name="Cached" if outcome.status == "cached" else "Completed",
        message=f"{outcome.train_tokens:,} train and {outcome.val_tokens:,} validation tokens",
        data=outcome,
    )
