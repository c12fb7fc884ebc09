"""Writing segments in an order other than the one they were read in, without random reads.

The token file is divided into buckets that fit in memory. The first pass reads the input in groups
and appends their segments to the buckets where they belong. The second sorts each bucket in place.
So every token is read and written twice, in long runs, and no extra disk is needed.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill.arrow import bounds_of
from corpusmill.native.runs import copy_runs
from corpusmill.packing.segments import Numbers, Segments, frame
from corpusmill.store.checksums import RANGE_BYTES, read_array
from corpusmill.store.manifest import SpecialIds
from corpusmill.store.parts import Page
from corpusmill.store.writer import ArrayWriter
from corpusmill.workers.threads import Workers

Ids = NDArray[Any]
# Given a group and the numbers of its segments in each destination, gives those segments' tokens end to end.
ReadGroup = Callable[[int, list[Numbers]], list[Ids]]
_SLICE = 1 << 17
_BUCKET_TOKENS = (1 << 22, 1 << 26)  # The least and the most.
_WRITE_TOKENS = 1 << 19  # The first pass gathers enough groups to give each bucket about so much at a time.


class Scratch(NamedTuple):
    """A token file, and its segments in their final order."""

    writer: ArrayWriter
    lengths: NDArray[Any]
    groups: NDArray[Any]  # Where each is read from, counted from 1. Padding is in group 0.


def bucket_tokens(total: int) -> int:
    """How large buckets and groups should be, for output of so many tokens."""
    return int(np.clip(np.sqrt(total * float(_WRITE_TOKENS)) / 2, *_BUCKET_TOKENS))


def write_reordered(
    sides: Sequence[tuple[ArrayWriter, Segments]], pages: list[Page], specials: SpecialIds, workers: Workers
) -> None:
    """Write segments that lie in the pages of a source's parts."""
    page_starts = bounds_of(np.array([page.tokens for page in pages], np.int64))
    size = bucket_tokens(int(page_starts[-1]))
    firsts = _divide(page_starts, size)
    group_of_page = np.append(np.repeat(np.arange(1, len(firsts)), np.diff(firsts)), 0)
    group_of_page = group_of_page.astype(np.min_scalar_type(len(firsts)))

    def read(group: int, members: list[Numbers]) -> list[Ids]:
        first, stop = firsts[group - 1], firsts[group]
        ids, starts = (
            np.concatenate([page.read_ids() for page in pages[first:stop]]),
            page_starts - page_starts[first],
        )
        chosen = (np.take(segments, its) for (_, segments), its in zip(sides, members, strict=True))
        return [frame(ids, its["start"] + starts[its["page"]], its, specials) for its in chosen]

    destinations = [Scratch(writer, its["length"], group_of_page[its["page"]]) for writer, its in sides]
    write_in_two_passes(destinations, read, size, specials.pad, workers)


def write_in_two_passes(
    destinations: list[Scratch], read: ReadGroup, size: int, pad: int | None, workers: Workers
) -> None:
    """Groups should hold about `size` tokens at most, and have a narrow type, which NumPy sorts by radix."""
    count = 1 + max((int(each.groups.max(initial=0)) for each in destinations), default=0)
    routes = [_Route(each, count, size) for each in destinations]

    def scatter(group: int) -> dict[tuple[int, int], Ids]:
        """What the group adds to each bucket, by the number of its route and of the bucket."""
        members = [route.members(group) for route in routes]
        return {
            (number, bucket): piece
            for number, tokens in enumerate(read(group, members))
            for bucket, piece in routes[number].by_bucket(members[number], tokens).items()
        }

    def append(held: list[dict[tuple[int, int], Ids]], place: tuple[int, int]) -> None:
        for pieces in held:
            if place in pieces:
                routes[place[0]].append(place[1], pieces[place])

    tokens = sum((route.group_tokens for route in routes), np.zeros(count, np.int64))
    groups = 1 + np.flatnonzero(tokens[1:])
    at_once = max(workers.depth * size, int(tokens.sum()) // size * _WRITE_TOKENS)
    for low, high in pairwise(_divide(bounds_of(tokens[groups]), at_once).tolist()):
        held = workers.gather(scatter, groups[low:high].tolist())
        workers.gather(partial(append, held), sorted({place for pieces in held for place in pieces}))
        del held
    for route in routes:
        for first, stop in workers.map(partial(route.sort_bucket, pad), range(len(route.buckets) - 1)):
            route.writer.start_sync(first, stop)


def sum_by_group(groups: NDArray[Any], values: NDArray[Any], count: int) -> Numbers:
    """In slices, since `np.bincount` makes wide copies of both arrays."""
    sums = np.zeros(count)
    for first in range(0, len(groups), _SLICE):
        sums += np.bincount(groups[first : first + _SLICE], values[first : first + _SLICE], count)
    return sums.astype(np.int64)


def _divide(starts: Numbers, size: int) -> Numbers:
    """Cut items into consecutive runs of about `size`: the first item of each, and the end."""
    return np.unique(np.append(starts[:-1].searchsorted(np.arange(0, starts[-1], size)), len(starts) - 1))


class _Route:
    """How one file's segments reach their places. Between the passes, a bucket has them group by group."""

    def __init__(self, destination: Scratch, count: int, size: int) -> None:
        self.writer, self._lengths, self._groups = destination
        bounds = bounds_of(self._lengths)
        self.buckets = _divide(bounds, size)  # The first segment of each, and the end.
        self._positions = bounds[self.buckets]
        self._filled_to = self._positions.copy()
        del bounds
        self.group_tokens = sum_by_group(self._groups, self._lengths, count)
        ones = np.broadcast_to(1, len(self._groups))
        self._group_bounds = bounds_of(sum_by_group(self._groups, ones, count))
        self._by_group = np.argsort(self._groups, kind="stable")

    def members(self, group: int) -> Numbers:
        return self._by_group[self._group_bounds[group] : self._group_bounds[group + 1]]

    def by_bucket(self, members: Numbers, tokens: Ids) -> dict[int, Ids]:
        cuts = bounds_of(self._lengths[members])[members.searchsorted(self.buckets)]
        return {at: tokens[cuts[at] : cuts[at + 1]] for at in np.flatnonzero(np.diff(cuts)).tolist()}

    def append(self, bucket: int, tokens: Ids) -> None:
        self.writer.write_scratch(int(self._filled_to[bucket]), tokens)
        self._filled_to[bucket] += len(tokens)

    def sort_bucket(self, pad: int | None, bucket: int) -> tuple[int, int]:
        """Returns the positions between which the file is now final."""
        writer, (low, high) = self.writer, self.buckets[bucket : bucket + 2]
        first, stop = self._positions[bucket : bucket + 2].tolist()
        groups, lengths = self._groups[low:high], self._lengths[low:high].astype(np.int64)
        filled = int(self._filled_to[bucket]) - first
        scattered = read_array(writer.path, writer.dtype, first * writer.dtype.itemsize, filled)
        tokens = np.empty(stop - first, writer.dtype)
        if filled < len(tokens):
            tokens.fill(pad or 0)
        arrival = np.argsort(groups, kind="stable")[np.count_nonzero(groups == 0) :]
        places, lengths = bounds_of(lengths)[arrival], lengths[arrival]
        copy_runs(tokens, places, scattered, bounds_of(lengths)[:-1], lengths)
        step = RANGE_BYTES // writer.dtype.itemsize
        for at in range(0, len(tokens), step):
            writer.write_final(first + at, tokens[at : at + step])
        return first, stop
