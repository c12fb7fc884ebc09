"""What a run or a dry run has to do: each source's files, what its dataset depends on, and whether that is current.

A source depends on those above it in rank, and on those whose validation it may hold. Sources that are split by one
hash and one fraction agree on every text, so a run of those compares nothing.
"""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from corpusmill.errors import CorpusmillError
from corpusmill.runs.inputs import Inputs, list_inputs, refreshed
from corpusmill.runs.other_datasets import other_datasets
from corpusmill.runs.plan import Job, RunPlan
from corpusmill.runs.trust import EngineTrust
from corpusmill.store.checksums import fingerprint
from corpusmill.store.manifest import Manifest, SplitRule
from corpusmill.store.status import Status, status


class ValidationSources(NamedTuple):
    """Those whose validation one source's training documents must be compared with."""

    jobs: list[Job]  # Their parts give the validation that they are about to have.
    datasets: list[Manifest]  # Published datasets that the run leaves as they are.
    digest: str  # Of all that. Empty if it is only the source itself.


def validation_sources(plan: RunPlan, listed: Mapping[str, Inputs]) -> dict[str, ValidationSources]:
    """By output name, for the listed sources that can leak. One that is not listed counts as it is published."""
    jobs = [job for job in plan.consulted if job.name in listed]
    published = [
        its
        for its in other_datasets(plan, {job.name for job in plan.jobs} & listed.keys())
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
    return {name: sources for name, sources in found.items() if sources.jobs or sources.datasets}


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


@dataclass(frozen=True)
class SourceStatus:
    """A source as the run found it at its start."""

    job: Job
    trust: EngineTrust
    inputs: Inputs | None  # None if it cannot be listed. Its task lists it again, and fails on that.
    listed_at: float
    dependencies: str | None  # As in a `Build`.
    current: Manifest | None  # As in a `Status`, like the next.
    reason: str | None
    must_decide: bool  # It is out of date, or a source that is deduplicated against it is.
    is_untouched: bool  # Its dataset stays, and its manifest needs no update either.
    cache_key: str | None  # Of its outcome.

    @property
    def label(self) -> str:
        return self.job.label


@dataclass(frozen=True)
class Survey:
    sources: dict[str, SourceStatus]  # By output name, in the order of the plan's `consulted`.
    validation: dict[str, ValidationSources]
    trust: EngineTrust
    is_joint: bool  # Whether a source's verdicts depend on other sources, or on its own validation files.

    @property
    def listed(self) -> dict[str, Inputs]:
        return {name: source.inputs for name, source in self.sources.items() if source.inputs}

    @property
    def to_read(self) -> list[SourceStatus]:
        """The sources whose verdicts must be decided, and those whose validation they are compared with."""
        undecided = {name for name, source in self.sources.items() if source.must_decide}
        held_out = {
            job.name for name in undecided & self.validation.keys() for job in self.validation[name].jobs
        }
        return [source for name, source in self.sources.items() if name in undecided or name in held_out]


def survey_sources(plan: RunPlan, is_intact: Callable[[Manifest], bool]) -> Survey:
    """Reads no text, takes no lock, and leaves every fault for the source's task to meet."""
    trust, started = EngineTrust.read(plan.cache, plan.encoder.info), time.time()

    def list_source(job: Job) -> Inputs | None:
        with suppress(CorpusmillError, OSError):
            return list_inputs(job, plan, trust)
        return None

    def status_of(job: Job) -> Status:
        with suppress(OSError):
            if job.name in listed and (plan.compares_sources or plan.writes(job)):
                build = replace(listed[job.name].build, dependencies=dependencies.get(job.name))
                return status(plan.output, build, is_intact, force=plan.settings.force)
        return Status(None, None)

    # These threads are not the workers', since `is_intact` may wait for those.
    with ThreadPoolExecutor(plan.sources_at_once, "survey") as threads:
        found = zip(plan.consulted, threads.map(list_source, plan.consulted), strict=True)
        listed = {job.name: inputs for job, inputs in found if inputs}
        validation = validation_sources(plan, listed)
        dependencies = dependency_keys(plan, listed, validation)
        statuses = list(threads.map(status_of, plan.consulted))
    current = {job.name for job, its in zip(plan.consulted, statuses, strict=True) if its.current}
    settled, sources = _settled(plan, listed, current), {}
    for job, (manifest, reason) in zip(plan.consulted, statuses, strict=True):
        inputs, its_dependencies = listed.get(job.name), dependencies.get(job.name)
        is_fresh = bool(manifest and inputs and refreshed(manifest, inputs, plan.settings) == manifest)
        key = fingerprint(str(plan.output), inputs.build.digest, its_dependencies) if inputs else None
        sources[job.name] = SourceStatus(
            job=job,
            trust=trust,
            inputs=inputs,
            listed_at=started,
            dependencies=its_dependencies,
            current=manifest,
            reason=reason,
            must_decide=job.name not in settled,
            is_untouched=job.name in settled and is_fresh,
            cache_key=key,
        )
    is_joint = plan.compares_sources or any(job.name in validation for job in plan.jobs)
    return Survey(sources, validation, trust, is_joint)


def _settled(plan: RunPlan, listed: dict[str, Inputs], current: set[str]) -> set[str]:
    """The sources whose verdicts need not be decided.

    Duplicates depend on better-ranked sources alone, so those below the last one that is out of date need not be read.
    """
    if not plan.compares_sources:
        return {job.name for job in plan.consulted if job.name in current or not plan.writes(job)}
    if len(current) < len(plan.consulted):
        current = current - {job.name for job in ranks_validation_first(plan, listed)}
    return set(takewhile(current.__contains__, [job.name for job in reversed(plan.consulted)]))
