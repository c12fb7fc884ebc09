"""Building the BPE engine from each kind of tokenizer file, and its main loop.

Byte-level BPE splits text into words by a pattern. SentencePiece's BPE with byte fallback merges characters,
and takes the whole text as one word. That is cut at each space that no merge reaches across, which changes
no id. Its U+2581 is written as a plain space here, in the text and in the vocabulary.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy import uint64 as u

from corpusmill.encoders.base import Encoder, UnsupportedError
from corpusmill.encoders.bpe.merging import (
    FAILED,
    Merges,
    Symbols,
    make_merges,
    make_symbols,
    merge_short_words,
    merge_word,
)
from corpusmill.encoders.bpe.rules import CL100K, RULES, SMOLLM, Rule, Shape, find_rule
from corpusmill.encoders.bpe.splitting import Splitter, make_splitter, split_by_pattern
from corpusmill.encoders.bpe.vocabulary import (
    ABSENT,
    Pairs,
    Vocabulary,
    all_splits,
    by_id,
    listed_pairs,
    make_vocabulary,
)
from corpusmill.encoders.compiled import unicode
from corpusmill.encoders.compiled.nfc import nfc_passes
from corpusmill.encoders.compiled.rewriting import (
    JsonConfig,
    Pass,
    Prefix,
    Replacement,
    Step,
    fallback_pass,
    prepend_scheme,
    replace_pass,
    space_pass,
    token_marker,
    with_added_tokens,
)
from corpusmill.encoders.compiled.stream import PADDING_BYTES, SPACE, Bytes, i64
from corpusmill.encoders.compiled.unicode import POINTS
from corpusmill.encoders.compiled.word_cache import (
    IdsOut,
    Window,
    WordEngine,
    cache_word,
    look_up,
    split_at_spaces,
    write_cached,
)
from corpusmill.native.jit import kernel

# A tokenizer.json spells each byte as a printable character: most as themselves, the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_LETTERS = frozenset(map(chr, [*_PRINTABLE, *range(256, 256 + len(_OTHERS))]))
_TO_LATIN_1 = [*range(256), *_OTHERS]
_IN_UTF8 = [*range(0xC0), *range(0xC2, 0xF5)]
_MARK = "\u2581"
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _MARK}
_PREPEND_MARK = {"type": "Prepend", "prepend": _MARK}
_SCHEMES = {"always": Prefix.UNSPACED, "first": Prefix.FIRST_UNSPACED, "never": Prefix.NONE}
_NORMAL, _USER_DEFINED, _UNUSED = 1, 4, 5  # SentencePiece's types of piece.
NAME = "the compiled BPE encoder"
_CACHE_MB = 32  # On English, half that is 6% slower.


def byte_level_from_json(encoder: Encoder, file: JsonConfig) -> WordEngine:
    model = file.config["model"]
    rule, adds_space = _pretokenizer_rule(file.splitters)
    if file.normalizers not in ([], [{"type": "NFC"}], nfkc := [{"type": "NFKC"}]):
        raise UnsupportedError("its normalizer is not NFC or NFKC")
    normalizers = nfc_passes(compatibility=file.normalizers == nfkc) if file.normalizers else []
    passes = with_added_tokens(file, normalizers)
    if rule == SMOLLM:
        # `Digits` follows the Unicode of the library's compiler, which adds numerals in plane 1.
        passes.append(
            fallback_pass([span for span in unicode.ranges("unassigned") if 0x10000 <= span.start < 0x1F000])
        )
    if adds_space:
        passes.append(space_pass(Prefix.UNSPACED, marks=False))

    spellings = by_id(model["vocab"], "")
    foreign = {token for token in spellings if not _LETTERS.issuperset(token)}
    # The releases of the library differ in what they make of such an entry.
    if foreign - {token["content"] for token in file.config["added_tokens"]}:
        raise UnsupportedError("its vocabulary has entries that are not spelled as bytes")
    tokens = [
        b"" if token in foreign else token.translate(_TO_LATIN_1).encode("latin-1") for token in spellings
    ]
    merges = _byte_level_merges(
        make_vocabulary(tokens), listed_pairs(model, *file.merges), bool(model.get("ignore_merges"))
    )
    if (model.get("unk_token") or model.get("byte_fallback")) and ABSENT in merges.byte_ids[_IN_UTF8]:
        raise UnsupportedError("its vocabulary lacks some bytes, and has a stand-in for them")
    return _make_engine(encoder, passes, rule, merges)


def from_tiktoken(encoder: Encoder, ranks: Mapping[bytes, int], pattern: str, *, nfc: bool) -> WordEngine:
    rule, tokens = find_rule((pattern,), CL100K), by_id(ranks, b"")
    vocabulary = make_vocabulary(tokens)
    pairs = all_splits(vocabulary, np.arange(len(tokens)))
    return _make_engine(
        encoder, nfc_passes() if nfc else [], rule, _byte_level_merges(vocabulary, pairs, True)
    )


def _byte_level_merges(vocabulary: Vocabulary, pairs: Pairs, whole_words: bool) -> Merges:
    single = np.flatnonzero(np.diff(vocabulary.bounds) == 1)
    byte_ids = np.full(256, ABSENT, np.int32)
    byte_ids[vocabulary.text[vocabulary.bounds[single]]] = single
    return make_merges(vocabulary, pairs, byte_ids, np.zeros(0, np.int32), whole_words=whole_words)


def _pretokenizer_rule(steps: list[Step]) -> tuple[Rule, bool]:
    """The rule of a pre-tokenizer that ends in `ByteLevel`, and whether it puts a space before a text."""
    *before, last = steps
    adds_space, has_pattern = last["add_prefix_space"], last.get("use_regex", True)
    if has_pattern and not before:
        return RULES["gpt2"], adds_space
    if has_pattern and not adds_space and before == [{"type": "Digits", "individual_digits": True}]:
        return SMOLLM, False
    if has_pattern or adds_space:
        raise UnsupportedError("it splits text into words by a rule of its own")
    return find_rule(tuple(map(_isolated_pattern, before))), False


def _isolated_pattern(step: Step) -> str | None:
    match step:
        # Patterns other than DeepSeek's leave nothing unmatched, so keeping only the matches is the same.
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True}:
            return None if pattern in RULES["deepseek"].patterns else pattern
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern.replace("\r", r"\r").replace("\n", r"\n")
    return None


def from_sentencepiece(encoder: Encoder, proto: Any) -> WordEngine:
    trainer, rules = proto.trainer_spec, proto.normalizer_spec
    if not trainer.byte_fallback:
        raise UnsupportedError("it has no byte fallback")
    if rules.precompiled_charsmap or rules.remove_extra_whitespaces:
        raise UnsupportedError("it normalises text")
    if trainer.treat_whitespace_as_suffix or not rules.escape_whitespaces:
        raise UnsupportedError("it has its own way to mark spaces")

    pieces = [(piece.piece, piece.type, piece.score) for piece in proto.pieces]
    for text, kind, _ in pieces:
        if (
            not isinstance(text, str)
            or kind == _UNUSED
            or (len(text) == 1 and kind not in (_NORMAL, _USER_DEFINED))
        ):
            raise UnsupportedError(f"it reserves the piece {text!r}")
    ids = {text: index for index, (text, _, _) in enumerate(pieces)}
    normal = [text if kind == _NORMAL else "" for text, kind, _ in pieces]
    if not ids.keys() >= set("".join(normal)):
        raise UnsupportedError("a piece holds a character that is not a piece itself")

    passes = [space_pass(Prefix.ALL if rules.add_dummy_prefix else Prefix.NONE)]
    user_defined = [text for text, kind, _ in pieces if kind == _USER_DEFINED and " " not in text]
    if user_defined:
        passes.append(
            replace_pass({_token_bytes(text): Replacement(token_marker(ids[text])) for text in user_defined})
        )
    vocabulary = make_vocabulary([_token_bytes(text) for text in normal])
    # Equal scores get equal ranks, and then the leftmost pair merges first.
    _, ranks = np.unique([-score for _, _, score in pieces], return_inverse=True)
    merges = _byte_fallback_merges(ids, normal, vocabulary, all_splits(vocabulary, ranks))
    return _make_engine(encoder, passes, Rule(Shape.SPACES), merges)


def byte_fallback_from_json(encoder: Encoder, file: JsonConfig) -> WordEngine:
    model = file.config["model"]
    if model.get("ignore_merges"):
        raise UnsupportedError("it has both byte fallback and ignore_merges")
    prefix, splits = _prefix_rule(file)
    passes = with_added_tokens(file, [], changes_spaces=bool(file.normalizers))
    tokens = by_id(model["vocab"], "")
    merges = _byte_fallback_merges(
        model["vocab"],
        tokens,
        make_vocabulary([_token_bytes(text) for text in tokens]),
        listed_pairs(model, *file.merges),
    )
    if splits:
        merges.joins.reshape(256, 256)[SPACE] = 0
    return _make_engine(encoder, [*passes, space_pass(prefix)], Rule(Shape.SPACES), merges)


def _prefix_rule(file: JsonConfig) -> tuple[Prefix, bool]:
    """Which text gets a space before it, and whether every space begins a word."""
    match file.splitters:
        # Gemma splits at spaces after it has replaced them all.
        case [] | [{"type": "Split", "pattern": {"String": " "}, "invert": False}]:
            if file.normalizers == [_PREPEND_MARK, _MARK_SPACES]:
                return Prefix.ALL, False
            if file.normalizers == [_MARK_SPACES]:
                return Prefix.NONE, False
        case [{"type": "Metaspace", "replacement": "\u2581"} as step] if not file.normalizers:
            return _SCHEMES[prepend_scheme(step)], step.get("split") is not False
    raise UnsupportedError("it has a normalizer or a pre-tokenizer of its own")


def _token_bytes(token: str) -> bytes:
    """A token with a real space never matches, since the text's spaces have all become marks."""
    return b"" if " " in token else token.replace(_MARK, " ").encode()


def _byte_fallback_merges(
    ids: Mapping[str, int], tokens: Sequence[str], vocabulary: Vocabulary, pairs: Pairs
) -> Merges:
    character_ids = np.full(POINTS, ABSENT, np.int32)
    for index, token in enumerate(tokens):
        if len(token) == 1:
            character_ids[ord(token)] = index
    character_ids[SPACE] = character_ids[ord(_MARK)]
    byte_ids = np.array([ids.get(f"<0x{byte:02X}>", ABSENT) for byte in range(256)], np.int32)
    needed = np.r_[character_ids[:0x80] == ABSENT, np.ones(0x80, np.bool_)]  # Gemma has no byte for a tab.
    if ABSENT in byte_ids[needed] or _MARK not in ids:
        raise UnsupportedError("its vocabulary lacks a byte, or the mark for a space")
    if np.isin(np.r_[pairs.left, pairs.right], byte_ids).any():
        raise UnsupportedError("it merges the tokens that stand for bytes")
    return make_merges(vocabulary, pairs, byte_ids, character_ids, whole_words=False)


def _make_engine(encoder: Encoder, passes: Sequence[Pass], rule: Rule, merges: Merges) -> WordEngine:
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
            w, written, doc = write_cached(text, window, w, count, out, written, doc)
            if w == count:
                break
            start, stop = window.cuts[u(w)], window.cuts[u(w + 1)]
            end = merge_word(merges, text, start, stop, window.piece_cache, symbols, out, written)
            if end == FAILED:
                out.falls_back[min(doc, len(out.falls_back) - 1)] = True
            else:
                cache_word(window, w, out.ids, written, end)
                written = end
            w += 1
