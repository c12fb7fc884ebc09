"""The engine for a SentencePiece Unigram `.model`.

SentencePiece sums float32 scores over the whole document, so rounding can split one word differently in two
places. The word cache therefore keeps, with a word's ids, a limit on the running score below which they hold
(see `lattice.word_limit`). At or above that limit, the word goes to the exact Viterbi search. Only a bound
on the running score is tracked, and the scores are summed when the bound no longer settles the question.

The cache's key is a word's raw bytes, so a hit needs no decoding or normalising. Its value is two 64-bit
numbers: five ids of ID_BITS bits, their count, and the limit. As in `compiled/word_cache.py`, a window of
words is hashed and prefetched before any entry is read.
"""

import threading
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy import uint64 as u
from numpy.typing import NDArray

from corpusmill.arrow import padded_tail, string_buffers
from corpusmill.encoders.base import Encoded
from corpusmill.encoders.compiled.stream import SPACE, Bytes, Int32s, Int64s, decode, i64
from corpusmill.encoders.compiled.word_cache import KEY_BYTES, MASKS, aligned_zeros, shrink_to_ids, write_id
from corpusmill.encoders.unigram.lattice import (
    CHARACTERS,
    LONGEST_WORD,
    Lattice,
    choose_pieces,
    find_pieces,
    make_lattice,
    trace_word,
    word_limit,
)
from corpusmill.encoders.unigram.model import ID, ID_BITS, NAME, Model, build_model
from corpusmill.encoders.unigram.normalizer import FAILED, ROOM, decode_plain, normalize
from corpusmill.encoders.unigram.viterbi import Paths, make_paths, viterbi
from corpusmill.native.intrinsics import LANES, bytes_equal, copy16, load64, pick, prefetch, trailing_zeros
from corpusmill.native.jit import inline, kernel, step

WORDS = 512
_SLOT_BITS = 19  # 32 bytes an entry: 16 MB a thread. On Korean, half that is 4% slower and twice no faster.
_INLINE_IDS = 5  # Ids in a value.
_SPILLED = 7  # In place of a count: the ids lie in `ScoredWindow.spill`.
_COUNT_AT, _LIMIT_AT = 2 * ID_BITS, 2 * ID_BITS + 3
_SPACES = 0x2020202020202020  # No word holds one, so XOR with these leaves zero bytes free for padding.
_HEADROOM = 4 * 4 * LONGEST_WORD + 64  # The most bytes that a word's value can fill.


class ScoredWindow(NamedTuple):
    cache: Int64s  # Four numbers for each entry: its key and its value.
    starts: Int64s
    stops: Int64s
    keys: Int64s  # Two numbers for each word,
    slots: Int64s  # its place in the cache,
    values: Int64s  # and two numbers again.
    missed: Int64s  # The words that the cache lacks,
    ends: Int64s  # and where each ends in the lattice, after a leading 0.
    spill: Int32s


class UnigramEngine:
    """For a SentencePiece model. Threads share its tables, and each has its own cache of words."""

    name = NAME

    def __init__(self, proto: Any, dtype: np.dtype[Any]) -> None:
        self._model, self._dtype, self._thread = build_model(proto), dtype, threading.local()

    def encode(self, texts: pa.Array) -> Encoded:
        if not hasattr(self._thread, "window"):
            self._thread.window, self._thread.lattice = _make_window(), make_lattice()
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
        return shrink_to_ids(ids, offsets[-1] * width, self._dtype), offsets


def _make_window() -> ScoredWindow:
    def wide(each: int) -> Int64s:
        return np.empty((WORDS + LANES + 2) * each, np.int64)

    cache = aligned_zeros(4 << _SLOT_BITS)
    spill = np.zeros(4 * CHARACTERS + _INLINE_IDS, np.int32)
    window = ScoredWindow(cache, wide(1), wide(1), wide(2), wide(1), wide(2), wide(1), wide(1), spill)
    window.ends[0] = 0
    cache.fill(-1)  # As a key, this is not UTF-8.
    return window


@step
def _split_words(text: Bytes, bounds: Int64s, doc: int, start: int, window: ScoredWindow) -> int:
    """Fill the window from the word at `start` in document `doc`. Returns the number of words.

    A document with n spaces has n + 1 words, empty ones included.
    """
    count, at = 0, start
    while count < WORDS and doc + 1 < len(bounds):
        end = bounds[doc + 1]
        spaces = bytes_equal(text, at, 0x20)
        if end - at < LANES:
            spaces &= (1 << (end - at)) - 1
        while spaces:
            stop = at + trailing_zeros(spaces)
            window.starts[u(count)], window.stops[u(count)] = start, stop
            count, start = count + 1, stop + 1
            spaces &= spaces - 1
        at += LANES
        if at >= end:
            window.starts[u(count)], window.stops[u(count)] = start, end
            count, doc, start, at = count + 1, doc + 1, end, end
    return count


@step
def look_up(text: Bytes, window: ScoredWindow, count: int) -> int:
    """Fetch the values of the words that the cache has. Returns how many it lacks."""
    cache, keys = window.cache, window.keys
    for w in range(count):
        start = window.starts[u(w)]
        size = window.stops[u(w)] - start
        mask = 2 * pick(size > KEY_BYTES, 0, size)
        low = (load64(text, start) ^ _SPACES) & MASKS[u(mask)]
        high = pick(size > KEY_BYTES, 1, (load64(text, start + 8) ^ _SPACES) & MASKS[u(mask + 1)])
        mixed = u(low) * u(0x9E3779B97F4A7C15) + u(high)
        slot = 4 * np.int64((mixed ^ (mixed >> u(32))) * u(0xD6E8FEB86659FD93) >> u(64 - _SLOT_BITS))
        prefetch(cache, slot)
        keys[u(2 * w)], keys[u(2 * w + 1)], window.slots[u(w)] = low, high, slot
    for w in range(count):
        slot = window.slots[u(w)]
        copy16(window.values, 2 * w, cache, slot + 2)
        window.missed[u(w)] = (cache[u(slot)] ^ keys[u(2 * w)]) | (cache[u(slot + 1)] ^ keys[u(2 * w + 1)])
    misses = 0
    for w in range(count):  # In a loop of its own, no store's address waits for the cache.
        differs, window.missed[u(misses)] = window.missed[u(w)], w
        misses += differs != 0
    return misses


@inline
def _decode_normal(model: Model, lattice: Lattice, size: int, count: int) -> int:
    """Append `lattice.word[:size]` to the lattice, and return the new count, or FAILED."""
    if size == FAILED or count + size > len(lattice.points):
        return FAILED
    at = i64(0)
    while at < size:
        point, at = decode(lattice.word, at)
        lattice.points[u(count)], count = model.pieces.space if point == SPACE else point, count + 1
    return count


@step
def _gather_missed(model: Model, text: Bytes, window: ScoredWindow, misses: int, lattice: Lattice) -> int:
    """Normalise the missed words into the lattice, and return how many fit. The others are left to the exact search."""
    count = window.ends[0]
    taken: int = count
    for m in range(misses):
        w = window.missed[u(m)]
        start, stop = window.starts[u(w)], window.stops[u(w)]
        end = FAILED
        if stop - start <= 2 * LONGEST_WORD:
            end = decode_plain(model, text, start, stop, lattice.points, count)
            if end == FAILED:
                end = _decode_normal(model, lattice, normalize(model, text, start, stop, lattice.word), count)
        if end == FAILED or end - count > LONGEST_WORD:
            window.values[u(2 * w + 1)] = 0
        else:
            window.missed[u(taken)], window.ends[u(taken + 1)] = w, end
            taken, count = taken + 1, end
    return taken


@step
def _store_missed(model: Model, window: ScoredWindow, misses: int, lattice: Lattice) -> None:
    """Give the missed words their values, and cache those that fit an entry."""
    spill, stop = window.spill, len(window.spill) - _INLINE_IDS
    for m in range(misses):
        w = window.missed[u(m)]
        first, last = window.ends[u(m)], window.ends[u(m + 1)]
        at, margin = trace_word(model.pieces, lattice, first, last, spill, stop)
        limit = word_limit(model, margin, last - first)
        if stop - at > _INLINE_IDS:
            window.values[u(2 * w)] = at << 32 | stop - at
            window.values[u(2 * w + 1)] = _SPILLED << _COUNT_AT | limit << _LIMIT_AT
            stop = at
            continue
        low = spill[u(at)] | spill[u(at + 1)] << ID_BITS | spill[u(at + 2)] << 2 * ID_BITS
        high = spill[u(at + 3)] | spill[u(at + 4)] << ID_BITS | (stop - at) << _COUNT_AT | limit << _LIMIT_AT
        window.values[u(2 * w)], window.values[u(2 * w + 1)] = low, high
        # All words too long for a key share one key and slot. They are stored under no key at all.
        slot, keyed = window.slots[u(w)], window.stops[u(w)] - window.starts[u(w)] <= KEY_BYTES
        window.cache[u(slot)], window.cache[u(slot + 1)] = (
            window.keys[u(2 * w)],
            pick(keyed, window.keys[u(2 * w + 1)], -1),
        )
        window.cache[u(slot + 2)], window.cache[u(slot + 3)] = low, high


@inline
def _write_value(window: ScoredWindow, w: int, ids: Bytes, written: int, width: int) -> int:
    """Write a word's ids from byte `written` on, and perhaps some more after them. Returns their number."""
    low, high = window.values[u(2 * w)], window.values[u(2 * w + 1)]
    count: int = (high >> _COUNT_AT) & 7
    if count == _SPILLED:
        count = low & 0xFFFFFFFF
        for i in range(count):
            written = write_id(ids, written, width, window.spill[u((low >> 32) + i)] & ID)
    else:
        for token in (low, low >> ID_BITS, low >> 2 * ID_BITS, high, high >> ID_BITS):
            written = write_id(ids, written, width, token & ID)
    return count


@inline
def _id_at(ids: Bytes, at: int, width: int) -> int:
    token: int = load64(ids, at) & (1 << 8 * width) - 1
    return token


@inline
def _add_scores(model: Model, ids: Bytes, at: int, stop: int, width: int, running: np.float32) -> np.float32:
    while at < stop:
        running += model.scores[u(_id_at(ids, at, width))]
        at += width
    return running


@kernel
def _encode(
    model: Model,
    text: Bytes,
    bounds: Int64s,
    offsets: Int64s,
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
            count = _split_words(text, bounds, doc, start, window)
            misses = _gather_missed(model, text, window, look_up(text, window, count), lattice)
            find_pieces(model.pieces, lattice, window.ends[misses])
            choose_pieces(lattice, window.ends[misses])
            _store_missed(model, window, misses, lattice)
        else:  # The document is one word, with a limit of 0.
            count, window.starts[0], window.stops[0], window.values[1] = 1, bounds[doc], bounds[doc + 1], 0
        end = bounds[doc + 1]
        for w in range(count):
            if written + _HEADROOM > len(ids):
                return False
            limit, stop = window.values[u(2 * w + 1)] >> _LIMIT_AT, window.stops[u(w)]
            if bound >= limit:
                running, summed = _add_scores(model, ids, summed, written, width, running), written
                bound = i64(abs(running)) + 1
            if bound < limit:
                added = _write_value(window, w, ids, written, width)
                written, bound = written + added * width, bound + added * model.largest
            else:
                size = normalize(model, text, window.starts[w], stop, normal)
                # Without a piece of its own, a space falls back to the three bytes of U+2581.
                most = size * (3 if model.space_id == model.pieces.unknown else 1)
                if size == FAILED or written + most * width + _HEADROOM > len(ids):
                    return False
                score, written = viterbi(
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
def _merge_unknowns(ids: NDArray[Any], offsets: Int64s, unknown: int) -> None:
    """Make each run of unknown ids within a document one, in place, and update the offsets."""
    first = written = 0
    for doc in range(1, len(offsets)):
        after_unknown = False
        for i in range(first, offsets[doc]):
            token = ids[u(i)]
            ids[u(written)], is_unknown = token, token == unknown
            written += 1 - (is_unknown & after_unknown)
            after_unknown = is_unknown
        first, offsets[doc] = offsets[doc], written
