"""Running the flow for the command line."""

import gc
import os
import threading
import time
from concurrent.futures import Future, wait
from importlib import import_module

from corpusmill.flows.environment import silence_console
from corpusmill.flows.server import served_passwords, start_temporary_server
from corpusmill.runs.other_datasets import checked_plan
from corpusmill.runs.plan import RunPlan
from corpusmill.runs.run import active_runs
from corpusmill.settings import Settings
from corpusmill.store.summary import Summary
from corpusmill.tasks.corpus import monitored

_STOP_S = 0.8  # For the workers to stop and the server to hear of it.


def run_flow(settings: Settings) -> Summary:
    """Returns the summary also when sources failed. Raises `CorpusmillError` if there is none."""
    silence_console()
    if not (os.environ.get("PREFECT_API_URL") or served_passwords()):
        start_temporary_server({})  # It gets ready on another core, while this process does.
    with monitored(settings):
        plan = checked_plan(settings)  # Bad settings should not wait for Prefect to start.
    outcome: Future[Summary] = Future()

    def run() -> None:
        try:
            outcome.set_result(_call_flow(plan))
        except BaseException as error:
            outcome.set_exception(error)

    # On the main thread, Prefect would take SIGTERM for itself, and could swallow Ctrl-C.
    threading.Thread(target=run, name="flow", daemon=True).start()
    try:
        while not outcome.done():
            wait([outcome], 0.2)  # A signal that lands on another thread does not end a wait.
    except KeyboardInterrupt:
        deadline = time.monotonic() + _STOP_S
        while not outcome.done() and time.monotonic() < deadline:
            for active in active_runs():
                active.stop.set()
            wait([outcome], 0.02)
        raise
    return outcome.result()


def _call_flow(plan: RunPlan) -> Summary:
    from corpusmill.flows.connection import find_server

    if not isinstance(find_server(), str):  # The temporary server starts while the rest is loaded.
        import_module("corpusmill.tasks.source")
        plan.encoder.encode(["Its kernels load on first use."])
    from corpusmill.flows.corpus import ready_plan, tokenize_corpus
    from corpusmill.flows.recording import RunFailed

    ready_plan.set(plan)
    gc.freeze()  # Prefect's objects need not be searched again, during the work or at exit.
    try:
        summary: Summary = tokenize_corpus(plan.settings)
    except RunFailed as failure:
        return failure.summary
    return summary
