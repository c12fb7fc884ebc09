"""Encoding a batch of documents: words by their values where that is safe, else by the exact search.

The running score matters only when it comes near a word's limit. So only a bound on it is kept, and
the ids' scores are added up, in order and in float32, when the bound no longer settles the question.
"""

import threading
from typing import Any

import numpy as np
import pyarrow as pa
from numpy import uint64 as u
from numpy.typing import NDArray

from corpusmill.arrow import padded_tail, string_buffers
from corpusmill.encoders.base import Encoded
from corpusmill.encoders.compiled.engine import shrink
from corpusmill.encoders.compiled.stream import Bytes, Wide, i64
from corpusmill.encoders.unigram.exact import Paths, make_paths, search
from corpusmill.encoders.unigram.lattice import (
    LONGEST_WORD,
    Lattice,
    choose_pieces,
    find_pieces,
    make_lattice,
)
from corpusmill.encoders.unigram.model import NAME, Model
from corpusmill.encoders.unigram.normalise import FAILED, ROOM, normalise
from corpusmill.encoders.unigram.tables import build_model
from corpusmill.encoders.unigram.words import (
    LIMIT_AT,
    ScoredWindow,
    gather_missed,
    look_up,
    make_window,
    split_words,
    store_missed,
    write_value,
)
from corpusmill.native.intrinsics import LANES, load64
from corpusmill.native.jit import inline, kernel

_HEADROOM = 4 * 4 * LONGEST_WORD + 64  # The most bytes that a word's value can fill.


class UnigramEngine:
    """For a SentencePiece model. Threads share its tables, and each has its own cache of words."""

    name = NAME

    def __init__(self, proto: Any, dtype: np.dtype[Any]) -> None:
        self._model, self._dtype, self._thread = build_model(proto), dtype, threading.local()

    def encode(self, texts: pa.Array) -> Encoded:
        if not hasattr(self._thread, "window"):
            self._thread.window, self._thread.lattice = make_window(), make_lattice()
        window, lattice = self._thread.window, self._thread.lattice
        (text, bounds), width = string_buffers(texts), self._dtype.itemsize
        offsets = np.zeros(len(bounds), np.int64)
        inner, tail, tail_bounds = padded_tail(text, bounds, LANES)
        halves = (text, bounds[: inner + 1], offsets), (tail, tail_bounds, offsets[inner:])
        # Untouched memory costs nothing. Normalising can make one character 18, and then more is needed.
        longest = int(np.diff(bounds).max(initial=0)) * 5 // 4 + 4 * ROOM
        capacity = (len(text) + len(bounds) + longest) * width + 2 * _HEADROOM
        while True:
            ids = np.empty(capacity, np.uint8)
            normal, paths = np.empty(longest, np.uint8), make_paths(longest)
            if all(
                _encode(self._model, *half, window, lattice, normal, paths, ids, width) for half in halves
            ):
                break
            longest, capacity = 2 * longest, 2 * capacity
        offsets //= width
        _merge_unknowns(ids[: offsets[-1] * width].view(self._dtype), offsets, self._model.pieces.unknown)
        return shrink(ids, offsets[-1] * width, self._dtype), offsets


@inline
def _id_at(ids: Bytes, at: int, width: int) -> int:
    token: int = load64(ids, at) & (1 << 8 * width) - 1
    return token


@inline
def _catch_up(model: Model, ids: Bytes, at: int, stop: int, width: int, running: np.float32) -> np.float32:
    while at < stop:
        running += model.scores[u(_id_at(ids, at, width))]
        at += width
    return running


@kernel
def _encode(
    model: Model,
    text: Bytes,
    bounds: Wide,
    offsets: Wide,
    window: ScoredWindow,
    lattice: Lattice,
    normal: Bytes,
    paths: Paths,
    ids: Bytes,
    width: int,
) -> bool:
    """Write the ids from `ids[offsets[0]]` on, counting in bytes. False if `normal` or `ids` is too short."""
    zero = bounds[0]  # For a literal 0, Numba would compile each step a second time.
    doc, start, written = zero, zero, offsets[0]
    # The score after `ids[:summed]`, and a bound on its magnitude after all that are written.
    running, summed, bound = np.float32(0), written, zero
    while doc + 1 < len(bounds):
        if model.wordwise:
            count = split_words(text, bounds, doc, start, window)
            misses = gather_missed(model, text, window, look_up(text, window, count), lattice)
            find_pieces(model.pieces, lattice, window.ends[misses])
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
                running, summed = _catch_up(model, ids, summed, written, width, running), written
                bound = i64(abs(running)) + 1
            if bound < limit:
                added = write_value(window, w, ids, written, width)
                written, bound = written + added * width, bound + added * model.largest
            else:
                size = normalise(model, text, window.starts[w], stop, normal)
                most = size * (
                    3 if model.space_id == model.pieces.unknown else 1
                )  # Its mark has three bytes.
                if size == FAILED or written + most * width + _HEADROOM > len(ids):
                    return False
                score, written = search(
                    model.pieces, normal, zero, size, np.float64(running), paths, ids, written, width
                )
                running, summed = np.float32(score), written
                bound = i64(abs(running)) + 1
            if stop == end:
                if end == bounds[doc]:
                    written = offsets[doc]
                while (
                    model.wordwise
                    and model.squeeze
                    and written > offsets[doc]
                    and _id_at(ids, written - width, width) == model.space_id
                ):
                    written -= width
                doc += 1
                offsets[doc], end = written, bounds[doc + (doc + 1 < len(bounds))]
                running, summed, bound, start = np.float32(0), written, 0, stop
            else:
                start = stop + 1
    return True


@kernel
def _merge_unknowns(ids: NDArray[Any], offsets: Wide, unknown: int) -> None:
    """Make each run of unknown ids within a document one, in place, and mend the offsets."""
    first = written = 0
    for doc in range(1, len(offsets)):
        after_unknown = False
        for i in range(first, offsets[doc]):
            token = ids[u(i)]
            ids[u(written)], is_unknown = token, token == unknown
            written += 1 - (is_unknown & after_unknown)
            after_unknown = is_unknown
        first, offsets[doc] = offsets[doc], written
