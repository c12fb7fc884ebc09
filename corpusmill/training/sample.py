"""A bounded, seeded sample of a source's documents, to train on."""

import logging
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from corpusmill.errors import DataError
from corpusmill.readers.encoding import NAME_THE_ENCODING
from corpusmill.readers.plan import plan_reading
from corpusmill.readers.reader import MB
from corpusmill.readers.sample import Spot, as_chunk, choose_files, choose_spots, read_spot
from corpusmill.readers.spans import Span, refuse_rare_accents
from corpusmill.readers.types import Status, is_repaired
from corpusmill.settings.model import ReadOptions
from corpusmill.sources.listing import list_files
from corpusmill.sources.types import Source

log = logging.getLogger(__name__)
_FEWEST_FILES, _SPANS = 256, 1024
_EXCESS = 2  # So many budgets are read, since markup takes a part, and the seed needs a choice.


def sample_texts(
    source: Source, options: ReadOptions, budget_bytes: int, seed: int, *, ignore: Sequence[Path] = ()
) -> list[str]:
    """Distinct documents from all over the source, shuffled. The last is cut to keep within `budget_bytes`.

    No filter is applied. A file that cannot be entered in the middle, such as a gzipped one, gives its start.
    Raises `DataError` if the sample is empty, or more damaged than `options.max_malformed` allows.
    """
    listing = list_files(source, options, ignore=ignore)
    files = [file for file in listing.files if file.path not in listing.validation]
    stored = max(sum(file.size for file in files), 1)
    chosen = choose_files(files, max(_EXCESS * budget_bytes * len(files) // stored, _FEWEST_FILES))
    in_small_spans = options.model_copy(update={"chunk_mb": max(stored / MB / _SPANS, 1)})
    plan = plan_reading(replace(listing, files=list(chosen)), in_small_spans)
    for note in listing.notes + plan.notes:
        log.info("%s: %s", source.name, note)
    for warning in listing.warnings + plan.warnings:
        log.warning("%s: %s", source.name, warning)
    limits = Counter[tuple[Span, float]]()
    for spot in choose_spots(plan.spans, chosen, _EXCESS * budget_bytes):
        # A table is entered only where a row group starts, so the spots in one of its spans are read as one.
        limits[spot.span, spot.at if spot.span.reader.is_text else 0] += spot.limit

    texts: list[str] = []
    repaired: dict[str, Span] = {}
    records = damaged = 0
    for (span, at), limit in limits.items():
        for batch in as_chunk([read_spot(Spot(span, at, limit, weight=1))]).batches():
            texts += filter(None, batch.texts.to_pylist())
            records += len(batch.status)
            damaged += int(np.isin(batch.status, [Status.MALFORMED, Status.GARBLED]).sum())
            if is_repaired(batch.status).any():
                repaired[span.files[0].path] = span
    refuse_rare_accents(repaired, options.encoding)
    if damaged:
        fault = f"{damaged:,} of {records:,} sampled records are malformed, or in another encoding."
        if damaged > max(1, options.max_malformed * records):
            way_out = f"Mend them, check --text-column, or raise --max-malformed. {NAME_THE_ENCODING}"
            raise DataError(f"{fault} {way_out}", source=source.name)
        log.warning("%s: %s", source.name, fault)
    if not texts:
        raise DataError("its sample holds no text. Add data, or check --text-column.", source=source.name)

    distinct = list(dict.fromkeys(texts))
    random.Random(seed).shuffle(distinct)
    return first_bytes(distinct, budget_bytes)


def first_bytes(texts: list[str], size: int) -> list[str]:
    """The first texts, with at most `size` bytes of UTF-8. The last is cut to fit."""
    for count, text in enumerate(texts):
        if len(data := text.encode()) > size:
            last = data[:size].decode(errors="ignore")
            return [*texts[:count], last] if last else texts[:count]
        size -= len(data)
    return texts
