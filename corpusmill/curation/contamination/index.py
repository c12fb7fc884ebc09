"""The index of benchmarks' strings, as character n-grams that are called runs. It takes about 12 bytes a letter.

A run is `overlap` letters in a row, or the whole of an anchor: a shorter string from which the rest of
its item is looked for. An entry stands for one run: half of a hash, and below it the run's position in
the benchmarks' letters.

Few places in a document are looked up. Every long run holds a seed, a shorter run that starts at a
multiple of `stride` in the document. So only those seeds are tried, in a Bloom filter of all that the
benchmarks have: at the default overlap, one place in 37. Anchors are tried where a word starts. Their
opening gives the sizes to try, and they are hashed whole, so it costs nothing if many open alike.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from numpy import uint64 as u64
from numpy.typing import NDArray

from corpusmill.arrow import Bytes, Positions, binary_array, distinct, string_buffers
from corpusmill.curation.contamination.items import (
    TEMPLATE_ITEMS,
    Evidence,
    Lengths,
    Plan,
    String,
    choose_lengths,
    plan_search,
)
from corpusmill.curation.letters import fold_words, last_at_most, mix
from corpusmill.errors import SettingsError
from corpusmill.native.intrinsics import load64
from corpusmill.native.jit import inline, kernel
from corpusmill.native.slices import P1

Hashes = NDArray[np.uint64]
_MOST_LETTERS = 2**32 - 1
# What is known of the run that starts at a letter.
_UNSEEN, _SEARCHED, _TEMPLATE, _LEFT_OUT = range(4)


class Runs(NamedTuple):
    letters: Bytes  # Of all strings.
    bounds: Positions  # Of each string in them.
    entries: Hashes  # Sorted.
    directory: NDArray[np.uint32]  # Where the entries of each range of hashes start.
    seeds: Hashes  # The Bloom filter, of seeds and anchors.
    sizes: Hashes  # By the hash of an opening, a bit for each size, modulo 64, of an anchor that has it.


@inline
def _last_word(letters: Bytes, at: int, size: int) -> u64:
    """The one to eight letters that are left of a run after its whole words."""
    whole = (size - 1) & ~7
    return u64(load64(letters, at + whole)) << u64(64 - 8 * (size - whole))


@inline
def hash_run(letters: Bytes, at: int, size: int) -> u64:
    state = u64(size)
    for k in range((size - 1) >> 3):
        state = (state ^ state >> u64(32) ^ u64(load64(letters, at + 8 * k))) * P1
    last = _last_word(letters, at, size)
    return mix((state ^ state >> u64(32) ^ mix(last)) * P1)


@inline
def same_run(one: Bytes, at: int, other: Bytes, other_at: int, size: int) -> bool:
    for k in range((size - 1) >> 3):
        if load64(one, at + 8 * k) != load64(other, other_at + 8 * k):
            return False
    return bool(_last_word(one, at, size) == _last_word(other, other_at, size))


@inline
def position_of(entry: u64) -> int:
    return int(np.int64(entry & u64(0xFFFFFFFF)))


@inline
def scale(hashed: u64, size: int) -> u64:
    """A hash's high half as an index below `size`. Order is kept."""
    return (hashed >> u64(32)) * u64(size) >> u64(32)


@inline
def seed_bits(hashed: u64) -> u64:
    """A seed's four bits in its word of the filter."""
    bits = u64(0)
    for k in range(4):
        bits |= u64(1) << (hashed >> u64(6 * k) & u64(63))
    return bits


@inline
def opening_slot(runs: Runs, lengths: Lengths, letters: Bytes, at: int) -> u64:
    opening = u64(load64(letters, at)) << u64(64 - 8 * lengths.opening)
    return scale((opening ^ opening >> u64(32)) * P1, len(runs.sizes))


@dataclass(frozen=True)
class BenchmarkIndex:
    """Strings are numbered in the order in which they were given. The arrays have a row for each."""

    benchmark: NDArray[np.int64]
    item: NDArray[np.int64]
    field: NDArray[np.int64]  # An index into `fields`.
    searched: NDArray[np.bool_]  # Whether it can be found, alone or with the rest of its item.
    original: Positions  # The string that is searched for in its place: itself, unless it is a duplicate.
    fields: tuple[str, ...]
    fingerprint: str  # Indexes with the same one find the same string numbers in any text.
    lengths: Lengths
    runs: Runs
    evidence: Evidence

    def count_items(self, strings: NDArray[np.bool_]) -> dict[int, int]:
        """For each benchmark, how many of its items have a string among those marked."""
        return {
            benchmark: len(distinct(self.item[strings & (self.benchmark == benchmark)]))
            for benchmark in np.unique(self.benchmark).tolist()
        }

    def count_unsearched_items(self) -> dict[int, int]:
        """For each benchmark, how many of its items have no string that could be found."""
        searched = self.count_items(self.searched)
        return {key: n - searched[key] for key, n in self.count_items(np.ones_like(self.searched)).items()}


def build_index(strings: Iterable[tuple[int, int, str, str]], overlap: int = 60) -> BenchmarkIndex:
    """Index each (benchmark, item, field, string). Those of one item must follow each other."""
    if overlap < 1:
        raise ValueError(f"The overlap must be at least 1, not {overlap}.")
    given, fields = list(strings), dict[str, int]()
    rows = [(benchmark, item, fields.setdefault(field, len(fields))) for benchmark, item, field, _ in given]
    benchmarks, items, field_numbers = np.array(rows, np.int64).reshape(-1, 3).T.copy()
    # JSON can hold half a surrogate pair, which is no letter.
    texts = pa.array((text.encode(errors="ignore") for *_, text in given), pa.large_binary())
    letters, bounds = fold_words(*string_buffers(texts))[:2]
    del rows, texts
    if bounds[-1] > _MOST_LETTERS:
        raise SettingsError(
            f"The benchmarks have {bounds[-1]:,} letters, and {_MOST_LETTERS:,} is the most that can be "
            "searched for. Give --decontaminate only their test files, or one field as PATH::FIELD."
        )

    lengths, folded = choose_lengths(overlap), binary_array(letters, bounds).to_pylist()
    plan = plan_search([String(number, *row, folded[number]) for number, row in enumerate(given)], lengths)
    del given, folded
    runs, searched = _index_runs(letters, bounds, plan, lengths)
    digest = xxhash.xxh3_128(f"{overlap} {len(items)}".encode())
    for array in (bounds, letters, plan.listed, plan.owners, plan.original, *plan.evidence):
        digest.update(array.data)
    return BenchmarkIndex(
        benchmark=benchmarks,
        item=items,
        field=field_numbers,
        searched=searched[plan.original],
        original=plan.original,
        fields=tuple(fields),
        fingerprint=digest.hexdigest(),
        lengths=lengths,
        runs=runs,
        evidence=plan.evidence,
    )


def _index_runs(
    letters: Bytes, bounds: Positions, plan: Plan, lengths: Lengths
) -> tuple[Runs, NDArray[np.bool_]]:
    sizes = np.diff(bounds)
    is_anchor = plan.listed & (sizes < lengths.overlap)
    long, anchors = sizes[plan.listed & ~is_anchor], int(is_anchor.sum())
    count = int((long - lengths.overlap + 1).sum()) + anchors
    seed_count = int((long - lengths.seed + 1).sum()) + anchors
    runs = Runs(
        letters,
        bounds,
        np.empty(count, u64),
        np.zeros(count // 4 + 2, np.uint32),
        np.zeros(seed_count // 4 + 1, u64),
        np.zeros(anchors and max(8 * anchors, 1024), u64),
    )
    _list_runs(runs, lengths, np.flatnonzero(plan.listed))
    runs.entries.sort()
    states, searched = np.zeros(len(letters), np.uint8), np.zeros(len(sizes), np.bool_)
    states[bounds[:-1][is_anchor]] = _SEARCHED
    _find_templates(runs, lengths, plan.owners, states, np.empty(TEMPLATE_ITEMS + 1, np.int64))
    _trim_templates(bounds, lengths, states, np.empty(sizes.max(initial=0) + 1, np.int64), searched)
    return runs._replace(entries=runs.entries[: _keep_searched(runs, states)]), searched


@kernel
def _list_runs(runs: Runs, lengths: Lengths, strings: Positions) -> None:
    count = 0
    for string in strings:
        start, end = runs.bounds[string], runs.bounds[string + 1]
        size = min(end - start, lengths.overlap)
        for at in range(start, end - size + 1):
            runs.entries[count] = hash_run(runs.letters, at, size) >> u64(32) << u64(32) | u64(at)
            count += 1
        seed = lengths.seed
        if size < lengths.overlap:
            seed = size
            runs.sizes[opening_slot(runs, lengths, runs.letters, start)] |= u64(1) << u64(size % 64)
        for at in range(start, end - seed + 1):
            hashed = hash_run(runs.letters, at, seed)
            runs.seeds[scale(hashed, len(runs.seeds))] |= seed_bits(hashed)


@inline
def _mark_equal_runs(
    runs: Runs, lengths: Lengths, owners: Positions, states: Bytes, sharers: Positions, first: int, end: int
) -> None:
    """Mark the runs among `entries[first:end]` that equal the first. Of those in one string, one is enough."""
    model, size, shared_by = position_of(runs.entries[first]), lengths.overlap, 0
    for marking in range(2):  # Count the items, then mark.
        previous = -1
        for k in range(first, end):
            at = position_of(runs.entries[k])
            if not same_run(runs.letters, model, runs.letters, min(at, len(runs.letters) - 8 - size), size):
                continue
            string = last_at_most(runs.bounds, at)
            if runs.bounds[string + 1] - at < size:  # An anchor.
                continue
            if marking:
                own = _SEARCHED if string != previous else _LEFT_OUT
                states[at], previous = _TEMPLATE if shared_by > TEMPLATE_ITEMS else own, string
                continue
            sharers[shared_by], known = owners[string], 0
            while sharers[known] != owners[string]:
                known += 1
            shared_by += known == shared_by
            if shared_by > TEMPLATE_ITEMS:
                break


@kernel
def _find_templates(
    runs: Runs, lengths: Lengths, owners: Positions, states: Bytes, sharers: Positions
) -> None:
    entries, start = runs.entries, 0
    for end in range(1, len(entries) + 1):
        if end < len(entries) and entries[end] >> u64(32) == entries[start] >> u64(32):
            continue
        if end - start == 1:
            states[position_of(entries[start])] = _SEARCHED
        else:
            for k in range(start, end):
                if states[position_of(entries[k])] == _UNSEEN:
                    _mark_equal_runs(runs, lengths, owners, states, sharers, k, end)
        start = end


@kernel
def _trim_templates(
    bounds: Positions, lengths: Lengths, states: Bytes, own: Positions, searched: NDArray[np.bool_]
) -> None:
    """Leave out runs that are more than half template, unless their string has none better.

    The end of a template and an item's first letter make a run that few items share. Yet between them,
    such runs would match nearly every document that holds the template.
    """
    for string in range(len(searched)):
        start, size = bounds[string], bounds[string + 1] - bounds[string]
        own[0] = template_end = 0
        for k in range(size):  # own[k] counts the letters before k that lie in no template.
            if states[start + k] == _TEMPLATE:
                template_end = k + lengths.overlap
            own[k + 1] = own[k] + (k >= template_end)
        most = 0
        for k in range(size):
            if states[start + k] == _SEARCHED:
                searched[string] = True
                most = max(most, own[min(k + lengths.overlap, size)] - own[k])
        for k in range(size - lengths.overlap + 1):
            if own[k + lengths.overlap] - own[k] < min(most, lengths.overlap // 2):
                states[start + k] = _LEFT_OUT


@kernel
def _keep_searched(runs: Runs, states: Bytes) -> int:
    """Move the entries that are searched for to the front, and fill the directory."""
    count = 0
    for k in range(len(runs.entries)):
        entry = runs.entries[k]
        if states[position_of(entry)] == _SEARCHED:
            runs.entries[count] = entry
            runs.directory[scale(entry, len(runs.directory) - 1) + u64(1)] += 1
            count += 1
    for k in range(1, len(runs.directory)):
        runs.directory[k] += runs.directory[k - 1]
    return count
