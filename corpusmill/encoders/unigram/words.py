"""A window of words, and the cache that knows most of them.

The key is a word's raw bytes, so a hit needs no decoding or normalising. The table is too large for
the processor's near caches, so a whole window is hashed and prefetched before any entry is read.

A word's value is two 64-bit numbers: five ids of ID_BITS bits, their count, and the word's limit
(see `lattice.word_limit`). With a limit of 0 the word is always left to the exact search.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint64 as u

from corpusmill.encoders.compiled.stream import SPACE, Bytes, Narrow, Wide, decode, i64
from corpusmill.encoders.compiled.word_cache import KEY_BYTES, MASKS, aligned_zeros, write_id
from corpusmill.encoders.unigram.lattice import (
    CHARACTERS,
    LONGEST_WORD,
    Lattice,
    trace_word,
    word_limit,
)
from corpusmill.encoders.unigram.model import ID, ID_BITS, Model
from corpusmill.encoders.unigram.normalise import FAILED, decode_plain, normalise
from corpusmill.native.intrinsics import LANES, bytes_equal, copy16, load64, pick, prefetch, trailing_zeros
from corpusmill.native.jit import inline, step

WORDS = 512
SLOT_BITS = 19  # 32 bytes an entry: 16 MB a thread. On Korean, half that is 4% slower and twice no faster.
HELD = 5  # Ids in a value.
SPILLED = 7  # In place of a count: the ids lie in `ScoredWindow.spill`.
COUNT_AT, LIMIT_AT = 2 * ID_BITS, 2 * ID_BITS + 3
_SPACES = 0x2020202020202020  # No word holds one, so XOR with these leaves zero bytes free for padding.


class ScoredWindow(NamedTuple):
    cache: Wide  # Fours: a key and its value.
    starts: Wide
    stops: Wide
    keys: Wide  # Twos.
    slots: Wide
    values: Wide  # Twos.
    missed: Wide  # The words that the cache lacks,
    ends: Wide  # and where each ends in the lattice, after a leading 0.
    spill: Narrow


def make_window() -> ScoredWindow:
    def wide(each: int) -> Wide:
        return np.empty((WORDS + LANES + 2) * each, np.int64)

    cache = aligned_zeros(4 << SLOT_BITS)
    cache.fill(-1)  # As a key, this is not UTF-8.
    spill = np.zeros(4 * CHARACTERS + HELD, np.int32)
    window = ScoredWindow(cache, wide(1), wide(1), wide(2), wide(1), wide(2), wide(1), wide(1), spill)
    window.ends[0] = 0
    return window


@step
def split_words(text: Bytes, bounds: Wide, doc: int, start: int, window: ScoredWindow) -> int:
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
        slot = 4 * np.int64((mixed ^ (mixed >> u(32))) * u(0xD6E8FEB86659FD93) >> u(64 - SLOT_BITS))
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
def gather_missed(model: Model, text: Bytes, window: ScoredWindow, misses: int, lattice: Lattice) -> int:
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
                end = _decode_normal(model, lattice, normalise(model, text, start, stop, lattice.word), count)
        if end == FAILED or end - count > LONGEST_WORD:
            window.values[u(2 * w + 1)] = 0
        else:
            window.missed[u(taken)], window.ends[u(taken + 1)] = w, end
            taken, count = taken + 1, end
    return taken


@step
def store_missed(model: Model, window: ScoredWindow, misses: int, lattice: Lattice) -> None:
    """Give the missed words their values, and cache those that fit an entry."""
    spill, stop = window.spill, len(window.spill) - HELD
    for m in range(misses):
        w = window.missed[u(m)]
        first, last = window.ends[u(m)], window.ends[u(m + 1)]
        at, margin = trace_word(model.pieces, lattice, first, last, spill, stop)
        limit = word_limit(model, margin, last - first)
        if stop - at > HELD:
            window.values[u(2 * w)] = at << 32 | stop - at
            window.values[u(2 * w + 1)] = SPILLED << COUNT_AT | limit << LIMIT_AT
            stop = at
            continue
        low = spill[u(at)] | spill[u(at + 1)] << ID_BITS | spill[u(at + 2)] << 2 * ID_BITS
        high = spill[u(at + 3)] | spill[u(at + 4)] << ID_BITS | (stop - at) << COUNT_AT | limit << LIMIT_AT
        window.values[u(2 * w)], window.values[u(2 * w + 1)] = low, high
        # All words too long for a key share one key and slot. They are stored under no key at all.
        slot, keyed = window.slots[u(w)], window.stops[u(w)] - window.starts[u(w)] <= KEY_BYTES
        window.cache[u(slot)], window.cache[u(slot + 1)] = (
            window.keys[u(2 * w)],
            pick(keyed, window.keys[u(2 * w + 1)], -1),
        )
        window.cache[u(slot + 2)], window.cache[u(slot + 3)] = low, high


@inline
def write_value(window: ScoredWindow, w: int, ids: Bytes, written: int, width: int) -> int:
    """Write a word's ids from byte `written` on, and perhaps some more after them. Returns their number."""
    low, high = window.values[u(2 * w)], window.values[u(2 * w + 1)]
    count: int = (high >> COUNT_AT) & 7
    if count == SPILLED:
        count = low & 0xFFFFFFFF
        for i in range(count):
            written = write_id(ids, written, width, window.spill[u((low >> 32) + i)] & ID)
    else:
        for token in (low, low >> ID_BITS, low >> 2 * ID_BITS, high, high >> ID_BITS):
            written = write_id(ids, written, width, token & ID)
    return count
