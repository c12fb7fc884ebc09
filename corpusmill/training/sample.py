"""A bounded, seeded sample of a source's documents, to train on."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from corpusmill.errors import DataError
from corpusmill.readers.encoding import NAME_THE_ENCODING, refuse_rare_accents
from corpusmill.readers.plan import plan_reading
from corpusmill.readers.sample import choose_files, choose_spots, read_spots
from corpusmill.readers.types import Span, Status, is_repaired
from corpusmill.settings.model import ReadOptions
from corpusmill.sources.listing import list_files
from corpusmill.sources.types import Source

log = logging.getLogger(__name__)
_FEWEST_FILES = 256


def sample_texts(
    source: Source, options: ReadOptions, budget_bytes: int, seed: int, *, ignore: Sequence[Path] = ()
) -> list[str]:
    """Distinct documents from all over the source, shuffled. The last is cut to keep within `budget_bytes`.

    No filter is applied. A file that cannot be entered in the middle, such as a gzipped one, gives its start.
    Raises `DataError` if the sample is empty, or more damaged than `options.max_malformed` allows.
    """
    random = np.random.default_rng(seed)
    listing = list_files(source, options, ignore=ignore)
    files = [file for file in listing.files if file.path not in listing.validation]
    files_in_budget = budget_bytes * len(files) // max(sum(file.size for file in files), 1)
    chosen = choose_files(files, max(2 * files_in_budget, _FEWEST_FILES))
    # A fixed size of chunks keeps --chunk-mb from changing the sample.
    plan = plan_reading(replace(listing, files=list(chosen)), options.model_copy(update={"chunk_mb": 64}))
    for warning in listing.warnings + plan.warnings:
        log.warning("%s: %s", source.name, warning)
    # Twice the budget is read, since some of it is markup and other fields, and the seed needs a choice.
    spots = choose_spots(plan.spans, chosen, 2 * budget_bytes)

    texts: list[str] = []
    repaired: dict[str, Span] = {}
    records = damaged = 0
    for spot in spots:
        for batch in read_spots([spot]).batches():
            texts += filter(None, batch.texts.to_pylist())
            records += len(batch.status)
            damaged += int(np.isin(batch.status, [Status.MALFORMED, Status.GARBLED]).sum())
            if is_repaired(batch.status).any():
                repaired[spot.span.files[0].path] = spot.span
    refuse_rare_accents(repaired, options.encoding)
    if damaged:
        fault = f"{damaged:,} of {records:,} sampled records are malformed, or in another encoding."
        if damaged > max(1, options.max_malformed * records):
            way_out = f"Mend them, check --text-column, or raise --max-malformed. {NAME_THE_ENCODING}"
            raise DataError(f"{fault} {way_out}", source=source.name)
        log.warning("%s: %s", source.name, fault)
    if not texts:
        raise DataError("its sample holds no text. Add data, or check --text-column.", source=source.name)

    sample, texts = [], list(dict.fromkeys(texts))  # Spots can overlap.
    for index in random.permutation(len(texts)):
        data = texts[index].encode()
        sample.append(
            texts[index] if len(data) <= budget_bytes else data[:budget_bytes].decode(errors="ignore")
        )
        if (budget_bytes := budget_bytes - len(data)) <= 0:
            break
    return list(filter(None, sample))
