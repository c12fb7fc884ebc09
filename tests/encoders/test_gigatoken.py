"""The evidence for each form of tokenizer.json that gigatoken is given."""

import functools
import json
import random
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
from gigatoken._load.sentencepiece import sentencepiece_to_tokenizer_json

from corpusmill.encoders import gigatoken, load_encoder
from corpusmill.encoders.tokenizer_json_plan import SPLIT_PATTERNS
from support.tokenizers import (
    added_token,
    byte_level,
    byte_pairs_config,
    hard_texts,
    library_encode,
    rows,
    save_json,
    split_then_bytes,
    train_sentencepiece,
)

TEXTS = hard_texts(2500)
NFC = {"type": "NFC"}


@functools.cache
def every_pair():
    """Any two neighbouring bytes merge, so a word boundary in the wrong place changes ids."""
    pairs = sorted({pair for text in TEXTS for pair in pairwise(text.encode())})
    random.Random(0).shuffle(pairs)
    return byte_pairs_config(pairs)


@functools.cache
def like_llama():
    config = json.loads(sentencepiece_to_tokenizer_json(train_sentencepiece(split_by_whitespace=False)))
    return config | {"added_tokens": []}


def check(tmp_path, config, engine, texts=TEXTS):
    path = save_json(tmp_path / "tokenizer.json", config)
    encoder = load_encoder(path)
    found, expected = rows(encoder.encode(texts)), library_encode(path)(texts)
    assert [text for text, ours, theirs in zip(texts, found, expected, strict=True) if ours != theirs] == []
    assert encoder.engine == engine


@pytest.mark.parametrize(
    ("parts", "engine"),
    [
        ({}, "gigatoken"),
        ({"pre_tokenizer": byte_level(add_prefix_space=True)}, "gigatoken"),
        ({"pre_tokenizer": split_then_bytes(SPLIT_PATTERNS["llama3"])}, "gigatoken"),
        ({"pre_tokenizer": split_then_bytes(SPLIT_PATTERNS["qwen2"]), "normalizer": NFC}, "gigatoken"),
        ({"added_tokens": [added_token("<tool>", 9000, rstrip=True)], "normalizer": NFC}, "gigatoken"),
        ({"added_tokens": [added_token("token", 9000, single_word=True)]}, "gigatoken"),
        ({"added_tokens": [added_token("é", 9000, normalized=True)], "normalizer": NFC}, "tokenizers"),
        ({"pre_tokenizer": byte_level(use_regex=False)}, "tokenizers"),
        ({"pre_tokenizer": split_then_bytes(SPLIT_PATTERNS["qwen2"], "Contiguous")}, "tokenizers"),
        ({"normalizer": {"type": "NFKC"}}, "tokenizers"),
    ],
)
def test_byte_level_forms(tmp_path, parts, engine):
    check(tmp_path, every_pair() | parts, engine)


@pytest.mark.parametrize("ignore_merges", [False, True])
@pytest.mark.parametrize(("entries", "added"), [(["token", "Ġthe"], []), (["  "], ["  "])])
def test_entries_that_no_merge_makes(tmp_path, ignore_merges, entries, added):
    model = every_pair()["model"]
    more = {token: len(model["vocab"]) + i for i, token in enumerate(entries)}
    parts = {
        "model": model | {"vocab": model["vocab"] | more, "ignore_merges": ignore_merges},
        "added_tokens": [added_token(token, more[token]) for token in added],
    }
    check(tmp_path, every_pair() | parts, "gigatoken")


def test_an_entry_that_is_neither_spelled_as_bytes_nor_added_is_left_to_the_library(tmp_path):
    config = byte_pairs_config([b"ab"])
    config["model"]["vocab"]["  "] = 257
    assert load_encoder(save_json(tmp_path / "tokenizer.json", config)).engine == "tokenizers"


def test_a_merge_that_is_listed_twice(tmp_path):
    config = byte_pairs_config([b"ab", b"ba"])
    config["model"]["merges"].append(["a", "b"])
    check(tmp_path, config, "tokenizers")


def test_byte_fallback_with_spaces_marked_by_the_normalizer(tmp_path):
    check(tmp_path, like_llama(), "gigatoken")
    check(tmp_path, like_llama() | {"normalizer": like_llama()["normalizer"]["normalizers"][1]}, "gigatoken")


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("scheme", ["first", "always", "never"])
def test_byte_fallback_with_metaspace(tmp_path, scheme, split):
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}
    check(tmp_path, like_llama() | {"normalizer": None, "pre_tokenizer": metaspace}, "gigatoken")


@pytest.mark.parametrize("normalizer", [None, NFC])
def test_every_character_is_split_and_composed_alike(tmp_path, normalizer):
    """The two libraries follow different versions of Unicode. Planes 4 to 13 are empty."""
    points = [*range(0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE0200)]
    texts = [f"a{c}\u03341{c}!\u0345{unicodedata.normalize('NFD', c)}" for c in map(chr, points)]
    pairs = [(left, lead) for left in b"a1!" for lead in range(0xC2, 0xF5)]
    check(tmp_path, byte_pairs_config(pairs, normalizer=normalizer), "gigatoken", texts)


def test_threads_share_an_encoder_while_full_caches_are_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(gigatoken, "IDS_PER_INSTANCE", 20_000)
    path = save_json(tmp_path / "tokenizer.json", every_pair())
    encoder, batches = load_encoder(path), [TEXTS[at : at + 100] for at in range(0, len(TEXTS), 100)]
    with ThreadPoolExecutor(4) as pool:
        found = [ids for encoded in pool.map(encoder.encode, batches) for ids in rows(encoded)]
    assert found == library_encode(path)(TEXTS)
    assert all(written < 20_000 for _, written in encoder._fast()._idle)
