"""Serving the deployment tokenize-corpus/default until a signal comes: its schedule, its runner and its server."""

import asyncio
import json
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from datetime import UTC, datetime
from functools import partial
from typing import Any
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas import FlowRun
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.schedules import CronSchedule
from prefect.client.schemas.sorting import FlowRunSort
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import PrefectException
from prefect.runner import Runner
from prefect.settings import get_current_settings
from prefect.states import Cancelled
from prefect.types.entrypoint import EntrypointType
from pydantic import ValidationError
from tzlocal import get_localzone_name

from corpusmill import __version__
from corpusmill.errors import CorpusmillError, SettingsError, Stopped
from corpusmill.flows.connection import probe, settings_as_variables, unreachable, using, without_retries
from corpusmill.flows.served import Served, masked
from corpusmill.flows.server import Server, ServerError, listen, password_file
from corpusmill.report.notify import notify_failure
from corpusmill.sources.locations import public_location

log = logging.getLogger(__package__)


def cron_schedule(cron: str | None, timezone: str | None) -> CronSchedule | None:
    if cron is None:
        if timezone:
            raise SettingsError("--timezone has no effect without a schedule: pass --cron.")
        return None
    try:
        timezone = timezone or get_localzone_name() or "UTC"
        return CronSchedule(cron=cron, timezone=timezone)
    except (ValidationError, LookupError) as error:
        if isinstance(error, ValidationError) and error.errors()[0]["loc"] == ("cron",):
            raise SettingsError(
                f"--cron {cron!r} is no schedule. Give minute, hour, day, month and weekday, as in '0 3 * * *'."
            ) from None
        raise SettingsError(
            f"--timezone {timezone or 'of this machine'}: no such zone. Give one such as Asia/Seoul or UTC."
        ) from None


def describe(served: Served, schedule: CronSchedule | None) -> RunnerDeployment:
    from corpusmill.flows.artifacts import literal
    from corpusmill.flows.form import tokenize_served

    values = served.settings.model_dump(mode="json") | served.shown
    config = masked({key: value for key, value in values.items() if served.settings._is_changed(key)})
    lines = [literal(f"{key}: {json.dumps(value, ensure_ascii=False)}") for key, value in config.items()]
    introduction = f"The form's relative paths start from {literal(str(served.folder))}. The served config:"
    return RunnerDeployment.from_flow(
        tokenize_served,
        name="default",
        version=__version__,
        description="\n\n".join([introduction, *lines]),
        schedules=[schedule] if schedule else [],
        parameters=served.shown,
        entrypoint_type=EntrypointType.MODULE_PATH,
    )


def _runs(
    client: SyncPrefectClient,
    deployment: UUID,
    limit: int,
    sort: FlowRunSort = FlowRunSort.EXPECTED_START_TIME_DESC,
    **conditions: Any,
) -> list[FlowRun]:
    """The latest first."""
    matching = FlowRunFilter.model_validate({"deployment_id": {"any_": [deployment]}, **conditions})
    return client.read_flow_runs(flow_run_filter=matching, sort=sort, limit=limit)


def skip_missed_ticks(client: SyncPrefectClient, deployment: UUID) -> None:
    """Of the ticks that are due, leave the latest: one run catches up for all. Runs that people asked for stay."""
    due: dict[str, Any] = {
        "state": {"type": {"any_": ["SCHEDULED"]}},
        "expected_start_time": {"before_": datetime.now(UTC)},
    }
    for tick in [run for run in _runs(client, deployment, 200, **due) if run.auto_scheduled][1:]:
        client.set_flow_run_state(tick.id, Cancelled(name="Skipped", message="A later tick is due."))


class Journal:
    """Logs a line when a run of the deployment starts or ends, also an old one that is retried."""

    def __init__(self, deployment: UUID, on_crash: Callable[[str], None]) -> None:
        self._deployment, self._on_crash = deployment, on_crash
        self._since = datetime.now(UTC)
        self._told: set[UUID] = set()  # The ids of states.

    def update(self, client: SyncPrefectClient) -> None:
        latest = partial(_runs, client, self._deployment, 20)
        ended = {"name": {"any_": ["Completed", "Failed", "Cancelled", "Crashed"]}}
        runs = latest(state={"type": {"any_": ["RUNNING"]}})
        runs += latest(FlowRunSort.END_TIME_DESC, state=ended, start_time={"is_null_": False})
        runs += latest(state=ended, start_time={"is_null_": True})  # These have no end time.
        states = [(run, run.state) for run in runs if run.state and run.state.timestamp >= self._since]
        for run, state in sorted(states, key=lambda pair: pair[1].timestamp):
            if state.id not in self._told:
                self._told.add(state.id)
                attempt = f", attempt {run.run_count}" * (run.run_count > 1)
                log.info("Run %s%s: %s. %s", run.name, attempt, state.name, state.message or "")
                if state.is_crashed():
                    self._on_crash(f"Run {run.name} crashed. {state.message}")


log = logging.getLogger(__package__)
_POLL_S = 2
_STOP_S = 20


def serve(served: Served, schedule: CronSchedule | None, port: int, stop: threading.Event) -> None:
    """Once `stop` is set, raises `Stopped`, after cancelling the run in hand and pausing the schedule."""
    with ExitStack() as stack:
        server = None
        if not (api_url := get_current_settings().api.url):
            server = Server(stack.enter_context(listen(port)), settings_as_variables(), temporary=False)
            stack.callback(server.stop, grace_s=3)
            server.serve()
            log.info("Starting Prefect's server at %s", server.address)
            api_url = server.api_url
        served.hand_to_runs()
        deployment = describe(served, schedule)
        if server:
            server.wait(stop)
            path = stack.enter_context(password_file(port, server.password))
            log.info("The password for its UI and API is in %s", path)
        # The runner gives up when three polls fail, so it keeps Prefect's patience with a server that restarts.
        stack.enter_context(using(api_url, retries=5))
        if error := probe():
            raise unreachable(api_url, error)
        # One run at a time. A concurrency limit on the server would stay taken after a power cut.
        runner = Runner("corpusmill", limit=1, query_seconds=_POLL_S, prefetch_seconds=0)
        deployment_id = asyncio.run(runner.aadd_deployment(deployment))
        journal = Journal(deployment_id, lambda why: notify_failure(served.settings, CorpusmillError(why)))
        _look_after(deployment_id, journal)
        ended = stack.enter_context(_running(runner))
        when = f"on demand and at '{schedule.cron}' ({schedule.timezone})" if schedule else "on demand"
        page = server.address if server else get_current_settings().ui_url or api_url
        log.info("Serving tokenize-corpus/default %s: %s", when, public_location(page))
        while not wait([ended], _POLL_S).done:
            if stop.is_set():
                raise Stopped
            if server and not server.alive:
                log.warning("Prefect's server ended. Starting it again.")
                server.restart()
                server.wait(stop)
            _look_after(deployment_id, journal)
        raise ServerError(
            f"Prefect's server at {public_location(api_url)} no longer hands out runs "
            f"({ended.exception()!r}). Start serve again when it is back."
        )


def _look_after(deployment_id: UUID, journal: Journal) -> None:
    with (
        suppress(httpx.HTTPError, PrefectException),
        without_retries(),
        get_client(sync_client=True) as client,
    ):
        skip_missed_ticks(client, deployment_id)
        journal.update(client)


@contextmanager
def _running(runner: Runner) -> Iterator[Future[None]]:
    """Prefect's runner, on a thread where it leaves the signals to us. Yields a future of its end."""
    ended: Future[None] = Future()

    def run() -> None:
        # Runs inherit this, so that Ctrl-C in the terminal has them cancelled in order, not crashed.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            ended.set_result(asyncio.run(runner.start()))
        except BaseException as error:
            ended.set_exception(error)

    threading.Thread(target=copy_context().run, args=[run], name="runner", daemon=True).start()
    try:
        yield ended
    finally:
        asked, deadline = False, time.monotonic() + _STOP_S
        while not wait([ended], 0.05).done and time.monotonic() < deadline:
            if runner.started and not asked:
                runner.stopping = asked = True
                runner.execute_in_background(runner.astop)
