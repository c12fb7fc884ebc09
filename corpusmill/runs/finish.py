"""The end of a run: summary.json, report.html and the posted summary."""

import logging
import time
from contextlib import suppress
from typing import Any

from corpusmill.errors import CorpusmillError, OutputError, Stopped, TooMuchLost, explain
from corpusmill.exports import trainer_lines
from corpusmill.report import render_report
from corpusmill.report.notify import notify, now
from corpusmill.runs.copied_share import with_copied_shares
from corpusmill.runs.naming import output_name
from corpusmill.runs.orphans import mark_orphans
from corpusmill.runs.output import part_cache
from corpusmill.runs.plan import Job, RunPlan
from corpusmill.runs.run import Run
from corpusmill.store.lock import locked
from corpusmill.store.mixes import MixSummary
from corpusmill.store.stale import CopyReview
from corpusmill.store.summary import SourceSummary, Summary
from corpusmill.store.tokenizers import keep_templates, tokenizers_of, warn_of_several
from corpusmill.workers.scheduler import Step

log = logging.getLogger(__name__)


def finish(run: Run, last_steps: list[Step[SourceSummary]], mix: Step[MixSummary] | None) -> Summary:
    """Takes the last step of each of the plan's jobs, and that of the mix."""
    plan, output = run.plan, run.plan.output
    outcomes = [_outcome(run, job, step) for job, step in zip(plan.jobs, last_steps, strict=True)]
    mixed = _mix_outcome(plan, mix) if mix else None
    summary = Summary(
        output=str(output),
        finished=now(),
        sources=outcomes,
        mix=mixed,
        partial=plan.is_trial,
        error=run.error,
    )
    try:
        done = [job for job, outcome in zip(plan.jobs, outcomes, strict=True) if outcome.status != "failed"]
        manifests = {job.name: found for job in done if (found := output.published(job.name))}
        # While one source is undecided, the next run needs the parts of all to compare them.
        are_needed = plan.is_trial or (run.is_joint and (plan.shares_sources or not summary.ok))
        if not plan.settings.keep_parts and not are_needed:
            _give_up_parts(plan, plan.consulted if run.is_joint else done)
        orphans = mark_orphans(plan, run.listed)
        with run.workers() as workers:
            outcomes = with_copied_shares(outcomes, plan, workers)
        copies = CopyReview(output, {output_name(label, plan.settings) for label in plan.present}).mark(
            built=manifests
        )
        others = output.manifests(but=manifests)
        several = warn_of_several(tokenizers_of([*manifests.values(), *others]))
        templates = {job.name: (job.chat.template, job.chat.tool_template) for job in done if job.chat}
        several += keep_templates(output, plan.encoder, templates)
        summary = summary.model_copy(
            update={
                "sources": outcomes,
                "warnings": [*run.warnings, *orphans, *copies, *several],
                "delimiters": next((its.delimiters for its in manifests.values() if its.delimiters), ""),
                "trainer_lines": trainer_lines(str(output), list(manifests.values())),
                "elapsed_s": round(time.monotonic() - run.started, 3),
            }
        )
        output.write("summary.json", summary.model_dump_json(indent=1))
        output.write("report.html", render_report(summary, manifests, others))
    except OSError as error:
        summary = summary.model_copy(update={"error": explain(error, output)})
    run.summary = summary
    notify(plan.settings.notify_url, summary)
    return summary


def _outcome(run: Run, job: Job, step: Step[SourceSummary]) -> SourceSummary:
    if step.result:
        return step.result.model_copy(update={"elapsed_s": round(run.seconds[job.name], 3)})
    counts = run.progress[job.name].counts
    if isinstance(step.error, TooMuchLost):
        counts = {"records": step.error.records, "dropped": step.error.dropped}
    return SourceSummary(source=job.label, name=job.name, status="failed", error=_fault(step), **counts)


def _mix_outcome(plan: RunPlan, step: Step[MixSummary]) -> MixSummary:
    return step.result or MixSummary(name=plan.settings.mix_name, status="failed", error=_fault(step))


def _fault(step: Step[Any]) -> str:
    error = step.error or Stopped()
    if not isinstance(error, CorpusmillError | OSError | MemoryError):
        log.error("%s: unexpected fault", step.subject, exc_info=error)
    return explain(error, step.subject)


def _give_up_parts(plan: RunPlan, jobs: list[Job]) -> None:
    for job in jobs:
        with suppress(OutputError), locked(plan.cache, job.name):  # Another run may have the source by now.
            part_cache(job, plan).keep_only([])
