import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, LlamaConfig

from corpusmill.encoders import load_encoder
from corpusmill.hf import BinaryLLMTokenizer
from support.tokenizers import CORPUS_DOCUMENTS, corpus_batches, hard_texts, rows

BOS, EOS = 65536, 65537


@pytest.fixture(scope="module")
def tokenizer():
    return BinaryLLMTokenizer()


@pytest.fixture(scope="module")
def reference_class(shared):
    return runpy.run_path(str(shared / "reference" / "tokenization_binaryllm.py"))["BinaryLLMTokenizer"]


def test_ids_are_big_endian_pairs_between_bos_and_eos(tokenizer):
    assert tokenizer("abc") == {"input_ids": [BOS, 0x6162, 0x63, EOS], "attention_mask": [1, 1, 1, 1]}
    assert tokenizer.tokenize("abc") == ["<U6162>", "<U0063>"]
    assert tokenizer.convert_ids_to_tokens([BOS, 10, EOS, 70000]) == ["<BOS>", "<U000A>", "<EOS>", "<UNK>"]


def test_ids_and_tokens_are_the_references(tokenizer, reference_class):
    reference = reference_class()
    for text in [*hard_texts(500), "a<EOS>", "<EOS>", "<BOS>", "<UNK>", "<U0041>"]:
        for special in (True, False):
            assert tokenizer(text, add_special_tokens=special) == reference(text, add_special_tokens=special)
        assert tokenizer.tokenize(text) == reference._tokenize(text)


@pytest.mark.release
def test_the_vectorised_encoder_has_the_references_ids_on_the_whole_corpus(shared, reference_class):
    encoder, judge, agreeing = load_encoder("binaryllm"), reference_class()._encode_base65536_be, 0
    for texts in corpus_batches(shared):
        pairs = zip(rows(encoder.encode(texts)), texts.to_pylist(), strict=True)
        agreeing += sum(ids == judge(text) for ids, text in pairs)
    assert agreeing == CORPUS_DOCUMENTS


@pytest.mark.parametrize("second", [None, [], [7, 8]])
@pytest.mark.parametrize(
    "method",
    ["build_inputs_with_special_tokens", "get_special_tokens_mask", "create_token_type_ids_from_sequences"],
)
def test_layout_is_the_references(tokenizer, reference_class, method, second):
    assert getattr(tokenizer, method)([1, 2, 3], second) == getattr(reference_class(), method)(
        [1, 2, 3], second
    )


@pytest.mark.parametrize(
    "names", [{}, {"pad_token": "<EOS>"}, {"pad_token": "<PAD>"}, {"bos_token": "[시작]", "eos_token": "[E]"}]
)
def test_special_tokens_and_vocabulary_file_are_the_references(reference_class, tmp_path, names):
    ours, theirs = BinaryLLMTokenizer(**names), reference_class(**names)
    assert ours.special_tokens_map == theirs.special_tokens_map
    tokens = [*theirs.get_vocab(), "<U00ff>", "nonsense"]
    assert ours.convert_tokens_to_ids(tokens) == theirs.convert_tokens_to_ids(tokens)
    assert ours.get_special_tokens_mask([BOS, 5, EOS], already_has_special_tokens=True) == [1, 0, 1]
    [our_file] = map(Path, ours.save_vocabulary(str(tmp_path / "ours"), "x"))
    [their_file] = map(Path, theirs.save_vocabulary(str(tmp_path / "theirs"), "x"))
    assert (our_file.name, our_file.read_bytes()) == (their_file.name, their_file.read_bytes())
    assert len(ours) == ours.vocab_size == len(ours.get_vocab()) == 65538


def test_a_pair(tokenizer):
    assert tokenizer("ab", "c", return_token_type_ids=True, return_special_tokens_mask=True) == {
        "input_ids": [BOS, 0x6162, EOS, 0x63, EOS],
        "token_type_ids": [0, 0, 0, 0, 0],
        "special_tokens_mask": [1, 0, 1, 0, 1],
        "attention_mask": [1, 1, 1, 1, 1],
    }


def test_a_list_is_truncated_padded_and_returned_as_tensors():
    tokenizer = BinaryLLMTokenizer(pad_token="<PAD>")
    batch = tokenizer(["a", "abcdefgh"], truncation=True, max_length=4, padding=True, return_tensors="pt")
    assert batch["input_ids"].dtype == torch.int64
    assert batch["input_ids"].tolist() == [[BOS, 0x61, EOS, EOS], [BOS, 0x6162, 0x6364, EOS]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 0], [1, 1, 1, 1]]
    assert tokenizer.batch_decode(batch["input_ids"]) == ["a", "abcd"]
    assert tokenizer("a", return_tensors="np")["input_ids"].tolist() == [[BOS, 0x61, EOS]]


@given(text=st.text(st.sampled_from("\0a é한🙂."), min_size=1), skip=st.booleans())
def test_decoding_loses_only_a_nul_that_looks_like_an_odd_last_byte(tokenizer, text, skip):
    data = text.encode()
    expected = (data[:-2] + data[-1:]).decode() if len(data) % 2 == 0 and data[-2] == 0 else text
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=skip) == expected
    assert tokenizer.convert_tokens_to_string(tokenizer.tokenize(text)) == expected


def test_each_text_of_a_pair_may_end_in_an_odd_byte(tokenizer):
    assert tokenizer.decode(tokenizer.encode("\0ab", "c"), skip_special_tokens=True) == "\0abc"


def test_added_tokens_follow_eos_and_survive_saving(tmp_path):
    tokenizer = BinaryLLMTokenizer(pad_token="<PAD>")
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(tmp_path)
    for each in (tokenizer, AutoTokenizer.from_pretrained(tmp_path)):
        assert each.encode("a<tool>bc") == [BOS, 0x61, 65538, 0x6263, EOS]
        assert each.decode([0x61, 65538, 0x6263]) == "a<tool>bc"
        assert (type(each), len(each), each.pad_token_id) == (BinaryLLMTokenizer, 65539, EOS)


def test_it_loads_from_beside_a_model_and_from_what_the_reference_saved(reference_class, tmp_path):
    reference_class().save_pretrained(tmp_path)
    LlamaConfig().save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert (type(loaded), len(loaded), loaded.encode("a")) == (BinaryLLMTokenizer, 65538, [BOS, 0x61, EOS])


@pytest.mark.integration
def test_a_fresh_process_loads_it_and_saves_the_same_files(tokenizer, tmp_path, monkeypatch):
    first, second = tmp_path / "first", tmp_path / "second"
    tokenizer.save_pretrained(first)
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    code = (
        "import sys, transformers\n"
        "tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=True)\n"
        "tokenizer.save_pretrained(sys.argv[2])\n"
        "print(type(tokenizer).__module__, tokenizer(['abc']).input_ids)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, first, second], text=True)
    assert printed == f"corpusmill.hf [[{BOS}, {0x6162}, {0x63}, {EOS}]]\n"
    assert {path.name for path in second.iterdir()} == {path.name for path in first.iterdir()}
