"""A sample of a source goes through the run's own stages, and its counts and time are scaled to the whole.

What a sampled record stands for is two more columns of its part. The parts lie in a temporary folder.
"""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel

from corpusmill.assemble.splits import FRACTIONS, Splitting
from corpusmill.curation.signals import EncodedBatch, Signal
from corpusmill.encoders.base import Encoder, Ids
from corpusmill.encoders.unknown import UnknownCharacters, commonest
from corpusmill.errors import DataError, explain
from corpusmill.readers.sample import Reading, Spot, as_chunk, read_spot
from corpusmill.readers.spans import Span
from corpusmill.runs.plan import Job, RunPlan
from corpusmill.runs.survey import SourceStatus
from corpusmill.sources.types import InputFile, Listing
from corpusmill.store.cache import PartCache
from corpusmill.store.manifest import Accounts, InputRecord
from corpusmill.store.parts import Columns, Part, Rows, SourceRecords, join_parts, read_details
from corpusmill.store.summary import main_loss
from corpusmill.tasks.compare import compare
from corpusmill.tasks.count import BYTE_WEIGHT, RECORD_WEIGHT, count_records
from corpusmill.tasks.filter import apply_filters
from corpusmill.tasks.findings import NOTABLE_UNKNOWN_RATE
from corpusmill.tasks.select import Selection, select
from corpusmill.tasks.source import recipe_for
from corpusmill.tasks.split import advise_fraction, split
from corpusmill.tasks.tokenize import Recipe, encode_chunk
from corpusmill.text import storable
from corpusmill.workers.threads import Workers

PERCENTILES = (10, 50, 90, 99)
_SHOWN, _TOKENS, _CHARACTERS = 3, 100, 60  # Documents, and the most of each one's opening.
_BUNDLE_BYTES = 1 << 20  # Spots are encoded together, or the cost of a part would weigh on the time.


class SampleDocument(BaseModel, frozen=True):
    file: str
    tokens: int  # Of the whole document, before truncation, BOS and EOS.
    opening: list[str]  # The text of its first tokens. Of those that share a character, the last has it.


@dataclass(frozen=True)
class Spots:
    """A bundle of spots, which stands in for a span. Each spot is one of its files."""

    spots: list[Spot]

    @property
    def files(self) -> tuple[InputFile, ...]:
        return tuple(spot.span.files[0] for spot in self.spots)

    def count_invalid_bytes(self, path: str) -> int:
        span = next(spot.span for spot in self.spots if spot.span.files[0].path == path)
        return span.count_invalid_bytes(path)


def bundle(spots: list[Spot]) -> Iterator[Spots]:
    start = size = 0
    for stop, spot in enumerate(spots, 1):
        if (size := size + min(spot.span.size, spot.limit)) >= _BUNDLE_BYTES or stop == len(spots):
            yield Spots(spots[start:stop])
            start, size = stop, 0


def estimate_from(
    spans: Sequence[Span | Spots],
    inputs: list[InputRecord],
    source: SourceStatus,
    plan: RunPlan,
    workers: Workers,
) -> dict[str, Any]:
    """Fields of a `SourceEstimate`, and `is_validation_in_doubt`. Raises as a run would on these records."""
    assert source.inputs
    with TemporaryDirectory(prefix="corpusmill-") as name:
        scratch = Path(name)
        try:
            recipe = replace(recipe_for(source.job, plan, source.trust), cache=PartCache(scratch, ""))
            records, seconds = _tokenize(spans, inputs, source.label, recipe, plan.encoder, workers)
            figures = _run_stages(records, source.inputs.listing, source.job, plan, scratch, workers)
        finally:
            workers.cancel_and_wait()  # No thread may write into a folder that is being removed.
    return figures | {"core_seconds": round(seconds, 3)}


class _Encoded(NamedTuple):
    parts: list[Part]
    seconds: float  # For all that they stand for.
    is_whole: bool


def _tokenize(
    spans: Sequence[Span | Spots],
    inputs: list[InputRecord],
    label: str,
    recipe: Recipe,
    encoder: Encoder,
    workers: Workers,
) -> tuple[SourceRecords, float]:
    """Also gives the seconds that one core would take for the whole source."""

    def encode(span: Span | Spots) -> _Encoded:
        encoder.encode(["A thread sets up its engine on first use."])
        weights, readings = np.ones((len(span.files), 2)), []
        if isinstance(span, Spots):
            readings = list(map(read_spot, span.spots))
            weights[:] = [(its.per_record, its.per_byte) for its in readings]
        weighted = replace(recipe, signals=[*recipe.signals, Signal("weights", partial(_weights, weights))])
        started, parts = time.perf_counter(), []
        for chunk in [as_chunk(readings)] if isinstance(span, Spots) else span.chunks():
            path = recipe.cache.folder / os.urandom(8).hex()
            parts.append(encode_chunk(chunk, path, "", weighted, encoder, Encoder.encode, workers))
        seconds = time.perf_counter() - started
        return _Encoded(
            parts, _scaled(seconds, readings) if readings else seconds, bool((weights == 1).all())
        )

    # Kernels are loaded or compiled before anything is timed.
    UnknownCharacters(encoder).add(pa.array(["a"], pa.large_string()), np.ones(1, np.uint32))
    by_layout = {spot.span.layouts: spot for span in spans if isinstance(span, Spots) for spot in span.spots}
    for spot in by_layout.values():
        encode(Spots([replace(spot, limit=1)]))
    encoded = workers.gather(encode, spans)
    records = join_parts(label, inputs, cast(list[Span], spans), [each.parts for each in encoded])
    is_sample = not all(each.is_whole for each in encoded)
    return replace(records, is_sample=is_sample), sum(each.seconds for each in encoded)


def _weights(by_file: NDArray[np.float64], batch: EncodedBatch) -> Columns:
    return dict(zip((RECORD_WEIGHT, BYTE_WEIGHT), by_file[batch.columns["file"]].T, strict=True))


def _scaled(seconds: float, readings: list[Reading]) -> float:
    """The time for all that a sample stands for, from the time that it took to encode."""
    size = max(sum(its.size for its in readings), 1)
    return sum(its.seconds + seconds * its.per_byte * its.size / size for its in readings)


def _run_stages(
    records: SourceRecords, listing: Listing, job: Job, plan: RunPlan, scratch: Path, workers: Workers
) -> dict[str, Any]:
    options = job.options
    try:
        filtered = apply_filters(records, options, job.cleaning, workers)
    except DataError as error:
        if not records.is_sample:
            raise
        cause = explain(error, job.label).about(job.label)
        raise DataError(f"in a sample, {cause}", source=job.label) from None
    exact = not records.is_sample and not (options.dedup and (plan.compares_sources or options.near_dedup))
    duplicates = compare([filtered], plan.settings.similarity, scratch, workers, {})[0] if exact else None
    selection = select(filtered, duplicates, None, None, plan.specials_of(job))
    counts = count_records(selection, scratch / "dropped", workers).accounts(selection)
    rows = Rows.concat(page.read_rows() for page in records.pages)
    kept = np.flatnonzero(selection.verdicts.kept)
    tokens = counts.text_tokens - counts.truncated_tokens + counts.documents * selection.specials.per_document
    splitting = Splitting(listing, options, plan.settings)
    validation, advice = _validation(selection, rows.take(kept), tokens, splitting, workers, exact=exact)

    warnings = main_loss(counts.records, counts.dropped) + (advice if job.token_files else [])
    if (rate := counts.unknown_tokens / counts.text_tokens) > NOTABLE_UNKNOWN_RATE:
        warnings.append(f"{'' if exact else 'about '}{rate:.1%} of tokens are unknown to the tokenizer.")
    if options.dedup and not exact:
        flag = "--near-dedup" if options.near_dedup else "--dedup"
        warnings.append(f"a sample cannot tell how much {flag} drops, so duplicates are counted as kept.")
    lengths = np.percentile(
        rows["length"][kept], PERCENTILES, weights=rows[RECORD_WEIGHT][kept], method="inverted_cdf"
    )
    return {
        **describe_counts(counts),
        **validation,
        "exact": exact,
        "tokens": tokens if job.token_files else 0,
        "unknown_characters": commonest(
            read_details(part.path)["unknown_characters"] for part in records.parts
        ),
        "lengths": {f"p{percent}": int(length) for percent, length in zip(PERCENTILES, lengths, strict=True)},
        "samples": list(_documents_to_show(records, rows, kept, plan.encoder)),
        "output_bytes": plan.bytes_needed(job, counts) + counts.text_bytes * job.exports_text,
        "cache_bytes": _cache_bytes(records, rows, counts.records),
        "warnings": warnings,
    }


def describe_counts(counts: Accounts) -> dict[str, Any]:
    """Fields of a `SourceEstimate`."""
    by_rule = {"dropped", "dropped_tokens", "dropped_alone", "edited", "edited_bytes"}
    return counts.model_dump(include={"records", "documents", *by_rule}) | {
        "bytes_per_token": counts.text_bytes / max(counts.text_tokens, 1),
        "unknown_rate": counts.unknown_tokens / max(counts.text_tokens, 1),
    }


def _validation(
    selection: Selection, kept: Rows, all_tokens: int, splitting: Splitting, workers: Workers, *, exact: bool
) -> tuple[dict[str, Any], list[str]]:
    """Its size, and any warning. Of an inexact sample the draws are not known, only their odds."""
    pages, weights = list(split(selection, splitting, workers)), kept[RECORD_WEIGHT]
    lengths = np.concatenate([page.documents["length"] for page in pages])
    if splitting.is_drawn and not exact:
        fraction, doubts = splitting.options.val_fraction, _advise_by_odds(lengths, weights, splitting)
        documents = round(fraction * weights.sum())
        tokens = round(fraction * all_tokens) if documents else 0
        size = {"val_documents": documents, "val_tokens": tokens}
        return size | {"is_validation_in_doubt": bool(doubts)}, doubts
    to_val = ~np.concatenate([page.splits["train"] for page in pages])
    # Delimiters and truncated documents grow with the number of records, and other text with its size.
    text = np.where(lengths == kept["length"] + selection.specials.per_document, kept["length"], 0)
    tokens = round((text * kept[BYTE_WEIGHT] + (lengths - text) * weights)[to_val].sum())
    by_split = {"train": 0 if to_val.all() else all_tokens - tokens, "val": tokens}
    size = {"val_documents": round(weights[to_val].sum()), "val_tokens": tokens}
    return size, advise_fraction(selection, by_split, splitting)


def _advise_by_odds(
    lengths: NDArray[np.int64], weights: NDArray[np.float64], splitting: Splitting
) -> list[str]:
    """The number of documents that are drawn is about Poisson. If `needed` fill a window, then a mean of
    `needed + 3 * sqrt(needed) + 1` falls short of that less than once in a hundred."""
    # A document longer than a window fills just the one.
    needed = np.ceil(splitting.window / np.average(lengths.clip(max=splitting.window), weights=weights))
    safe = (needed + 3 * np.sqrt(needed) + 1) / weights.sum()
    if splitting.options.val_fraction >= safe:
        return []
    cause = f"validation may get too few tokens for one window of {splitting.window - 1:,}."
    if not len(works := FRACTIONS[safe <= FRACTIONS]):
        return [f"{cause} A sample of so few documents cannot tell which fraction works, but the run will."]
    return [f"{cause} {splitting.way_out(works, 'very likely gives enough')}"]


def _cache_bytes(records: SourceRecords, rows: Rows, all_records: int) -> int:
    """Ids and masks grow with the text, and the rest of a part with its records."""
    page = records.pages[0].stored
    sizes = {
        name: np.dtype(section.dtype).itemsize for name, section in page.sections.items() if name != "rows"
    }
    per_token = sizes.pop("ids") + sizes.pop("mask", 0)
    exported = float(rows[BYTE_WEIGHT] @ rows["exported_bytes"]) if sizes.pop("export", 0) else 0
    per_record = rows.table.drop_columns([RECORD_WEIGHT, BYTE_WEIGHT]).nbytes / len(rows)
    per_record += sum(page.sections[name].items * size for name, size in sizes.items()) / page.records
    return round(float(rows[BYTE_WEIGHT] @ rows["length"] * per_token + all_records * per_record + exported))


def _documents_to_show(
    records: SourceRecords, rows: Rows, kept: NDArray[np.intp], encoder: Encoder
) -> Iterator[SampleDocument]:
    """Those with the lowest hashes, so that every tokenizer shows the same."""
    for record in kept[np.unique(rows["hash"][kept], return_index=True)[1][:_SHOWN]].tolist():
        opening = list(_token_texts(records.read_opening(record, _TOKENS), encoder))
        yield SampleDocument(
            file=records.inputs[rows["file"][record]].path, tokens=rows["length"][record], opening=opening
        )


def _token_texts(ids: Ids, encoder: Encoder) -> Iterator[str]:
    """A token's text depends on its neighbours, so it is taken to be what it adds to the text before it."""
    text, start = encoder.decode(ids), 0
    for count in range(1, len(ids) + 1):
        shared = os.path.commonprefix([encoder.decode(ids[:count]), text])  # noqa: RUF071 - they are texts
        yield storable(shared[start:])
        if (start := max(start, len(shared))) >= _CHARACTERS:
            return
