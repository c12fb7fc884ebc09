"""The plan that a run's mix would have, from the estimates of its sources."""

from typing import TYPE_CHECKING

from corpusmill.errors import CorpusmillError, DataError, explain
from corpusmill.mixing.conversations import supply_of
from corpusmill.mixing.mix import earlier_positions
from corpusmill.mixing.names import match_sources
from corpusmill.mixing.shares import Supply, plan_mix
from corpusmill.runs.plan import Job, RunPlan
from corpusmill.store.mixes import MixSummary

if TYPE_CHECKING:
    from corpusmill.estimate.dry_run import SourceEstimate


def estimate_mix(plan: RunPlan, sources: "list[SourceEstimate]") -> MixSummary | None:
    """Takes an estimate for each of the plan's jobs."""
    settings = plan.settings
    if not settings.mix or settings.only:
        return None
    by_name = {job.name: source for job, source in zip(plan.jobs, sources, strict=True)}
    try:
        for names in match_sources(settings.mix, {job.name: job.label for job in plan.jobs}).values():
            if failing := [by_name[name].source for name in names if by_name[name].error]:
                raise DataError(f"its source {failing[0]} would fail.")
        supplies = {job.name: _supply(job, by_name[job.name], plan) for job in plan.jobs}
        width = plan.encoder.info.dtype.itemsize
        record = plan_mix(supplies, settings, earlier_positions(plan.output, settings), lambda _: width)
    except CorpusmillError as error:
        return MixSummary(name=settings.mix_name, status="failed", error=explain(error, settings.mix_name))
    return MixSummary(**dict(record), status="planned")


def _supply(job: Job, source: "SourceEstimate", plan: RunPlan) -> Supply:
    if source.status == "current" and (manifest := plan.output.published(job.name)):
        return supply_of(plan.output, manifest, plan.settings)
    tokens, documents = source.val_tokens, source.val_documents
    return Supply(
        job.label,
        source.tokens - tokens,
        source.documents - documents,
        tokens,
        documents,
        has_mask=bool(job.chat),
    )
