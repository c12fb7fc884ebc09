"""The plan that a run's mix would have, from the estimates of its sources."""

from itertools import chain
from typing import TYPE_CHECKING

from corpusmill.assemble.mixing.mix import earlier_positions, start_position
from corpusmill.assemble.mixing.plan import Supply, match_sources, plan_mix, supply_of
from corpusmill.errors import CorpusmillError, DataError, explain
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
        matched = match_sources(settings.mix, {job.name: job.label for job in plan.jobs})
        positions = earlier_positions(plan.output, settings)
        supplies = {job.name: _estimated_supply(job, by_name[job.name]) for job in plan.jobs}
        for name in chain.from_iterable(matched.values()):
            if by_name[name].error:
                raise DataError(f"its source {by_name[name].source} would fail.")
            if by_name[name].status == "current" and (manifest := plan.output.published(name)):
                start_position(manifest, positions, settings)  # It refuses a source that has changed.
                supplies[name] = supply_of(plan.output, manifest, settings)
        record = plan_mix(supplies, settings, positions, lambda _: plan.encoder.info.dtype.itemsize)
    except CorpusmillError as error:
        return MixSummary(name=settings.mix_name, status="failed", error=explain(error, settings.mix_name))
    return MixSummary(**dict(record), status="planned")


def _estimated_supply(job: Job, source: "SourceEstimate") -> Supply:
    tokens, documents = source.val_tokens, source.val_documents
    return Supply(
        job.label,
        source.tokens - tokens,
        source.documents - documents,
        tokens,
        documents,
        has_mask=bool(job.chat),
    )
