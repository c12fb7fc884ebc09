"""What each task of a run does, as a plain function. What it takes and returns is small and pickles.

An argument that comes from an earlier task is that task's error if it failed.
The stages are imported late, since they load Numba, which a run with nothing to do does not need.
"""

from typing import TYPE_CHECKING

from corpusmill.assemble.mix import prepare_mix
from corpusmill.assemble.mix_plan import match_sources
from corpusmill.errors import DataError, OutputError, explain, is_transient
from corpusmill.runs.attempt import attempt_at, keep_current
from corpusmill.runs.run import Run, Shared
from corpusmill.runs.survey import SourceStatus, Survey
from corpusmill.store.mixes import MIXES_FOLDER, MixSummary
from corpusmill.store.summary import SourceSummary
from corpusmill.workers.progress import stage_log

if TYPE_CHECKING:
    from corpusmill.tasks.across_sources import Comparison
    from corpusmill.tasks.source import EncodedSource

Outcomes = dict[str, SourceSummary | Exception]  # By output name.


def tokenize_source(run: Run, source: SourceStatus) -> SourceSummary:
    """Build a source that depends on no other, or keep one that is current."""
    if not source.must_decide:
        return keep_current(run, source)
    from corpusmill.tasks.source import encode, own_duplicates, write_dataset

    with attempt_at(run, source) as attempt:
        encoded = encode(attempt)
        return write_dataset(attempt, encoded, own_duplicates(attempt, encoded))


def encode_source(run: Run, source: SourceStatus) -> "Shared[EncodedSource]":
    """Tokenize and filter a source that is to be compared."""
    from corpusmill.tasks.source import encode

    with attempt_at(run, source) as attempt:
        return run.share(encode(attempt))


def compare_sources(
    run: Run, survey: Survey, encoded: "dict[str, Shared[EncodedSource] | Exception]"
) -> "Shared[Comparison]":
    """Find the documents that are in validation, and the duplicates across sources."""
    from corpusmill.tasks.across_sources import compare_all

    ready = {name: its.value for name, its in encoded.items() if isinstance(its, Shared)}
    failed = {survey.sources[name].label: its for name, its in encoded.items() if isinstance(its, Exception)}
    with run.workers() as workers:
        return run.share(compare_all(run.plan, survey, ready, failed, workers))


def write_source(
    run: Run,
    source: SourceStatus,
    encoded: "Shared[EncodedSource] | Exception",
    comparison: "Shared[Comparison] | Exception",
    originals: Outcomes,
) -> SourceSummary:
    """Write a source that has been compared. `originals` are the sources whose documents its duplicates repeat."""
    from corpusmill.tasks.source import encode, own_duplicates, write_dataset

    if isinstance(encoded, Exception):  # Its own fault, which has had its retries.
        cause = explain(encoded, source.label)
        raise DataError(cause.about(source.label), source=cause.source) if is_transient(encoded) else encoded
    if isinstance(comparison, Exception):
        raise _held_back(source, None, comparison)
    if not (found := comparison.value.sources.get(source.job.name)):
        raise _held_back(source, *next(iter(comparison.value.failed.items())))
    for label, outcome in originals.items():
        if isinstance(outcome, Exception):  # A duplicate may be dropped only once its original is published.
            raise _held_back(source, label, outcome)
    ready = encoded.value
    with attempt_at(run, source, ready.inputs, ready.seconds) as attempt:
        if run.is_retry((write_source, source.job.name, source.listed_at)):
            ready = encode(attempt)  # Its parts may have been damaged or cleaned away.
        ready = ready.without(found.leaks)
        duplicates = found.duplicates if run.plan.compares_sources else own_duplicates(attempt, ready)
        return write_dataset(attempt, ready, duplicates, found.dependencies)


def _held_back(source: SourceStatus, failed: str | None, error: Exception) -> DataError:
    who = "Comparing" if failed is None else f"The source {failed!r}, which ranks above it,"
    cause = explain(error, subject := failed or "all sources").about(subject)
    return DataError(
        f"its duplicates cannot be decided, so its output is as it was. {who} failed: {cause}",
        source=source.label,
    )


def make_mix(run: Run, mix: str, sources: Outcomes, earlier: dict[str, MixSummary | Exception]) -> MixSummary:
    """Make one token file from the datasets that the run built or found current."""
    plan, manifests = run.plan, []
    (settings,) = (its for its in plan.settings._each_mix if mix == f"{MIXES_FOLDER}/{its.mix_name}")
    for name, outcome in earlier.items():
        if isinstance(outcome, Exception):
            raise DataError(
                f"it follows {name!r}, which failed, so any previous mix is as it was.", source=mix
            )
    matched = match_sources(settings.mix, {job.name: job.label for job in plan.jobs})
    named = {name for names in matched.values() for name in names}
    for job in (job for job in plan.jobs if job.name in named):
        if isinstance(sources[job.name], Exception):
            raise DataError(f"its source {job.label!r} failed, so any previous mix is as it was.", source=mix)
        if not (manifest := plan.output.published(job.name)):
            raise OutputError(f"another run is replacing its source {job.label!r}. Run again.", source=mix)
        manifests.append(manifest)
    others = [job.name for job in plan.jobs if job.name not in named]
    prepared = prepare_mix(plan.output, manifests, settings, others=others)

    def show_plan() -> None:
        for row in prepared.plan.sources:
            stage_log.info("%s: %s", mix, ", ".join(f"{title} {cell}" for title, cell in row.cells.items()))
        for remark in prepared.plan.remarks:
            stage_log.info("%s: %s", mix, remark)

    with run.workers() as workers:
        return prepared.make(workers, before_writing=show_plan)
