"""An external shuffle: writing segments in another order than they are read in, without random reads.

The token file is divided into buckets that fit in memory. The first pass reads the input in groups
and appends their segments to the buckets where they belong. The second sorts each bucket in place.
So every token is read and written twice, in long runs, and no extra disk is needed.

A sort in place cannot be begun again. So on a cluster, where a worker may die, the first pass has a file of its own.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill.arrow import bounds_of
from corpusmill.assemble.order import Integers, Layout, Numbers, Read, Source, downcast
from corpusmill.native.slices import copy_runs
from corpusmill.store.checksums import RANGE_BYTES, read_array
from corpusmill.store.manifest import Array
from corpusmill.store.tables import PADDING
from corpusmill.store.writer import ArrayFile, ArrayWriter, Range, TokenFileWriter, draft_file
from corpusmill.workers.threads import Workers

_SLICE = 1 << 17
BUCKET_TOKENS = (1 << 22, 1 << 26)  # The least and the most.
_WRITE_TOKENS = 1 << 17  # Until buckets are at their largest, a group gives each about so much.


def bucket_tokens(total: int) -> int:
    """How large buckets and groups should be, for output of so many tokens."""
    return int(np.clip(np.sqrt(total * float(_WRITE_TOKENS)), *BUCKET_TOKENS))


def write_in_two_passes(
    source: Source, layouts: Sequence[Layout], writers: Sequence[TokenFileWriter], workers: Workers
) -> None:
    """Copy the ids, and then any mask, with a layout for each writer."""
    size, groups = source.group(layouts)
    for layout, its_groups in zip(layouts, groups, strict=True):
        its_groups[layout.numbers == PADDING] = 0  # Group 0 is never read.
    count = 1 + max(int(its.max(initial=0)) for its in groups)
    plans = [_Buckets(layout, its, count, size) for layout, its in zip(layouts, groups, strict=True)]
    for array in writers[0].arrays:
        targets = [writer.arrays[array] for writer in writers]
        with ExitStack() as stack:
            scratch = [target.file for target in targets]
            if workers.is_cluster:
                scratch = [
                    stack.enter_context(draft_file(its.path.parent, its.dtype, 0, its.syncs))
                    for its in scratch
                ]
            _first_pass(source, array, plans, scratch, workers)
            for plan, its_scratch, target in zip(plans, scratch, targets, strict=True):
                _second_pass(plan, its_scratch, target, workers)


class _Group(NamedTuple):
    """What a group adds to the buckets of each file."""

    read: Read
    cuts: list[Numbers]  # The bounds of each bucket's share in the group's values.
    positions: list[Numbers]  # Where each share goes.


def _first_pass(
    source: Source, array: Array, plans: list["_Buckets"], scratch: list[ArrayFile], workers: Workers
) -> None:
    def locate(group: int) -> tuple[Read, list[Numbers]]:
        members = [(plan, plan.members(group)) for plan in plans]
        read = source.locate([plan.layout.take(its) for plan, its in members])
        return read, [plan.cuts(its) for plan, its in members]

    def placed(groups: list[int]) -> Iterator[_Group]:
        filled_to = [plan.positions[:-1] for plan in plans]
        for read, cuts in workers.map(locate, groups):
            yield _Group(read, cuts, filled_to)
            filled_to = [at + np.diff(its) for at, its in zip(filled_to, cuts, strict=True)]

    tokens = np.sum([plan.group_tokens for plan in plans], axis=0)
    groups = placed((1 + np.flatnonzero(tokens[1:])).tolist())
    list(workers.spread(partial(_scatter, array, scratch), groups, shared=scratch[0].path.parent))


def _scatter(array: Array, files: list[ArrayFile], group: _Group) -> None:
    for file, values, cuts, positions in zip(files, group.read(array), *group[1:], strict=True):
        file.write(
            (int(positions[at]), values[cuts[at] : cuts[at + 1]]) for at in np.flatnonzero(np.diff(cuts))
        )


class _Bucket(NamedTuple):
    position: int
    groups: NDArray[Any]  # Of its segments, in their final order.
    lengths: Integers


def _second_pass(plan: "_Buckets", scratch: ArrayFile, target: ArrayWriter, workers: Workers) -> None:
    sort = partial(_sort, scratch, target.file)
    sorted_buckets = workers.spread(sort, plan.buckets(), shared=target.path.parent)
    for ranges, (first, stop) in zip(sorted_buckets, pairwise(plan.positions.tolist()), strict=True):
        target.ranges += ranges
        target.start_sync(first, stop)


def _sort(scratch: ArrayFile, file: ArrayFile, bucket: _Bucket) -> list[Range]:
    first, groups, lengths = bucket.position, bucket.groups, bucket.lengths.astype(np.int64)
    bounds = bounds_of(lengths)
    arrival = np.argsort(groups, kind="stable")[np.count_nonzero(groups == 0) :]
    starts = bounds_of(lengths[arrival])
    scattered = read_array(scratch.path, file.dtype, first * file.dtype.itemsize, starts[-1])
    if len(scattered) < starts[-1]:
        raise OSError(f"{scratch.path}: this scratch file was cut short. Run again.")
    tokens = np.empty(bounds[-1], file.dtype)
    if len(scattered) < len(tokens):
        tokens.fill(file.pad)
    copy_runs(tokens, bounds[arrival], scattered, starts[:-1], lengths[arrival])
    step = RANGE_BYTES // file.dtype.itemsize
    return [file.write_range(first + at, tokens[at : at + step]) for at in range(0, len(tokens), step)]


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

    def __init__(self, layout: Layout, groups: NDArray[Any], count: int, size: int) -> None:
        self.layout, self._groups = layout, groups
        bounds = bounds_of(layout.lengths)
        self._firsts = divide(bounds, size)  # The first segment of each bucket, and the end.
        self.positions = bounds[self._firsts]
        del bounds
        self.group_tokens = sum_by_group(groups, layout.lengths, count)
        self._group_bounds = bounds_of(sum_by_group(groups, np.broadcast_to(1, len(groups)), count))
        self._by_group = downcast(np.argsort(groups, kind="stable"))

    def members(self, group: int) -> Integers:
        return self._by_group[self._group_bounds[group] : self._group_bounds[group + 1]]

    def cuts(self, members: Integers) -> Numbers:
        return bounds_of(self.layout.lengths[members])[members.searchsorted(self._firsts)]

    def buckets(self) -> Iterator[_Bucket]:
        for position, (low, high) in zip(self.positions.tolist(), pairwise(self._firsts), strict=False):
            yield _Bucket(position, self._groups[low:high], self.layout.lengths[low:high])
