"""The deployment tokenize-corpus/default: its parameters, its schedule, and what becomes of its runs."""

import logging
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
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
from corpusmill.flows.credentials import hand_to_runs, masked
from corpusmill.settings import Settings
from corpusmill.settings.model import is_scheduler_file
from corpusmill.sources.locations import absolute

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


def describe(settings: Settings, schedule: CronSchedule | None) -> RunnerDeployment:
    from corpusmill.flows.corpus import tokenize_corpus

    parameters = _with_full_paths(settings)
    hand_to_runs(parameters)
    return RunnerDeployment.from_flow(
        tokenize_corpus,
        name="default",
        version=__version__,
        schedules=[schedule] if schedule else [],
        parameters={"settings": masked(parameters)},
        entrypoint_type=EntrypointType.MODULE_PATH,
    )


def _with_full_paths(settings: Settings) -> dict[str, Any]:
    """The form is read by people who do not know the folder that `serve` was started in."""
    values = settings.model_dump(mode="json")
    places = [(values, "input"), (values, "output"), (values, "cache_dir")]
    places += [(table, "path") for table in values["sources"].values()]
    if settings.tokenizer != "binaryllm" and Path(settings.tokenizer).exists():
        places.append((values, "tokenizer"))
    if settings.dask and is_scheduler_file(settings.dask):
        places.append((values, "dask"))
    for table, key in places:
        if table.get(key):
            table[key] = absolute(table[key])
    for table in (values, *values["sources"].values()):
        if table.get("chat_template") and Path(table["chat_template"]).is_file():  # Otherwise it is a name.
            table["chat_template"] = absolute(table["chat_template"])
        if "decontaminate" in table:
            table["decontaminate"] = list(map(absolute, table["decontaminate"]))
    return values


def _runs(client: SyncPrefectClient, deployment: UUID, limit: int, **conditions: Any) -> list[FlowRun]:
    """The latest first."""
    matching = FlowRunFilter.model_validate({"deployment_id": {"any_": [deployment]}, **conditions})
    return client.read_flow_runs(
        flow_run_filter=matching, sort=FlowRunSort.EXPECTED_START_TIME_DESC, limit=limit
    )


def skip_missed_ticks(client: SyncPrefectClient, deployment: UUID) -> None:
    """Of the ticks that are due, leave the latest: one run catches up for all. Runs that people asked for stay."""
    due = {"state": {"type": {"any_": ["SCHEDULED"]}}, "expected_start_time": {"before_": datetime.now(UTC)}}
    for tick in [run for run in _runs(client, deployment, 200, **due) if run.auto_scheduled][1:]:
        client.set_flow_run_state(tick.id, Cancelled(name="Skipped", message="A later tick is due."))


class Journal:
    """Logs a line when a run of the deployment starts or ends."""

    def __init__(self, deployment: UUID, on_crash: Callable[[str], None]) -> None:
        self._deployment, self._on_crash = deployment, on_crash
        self._seen: dict[UUID, str] | None = None

    def update(self, client: SyncPrefectClient) -> None:
        told = {"name": {"any_": ["Running", "Completed", "Failed", "Cancelled", "Crashed"]}}
        states = [(run, run.state) for run in _runs(client, self._deployment, 10, state=told) if run.state]
        for run, state in reversed(states):
            if self._seen is not None and self._seen.get(run.id) != state.name:
                log.info("Run %s: %s. %s", run.name, state.name, state.message or "")
                if state.is_crashed():
                    self._on_crash(f"Run {run.name} crashed. {state.message}")
        self._seen = {run.id: str(state.name) for run, state in states}
