"""Comparing sources with each other: what each loses to validation and to duplicates, and what that outdates.

A source's duplicates depend on the better-ranked sources alone. So if a source fails, those above it are
still decided. If the source of some validation fails, its published validation counts.
"""

import shlex
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from corpusmill.curation.duplicates import Duplicates
from corpusmill.curation.leaks import Leaks, Validation, published_validation
from corpusmill.runs.choosing import output_name
from corpusmill.runs.plan import Job, RunPlan
from corpusmill.runs.survey import Survey, ValidationSources, dependency_keys, validation_sources
from corpusmill.store.manifest import InputRecord, Manifest
from corpusmill.tasks.compare import compare, find_leaks, upcoming_validation
from corpusmill.tasks.source import EncodedSource
from corpusmill.text import quoted
from corpusmill.workers.threads import Workers


class Losses(NamedTuple):
    """What one source loses to the others."""

    leaks: Leaks | None
    duplicates: Duplicates | None  # None also if it is deduplicated by itself.
    dependencies: str  # A digest of the other sources that decided these.


@dataclass(frozen=True)
class Comparison:
    sources: dict[str, Losses]  # By output name. It lacks those that a failed source leaves undecided.
    failed: dict[str, Exception]  # By label, in rank order.
    warnings: list[str]

    def originals_of(self, name: str) -> list[str]:
        """The labels of the sources whose documents this one's duplicates repeat."""
        duplicates = self.sources[name].duplicates if name in self.sources else None
        return list(duplicates.by_source) if duplicates else []


class _Ranked(NamedTuple):
    job: Job
    key: str
    files: list[InputRecord]
    originals: dict[str, int]  # How many of its records are duplicates of each source's.
    digest: str  # As a manifest's `copies_digest`.


def compare_all(
    plan: RunPlan,
    survey: Survey,
    encoded: dict[str, EncodedSource],
    failed: dict[str, Exception],
    workers: Workers,
) -> Comparison:
    """Drop what is in validation, then deduplicate the sources down to the first that was not encoded."""
    listed = {name: source.inputs for name, source in encoded.items()}
    validation = validation_sources(plan, listed)
    dependencies = dependency_keys(plan, listed, validation)
    undecided = {name: its.job for name, its in survey.sources.items() if its.must_decide and name in encoded}
    leaks = _find_leaks(
        plan, encoded, {name: validation[name] for name in undecided if name in validation}, workers
    )
    duplicates, warnings = {}, []
    if plan.compares_sources:
        names = takewhile(undecided.__contains__, survey.sources)
        ready = {name: encoded[name].without(leaks.get(name)) for name in names}
        duplicates = _find_duplicates(plan, ready, workers)
        ranked = [_ranked(undecided[name], source, duplicates[name]) for name, source in ready.items()]
        warnings = _report_changed_datasets(ranked, plan) if ranked else []
    decided = {
        name: Losses(leaks.get(name), duplicates.get(name), dependencies.get(name, ""))
        for name, job in undecided.items()
        if name in duplicates or not (plan.compares_sources and job.options.dedup)
    }
    return Comparison(decided, failed, warnings)


def _find_leaks(
    plan: RunPlan, encoded: dict[str, EncodedSource], exposed: dict[str, ValidationSources], workers: Workers
) -> dict[str, Leaks | None]:
    upcoming = {job.name for its in exposed.values() for job in its.jobs}
    published = {manifest.name: manifest for its in exposed.values() for manifest in its.datasets}
    held_out = Validation(
        [
            upcoming_validation(encoded[name].filtered, encoded[name].splitting, workers)
            for name in sorted(upcoming)
        ]
        + [published_validation(plan.output, published[name]) for name in sorted(published)]
    )
    return {
        name: find_leaks(encoded[name].filtered, encoded[name].splitting, held_out, workers)
        for name in exposed
    }


def _find_duplicates(
    plan: RunPlan, ranked: dict[str, EncodedSource], workers: Workers
) -> dict[str, Duplicates | None]:
    filtered = [source.filtered for source in ranked.values()]
    given = {
        its.filtered.records.source: its.given_files
        for its in ranked.values()
        if its.inputs.listing.validation
    }
    return dict(
        zip(ranked, compare(filtered, plan.settings.similarity, plan.cache, workers, given), strict=True)
    )


def _ranked(job: Job, source: EncodedSource, duplicates: Duplicates | None) -> _Ranked:
    originals, files = duplicates.by_source if duplicates else {}, source.filtered.records.inputs
    return _Ranked(job, source.inputs.build.key, files, originals, source.matches_digest(duplicates))


def _report_changed_datasets(ranked: list[_Ranked], plan: RunPlan) -> list[str]:
    """Returns warnings, and marks as stale the datasets that this run outdates and does not write."""
    found = ((source.job.label, plan.output.published(source.job.name)) for source in ranked)
    finished = {label: manifest for label, manifest in found if manifest}
    return (
        _losses_to_new_sources(ranked, finished)
        + _mark_outdated(ranked, finished, plan)
        + _skipped_datasets(plan)
    )


def _losses_to_new_sources(ranked: list[_Ranked], finished: dict[str, Manifest]) -> list[str]:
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
    warning = f"The finished datasets of {quoted(losers)} lose documents to the new {quoted(sorted(new))}."
    # The finished sources above them are named too, or their order would change.
    names = [
        source.job.label for source in ranked if source.job.options.dedup and source.job.label in finished
    ]
    flags = shlex.join(word for name in names[: names.index(losers[-1]) + 1] for word in ("--prefer", name))
    if first := [
        source.job.label for source in ranked if source.job.label in new and not source.job.options.dedup
    ]:
        return [
            f"{warning} To keep them as they were, switch deduplication on for {quoted(first)}, and pass {flags}."
        ]
    return [f"{warning} To keep them as they were, pass {flags}."]


def _mark_outdated(ranked: list[_Ranked], finished: dict[str, Manifest], plan: RunPlan) -> list[str]:
    relied_on = {label for source in ranked if plan.writes(source.job) for label in source.originals}
    warnings = []
    for source in ranked:
        if plan.writes(source.job) or not (manifest := finished.get(source.job.label)):
            continue
        if manifest.key == source.key and manifest.copies_digest != source.digest:
            cause = "other documents of it are now duplicates"
        elif plan.is_trial:
            continue  # It lists only the files that it opened.
        elif source.job.label in relied_on and manifest.inputs != source.files:
            cause = "its files have changed, and other datasets have dropped duplicates of what they now hold"
        else:
            continue
        warnings.append(
            f"The dataset of {source.job.label!r} is no longer current: {cause}. "
            "Run without --only to write it again."
        )
        plan.output.mark_stale(manifest, warnings[-1])
    return warnings


def _skipped_datasets(plan: RunPlan) -> list[str]:
    skipped = sorted(plan.present - {job.label for job in plan.ranked})
    return [
        f"The dataset of {label!r} is in the output, but the source is skipped, "
        "so other datasets keep their duplicates of it."
        for label in skipped
        if plan.output.published(output_name(label, plan.settings))
    ]
