"""Writing segments in an order other than the one they were read in, without random reads.

The token file is divided into buckets that fit in memory. The first pass reads the sheets in groups
and appends each group's segments to the buckets where they belong. The second sorts each bucket in
place. So every token is read and written twice, in long runs, and no extra disk is needed.
"""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from corpusmill.native.runs import copy_runs
from corpusmill.store.checksums import BLOCK_BYTES, read_array
from corpusmill.store.tables import PADDING
from corpusmill.store.writer import TokenFileWriter
from corpusmill.tasks.frame import frame
from corpusmill.tasks.jobs import Specials
from corpusmill.tasks.pack import Segments, Sheet
from corpusmill.tasks.pool import Team

Numbers = NDArray[np.int64]
_BUCKET_TOKENS = (1 << 22, 1 << 26)  # The least and the most; in between, a 256th of the source.


@dataclass(frozen=True)
class _Route:
    """How one side's segments reach their places."""

    writer: TokenFileWriter
    segments: Segments
    buckets: Numbers  # The first segment of each bucket, and the end.
    interim: Numbers  # Where each segment lies between the passes.
    by_group: Numbers  # The segments, ordered by their sheet's group,
    groups: Numbers  # and where each group begins among those.


def write_reordered(
    plans: list[tuple[TokenFileWriter, Segments]], sheets: list[Sheet], specials: Specials, team: Team
) -> None:
    sheet_starts = _starts(np.array([sheet.page.tokens for sheet in sheets], np.int64))
    size = int(np.clip(sheet_starts[-1] // 256, *_BUCKET_TOKENS))
    groups = _divide(sheet_starts, size)
    routes = [_route(writer, segments, groups, size) for writer, segments in plans if len(segments)]

    def scatter(group: int) -> None:
        first, stop = groups[group], groups[group + 1]
        ids = np.concatenate([sheet.page.read_ids() for sheet in sheets[first:stop]])
        for route in routes:
            members = route.by_group[route.groups[group] : route.groups[group + 1]]
            segments = np.take(route.segments, members)
            starts = segments["start"] + sheet_starts[segments["sheet"]] - sheet_starts[first]
            tokens, bounds = frame(ids, starts, segments, specials), _starts(segments["length"])
            for low, high in pairwise(np.unique(members.searchsorted(route.buckets)).tolist()):
                route.writer.write_scratch(
                    int(route.interim[members[low]]), tokens[bounds[low] : bounds[high]]
                )

    team.gather(scatter, range(len(groups) - 1))
    for route in routes:
        team.gather(partial(_sort_bucket, route, specials), pairwise(route.buckets.tolist()))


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
    group_of_sheet = np.append(np.repeat(np.arange(1, len(groups)), np.diff(groups)), 0)
    group = group_of_sheet.astype(np.min_scalar_type(len(groups)))[segments["sheet"]]
    for low, high in pairwise(buckets.tolist()):
        order = low + np.argsort(group[low:high], kind="stable")
        interim[order] = interim[low] + _starts(lengths[order])[:-1]
    ends = np.cumsum(np.bincount(group, minlength=len(groups)))
    return _Route(writer, segments, buckets, interim, np.argsort(group, kind="stable"), ends)


def _sort_bucket(route: _Route, specials: Specials, bucket: tuple[int, int]) -> None:
    writer, segments, interim = route.writer, route.segments[slice(*bucket)], route.interim[slice(*bucket)]
    first, bounds = int(interim.min()), _starts(segments["length"])
    scattered = read_array(writer.path, writer.dtype, first * writer.dtype.itemsize, int(bounds[-1]))
    tokens = np.full(bounds[-1], specials.pad or 0, writer.dtype)
    real = segments["doc"] != PADDING
    copy_runs(tokens, bounds[:-1][real], scattered, interim[real] - first, segments["length"][real])
    step = BLOCK_BYTES // writer.dtype.itemsize
    for at in range(0, len(tokens), step):
        writer.write_block(first + at, tokens[at : at + step])
