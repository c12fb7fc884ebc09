import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoTokenizer, ByT5Tokenizer, GPT2Tokenizer

from corpusmill.encoders.transformers import TransformersEncoder
from corpusmill.errors import DataError, SettingsError
from corpusmill.hf import BinaryLLMTokenizer
from corpusmill.loader.torch import create_train_dataloader, pack_documents
from support.tokenizers import hard_texts, hub_file, rows

BOS, EOS, A, B = 65536, 65537, *b"ab"
LINES = [
    "Plain words, and 한국어.",
    *(f"x{text}" for text in hard_texts(500) if not {"\r", "\n", "\0"} & set(text)),
    "  Spelled <|endoftext|> and </s> <mask> [SEP] <extra_id_0> <EOS> ",
]


def from_hub(name, **options):
    hub_file(name)
    return AutoTokenizer.from_pretrained(name, **options)


@pytest.fixture
def load(tmp_path):
    """Write these files, and make a loader of the folder."""

    def load(files, tokenizer=None, **options):
        (tmp_path / "text").mkdir(exist_ok=True)
        for name, content in files.items():
            (tmp_path / "text" / name).write_bytes(content.encode())
        options = {"batch_size": 1, "num_workers": 0, "cache_dir": tmp_path / "cache"} | options
        return create_train_dataloader(str(tmp_path / "text"), tokenizer or BinaryLLMTokenizer(), **options)

    return load


def blocks(loader):
    return [block for batch in loader for block in batch["input_ids"].tolist()]


def test_pack_documents_leaves_out_only_the_last_partial_block():
    examples = {"input_ids": [[1, 2, 3], [], [4, 5, 6, 7]]}
    assert pack_documents(examples, 4, eos_token_id=0) == {"input_ids": [[1, 2, 3, 0], [0, 4, 5, 6]]}
    assert pack_documents(examples, 7) == {"input_ids": [[1, 2, 3, 4, 5, 6, 7]]}
    assert pack_documents(examples, 8) == {"input_ids": []}


@pytest.mark.parametrize(
    ("make", "engine"),
    [
        (lambda: from_hub("openai-community/gpt2"), "the compiled BPE encoder"),
        (lambda: from_hub("FacebookAI/roberta-base"), "the compiled BPE encoder"),
        (lambda: from_hub("google-bert/bert-base-uncased"), "tokenizers"),
        (lambda: from_hub("google-t5/t5-small"), "transformers"),
        (lambda: from_hub("google-bert/bert-base-uncased", split_special_tokens=True), "transformers"),
        (ByT5Tokenizer, "transformers"),
        (BinaryLLMTokenizer, "numpy"),
    ],
    ids=["gpt2", "roberta", "bert", "t5", "bert-split", "byt5", "binaryllm"],
)
@pytest.mark.filterwarnings("ignore:This sequence already has")
def test_each_line_has_the_tokenizers_ids_with_eos_between(load, make, engine):
    tokenizer = make()
    expected = tokenizer(LINES)
    encoder = TransformersEncoder(tokenizer)
    # The pipeline would mend a difference in its sample by itself, so look at the encoder too.
    assert (encoder.engine, rows(encoder.encode(LINES))) == (engine, expected["input_ids"])
    files = {"a.txt": "\n".join(LINES[:100]) + "\n", "b.txt": "\r\n".join(LINES[100:])}
    found = blocks(load(files, tokenizer, max_length=7))
    assert found == pack_documents(expected, 7, tokenizer.eos_token_id)["input_ids"]


def test_a_subclass_that_changes_the_text_is_asked_itself():
    class Shouting(GPT2Tokenizer):
        def __call__(self, text, **options):
            return super().__call__(
                text.upper() if isinstance(text, str) else [t.upper() for t in text], **options
            )

    tokenizer = Shouting(vocab={"a": 0, "A": 1}, merges=[])
    assert rows(TransformersEncoder(tokenizer).encode(["aa"])) == [[1, 1]]


def test_empty_lines_are_no_documents_and_the_last_line_has_no_eos_after_it(load):
    loader = load({"a.txt": "\na\r\n\r\n\n \n\n"}, max_length=1)
    assert blocks(loader) == [[BOS], [A], [EOS], [EOS], [BOS], [ord(" ")], [EOS]]


@pytest.mark.parametrize(("drop_last", "sizes"), [(True, [2]), (False, [2, 1])])
def test_batches_are_int64_tensors_also_from_workers(load, drop_last, sizes):
    batches = list(load({"a.txt": "a\nb\nc"}, batch_size=2, max_length=3, drop_last=drop_last, num_workers=2))
    assert [(list(batch), batch["input_ids"].dtype) for batch in batches] == [
        (["input_ids"], torch.int64)
    ] * len(sizes)
    assert [batch["input_ids"].shape for batch in batches] == [(size, 3) for size in sizes]
    assert batches[0]["input_ids"].tolist() == [[BOS, A, EOS], [EOS, BOS, B]]


@pytest.mark.parametrize("make", [BinaryLLMTokenizer, ByT5Tokenizer])
def test_a_second_call_reuses_the_tokens_until_the_text_changes(load, tmp_path, make):
    def statuses():
        summaries = (tmp_path / "cache").glob("*/summary.json")
        return [json.loads(path.read_text())["sources"][0]["status"] for path in summaries]

    first = blocks(load({"a.txt": "a"}, make(), max_length=1))
    assert statuses() == ["built"]
    assert blocks(load({}, make(), max_length=2)) == [[*first[0], *first[1]]]
    assert statuses() == ["cached"]
    assert len(load({"b.txt": "b"}, make(), max_length=1)) == 2 * len(first) + 1
    assert statuses() == ["built"]


def test_a_changed_tokenizer_does_not_get_the_old_tokens(load):
    tokenizer = ByT5Tokenizer(extra_ids=0)
    assert blocks(load({"a.txt": "ab"}, tokenizer, max_length=1)) == [[A + 3], [B + 3], [1]]
    tokenizer.add_tokens(["ab"])
    assert blocks(load({}, tokenizer, max_length=1)) == [[tokenizer.convert_tokens_to_ids("ab")], [1]]


def test_callers_that_start_together_all_get_the_tokens(load, tmp_path):
    load({"a.txt": "a"}, max_length=3, cache_dir=tmp_path / "other")
    with ThreadPoolExecutor(3) as ranks:
        assert list(ranks.map(lambda _: blocks(load({}, max_length=3)), range(3))) == [[[BOS, A, EOS]]] * 3


def test_the_default_cache_is_the_users_and_not_the_text_folder(load, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    load({"a.txt": "a"}, max_length=3, cache_dir=None)
    assert len(list(tmp_path.glob("home/corpusmill/text/*/text_train.bin"))) == 1
    assert [path.name for path in (tmp_path / "text").iterdir()] == ["a.txt"]


def test_text_that_fills_no_batch_is_reported(load):
    with pytest.warns(UserWarning, match="its 3 tokens fill no batch"):
        assert blocks(load({"a.txt": "a"})) == []


def test_a_malformed_record_is_reported(load):
    with pytest.warns(UserWarning, match="malformed"):
        load({"a.jsonl": '{"text": "a"}\n' * 200 + '{"text": \n'}, max_length=3)


def test_bad_input_is_refused(load, tmp_path):
    with pytest.raises(SettingsError, match="absent: no such folder"):
        create_train_dataloader(tmp_path / "absent", BinaryLLMTokenizer(), cache_dir=tmp_path)
    with pytest.raises(SettingsError, match="max_length is 0"):
        load({"a.txt": "a"}, max_length=0)
    with pytest.raises(DataError, match=r"b\.txt.*LFS"):
        load({"b.txt": "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 493443\n"})
