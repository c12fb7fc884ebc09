"""What needs transformers but not PyTorch, so that it also runs on the lowest versions."""

from transformers import AutoTokenizer

from corpusmill.encoders.transformers import TransformersEncoder
from corpusmill.hf import BinaryLLMTokenizer
from support.tokenizers import hub_file, rows


def test_a_tokenizer_from_the_hub_gives_its_ids():
    hub_file("openai-community/gpt2")  # Skips where there is no network.
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    assert rows(TransformersEncoder(tokenizer).encode(["Hello world"])) == [[15496, 995]]


def test_binaryllm_survives_saving(tmp_path):
    BinaryLLMTokenizer().save_pretrained(tmp_path)
    tokenizer = BinaryLLMTokenizer.from_pretrained(tmp_path)
    assert tokenizer("abcd", add_special_tokens=False)["input_ids"] == [0x6162, 0x6364]
