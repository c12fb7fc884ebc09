"""The flow: a task for each source, then the summary."""

import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast
from uuid import UUID

from prefect import State
from prefect.exceptions import Abort
from prefect.runtime import deployment, flow_run
from prefect.states import Cancelled, Completed, Failed
from prefect.task_runners import ThreadPoolTaskRunner

from corpusmill.errors import CorpusmillError, Stopped
from corpusmill.flows.artifacts import headline, publish_summary
from corpusmill.flows.connection import is_temporary, probe
from corpusmill.flows.recording import RecordedFlow, RunFailed, current_account
from corpusmill.flows.watch import forward_logs, watched
from corpusmill.settings import Settings
from corpusmill.store.summary import Summary
from corpusmill.tasks.prefect_tasks import Assignment, tokenize_source
from corpusmill.tasks.run import Run, open_run
from corpusmill.text import printable

log = logging.getLogger("corpusmill.tasks.stages")  # What the terminal has in its bar and table.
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
        with open_run(settings) as run:
            works = _run_tasks(run, account.flow_run_id)
            summary = account.summary = run.finish([work.result() for work in works])
    except Stopped as stop:
        account.stopped = True
        return Cancelled(message=str(stop), data=stop)
    except (CorpusmillError, OSError) as error:
        return Failed(message=printable(str(error)), data=error)
    _report(summary)
    if summary.ok:
        return Completed(message=headline(summary), data=summary)
    return Failed(message=printable(str(RunFailed(summary))), data=RunFailed(summary))


def _run_tasks(run: Run, flow_run_id: UUID) -> list[Assignment]:
    works = [Assignment(run, job) for job in run.jobs]
    task = tokenize_source.with_options(retries=run.settings.retries)
    runner: ThreadPoolTaskRunner[Any] = ThreadPoolTaskRunner(max_workers=run.concurrency)
    try:
        with watched(run, flow_run_id, works), runner, ThreadPoolExecutor(run.concurrency) as lookups:
            try:
                for work, found in zip(works, lookups.map(run.lookup, run.jobs), strict=True):
                    work.outcome = found
                tasks = [runner.submit(task, {"source": printable(w.job.label), "work": w}) for w in works]
                for future in tasks:
                    future.wait()
                    if run.stop.is_set():
                        raise Stopped
            except BaseException:
                run.stop.set()  # Before the threads are waited for.
                raise
    finally:
        current_account().task_runs = sum(work.task_run_id is not None for work in works)
    return works


def _report(summary: Summary) -> None:
    """Give the server the warnings and the artifact. If it is gone, spare the run Prefect's many retries."""
    for source in summary.sources:
        for warning in source.warnings:
            log.info("warning: %s: %s", source.source, warning)
    for warning in summary.warnings:
        log.info("warning: %s", warning)
    if probe(patience_s=0 if is_temporary() else 60 if deployment.id else 5):
        raise Abort("The server is gone.")
    publish_summary(summary)
