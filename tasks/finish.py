"""The end of a run: what it has outdated, summary.json, report.html, the cards and the posted summary."""

import logging
import time
from contextlib import suppress
from typing import NamedTuple

from corpusmill.assemble.mix import published_mixes, summarize_mix
from corpusmill.errors import CorpusmillError, OutputError, TooMuchLost, explain
from corpusmill.exports import trainer_lines
from corpusmill.report import render_report
from corpusmill.report.cards import write_cards
from corpusmill.report.notify import notify, now
from corpusmill.runs.attempt import part_cache
from corpusmill.runs.choosing import output_name
from corpusmill.runs.other_datasets import mark_orphans, mark_unblocked, other_datasets
from corpusmill.runs.plan import Job, RunPlan
from corpusmill.runs.run import Run
from corpusmill.runs.survey import Survey
from corpusmill.store.mixes import MIXES_FOLDER, MixSummary
from corpusmill.store.publish import locked
from corpusmill.store.status import StalenessReview
from corpusmill.store.summary import SourceSummary, Summary
from corpusmill.store.tokenizers import keep_templates, tokenizers_of, warn_of_several
from corpusmill.tasks.overlap import with_duplicated_shares

log = logging.getLogger(__name__)


class Built(NamedTuple):
    """What the tasks of the sources came to."""

    survey: Survey
    outcomes: dict[str, SourceSummary | Exception]  # By output name.
    warnings: list[str]


def mark_leaking_datasets(run: Run, built: Built) -> tuple[list[str], str | None]:
    """Datasets that the run did not bring up to date may train on the validation that it has just published.

    Returns a warning for each of them, and the fault that kept it from checking, if one did.
    """
    output, warnings = run.plan.output, list[str]()
    done = {name for name, outcome in built.outcomes.items() if isinstance(outcome, SourceSummary)}
    if not (others := other_datasets(run.plan, done)):
        return [], None
    from corpusmill.curation.leaks import leaking_datasets

    datasets = [(output, its) for its in (*others, *filter(None, map(output.published, sorted(done))))]
    try:
        with run.workers() as workers:
            for manifest, leak in leaking_datasets(datasets, workers.map):
                warnings.append(f"{leak} Build {manifest.source} again, which drops that text.")
                output.mark_stale(manifest, warnings[-1])
    except (OutputError, OSError) as error:
        return warnings, explain(error, output)
    return warnings, None


def finish(
    run: Run, built: Built, made: dict[str, MixSummary | Exception], warnings: list[str], error: str | None
) -> Summary:
    plan, output, is_joint = run.plan, run.plan.output, built.survey.is_joint
    outcomes = [_outcome(run, job, built.outcomes[job.name]) for job in plan.jobs]
    mixes = {name: _mix_outcome(name, outcome) for name, outcome in made.items()}
    summary = Summary(
        output=str(output),
        finished=now(),
        sources=outcomes,
        mix=mixes.get(plan.settings.mix_name) if plan.settings.mix else None,
        mixes=list(mixes.values()),
        partial=plan.is_trial,
        error=error,
    )
    try:
        done = [job for job, outcome in zip(plan.jobs, outcomes, strict=True) if outcome.status != "failed"]
        manifests = {job.name: found for job in done if (found := output.published(job.name))}
        # While one source is undecided, the next run needs the parts of all to compare them.
        are_needed = plan.is_trial or (is_joint and (plan.shares_sources or not summary.ok))
        if not plan.settings.keep_parts and not are_needed:
            _give_up_parts(plan, plan.consulted if is_joint else done)
        orphans = mark_orphans(plan, built.survey.listed) + mark_unblocked(plan, manifests)
        with run.workers() as workers:
            outcomes = with_duplicated_shares(outcomes, plan, workers)
        derived = StalenessReview(output, {output_name(label, plan.settings) for label in plan.present}).mark(
            built=manifests
        )
        others, all_mixes = output.manifests(but=manifests), published_mixes(output)
        for its in (its for its in all_mixes if its.name not in made):
            mixes[its.name] = summarize_mix(output, its, status="stale" if its.stale else "earlier")
        several = warn_of_several(tokenizers_of([*manifests.values(), *others]))
        templates = {job.name: (job.chat.template, job.chat.tool_template) for job in done if job.chat}
        several += keep_templates(output, plan.encoder, templates)
        summary = summary.model_copy(
            update={
                "sources": outcomes,
                "mixes": list(mixes.values()),
                "warnings": [*warnings, *orphans, *derived, *several],
                "delimiters": next((its.delimiters for its in manifests.values() if its.delimiters), ""),
                "trainer_lines": trainer_lines(str(output), list(manifests.values())),
                "elapsed_s": round(time.monotonic() - run.started, 3),
            }
        )
        output.write("summary.json", summary.model_dump_json(indent=1))
        output.write("report.html", render_report(summary, manifests, others))
        write_cards(output, [*manifests.values(), *others], all_mixes)
    except OSError as fault:
        summary = summary.model_copy(update={"error": explain(fault, output)})
    notify(plan.settings.notify_url, summary)
    return summary


def _outcome(run: Run, job: Job, outcome: SourceSummary | Exception) -> SourceSummary:
    if isinstance(outcome, SourceSummary):
        return outcome
    counts = run.progress[job.name].counts
    if isinstance(outcome, TooMuchLost):
        counts = {"records": outcome.records, "dropped": outcome.dropped}
    return SourceSummary(
        source=job.label, name=job.name, status="failed", error=_fault(outcome, job.label), **counts
    )


def _mix_outcome(name: str, outcome: MixSummary | Exception) -> MixSummary:
    if isinstance(outcome, MixSummary):
        return outcome
    return MixSummary(name=name, status="failed", error=_fault(outcome, f"{MIXES_FOLDER}/{name}"))


def _fault(error: Exception, subject: str) -> str:
    if not isinstance(error, CorpusmillError | OSError | MemoryError):
        log.error("%s: unexpected fault", subject, exc_info=error)
    return explain(error, subject)


def _give_up_parts(plan: RunPlan, jobs: list[Job]) -> None:
    for job in jobs:
        with suppress(OutputError), locked(plan.cache, job.name):  # Another run may have the source by now.
            part_cache(job, plan).keep_only([])
