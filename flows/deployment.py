"""The deployment tokenize-corpus/default: its parameters, its schedule, and what becomes of its runs."""

import json
import logging
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.schedules import CronSchedule
from prefect.client.schemas.sorting import FlowRunSort
from prefect.deployments.runner import RunnerDeployment
from prefect.states import Cancelled
from prefect.types.entrypoint import EntrypointType
from pydantic import ValidationError
from tzlocal import get_localzone_name

from corpusmill import __version__
from corpusmill.errors import SettingsError
from corpusmill.flows.credentials import masked
from corpusmill.flows.served import Served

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
