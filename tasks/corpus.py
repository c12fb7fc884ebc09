"""A whole run, as a graph of tasks. The flow submits them to Prefect, and `build` to a thread pool.

    source a:  encode --+              +--> write --+
                        +--> compare --+            +--> mix
    source b:  encode --+              +--> write --+

Where nothing is compared across sources, a source is one task and waits for no other.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from corpusmill.encoders.base import Encoder
from corpusmill.errors import OutputError
from corpusmill.report.notify import notify_failure
from corpusmill.runs.other_datasets import checked_plan
from corpusmill.runs.run import Run, Shared, open_run
from corpusmill.runs.survey import Survey, survey_sources
from corpusmill.runs.trust import EngineTrust
from corpusmill.settings import Settings
from corpusmill.store.mixes import MIXES_FOLDER, MixSummary
from corpusmill.store.summary import SourceSummary, Summary
from corpusmill.store.tokenizers import keep_copy
from corpusmill.tasks.finish import Built, finish, mark_leaking_datasets
from corpusmill.tasks.runner import Runner, Submitted
from corpusmill.tasks.work import compare_sources, encode_source, make_mix, tokenize_source, write_source

log = logging.getLogger(__name__)
Written = dict[str, Submitted[SourceSummary]]  # By output name.


def build(settings: Settings) -> Summary:
    """Build every source in this process, without Prefect.

    Raises `CorpusmillError` for bad settings. A source that fails does not raise: see `Summary.ok`.
    """
    return build_with(settings, None)


def build_with(settings: Settings, encoder: Encoder | None) -> Summary:
    """As `build`, with this encoder in place of the one that the settings name."""
    with monitored(settings), open_run(checked_plan(settings, encoder)) as run, Runner(run) as runner:
        return build_corpus(run, runner)


@contextmanager
def monitored(settings: Settings) -> Iterator[None]:
    """The monitor hears of a run that cannot start or finish."""
    try:
        yield
    except BaseException as error:
        notify_failure(settings, error)
        raise


def build_corpus(run: Run, runner: Runner) -> Summary:
    plan = run.plan
    warnings = plan.warnings + keep_copy(plan.output, plan.encoder)
    built, written = _build_sources(run, runner)
    if built.survey.trust != EngineTrust.read(plan.cache, plan.encoder.info):
        built, written = _build_sources(
            run, runner
        )  # The fast engine was wrong, so the reference takes over.
    leaks, error = mark_leaking_datasets(run, built)
    mixes = _mixes(run, runner, written, error)
    return finish(run, built, mixes, warnings + built.warnings + leaks, error)


def _build_sources(run: Run, runner: Runner) -> tuple[Built, Written]:
    survey = survey_sources(run.plan, run.is_intact)
    warnings = _announce(run, survey)
    sources = {job.name: survey.sources[job.name] for job in run.plan.jobs}
    written: Written = {}
    if survey.is_joint and survey.to_read:
        warnings += _build_compared(run, runner, survey, written)
    for name, source in sources.items():
        if name not in written:
            written[name] = runner.submit(tokenize_source, source=source)
    outcomes = {name: runner.result(written[name]) for name in sources}
    # Prefect's cache replays an earlier run's outcome, which says "built".
    outcomes |= {
        name: SourceSummary.of(its.current)
        for name, its in sources.items()
        if its.current and its.is_untouched
    }
    return Built(survey, outcomes, warnings), written


def _build_compared(run: Run, runner: Runner, survey: Survey, written: Written) -> list[str]:
    """Adds the last task of each source to `written`, and returns the comparison's warnings."""
    encoded = {source.job.name: runner.submit(encode_source, source=source) for source in survey.to_read}
    comparison = runner.submit(compare_sources, survey=survey, encoded=encoded)
    result = runner.result(comparison)
    found = result.value if isinstance(result, Shared) else None
    by_label: Written = {}
    for name, source in survey.sources.items():
        if source.must_decide and run.plan.writes(source.job):
            originals = found.originals_of(name) if found else []
            written[name] = by_label[source.label] = runner.submit(
                write_source,
                source=source,
                encoded=encoded[name],
                comparison=comparison,
                originals={label: by_label[label] for label in originals if label in by_label},
            )
    return found.warnings if found else []


def _mixes(
    run: Run, runner: Runner, written: Written, leak_check_error: str | None
) -> dict[str, MixSummary | Exception]:
    """By name. A phase waits for the one that it follows."""
    mixes = run.plan.settings._each_mix
    if mixes and run.plan.settings.only:
        log.info("A run with --only makes no mix. Run without it, or use corpusmill mix.")
        return {}
    if leak_check_error:
        cause = "it was not made, since validation could not be checked for leaks."
        return {its.mix_name: OutputError(cause, source=f"{MIXES_FOLDER}/{its.mix_name}") for its in mixes}
    made: dict[str, Submitted[MixSummary]] = {}
    for its in mixes:
        earlier = {name: mix for name, mix in made.items() if name == its.mix_after}
        label = f"{MIXES_FOLDER}/{its.mix_name}"
        made[its.mix_name] = runner.submit(make_mix, mix=label, sources=written, earlier=earlier)
    return {name: runner.result(mix) for name, mix in made.items()}


def _announce(run: Run, survey: Survey) -> list[str]:
    """Tell the progress bar what is to come, and warn of a slow tokenizer before the wait for it."""
    encoded = {source.job.name for source in survey.to_read if survey.is_joint}
    for name, source in survey.sources.items():
        size = sum(file.size for file in source.inputs.listing.files) if source.inputs else 0
        tasks = run.plan.writes(source.job) + (name in encoded)
        run.progress[name].expect(tasks, size)
    if not (survey.to_read and (warning := run.plan.encoder.fallback_warning)):
        return []
    log.warning("%s", warning)
    return [warning]
