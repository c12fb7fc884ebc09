"""Encoding a batch of documents: words by their values where that is safe, else by the exact search.

The running score matters only when it comes near a word's limit. So only a bound on it is kept, and
the ids' scores are added up, in order and in float32, when the bound no longer settles the question.
"""

from typing import Any

import numpy as np
from numpy import int64 as i64
from numpy import uint64 as u
from numpy.typing import NDArray

from corpusmill.arrow import padded_tail
from corpusmill.encoders.unigram.exact import Paths, append_path, make_paths, viterbi
from corpusmill.encoders.unigram.lattice import (
    LONGEST_WORD,
    Lattice,
    choose_pieces,
    find_pieces,
    make_lattice,
)
from corpusmill.encoders.unigram.model import Bytes, Model, Numbers, Wide
from corpusmill.encoders.unigram.normalise import FAILED, decode_plain, normalise
from corpusmill.encoders.unigram.words import (
    LIMIT_AT,
    Window,
    gather_missed,
    look_up,
    make_window,
    split_words,
    store_missed,
    write_value,
)
from corpusmill.native.intrinsics import LANES
from corpusmill.native.jit import inline, kernel

_HEADROOM = 4 * LONGEST_WORD  # The most ids that a word's value can have.
_USUAL_BYTES = 33 << 20  # A batch is seldom larger.


class Workspace:
    """One thread's cache and scratch arrays. Fresh memory for each batch would cost a tenth of the time."""

    def __init__(self) -> None:
        self.window, self.lattice = make_window(), make_lattice()
        self._usual = _make_scratch(_USUAL_BYTES // 4, 2 * _USUAL_BYTES)

    def scratch(self, characters: int, ids: int) -> tuple[Paths, Numbers]:
        paths, its_ids = self._usual
        fits = characters <= len(paths.points) and ids <= len(its_ids)
        return self._usual if fits else _make_scratch(characters, ids)


def _make_scratch(characters: int, ids: int) -> tuple[Paths, Numbers]:
    return make_paths(characters), np.empty(ids, np.int32)


def encode(
    model: Model, text: Bytes, bounds: Wide, space: Workspace, dtype: np.dtype[Any]
) -> tuple[NDArray[Any], Wide]:
    """The ids of all documents end to end, and their offsets."""
    offsets = np.zeros(len(bounds), np.int64)
    inner, tail, tail_bounds = padded_tail(text, bounds, LANES)
    pieces = (text, bounds[: inner + 1], offsets), (tail, tail_bounds, offsets[inner:])
    # Untouched memory costs nothing. Normalising can make one character 18, and then more is needed.
    characters = int((bounds[1:] - bounds[:-1]).max(initial=0)) + 64
    capacity = len(text) + len(bounds) + 4 * characters + 2 * _HEADROOM
    while True:
        paths, ids = space.scratch(characters, capacity)
        if all(_encode(model, a, b, c, space.window, space.lattice, paths, ids) for a, b, c in pieces):
            break
        characters, capacity = 2 * len(paths.points), 2 * len(ids)
    narrow = np.empty(offsets[-1], dtype)
    _merge_unknowns(ids, offsets, model.unknown, narrow)
    return narrow[: offsets[-1]], offsets


@inline
def _catch_up(model: Model, ids: Numbers, first: int, stop: int, running: np.float32) -> np.float32:
    for i in range(first, stop):
        running += model.scores[u(ids[u(i)])]
    return running


@kernel
def _encode(
    model: Model,
    text: Bytes,
    bounds: Wide,
    offsets: Wide,
    window: Window,
    lattice: Lattice,
    paths: Paths,
    ids: Numbers,
) -> bool:
    """Write the ids from `ids[offsets[0]]` on. False if `paths` or `ids` is too short."""
    zero = bounds[0]  # For a literal 0, Numba would compile each step a second time.
    doc, start, written = zero, zero, offsets[0]
    # The score after `ids[:summed]`, and a bound on its magnitude after all that are written.
    running, summed, bound = np.float32(0), written, zero
    while doc + 1 < len(bounds):
        if model.wordwise:
            count = split_words(text, bounds, doc, start, window)
            misses = gather_missed(model, text, window, look_up(text, window, count), lattice.points)
            find_pieces(model, lattice, window.ends[misses])
            choose_pieces(lattice, window.ends[misses])
            store_missed(model, window, misses, lattice)
        else:  # The document is one word, with a limit of 0.
            count, window.starts[0], window.stops[0], window.values[1] = 1, bounds[doc], bounds[doc + 1], 0
        end = bounds[doc + 1]
        for w in range(count):
            if written + _HEADROOM > len(ids):
                return False
            limit, stop = window.values[u(2 * w + 1)] >> LIMIT_AT, window.stops[u(w)]
            if bound >= limit:
                running, summed = _catch_up(model, ids, summed, written, running), written
                bound = i64(abs(running)) + 1
            if bound < limit:
                added = write_value(window, w, ids, written)
                written, bound = written + added, bound + added * model.largest
            else:
                size = (
                    decode_plain(model, text, window.starts[w], stop, paths.points, zero)
                    if model.wordwise
                    else FAILED
                )
                if size == FAILED:
                    size = normalise(model, text, window.starts[w], stop, paths.points, zero)
                if size == FAILED or written + 4 * size > len(ids):
                    return False
                running = viterbi(model, paths, size, running)
                written = summed = append_path(model, paths, size, ids, written)
                bound = i64(abs(running)) + 1
            if stop == end:
                if end == bounds[doc]:
                    written = offsets[doc]
                while (
                    model.wordwise
                    and model.squeeze
                    and written > offsets[doc]
                    and ids[written - 1] == model.space_id
                ):
                    written -= 1
                doc += 1
                offsets[doc], end = written, bounds[doc + (doc + 1 < len(bounds))]
                running, summed, bound, start = np.float32(0), written, 0, stop
            else:
                start = stop + 1
    return True


@kernel
def _merge_unknowns(ids: Numbers, offsets: Wide, unknown: int, merged: NDArray[Any]) -> None:
    """Copy the ids so that each run of unknown ones within a document becomes one, and mend the offsets."""
    first = written = 0
    for doc in range(1, len(offsets)):
        after_unknown = False
        for i in range(first, offsets[doc]):
            merged[u(written)] = ids[u(i)]
            is_unknown = ids[u(i)] == unknown
            written += 1 - (is_unknown & after_unknown)
            after_unknown = is_unknown
        first, offsets[doc] = offsets[doc], written
