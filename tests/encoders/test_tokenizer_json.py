"""What holds for any tokenizer.json. These tests run under tokenizers 0.2x and under 1.x."""

import json
import re
import sys

import numpy as np
import pytest

from corpusmill.encoders import load_encoder
from corpusmill.errors import SettingsError
from support.tokenizers import (
    BPE,
    added_token,
    byte_pairs_config,
    hard_texts,
    hub_file,
    library_decode,
    library_encode,
    rows,
    save_json,
    tokenizer_config,
)

SPECIAL = [added_token(token, 257 + i, special=True) for i, token in enumerate(["<s>", "</s>", "<pad>"])]
AB = byte_pairs_config([b"ab"], added_tokens=SPECIAL)


@pytest.fixture(params=[BPE, "tokenizers"])
def engine(request):
    return request.param


def for_engine(config, engine):
    return config if engine == BPE else config | {"normalizer": {"type": "NFKD"}}


def load(tmp_path, config, /, **side_files):
    for name, content in side_files.items():
        save_json(tmp_path / f"{name}.json", content)
    return load_encoder(save_json(tmp_path / "tokenizer.json", config))


def test_template_truncation_padding_and_dropout_are_off(tmp_path, engine):
    config = AB | {
        "model": AB["model"] | {"dropout": 0.99},
        "post_processor": {"type": "BertProcessing", "cls": ["<s>", 257], "sep": ["</s>", 258]},
        "truncation": {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": 9},
            "direction": "Right",
            "pad_to_multiple_of": None,
            "pad_id": 259,
            "pad_type_id": 0,
            "pad_token": "<pad>",
        },
    }
    encoder = load(tmp_path, for_engine(config, engine))
    assert rows(encoder.encode(["ababababc", None, "c"])) == [[256, 256, 256, 256, 99], [], [99]]
    assert rows(encoder.encode([])) == []
    assert encoder.engine == engine


def test_special_tokens_stay_text_and_other_added_tokens_do_not(tmp_path, engine):
    encoder = load(
        tmp_path,
        for_engine(AB, engine) | {"added_tokens": [*SPECIAL, added_token("<tool>", 260, lstrip=True)]},
    )
    expected = [list(b"</s>"), [256, 260, *b"<s>"], [256]]
    assert rows(encoder.encode(["</s>", "ab <tool><s>", "ab"])) == expected
    assert encoder.decode(np.array([257, 256, 260, 258])) == "<s>ab<tool></s>"


LETTERS = ["<unk>", "</s>", "<", "/", "s", ">", "u", "n", "k"]


@pytest.mark.parametrize(
    "model",
    [
        {"type": "Unigram", "unk_id": 0, "vocab": [[token, -1.0] for token in LETTERS]},
        {
            "type": "BPE",
            "ignore_merges": True,
            "unk_token": "<unk>",
            "vocab": {token: i for i, token in enumerate(LETTERS)},
            "merges": [],
        },
        {
            "type": "WordPiece",
            "unk_token": "<unk>",
            "continuing_subword_prefix": "",
            "max_input_chars_per_word": 100,
            "vocab": {token: i for i, token in enumerate(LETTERS)},
        },
    ],
    ids=lambda model: model["type"],
)
def test_special_tokens_in_the_models_own_vocabulary_stay_text(tmp_path, model):
    special = [added_token("<unk>", 0, special=True), added_token("</s>", 1, special=True)]
    encoder = load(tmp_path, tokenizer_config(model, added_tokens=special))
    assert rows(encoder.encode(["</s>", "<unk>", "?"])) == [[2, 3, 4, 5], [2, 6, 7, 8, 5], [0]]
    assert encoder.info.unk_id == 0


@pytest.mark.parametrize(("added", "dtype"), [(1, np.uint16), (2, np.uint32)])
def test_added_tokens_count_towards_the_dtype_whatever_ids_the_file_gives_them(tmp_path, added, dtype):
    model = {"type": "WordLevel", "unk_token": "w0", "vocab": {f"w{i}": i for i in range(65535)}}
    tokens = [added_token(f"<{i}>", 5 + i) for i in range(added)]
    encoder = load(tmp_path, tokenizer_config(model, added_tokens=tokens))
    ids, _ = encoder.encode([f"<{added - 1}>"])
    assert (encoder.info.vocab_size, ids.dtype, ids.tolist()) == (65535 + added, dtype, [65534 + added])


@pytest.mark.parametrize(
    ("side_files", "expected"),
    [
        ({}, (None, None, None)),
        ({"tokenizer_config": {"bos_token": "<s>", "eos_token": {"content": "</s>"}}}, (257, 258, None)),
        ({"special_tokens_map": {"pad_token": "<pad>", "eos_token": "<absent>"}}, (None, None, 259)),
        ({"config": {"bos_token_id": 257, "eos_token_id": [258], "pad_token_id": 0}}, (257, 258, None)),
        ({"config": {"eos_token_id": [257, 258]}}, (None, None, None)),
        (
            {
                "tokenizer_config": {"bos_token": None, "eos_token": "</s>"},
                "special_tokens_map": {"eos_token": "<s>"},
                "config": {"bos_token_id": 257, "eos_token_id": 257, "pad_token_id": 259},
            },
            (None, 258, 259),
        ),
    ],
)
def test_bos_eos_and_pad_come_from_the_files_beside_it(tmp_path, side_files, expected):
    info = load(tmp_path, AB, **side_files).info
    assert (info.bos_id, info.eos_id, info.pad_id) == expected


@pytest.mark.parametrize(
    ("side_files", "eos"),
    [
        ({"tokenizer_config": {"eos_token": "<end>"}}, 261),
        ({"config": {"eos_token_id": 261}}, 261),
        ({}, None),
    ],
)
def test_an_eos_that_only_added_tokens_decoder_declares(tmp_path, side_files, eos):
    declared = {
        str(i): {"content": token, "special": True}
        for i, token in [(261, "<end>"), (260, "<x>"), (257, "<s>")]
    }
    tokenizer_config = side_files.get("tokenizer_config", {}) | {"added_tokens_decoder": declared}
    encoder = load(tmp_path, AB, **side_files | {"tokenizer_config": tokenizer_config})
    assert (encoder.info.eos_id, encoder.token_id("<end>"), encoder.info.vocab_size) == (eos, 261, 262)
    assert encoder.decode(np.array([256, 261])) == "ab<end>"
    assert rows(encoder.encode(["<end>"])) == [list(b"<end>")]


def test_a_damaged_file_beside_it_is_named(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</')
    with pytest.raises(SettingsError, match=r"tokenizer_config\.json: cannot be read"):
        load(tmp_path, AB)


def test_the_fingerprint_follows_what_decides_ids(tmp_path):
    first = load(tmp_path, AB).info.fingerprint
    resaved = tmp_path / "other.json"
    resaved.write_text(json.dumps(AB | {"decoder": None}, indent=4, sort_keys=True), encoding="utf-8-sig")
    assert load_encoder(resaved).info.fingerprint == first
    assert load(tmp_path, AB | {"normalizer": {"type": "Lowercase"}}).info.fingerprint != first


def test_a_part_that_the_library_does_not_know_is_a_settings_error(tmp_path):
    encoder = load(tmp_path, AB | {"normalizer": {"type": "Unheard"}})
    with pytest.raises(SettingsError, match=r"tokenizer\.json: tokenizers \S+ cannot load it"):
        encoder.encode(["a"])


def test_a_missing_library_is_named_with_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(SettingsError, match=r"pip install '\.\[hf\]'"):
        load(tmp_path, AB)


@pytest.mark.parametrize(
    ("name", "engine", "bos", "eos", "size"),
    [
        ("openai-community/gpt2", BPE, 50256, 50256, 50257),
        ("FacebookAI/roberta-base", BPE, 0, 2, 50265),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", BPE, 1, 2, 49152),
        ("EleutherAI/pythia-70m", BPE, 0, 0, 50277),
        ("google-bert/bert-base-uncased", "tokenizers", None, None, 30522),
    ],
)
def test_real_tokenizers_by_name(name, engine, bos, eos, size):
    judge, encoder, texts = library_encode(hub_file(name)), load_encoder(name), hard_texts(3000)
    info = encoder.info
    assert (info.name, info.bos_id, info.eos_id, info.vocab_size) == (name, bos, eos, size)
    assert rows(encoder.encode(texts)) == judge(texts)
    assert encoder.engine == engine
    ids = [0, *encoder.encode(texts[:300])[0].tolist(), size - 1]
    assert encoder.decode(np.array(ids)) == library_decode(hub_file(name), ids)


def test_t5_has_the_librarys_ids_but_does_not_find_its_eos_in_text():
    judge, encoder = library_encode(hub_file("google-t5/t5-small")), load_encoder("google-t5/t5-small")
    texts = [text for text in hard_texts(3000) if not re.search("</s>|<pad>|<unk>", text)]
    assert rows(encoder.encode(texts)) == judge(texts)
    assert encoder.info.eos_id == 1
    assert encoder.decode(np.array([*judge(["Hello there"])[0], 1])) == "Hello there</s>"
    assert not {0, 1, 32099} & set(encoder.encode(["a</s> <pad> <extra_id_0>"])[0].tolist())
