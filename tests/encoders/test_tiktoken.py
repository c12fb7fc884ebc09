import base64
import functools
import random
import unicodedata
from itertools import pairwise

import numpy as np
import pytest
import tiktoken
from tiktoken_ext import openai_public

from corpusmill.encoders import load_encoder
from corpusmill.encoders.bpe.rules import RULES
from corpusmill.errors import SettingsError
from support.tokenizers import (
    BPE,
    assert_rows,
    every_character,
    hard_texts,
    rows,
    save_json,
    train_sentencepiece,
)

TEXTS = hard_texts(2000)
BYTES = [bytes([byte]) for byte in range(256)]


@functools.cache
def tokens():
    """Every pair of neighbouring bytes and some longer strings, which merging may or may not reach."""
    data, rng = "".join(TEXTS).encode(), random.Random(0)
    longer = {data[at : at + rng.randrange(3, 7)] for at in rng.sample(range(len(data) - 7), 4000)}
    merged = sorted({*map(bytes, pairwise(data)), *longer, b" token"})
    rng.shuffle(merged)
    return BYTES + merged


def save(tmp_path, tokens):
    path = tmp_path / "tokenizer.model"
    path.write_bytes(
        b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    )
    return path


@pytest.fixture
def check(tmp_path, monkeypatch):
    """The judge has OpenAI's own patterns and special tokens, with our ranks in place of those it would download."""

    def check(rule, tokens, texts):
        ranks = {token: rank for rank, token in enumerate(tokens)}
        monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: ranks)
        if rule in ("llama3", "qwen", "kimi"):
            official = {"pat_str": RULES[rule].patterns[0], "special_tokens": {}}
        else:
            official = getattr(openai_public, f"{rule.replace('gpt2', 'r50k')}_base")()
        judge = tiktoken.Encoding(rule, pat_str=official["pat_str"], mergeable_ranks=ranks, special_tokens={})
        encoder = load_encoder(save(tmp_path, tokens), tiktoken=f"{rule}:{len(tokens)}")
        normal = [unicodedata.normalize("NFC", text) for text in texts] if rule == "qwen" else texts
        expected = [judge.encode_ordinary(text) for text in normal]
        assert encoder.engine == BPE
        assert_rows(texts, rows(encoder.encode(texts)), expected)
        assert rows(encoder.encode_reference(texts[:500])) == expected[:500]
        assert {token: encoder.token_id(token) for token in official["special_tokens"]} == official[
            "special_tokens"
        ]

    return check


@pytest.mark.parametrize("rule", ["gpt2", "cl100k", "o200k", "llama3", "qwen", "kimi"])
def test_ids_are_tiktokens(check, rule):
    check(rule, tokens(), TEXTS)


@pytest.mark.parametrize(("rule", "places"), [("o200k", "a{0}1{0}!!{0}Aa"), ("kimi", "中{0}\n")])
def test_every_character_has_tiktokens_class(check, rule, places):
    pairs = [bytes([left, lead]) for left in b"a1!\xad" for lead in range(0xC2, 0xF5)]
    pairs += [bytes([tail, 0x41]) for tail in range(0x80, 0xC0)]
    characters = list(map(places.format, every_character()))
    check(rule, BYTES + pairs, ["".join(characters[at : at + 16]) for at in range(0, len(characters), 16)])


def test_special_tokens_follow_the_ranks_and_stay_text(tmp_path):
    encoder = load_encoder(save(tmp_path, [*BYTES, b"ab"]), tiktoken="llama3:257")
    info = encoder.info
    assert (info.bos_id, info.eos_id, encoder.token_id("<|eot_id|>"), info.vocab_size) == (257, 258, 266, 513)
    assert rows(encoder.encode(["ab<|eot_id|>"])) == [[256, *b"<|eot_id|>"]]
    assert encoder.decode(np.array([257, 256])) == "<|begin_of_text|>ab"


def test_kimis_special_tokens_are_named_beside_its_ranks(tmp_path):
    save(tmp_path, BYTES).rename(tmp_path / "tiktoken.model")
    save_json(
        tmp_path / "tokenizer_config.json", {"added_tokens_decoder": {"259": {"content": "<|im_user|>"}}}
    )
    info = (encoder := load_encoder(tmp_path, tiktoken="kimi:256")).info
    assert (info.bos_id, info.eos_id, info.pad_id, info.vocab_size) == (256, 257, 511, 512)
    assert encoder.decode(np.array([258, 259])) == "<|reserved_token_258|><|im_user|>"


def save_tekken(tmp_path, pattern=RULES["tekken"].patterns[0], size=261):
    vocab = [{"token_bytes": base64.b64encode(token).decode()} for token in [*BYTES, b"a ", b"ab"]]
    config = {"pattern": pattern, "default_num_special_tokens": 4, "default_vocab_size": size}
    special = [{"token_str": token} for token in ("<s>", "[THINK]", "</s>")]
    return save_json(tmp_path / "tekken.json", {"config": config, "vocab": vocab, "special_tokens": special})


def test_a_tekken_json_has_its_own_special_tokens_and_pattern(tmp_path):
    save_tekken(tmp_path, pattern=r"[\s\S]+")
    encoder = load_encoder(tmp_path)
    assert (encoder.engine, encoder.info.eos_id, encoder.info.vocab_size) == ("tiktoken", 2, 261)
    assert rows(encoder.encode(["a ab"])) == [[260, 4 + ord("a"), 4 + ord("b")]]
    assert encoder.decode(np.array([1, 3, 260])) == "[THINK]<SPECIAL_3>a "


@pytest.mark.parametrize(("size", "end"), [(261, -9), (300, None)])
def test_a_tekken_json_that_is_cut_short_is_refused(tmp_path, size, end):
    path = save_tekken(tmp_path, size=size)
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(SettingsError, match=r"cut short\. Download it again"):
        load_encoder(path)


def test_the_option_names_other_special_tokens_and_the_name_keeps_it(tmp_path):
    path = save(tmp_path, BYTES)
    encoder = load_encoder(path, tiktoken="o200k,<s>,<|endoftext|>=300,</s>")
    assert [encoder.token_id(token) for token in ("<s>", "</s>", "a", "ab")] == [256, 301, 97, None]
    assert encoder.info.eos_id == 300
    assert load_encoder(encoder.info.name).info == encoder.info
    assert (
        len({load_encoder(path, tiktoken=rule).info.fingerprint for rule in ("qwen,<s>", "llama3,<s>")}) == 2
    )


@pytest.mark.parametrize(
    ("edit", "option", "cause"),
    [
        (bytes, None, "Pass --tiktoken with one of: gpt2, cl100k, o200k, llama3, llama4, qwen"),
        (bytes, "llama", "Pass --tiktoken with one of"),
        (bytes, "llama3", "has 256 ranks, and the rule llama3 is for a file of 128000.* as llama3:256$"),
        (bytes, "llama3:257,<s>", "has 256 ranks, and the rule llama3 is for a file of 257"),
        (bytes, "gpt2,<s>=97", "its id, 97, is taken"),
        (bytes, "gpt2,<s>,<s>", "named twice"),
        (lambda content: content + b"YWI=", "gpt2", "cut short"),
        (lambda content: content + b"YWI= 7\n", "gpt2", "listed twice"),
        (lambda content: content.partition(b"\n")[2], "gpt2", "lacks a token for some byte"),
        (lambda _: train_sentencepiece(), "gpt2", "leave out --tiktoken"),
    ],
)
def test_refusals(tmp_path, edit, option, cause):
    path = save(tmp_path, BYTES)
    path.write_bytes(edit(path.read_bytes()))
    with pytest.raises(SettingsError, match=cause):
        load_encoder(path, tiktoken=option)
