"""The flow. It submits the tasks of `tasks.prefect_tasks` to its task runner, and then publishes the summary.

    tokenize-source, for each source ------------------------------------+
                                                                         +--> make-mix
    or, where sources are compared:                                      |
    encode-source, for each --> compare-sources --> write-source, each --+

The graph is in `tasks.corpus`, since --no-prefect runs the same one without importing Prefect.
"""

from contextvars import ContextVar
from typing import Any, cast
from uuid import UUID

from prefect import State
from prefect.exceptions import Abort
from prefect.runtime import flow_run
from prefect.states import Cancelled, Completed, Failed

from corpusmill.errors import CorpusmillError, OutputError, Stopped, explain
from corpusmill.flows.artifacts import publish_summary, whereabouts
from corpusmill.flows.connection import is_temporary, probe
from corpusmill.flows.recording import RecordedFlow, RunFailed, current_account
from corpusmill.flows.watch import watched
from corpusmill.report.wording import headline, list_warnings
from corpusmill.runs.other_datasets import checked_plan
from corpusmill.runs.plan import RunPlan
from corpusmill.runs.run import Run, open_run
from corpusmill.settings import Settings
from corpusmill.sources.locations import public_location
from corpusmill.store.summary import Summary
from corpusmill.tasks.corpus import build_corpus, monitored
from corpusmill.tasks.prefect_logs import is_deployed
from corpusmill.tasks.prefect_tasks import PrefectRunner
from corpusmill.text import printable
from corpusmill.workers.progress import stage_log

# Set by a caller that has checked the settings already, so that the tokenizer is loaded once.
ready_plan: ContextVar[RunPlan | None] = ContextVar("ready_plan", default=None)


def _as_flow(body: Any) -> RecordedFlow:
    return RecordedFlow(body, name="tokenize-corpus", persist_result=False, retries=0)


@_as_flow
def tokenize_corpus(settings: Settings) -> Summary:
    """Turn each source of the input into validated token files."""
    # Prefect takes a returned state as the run's own, and gives the caller its data or raises it.
    return cast(Summary, final_state(settings))


def final_state(settings: Settings) -> State[Any]:
    account = current_account()
    account.flow_run_id = UUID(flow_run.id)
    try:
        with monitored(settings), open_run(ready_plan.get() or checked_plan(settings)) as run:
            summary = account.summary = _build(run, account.flow_run_id)
    except Stopped as stop:
        account.stopped = True
        return Cancelled(message=str(stop), data=stop)
    except CorpusmillError as error:
        return Failed(message=printable(str(error)), data=error)
    except OSError as error:
        fault = OutputError(explain(error, public_location(str(settings.output))))
        return Failed(message=printable(str(fault)), data=fault)
    _report(summary)
    files = whereabouts(summary, printable)
    if summary.ok:
        return Completed(message=f"{headline(summary)} {files}", data=summary)
    return Failed(message=f"{printable(str(RunFailed(summary)))} {files}".strip(), data=RunFailed(summary))


def _build(run: Run, flow_run_id: UUID) -> Summary:
    runner = PrefectRunner(run)
    try:
        with watched(runner, flow_run_id), runner:
            return build_corpus(run, runner)
    finally:
        current_account().task_runs = len(runner.task_runs)


def _report(summary: Summary) -> None:
    """Give the server the warnings and the artifact. If it is gone, spare the run Prefect's many retries."""
    for source in summary.sources:
        for note in source.notes:
            stage_log.info("%s: %s", source.source, note)
    for warning in list_warnings(summary):
        stage_log.warning("%s", str(warning))
    if probe(patience_s=0 if is_temporary() else 60 if is_deployed() else 5):
        raise Abort("The server is gone.")
    publish_summary(summary)
