"""Detect: look into each file to learn how to read it, and cut the source into spans for the workers."""

from corpusmill.errors import DataError
from corpusmill.readers.plan import plan_reading
from corpusmill.readers.sample import plan_first_records
from corpusmill.readers.text import refuse_other_guess
from corpusmill.readers.types import ReadPlan
from corpusmill.runs.plan import Job
from corpusmill.sources.types import Listing
from corpusmill.store.manifest import InputRecord, Manifest
from corpusmill.tasks.where import find_missing_field
from corpusmill.text import storable
from corpusmill.workers.threads import Workers


def check_pairs(plan: ReadPlan, job: Job) -> None:
    if plan.pairs_file and not job.exports_text:
        raise DataError(
            f"{storable(plan.pairs_file)}: these are preference pairs (chosen, rejected), which a loss mask cannot "
            "express. To write them as text, use --export parquet. To train on the prompt and its better answer, "
            "pass --chat-field messages=chosen.",
            source=job.label,
        )


def detect(
    listing: Listing,
    job: Job,
    limit: int | None,
    workers: Workers,
    previous: Manifest | None = None,
) -> tuple[ReadPlan, list[InputRecord]]:
    """How the source will be read, and the files that turned out to hold data. `previous` is its output now."""
    options, columns, check_stop = job.options, job.columns, workers.raise_if_stopped
    if limit is None:
        plan, is_cut = plan_reading(listing, options, columns, map=workers.map), False
    else:
        plan, is_cut = plan_first_records(listing, options, columns, limit, check_stop)
    if missing := find_missing_field(plan.spans, job.field_uses, map=workers.map, check_stop=check_stop):
        scope = "in what --limit reads, " if is_cut else ""
        raise DataError(f"{scope}{missing}", source=storable(listing.source.name))
    check_pairs(plan, job)
    if previous and not previous.partial and not options.text_unit:
        refuse_other_guess(previous.source, plan.text_unit, previous.findings.text_unit)
    return plan, [
        InputRecord(
            path=storable(file.path), size=file.size, version=file.version, format=plan.formats[file.path]
        )
        for file in listing.files
        if file.path in plan.formats
    ]
