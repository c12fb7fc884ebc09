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
from corpusmill.errors import OutputError, explain
from corpusmill.runs.finish import finish
from corpusmill.runs.orphans import other_sets
from corpusmill.runs.plan import Job
from corpusmill.runs.run import Run, checked_plan, open_run
from corpusmill.runs.validation import validation_sources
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
    _check_other_sets(run, last_steps)
    return finish(run, last_steps, mix_sources(run, last_steps))


def _build_sources(run: Run) -> list[Step[SourceSummary]]:
    run.list_sources()
    validation = validation_sources(run.plan, run.listed)
    run.is_joint = run.plan.compares_sources or any(job.name in validation for job in run.plan.jobs)
    if run.is_joint:
        return build_together(run, validation)
    steps = [run.step("tokenize-source", job, partial(_build_alone, run, job)) for job in run.plan.jobs]
    run.scheduler.run(steps)
    return steps


def _build_alone(run: Run, job: Job) -> SourceSummary:
    if manifest := run.current_manifest(job):
        return run.keep(job, manifest)
    from corpusmill.tasks.source import encode_source, own_copies, write_source

    with run.attempt(job) as attempt:
        encoded = encode_source(attempt)
        return write_source(attempt, encoded, own_copies(attempt, encoded))


def _check_other_sets(run: Run, last_steps: list[Step[SourceSummary]]) -> None:
    """Sets that the run did not bring up to date may train on the validation that it has just published."""
    plan, output = run.plan, run.plan.output
    done = {job.name for job, step in zip(plan.jobs, last_steps, strict=True) if step.result}
    if not (others := other_sets(plan, done)):
        return
    from corpusmill.curation.published_leaks import leaking_sets

    sets = [(output, its) for its in (*others, *filter(None, map(output.published, sorted(done))))]
    try:
        with run.workers() as workers:
            for manifest, leak in leaking_sets(sets, workers.map):
                run.warnings.append(f"{leak} Build {manifest.source} again, which drops that text.")
                output.mark_stale(manifest, run.warnings[-1])
    except (OutputError, OSError) as error:
        run.error = explain(error, output)
