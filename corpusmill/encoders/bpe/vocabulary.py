"""A vocabulary as a hash table of byte strings, and the table of the pairs that merge."""

from collections.abc import Mapping, Sequence
from operator import add
from typing import Any, AnyStr, NamedTuple

import numpy as np
from numpy import uint64 as u

from corpusmill.arrow import bounds_of
from corpusmill.encoders.base import UnsupportedError
from corpusmill.encoders.compiled.stream import Bytes, Int32s, Int64s, i64
from corpusmill.encoders.compiled.word_cache import MASKS
from corpusmill.native.intrinsics import load64, prefetch
from corpusmill.native.jit import inline, kernel, step

# A merge packs its rank, a position and the merged id into one integer, so the minimum is the next merge.
BITS = 21
_RANK_AT, FIELD = 2 * BITS, (1 << BITS) - 1
NO_MERGE = i64((1 << 63) - 1)
ABSENT = -1


class Vocabulary(NamedTuple):
    text: Bytes  # Token n is `text[bounds[n]:bounds[n + 1]]`, which is empty if no text can give it.
    bounds: Int64s
    slots: Int32s  # Ids by hash, or ABSENT.


class Pairs(NamedTuple):
    """Each array has an entry for each pair of tokens that merges."""

    left: Int64s
    right: Int64s
    merged: Int64s
    rank: Int64s


def by_id(ids: Mapping[AnyStr, int], empty: AnyStr) -> list[AnyStr]:
    """The tokens in the order of their ids, with `empty` in any gaps."""
    if max(ids.values()) >= FIELD or len(set(ids.values())) < len(ids):
        raise UnsupportedError(f"two of its tokens share an id, or an id is above {FIELD - 1:,}")
    tokens = [empty] * (max(ids.values()) + 1)
    for token, index in ids.items():
        tokens[index] = token
    return tokens


def make_vocabulary(tokens: Sequence[bytes]) -> Vocabulary:
    """From each id's bytes."""
    if len(tokens) > FIELD:
        raise UnsupportedError(f"it has {len(tokens):,} ids")
    bounds = bounds_of(np.fromiter(map(len, tokens), np.int64, len(tokens)))
    text = np.frombuffer(bytearray().join([*tokens, bytes(8)]), np.uint8)
    vocabulary = Vocabulary(text, bounds, np.full(2 << len(tokens).bit_length(), ABSENT, np.int32))
    _fill_vocabulary(vocabulary)
    return vocabulary


def listed_pairs(model: dict[str, Any], lefts: Sequence[str], rights: Sequence[str]) -> Pairs:
    """The merges of a `tokenizer.json`."""
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise UnsupportedError("its tokens mark where in a word they stand")
    left, right, merged = (
        np.fromiter(map(model["vocab"].__getitem__, tokens), np.int64, len(lefts))
        for tokens in (lefts, rights, map(add, lefts, rights))
    )
    return Pairs(left, right, merged, np.arange(len(lefts)))


def all_splits(vocabulary: Vocabulary, ranks: Int64s) -> Pairs:
    """For a model that merges any two neighbours that spell a token, by that token's rank."""
    found = np.empty((3, len(vocabulary.text)), np.int64)
    left, right, merged = found[:, : _find_splits(vocabulary, found)].copy()
    return Pairs(left, right, merged, ranks[merged])


def make_pair_table(pairs: Pairs) -> Int64s:
    """An open-addressing hash table from a pair to its merge. Of a pair that is listed twice, the last counts."""
    if pairs.rank.max(initial=0) >= FIELD:
        raise UnsupportedError(f"it has {len(pairs.rank):,} merges")
    # The load factor is low, so that one probe is nearly always enough.
    table = np.empty(8 << len(pairs.rank).bit_length(), np.int64)
    table[::2], table[1::2] = ABSENT, NO_MERGE
    _fill_pairs(table, pairs.left << BITS | pairs.right, pairs.rank << _RANK_AT | pairs.merged)
    return table


@inline
def _mix(value: int) -> int:
    return i64(u(value) * u(0x9E3779B97F4A7C15) >> u(32))


@inline
def _pair_slot(table: Int64s, pair: int) -> int:
    slot = _mix(pair) & len(table) - 2
    while (table[u(slot)] != pair) & (table[u(slot)] != ABSENT):
        slot = slot + 2 & len(table) - 2
    return slot


@inline
def prefetch_pair(table: Int64s, left: int, right: int) -> None:
    prefetch(table, _mix(left << BITS | right) & len(table) - 2)


@inline
def merge_of(table: Int64s, left: int, right: int) -> int:
    merge: int = table[u(_pair_slot(table, left << BITS | right) + 1)]
    return merge


@inline
def _load_masked(text: Bytes, at: int, stop: int) -> int:
    bits: int = load64(text, at) & MASKS[u(2 * min(stop - at, 8))]
    return bits


@step
def _token_slot(vocabulary: Vocabulary, text: Bytes, start: int, stop: int) -> int:
    slot = stop - start
    for at in range(start, stop, 8):
        bits = _load_masked(text, at, stop)
        slot = _mix(slot + bits + (bits >> 29))
    while True:
        slot = slot + 1 & len(vocabulary.slots) - 1
        token = vocabulary.slots[u(slot)]
        if token == ABSENT:
            return slot
        first, last, at = vocabulary.bounds[u(token)], vocabulary.bounds[u(token + 1)], start
        if last - first == stop - start:
            while at < stop and _load_masked(text, at, stop) == _load_masked(
                vocabulary.text, first + at - start, last
            ):
                at += 8
            if at >= stop:
                return slot


@inline
def find_token(vocabulary: Vocabulary, text: Bytes, start: int, stop: int) -> int:
    """The id that is spelled `text[start:stop]`, or ABSENT."""
    return i64(vocabulary.slots[u(_token_slot(vocabulary, text, start, stop))])


@kernel
def _fill_vocabulary(vocabulary: Vocabulary) -> None:
    for token in range(len(vocabulary.bounds) - 1):
        start, stop = vocabulary.bounds[token], vocabulary.bounds[token + 1]
        if start < stop:
            vocabulary.slots[_token_slot(vocabulary, vocabulary.text, start, stop)] = token


@kernel
def _find_splits(vocabulary: Vocabulary, found: Int64s) -> int:
    count = 0
    for token in range(len(vocabulary.bounds) - 1):
        start, stop = vocabulary.bounds[token], vocabulary.bounds[token + 1]
        for cut in range(start + 1, stop):
            left = find_token(vocabulary, vocabulary.text, start, cut)
            right = ABSENT if left == ABSENT else find_token(vocabulary, vocabulary.text, cut, stop)
            if right != ABSENT:
                found[0, count], found[1, count], found[2, count] = left, right, token
                count += 1
    return count


@kernel
def _fill_pairs(table: Int64s, pairs: Int64s, merges: Int64s) -> None:
    for i in range(len(pairs)):
        slot = _pair_slot(table, pairs[i])
        table[slot], table[slot + 1] = pairs[i], merges[i]
