"""Passes that rewrite a stream before it is split into words: added tokens, prefix spaces and fallbacks.

A pass copies the text between the places that its `stop_table` finds, so it costs little where it has
nothing to do.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy import uint64 as u

from corpusmill.arrow import string_buffers
from corpusmill.encoders.base import UnsupportedError
from corpusmill.encoders.compiled import unicode
from corpusmill.encoders.compiled.stream import (
    END,
    FALLBACK,
    FIRST_ID,
    FULL,
    MARKER,
    PADDING_BYTES,
    SPACE,
    SPACE_MARK,
    Buffers,
    Bytes,
    Int64s,
    copy,
    decode,
    i64,
    join_documents,
    lacks_room,
    marker_bytes,
    next_stop,
    previous,
    put,
    stop_table,
)
from corpusmill.native.jit import inline, kernel

# Reads a padded stream and writes to a target. Gives the size written, or FULL.
Pass: TypeAlias = Callable[[Bytes, Bytes], int]
Step = dict[str, Any]  # A normalizer or a pre-tokenizer of a tokenizer.json.


def rewrite(texts: pa.Array, passes: Sequence[Pass], buffers: Buffers) -> Bytes:
    """The padded stream of these documents after the passes. It lasts until the buffers' next use."""
    stream = join_documents(*string_buffers(texts), buffers)
    for write in passes:
        target = buffers.other_than(stream, len(stream) + len(stream) // 4 + (1 << 16))
        while (size := write(stream, target)) == FULL:
            target = np.empty(2 * len(target), np.uint8)
        target[size : size + PADDING_BYTES] = 0xFF
        stream = target[: size + PADDING_BYTES]
    return stream


class Replacement(NamedTuple):
    text: bytes
    strips_left: bool = False  # The whitespace on that side of the match goes too.
    strips_right: bool = False


def token_marker(token_id: int) -> bytes:
    if FIRST_ID + token_id >= unicode.POINTS:
        raise UnsupportedError(f"an added token has the id {token_id:,}")
    return marker_bytes(int(FIRST_ID) + token_id)


class _Trie(NamedTuple):
    """The strings' prefixes, shortest first and then in order, so that a node's children are neighbours."""

    stops: Bytes
    labels: Bytes
    children: Int64s  # Those of node n are `children[n]` up to `children[n + 1]`.
    bounds: Int64s  # Likewise its replacement in `texts`, which is empty if no string ends there.
    texts: Bytes
    strips: Bytes  # Bit 0 for the left, and bit 1 for the right.
    whitespace: Bytes


def replace_pass(replacements: Mapping[bytes, Replacement]) -> Pass:
    """A pass that replaces these strings: the leftmost first, and of those the longest."""
    prefixes = {string[:size] for string in replacements for size in range(len(string) + 1)}
    nodes = sorted(prefixes, key=lambda prefix: (len(prefix), prefix))
    number = {prefix: node for node, prefix in enumerate(nodes)}
    parents = [number[prefix[:-1]] for prefix in nodes[1:]]
    found = [replacements.get(prefix, Replacement(b"")) for prefix in nodes]
    trie = _Trie(
        stops=stop_table(replacements),
        labels=np.array([0, *(prefix[-1] for prefix in nodes[1:])], np.uint8),
        children=np.searchsorted(parents, np.arange(len(nodes) + 1)) + 1,
        bounds=np.cumsum([0, *(len(each.text) for each in found)]),
        texts=np.frombuffer(bytearray().join([*(each.text for each in found), bytes(64)]), np.uint8),
        strips=np.array([each.strips_left + 2 * each.strips_right for each in found], np.uint8),
        whitespace=_whitespace(),
    )
    return partial(_replace, trie)


class Prefix(IntEnum):
    """Which segments of text, between added tokens and a document's ends, get a prefix space."""

    NONE = 0
    ALL = 1
    UNSPACED = 2  # Those that do not begin with one.
    FIRST_UNSPACED = 3  # The same, but only at a document's start.


class _Spacing(NamedTuple):
    stops: Bytes
    whitespace: Bytes
    prefix: int
    mark: int
    squeeze: bool
    split: bool
    trim_end: bool


def space_pass(
    prefix: Prefix, *, marks: bool = True, squeeze: bool = False, split: bool = False, trim_end: bool = False
) -> Pass:
    """A pass that adds the prefix, after these steps.

    With `marks`, a literal U+2581 becomes a space, since a vocabulary spells both alike. With `squeeze`,
    a run of spaces becomes one. With `split`, any whitespace only parts words: each has one space before
    it. With `trim_end`, whitespace at the end of a segment is removed.
    """
    mark = SPACE_MARK if marks else SPACE
    openings = [chr(mark).encode()] * marks + [b"  "] * squeeze
    if split:
        blanks = [chr(point).encode() for point in unicode.points("whitespace")]
        openings += [blank for blank in blanks if blank != b" "]
        openings += [
            b" " + after for after in (*blanks, chr(mark).encode(), b"\xf4", b"\xf5", b"\xf6", b"\xf7")
        ]
    rules = _Spacing(stop_table(openings), _whitespace(), int(prefix), int(mark), squeeze, split, trim_end)
    return partial(_space, rules)


def fallback_pass(ranges: Sequence[range]) -> Pass:
    """A pass that sends each document with one of these characters to the reference library."""
    marked = np.zeros(unicode.POINTS, np.bool_)
    for span in ranges:
        marked[span.start : span.stop] = True
    # Runs of 64 code points share their first two bytes.
    points = (point for span in ranges for point in (*span[::64], span[-1]))
    return partial(_mark_fallback, stop_table(chr(point).encode() for point in points), marked.view(np.uint8))


class JsonConfig(NamedTuple):
    """A `tokenizer.json` that the library has loaded, and that is therefore well-formed."""

    config: dict[str, Any]
    ids: Mapping[str, int]  # Of the added tokens that are matched in text.
    merges: tuple[Sequence[str], Sequence[str]] = (), ()  # For BPE: the left tokens, and the right ones.

    @property
    def normalizers(self) -> list[Step]:
        return _steps(self.config.get("normalizer"), "normalizers")

    @property
    def splitters(self) -> list[Step]:
        return _steps(self.config.get("pre_tokenizer"), "pretokenizers")


def _steps(step: Step | None, key: str) -> list[Step]:
    if step is None:
        return []
    return [each for part in step[key] for each in _steps(part, key)] if key in step else [step]


def prepend_scheme(metaspace: Step) -> str:
    """Older files have `add_prefix_space` in its place, which the library takes only if it is true."""
    return str(metaspace.get("prepend_scheme", "always"))


def with_added_tokens(
    file: JsonConfig, normalizers: Sequence[Pass], *, changes_spaces: bool = False
) -> list[Pass]:
    """The normalisers, with a pass before them and one after them for the tokens that are matched there.

    `changes_spaces` says that the file's normaliser also does what a later pass does here.
    """
    tokens = file.config["added_tokens"]
    raw, normal = ([token for token in tokens if token["normalized"] == flag] for flag in (False, True))
    after = _added_token_pass(normal, file.ids, normalizers)
    if after and changes_spaces:
        raise UnsupportedError("its added tokens are matched after its spaces are rewritten")
    return [*_added_token_pass(raw, file.ids, []), *normalizers, *after]


def _added_token_pass(tokens: list[Step], ids: Mapping[str, int], normalizers: Sequence[Pass]) -> list[Pass]:
    if not any(token["content"] in ids for token in tokens):
        return []
    spellings = [_normalized(token["content"], normalizers) for token in tokens]
    if not all(spellings) or len(set(spellings)) < len(spellings):
        raise UnsupportedError("an added token is empty, or is spelled like another")
    # The library looks for the next token inside the whitespace that one has stripped.
    overlap = any(spelling[:4].decode(errors="ignore")[:1].isspace() for spelling in spellings)
    replacements = {}
    for token, spelling in zip(tokens, spellings, strict=True):
        if token["content"] not in ids:  # It stays text, but no other token is found inside it.
            replacements[spelling] = Replacement(spelling)
        elif token["single_word"] or (token["rstrip"] and overlap):
            replacements[spelling] = Replacement(marker_bytes(int(FALLBACK)))
        else:
            marker = token_marker(ids[token["content"]])
            replacements[spelling] = Replacement(marker, token["lstrip"], token["rstrip"])
    return [replace_pass(replacements)]


def _normalized(text: str, normalizers: Sequence[Pass]) -> bytes:
    if not normalizers:
        return text.encode()
    stream = rewrite(pa.array([text], pa.large_string()), normalizers, Buffers())
    return stream[: -PADDING_BYTES - 4].tobytes()  # Without the marker of its end.


@cache
def _whitespace() -> Any:
    return unicode.class_table({"whitespace": 1}, np.uint8)


@inline
def _after_whitespace(text: Bytes, at: int, whitespace: Bytes) -> int:
    while True:
        point, after = decode(text, at)
        if not whitespace[u(point)]:
            return at
        at = after


@inline
def _before_whitespace(text: Bytes, at: int, floor: int, whitespace: Bytes) -> int:
    while at > floor and whitespace[u(decode(text, previous(text, at, floor))[0])]:
        at = previous(text, at, floor)
    return at


@inline
def _longest_match(trie: _Trie, text: Bytes, at: int) -> tuple[int, int]:
    """The node of the longest string at `text[at]`, or 0, and where it ends."""
    node = found = end = 0
    while True:
        child, last = trie.children[u(node)], trie.children[u(node + 1)]
        while child < last and trie.labels[u(child)] != text[u(at)]:
            child += 1
        if child == last:
            return found, end
        node, at = child, at + 1
        if trie.bounds[u(node + 1)] > trie.bounds[u(node)]:
            found, end = node, at


@kernel
def _replace(trie: _Trie, source: Bytes, target: Bytes) -> int:
    at = to = i64(0)
    size = len(source) - PADDING_BYTES
    while at < size:
        stop = min(next_stop(source, at, trie.stops), size - 1)
        node, end = _longest_match(trie, source, stop)
        first, last = trie.bounds[u(node)], trie.bounds[u(node + 1)]
        if lacks_room(target, to, source, at, last - first):
            return FULL
        if node == 0:
            to, at = copy(target, to, source, at, stop + 1), stop + 1
            continue
        to = copy(target, to, source, at, stop)
        if trie.strips[u(node)] & 1:
            to = _before_whitespace(target, to, i64(0), trie.whitespace)
        to = copy(target, to, trie.texts, first, last)
        at = _after_whitespace(source, end, trie.whitespace) if trie.strips[u(node)] & 2 else end
    return to


@kernel
def _mark_fallback(stops: Bytes, marked: Bytes, source: Bytes, target: Bytes) -> int:
    at = to = i64(0)
    while at < len(source) - PADDING_BYTES:
        if lacks_room(target, to, source, at, i64(8)):
            return FULL
        stop = next_stop(source, at, stops)
        point, after = decode(source, stop)
        to, at = (
            put(target, copy(target, to, source, at, stop), FALLBACK if marked[u(point)] else point),
            after,
        )
    return to


@kernel
def _space(rules: _Spacing, source: Bytes, target: Bytes) -> int:
    at = to = kept = i64(0)  # Trimming leaves `target[:kept]` alone.
    wants_prefix = rules.prefix != Prefix.NONE.value
    while at < len(source) - PADDING_BYTES:
        if lacks_room(target, to, source, at, i64(8)):
            return FULL
        point, after = decode(source, at)
        if point >= MARKER:
            if rules.trim_end:
                to = _before_whitespace(target, to, kept, rules.whitespace)
            to, at = put(target, to, point), after
            only_first = rules.prefix == Prefix.FIRST_UNSPACED.value
            wants_prefix = point == END if only_first else rules.prefix != Prefix.NONE.value
            continue
        if rules.split and rules.whitespace[u(point)]:
            at = _after_whitespace(source, after, rules.whitespace)
            following = decode(source, at)[0]
            wants_prefix = False
            if following < MARKER and following != rules.mark:
                to = put(target, to, SPACE)
            continue
        is_space = (point == SPACE) | (point == rules.mark)
        if wants_prefix and (rules.prefix == Prefix.ALL.value or not is_space):
            to = put(target, to, SPACE)
        to, wants_prefix = put(target, to, SPACE if is_space else point), False
        if point == SPACE_MARK:
            kept = to
        while rules.squeeze and point == SPACE and source[u(after)] == SPACE:
            after += 1
        at = next_stop(source, after, rules.stops)
        to = copy(target, to, source, after, at)
    return to
