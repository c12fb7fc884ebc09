"""A run: every source of an input, on one pool of threads. The flow and `build` both drive it."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from typing import TYPE_CHECKING, TypeVar

from corpusmill.encoders.base import Encoder
from corpusmill.errors import CorpusmillError, OutputError, Stopped
from corpusmill.exports import trainer_lines
from corpusmill.report import write_report
from corpusmill.settings import Settings
from corpusmill.sources.locations import Storage
from corpusmill.store.manifest import Manifest, manifest_path, read_manifest
from corpusmill.store.parts import remove_parts
from corpusmill.store.publish import write_atomically
from corpusmill.store.summary import SourceSummary, Summary
from corpusmill.tasks.detect import detect, refreshed
from corpusmill.tasks.jobs import Agenda, Job, plan_jobs
from corpusmill.tasks.notify import notify
from corpusmill.tasks.orphans import mark_orphans
from corpusmill.tasks.pool import Pool, Team
from corpusmill.tasks.progress import Progress
from corpusmill.tasks.source import attempt_source, explain, is_passing

if TYPE_CHECKING:
    from corpusmill.tasks.cluster import Cluster

log = logging.getLogger(__name__)
T = TypeVar("T")
_active: list["Run"] = []


def active_runs() -> list["Run"]:
    """The runs of this process, for whoever shows their progress or stops them."""
    return list(_active)


def retry_delays(settings: Settings) -> list[float]:
    """The seconds to wait before each new attempt."""
    return [min(4.0**attempt, 300) for attempt in range(settings.retries)]


class Run:
    def __init__(self, settings: Settings, agenda: Agenda, pool: Pool, cluster: "Cluster | None") -> None:
        self.settings, self.jobs = settings, agenda.jobs
        self.progress = {job.name: Progress() for job in self.jobs}
        self.stop = pool.stop
        # Two more sources than threads, so that those syncing to disk leave no core idle.
        self.concurrency = pool.workers + 2
        self.summary: Summary | None = None
        self._agenda, self._pool, self._cluster = agenda, pool, cluster
        self._emptied: set[str] = set()
        self._started = time.monotonic()

    def lookup(self, job: Job) -> SourceSummary | None:
        """The outcome, if the output is current. Any fault is left for `attempt` to raise."""
        try:
            with Team(self._pool) as team:
                found = detect(job, self._agenda.encoder.info, map=team.map)
        except (CorpusmillError, OSError):
            with suppress(CorpusmillError, OSError):
                if Storage(job.source.location).entry() is None:
                    self._emptied.add(job.name)
            return None
        if not found.listing.files:
            self._emptied.add(job.name)
        if (
            found.previous
            and found.current
            and refreshed(found.previous, job, found.listing) == found.previous
        ):
            self.progress[job.name].stage = "done"
            return SourceSummary.of(found.previous)
        self.progress[job.name].total = sum(file.size for file in found.listing.files)
        return None

    def attempt(self, job: Job) -> SourceSummary:
        """Bring one source's output up to date, or raise."""
        started, progress = time.monotonic(), self.progress[job.name]
        progress.stage = "detect"
        with Team(self._pool) as team:
            team.check()
            outcome = attempt_source(job, self._agenda.encoder, team, self._cluster, progress)
        progress.stage, progress.done = "done", progress.total
        return outcome.model_copy(update={"elapsed_s": round(time.monotonic() - started, 3)})

    def failure(self, job: Job, error: BaseException) -> SourceSummary:
        """The outcome of a source whose last attempt raised."""
        progress = self.progress[job.name]
        progress.stage, progress.total = "failed", progress.done
        if not isinstance(error, CorpusmillError | OSError | MemoryError):
            log.error("%s: unexpected fault", job.label, exc_info=error)
        return SourceSummary(
            source=job.label, name=job.name, status="failed", error=explain(error, job.label)
        )

    def finish(self, outcomes: list[SourceSummary]) -> Summary:
        """Write summary.json and report.html, and post the summary."""
        output = self._agenda.output
        summary = Summary(output=str(output), finished=_now(), sources=outcomes)
        try:
            manifests = self._tidy(outcomes)
            summary = summary.model_copy(
                update={
                    "warnings": [*self._agenda.warnings, *mark_orphans(self._agenda, self._emptied)],
                    "trainer_lines": trainer_lines(output, list(manifests.values())),
                    "elapsed_s": round(time.monotonic() - self._started, 3),
                }
            )
            write_atomically(output / "summary.json", summary.model_dump_json(indent=1))
            write_report(output / "report.html", summary, manifests)
        except OSError as error:
            summary = summary.model_copy(update={"error": explain(error, output)})
        self.summary = summary
        notify(self.settings.notify_url, summary)
        return summary

    def _tidy(self, outcomes: list[SourceSummary]) -> dict[str, Manifest]:
        """Remove the parts if they are not wanted. Returns the manifests of the sources that did not fail."""
        manifests = {}
        for job, outcome in zip(self.jobs, outcomes, strict=True):
            if outcome.status != "failed":
                with suppress(OutputError):  # Another run has the source by now.
                    manifests[job.name] = read_manifest(manifest_path(job.output, job.name))
                    if not self.settings.keep_parts:
                        remove_parts(job.cache, job.name)
        return manifests


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


def notify_failure(settings: Settings, error: BaseException) -> None:
    """Tell the monitor of a run that could not start or finish."""
    message = explain(error, settings.output) if isinstance(error, Exception) else "The run was stopped."
    notify(settings.notify_url, Summary(output=str(settings.output), finished=_now(), error=message))


@contextmanager
def open_run(settings: Settings, encoder: Encoder | None = None) -> Iterator[Run]:
    """Check the settings and start the workers. Leaving stops whatever still runs."""
    run = None
    try:
        agenda = plan_jobs(settings, encoder)
        with ExitStack() as stack:
            cluster = None
            if settings.dask:
                from corpusmill.tasks.cluster import connect

                cluster = stack.enter_context(connect(settings.dask, settings.workers, agenda.encoder.info))
            agenda.output.mkdir(parents=True, exist_ok=True)
            run = Run(settings, agenda, stack.enter_context(Pool(settings.workers)), cluster)
            _active.append(run)
            stack.callback(_active.remove, run)
            stack.callback(run.stop.set)
            yield run
    except BaseException as error:
        if run is None or run.summary is None:
            notify_failure(settings, error)
        raise


def build(settings: Settings) -> Summary:
    """Build every source in this process, without Prefect.

    Raises `CorpusmillError` for bad settings. A source that fails does not raise: see `Summary.ok`.
    """
    return build_with(settings, None)


def build_with(settings: Settings, encoder: Encoder | None) -> Summary:
    """As `build`, with this encoder in place of the one that the settings name."""
    with open_run(settings, encoder) as run, ThreadPoolExecutor(run.concurrency, "source") as sources:
        try:
            lookups = [_await(future) for future in [sources.submit(run.lookup, job) for job in run.jobs]]
            started = [sources.submit(_persevere, run, *pair) for pair in zip(run.jobs, lookups, strict=True)]
            outcomes = [_await(future) for future in started]
        except BaseException:
            run.stop.set()
            raise
        if run.stop.is_set():
            raise Stopped
        return run.finish(outcomes)


def _await(future: Future[T]) -> T:
    """Wait in short spells: a signal that lands on another thread is handled only when this one wakes."""
    while not wait([future], timeout=0.2).done:
        pass
    return future.result()


def _persevere(run: Run, job: Job, current: SourceSummary | None) -> SourceSummary:
    if current:
        return current
    delays = retry_delays(run.settings)
    while True:
        try:
            return run.attempt(job)
        except Exception as error:
            if not delays or not is_passing(error):
                return run.failure(job, error)
            log.warning("%s Trying again in %g s.", explain(error, job.label), delays[0])
            run.stop.wait(delays.pop(0))
