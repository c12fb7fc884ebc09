"""Telling the user of finished sets that a comparison of the sources has changed or outdated."""

import shlex
from typing import TYPE_CHECKING, NamedTuple

from corpusmill.runs.naming import output_name
from corpusmill.runs.plan import Job, RunPlan
from corpusmill.store.manifest import InputRecord, Manifest

if TYPE_CHECKING:
    from corpusmill.curation.copies import Copies


class Compared(NamedTuple):
    job: Job
    key: str
    files: list[InputRecord]
    copies: "Copies | None"
    digest: str  # As a manifest's `copies_digest`.

    @property
    def originals(self) -> dict[str, int]:
        """How many of its records are copies of each source's."""
        return self.copies.by_source if self.copies else {}


def report_changed_sets(ranked: list[Compared], plan: RunPlan) -> list[str]:
    """Returns warnings, and marks as stale the sets that this run outdates and does not write."""
    found = ((source.job.label, plan.output.published(source.job.name)) for source in ranked)
    finished = {label: manifest for label, manifest in found if manifest}
    return (
        _losses_to_new_sources(ranked, finished)
        + _mark_outdated(ranked, finished, plan)
        + _skipped_sets(plan)
    )


def _losses_to_new_sources(ranked: list[Compared], finished: dict[str, Manifest]) -> list[str]:
    losers, new = [], set[str]()
    for source in ranked:
        if not (before := finished.get(source.job.label)) or before.key != source.key:
            continue
        its_new = source.originals.keys() - finished.keys() - before.counts.copies_of.keys()
        if its_new and sum(source.originals.values()) > sum(before.counts.copies_of.values()):
            losers.append(source.job.label)
            new |= its_new
    if not losers:
        return []
    warning = f"The finished sets of {', '.join(losers)} lose documents to the new {', '.join(sorted(new))}."
    # The finished sources above them are named too, or their order would change.
    names = [
        source.job.label for source in ranked if source.job.options.dedup and source.job.label in finished
    ]
    flags = shlex.join(word for name in names[: names.index(losers[-1]) + 1] for word in ("--prefer", name))
    if first := [
        source.job.label for source in ranked if source.job.label in new and not source.job.options.dedup
    ]:
        return [
            f"{warning} To keep them as they were, switch deduplication on for {', '.join(first)}, and pass {flags}."
        ]
    return [f"{warning} To keep them as they were, pass {flags}."]


def _mark_outdated(ranked: list[Compared], finished: dict[str, Manifest], plan: RunPlan) -> list[str]:
    relied_on = {label for source in ranked if source.job in plan.jobs for label in source.originals}
    warnings = []
    for source in ranked:
        if source.job in plan.jobs or not (manifest := finished.get(source.job.label)):
            continue
        if manifest.key == source.key and manifest.copies_digest != source.digest:
            cause = "other documents of it are now copies"
        elif plan.is_trial:
            continue  # It lists only the files that it opened.
        elif source.job.label in relied_on and manifest.inputs != source.files:
            cause = "its files have changed, and other sets have dropped copies of what they now hold"
        else:
            continue
        warnings.append(
            f"The set of {source.job.label} is no longer current: {cause}. Run without --only to write it again."
        )
        plan.output.mark_stale(manifest, warnings[-1])
    return warnings


def _skipped_sets(plan: RunPlan) -> list[str]:
    skipped = sorted(plan.present - {job.label for job in plan.ranked})
    return [
        f"The set of {label} is in the output, but the source is skipped, so other sets keep their copies of it."
        for label in skipped
        if plan.output.published(output_name(label, plan.settings))
    ]
