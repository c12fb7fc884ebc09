"""The compiled BPE encoder against the tokenizers library, 0.2x or 1.x, on each form of tokenizer.json."""

import functools
import random
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import tokenizers

from corpusmill.encoders import load_encoder
from corpusmill.encoders.bpe.rules import RULES
from support.tokenizers import (
    BPE,
    MARK_SPACES,
    added_token,
    byte_level,
    byte_pairs_config,
    check_json,
    every_character,
    hard_texts,
    in_turn,
    library_encode,
    like_llama_2,
    metaspace,
    rows,
    save_json,
    split_then_bytes,
    train_sentencepiece,
)

TEXTS = hard_texts(2500)
NFC, NFKC = {"type": "NFC"}, {"type": "NFKC"}
SPLITTERS = {
    **{name: split_then_bytes(*rule.patterns) for name, rule in RULES.items()},
    "gpt2": byte_level(),
    "smollm": in_turn({"type": "Digits", "individual_digits": True}, byte_level()),
}


@functools.cache
def every_pair():
    """Any two neighbouring bytes merge, so a word boundary in the wrong place changes ids."""
    pairs = sorted({pair for text in TEXTS for pair in pairwise(text.encode())})
    random.Random(0).shuffle(pairs)
    return byte_pairs_config(pairs)


@functools.cache
def like_llama():
    return like_llama_2(train_sentencepiece(split_by_whitespace=False))


@pytest.mark.parametrize("rule", SPLITTERS)
def test_splitting_rules(tmp_path, rule):
    check_json(
        tmp_path, every_pair() | {"pre_tokenizer": SPLITTERS[rule]}, BPE, TEXTS, defers=rule == "smollm"
    )


def tokens(*contents, **flags):
    return [added_token(content, 9000 + i, **flags) for i, content in enumerate(contents)]


@pytest.mark.parametrize(
    ("parts", "engine"),
    [
        ({"pre_tokenizer": byte_level(add_prefix_space=True), "added_tokens": tokens("<tool>")}, BPE),
        ({"pre_tokenizer": split_then_bytes(*RULES["o200k"].patterns, behavior="Removed", invert=True)}, BPE),
        ({"pre_tokenizer": SPLITTERS["qwen"], "normalizer": NFC}, BPE),
        ({"added_tokens": tokens("<tool>", "aba", rstrip=True), "normalizer": NFC}, BPE),
        ({"added_tokens": tokens("<tool>", "\n", "한", lstrip=True)}, BPE),
        ({"added_tokens": tokens("  ", "   ", " " * 24, "e\u0301", normalized=True), "normalizer": NFC}, BPE),
        ({"added_tokens": tokens("aba", "xxx") + tokens("bab", "xxxx", normalized=True)}, BPE),
        ({"pre_tokenizer": byte_level(use_regex=False)}, "tokenizers"),
        ({"pre_tokenizer": split_then_bytes(*RULES["qwen"].patterns, behavior="Contiguous")}, "tokenizers"),
        ({"pre_tokenizer": SPLITTERS["smollm"], "normalizer": NFKC}, BPE),
        ({"added_tokens": tokens("ﬁ", "  ", normalized=True), "normalizer": NFKC}, BPE),
        ({"normalizer": {"type": "NFKD"}}, "tokenizers"),
    ],
)
def test_byte_level_forms(tmp_path, parts, engine):
    check_json(tmp_path, every_pair() | parts, engine, TEXTS, defers="normalizer" in parts)


@pytest.mark.parametrize(
    "parts",
    [
        {"added_tokens": tokens("token", single_word=True)},
        {"added_tokens": tokens("<tool>", "\n\n", rstrip=True)},
        {"normalizer": NFC},
    ],
)
def test_what_a_kernel_leaves_to_the_library(tmp_path, parts):
    check_json(tmp_path, every_pair() | parts, BPE, [*TEXTS, "a" + "\u0301\u0323" * 600], defers=True)


@pytest.mark.parametrize("ignore_merges", [False, True])
@pytest.mark.parametrize(("entries", "added"), [(["token", "Ġthe", "x" * 40], []), (["  "], ["  "])])
def test_entries_that_no_merge_makes(tmp_path, ignore_merges, entries, added):
    model = every_pair()["model"]
    more = {token: len(model["vocab"]) + i for i, token in enumerate(entries)}
    parts = {
        "model": model | {"vocab": model["vocab"] | more, "ignore_merges": ignore_merges},
        "added_tokens": [added_token(token, more[token]) for token in added],
    }
    check_json(tmp_path, every_pair() | parts, BPE, TEXTS)


def test_an_entry_that_is_neither_spelled_as_bytes_nor_added_is_left_to_the_library(tmp_path):
    config = byte_pairs_config([b"ab"])
    config["model"]["vocab"]["  "] = 257
    encoder = load_encoder(save_json(tmp_path / "tokenizer.json", config))
    assert encoder.fallback_warning.endswith(
        "because its vocabulary has entries that are not spelled as bytes."
    )


def test_a_merge_that_is_listed_twice(tmp_path):
    config = byte_pairs_config([b"ab", b"ba"])
    config["model"]["merges"].append(["a", "b"])
    check_json(tmp_path, config, BPE, TEXTS)


@pytest.mark.parametrize("seed", range(4))
def test_long_words_under_merges_in_any_order(tmp_path, seed):
    """The words are longer than a round of merging, and any two of their letters can lie in one token."""
    rng, config, made = random.Random(seed), byte_pairs_config([]), ["a", "b"]
    vocab, merges = config["model"]["vocab"], config["model"]["merges"]
    while len(made) < 40:
        pair = rng.choices(made, k=2)
        if "".join(pair) not in made:
            made.append("".join(pair))
            merges.append(pair)
            vocab[made[-1]] = len(vocab) + 70_000 * (seed % 2)
    if seed > 1:
        rng.shuffle(merges)
    texts = [
        "".join(rng.choices(made[:size], k=k)) for size in (1, 2, 40) for k in (5, 33, 8189, 8192, 30_000)
    ]
    check_json(tmp_path, config, BPE, texts)


def test_a_merge_that_reaches_back_beyond_a_round_is_left_to_the_library(tmp_path):
    """Each pair outranks the one before it, so the word's last character decides how its first merge."""
    letters = [chr(0x4E00 + i) for i in range(9000)]
    config = like_llama()
    merges = list(pairwise(letters))[::-1]
    spellings = dict.fromkeys([*config["model"]["vocab"], *letters, *map("".join, merges)])
    model = config["model"] | {"vocab": {token: i for i, token in enumerate(spellings)}, "merges": merges}
    texts = ["".join(letters), "".join(letters[:-1]), *TEXTS[:9]]
    check_json(tmp_path, config | {"model": model}, BPE, texts, defers=True)


GEMMA = {
    "normalizer": MARK_SPACES,
    "pre_tokenizer": {
        "type": "Split",
        "pattern": {"String": " "},
        "behavior": "MergedWithPrevious",
        "invert": False,
    },
}


@pytest.mark.parametrize(
    "parts",
    [
        {},
        GEMMA,
        *(
            {"normalizer": None, "pre_tokenizer": metaspace(scheme, split=split)}
            for scheme in ("first", "always", "never")
            for split in (False, True)
        ),
    ],
)
def test_byte_fallback_forms(tmp_path, parts):
    added = like_llama()["added_tokens"] + tokens("<tool>", "\n\n", "▁▁")
    texts = [text for text in TEXTS if "s>" not in text and "<unk>" not in text]
    check_json(tmp_path, like_llama() | parts | {"added_tokens": added}, BPE, texts)


def in_lines(pattern):
    characters = every_character()
    return ["".join(map(pattern, characters[at : at + 8])) for at in range(0, len(characters), 8)]


# A merge shows whether a word goes on after an ASCII character, or up to one.
TELLING = [(left, lead) for left in b"a1! " for lead in range(0xC2, 0xF5)] + [
    (tail, 0x41) for tail in range(0x80, 0xC0)
]


@pytest.mark.release
@pytest.mark.parametrize(
    ("rule", "before"),
    [("gpt2", "a1!"), ("smollm", " "), ("o200k", "a"), ("deepseek", "a!"), ("qwen3.5", "a")],
)
def test_every_character_has_the_librarys_class(tmp_path, rule, before):
    texts = in_lines(
        lambda c: "".join(f"{left}{c}" for left in before) + ("!" + c + "Aa") * (rule == "o200k")
    )
    check_json(
        tmp_path,
        byte_pairs_config(TELLING, pre_tokenizer=SPLITTERS[rule]),
        BPE,
        texts,
        defers=rule == "smollm",
    )


@pytest.mark.release
@pytest.mark.parametrize("normalizer", [NFC, NFKC])
def test_every_character_is_composed_alike(tmp_path, normalizer):
    texts = in_lines(lambda c: f"a\u0345{c}\u0334{unicodedata.normalize('NFD', c)}")
    check_json(tmp_path, byte_pairs_config([], normalizer=normalizer), BPE, texts, defers=True)


def test_compatibility_characters_compose_with_their_neighbours(tmp_path):
    folded = [c for c in map(chr, range(0x20000)) if unicodedata.decomposition(c).startswith("<")]
    texts = [f"{c}{c}\u0301 e{c} ㄱ{c} 가{c} ｶ{c}ㅏ" for c in folded]
    texts += ["ﷺ" * 50_000, *("a" + "\u0301" * marks + "ﷺ" for marks in range(1000, 1030))]
    check_json(tmp_path, byte_pairs_config([], normalizer=NFKC), BPE, texts, defers=True)


def test_an_unknown_release_of_the_library_judges_unassigned_characters(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizers, "__version__", "9.0.0")
    encoder, asked = load_encoder(save_json(tmp_path / "tokenizer.json", every_pair())), []
    judge = encoder.encode_reference
    encoder.encode_reference = lambda texts: asked.extend(texts.to_pylist()) or judge(texts)
    texts = ["a\u088f", "한 a", "\U000323b0"]
    assert rows(encoder.encode(texts)) == rows(judge(texts))
    assert asked == texts[::2]


def test_threads_share_an_encoder(tmp_path):
    path = save_json(tmp_path / "tokenizer.json", every_pair())
    encoder, batches = load_encoder(path), [TEXTS[at : at + 100] for at in range(0, len(TEXTS), 100)]
    with ThreadPoolExecutor(4) as pool:
        found = [ids for encoded in pool.map(encoder.encode, batches) for ids in rows(encoded)]
    assert found == library_encode(path)(TEXTS)
