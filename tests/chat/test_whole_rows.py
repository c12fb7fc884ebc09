"""A conversation stays whole in a training row, unless the user asks otherwise."""

import pytest

from corpusmill import CorpusmillError, build
from corpusmill.cli import main
from support.building import manifest_of, prose, segments, settings_in, write_jsonl
from support.chatting import talk, write_records


@pytest.fixture
def options(tmp_path, chat):
    write_records(tmp_path / "in/talk/a.jsonl", [talk(f"q{n}", "r" * (n % 7 + 1)) for n in range(30)])
    write_jsonl(tmp_path / "in/text/a.jsonl", prose(5))
    return {"tokenizer": chat["tokenizer"], "sources": {"talk": {"chat": True}}}


def packing(file):
    return tuple(manifest_of(file)[key] for key in ("pack", "seq_len"))


def cut_conversations(file, seq_len):
    rows = [row for row in segments(file) if row["source"] == "talk"]
    assert len(rows) >= 10
    return sum(row["start"] // seq_len != (row["start"] + row["length"] - 1) // seq_len for row in rows)


def test_a_length_alone_packs_conversations_and_their_mix_but_not_text(tmp_path, options):
    mix = {"mix": {"talk": 1, "text": 1}, "mix_tokens": 400}
    assert build(settings_in(tmp_path, seq_len=32, **options, **mix)).ok
    for file in (tmp_path / "out/talk_train.bin", tmp_path / "out/mixes/mix_train.bin"):
        assert packing(file) == ("best-fit", 32)
        assert cut_conversations(file, 32) == 0
    assert packing(tmp_path / "out/text_train.bin") == ("stream", None)
    assert manifest_of(tmp_path / "out/text_train.bin")["pad_id"] is None


def test_without_a_length_the_run_asks(tmp_path, options):
    with pytest.raises(CorpusmillError, match=r"pass --seq-len.*pass --pack stream"):
        build(settings_in(tmp_path, **options))
    assert not (tmp_path / "out").exists()
    assert build(settings_in(tmp_path, pack="stream", **options)).ok
    assert cut_conversations(tmp_path / "out/talk_train.bin", 32) > 0


def test_the_mix_command_asks_too(tmp_path, options, capsys):
    assert build(settings_in(tmp_path, pack="stream", **options)).ok
    mix = ["mix", str(tmp_path / "out"), "--mix"]
    assert main([*mix, "talk=1"]) == 2
    assert "pass --seq-len" in capsys.readouterr().err
    assert main([*mix, "talk=1", "--seq-len", "32"]) == 0
    assert cut_conversations(tmp_path / "out/mixes/mix_train.bin", 32) == 0
    assert main([*mix, "text=1", "--seq-len", "32"]) == 2
    assert "no effect on a stream" in capsys.readouterr().err
