"""The engine for a Unigram `tokenizer.json`, in which each word is searched by itself."""

import base64
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from numpy import uint64 as u
from numpy.typing import NDArray

from corpusmill.encoders.base import Encoder, UnsupportedError
from corpusmill.encoders.compiled.rewriting import (
    JsonConfig,
    Pass,
    Prefix,
    prepend_scheme,
    space_pass,
    with_added_tokens,
)
from corpusmill.encoders.compiled.stream import PADDING_BYTES, SPACE_MARK, Bytes, Int32s, Int64s, decode, i64
from corpusmill.encoders.compiled.word_cache import (
    KEY_BYTES,
    IdsOut,
    Window,
    WordEngine,
    cache_word,
    look_up,
    split_at_spaces,
    write_cached,
    write_id,
)
from corpusmill.encoders.unigram.lattice import Lattice, choose_pieces, find_pieces, make_lattice, trace_word
from corpusmill.encoders.unigram.model import NAME, UNKNOWN_PENALTY, Pieces, build_pieces
from corpusmill.encoders.unigram.normalizer import charmap_pass
from corpusmill.encoders.unigram.viterbi import Paths, make_paths, viterbi
from corpusmill.native.jit import inline, kernel

_STRIP_RIGHT = {"type": "Strip", "strip_left": False, "strip_right": True}
_SQUEEZES = [{"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": space} for space in " \u2581"]


class _Scratch(NamedTuple):
    lattice: Lattice
    ends: Int64s  # Where each word ends in the lattice, after a leading 0.
    ids: Int32s  # Of one word.


def from_json(encoder: Encoder, file: JsonConfig) -> WordEngine:
    model = file.config["model"]
    passes = _passes(file)
    if model.get("byte_fallback") or model.get("unk_id") is None:
        raise UnsupportedError("its Unigram model has byte fallback, or no unknown piece")
    texts = [text for text, _ in model["vocab"]]
    scores = _parse_scores_as_tokenizers([score for _, score in model["vocab"]])
    unknown = model["unk_id"]
    if " " not in texts[unknown]:  # Text that spells it would score otherwise than an unknown character.
        raise UnsupportedError("its unknown piece is not a special token")
    if scores.min() >= UNKNOWN_PENALTY:  # Unknown characters could then beat a piece that spells them.
        raise UnsupportedError("its scores are not logarithms of probabilities")
    scores[unknown] = scores.min() - UNKNOWN_PENALTY
    ids = np.array(
        [index for index, text in enumerate(texts) if text and " " not in text and "\u2581" not in text[1:]]
    )
    pieces = build_pieces(texts, ids, scores, unknown, space=int(SPACE_MARK), in_float32=False)

    def encode_words(stream: Bytes, window: Window, out: IdsOut) -> None:
        scratch = _Scratch(
            make_lattice(), np.zeros(len(window.missed) + 1, np.int64), np.empty(KEY_BYTES, np.int32)
        )
        _encode(pieces, np.zeros(256, np.uint8), stream, window, scratch, make_paths(len(stream)), out)

    return WordEngine(NAME, encoder, passes, encode_words, cache_mb=16)


def _passes(file: JsonConfig) -> list[Pass]:
    match file.splitters:
        case [*before, {"type": "Metaspace", "replacement": "\u2581"} as last] if (
            before in ([], [{"type": "WhitespaceSplit"}])
            and prepend_scheme(last) == "always"
            and last.get("split") is not False
        ):
            pass
        case _:
            raise UnsupportedError("it splits text into words by a rule of its own")
    steps, normalizers = file.normalizers, []
    if steps and steps[0]["type"] == "Precompiled":
        normalizers.append(charmap_pass(base64.b64decode(steps.pop(0)["precompiled_charsmap"])))
    trims = steps[:1] == [_STRIP_RIGHT]
    if steps[trims:] not in ([], _SQUEEZES[:1], *([] if before else [_SQUEEZES[1:]])):
        raise UnsupportedError("it has a normalizer of its own")
    spaces = space_pass(Prefix.UNSPACED, squeeze=bool(steps[trims:]), split=bool(before), trim_end=trims)
    return [*with_added_tokens(file, normalizers, changes_spaces=bool(steps)), spaces]


def _parse_scores_as_tokenizers(scores: list[Any]) -> NDArray[np.float64]:
    """It turns a number's digits into a float and then scales that, which rounds twice. That last bit decides ties."""
    numbers = pc.split_pattern(pa.array([orjson.dumps(scores)[1:-1].decode()]), ",").flatten()
    if pc.any(pc.match_substring(numbers, "e")).as_py():
        parts = pc.split_pattern(pc.binary_join_element_wise(numbers, "0", "e"), "e")
        numbers = pc.list_element(parts, 0)
        exponents = np.asarray(pc.list_element(parts, 1).cast(pa.float64()))
    else:
        exponents = np.zeros(len(numbers))
    digits = np.asarray(pc.replace_substring(numbers, ".", "").cast(pa.float64()))
    point = np.asarray(pc.find_substring(numbers, "."))
    exponents = exponents - np.where(point < 0, 0, np.asarray(pc.binary_length(numbers)) - point - 1)
    powers = np.array([float(f"1e{n}") for n in range(309)])[np.abs(exponents).astype(int).clip(max=308)]
    return np.asarray(np.where(exponents < 0, digits / powers, digits * powers))


@inline
def _solve_short_words(
    pieces: Pieces, text: Bytes, window: Window, misses: int, scratch: _Scratch, out: IdsOut, written: int
) -> None:
    """Cache the missed words whose split rounding cannot change. The output from `written` on is scratch space."""
    lattice, ends = scratch.lattice, scratch.ends
    words = count = i64(0)
    while words < misses and count + KEY_BYTES <= len(lattice.points):
        w = window.missed[u(words)]
        at, stop = window.cuts[u(w)] + 1, window.cuts[u(w + 1)]
        lattice.points[u(count)], count = SPACE_MARK, count + 1  # Every word begins with a space.
        while at < stop:
            lattice.points[u(count)], at = decode(text, at)
            count += 1
        ends[u(words + 1)], words = count, words + 1
    find_pieces(pieces, lattice, count)
    choose_pieces(lattice, count)
    for m in range(words):
        first, margin = trace_word(pieces, lattice, ends[u(m)], ends[u(m + 1)], scratch.ids, len(scratch.ids))
        end, last = written, -1
        for i in range(first, len(scratch.ids)):
            piece = i64(scratch.ids[u(i)])
            if piece != pieces.unknown or last != piece:
                end = write_id(out.ids, end, out.width, piece)
            last = piece
        if margin > 0:
            cache_word(window, window.missed[u(m)], out.ids, written, end)


@kernel
def _encode(
    pieces: Pieces,
    holds_space: Bytes,
    text: Bytes,
    window: Window,
    scratch: _Scratch,
    paths: Paths,
    out: IdsOut,
) -> None:
    at = written = doc = i64(0)
    while at < len(text) - PADDING_BYTES:
        count = split_at_spaces(text, at, holds_space, window.cuts)
        _solve_short_words(pieces, text, window, look_up(text, window, count), scratch, out, written)
        w, at = i64(0), window.cuts[u(count)]
        while True:
            w, written, doc = write_cached(text, window, w, count, out, written, doc)
            if w == count:
                break
            start, stop = window.cuts[u(w)], window.cuts[u(w + 1)]
            end = viterbi(pieces, text, start, stop, 0.0, paths, out.ids, written, out.width)[1]
            cache_word(window, w, out.ids, written, end)
            w, written = w + 1, end
