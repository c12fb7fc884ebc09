"""Mix: the last step of a run, which makes one token file from the sets that it built or found current."""

import logging
from collections.abc import Sequence
from functools import partial

from corpusmill.assemble.mixing.describe import cells, remarks
from corpusmill.assemble.mixing.mix import prepare_mix
from corpusmill.assemble.mixing.plan import match_sources
from corpusmill.errors import DataError, OutputError
from corpusmill.runs.run import Run
from corpusmill.store.mixes import MIXES_FOLDER, MixSummary
from corpusmill.store.summary import SourceSummary
from corpusmill.workers.scheduler import Step

log = logging.getLogger(__name__)


def mix_sources(run: Run, last_steps: Sequence[Step[SourceSummary]]) -> Step[MixSummary] | None:
    """Takes the last step of each of the plan's jobs. Returns the mix's step, performed, if the run has one."""
    settings = run.plan.settings
    subject = f"{MIXES_FOLDER}/{settings.mix_name}"
    if settings.mix and settings.only:
        log.info("%s: a run with --only makes no mix. Run without it, or use corpusmill mix.", subject)
    if not settings.mix or settings.only:
        return None
    step = Step("mix-sources", subject, partial(_mix, run, last_steps, subject), last_steps)
    run.scheduler.run([step])
    return step


def _mix(run: Run, last_steps: Sequence[Step[SourceSummary]], subject: str) -> MixSummary:
    plan, sets = run.plan, []
    matched = match_sources(plan.settings.mix, {job.name: job.label for job in plan.jobs})
    named = {name for names in matched.values() for name in names}
    for job, step in zip(plan.jobs, last_steps, strict=True):
        if job.name not in named:
            continue
        if not step.result:
            raise DataError(f"{subject}: its source {job.label} failed, so any previous mix is as it was.")
        if not (manifest := plan.output.published(job.name)):
            raise OutputError(f"{subject}: another run is replacing its source {job.label}. Run again.")
        sets.append(manifest)
    mix = prepare_mix(
        plan.output, sets, plan.settings, others=[j.name for j in plan.jobs if j.name not in named]
    )

    def show_plan() -> None:
        for row in map(cells, mix.plan.sources):
            log.info("%s: %s", subject, ", ".join(f"{title} {cell}" for title, cell in row.items()))
        for remark in remarks(mix.plan):
            log.info("%s: %s", subject, remark)

    with run.workers() as workers:
        return mix.make(workers, before_writing=show_plan)
