"""The flow: the steps of `tasks.corpus` as Prefect tasks, then the summary."""

from contextvars import ContextVar
from typing import Any, cast
from uuid import UUID

from prefect import State
from prefect.exceptions import Abort
from prefect.runtime import deployment, flow_run
from prefect.states import Cancelled, Completed, Failed

from corpusmill.errors import CorpusmillError, Stopped
from corpusmill.flows.artifacts import headline, publish_summary
from corpusmill.flows.connection import is_temporary, probe
from corpusmill.flows.recording import RecordedFlow, RunFailed, current_account
from corpusmill.flows.watch import forward_logs, watched
from corpusmill.runs.plan import RunPlan
from corpusmill.runs.run import Run, checked_plan, open_run
from corpusmill.settings import Settings
from corpusmill.store.summary import Summary
from corpusmill.tasks.corpus import build_corpus
from corpusmill.tasks.prefect_tasks import TaskRecorder
from corpusmill.text import printable
from corpusmill.workers.progress import stage_log

# Set by a caller that has checked the settings already, so that the tokenizer is loaded once.
ready_plan: ContextVar[RunPlan | None] = ContextVar("ready_plan", default=None)
forward_logs()


def _as_flow(body: Any) -> RecordedFlow:
    return RecordedFlow(body, name="tokenize-corpus", persist_result=False, retries=0)


@_as_flow
def tokenize_corpus(settings: Settings) -> Summary:
    """Turn each source of the input into validated token files."""
    # Prefect takes a returned state as the run's own, and gives the caller its data or raises it.
    return cast(Summary, _final_state(settings))


def _final_state(settings: Settings) -> State[Any]:
    account = current_account()
    account.flow_run_id = UUID(flow_run.id)
    try:
        with open_run(ready_plan.get() or checked_plan(settings)) as run:
            summary = account.summary = _build(run, account.flow_run_id)
    except Stopped as stop:
        account.stopped = True
        return Cancelled(message=str(stop), data=stop)
    except (CorpusmillError, OSError) as error:
        return Failed(message=printable(str(error)), data=error)
    _report(summary)
    if summary.ok:
        return Completed(message=headline(summary), data=summary)
    return Failed(message=printable(str(RunFailed(summary))), data=RunFailed(summary))


def _build(run: Run, flow_run_id: UUID) -> Summary:
    recorder = TaskRecorder(run.scheduler)
    try:
        with watched(run, flow_run_id, recorder):
            return build_corpus(run)
    finally:
        current_account().task_runs = len(recorder.task_runs)


def _report(summary: Summary) -> None:
    """Give the server the warnings and the artifact. If it is gone, spare the run Prefect's many retries."""
    for source in summary.sources:
        for warning in source.warnings:
            stage_log.info("warning: %s: %s", source.source, warning)
    for warning in summary.warnings:
        stage_log.info("warning: %s", warning)
    if probe(patience_s=0 if is_temporary() else 60 if deployment.id else 5):
        raise Abort("The server is gone.")
    publish_summary(summary)
