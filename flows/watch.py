"""While the work goes on: progress to Prefect's UI, and its Cancel back to the workers."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.exceptions import PrefectException
from prefect.runtime import deployment

from corpusmill.flows.artifacts import literal
from corpusmill.flows.connection import is_temporary, without_retries
from corpusmill.tasks.prefect_tasks import PrefectRunner
from corpusmill.text import format_bytes

_EVERY_S = 2.0


class _Bars:
    """A progress artifact for the run, and one for each source that is seen at work."""

    def __init__(self, flow_run_id: UUID, runner: PrefectRunner) -> None:
        self._flow_run_id, self._runner, self._sources = flow_run_id, runner, runner.run.progress
        self._shown: dict[UUID | None, tuple[UUID, float, str]] = {}  # By task run.

    def update(self, client: SyncPrefectClient) -> None:
        sources = self._sources.values()
        ended = sum(at.has_ended for at in sources)
        done, total = sum(at.done_bytes for at in sources), sum(at.total_bytes for at in sources)
        self._show(
            client, None, f"{ended} of {len(sources)} sources", done, total, over=ended == len(sources)
        )
        for task, name in self._runner.task_runs.copy().items():
            at = self._sources[name] if name else None
            if at and (not at.has_ended or task in self._shown):
                label = f"{literal(at.source)} {at.stage}"
                self._show(client, task, label, at.done_bytes, at.total_bytes, over=at.stage == "done")

    def _show(
        self, client: SyncPrefectClient, task: UUID | None, stage: str, done: int, total: int, *, over: bool
    ) -> None:
        percent = 100.0 if over else round(100 * done / max(total, 1), 1)
        text = f"{stage}: {format_bytes(done)} of {format_bytes(total)}" if total else stage
        if task not in self._shown:
            new = ArtifactCreate(
                type="progress",
                data=percent,
                description=text,
                flow_run_id=self._flow_run_id,
                task_run_id=task,
            )
            self._shown[task] = (client.create_artifact(new).id, percent, text)
        elif self._shown[task][1:] != (percent, text):
            client.update_artifact(self._shown[task][0], ArtifactUpdate(data=percent, description=text))
            self._shown[task] = (self._shown[task][0], percent, text)


@contextmanager
def watched(runner: PrefectRunner, flow_run_id: UUID) -> Iterator[None]:
    if is_temporary():
        yield
        return
    run, bars, over = runner.run, _Bars(flow_run_id, runner), threading.Event()
    served_by = os.getppid() if deployment.id else None

    def watch() -> None:
        with without_retries(), get_client(sync_client=True) as client:
            while True:
                last = over.is_set()
                if served_by not in (None, os.getppid()):  # Or it would overlap the next `serve`'s runs.
                    run.stop.set()
                with suppress(httpx.HTTPError, PrefectException):  # The work goes on without a server.
                    bars.update(client)
                    state = client.read_flow_run(flow_run_id).state
                    if not last and state and (state.is_cancelling() or state.is_cancelled()):
                        run.stop.set()
                if last:
                    return
                over.wait(_EVERY_S)

    watcher = threading.Thread(target=copy_context().run, args=[watch], daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
    if not run.stop.is_set():
        watcher.join(_EVERY_S)
