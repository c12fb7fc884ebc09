"""Mistakes that are easy to make from Python get a message that names the way out."""

import pytest

from corpusmill import Settings
from corpusmill.encoders import load_encoder
from support.building import ROOT


def test_a_dataset_in_memory_is_told_to_be_saved():
    from datasets import Dataset

    with pytest.raises(ValueError, match=r"a Dataset cannot be read from memory: call its save_to_disk"):
        Settings(input=Dataset.from_dict({"text": ["a"]}), tokenizer="binaryllm", output="out")


def test_a_tokenizer_in_memory_is_told_to_be_saved():
    from corpusmill.hf import BinaryLLMTokenizer

    with pytest.raises(ValueError, match=r"call its save_pretrained\(folder\), and give that folder"):
        Settings(input="in", tokenizer=BinaryLLMTokenizer(), output="out")


@pytest.mark.parametrize("method", ["encode", "encode_reference"])
def test_one_string_is_not_taken_for_a_document_a_letter(method):
    with pytest.raises(TypeError, match="Pass a list of texts"):
        getattr(load_encoder("binaryllm"), method)("hello world")


def test_the_manual_installs_nothing_from_an_index_under_our_name():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    assert [page.name for page in pages if "corpusmill[" in page.read_text()] == []
