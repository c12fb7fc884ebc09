"""Serving the deployment until a signal comes: the server, Prefect's runner, and the watch over both."""

import asyncio
import logging
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from uuid import UUID

import httpx
from prefect.client.orchestration import get_client
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import PrefectException
from prefect.runner import Runner
from prefect.settings import get_current_settings

from corpusmill.errors import CorpusmillError, Stopped
from corpusmill.flows.connection import impatiently, probe, unreachable, using
from corpusmill.flows.deployment import Journal, describe, skip_missed_ticks
from corpusmill.flows.passwords import password_file
from corpusmill.flows.served import Served
from corpusmill.flows.server import Server, ServerError, listen
from corpusmill.report.notify import notify_failure
from corpusmill.sources.locations import public_location

log = logging.getLogger(__package__)
_POLL_S = 2
_STOP_S = 20


def serve(served: Served, schedule: CronSchedule | None, port: int, stop: threading.Event) -> None:
    """Once `stop` is set, raises `Stopped`, after cancelling the run in hand and pausing the schedule."""
    with ExitStack() as stack:
        server = None
        if not (api_url := get_current_settings().api.url):
            server = Server(stack.enter_context(listen(port)), temporary=False)
            stack.callback(server.stop, grace_s=3)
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
    with suppress(httpx.HTTPError, PrefectException), impatiently(), get_client(sync_client=True) as client:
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
