"""Published vocabularies, judged by their makers' own tokenizers."""

import gzip
import importlib
import json
import sys
import unicodedata
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import pytest

from corpusmill.encoders import load_encoder
from corpusmill.encoders.bpe.rules import RULES
from corpusmill.errors import SettingsError
from support import unavailable
from support.tokenizers import (
    BPE,
    assert_rows,
    check_json,
    corpus_batches,
    every_character,
    hard_texts,
    hub_file,
    library_encode,
    rows,
    split_then_bytes,
)

TEXTS = [*hard_texts(1500), "eBay's NaOH: 12345 mL", unicodedata.normalize("NFD", "Größe, 서울, việt")]


def packaged(package, path):
    if not (spec := find_spec(package)):
        unavailable(f"{package} is missing: pip install --no-deps -r tests/requirements-vocabularies.txt")
    return Path(spec.origin).parent / path


def assert_ids(encoder, judge, texts=TEXTS):
    expected = [judge(text) for text in texts]
    assert encoder.engine == BPE
    assert_rows(texts, rows(encoder.encode(texts)), expected)
    assert_rows(texts[-300:], rows(encoder.encode_reference(texts[-300:])), expected[-300:])


def metas_tokenizer(family):
    path = packaged("llama_models", f"{family}/tokenizer.model")
    return path, importlib.import_module(f"llama_models.{family}.tokenizer").Tokenizer(path)


def test_qwen_composes_text_first(monkeypatch):
    path = packaged("dashscope", "resources/qwen.tiktoken")
    # Importing dashscope itself would load its API client, with many dependencies.
    monkeypatch.setitem(sys.modules, "qwen", package := ModuleType("qwen"))
    package.__path__ = [str(packaged("dashscope", "tokenizers"))]
    theirs = importlib.import_module("qwen.qwen_tokenizer").QwenTokenizer(path)
    changing = [c for c in every_character() if unicodedata.combining(c) or unicodedata.decomposition(c)]
    marks = [f"a{c}\u0323 {c}\u0301 {unicodedata.normalize('NFD', c)}" for c in changing]
    encoder = load_encoder(path, tiktoken="qwen")
    assert_ids(encoder, lambda text: theirs.encode(text, allowed_special=set()), marks + TEXTS)
    assert (encoder.info.eos_id, encoder.token_id("<|im_end|>")) == (theirs.eod_id, theirs.im_end_id)
    # The versions are in the key of every part and output, so those made without NFC are built again.
    assert encoder.info.versions["unicodedata"] == unicodedata.unidata_version


def test_llama_3_as_ranks_and_as_smollm3s_tokenizer_json():
    path, theirs = metas_tokenizer("llama3")
    encoder = load_encoder(path, tiktoken="llama3")
    assert_ids(encoder, lambda text: theirs.encode(text, bos=False, eos=False))
    info = encoder.info
    assert (info.bos_id, info.eos_id, info.vocab_size) == (theirs.bos_id, theirs.eos_id, theirs.n_words)
    smollm3 = load_encoder(hub_file("HuggingFaceTB/SmolLM3-3B"))
    assert_ids(smollm3, lambda text: theirs.encode(text, bos=False, eos=False))


def test_llama_4_has_a_rule_of_its_own_and_no_other_takes_it():
    path, theirs = metas_tokenizer("llama4")
    for wrong in ("llama3", "o200k", "llama3,<|begin_of_text|>,<|end_of_text|>"):
        with pytest.raises(SettingsError, match=r"has 200000 ranks.*Pass --tiktoken llama4,"):
            load_encoder(path, tiktoken=wrong)
    encoder = load_encoder(path, tiktoken="llama4")
    assert_ids(encoder, lambda text: theirs.encode(text, bos=False, eos=False))
    assert encoder.special_ids == theirs.special_tokens
    assert (encoder.info.bos_id, encoder.info.eos_id) == (theirs.bos_id, theirs.eos_id)
    assert load_encoder(path, tiktoken="o200k,<s>").token_id("<s>") == 200_000


def test_modernbert():
    path = hub_file("answerdotai/ModernBERT-base")
    encoder = load_encoder(path)
    assert encoder.engine == BPE
    assert_rows(TEXTS, rows(encoder.encode(TEXTS)), library_encode(path)(TEXTS))


@pytest.mark.parametrize("name", ["tokenizer.model.v1", "mistral_instruct_tokenizer_241114.model.v7"])
def test_mistrals_sentencepiece(name):
    path = packaged("mistral_common", f"data/{name}")
    from mistral_common.tokens.tokenizers.sentencepiece import SentencePieceTokenizer

    theirs = SentencePieceTokenizer(path)
    assert_ids(load_encoder(path), lambda text: theirs.encode(text, bos=False, eos=False))


def test_qwen_3_5s_steps_as_transformers_has_them(tmp_path):
    """Qwen 3.5's own vocabulary is in no package, so GPT-2's stands in."""
    from transformers import Qwen3_5Tokenizer

    model = json.loads(Path(hub_file("openai-community/gpt2")).read_bytes())["model"]
    theirs = Qwen3_5Tokenizer(vocab=model["vocab"], merges=[tuple(pair.split()) for pair in model["merges"]])
    theirs.save_pretrained(tmp_path)
    assert_ids(load_encoder(tmp_path), lambda text: theirs.encode(text, split_special_tokens=True))


def test_tekken_json():
    path = packaged("mistral_common", "data/tekken_240718.json")
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    theirs, encoder = Tekkenizer.from_file(path), load_encoder(path)
    assert_ids(encoder, lambda text: theirs.encode(text, bos=False, eos=False))
    assert encoder.special_ids == {theirs.id_to_piece(token): token for token in range(1000)}
    info = encoder.info
    assert (info.bos_id, info.eos_id, info.pad_id) == (theirs.bos_id, theirs.eos_id, theirs.pad_id)
    assert info.vocab_size == theirs.n_words


@pytest.mark.release
@pytest.mark.parametrize("rule", ["qwen3.5", "kimi", "tekken"])
def test_a_rule_on_real_text(shared, tmp_path, rule):
    """Llama 3's vocabulary stands in for the rule's own."""
    config = json.loads(Path(hub_file("HuggingFaceTB/SmolLM3-3B")).read_bytes())
    texts = [text[:4000] for batch in corpus_batches(shared) for text in batch[:3].to_pylist()]
    with gzip.open(shared / "web/many_languages.jsonl.gz") as lines:
        texts += [json.loads(line)["text"] for line in lines]
    check_json(tmp_path, config | {"pre_tokenizer": split_then_bytes(*RULES[rule].patterns)}, BPE, texts)


@pytest.mark.release
def test_tekken_with_llama_3s_pattern_is_split_as_mistral_does(tmp_path):
    """The file is made as Mistral Small 3.1's was: by transformers' converter, with its default pattern."""
    path = packaged("mistral_common", "data/tekken_240911.json")
    from llama_models.llama3.tokenizer import Tokenizer as Llama3
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer
    from transformers.integrations.mistral.tokenizer import MistralConverter

    converter = MistralConverter(str(path))
    converter.pattern = Llama3.pat_str
    (published := converter.converted()).save(str(tmp_path / "tokenizer.json"), pretty=False)
    theirs, corrected = Tekkenizer.from_file(path), load_encoder(tmp_path)
    assert_ids(corrected, lambda text: theirs.encode(text, bos=False, eos=False))

    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"fix_mistral_regex": False}))
    as_it_is, text = load_encoder(tmp_path), "'The' eBay"
    assert rows(as_it_is.encode_reference([text])) == [published.encode(text).ids]
    assert published.encode(text).ids != theirs.encode(text, bos=False, eos=False)
    assert as_it_is.info.fingerprint != corrected.info.fingerprint
