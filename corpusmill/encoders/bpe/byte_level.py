"""Engines for byte-level BPE, from a `tokenizer.json` or from tiktoken's ranks."""

from collections.abc import Mapping

import numpy as np

from corpusmill.encoders.base import Encoder, UnsupportedError
from corpusmill.encoders.bpe.documents import make_engine
from corpusmill.encoders.bpe.merging import Merges, make_merges
from corpusmill.encoders.bpe.rules import RULES, SMOLLM, Rule
from corpusmill.encoders.bpe.vocabulary import (
    ABSENT,
    Pairs,
    Vocabulary,
    by_id,
    every_split,
    listed_pairs,
    make_vocabulary,
)
from corpusmill.encoders.compiled import unicode
from corpusmill.encoders.compiled.description import Description, Step, with_added_tokens
from corpusmill.encoders.compiled.engine import WordEngine
from corpusmill.encoders.compiled.nfc import composing
from corpusmill.encoders.compiled.rewriting import Prefix, deferring, spacing

# A tokenizer.json spells each byte as a printable character: most as themselves, the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_LETTERS = frozenset(map(chr, [*_PRINTABLE, *range(256, 256 + len(_OTHERS))]))
_TO_LATIN_1 = [*range(256), *_OTHERS]
_IN_UTF8 = [*range(0xC0), *range(0xC2, 0xF5)]


def from_json(encoder: Encoder, description: Description) -> WordEngine:
    model = description.config["model"]
    rule, adds_space = _splitting(description.splitters)
    if description.normalizers == [{"type": "NFC"}]:
        passes = with_added_tokens(description, composing())
    elif description.normalizers:
        raise UnsupportedError("its normalizer is not NFC")
    else:
        passes = with_added_tokens(description, [])
    if (
        rule == SMOLLM
    ):  # `Digits` follows the Unicode of the library's compiler, which adds numerals in plane 1.
        passes.append(
            deferring([span for span in unicode.ranges("unassigned") if 0x10000 <= span.start < 0x1F000])
        )
    if adds_space:
        passes.append(spacing(Prefix.UNSPACED, marks=False))

    spellings = by_id(model["vocab"], "")
    foreign = {token for token in spellings if not _LETTERS.issuperset(token)}
    # The releases of the library differ in what they make of such an entry.
    if foreign - {token["content"] for token in description.config["added_tokens"]}:
        raise UnsupportedError("its vocabulary has entries that are not spelled as bytes")
    tokens = [
        b"" if token in foreign else token.translate(_TO_LATIN_1).encode("latin-1") for token in spellings
    ]
    merges = _merges(make_vocabulary(tokens), listed_pairs(model), bool(model.get("ignore_merges")))
    if (model.get("unk_token") or model.get("byte_fallback")) and ABSENT in merges.byte_ids[_IN_UTF8]:
        raise UnsupportedError("its vocabulary lacks some bytes, and has a stand-in for them")
    return make_engine(encoder, passes, rule, merges)


def from_ranks(encoder: Encoder, ranks: Mapping[bytes, int], rule: Rule, *, nfc: bool) -> WordEngine:
    tokens = by_id(ranks, b"")
    vocabulary = make_vocabulary(tokens)
    pairs = every_split(vocabulary, np.arange(len(tokens)))
    return make_engine(encoder, composing() if nfc else [], rule, _merges(vocabulary, pairs, True))


def _merges(vocabulary: Vocabulary, pairs: Pairs, whole_words: bool) -> Merges:
    single = np.flatnonzero(np.diff(vocabulary.bounds) == 1)
    byte_ids = np.full(256, ABSENT, np.int32)
    byte_ids[vocabulary.text[vocabulary.bounds[single]]] = single
    return make_merges(vocabulary, pairs, byte_ids, np.zeros(0, np.int32), whole_words=whole_words)


def _splitting(steps: list[Step]) -> tuple[Rule, bool]:
    """The rule of a pre-tokenizer that ends in `ByteLevel`, and whether it puts a space before a text."""
    *before, last = steps
    adds_space, has_pattern = last["add_prefix_space"], last.get("use_regex", True)
    if has_pattern and not before:
        return RULES["gpt2"], adds_space
    if has_pattern and not adds_space and before == [{"type": "Digits", "individual_digits": True}]:
        return SMOLLM, False
    if not has_pattern and not adds_space:
        patterns = tuple(map(_isolated_pattern, before))
        for rule in RULES.values():
            if rule.patterns == patterns:
                return rule, False
    raise UnsupportedError("it splits text into words by a rule of its own")


def _isolated_pattern(step: Step) -> str | None:
    match step:
        # Patterns other than DeepSeek's leave nothing unmatched, so keeping only the matches is the same.
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True}:
            return None if pattern in RULES["deepseek"].patterns else pattern
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern.replace("\r", r"\r").replace("\n", r"\n")
    return None
