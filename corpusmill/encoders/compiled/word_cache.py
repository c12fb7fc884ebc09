"""The engine that encodes word by word, with a direct-mapped cache from a word to its ids.

It is for models in which a word's ids depend on nothing else. The cache is too large for L1 and L2, so
a window of several hundred words is hashed and prefetched before any entry is read. An entry is one cache
line, and begins with the ids as they are written out, so a hit is one copy whatever their number and width.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy import uint64 as u
from numpy.typing import NDArray

from corpusmill.encoders.base import Encoded, Encoder, Ids, replace_rows
from corpusmill.encoders.compiled import unicode
from corpusmill.encoders.compiled.rewriting import Pass, fallback_pass, rewrite
from corpusmill.encoders.compiled.stream import (
    END,
    FALLBACK,
    FIRST_ID,
    MARKER,
    PADDING_BYTES,
    SPACE,
    Buffers,
    Bytes,
    Int64s,
    decode,
    i64,
)
from corpusmill.native.intrinsics import (
    LANES,
    bytes_below,
    bytes_equal,
    copy64,
    load64,
    pick,
    prefetch,
    store32,
    trailing_zeros,
)
from corpusmill.native.jit import inline, step

WORDS = 768
_PIECE_CACHE_MB, _NUMBERS_PER_MB = 1, 1 << 17
KEY_BYTES = 16
# An entry is eight numbers: 47 bytes for ids, one for their size in bytes, and the key.
_ENTRY, _ID_BYTES, _SIZE, _KEY = 8, 47, 5, 6
MASKS = np.tril(np.full((KEY_BYTES + 1, KEY_BYTES), 0xFF, np.uint8), -1).view(np.int64).ravel()


class Window(NamedTuple):
    """A thread's caches, and the words that it is working on."""

    cache: Int64s
    piece_cache: Int64s  # For parts of words, which are few and recur, so they stay near the processor.
    cuts: Int64s  # Word w is `text[cuts[w]:cuts[w + 1]]`.
    keys: Int64s  # Three numbers for each word: the two of its key, and its slot.
    missed: Int64s  # The numbers of the words that are not in the cache.


class IdsOut(NamedTuple):
    """Positions in it count bytes, which lets one compiled kernel serve both widths of id."""

    ids: Bytes
    width: int
    offsets: Int64s  # By document, after a leading 0.
    falls_back: NDArray[np.bool_]  # By document.


@dataclass
class WordEngine:
    """Rewrites a batch in passes, then encodes its words. Threads share the tables, and each has its own cache."""

    name: str
    encoder: Encoder  # Its reference gets the rare documents that a kernel marks as FALLBACK.
    passes: Sequence[Pass]
    encode_words: Callable[[Bytes, Window, IdsOut], None]
    cache_mb: int  # For each thread.
    _thread: threading.local = field(default_factory=threading.local)

    def __post_init__(self) -> None:
        if not unicode.is_tested(self.encoder.info.versions):
            self.passes = [fallback_pass(unicode.ranges("unassigned")), *self.passes]

    def encode(self, texts: pa.Array) -> Encoded:
        if not hasattr(self._thread, "window"):
            self._thread.window, self._thread.buffers = _make_window(self.cache_mb), Buffers()
        stream = rewrite(texts, self.passes, self._thread.buffers)
        dtype = self.encoder.info.dtype
        out = IdsOut(
            ids=np.empty(len(stream) * dtype.itemsize, np.uint8),  # No byte gives more than one id.
            width=dtype.itemsize,
            offsets=np.zeros(len(texts) + 1, np.int64),
            falls_back=np.zeros(len(texts), np.bool_),
        )
        self.encode_words(stream, self._thread.window, out)
        encoded = shrink_to_ids(out.ids, out.offsets[-1], dtype), out.offsets // dtype.itemsize
        if out.falls_back.any():
            again = self.encoder.encode_reference(texts.filter(out.falls_back))
            return replace_rows(encoded, out.falls_back, again)
        return encoded


def shrink_to_ids(ids: Bytes, size: int, dtype: np.dtype[Any]) -> Ids:
    """The first `size` bytes as ids. The rest of the memory is given back, without a copy."""
    ids.resize(size, refcheck=False)
    return ids.view(dtype)


def aligned_zeros(size: int) -> Int64s:
    """A table that begins at a cache line."""
    memory = np.zeros(size + 8, np.int64)
    return memory[-memory.ctypes.data % 64 // 8 :][:size]


def _make_window(cache_mb: int) -> Window:
    """`cache_mb` is a power of two up to 128, since a slot is 24 bits of the hash."""
    cuts, keys, missed = (np.empty(each * (WORDS + 2 * LANES), np.int64) for each in (1, 3, 1))
    return Window(
        aligned_zeros(cache_mb * _NUMBERS_PER_MB),
        aligned_zeros(_PIECE_CACHE_MB * _NUMBERS_PER_MB),
        cuts,
        keys,
        missed,
    )


@inline
def write_id(ids: Bytes, written: int, width: int, token: int) -> int:
    store32(ids, written, token)
    return written + width


@inline
def key_of(text: Bytes, start: int, stop: int, cache: Int64s) -> tuple[int, int, int]:
    """A word's key, and its slot in a cache.

    UTF-8 has no byte 0xFF, so inverting leaves zero bytes free for padding. All words that are too
    long share a key that is never stored.
    """
    size = stop - start
    mask = 2 * pick(size > KEY_BYTES, 0, size)
    low = ~load64(text, start) & MASKS[u(mask)]
    high = pick(size > KEY_BYTES, 1, ~load64(text, start + 8) & MASKS[u(mask + 1)])
    mixed = u(low) * u(0x9E3779B97F4A7C15) + u(high)
    return low, high, i64((mixed ^ (mixed >> u(32))) * u(0xD6E8FEB86659FD93) >> u(40)) & len(cache) - _ENTRY


@inline
def is_cached(cache: Int64s, low: int, high: int, slot: int) -> bool:
    differs: int = (cache[u(slot + _KEY)] ^ low) | (cache[u(slot + _KEY + 1)] ^ high)
    return differs == 0


@inline
def read_entry(cache: Int64s, slot: int, ids: Bytes, written: int) -> int:
    copy64(ids, written, cache, slot)
    size: int = cache[u(slot + _SIZE)] >> 56
    return written + size


@inline
def write_entry(cache: Int64s, low: int, high: int, slot: int, ids: Bytes, first: int, written: int) -> None:
    """Keep `ids[first:written]` under a key, if they fit."""
    if low != 0 and written - first <= _ID_BYTES:
        copy64(cache, slot, ids, first)
        cache[u(slot + _SIZE)] = load64(ids, first + 8 * _SIZE) & (1 << 56) - 1 | (written - first) << 56
        cache[u(slot + _KEY)], cache[u(slot + _KEY + 1)] = low, high


@step
def look_up(text: Bytes, window: Window, count: int) -> int:
    """Hash the words, and list in `missed` those that the cache lacks and has room for. Returns their number."""
    for w in range(count):
        low, high, slot = key_of(text, window.cuts[u(w)], window.cuts[u(w + 1)], window.cache)
        prefetch(window.cache, slot)
        window.keys[u(3 * w)], window.keys[u(3 * w + 1)], window.keys[u(3 * w + 2)] = low, high, slot
    for w in range(count):
        low = window.keys[u(3 * w)]
        is_word = (low != 0) & (~low & 0xFF < 0xF4)  # Markers begin with 0xF4 or above.
        known = is_cached(window.cache, low, window.keys[u(3 * w + 1)], window.keys[u(3 * w + 2)])
        window.missed[u(w)] = is_word & (not known)
    misses = 0
    for w in range(count):  # In a loop of its own, no store's address waits for the cache.
        lacking, window.missed[u(misses)] = window.missed[u(w)], w
        misses += lacking
    return misses


@inline
def write_cached(
    text: Bytes, window: Window, w: int, count: int, out: IdsOut, written: int, doc: int
) -> tuple[int, int, int]:
    """Write out cached words and markers from word `w` on.

    Returns the first word that is neither, or `count`, and the new `written` and `doc`.
    """
    while w < count:
        slot = window.keys[u(3 * w + 2)]
        if is_cached(window.cache, window.keys[u(3 * w)], window.keys[u(3 * w + 1)], slot):
            written = read_entry(window.cache, slot, out.ids, written)
        else:
            point = decode(text, window.cuts[u(w)])[0]
            if point < MARKER:
                break
            if point >= FIRST_ID:
                written = write_id(out.ids, written, out.width, point - FIRST_ID)
            elif doc < len(out.falls_back):  # Bytes that are not UTF-8 can spell more ends than there are.
                out.falls_back[u(doc)] |= point == FALLBACK
                out.offsets[u(doc + 1)] = written
                doc += point == END
        w += 1
    return w, written, doc


@inline
def cache_word(window: Window, w: int, ids: Bytes, first: int, written: int) -> None:
    keys = window.keys
    write_entry(window.cache, keys[u(3 * w)], keys[u(3 * w + 1)], keys[u(3 * w + 2)], ids, first, written)


@step
def split_at_spaces(text: Bytes, start: int, holds_space: Bytes, cuts: Int64s) -> int:
    """Cut a window of words from `start` on, and return their number.

    A word ends before a space, unless `holds_space` has its last byte. A marker is a word by itself.
    """
    size, count, at = len(text) - PADDING_BYTES, 0, start
    cuts[0] = start
    while count < WORDS and at < size:
        found = bytes_equal(text, at, SPACE) | ~bytes_below(text, at, 0xF4)
        while found:
            cut = at + trailing_zeros(found)
            found &= found - 1
            cuts[u(count + 1)] = cut
            is_new = cut > cuts[u(count)]
            if text[u(cut)] == SPACE:
                count += is_new & (holds_space[u(text[u(cut - is_new)])] == 0)
            elif cut < size and cut >= cuts[u(count)] and decode(text, cut)[0] >= MARKER:
                count += is_new + 1
                cuts[u(count)] = cut + 4
        at += LANES
    if count == 0:  # Bytes that are not UTF-8 have swallowed the last marker.
        count, cuts[1] = 1, size
    return count
