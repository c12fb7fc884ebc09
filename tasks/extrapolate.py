"""Encoding a sample of a source, and scaling its counts and time to the whole."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill.encoders.base import Encoder
from corpusmill.errors import DataError
from corpusmill.readers.batches import assemble
from corpusmill.readers.sample import SPOT_BYTES, Spot, read_spot
from corpusmill.readers.types import BATCH_BYTES
from corpusmill.store.manifest import Accounts
from corpusmill.store.tables import describe_place
from corpusmill.tasks.accounts import Ledger, refuse_losses
from corpusmill.tasks.describe import NOTABLE_UNKNOWN_RATE
from corpusmill.tasks.jobs import Job
from corpusmill.tasks.pack import Fate, Rows, judge
from corpusmill.tasks.pool import Team
from corpusmill.tasks.stages import bytes_needed
from corpusmill.tasks.tokenize import describe_records
from corpusmill.text import storable


class _Measured(NamedTuple):
    rows: Rows  # Their `file` is the number of their spot.
    factors: list[tuple[float, float]]  # For each spot: per record and per byte.
    seconds: float  # For all that the spots stand for.


def extrapolate(job: Job, spots: list[Spot], encoder: Encoder, team: Team) -> dict[str, Any]:
    """Fields of a `SourceEstimate`. Raises as a run would if the records are not fit to build."""
    for spot in {spot.span.layouts: spot for spot in spots}.values():
        _measure({0: replace(spot, limit=1)}, job, encoder)  # Loads or compiles the kernels, untimed.
    samples = team.gather(lambda group: _measure(group, job, encoder), _groups(spots))
    rows = np.concatenate([sample.rows for sample in samples])
    factors = np.concatenate([sample.factors for sample in samples])
    exact = bool((factors == 1).all())
    per_record, per_byte = factors[rows["file"]].T
    fates = judge(rows, job.options, _duplicates(rows) if job.options.dedup and exact else None)
    _refuse_losses(job, spots, rows, fates, exact=exact)

    by_fate = np.bincount(fates, per_record, len(Fate)).round().astype(int).tolist()
    kept, longest = fates == Fate.kept, job.options.max_doc_tokens or np.inf
    lengths = np.where(rows["length"] > longest, per_record * min(longest, 2**62), per_byte * rows["length"])
    counts = Accounts(documents=by_fate[Fate.kept], text_tokens=round(lengths[kept].sum()))
    ids_bytes = per_byte @ rows["length"] * encoder.info.dtype.itemsize
    warnings = []
    if (
        rate := per_byte[kept] @ rows["unknown"][kept] / (per_byte[kept] @ rows["length"][kept])
    ) > NOTABLE_UNKNOWN_RATE:
        warnings.append(f"{'' if exact else 'about '}{rate:.1%} of tokens are unknown to the tokenizer.")
    if job.options.dedup and not exact:
        warnings.append("a sample cannot tell how much --dedup drops, so duplicates are counted as kept.")
    return {
        "exact": exact,
        "records": sum(by_fate),
        "documents": counts.documents,
        "dropped": {fate.name: by_fate[fate] for fate in Fate if fate != Fate.kept and by_fate[fate]},
        "tokens": counts.text_tokens + counts.documents * job.specials.per_document,
        "output_bytes": bytes_needed(job, counts, encoder.info),
        "cache_bytes": round(ids_bytes) + sum(by_fate) * rows.dtype.itemsize,
        "core_seconds": round(sum(sample.seconds for sample in samples), 3),
        "warnings": warnings,
    }


def _groups(spots: list[Spot]) -> Iterator[dict[int, Spot]]:
    """The spots by number. Small files are encoded together, as in a run."""
    group, size = {}, 0
    for number, spot in enumerate(spots):
        group[number] = spot
        size += min(spot.span.size, spot.limit)
        if size >= SPOT_BYTES or number == len(spots) - 1:
            yield group
            group, size = {}, 0


def _measure(group: dict[int, Spot], job: Job, encoder: Encoder) -> _Measured:
    encoder.encode(["A thread sets up its engine on first use."])
    readings = [read_spot(spot) for spot in group.values()]
    blocks = [b._replace(file=number) for number, r in zip(group, readings, strict=True) for b in r.blocks]
    started = time.perf_counter()
    rows = [
        describe_records(batch, encoder.encode(batch.texts), encoder.info.unk_id, job.scripts)
        for batch in assemble(blocks, BATCH_BYTES)
    ]
    pace = (time.perf_counter() - started) / max(sum(block.size for block in blocks), 1)
    seconds = sum(r.seconds + pace * r.per_byte * sum(block.size for block in r.blocks) for r in readings)
    return _Measured(np.concatenate(rows), [(r.per_record, r.per_byte) for r in readings], seconds)


def _duplicates(rows: Rows) -> NDArray[np.bool_]:
    repeated = np.ones(len(rows), np.bool_)
    repeated[np.unique(np.c_[rows["hash"], rows["ids_hash"]], axis=0, return_index=True)[1]] = False
    return repeated


def _refuse_losses(job: Job, spots: list[Spot], rows: Rows, fates: NDArray[np.uint8], *, exact: bool) -> None:
    """Fail as a run would on these records."""
    dropped = Counter({fate.name: int((fates == fate).sum()) for fate in Fate})
    documents = dropped.pop(Fate.kept.name)
    places = []
    for number, row in rows[fates == Fate.malformed][["file", "row"]][:3].tolist():
        span = spots[number].span
        path = storable(span.files[0].path)
        places.append(describe_place(path, span.layouts[0].format, row) if exact else path)
    sums = Counter(records=len(rows), documents=documents)
    ledger = Ledger(sums, +dropped, places={"malformed": list(dict.fromkeys(places))})
    try:
        refuse_losses(job.label, ledger, job.options)
    except DataError as error:
        if exact:
            raise
        raise DataError(f"{job.label}: in a sample, {str(error).removeprefix(f'{job.label}: ')}") from None
