"""Building sources that are compared with each other: a step encodes each, one compares all, a step writes each.

A source's duplicates depend on the better-ranked sources alone. So if a source fails, those above it are
still written, and sources below the last one that is out of date need not be read at all. A source also loses
what is in validation. If the source of that fails, its published validation counts.
"""

from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from corpusmill.errors import DataError, Stopped, explain, is_transient
from corpusmill.runs.changes import Compared, report_changed_sets
from corpusmill.runs.plan import Job
from corpusmill.runs.run import Run
from corpusmill.runs.validation import (
    ValidationSources,
    dependency_keys,
    ranks_validation_first,
    validation_sources,
)
from corpusmill.store.manifest import Manifest
from corpusmill.store.summary import SourceSummary
from corpusmill.workers.scheduler import Step

if TYPE_CHECKING:
    from corpusmill.curation.copies import Copies
    from corpusmill.curation.leaks import Leaks
    from corpusmill.tasks.source import EncodedSource


@dataclass
class _Member:
    """What the steps learn of one source, in the order in which they learn it."""

    job: Job
    dependencies: str = ""  # A digest of the other sources that decide its verdicts.
    current: Manifest | None = None  # Its manifest, if its output is current.
    is_needed: bool = True  # It, or a source that is deduplicated after it, is out of date.
    is_read: bool = True  # Also if only its validation is needed.
    encoded: "EncodedSource | None" = None
    is_held_out: bool = False
    leaks: "Leaks | None" = None
    is_compared: bool = False
    copies: "Copies | None" = None
    encode: "Step[EncodedSource | None]" = field(init=False)
    write: Step[SourceSummary] | None = None  # None if --only leaves it out.


def build_together(run: Run, validation: dict[str, ValidationSources]) -> list[Step[SourceSummary]]:
    """Returns the last step of each of the plan's jobs."""
    members = _find_current(run, validation)
    for member in members:
        member.encode = run.step("encode-source", member.job, partial(_encode, run, member))
    encodes = [member.encode for member in members]
    compare = Step("compare-sources", "all sources", partial(_compare, run, members), encodes)
    writes = {}
    for member in members:
        if member.job in run.plan.jobs:
            work = partial(_write, run, member, members, compare)
            writes[member.job.name] = member.write = run.step("write-source", member.job, work, [compare])
    run.scheduler.run(encodes)
    run.scheduler.run([compare])
    run.scheduler.run(list(writes.values()))
    return [writes[job.name] for job in run.plan.jobs]


def _find_current(run: Run, validation: dict[str, ValidationSources]) -> list[_Member]:
    """The sources in rank order."""
    plan, members = run.plan, list(map(_Member, run.jobs))
    dependencies = dependency_keys(plan, run.listed, validation)

    def look(member: _Member) -> None:
        member.dependencies = dependencies[member.job.name]
        member.current = run.current_manifest(member.job, member.dependencies)

    run.scheduler.map(look, [member for member in members if member.job.name in dependencies])
    if plan.compares_sources:
        first = [] if all(member.current for member in members) else ranks_validation_first(plan, run.listed)
        settled = list(
            takewhile(lambda member: member.current and member.job not in first, reversed(members))
        )
    else:
        settled = [member for member in members if member.current or member.job not in plan.jobs]
    for member in settled:
        member.is_needed = False
    needed = {member.job.name for member in members if member.is_needed}
    held_out = {job.name for name in needed & validation.keys() for job in validation[name].jobs}
    for member in members:
        member.is_read = member.is_needed or member.job.name in held_out
    return members


def _encode(run: Run, member: _Member) -> "EncodedSource | None":
    if member.is_read:
        from corpusmill.tasks.source import encode_source

        with run.attempt(member.job) as attempt:
            member.encoded = encode_source(attempt)
    return member.encoded


def _compare(run: Run, members: list[_Member]) -> list[Compared] | None:
    """Drop what is in validation, then deduplicate the sources down to the first that was not encoded."""
    listed = {member.job.name: member.encoded.inputs for member in members if member.encoded}
    if not listed:
        return None
    validation = validation_sources(run.plan, listed)
    dependencies = dependency_keys(run.plan, listed, validation)
    _hold_out(run, members, validation)
    for member in members:
        if member.is_needed:
            member.dependencies = dependencies.get(member.job.name, "")
    return _deduplicate(run, members) if run.plan.compares_sources else []


def _hold_out(run: Run, members: list[_Member], validation: dict[str, ValidationSources]) -> None:
    from corpusmill.curation.leaks import Validation
    from corpusmill.curation.published_leaks import published_validation
    from corpusmill.tasks.hold_out import find_leaks, upcoming_validation

    encoded = {member.job.name: member.encoded for member in members if member.encoded}
    exposed = [member for member in members if member.is_needed and member.job.name in validation]
    jobs = {job.name for member in exposed for job in validation[member.job.name].jobs}
    sets = {its.name: its for member in exposed for its in validation[member.job.name].sets}
    with run.workers() as workers:
        held_out = Validation(
            [upcoming_validation(encoded[name], workers) for name in sorted(jobs)]
            + [published_validation(run.plan.output, sets[name]) for name in sorted(sets)]
        )
        for member in exposed:
            member.leaks = find_leaks(encoded[member.job.name], held_out, workers)
    for member in members:
        member.is_held_out = True


def _deduplicate(run: Run, members: list[_Member]) -> list[Compared]:
    from corpusmill.tasks.compare import compare

    ranked = takewhile(lambda member: member.is_needed and member.encoded, members)
    ready = [(member, member.encoded.without(member.leaks)) for member in ranked if member.encoded]
    with run.workers() as workers:
        filtered = [encoded.filtered for _, encoded in ready]
        given = {
            encoded.filtered.records.source: encoded.given_files
            for _, encoded in ready
            if encoded.inputs.listing.validation
        }
        found = compare(filtered, run.plan.settings.similarity, run.plan.cache, workers, given)
    compared = []
    for (member, encoded), copies in zip(ready, found, strict=True):
        member.is_compared, member.copies = True, copies
        files, digest = encoded.filtered.records.inputs, encoded.copies_digest(copies)
        compared.append(Compared(member.job, encoded.inputs.build.key, files, copies, digest))
    run.warnings += report_changed_sets(compared, run.plan) if compared else []
    return compared


def _write(
    run: Run, member: _Member, members: list[_Member], compare: Step[list[Compared] | None]
) -> SourceSummary:
    job, encoded = member.job, member.encoded
    if member.current and not member.is_needed:
        return run.keep(job, member.current, member.dependencies)
    if error := member.encode.error:  # Its own fault, which has had its retries.
        fault = explain(error, job.label)
        raise DataError(fault.about(job.label), source=fault.source) if is_transient(error) else error
    lacks_copies = run.plan.compares_sources and job.options.dedup and not member.is_compared
    if encoded is None or lacks_copies or not member.is_held_out:
        raise _held_back(job, next(step for step in (compare, *compare.after) if step.error))
    for other in takewhile(lambda other: other is not member, members):
        if other.write and member.copies and other.job.label in member.copies.by_source:
            other.write.ended.wait()  # A copy may be dropped only once the document that stays is published.
            if other.write.error:
                raise _held_back(job, other.write)
    from corpusmill.tasks.source import encode_source, own_copies, write_source

    with run.attempt(job, encoded.inputs) as attempt:
        if member.write and member.write.attempts > 1:  # Its parts may have been damaged or cleaned away.
            encoded = encode_source(attempt)
        encoded = encoded.without(member.leaks)
        copies = member.copies if run.plan.compares_sources else own_copies(attempt, encoded)
        return write_source(attempt, encoded, copies, member.dependencies)


def _held_back(job: Job, failed: Step[Any]) -> DataError:
    cause = explain(failed.error or Stopped(), failed.subject).about(failed.subject)
    who = (
        "Comparing"
        if failed.kind == "compare-sources"
        else f"The source {failed.subject!r}, which ranks above it,"
    )
    return DataError(
        f"its copies cannot be decided, so its output is as it was. {who} failed: {cause}", source=job.label
    )
