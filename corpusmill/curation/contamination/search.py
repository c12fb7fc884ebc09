"""Searching a batch of documents for the strings of an index. Every match is confirmed letter by letter.

A match is grown into its passage: as far as a long string agrees, or over the short strings around an anchor.
"""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy import uint64 as u64

from corpusmill.arrow import Bytes, Positions, string_buffers
from corpusmill.curation.contamination.index import (
    BenchmarkIndex,
    Hashes,
    Runs,
    hash_run,
    opening_slot,
    position_of,
    same_run,
    scale,
    seed_bits,
)
from corpusmill.curation.contamination.items import NEIGHBOURS, Evidence, Lengths
from corpusmill.curation.letters import POINT, Words, fold_words, last_at_most
from corpusmill.native.intrinsics import LANES, bytes_below, prefetch, trailing_zeros
from corpusmill.native.jit import inline, kernel, step

_ZERO, _NINE = b"09"
_SEEDS_AT_ONCE = 64  # Their words of the filter are on the way from memory while the rest are hashed.


@inline
def _extend_run(words: Words, doc: int, at: int, runs: Runs, string: int, position: int) -> tuple[int, int]:
    """The bounds of the letters around `at` that equal those around a position in a string."""
    shift, start, end = position - at, at, at
    low = max(words.bounds[doc], runs.bounds[string] - shift)
    high = min(words.bounds[doc + 1], runs.bounds[string + 1] - shift)
    while start > low and words.data[start - 1] == runs.letters[start - 1 + shift]:
        start -= 1
    while end < high and words.data[end] == runs.letters[end + shift]:
        end += 1
    return start, end


@inline
def _is_within_number(words: Words, at: int) -> bool:
    """As after the 7 of 7.5 or 7,000."""
    if words.breaks[at] != POINT:
        return False
    return bool(_ZERO <= words.data[at - 1] <= _NINE and _ZERO <= words.data[at] <= _NINE)


@inline
def _counts(evidence: Evidence, string: int) -> bool:
    """Metadata does not, though it may equal a choice, as the number of the right answer can."""
    return bool(evidence.letters[string] or evidence.points[string])


@inline
def _longest_at(
    words: Words, doc: int, edge: int, way: int, runs: Runs, evidence: Evidence, first: int, unused: int
) -> tuple[int, int]:
    """The longest unused string, and its size, that reaches from this word break to another."""
    best, best_size = -1, 0
    while unused:
        string = first + trailing_zeros(unused)
        unused &= unused - 1
        size = runs.bounds[string + 1] - runs.bounds[string]
        other = edge + way * size
        if (
            (size > best_size or (size == best_size and _counts(evidence, string)))
            and words.bounds[doc] <= other <= words.bounds[doc + 1]
            and words.breaks[other]
            and same_run(words.data, min(edge, other), runs.letters, runs.bounds[string], size)
        ):
            best, best_size = string, size
    return best, best_size


@step
def _gather_item(
    words: Words, doc: int, at: int, anchor: int, runs: Runs, lengths: Lengths, evidence: Evidence
) -> tuple[int, int]:
    """The bounds of the passage in which an anchor's item stands, or twice the same place if it does not.

    The item's other strings may follow or precede in any order, with labels between them. Each counts
    once. Metadata counts for nothing, but bridges a gap.
    """
    first, unused = max(anchor - NEIGHBOURS, evidence.item[anchor]), 0
    for string in range(first, min(anchor + NEIGHBOURS + 1, len(evidence.item))):
        unused |= (evidence.item[string] == evidence.item[anchor] and string != anchor) << (string - first)
    start = at
    end = anchor_end = at + runs.bounds[anchor + 1] - runs.bounds[anchor]
    letters, points = evidence.letters[anchor], evidence.points[anchor]
    for way in (1, -1):
        edge, gap = end if way > 0 else start, 0
        while unused and gap <= lengths.shortest and words.bounds[doc] <= edge <= words.bounds[doc + 1]:
            string, size = _longest_at(
                words, doc, edge, way, runs, evidence, first, unused if words.breaks[edge] else 0
            )
            if not size:
                edge, gap = edge + way, gap + 1
                continue
            edge, gap, unused = edge + way * size, 0, unused ^ 1 << (string - first)
            if _counts(evidence, string):
                letters, points = letters + evidence.letters[string], points + evidence.points[string]
                start, end = min(start, edge), max(end, edge)
    if end == anchor_end and _is_within_number(words, end):  # In a CSV line, the next string would follow.
        return at, at
    return (start, end) if letters >= lengths.overlap or 0 < evidence.needed[anchor] <= points else (at, at)


class Matches(NamedTuple):
    first: Positions  # For each document, its earliest long string, or else its earliest anchor, or -1.
    # Every distinct pair of a document and a string that it holds, by document.
    documents: Positions
    strings: Positions
    passages: Positions  # Of each pair, the start and the end among the batch's letters.


class _Search(NamedTuple):
    runs: Runs
    lengths: Lengths
    evidence: Evidence
    found: Positions  # A row for each pair: document, string, start and end.
    last_holder: Positions  # For each string, the last document that held it, counted from 1.


def find_matches(index: BenchmarkIndex, words: Words) -> Matches:
    first, room = np.full(len(words.bounds) - 1, -1, np.int64), 1 << 16
    while True:
        found, last_holder = np.empty((room, 4), np.int64), np.zeros(len(index.item), np.int64)
        search = _Search(index.runs, index.lengths, index.evidence, found, last_holder)
        count = _search(words, search, np.empty(_SEEDS_AT_ONCE, u64))
        if count <= room:
            break
        room = count
    documents, strings, passages = found[:count, 0], found[:count, 1], found[:count, 2:]
    starts = np.flatnonzero(np.diff(documents, prepend=-1))
    first[documents[starts]] = strings[starts]
    return Matches(first, documents, strings, passages)


def find_passage(index: BenchmarkIndex, text: str) -> tuple[int, int] | None:
    """The start and end, in characters, of the passage by which a text matches first."""

    def fold(end: int) -> Words:
        return fold_words(*string_buffers(pa.array([text[:end]], pa.large_string())))

    words = fold(len(text))
    if not len(passages := find_matches(index, words).passages):
        return None
    (first, last), ends = passages[0], range(len(text) + 1)
    start = bisect_left(ends, first + 1, key=lambda end: fold(end).bounds[1]) - 1
    end = bisect_left(ends, last, key=lambda end: fold(end).bounds[1])
    while end < len(text) and not np.array_equal(fold(end).data[:last], words.data[:last]):
        end += 1  # The last letter is decomposed.
    return start, end


@inline
def _has_seed(runs: Runs, hashed: u64) -> bool:
    return bool(runs.seeds[scale(hashed, len(runs.seeds))] & seed_bits(hashed) == seed_bits(hashed))


@inline
def _has_neighbour(data: Bytes, seed_at: int, start: int, end: int, runs: Runs, lengths: Lengths) -> bool:
    """A run also holds the seed half a stride before or after this one. Few chance hits pass this test."""
    reach = (lengths.stride - 1) // 2
    for at in (seed_at - reach, seed_at + reach):
        if start <= at <= end - lengths.seed and _has_seed(runs, hash_run(data, at, lengths.seed)):
            return True
    return False


@step
def _look_up(words: Words, doc: int, at: int, size: int, search: _Search, count: int) -> int:
    """Note the strings that match by this run. Those past the room for them are only counted."""
    runs, lengths, evidence, found, last_holder = search
    hashed = hash_run(words.data, at, size)
    place = scale(hashed, len(runs.directory) - 1)
    for k in range(runs.directory[place], runs.directory[place + u64(1)]):
        if runs.entries[k] >> u64(32) != hashed >> u64(32):
            continue
        position = position_of(runs.entries[k])
        string = last_at_most(runs.bounds, position)
        if last_holder[string] == doc + 1 or min(runs.bounds[string + 1] - position, lengths.overlap) != size:
            continue
        if not same_run(words.data, at, runs.letters, position, size):
            continue
        if size == lengths.overlap:
            start, end = _extend_run(words, doc, at, runs, string, position)
        else:
            start, end = _gather_item(words, doc, at, string, runs, lengths, evidence)
        if start < end:
            last_holder[string] = doc + 1
            if count < len(found):
                found[count, 0], found[count, 1], found[count, 2], found[count, 3] = doc, string, start, end
            count += 1
    return count


@inline
def _search_runs(words: Words, doc: int, search: _Search, hashes: Hashes, count: int) -> int:
    data, runs, lengths = words.data, search.runs, search.lengths
    start, end, stride = words.bounds[doc], words.bounds[doc + 1], lengths.stride
    for first in range(start, end - lengths.seed + 1, stride * _SEEDS_AT_ONCE):
        seeds = min((end - lengths.seed - first) // stride + 1, _SEEDS_AT_ONCE)
        for k in range(seeds):
            hashes[k] = hash_run(data, first + k * stride, lengths.seed)
            prefetch(runs.seeds, scale(hashes[k], len(runs.seeds)))
        for k in range(seeds):
            seed_at = first + k * stride
            if _has_seed(runs, hashes[k]) and _has_neighbour(data, seed_at, start, end, runs, lengths):
                for at in range(max(seed_at - stride + 1, start), min(seed_at, end - lengths.overlap) + 1):
                    count = _look_up(words, doc, at, lengths.overlap, search, count)
    return count


@inline
def _breaks_among(words: Words, at: int, end: int) -> int:
    """A bit for each word break in the 64 places from `at` that lie before `end`."""
    breaks: int = ~bytes_below(words.breaks, at, POINT)
    return breaks if end - at >= LANES else breaks & (1 << (end - at)) - 1


@inline
def _try_sizes(words: Words, doc: int, at: int, search: _Search, count: int) -> int:
    """Look up each run from here to a word's end that is as long as an anchor with its opening."""
    runs, lengths = search.runs, search.lengths
    sizes = np.int64(runs.sizes[opening_slot(runs, lengths, words.data, at)])
    limit = min(at + lengths.overlap, words.bounds[doc + 1] + 1)
    for ahead in range(at, limit, LANES):
        ends = sizes & _breaks_among(words, ahead, limit)
        while ends:
            size = ahead - at + trailing_zeros(ends)
            ends &= ends - 1
            if size and _has_seed(runs, hash_run(words.data, at, size)):
                count = _look_up(words, doc, at, size, search, count)
    return count


@inline
def _search_anchors(words: Words, doc: int, search: _Search, count: int) -> int:
    """Words are sifted without a branch first, since few of them open an anchor."""
    runs, lengths, end = search.runs, search.lengths, words.bounds[doc + 1]
    for block in range(words.bounds[doc], end, LANES):
        starts, openings = _breaks_among(words, block, end), 0
        while starts:
            bit = trailing_zeros(starts)
            openings |= (runs.sizes[opening_slot(runs, lengths, words.data, block + bit)] != 0) << bit
            starts &= starts - 1
        while openings:
            count = _try_sizes(words, doc, block + trailing_zeros(openings), search, count)
            openings &= openings - 1
    return count


@kernel
def _search(words: Words, search: _Search, hashes: Hashes) -> int:
    count = 0
    for doc in range(len(words.bounds) - 1):
        count = _search_runs(words, doc, search, hashes, count)
        if len(search.runs.sizes):
            count = _search_anchors(words, doc, search, count)
    return count
