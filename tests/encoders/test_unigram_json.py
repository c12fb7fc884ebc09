"""The compiled Unigram encoder against the tokenizers library, 0.2x or 1.x, on each form of tokenizer.json."""

import base64
import functools
import random

import pytest
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from support.tokenizers import (
    UNIGRAM,
    added_token,
    check_json,
    every_character,
    hard_texts,
    in_turn,
    metaspace,
    normalizers,
    tokenizer_config,
    train_sentencepiece,
)

TEXTS = [text for text in hard_texts(2500) if "<unk>" not in text]
AT_WHITESPACE = in_turn({"type": "WhitespaceSplit"}, metaspace())
STRIP = {"type": "Strip", "strip_left": False, "strip_right": True}


def squeeze(space):
    return {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": space}


@functools.cache
def trained():
    return ModelProto.FromString(
        train_sentencepiece(model_type="unigram", byte_fallback=False, normalization_rule_name="nmt_nfkc")
    )


def charmap():
    content = base64.b64encode(trained().normalizer_spec.precompiled_charsmap).decode()
    return {"type": "Precompiled", "precompiled_charsmap": content}


def like_t5(vocab=None, added=(), **parts):
    vocab = vocab or [[piece.piece, piece.score] for piece in trained().pieces[3:]]
    model = {"type": "Unigram", "unk_id": 0, "vocab": [["<unk>", 0.0], *vocab]}
    parts = {"normalizer": charmap(), "pre_tokenizer": AT_WHITESPACE} | parts
    return tokenizer_config(model, added_tokens=[added_token("<unk>", 0, special=True), *added], **parts)


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize(
    ("steps", "splitter"),
    [
        ([], AT_WHITESPACE),
        ([], metaspace()),
        ([squeeze(" ")], metaspace()),
        ([squeeze(" ")], AT_WHITESPACE),
        ([STRIP, squeeze("▁")], metaspace()),
    ],
)
def test_forms(tmp_path, mapped, steps, splitter):
    added = [added_token("<tool>", 9000, lstrip=True), added_token("ﬁ", 9001, normalized=not steps)]
    config = like_t5(
        added=added, normalizer=normalizers(*[charmap()] * mapped, *steps), pre_tokenizer=splitter
    )
    check_json(tmp_path, config, UNIGRAM, TEXTS, defers=mapped)


@pytest.mark.parametrize(
    "parts", [{"pre_tokenizer": metaspace(split=False)}, {"normalizer": {"type": "Lowercase"}}]
)
def test_other_forms_go_to_the_library(tmp_path, parts):
    check_json(tmp_path, like_t5(**parts), "tokenizers", TEXTS[:300])


def test_graphemes_that_further_rules_join(tmp_path):
    """After a joiner or a virama, a character may not begin a grapheme, and then its mark is kept."""
    odd = ["\u2122\u200d\u2122\u0301", "\u0915\u094d\u0958\u0301", "\u2122\u0301", "\u0958\u0301"]
    vocab = [[c, -1.0] for c in "▁TM\u0301\u0915\u093c\u094d"]
    check_json(tmp_path, like_t5(vocab), UNIGRAM, [*odd, *TEXTS[:20]], defers=True)


@pytest.mark.parametrize("scale", [1, 1e-7])
def test_ties_fall_as_the_library_reads_and_adds_scores(tmp_path, scale):
    """The same pieces in another order have the same sum, but for rounding."""
    rng, letters = random.Random(0), "abcdefghijklmnopqrstuvwxyz"
    vocab = [[letter * size, -scale * rng.uniform(5, 9)] for letter in letters for size in (1, 2, 3, 5)]
    texts = [first + letter * size for first in "aq" for letter in letters for size in range(20)]
    check_json(tmp_path, like_t5([["▁", -3 * scale], *vocab]), UNIGRAM, [*texts, "a" * 20_001, "abb" * 9000])


@pytest.mark.release
@pytest.mark.parametrize("pattern", ["{}", "ª\u0301{} ", "{0}\u0340\u0301 {0}ª\u0301 "])
def test_every_character_is_mapped_and_joins_a_grapheme_alike(tmp_path, pattern):
    """The map drops the marks of a short grapheme."""
    characters = every_character()
    vocab = [[c, -1.0] for c in ["▁", *characters[0x21:0x2000], *characters[0x3000:0x3400]]]
    texts = ["".join(map(pattern.format, characters[at : at + 8])) for at in range(0, len(characters), 8)]
    check_json(tmp_path, like_t5(vocab), UNIGRAM, texts, defers="\u0340" in pattern)
