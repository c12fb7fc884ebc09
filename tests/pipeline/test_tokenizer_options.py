"""What a run makes of tokenizers that need an option, or have no compiled engine."""

import base64

from tokenizers import Tokenizer, models, pre_tokenizers

from corpusmill import build
from support.building import built, documents, settings_in, write_jsonl


def test_a_tiktoken_file_takes_its_rule_from_the_option(tmp_path):
    tokens = [*(bytes([byte]) for byte in range(256)), b"ab"]
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    (tmp_path / "tokenizer.model").write_bytes(b"".join(lines))
    write_jsonl(tmp_path / "in/s/a.jsonl", ["abc"])
    built(tmp_path, tokenizer=tmp_path / "tokenizer.model", tiktoken="llama3:257")
    assert documents(tmp_path / "out/s_train.bin") == [[256, ord("c"), 258]]


def test_a_run_says_once_that_its_tokenizer_will_be_slow_and_why(tmp_path):
    tokenizer = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "b": 2}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    for name in "ab":
        write_jsonl(tmp_path / f"in/{name}/a.jsonl", [name])
    settings = settings_in(tmp_path, tokenizer=tmp_path / "tokenizer.json", eos=False)
    (warning,) = build(settings).warnings
    assert "slow" in warning and "neither BPE nor Unigram" in warning
    assert build(settings).warnings == []
