import json
import subprocess
import sys
from pathlib import Path

import pytest
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from corpusmill.encoders import load_encoder
from corpusmill.errors import SettingsError
from support.tokenizers import byte_pairs_config, hub_file, like_llama_2, rows, save_json, train_sentencepiece

MODEL = train_sentencepiece()
JSON = json.dumps(byte_pairs_config([b"ab"])).encode()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _no_hub(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)


def refusal(spec):
    with pytest.raises(SettingsError) as caught:
        load_encoder(spec)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_content_decides_the_kind_and_the_name_finds_it_again(tmp_path):
    Path("a.json").write_bytes(MODEL)
    Path("b.model").write_bytes(JSON)
    first, second = load_encoder("a.json").info, load_encoder(Path("b.model")).info
    assert (first.name, list(first.versions)) == (str(tmp_path / "a.json"), ["sentencepiece"])
    assert (second.name, list(second.versions)) == (str(tmp_path / "b.model"), ["tokenizers"])


def test_in_a_folder_tokenizer_json_wins_then_a_usual_name_then_the_only_model(tmp_path):
    for name, content in [("Mine.MODEL", MODEL), ("spiece.model", MODEL), ("tokenizer.json", JSON)]:
        Path(name).write_bytes(content)
        assert load_encoder(".").info.name == str(tmp_path / name)


def test_a_folder_with_none_or_several_is_refused():
    assert "holds no tokenizer.json and no .model" in refusal(".")
    for name in ("a.model", "b.model"):
        Path(name).write_bytes(MODEL)
    assert "several tokenizers (a.model, b.model)" in refusal(".")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 493443\n", "git lfs pull"),
        (b"", "cut short"),
        (MODEL[: len(MODEL) // 2], "cut short"),
        (ModelProto(pieces=ModelProto.FromString(MODEL).pieces).SerializeToString(), "cut short"),
        (JSON[:-20], "cut short"),
        (b'{"model_max_length": 1024}', "not a tokenizer.json"),
        (b'{"model": 7}', "not a tokenizer.json"),
        (b"<!doctype html>", "not a SentencePiece model or a tokenizer.json"),
    ],
    ids=range(8),
)
def test_a_damaged_file_is_named_with_the_cause(tmp_path, content, cause):
    Path("tokenizer.model").write_bytes(content)
    message = refusal("tokenizer.model")
    assert message.startswith(f"{tmp_path / 'tokenizer.model'}: ")
    assert cause in message


@pytest.mark.usefixtures("_no_hub")
@pytest.mark.parametrize(
    "spec", ["tokenizers/x.model", "tokenizer.json", "here/typo", "./typo", "/a/b", "a/b/c", "~nobody-here/x"]
)
def test_a_mistyped_path_is_not_taken_for_a_hub_name(spec):
    Path("here").mkdir()
    assert refusal(spec).startswith(f"{spec}: no such tokenizer file or folder")


@pytest.mark.usefixtures("_no_hub")
def test_a_hub_name_without_the_extra_names_it():
    assert "pip install '.[hf]'" in refusal("openai-community/gpt2")


def test_a_hub_name_gives_the_ids_of_transformers_and_not_of_the_model_file():
    name = "FacebookAI/xlm-roberta-base"
    raw = load_encoder(hub_file(name, "sentencepiece.bpe.model"))
    assert rows(raw.encode_reference(["Hello world"])) == [[35377, 8998]]
    assert rows(load_encoder(name).encode(["Hello world"])) == [[35378, 8999]]


def test_a_hub_name_takes_a_revision():
    commit = hub_file("openai-community/gpt2").parent.name
    latest, pinned = (load_encoder(f"openai-community/gpt2{suffix}").info for suffix in ("", f"@{commit}"))
    assert (pinned.name, pinned.fingerprint) == (f"openai-community/gpt2@{commit}", latest.fingerprint)
    assert "Hugging Face did not give it" in refusal("openai-community/gpt2@refs/pr/987654")


def test_transformers_rewrites_llama_2s_leading_space_and_we_keep_the_files(tmp_path):
    from transformers import AutoTokenizer

    save_json(Path("tokenizer.json"), like_llama_2(MODEL))
    declared = {"900": {"content": "<end>", "special": True}}
    settings = {"tokenizer_class": "LlamaTokenizer", "eos_token": "<end>", "added_tokens_decoder": declared}
    save_json(Path("tokenizer_config.json"), settings)
    ours, theirs = load_encoder("."), AutoTokenizer.from_pretrained(tmp_path)
    texts = ["the  token", "\nthe", " the", "  the"]
    found, expected = rows(ours.encode(texts)), theirs(texts, add_special_tokens=False)["input_ids"]
    assert found[:2] == expected[:2]
    assert found[2] == expected[3] != expected[2]  # It puts no space before one that is there.
    theirs.save_pretrained("saved")
    assert rows(load_encoder("saved").encode(texts)) == expected
    assert ours.info.eos_id == theirs.eos_token_id == 900


def test_without_a_network_the_cache_serves_and_anything_else_is_refused(monkeypatch):
    hub_file("openai-community/gpt2")
    online = load_encoder("openai-community/gpt2").info
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert load_encoder("openai-community/gpt2").info == online
    assert refusal("nobody/nothing").startswith("nobody/nothing: not a path here, and Hugging Face did not")


def test_a_mirror_that_cannot_list_a_commit_gives_the_same_tokenizer(monkeypatch, tmp_path):
    from huggingface_hub import HfApi

    hub_file("openai-community/gpt2")
    expected, listing = load_encoder("openai-community/gpt2").info, HfApi.list_repo_tree

    def branches_only(api, repo_id, *, revision, **options):
        folder = "absent" if revision else None  # The hub answers 404 for it.
        return listing(api, repo_id, folder, revision=revision, **options)

    monkeypatch.setattr(HfApi, "list_repo_tree", branches_only)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    assert load_encoder("openai-community/gpt2").info == expected
    assert expected.eos_id == 50256  # It is named in config.json, so that came too.


def test_loading_starts_no_engine():
    Path("bpe.model").write_bytes(MODEL)
    Path("unigram.model").write_bytes(train_sentencepiece(model_type="unigram"))
    save_json(Path("tokenizer.json"), json.loads(JSON))
    code = (
        "import sys; from corpusmill.encoders import load_encoder\n"
        "for spec in sys.argv[1:]: load_encoder(spec).token_id('a')\n"
        "print({'numba', 'tiktoken', 'huggingface_hub', 'transformers'} & set(sys.modules))"
    )
    specs = ["bpe.model", "unigram.model", "tokenizer.json", "binaryllm"]
    assert subprocess.check_output([sys.executable, "-c", code, *specs], text=True) == "set()\n"
