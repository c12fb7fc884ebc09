"""A fastText classifier's probabilities for a batch of texts.

A text is one line. Its words part at ASCII white space and NUL, and `</s>` ends it. A word's rows, with those of its
character n-grams, are summed once and then cached. Words are hashed a block at a time, and the cache and the pairs'
rows are fetched ahead, since waiting for memory is most of the cost.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy import uint64 as u64
from numpy.typing import NDArray

from corpusmill.arrow import Bytes, Positions
from corpusmill.native.intrinsics import prefetch
from corpusmill.native.jit import inline, kernel, step

Hashes = NDArray[np.uint64]
Matrix = NDArray[np.floating]
LABEL, END_OF_LINE = "__label__", "</s>"
GRAM_FACTOR = u64(116049371)
_LABEL, _END = (np.frombuffer(word.encode(), np.uint8) for word in (LABEL, END_OF_LINE))
_FNV_START, _FNV_PRIME, _SPREAD = 2166136261, 16777619, u64(0x9E3779B97F4A7C15)
_SPACES = 1 | 0b11111 << 9 | 1 << 32  # A bit for each byte that parts words.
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
    word_grams: int
    shortest: int  # Of the character n-grams, like the next.
    longest: int


class _Scratch(NamedTuple):
    cached: Hashes  # The word in each slot of the cache,
    sums: NDArray[np.float32]  # and the sum of its rows, followed by their number. That is -1 for a label.
    block: Positions  # For each word: its start, its end, its key and its FNV hash.
    recent: Hashes  # The hashes of the word n-grams that end at the last word, by length.
    pending: Positions  # Buckets that are still to be added.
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
    width = features.rows.shape[1] + 1
    slots = 1 << min(max(min(_CACHE_VALUES // width, len(text) // 16).bit_length(), 1), 17)
    scratch = _Scratch(
        cached=np.zeros(slots, u64),
        sums=np.empty((slots, width), np.float32),
        block=np.empty((_BLOCK, 4), np.int64),
        recent=np.zeros(max(features.word_grams, 1), u64),
        pending=np.empty(_BLOCK * max(features.word_grams, 1), np.int64),
        word=np.empty(np.diff(bounds).max(initial=0) + 2, np.uint8),
    )
    sums = np.zeros((len(bounds) - 1, width))
    _sum_rows(features, text, bounds, scratch, sums)
    return sums[:, :-1] / np.maximum(sums[:, -1:], 1)


def index_words(data: Bytes, starts: Positions, ends: Positions) -> tuple[Hashes, NDArray[np.int32]]:
    """The hash table of `Features`."""
    slots = 1 << (3 * len(starts) // 2 + 1).bit_length()
    keys, numbers = np.zeros(slots, u64), np.zeros(slots, np.int32)
    _index(hash_words(data, starts, ends)[0], keys, numbers)
    return keys, numbers


def hash_words(data: Bytes, starts: Positions, ends: Positions) -> Hashes:
    """Two rows: our key of each word, and fastText's hash of it."""
    hashes = np.empty((2, len(starts)), u64)
    _hash_words(data, starts, ends, hashes)
    return hashes


@inline
def _fnv(state: int, byte: int) -> int:
    """fastText extends the sign of each byte, and then that of the result."""
    return np.int32((state ^ np.int8(byte)) * _FNV_PRIME)  # type: ignore[return-value]


@inline
def _hash_word(text: Bytes, at: int, end: int, to_space: bool) -> tuple[int, u64, int]:
    """Where it ends, its key, which is never 0, and fastText's hash."""
    key, hashed = u64(0), int(np.int32(_FNV_START))
    while at < end and not (to_space and _is_space(text[u64(at)])):
        key, hashed = (key ^ u64(text[u64(at)])) * _SPREAD, _fnv(hashed, text[u64(at)])
        at += 1
    return at, (key ^ key >> u64(32) ^ u64(hashed) << u64(32)) | u64(1 << 63), hashed


@inline
def _is_space(byte: int) -> bool:
    return byte <= 32 and _SPACES >> np.int64(byte) & 1 == 1


@kernel
def _hash_words(data: Bytes, starts: Positions, ends: Positions, hashes: Hashes) -> None:
    for k in range(len(starts)):
        _, hashes[0, k], hashes[1, k] = _hash_word(data, starts[k], ends[k], False)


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
def _add_row(features: Features, row: int, sums: Matrix, to: int) -> None:
    width = features.rows.shape[1]
    for k in range(width):
        sums[u64(to), k] += features.rows[u64(row), k]
    sums[u64(to), width] += 1


@inline
def _add_bucket(features: Features, bucket: int, sums: Matrix, to: int) -> None:
    row = features.pruned[u64(bucket)] - 1 if len(features.pruned) else features.words + bucket
    if row >= 0:
        _add_row(features, row, sums, to)


@step
def _cache_word(
    features: Features, word: Bytes, key: u64, has_grams: bool, scratch: _Scratch, to: int
) -> None:
    sums, found = scratch.sums, _slot(features.keys, key)
    number = features.numbers[found] if features.keys[found] else -1
    scratch.cached[to] = key
    for k in range(sums.shape[1]):
        sums[to, k] = 0
    is_label = number < 0 and len(word) >= len(_LABEL)
    for k in range(len(_LABEL) * is_label):
        is_label &= word[k] == _LABEL[k]
    if is_label or number >= features.words:
        sums[to, sums.shape[1] - 1] = -1
        return
    if number >= 0:
        _add_row(features, number, sums, to)
    if not (has_grams and features.longest):
        return
    padded, size = scratch.word, len(word) + 2
    padded[0], padded[size - 1] = _OPEN, _CLOSE
    for k in range(len(word)):
        padded[k + 1] = word[k]
    for start in range(size):
        at, length, hashed = start, 0, int(np.int32(_FNV_START))
        while padded[start] & 0xC0 != 0x80 and at < size and length < features.longest:
            hashed, at = _fnv(hashed, padded[u64(at)]), at + 1
            if at == size or padded[u64(at)] & 0xC0 != 0x80:
                length += 1
                if length >= features.shortest and not (length == 1 and (start == 0 or at == size)):
                    bucket = np.int64(np.uint32(hashed) % np.uint32(features.buckets))
                    _add_bucket(features, int(bucket), sums, to)


@kernel
def _sum_rows(features: Features, text: Bytes, bounds: Positions, scratch: _Scratch, sums: Matrix) -> None:
    block, recent, mask, width = scratch.block, scratch.recent, len(scratch.cached) - 1, sums.shape[1]
    _, last_key, last_hash = _hash_word(_END, 0, len(_END), False)
    for doc in range(len(sums)):
        at, end, words, has_ended = bounds[doc], bounds[doc + 1], 0, False
        while not has_ended:
            count = pending = 0
            while count < _BLOCK and not has_ended:
                while at < end and _is_space(text[u64(at)]):
                    at += 1
                stop, key, hashed = _hash_word(text, at, end, True)
                if has_ended := at == end or key == last_key:
                    key, hashed = last_key, last_hash
                block[count, 0], block[count, 1], block[count, 2], block[count, 3] = at, stop, key, hashed
                prefetch(scratch.cached, np.int64(key) & mask)
                at, count = stop, count + 1
            for k in range(count):
                key, slot = u64(block[k, 2]), block[k, 2] & mask
                if scratch.cached[slot] != key:
                    _cache_word(
                        features, text[block[k, 0] : block[k, 1]], key, key != last_key, scratch, slot
                    )
                if scratch.sums[slot, width - 1] < 0:
                    continue
                for column in range(width):
                    sums[doc, column] += scratch.sums[slot, column]
                for length in range(min(words, features.word_grams - 1), 0, -1):
                    recent[length] = recent[length - 1] * GRAM_FACTOR + u64(block[k, 3])
                    scratch.pending[pending], pending = recent[length] % u64(features.buckets), pending + 1
                recent[0], words = block[k, 3], words + 1
            for k in range(pending):
                _add_bucket(features, scratch.pending[k], sums, doc)
