"""Writing segments in an order other than the one they were read in, without random reads.

The token file is divided into buckets that fit in memory. The first pass reads the pages in groups
and appends their segments to the buckets where they belong. The second sorts each bucket in place.
So every token is read and written twice, in long runs, and no extra disk is needed.
"""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill.native.runs import copy_runs
from corpusmill.packing.segments import Segments, frame
from corpusmill.store.checksums import BLOCK_BYTES, read_array
from corpusmill.store.manifest import SpecialIds
from corpusmill.store.parts import Page
from corpusmill.store.tables import PADDING
from corpusmill.store.writer import TokenFileWriter
from corpusmill.workers.threads import Workers

Numbers = NDArray[np.int64]
_BUCKET_TOKENS = (1 << 22, 1 << 26)  # The least and the most.
_WRITE_TOKENS = 1 << 19  # The first pass gathers enough groups to give each bucket about so much at a time.


@dataclass(frozen=True)
class _Route:
    """How one side's segments reach their places."""

    writer: TokenFileWriter
    segments: Segments
    buckets: Numbers  # The first segment of each bucket, and the end.
    interim: Numbers  # The position of each segment between the passes.
    by_group: Numbers  # The segments, ordered by the group of their page.
    groups: Numbers  # Where each group begins in `by_group`.


class _Piece(NamedTuple):
    """What one group of pages adds to one bucket."""

    position: int
    tokens: NDArray[Any]


def write_reordered(
    sides: list[tuple[TokenFileWriter, Segments]], pages: list[Page], specials: SpecialIds, workers: Workers
) -> None:
    page_starts = _starts(np.array([page.tokens for page in pages], np.int64))
    size = int(np.clip(np.sqrt(page_starts[-1] * float(_WRITE_TOKENS)) / 2, *_BUCKET_TOKENS))
    groups = _divide(page_starts, size)
    routes = [_route(writer, segments, groups, size) for writer, segments in sides if len(segments)]

    def scatter(group: int) -> dict[tuple[int, int], _Piece]:
        """The group's pieces, by the number of their route and of their bucket."""
        first, stop = groups[group], groups[group + 1]
        ids, pieces = np.concatenate([page.read_ids() for page in pages[first:stop]]), {}
        for number, route in enumerate(routes):
            members = route.by_group[route.groups[group] : route.groups[group + 1]]
            segments = np.take(route.segments, members)
            starts = segments["start"] + page_starts[segments["page"]] - page_starts[first]
            tokens, bounds = frame(ids, starts, segments, specials), _starts(segments["length"])
            for bucket, (low, high) in enumerate(pairwise(members.searchsorted(route.buckets).tolist())):
                if low < high:
                    position = int(route.interim[members[low]])
                    pieces[number, bucket] = _Piece(position, tokens[bounds[low] : bounds[high]])
        return pieces

    def append(held: list[dict[tuple[int, int], _Piece]], bucket: tuple[int, int]) -> None:
        pieces = [its[bucket] for its in held if bucket in its]  # Neighbouring groups' pieces are neighbours.
        tokens = np.concatenate([piece.tokens for piece in pieces])
        routes[bucket[0]].writer.write_scratch(pieces[0].position, tokens)

    count = len(groups) - 1
    at_once = max(workers.depth, -(-count * _WRITE_TOKENS // size))
    for first in range(0, count, at_once):
        held = workers.gather(scatter, range(first, min(first + at_once, count)))
        workers.gather(partial(append, held), sorted({bucket for pieces in held for bucket in pieces}))
        del held
    for route in routes:
        workers.gather(partial(_sort_bucket, route, specials), pairwise(route.buckets.tolist()))


def _starts(lengths: Numbers) -> Numbers:
    """Where each length begins when they are laid end to end, and the end."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=starts[1:])
    return starts


def _divide(starts: Numbers, size: int) -> Numbers:
    """Cut items into consecutive runs of about `size`: the first item of each, and the end."""
    return np.unique(np.append(starts[:-1].searchsorted(np.arange(0, starts[-1], size)), len(starts) - 1))


def _route(writer: TokenFileWriter, segments: Segments, groups: Numbers, size: int) -> _Route:
    lengths = segments["length"]
    interim = _starts(lengths)
    buckets = _divide(interim, size)
    # Counted from 1, with padding in group 0. A narrow type makes the sorts radix sorts.
    group_of_page = np.append(np.repeat(np.arange(1, len(groups)), np.diff(groups)), 0)
    group = group_of_page.astype(np.min_scalar_type(len(groups)))[segments["page"]]
    for low, high in pairwise(buckets.tolist()):
        order = low + np.argsort(group[low:high], kind="stable")
        interim[order] = interim[low] + _starts(lengths[order])[:-1]
    ends = np.cumsum(np.bincount(group, minlength=len(groups)))
    return _Route(writer, segments, buckets, interim, np.argsort(group, kind="stable"), ends)


def _sort_bucket(route: _Route, specials: SpecialIds, bucket: tuple[int, int]) -> None:
    writer, segments, interim = route.writer, route.segments[slice(*bucket)], route.interim[slice(*bucket)]
    first, bounds = int(interim.min()), _starts(segments["length"])
    scattered = read_array(writer.path, writer.dtype, first * writer.dtype.itemsize, int(bounds[-1]))
    tokens = np.full(bounds[-1], specials.pad or 0, writer.dtype)
    real = segments["doc"] != PADDING
    copy_runs(tokens, bounds[:-1][real], scattered, interim[real] - first, segments["length"][real])
    step = BLOCK_BYTES // writer.dtype.itemsize
    for at in range(0, len(tokens), step):
        writer.write_block(first + at, tokens[at : at + step])
