"""A fastText classifier's probabilities for a batch of texts.

A text is one line. Its words part at ASCII white space and NUL, and `</s>` ends it. A word's rows, with those of its
character n-grams, are summed once and then cached. The cache has a quicker hash than fastText's, which goes byte by
byte. Words are found a block at a time, so that their entries can be fetched ahead.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy import uint64 as u64
from numpy.typing import NDArray

from corpusmill.arrow import Bytes, Positions
from corpusmill.native.intrinsics import LANES, bytes_below, bytes_equal, load64, prefetch, trailing_zeros
from corpusmill.native.jit import inline, kernel, step

Hashes = NDArray[np.uint64]
Matrix = NDArray[np.floating]
LABEL, END_OF_LINE = "__label__", "</s>"
GRAM_FACTOR = u64(116049371)
_LABEL, _END = (np.frombuffer(word.encode(), np.uint8) for word in (LABEL, END_OF_LINE))
_FNV_START, _FNV_PRIME, _SPREAD = 2166136261, 16777619, u64(0x9E3779B97F4A7C15)
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], u64)
_PADDING = np.zeros(LANES, np.uint8)
_KEY, _HASH, _ROWS = range(3)
_OPEN, _CLOSE = b"<>"
_BLOCK, _CACHE_VALUES, _AT_ONCE = 256, 1 << 21, 4096
_ADDED = 1e-5  # To every probability, and under `hs` at every node.


class Features(NamedTuple):
    """From words to the rows of the input matrix."""

    keys: Hashes  # A hash table of the dictionary,
    numbers: NDArray[np.int32]  # with each entry's number.
    words: int  # The entries from here on are labels, and the rows are buckets.
    rows: NDArray[np.float32]
    buckets: int
    pruned: NDArray[np.int32]  # For each bucket, its row plus one, or 0. Empty unless the model is pruned.
    is_kept: Bytes  # The same as a bit a bucket, which fits the processor's cache.
    word_grams: int
    shortest: int  # Of the character n-grams, like the next.
    longest: int


class _Scratch(NamedTuple):
    entries: (
        Positions  # For each slot of the cache: a word's key, its FNV hash, and its rows, or -1 for a label.
    )
    sums: NDArray[np.float32]  # Of those rows.
    flat_entries: Positions  # The same two, for fetching ahead.
    flat_sums: NDArray[np.float32]
    edges: Positions  # Where each word of a block begins and ends.
    keys: Positions
    recent: Hashes  # The hashes of the word n-grams that end at the last word, by length.
    pending: Positions  # Rows of word n-grams that are still to be added.
    word: Bytes


@dataclass(frozen=True)
class Model:
    features: Features
    output: Matrix
    loss: str
    labels: list[str]
    label_counts: list[int]

    def predict(self, text: Bytes, bounds: Positions, label: int | None) -> tuple[NDArray[np.intp], Matrix]:
        """Each text's likeliest label, and the probability of the given label or else of that one."""
        means = _mean_rows(self.features, text, bounds)
        best, scores = np.zeros(len(means), np.intp), np.zeros(len(means), np.float32)
        for start in range(0, len(means), _AT_ONCE):
            some = slice(start, start + _AT_ONCE)
            found = self._probabilities(self.output @ means[some].T)
            best[some], scores[some] = found.argmax(0), found.max(0) if label is None else found[label]
        return best, scores

    def _probabilities(self, logits: Matrix) -> Matrix:
        """Both have a column for each text."""
        if self.loss == "softmax":
            logits = np.vstack([logits, np.zeros(logits.shape[1])])
            odds = np.exp(logits - logits.max(0))
            return np.asarray(odds / odds.sum(0) + _ADDED)
        if self.loss == "ova":  # The library looks the sigmoid up in a table of 512 steps.
            stepped = _sigmoid(np.floor(logits * 32) / 32)
            return np.where(np.abs(logits) > 8, logits > 0, stepped) + _ADDED
        leaves = len(self.labels)
        reached, rightward = np.ones((2 * leaves - 1, logits.shape[1])), _sigmoid(logits)
        for node, (left, right) in reversed(list(enumerate(self._tree))):
            reached[left] = reached[leaves + node] * (1 + _ADDED - rightward[node])
            reached[right] = reached[leaves + node] * (_ADDED + rightward[node])
        return reached[:leaves]

    @cached_property
    def _tree(self) -> list[tuple[int, int]]:
        """The children of each inner node of the labels' Huffman tree. Nodes are numbered after the leaves."""
        counts, children = list(self.label_counts), []
        leaf, node = len(counts) - 1, len(counts)
        for _ in range(2 * leaf):
            takes_leaf = leaf >= 0 and (node == len(counts) or counts[leaf] < counts[node])
            children.append(leaf if takes_leaf else node)
            leaf, node = leaf - takes_leaf, node + (not takes_leaf)
            if len(children) % 2 == 0:
                counts.append(counts[children[-2]] + counts[children[-1]])
        return list(zip(children[::2], children[1::2], strict=True))


def _sigmoid(logits: Matrix) -> Matrix:
    return np.asarray(1 / (1 + np.exp(-logits.clip(-60, 60))))


def _mean_rows(features: Features, text: Bytes, bounds: Positions) -> Matrix:
    width, grams = features.rows.shape[1], max(features.word_grams, 1)
    slots = 1 << min(min(_CACHE_VALUES // width, len(text) // 16).bit_length(), 17)
    entries, cached = np.zeros((slots, 4), np.int64), np.empty((slots, width), np.float32)
    edges, keys, pending = (np.empty((_BLOCK + LANES + 2) * times, np.int64) for times in (1, 1, grams))
    word, recent = np.empty(np.diff(bounds).max(initial=0) + 3, np.uint8), np.zeros(grams, u64)
    scratch = _Scratch(entries, cached, entries.ravel(), cached.ravel(), edges, keys, recent, pending, word)
    sums, counts = np.zeros((len(bounds) - 1, width)), np.zeros(len(bounds) - 1, np.int64)
    _sum_rows(features, np.concatenate([_END, text, _PADDING]), bounds + len(_END), scratch, sums, counts)
    return np.asarray(sums / counts.clip(min=1)[:, None])


def index_words(data: Bytes, starts: Positions, ends: Positions) -> tuple[Hashes, NDArray[np.int32]]:
    """The hash table of `Features`."""
    slots = 1 << (3 * len(starts) // 2 + 1).bit_length()
    keys, numbers = np.zeros(slots, u64), np.zeros(slots, np.int32)
    _index(hash_words(data, starts, ends)[0], keys, numbers)
    return keys, numbers


def hash_words(data: Bytes, starts: Positions, ends: Positions) -> Hashes:
    """Two rows: our key of each word, and fastText's hash of it."""
    hashes = np.empty((2, len(starts)), u64)
    _hash_words(np.concatenate([data, _PADDING]), starts, ends, hashes)
    return hashes


@inline
def _fnv(state: int, byte: int) -> int:
    """fastText extends the sign of each byte, and then that of the result."""
    return np.int32((state ^ np.int8(byte)) * _FNV_PRIME)  # type: ignore[return-value]


@inline
def _key(text: Bytes, at: int, end: int) -> u64:
    """Our hash of a word, which is never 0. It reads up to eight bytes past the end."""
    key = u64(end - at) * _SPREAD
    while end - at > 8:
        key, at = (key ^ key >> u64(32) ^ u64(load64(text, at))) * _SPREAD, at + 8
    key = (key ^ key >> u64(32) ^ u64(load64(text, at)) & _FIRST_BYTES[u64(end - at)]) * _SPREAD
    key = (key ^ key >> u64(32)) * _SPREAD
    return u64(key ^ key >> u64(32) | u64(1 << 63))


@inline
def _hash(text: Bytes, start: int, end: int) -> int:
    """fastText's."""
    hashed = int(np.int32(_FNV_START))
    for at in range(start, end):
        hashed = _fnv(hashed, text[u64(at)])
    return hashed


@kernel
def _hash_words(data: Bytes, starts: Positions, ends: Positions, hashes: Hashes) -> None:
    for k in range(len(starts)):
        hashes[0, k], hashes[1, k] = _key(data, starts[k], ends[k]), _hash(data, starts[k], ends[k])


@inline
def _slot(keys: Hashes, key: u64) -> u64:
    slot = key & u64(len(keys) - 1)
    while keys[slot] and keys[slot] != key:
        slot = (slot + u64(1)) & u64(len(keys) - 1)
    return slot


@kernel
def _index(hashes: Hashes, keys: Hashes, numbers: NDArray[np.int32]) -> None:
    for number in range(len(hashes)):
        slot = _slot(keys, hashes[number])
        keys[slot], numbers[slot] = hashes[number], number


@inline
def _add(target: Matrix, to: int, source: Matrix, row: int) -> None:
    """The first column is apart, so that a binary model enters no loop."""
    target[u64(to), 0] += source[u64(row), 0]
    for k in range(1, source.shape[1]):
        target[u64(to), u64(k)] += source[u64(row), u64(k)]


@inline
def _bucket_row(features: Features, bucket: int) -> int:
    """-1 if it was pruned, as most are."""
    if not len(features.pruned):
        return features.words + bucket
    return features.pruned[u64(bucket)] - 1 if features.is_kept[u64(bucket >> 3)] >> (bucket & 7) & 1 else -1


@step
def _cache_word(
    features: Features, word: Bytes, key: u64, has_grams: bool, scratch: _Scratch, to: int
) -> None:
    entry, found = scratch.entries[to], _slot(features.keys, key)
    number = features.numbers[found] if features.keys[found] else -1
    entry[_KEY], entry[_HASH], entry[_ROWS] = key, _hash(word, 0, len(word)), number >= 0
    for k in range(features.rows.shape[1]):
        scratch.sums[to, k] = 0
    is_label = number < 0 and len(word) >= len(_LABEL)
    for k in range(len(_LABEL) * is_label):
        is_label &= word[k] == _LABEL[k]
    if is_label or number >= features.words:
        entry[_ROWS] = -1
        return
    if number >= 0:
        _add(scratch.sums, to, features.rows, number)
    if not (has_grams and features.longest):
        return
    padded, size = scratch.word, len(word) + 2
    padded[0], padded[size - 1], padded[size] = _OPEN, _CLOSE, 0
    for k in range(len(word)):
        padded[k + 1] = word[k]
    for start in range(size):
        at, length, hashed = start, 0, int(np.int32(_FNV_START))
        while padded[u64(start)] & 0xC0 != 0x80 and at < size and length < features.longest:
            hashed, at = _fnv(hashed, padded[u64(at)]), at + 1
            if padded[u64(at)] & 0xC0 != 0x80:
                length += 1
                if length >= features.shortest and not (length == 1 and (start == 0 or at == size)):
                    bucket = np.int64(np.uint32(hashed) % np.uint32(features.buckets))
                    row = _bucket_row(features, int(bucket))
                    if row >= 0:
                        _add(scratch.sums, to, features.rows, row)
                        entry[_ROWS] += 1


@inline
def _find_edges(text: Bytes, at: int, end: int, edges: Positions, count: int) -> int:
    """Add the places in 64 bytes where words begin or end. An odd count means that one is open."""
    spaces = (
        bytes_equal(text, at, 32)
        | bytes_equal(text, at, 0)
        | bytes_below(text, at, 14) & ~bytes_below(text, at, 9)
    )
    letters = ~spaces & (-1 if end - at >= LANES else (1 << end - at) - 1)
    changes = letters ^ (letters << 1 | count & 1)
    while changes:
        edges[u64(count)], changes, count = at + trailing_zeros(changes), changes & changes - 1, count + 1
    return count


@kernel
def _sum_rows(
    features: Features, text: Bytes, bounds: Positions, scratch: _Scratch, sums: Matrix, counts: Positions
) -> None:
    """The text begins with `</s>`."""
    entries, edges, keys, recent, pending = (
        scratch.entries,
        scratch.edges,
        scratch.keys,
        scratch.recent,
        scratch.pending,
    )
    mask, last_key = len(entries) - 1, np.int64(_key(text, 0, len(END_OF_LINE)))
    for doc in range(len(sums)):
        at, end, count, words, rows, has_ended = bounds[doc], bounds[doc + 1], 0, 0, 0, False
        while not has_ended:
            while count < _BLOCK and at <= end:
                at, count = at + LANES, _find_edges(text, at, end, edges, count)
            if at > end:
                edges[count], edges[count + 1], count = 0, len(END_OF_LINE), count + 2
            for k in range(count // 2):
                keys[k] = _key(text, edges[2 * k], edges[2 * k + 1])
                prefetch(scratch.flat_entries, (keys[k] & mask) * entries.shape[1])
                prefetch(scratch.flat_sums, (keys[k] & mask) * sums.shape[1])
            grams = 0
            for k in range(count // 2):
                key, slot = keys[k], keys[k] & mask
                has_ended = key == last_key
                if entries[u64(slot), _KEY] != key:
                    _cache_word(
                        features,
                        text[edges[2 * k] : edges[2 * k + 1]],
                        u64(key),
                        not has_ended,
                        scratch,
                        slot,
                    )
                if entries[u64(slot), _ROWS] >= 0:
                    _add(sums, doc, scratch.sums, slot)
                    rows, hashed = rows + entries[u64(slot), _ROWS], u64(entries[u64(slot), _HASH])
                    for length in range(min(words, features.word_grams - 1), 0, -1):
                        recent[u64(length)] = gram = recent[u64(length - 1)] * GRAM_FACTOR + hashed
                        pending[u64(grams)] = _bucket_row(
                            features, int(np.int64(gram % u64(features.buckets)))
                        )
                        grams += pending[u64(grams)] >= 0
                    recent[0], words = hashed, words + 1
                if has_ended:
                    break
            for k in range(grams):
                _add(sums, doc, features.rows, pending[k])
            edges[0], count, rows = edges[max(count - 1, 0)], count & 1, rows + grams
        counts[doc] = rows
