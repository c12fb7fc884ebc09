"""A mix or a merged file must not pass for current once what it copied has changed."""

import shutil

import pytest

from corpusmill import build
from corpusmill.cli import main
from support.building import manifest_of, prose, settings_in, write_jsonl
from support.chatting import byte_tokenizer, talk, write_records


@pytest.fixture
def out(tmp_path):
    for seed, name in enumerate("ab"):
        write_jsonl(tmp_path / f"in/{name}/1.jsonl", prose(60, seed))
    run(tmp_path)
    return tmp_path / "out"


def run(folder, **options):
    """The run's warnings of stale copies."""
    summary = build(settings_in(folder, val_fraction=0.2, **options))
    assert summary.ok
    return [warning for warning in summary.warnings if " is stale: " in warning]


def mix(out, name, *flags, weights=("a=1",), tokens=500):
    weights = [word for weight in weights for word in ("--mix", weight)]
    return main(["mix", str(out), *weights, "--mix-name", name, "--mix-tokens", str(tokens), *flags])


def failed(folder, capsys):
    capsys.readouterr()
    status = main(["verify", str(folder)])
    names = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert status == bool(names)
    return names


def test_a_mix_of_a_changed_source_is_stale_until_it_is_made_again(out, capsys):
    assert mix(out, "of_a") == mix(out, "of_b", weights=["b=1"]) == 0
    assert run(out.parent, force=True) == []
    write_jsonl(out.parent / "in/a/1.jsonl", prose(60)[5:])
    for _ in range(2):
        (warning,) = run(out.parent)
        assert warning.startswith("mixes/of_a is stale: a_train.bin has changed")
    assert manifest_of(out / "mixes/of_a_train.bin")["stale"] == warning
    assert failed(out, capsys) == ["mixes/of_a"]
    assert mix(out, "of_a") == 0
    assert failed(out, capsys) == []


def test_a_source_that_is_as_it_was_clears_the_mark(out, capsys):
    mix(out, "m")
    assert len(run(out.parent, min_doc_tokens=30)) == 1
    assert run(out.parent) == []
    assert failed(out, capsys) == []


def test_a_source_that_has_gone(out, capsys):
    mix(out, "m", weights=["*=1"])
    shutil.rmtree(out.parent / "in/a")
    assert "documents of a, which is stale" in run(out.parent)[0]
    assert mix(out, "m", weights=["*=1"]) == 2
    assert "'a' cannot be mixed, since it is stale" in capsys.readouterr().err
    assert main(["merge", str(out / "a_train.bin"), "--output", str(out / "all.bin")]) == 2
    assert "cannot be merged, since it is stale" in capsys.readouterr().err
    for path in out.glob("a[._]*"):
        path.unlink()
    assert failed(out, capsys) == ["mixes/m"]
    assert "documents of a_train.bin, which is gone" in run(out.parent)[0]
    assert mix(out, "m", weights=["*=1"]) == 0
    assert failed(out, capsys) == []


def test_a_mix_that_is_handed_on_without_its_sources_is_whole(out, capsys, tmp_path):
    mix(out, "m")
    shutil.copytree(out / "mixes", tmp_path / "handed/mixes")
    assert failed(tmp_path / "handed", capsys) == failed(tmp_path / "handed/mixes", capsys) == []


@pytest.mark.parametrize("change", [["--mix-tokens", "900"], ["--seed", "1"]])
def test_later_phases_are_stale_once_an_earlier_one_is_made_anew(out, capsys, change):
    def later_phases(*flags):
        assert mix(out, "two", "--mix-after", "one", *flags, weights=["b=1"]) == 0
        assert mix(out, "three", "--mix-after", "two", *flags) == 0

    mix(out, "one")
    later_phases()
    assert mix(out, "one", "--force") == 0
    assert failed(out, capsys) == []
    assert mix(out, "one", *change) == 0
    assert "mixes/two is stale: one, which it follows, has been made anew" in capsys.readouterr().err
    assert failed(out, capsys) == ["mixes/three", "mixes/two"]
    assert mix(out, "three", "--mix-after", "two") == 2
    later_phases(*change * ("--seed" in change))
    assert failed(out, capsys) == []


@pytest.mark.parametrize("folder", ["out", "merged"])
def test_a_merged_file_is_a_copy_too(out, capsys, folder):
    merged = out.parent / folder
    merge = ["merge", str(out / "a_train.bin"), str(out / "b_train.bin"), "--output", str(merged / "all.bin")]
    assert main(merge) == 0
    assert failed(merged, capsys) == []
    assert len(run(out.parent, min_doc_tokens=30)) == (folder == "out")
    assert failed(merged, capsys) == ["all"]
    assert main(merge) == 0
    assert failed(merged, capsys) == []


def test_validation_is_not_merged_into_training(out, capsys):
    assert main(["merge", *map(str, sorted(out.glob("*.bin"))), "--output", str(out / "all.bin")]) == 2
    assert "b_val.bin is validation, and would be trained on" in capsys.readouterr().err
    for side in ("train", "val"):
        files = map(str, sorted(out.glob(f"*_{side}.bin")))
        assert main(["merge", *files, "--output", str(out.parent / f"merged/{side}.bin")]) == 0


def merge(output, *files):
    return main(["merge", *map(str, files), "--output", str(output)])


def test_a_merged_file_keeps_a_source_that_has_gone(out, capsys):
    assert merge(out / "all.bin", out / "a_train.bin", out / "b_train.bin") == 0
    shutil.rmtree(out.parent / "in/a")
    for path in out.glob("a[._]*"):
        path.unlink()
    assert "all is stale: it holds documents of a_train.bin, which is gone" in run(out.parent)[0]
    assert failed(out, capsys) == ["all"]


def test_a_copy_of_a_stale_copy(out, capsys, tmp_path):
    first, second = tmp_path / "first/x.bin", tmp_path / "second/y.bin"
    assert merge(first, out / "a_train.bin") == merge(second, first, out / "b_train.bin") == 0
    assert failed(second.parent, capsys) == []
    run(tmp_path, min_doc_tokens=30, only="a")
    assert failed(second.parent, capsys) == ["y"]
    assert merge(second, first, out / "b_train.bin") == 2


def test_another_loss_mask_makes_a_mix_stale(tmp_path):
    write_records(tmp_path / "in/a/1.jsonl", [talk(f"q{n}", "r") for n in range(20)])
    chat = {
        "tokenizer": byte_tokenizer(tmp_path / "t"),
        "chat": True,
        "chat_template": "chatml",
        "seq_len": 64,
    }
    assert run(tmp_path, train_on="all", mix={"a": 1}, **chat) == []
    assert len(run(tmp_path, **chat)) == 1
    assert run(tmp_path, mix={"a": 1}, **chat) == []
