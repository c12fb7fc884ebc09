"""Which other sources decide a source's verdicts: those above it in rank, and those whose validation it may hold.

Sources that are split by one hash and one fraction agree on every text, so a run of those compares nothing.
"""

from collections.abc import Mapping
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from corpusmill.runs.inputs import Inputs
from corpusmill.runs.other_datasets import other_sets
from corpusmill.runs.plan import Job, RunPlan
from corpusmill.store.checksums import fingerprint
from corpusmill.store.manifest import Manifest, SplitRule


class ValidationSources(NamedTuple):
    """Those whose validation one source's training documents must be compared with."""

    jobs: list[Job]  # Their parts give the validation that they are about to have.
    sets: list[Manifest]  # Published sets that the run leaves as they are.
    digest: str  # Of all that. Empty if it is only the source itself.


def validation_sources(plan: RunPlan, listed: Mapping[str, Inputs]) -> dict[str, ValidationSources]:
    """By output name, for the listed sources that can leak. One that is not listed counts as it is published."""
    jobs = [job for job in plan.consulted if job.name in listed]
    published = [
        its
        for its in other_sets(plan, {job.name for job in plan.jobs} & listed.keys())
        if "val" in its.sides and not (its.name in listed and its.key == listed[its.name].build.key)
    ]

    @cache
    def leaking_into(rule: SplitRule) -> ValidationSources:
        its_jobs = [job for job in jobs if listed[job.name].split_rule.leaks_into(rule)]
        sets = [its for its in published if its.split_rule and its.split_rule.leaks_into(rule)]
        digest = fingerprint(
            [listed[job.name].build.digest for job in its_jobs],
            [its.files[its.sides["val"].index_file].blocks for its in sets],
        )
        return ValidationSources(its_jobs, sets, digest)

    found = {job.name: leaking_into(listed[job.name].split_rule) for job in jobs}
    for job in jobs:
        if found[job.name][:2] == ([job], []):
            found[job.name] = found[job.name]._replace(digest="")
    return {name: sources for name, sources in found.items() if sources.jobs or sources.sets}


def ranks_validation_first(plan: RunPlan, listed: Mapping[str, Inputs]) -> list[Job]:
    """The sources whose validation files outrank all training documents among near-duplicates."""
    if not plan.compares_sources or not any(job.options.near_dedup for job in plan.ranked):
        return []
    compared = takewhile(lambda job: job.name in listed, plan.ranked)
    return [job for job in compared if listed[job.name].listing.validation]


def dependency_keys(
    plan: RunPlan, listed: Mapping[str, Inputs], validation: Mapping[str, ValidationSources]
) -> dict[str, str]:
    """By output name, a digest of the other sources on which its verdicts depend, or "" if on none.

    Where sources are deduplicated together, one that would lose duplicates to a source that is not listed has no key.
    """
    keys, better, has_gap = {}, "", False
    if first := [listed[job.name] for job in ranks_validation_first(plan, listed)]:
        better = fingerprint([inputs.build.digest for inputs in first])
    for job in plan.consulted:
        if job.name not in listed:
            has_gap = True
            continue
        held_out = validation[job.name].digest if job.name in validation else ""
        if not (plan.compares_sources and job.options.dedup):
            keys[job.name] = held_out
        elif not has_gap:
            keys[job.name] = better + held_out
        better = fingerprint(better, listed[job.name].build.digest, held_out)
    return keys
