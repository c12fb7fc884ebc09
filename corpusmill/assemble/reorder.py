"""An external shuffle: writing segments in another order than they are read in, without random reads.

The token file is divided into buckets that fit in memory. The first pass reads the input in groups
and appends their segments to the buckets where they belong. The second sorts each bucket in place.
So every token is read and written twice, in long runs, and no extra disk is needed.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill.arrow import bounds_of
from corpusmill.assemble.order import Layout, Numbers, Source
from corpusmill.native.slices import copy_runs
from corpusmill.store.checksums import RANGE_BYTES, read_array
from corpusmill.store.manifest import Array
from corpusmill.store.tables import PADDING
from corpusmill.store.writer import ArrayWriter, TokenFileWriter
from corpusmill.workers.threads import Workers

Ids = NDArray[Any]
_SLICE = 1 << 17
_BUCKET_TOKENS = (1 << 22, 1 << 26)  # The least and the most.
_WRITE_TOKENS = 1 << 19  # The first pass gathers enough groups to give each bucket about so much at a time.


def bucket_tokens(total: int) -> int:
    """How large buckets and groups should be, for output of so many tokens."""
    return int(np.clip(np.sqrt(total * float(_WRITE_TOKENS)) / 2, *_BUCKET_TOKENS))


def write_in_two_passes(
    source: Source, layouts: Sequence[Layout], writers: Sequence[TokenFileWriter], workers: Workers
) -> None:
    """Copy the ids, and then any mask, with a layout for each writer."""
    size, groups = source.group(layouts)
    for layout, its_groups in zip(layouts, groups, strict=True):
        its_groups[layout.numbers == PADDING] = 0  # Group 0 is never read.
    count = 1 + max(int(its.max(initial=0)) for its in groups)
    for array in writers[0].arrays:
        files = zip((writer.arrays[array] for writer in writers), layouts, groups, strict=True)
        _copy(source, array, [_Buckets(*file, count, size) for file in files], size, workers)


def _copy(source: Source, array: Array, targets: list["_Buckets"], size: int, workers: Workers) -> None:
    def scatter(group: int) -> dict[tuple[int, int], Ids]:
        """What the group adds to each bucket, by the number of its file and of the bucket."""
        members = [target.members(group) for target in targets]
        segments = [target.layout.take(its) for target, its in zip(targets, members, strict=True)]
        return {
            (number, bucket): piece
            for number, tokens in enumerate(source.read(segments, array))
            for bucket, piece in targets[number].by_bucket(members[number], tokens).items()
        }

    def append(held: list[dict[tuple[int, int], Ids]], place: tuple[int, int]) -> None:
        for pieces in held:
            if place in pieces:
                targets[place[0]].append(place[1], pieces[place])

    tokens = np.sum([target.group_tokens for target in targets], axis=0)
    groups = 1 + np.flatnonzero(tokens[1:])
    at_once = max(workers.depth * size, int(tokens.sum()) // size * _WRITE_TOKENS)
    for low, high in pairwise(divide(bounds_of(tokens[groups]), at_once).tolist()):
        held = workers.gather(scatter, groups[low:high].tolist())
        workers.gather(partial(append, held), sorted({place for pieces in held for place in pieces}))
        del held
    for target in targets:
        for first, stop in workers.map(target.sort_bucket, range(len(target.buckets) - 1)):
            target.writer.start_sync(first, stop)


def sum_by_group(groups: NDArray[Any], values: NDArray[Any], count: int) -> Numbers:
    """In slices, since `np.bincount` makes wide copies of both arrays."""
    sums = np.zeros(count)
    for first in range(0, len(groups), _SLICE):
        sums += np.bincount(groups[first : first + _SLICE], values[first : first + _SLICE], count)
    return sums.astype(np.int64)


def divide(starts: Numbers, size: int) -> Numbers:
    """Cut items into consecutive runs of about `size`: the first item of each, and the end."""
    return np.unique(np.append(starts[:-1].searchsorted(np.arange(0, starts[-1], size)), len(starts) - 1))


class _Buckets:
    """How one file's segments reach their places. Between the passes, a bucket has them group by group."""

    def __init__(
        self, writer: ArrayWriter, layout: Layout, groups: NDArray[Any], count: int, size: int
    ) -> None:
        self.writer, self.layout, self._lengths, self._groups = writer, layout, layout.lengths, groups
        bounds = bounds_of(self._lengths)
        self.buckets = divide(bounds, size)  # The first segment of each, and the end.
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

    def sort_bucket(self, bucket: int) -> tuple[int, int]:
        """Returns the positions between which the file is now final."""
        writer, (low, high) = self.writer, self.buckets[bucket : bucket + 2]
        first, stop = self._positions[bucket : bucket + 2].tolist()
        groups, lengths = self._groups[low:high], self._lengths[low:high].astype(np.int64)
        filled = int(self._filled_to[bucket]) - first
        scattered = read_array(writer.path, writer.dtype, first * writer.dtype.itemsize, filled)
        tokens = np.empty(stop - first, writer.dtype)
        if filled < len(tokens):
            tokens.fill(writer.pad)
        arrival = np.argsort(groups, kind="stable")[np.count_nonzero(groups == 0) :]
        places, lengths = bounds_of(lengths)[arrival], lengths[arrival]
        copy_runs(tokens, places, scattered, bounds_of(lengths)[:-1], lengths)
        step = RANGE_BYTES // writer.dtype.itemsize
        for at in range(0, len(tokens), step):
            writer.write_final(first + at, tokens[at : at + step])
        return first, stop
