"""A whole run: encode every source, compare them, write every output, and mix them.

    source a:  encode --+              +--> write --+
                        +--> compare --+            +--> mix
    source b:  encode --+              +--> write --+

That graph is in `together`. Where nothing is compared across sources, a source is one step and waits for
no other. The stages are imported late, since they load Numba, which a run with nothing to do
does not need.
"""

from functools import partial

from corpusmill.encoders.base import Encoder
from corpusmill.runs.finish import finish
from corpusmill.runs.plan import Job
from corpusmill.runs.run import Run, checked_plan, open_run
from corpusmill.settings import Settings
from corpusmill.store.summary import SourceSummary, Summary
from corpusmill.tasks.mix import mix_sources
from corpusmill.tasks.together import build_together
from corpusmill.workers.scheduler import Step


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
        return build_together(run)
    steps = [run.step("tokenize-source", job, partial(_build_alone, run, job)) for job in run.plan.jobs]
    run.scheduler.run(steps)
    return steps


def _build_alone(run: Run, job: Job) -> SourceSummary:
    if manifest := run.current_manifest(job):
        return run.keep(job, manifest)
    from corpusmill.tasks.source import build_source

    with run.attempt(job) as attempt:
        return build_source(attempt)
