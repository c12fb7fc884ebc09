"""Detect: look into each file to learn how to read it, and cut the source into spans for the workers."""

from corpusmill.errors import DataError
from corpusmill.readers.first_records import plan_first_records
from corpusmill.readers.plan import plan_reading
from corpusmill.readers.text.units import refuse_other_guess
from corpusmill.readers.types import ReadPlan
from corpusmill.readers.where.missing import find_missing_field
from corpusmill.readers.where.types import Where
from corpusmill.settings.model import ReadOptions
from corpusmill.sources.types import Listing
from corpusmill.store.manifest import InputRecord, Manifest
from corpusmill.text import storable
from corpusmill.workers.threads import Workers


def detect(
    listing: Listing,
    options: ReadOptions,
    where: Where | None,
    limit: int | None,
    workers: Workers,
    previous: Manifest | None = None,
) -> tuple[ReadPlan, list[InputRecord]]:
    """How the source will be read, and the files that turned out to hold data. `previous` is its output now."""
    if limit is None:
        plan = plan_reading(listing, options, where, map=workers.map)
        if where and (
            missing := find_missing_field(
                plan.spans, where, map=workers.map, check_stop=workers.raise_if_stopped
            )
        ):
            raise DataError(missing, source=storable(listing.source.name))
    else:
        plan = plan_first_records(listing, options, where, limit, lambda *_: workers.raise_if_stopped())
    if previous and not previous.partial and not options.text_unit:
        refuse_other_guess(previous.source, plan.text_unit, previous.findings.text_unit)
    return plan, [
        InputRecord(
            path=storable(file.path), size=file.size, version=file.version, format=plan.formats[file.path]
        )
        for file in listing.files
        if file.path in plan.formats
    ]
