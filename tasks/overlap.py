"""Overlap: telling the user, unasked, what share of each dataset's tokens are duplicates. It reads their indexes alone.

A sample of each dataset, spread evenly over its tokens, is looked up in all the hashes of that dataset and of the
better-ranked ones. So a small source inside a large one shows, which two samples would miss.
"""

import json
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from corpusmill.errors import Diagnostic
from corpusmill.runs.plan import RunPlan
from corpusmill.store.checksums import fingerprint
from corpusmill.store.manifest import Manifest
from corpusmill.store.publish import STATE_FOLDER
from corpusmill.store.summary import SourceSummary
from corpusmill.store.tables import PADDING, read_index
from corpusmill.workers.threads import Workers

_NOTABLE_SHARE = 0.02
Share = tuple[float, str | None]  # Of a dataset's tokens, and the source that has most of the originals.
_SAMPLE = (
    4096  # Points a dataset, for a standard error below 0.8% of its tokens. A smaller dataset is taken whole.
)
_SIEVE_BITS = 22  # A table of the sampled hashes' last bits spares most other hashes the search.
Hashes = NDArray[np.uint64]


def with_duplicated_shares(
    outcomes: list[SourceSummary], plan: RunPlan, workers: Workers
) -> list[SourceSummary]:
    """The outcomes with their `copied_share`, and a warning where it is notable."""
    spared = {job.label for job in plan.ranked if job.exempt or (plan.compares_sources and job.options.dedup)}
    shares = _shares(plan, workers) if len(spared) < len(plan.ranked) else {}
    shares |= dict.fromkeys(spared, (0.0, None))

    def completed(outcome: SourceSummary) -> SourceSummary:
        if outcome.status == "failed" or outcome.source not in shares:
            return outcome
        (share, mostly_of), warnings = shares[outcome.source], list(outcome.warnings)
        if share > _NOTABLE_SHARE:
            whose = "its own documents" if mostly_of == outcome.source else f"documents in {mostly_of!r}"
            warnings.append(
                Diagnostic(
                    "duplicated_share",
                    f"about {share:.0%} of its tokens are duplicates, mostly of {whose}. "
                    "--dedup --dedup-scope corpus drops them.",
                )
            )
        return outcome.model_copy(update={"copied_share": share, "warnings": warnings})

    return list(map(completed, outcomes))


def _shares(plan: RunPlan, workers: Workers) -> dict[str, Share]:
    """Of every source that has a dataset in the output. The result is kept for as long as the datasets stay."""
    found = ((job, plan.output.published(job.name)) for job in plan.ranked)
    ranked: list[Manifest] = [
        made
        for job, made in found
        if made and made.key and made.sides and not made.stale and made.source == job.label
    ]
    if not ranked:
        return {}
    indexes = [
        (made.source, [made.files[split.index_file].blocks for split in made.sides.values()])
        for made in ranked
    ]
    key, note = fingerprint(indexes), f"{STATE_FOLDER}/copied-shares.json"
    with suppress(OSError, ValueError, LookupError, TypeError):
        return {
            source: (share, mostly_of) for source, share, mostly_of in json.loads(plan.output.read(note))[key]
        }
    # A dataset that this run did not check may be damaged, or another run may be replacing it.
    with suppress(OSError, ValueError, IndexError):
        files = {
            split.index_file: made.files[split.index_file] for made in ranked for split in made.sides.values()
        }
        with plan.output.on_disk(files, "overlap", workers.map) as folder:
            shares = estimate_duplicated_shares(folder, ranked, workers)
        rows = [(made.source, *share) for made, share in zip(ranked, shares, strict=True)]
        plan.output.write(note, json.dumps({key: rows}))
        return {source: (share, mostly_of) for source, share, mostly_of in rows}
    return {}


def estimate_duplicated_shares(folder: Path, ranked: list[Manifest], workers: Workers) -> list[Share]:
    """For each dataset, best first, the tokens that exact deduplication across all of them would drop."""
    samples = [_sample(folder, manifest, workers) for manifest in ranked]
    sought = np.unique(np.concatenate([hashes for hashes, _ in samples]))
    sieve = np.zeros(1 << _SIEVE_BITS, np.bool_)
    sieve[sought % len(sieve)] = True
    holder, shares = np.full(len(sought), -1), []  # For each hash, the best dataset so far that has it.
    for rank, (manifest, (hashes, tokens)) in enumerate(zip(ranked, samples, strict=True)):
        counts = _count_documents(folder, manifest, sought, sieve, workers)
        holder[(holder < 0) & (counts > 0)] = rank
        at = sought.searchsorted(hashes)
        lost = tokens * np.where(holder[at] < rank, 1, 1 - 1 / counts[at])
        mostly_of = ranked[int(np.bincount(holder[at], lost, 1).argmax())].source
        share = float(lost.sum() / max(tokens.sum(), 1))
        shares.append((round(share, 4), mostly_of if share else None))
    return shares


def _sample(folder: Path, manifest: Manifest, workers: Workers) -> tuple[Hashes, NDArray[np.int64]]:
    """Some segments' hashes, and the weight of each in tokens."""
    splits = manifest.sides.values()
    is_small = sum(split.segments for split in splits) <= _SAMPLE
    # One point at a random place in each of so many equal stretches, so that no regular pattern can mislead.
    places = np.arange(_SAMPLE) + np.random.Generator(np.random.PCG64(0)).random(_SAMPLE)
    places *= sum(split.tokens for split in splits) / _SAMPLE
    hashes, weights, passed = [np.zeros(0, np.uint64)], [np.zeros(0, np.int64)], 0
    groups = (
        read_index(folder / split.index_file, ["hash", "doc", "length"], workers.map) for split in splits
    )
    for its_hashes, docs, lengths in chain.from_iterable(groups):
        ends = passed + np.cumsum(lengths)
        points = lengths if is_small else np.diff(places.searchsorted(np.r_[passed, ends]))
        chosen, passed = (points > 0) & (docs != PADDING), int(ends[-1])
        hashes.append(its_hashes[chosen])
        weights.append(points[chosen])
    return np.concatenate(hashes), np.concatenate(weights)


def _count_documents(
    folder: Path, manifest: Manifest, sought: Hashes, sieve: NDArray[np.bool_], workers: Workers
) -> NDArray[np.int64]:
    """How many of the dataset's documents have each of these hashes."""
    counts = np.zeros(len(sought), np.int64)
    for split in manifest.sides.values():
        highest = PADDING
        for hashes, docs in read_index(folder / split.index_file, ["hash", "doc"], workers.map):
            # Documents are numbered as they first appear, so a later piece of one sets no new record.
            before = np.maximum.accumulate(np.r_[highest, docs])
            highest = before[-1]
            hashes = hashes[(docs > before[:-1]) & sieve[hashes & np.uint64(len(sieve) - 1)]]
            at = sought.searchsorted(hashes).clip(max=len(sought) - 1)
            np.add.at(counts, at[sought[at] == hashes], 1)
    return counts
