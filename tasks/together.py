"""Building sources that are compared with each other: a step encodes each, one compares all, a step writes each.

A source's verdicts depend on the better-ranked sources alone. So if a source fails, those above it are
still written, and sources below the last one that is out of date need not be read at all.
"""

from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from corpusmill.errors import DataError, Stopped, explain, is_transient
from corpusmill.runs.changes import Compared, report_changed_sets
from corpusmill.runs.plan import Job
from corpusmill.runs.run import Run
from corpusmill.runs.state import rivals_keys
from corpusmill.store.manifest import Manifest
from corpusmill.store.summary import SourceSummary
from corpusmill.workers.scheduler import Step

if TYPE_CHECKING:
    from corpusmill.curation.copies import Copies
    from corpusmill.tasks.source import EncodedSource


@dataclass
class _Member:
    """What the steps learn of one source, in the order in which they learn it."""

    job: Job
    rivals: str = ""  # A digest of the sources that rank above it.
    current: Manifest | None = None  # Its manifest, if its output is current.
    is_needed: bool = True  # It, or a source below it, is out of date.
    encoded: "EncodedSource | None" = None
    is_compared: bool = False
    copies: "Copies | None" = None
    encode: "Step[EncodedSource | None]" = field(init=False)
    write: Step[SourceSummary] | None = None  # None if --only leaves it out.


def build_together(run: Run) -> list[Step[SourceSummary]]:
    """Returns the last step of each of the plan's jobs."""
    members = _find_current(run)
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


def _find_current(run: Run) -> list[_Member]:
    """The sources in rank order."""
    members = list(map(_Member, run.plan.ranked))
    listed = list(takewhile(lambda member: member.job.name in run.listed, members))
    rivals = rivals_keys([(member.job, run.listed[member.job.name]) for member in listed])

    def look(member: _Member) -> None:
        member.rivals = rivals[member.job.name]
        member.current = run.current_manifest(member.job, member.rivals)

    run.scheduler.map(look, listed)
    for member in takewhile(lambda member: member.current, reversed(members)):
        member.is_needed = False
    return members


def _encode(run: Run, member: _Member) -> "EncodedSource | None":
    if member.is_needed:
        from corpusmill.tasks.source import encode_source

        with run.attempt(member.job) as attempt:
            member.encoded = encode_source(attempt)
    return member.encoded


def _compare(run: Run, members: list[_Member]) -> list[Compared] | None:
    """Compare the sources down to the first that was not encoded."""
    ready = [(member, member.encoded) for member in takewhile(lambda m: m.encoded, members) if member.encoded]
    if not ready:
        return None
    from corpusmill.tasks.compare import compare

    with run.workers() as workers:
        filtered = [encoded.filtered for _, encoded in ready]
        found = compare(filtered, run.plan.settings.similarity, run.plan.cache, workers)
    rivals, compared = rivals_keys([(member.job, encoded.inputs) for member, encoded in ready]), []
    for (member, encoded), copies in zip(ready, found, strict=True):
        member.is_compared, member.copies, member.rivals = True, copies, rivals[member.job.name]
        compared.append(Compared(member.job, encoded.inputs.key, encoded.filtered.records.inputs, copies))
    run.warnings += report_changed_sets(compared, run.plan)
    return compared


def _write(
    run: Run, member: _Member, members: list[_Member], compare: Step[list[Compared] | None]
) -> SourceSummary:
    job, encoded = member.job, member.encoded
    if member.current and not member.is_needed:
        return run.keep(job, member.current, member.rivals)
    if error := member.encode.error:  # Its own fault, which has had its retries.
        raise DataError(explain(error, job.label)) if is_transient(error) else error
    if encoded is None or (job.options.dedup and not member.is_compared):
        raise _held_back(job, next(step for step in (compare, *compare.after) if step.error))
    for other in takewhile(lambda other: other is not member, members):
        if other.write and member.copies and other.job.label in member.copies.by_source:
            other.write.ended.wait()  # A copy may be dropped only once the document that stays is published.
            if other.write.error:
                raise _held_back(job, other.write)
    from corpusmill.tasks.source import encode_source, write_source

    with run.attempt(job, encoded.inputs) as attempt:
        if member.write and member.write.attempts > 1:  # Its parts may have been damaged or cleaned away.
            encoded = encode_source(attempt)
        return write_source(attempt, encoded, member.copies, member.rivals)


def _held_back(job: Job, failed: Step[Any]) -> DataError:
    cause = explain(failed.error or Stopped(), failed.subject).removeprefix(f"{failed.subject}: ")
    who = (
        "Comparing"
        if failed.kind == "compare-sources"
        else f"The source {failed.subject}, which ranks above it,"
    )
    return DataError(
        f"{job.label}: its copies cannot be decided, so its output is as it was. {who} failed: {cause}"
    )
