"""A run in progress: its threads, its scheduler, and what it knows of each source."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from corpusmill.encoders.base import Encoder
from corpusmill.errors import CorpusmillError, OutputError
from corpusmill.report.notify import notify_failure
from corpusmill.runs.guards import refuse_other_tokenizers, refuse_to_replace_whole, trial_warnings
from corpusmill.runs.inputs import Inputs, identify_inputs
from corpusmill.runs.output import Output, locked_output, refreshed, status_in_run
from corpusmill.runs.plan import Job, RunPlan, plan_run
from corpusmill.runs.trust import EngineCaught, EngineTrust
from corpusmill.settings import Settings
from corpusmill.sources.listing import list_files
from corpusmill.store.manifest import Manifest
from corpusmill.store.summary import SourceSummary, Summary
from corpusmill.store.tokenizers import keep_copy
from corpusmill.text import format_bytes
from corpusmill.workers.progress import Progress
from corpusmill.workers.scheduler import Scheduler, Step, StepKind, T
from corpusmill.workers.threads import ThreadPool, Workers

log = logging.getLogger(__name__)
_FRESH_S = 60  # A source whose turn comes later than this is listed again.
_active: list["Run"] = []


def active_runs() -> list["Run"]:
    """The runs of this process, for whoever shows their progress or stops them."""
    return list(_active)


@dataclass(frozen=True)
class Attempt:
    """One attempt at a source, with its locks held."""

    job: Job
    plan: RunPlan
    output: Output
    workers: Workers
    progress: Progress
    trust: EngineTrust
    engine_caught: threading.Event
    warn: Callable[[str], None]  # Of the whole run.

    def enter(self, stage: str, detail: str) -> None:
        self.raise_if_stopped()
        self.progress.enter(stage, detail)

    def start_encoding(self, size: int, files: int) -> None:
        self.progress.total_bytes, self.progress.done_bytes = size, 0
        engine = "the reference" if self.trust.needs_reference else self.plan.encoder.engine
        if slow_because := self.plan.encoder._slow_because:
            self.warn(slow_because)
        self.enter("tokenize", f"{format_bytes(size)} in {files:,} files, by {engine}")

    def advance(self, size: int) -> None:
        self.raise_if_stopped()
        self.progress.advance(size)

    def raise_if_stopped(self) -> None:
        self.workers.raise_if_stopped()
        if self.engine_caught.is_set():
            raise EngineCaught


class Run:
    def __init__(self, plan: RunPlan, pool: ThreadPool, workers: Callable[[], Workers]) -> None:
        self.plan, self.stop, self.workers = plan, pool.stop, workers
        # Two more sources than threads, so that those syncing to disk leave no core idle.
        self.scheduler = Scheduler(pool.size + 2, plan.settings.retries, pool.stop)
        self.jobs = plan.consulted
        self.is_joint = False  # Whether its sources turned out to depend on each other.
        self.progress = {job.name: Progress(job.label) for job in self.jobs}
        self.started = time.monotonic()
        self.seconds = dict.fromkeys(self.progress, 0.0)
        self.warnings = plan.warnings + trial_warnings(plan)
        self._warning = threading.Lock()
        self.error: str | None = None  # Of the run as a whole.
        self.summary: Summary | None = None
        self.trust, self.engine_caught = EngineTrust.read(plan.cache, plan.encoder.info), threading.Event()
        self.listed: dict[str, Inputs] = {}  # By output name, as the run found them at its start.
        self._fresh_until: dict[str, float] = {}

    def list_sources(self) -> None:
        """Fill `listed`. A source that cannot be listed is left for its attempt to fail on."""

        def list_source(job: Job) -> None:
            try:
                inputs = self.listed[job.name] = self._list(job)
            except (CorpusmillError, OSError):
                self.listed.pop(job.name, None)
                return
            self._fresh_until[job.name] = time.monotonic() + _FRESH_S
            self.progress[job.name].total_bytes = sum(file.size for file in inputs.listing.files)

        self.scheduler.map(list_source, self.jobs)

    def current_manifest(self, job: Job, dependencies: str = "") -> Manifest | None:
        """The source's manifest, if it is known to be current without reading any text. This takes no lock."""
        with suppress(OSError), self.workers() as workers:  # A fault is left for the attempt to fail on.
            if inputs := self.listed.get(job.name):
                return status_in_run(
                    replace(inputs.build, dependencies=dependencies), self.plan, workers
                ).current
        return None

    def keep(self, job: Job, manifest: Manifest, dependencies: str = "") -> SourceSummary:
        """The outcome of a current source. A lock is needed only if its manifest has to be brought up to date."""
        inputs = self.listed[job.name]
        if refreshed(manifest, inputs, self.plan.settings) == manifest:
            return SourceSummary.of(manifest)
        with self.attempt(job, inputs) as attempt:
            if attempt.output.previous != manifest:
                raise OutputError("another run has just replaced its output. Run again.", source=job.label)
            return attempt.output.keep(manifest, dependencies)

    @contextmanager
    def attempt(self, job: Job, inputs: Inputs | None = None) -> Iterator[Attempt]:
        """Work on these inputs, or on the source's files as they are now."""
        started = time.monotonic()
        if inputs is None:
            self.progress[job.name].stage = "detect"
            is_fresh = started < self._fresh_until.pop(job.name, 0)
            inputs = self.listed[job.name] if is_fresh else self._list(job)
        try:
            # The workers end before the locks go.
            with locked_output(job, self.plan, inputs, self.stop) as output, self.workers() as workers:
                attempt = Attempt(
                    job,
                    self.plan,
                    output,
                    workers,
                    self.progress[job.name],
                    self.trust,
                    self.engine_caught,
                    self.warn_now,
                )
                attempt.raise_if_stopped()
                if job in self.plan.jobs:  # Again, since a whole run may have ended meanwhile.
                    refuse_to_replace_whole(self.plan, [job])
                yield attempt
        except EngineCaught:
            self.trust.withdraw()
            self.engine_caught.set()
            raise
        finally:
            self.seconds[job.name] += time.monotonic() - started

    def step(
        self, kind: StepKind, job: Job, work: Callable[[], T], after: Sequence[Step[Any]] = ()
    ) -> Step[T]:
        """A step of one source, whose end shows in its progress."""

        def shown() -> T:
            progress = self.progress[job.name]
            try:
                result = work()
            except Exception:
                progress.fail()
                raise
            progress.finish("waiting" if kind == "encode-source" and job in self.plan.jobs else "done")
            return result

        return Step(kind, job.label, shown, after)

    def warn_now(self, warning: str) -> None:
        """Show a warning once, before the wait that it is about, and keep it for the summary."""
        with self._warning:
            if warning not in self.warnings:
                self.warnings.append(warning)
                log.warning("%s", warning)

    def turn_to_reference(self) -> None:
        """Go on without the engine that was caught."""
        self.trust = EngineTrust.read(self.plan.cache, self.plan.encoder.info)
        self.engine_caught.clear()

    def _list(self, job: Job) -> Inputs:
        listing = list_files(job.source, job.options, ignore=self.plan.ignore)
        return identify_inputs(listing, job, self.plan, self.trust)


def checked_plan(settings: Settings, encoder: Encoder | None = None) -> RunPlan:
    """As `plan_run`, and the monitor hears of a failure."""
    try:
        plan = plan_run(settings, encoder)
        refuse_to_replace_whole(plan, plan.jobs)
        refuse_other_tokenizers(plan)
        return plan
    except BaseException as error:
        notify_failure(settings, error)
        raise


@contextmanager
def open_run(plan: RunPlan) -> Iterator[Run]:
    """Start the workers. Leaving stops whatever still runs."""
    run, settings = None, plan.settings
    try:
        with ExitStack() as stack:
            make_workers: Callable[[ThreadPool], Workers] = Workers
            if settings.dask:
                from corpusmill.workers.dask import DaskWorkers, connect

                make_workers = partial(
                    DaskWorkers, client=stack.enter_context(connect(settings.dask, settings.workers))
                )
            plan.output.prepare()
            pool = stack.enter_context(ThreadPool(settings.workers))
            run = Run(plan, pool, partial(make_workers, pool))
            run.warnings += keep_copy(plan.output, plan.encoder)
            _active.append(run)
            stack.callback(_active.remove, run)
            stack.callback(run.stop.set)
            yield run
    except BaseException as error:
        if run is None or run.summary is None:
            notify_failure(settings, error)
        raise
