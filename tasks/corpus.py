"""A whole run: encode every source, compare them, write every output, and mix them.

    source a:  encode --+              +--> write --+
                        +--> compare --+            +--> mix
    source b:  encode --+              +--> write --+

Where nothing is compared across sources, a source is one step and waits for no other. The stages are
imported late, since they load Numba, which a run with nothing to do does not need.
"""

from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING

from corpusmill.encoders.base import Encoder
from corpusmill.errors import DataError, explain
from corpusmill.runs.changes import warn_of_changed_sets
from corpusmill.runs.finish import finish
from corpusmill.runs.plan import Job
from corpusmill.runs.run import Run, checked_plan, open_run
from corpusmill.runs.state import rivals_keys
from corpusmill.settings import Settings
from corpusmill.store.summary import SourceSummary, Summary
from corpusmill.tasks.mix import mix_sources
from corpusmill.workers.scheduler import Step

if TYPE_CHECKING:
    from corpusmill.curation.copies import Copies
    from corpusmill.tasks.source import EncodedSource


def build(settings: Settings) -> Summary:
    """Build every source in this process, without Prefect.

    Raises `CorpusmillError` for bad settings. A source that fails does not raise: see `Summary.ok`.
    """
    return build_with(settings, None)


def build_with(settings: Settings, encoder: Encoder | None) -> Summary:
    """As `build`, with this encoder in place of the one that the settings name."""
    with open_run(checked_plan(settings, encoder)) as run:
        return build_corpus(run)


def build_corpus(run: Run) -> Summary:
    last_steps = _build_sources(run)
    if run.engine_caught.is_set():
        run.turn_to_reference()
        last_steps = _build_sources(run)
    return finish(run, last_steps, mix_sources(run, last_steps))


def _build_sources(run: Run) -> list[Step[SourceSummary]]:
    run.list_sources()
    if run.plan.compares_sources:
        return _Graph(run).perform()
    steps = [run.step("tokenize-source", job, partial(_build_alone, run, job)) for job in run.plan.jobs]
    run.scheduler.run(steps)
    return steps


def _build_alone(run: Run, job: Job) -> SourceSummary:
    if manifest := run.current_manifest(job):
        return run.keep(job, manifest)
    from corpusmill.tasks.source import build_source

    with run.attempt(job) as attempt:
        return build_source(attempt)


class _Graph:
    """The steps of a run that compares its sources. A source's verdicts depend on the better-ranked ones alone."""

    def __init__(self, run: Run) -> None:
        self._run, ranked = run, run.plan.ranked
        listed = [
            (job, run.listed[job.name]) for job in takewhile(lambda job: job.name in run.listed, ranked)
        ]
        self._rivals = rivals_keys(listed)
        manifests = run.scheduler.map(
            lambda pair: run.current_manifest(pair[0], self._rivals[pair[0].name]), listed
        )
        self._current = {job.name: found for (job, _), found in zip(listed, manifests, strict=True) if found}
        last = max((rank for rank, job in enumerate(ranked) if job.name not in self._current), default=-1)
        self._needed = ranked[: last + 1]
        self._encodes = {
            job.name: run.step("encode-source", job, partial(self._encode, job)) for job in ranked
        }
        self._compare = Step(
            "compare-sources", "all sources", self._find_copies, list(self._encodes.values())
        )

    def perform(self) -> list[Step[SourceSummary]]:
        run = self._run
        writes = [
            run.step("write-source", job, partial(self._write, job), [self._compare]) for job in run.plan.jobs
        ]
        for steps in (self._compare.after, [self._compare], writes):
            run.scheduler.run(steps)
        return writes

    def _encode(self, job: Job) -> "EncodedSource | None":
        if job not in self._needed:
            return None
        from corpusmill.tasks.source import encode_source

        with self._run.attempt(job) as attempt:
            return encode_source(attempt)

    def _find_copies(self) -> "dict[str, Copies | None] | None":
        """By output name, for the sources that rank above the first one that failed."""
        if not self._needed:
            return None
        from corpusmill.tasks.compare import compare

        run, encoded = self._run, [self._encodes[job.name].result for job in self._needed]
        decided = [
            (job, source)
            for job, source in zip(self._needed, takewhile(bool, encoded), strict=False)
            if source
        ]
        with run.workers() as workers:
            copies = compare(
                [source.filtered for _, source in decided],
                run.plan.settings.similarity,
                run.plan.cache,
                workers,
            )
        self._rivals |= rivals_keys([(job, source.inputs) for job, source in decided])
        found = [(job, source.inputs, its) for (job, source), its in zip(decided, copies, strict=True)]
        run.warnings += warn_of_changed_sets(found, run.plan)
        return {job.name: its for job, _, its in found}

    def _write(self, job: Job) -> SourceSummary:
        encode, decided, rivals = (
            self._encodes[job.name],
            self._compare.result or {},
            self._rivals.get(job.name, ""),
        )
        if encode.error:
            raise DataError(explain(encode.error, job.label))
        if encode.result is None:
            return self._run.keep(job, self._current[job.name], rivals)
        if job.name not in decided and not job.keeps_copies:
            raise DataError(
                f"{job.label}: its copies cannot be decided, so its output is as it was. {self._why()}"
            )
        from corpusmill.tasks.source import write_source

        with self._run.attempt(job, encode.result.inputs) as attempt:
            return write_source(attempt, encode.result, decided.get(job.name), rivals)

    def _why(self) -> str:
        step = next(step for step in (self._compare, *self._compare.after) if step.error)
        cause = explain(step.error or Exception(), step.subject)
        if step is self._compare:
            return f"Comparing failed: {cause}"
        return f"The source {step.subject}, which ranks above it, failed: {cause.removeprefix(f'{step.subject}: ')}"
