"""The BPE engine: split a stream into words, and merge those that the cache lacks."""

from collections.abc import Sequence

from numpy import uint64 as u

from corpusmill.encoders.base import Encoder
from corpusmill.encoders.bpe.merging import FAILED, Merges, Symbols, make_symbols, merge_word
from corpusmill.encoders.bpe.rules import Rule, Shape
from corpusmill.encoders.bpe.short_words import merge_short_words
from corpusmill.encoders.bpe.splitting import Splitter, make_splitter, split_by_pattern
from corpusmill.encoders.compiled.engine import WordEngine
from corpusmill.encoders.compiled.rewriting import Pass
from corpusmill.encoders.compiled.stream import PADDING_BYTES, SPACE, Bytes, i64
from corpusmill.encoders.compiled.word_cache import (
    IdsOut,
    Window,
    look_up,
    remember_word,
    split_at_spaces,
    write_known,
)
from corpusmill.native.jit import kernel

NAME = "the compiled BPE encoder"
_CACHE_MB = 32  # On English, half that is 6% slower.


def make_engine(encoder: Encoder, passes: Sequence[Pass], rule: Rule, merges: Merges) -> WordEngine:
    splitter, holds_space = make_splitter(rule), merges.joins.reshape(256, 256)[SPACE]

    def encode_words(stream: Bytes, window: Window, out: IdsOut) -> None:
        _encode(splitter, holds_space, merges, stream, window, make_symbols(), out)

    return WordEngine(NAME, encoder, passes, encode_words, _CACHE_MB)


@kernel
def _encode(
    splitter: Splitter,
    holds_space: Bytes,
    merges: Merges,
    text: Bytes,
    window: Window,
    symbols: Symbols,
    out: IdsOut,
) -> None:
    at = written = doc = i64(0)
    while at < len(text) - PADDING_BYTES:
        if splitter.shape == Shape.SPACES.value:
            count = split_at_spaces(text, at, holds_space, window.cuts)
        else:
            count = split_by_pattern(splitter, text, at, window.cuts)
        merge_short_words(merges, text, window, look_up(text, window, count), symbols, out, written)
        w, at = i64(0), window.cuts[u(count)]
        while True:
            w, written, doc = write_known(text, window, w, count, out, written, doc)
            if w == count:
                break
            start, stop = window.cuts[u(w)], window.cuts[u(w + 1)]
            end = merge_word(merges, text, start, stop, window.piece_cache, symbols, out, written)
            if end == FAILED:
                out.deferred[min(doc, len(out.deferred) - 1)] = True
            else:
                remember_word(window, w, out.ids, written, end)
                written = end
            w += 1
