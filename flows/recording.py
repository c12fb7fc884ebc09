"""A flow that sees to its own server, and to what that server is told."""

import logging
import queue
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self, cast
from uuid import UUID

import httpx
from prefect import Flow
from prefect.client.orchestration import get_client
from prefect.context import FlowRunContext
from prefect.events.clients import PrefectEventsClient
from prefect.events.worker import EventsWorker
from prefect.exceptions import Abort
from prefect.logging.handlers import APILogWorker
from prefect.settings import get_current_settings
from prefect.states import Completed, Failed

from corpusmill.errors import CorpusmillError, Stopped
from corpusmill.flows.connection import (
    connected,
    is_temporary,
    unreachable,
    without_retries,
)
from corpusmill.flows.served import masked
from corpusmill.flows.server import stop_temporary_server
from corpusmill.report.notify import notify_failure
from corpusmill.report.wording import list_errors
from corpusmill.settings import Settings
from corpusmill.settings.layers import stored_settings
from corpusmill.store.summary import Summary

log = logging.getLogger(__package__)


class RunFailed(CorpusmillError):
    """Some source was not built. The others were, and `summary` tells of all."""

    def __init__(self, summary: Summary) -> None:
        super().__init__(summary)
        self.summary = summary

    def __str__(self) -> str:
        failed, first = sum(bool(its.error) for its in self.summary.sources), list_errors(self.summary)[0]
        return (
            f"{failed} of {len(self.summary.sources)} sources failed. {first}" if failed else str(first.text)
        )


@dataclass
class Account:
    """What the flow's body leaves for its caller, who then does not depend on the server for it."""

    flow_run_id: UUID | None = None
    task_runs: int = 0
    summary: Summary | None = None
    stopped: bool = False
    server_lost: bool = False


_account: ContextVar[Account] = ContextVar("account")


def current_account() -> Account:
    return _account.get(Account())


class RecordedFlow(Flow[[Settings], Summary]):
    def with_options(self, **options: Any) -> Self:
        """Prefect makes the copy a plain Flow, which would store credentials and start a server of its own."""
        copy = super().with_options(**options)
        copy.__class__ = type(self)
        return cast(Self, copy)

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return {
            name: masked(value) if isinstance(value, dict) else value
            for name, value in super().serialize_parameters(parameters).items()
        }

    def validate_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Prefect's own check would log the values, credentials and all."""
        given = parameters["settings"]
        return {"settings": given if isinstance(given, Settings) else stored_settings(given)}

    def __call__(self, settings: Settings, **options: Any) -> Any:  # type: ignore[override]
        if FlowRunContext.get():  # A subflow has its parent's server.
            return super().__call__(settings, **options)
        account, api_url = Account(), ""
        with ExitStack() as stack:
            stack.callback(_account.reset, _account.set(account))
            try:
                api_url = stack.enter_context(connected())
            except CorpusmillError as error:
                notify_failure(settings, error)
                raise
            stack.enter_context(_delivering(api_url, account))
            try:
                return super().__call__(settings, **options)
            except (httpx.HTTPError, Abort) as error:
                return _without_server(settings, account, api_url, error, options.get("return_state", False))


def _without_server(
    settings: Settings, account: Account, api_url: str, error: BaseException, as_state: bool
) -> Any:
    """The outcome of a run whose last state the server did not take."""
    summary, account.server_lost = account.summary, True
    if is_temporary():
        stop_temporary_server()  # If it is only frozen, requests to it would wait for minutes.
    if summary is None:
        if account.stopped or not isinstance(error, Exception):
            raise Stopped from None
        notify_failure(settings, lost := unreachable(api_url, error))
        raise lost from None
    log.warning(
        "Prefect's server stopped answering, so its record of this run is incomplete. The files are not."
    )
    if as_state:
        return Completed(data=summary) if summary.ok else Failed(data=RunFailed(summary))
    if not summary.ok:
        raise RunFailed(summary) from None
    return summary


@contextmanager
def _delivering(api_url: str, account: Account) -> Iterator[None]:
    """On leaving, the server has the run's logs and task runs, unless it is gone.

    Prefect sends both in the background, and by itself waits for them only when the process ends.
    """
    if not get_current_settings().connected_to_cloud:
        # With more attempts Prefect sleeps between them: 7 s for each event that a dead server misses.
        # Such events are sent again if it comes back.
        EventsWorker.set_client_override(PrefectEventsClient, api_url=api_url, reconnection_attempts=2)
    with without_retries(retries=1):  # The sender of logs keeps the settings that it starts under.
        APILogWorker.instance()
    patience_s = 60.0
    try:
        yield
    except (KeyboardInterrupt, Stopped):
        patience_s = 1.2
        raise
    finally:
        if account.server_lost:
            _discard_events()
        EventsWorker.drain_all(timeout=patience_s)
        APILogWorker.drain_all(timeout=patience_s)
        EventsWorker.set_client_override(None)
        if is_temporary() and account.task_runs:
            _await_task_runs(account, time.monotonic() + patience_s)


def _discard_events() -> None:
    """Prefect lets no process end before it has tried each event, which takes 30 s if the host is silent.

    It has no public call to give up, and emits nothing through a client class of ours.
    """
    with suppress(queue.Empty):
        while True:
            EventsWorker.instance()._queue.get_nowait()


def _await_task_runs(account: Account, deadline: float) -> None:
    finished = {
        "flow_runs": {"id": {"any_": [str(account.flow_run_id)]}},
        "task_runs": {"state": {"type": {"any_": ["COMPLETED", "FAILED", "CANCELLED", "CRASHED"]}}},
    }
    with suppress(httpx.HTTPError), without_retries(), get_client(sync_client=True) as client:
        while client.request("POST", "/task_runs/count", json=finished).json() < account.task_runs:
            if time.monotonic() > deadline:
                return
            time.sleep(0.05)
