"""Mixes through `run` and `mix`, and through everything that reads token files."""

import json
import re
import shutil
import signal
from collections import Counter

import pytest

from corpusmill import build
from corpusmill.cli import main
from corpusmill.errors import SettingsError
from corpusmill.loader import TokenFile, TokenLoader
from support.building import ROOT, contents, manifest_of, prose, settings_in, write_jsonl
from support.mixing import mix, mixed_documents
from support.token_sets import make_best_fit_set, make_set, numbered_documents

WEIGHTS = {"a": 3, "b": 1}


@pytest.fixture
def folder(tmp_path):
    for seed, name in enumerate(("a", "b", "<i>c")):
        write_jsonl(tmp_path / f"in/{name}/1.jsonl", prose(40, seed))
        write_jsonl(tmp_path / f"in/{name}/2.jsonl", prose(20, seed + 10))
    return tmp_path


@pytest.fixture
def cli(capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments, status=0):
        found, printed = main(list(map(str, arguments))), capsys.readouterr()
        assert found == status, printed.err
        return printed

    return run


def run_flags(folder):
    return ["run", folder / "in", "--tokenizer=binaryllm", f"--output={folder}/out", "--no-prefect"]


def tokens_by_source(file):
    tokens = Counter()
    for document in mixed_documents(file):
        tokens[document.source] += len(document.ids)
    return tokens


@pytest.mark.parametrize(
    "layout",
    [
        {"bos": True, "export": ["megatron"]},
        {"pack": "blocks", "seq_len": 32},
        {"pack": "best-fit", "seq_len": 32},
    ],
)
def test_a_run_mixes_last_and_the_command_gives_the_same_bytes(folder, layout):
    out, options = folder / "out", {"mix": WEIGHTS, "mix_tokens": 8000, **layout}
    summary = build(settings_in(folder, val_fraction=0.2, workers=1, **options))
    assert (summary.ok, summary.mix.status, summary.mix.left_out) == (True, "built", ["<i>c"])
    train, val = out / "mixes/mix_train.bin", out / "mixes/mix_val.bin"
    assert tokens_by_source(train) == {"a": 6000, "b": 2000}
    held_out = [document for name in WEIGHTS for document in mixed_documents(out / f"{name}_val.bin")]
    assert sorted(mixed_documents(val)) == sorted(held_out)
    originals = [document for name in WEIGHTS for document in mixed_documents(out / f"{name}_train.bin")]
    cut = [document for document in mixed_documents(train) if document not in originals]
    assert len(cut) == manifest_of(train)["counts"]["truncated"] <= 2
    assert (TokenFile(train).seq_len, train.with_suffix(".idx").exists()) == (
        layout.get("seq_len"),
        "export" in layout,
    )
    assert next(iter(TokenLoader(train, seq_len=32, batch_size=2)))["input_ids"].shape == (2, 32)

    before = contents(out / "mixes")
    assert mix(out, **options).status == "cached"
    shutil.rmtree(out / "mixes")
    assert mix(out, **options).status == "built"
    assert contents(out / "mixes") == before


def test_a_mix_is_cached_until_it_would_differ_and_stays_when_a_source_fails(folder):
    def run(**options):
        return build(settings_in(folder, **{"mix": WEIGHTS} | options))

    file = folder / "out/mixes/mix_train.bin"
    assert [run().mix.status for _ in range(2)] == ["built", "cached"]
    assert run(max_epochs=2).mix.status == "cached"
    assert manifest_of(file)["mix"]["max_epochs"] == 2
    assert run(force=True).mix.status == "built"
    assert run(only=["a"], mix_tokens=10).mix is None
    file.write_bytes(bytes(file.stat().st_size))
    assert run().mix.status == "built"
    write_jsonl(folder / "in/a/3.jsonl", prose(5, 7))
    assert run().mix.status == "built"
    before = contents(file.parent)

    (folder / "in/<i>c/bad.jsonl").write_text('{"text": "a"}\n' + "{broken\n" * 50)
    assert run().mix.status == "cached"
    (folder / "in/<i>c/bad.jsonl").rename(folder / "in/b/bad.jsonl")
    assert "its source 'b' failed" in run().mix.error
    (folder / "in/b/bad.jsonl").unlink()
    refused = run(mix_tokens="1B")
    assert (refused.ok, refused.mix.status) == (False, "failed")
    assert "The largest budget that fits is" in (folder / "out/report.html").read_text()
    assert contents(file.parent) == before


def test_a_wrong_name_is_refused_before_any_source_is_built(folder):
    for options in ({"mix": {"d": 1}}, {"mix": WEIGHTS, "mix_after": "first"}):
        with pytest.raises(SettingsError, match=r"matches no source|no such mix"):
            build(settings_in(folder, **options))
    assert not (folder / "out").exists()


def test_a_mix_of_partial_sets_is_partial_and_replaces_no_whole_one(folder, cli):
    out = folder / "out"
    build(settings_in(folder, mix=WEIGHTS))
    build(settings_in(folder, only=["b"], limit=10, force=True))
    assert "holds a whole mix" in cli("mix", out, "--mix=b=1", status=2).err
    assert "the mix is partial" in cli("mix", out, "--mix=b=1", "--force").err
    assert "mixes/mix: ok, but partial" in cli("verify", out).out
    assert [mix(out, mix={name: 1}, mix_name=name).partial for name in "ab"] == [False, True]


def test_the_plan_is_shown_everywhere(folder, cli):
    out, flags = folder / "out", ["--mix=a=3", "--mix=<i>*=1", "--mix-tokens=2k"]
    row = re.compile(r"^<i>c +[\d,]+ +500 +25% +0\.\d+$", re.MULTILINE)
    assert row.search(cli(*run_flags(folder), *flags, "--dry-run").out)
    assert "fits is" in cli(*run_flags(folder), *flags, "--mix-tokens=1T", "--dry-run", status=1).err
    assert not out.exists()

    printed = cli(*run_flags(folder), *flags)
    assert row.search(printed.out)
    assert "500" not in printed.err
    assert "Not in the mix: 'b'." in printed.out
    assert f"--data-path 0.25 '{out}/<i>c_train' 0.75 {out}/a_train" in printed.out
    (call,) = re.findall(r"TokenLoader\(.*\)", printed.out)
    assert next(iter(eval(call, {"TokenLoader": TokenLoader, "seq_len": 8, "batch_size": 1})))
    plan = json.loads((out / "summary.json").read_text())["mix"]
    assert [(its["source"], its["taken"]) for its in plan["sources"]] == [("<i>c", 500), ("a", 1500)]
    assert manifest_of(out / "mixes/mix_train.bin")["mix"].items() <= plan.items()
    page = (out / "report.html").read_text()
    assert '<td class="n">500</td><td class="n">25%</td>' in page
    assert "<i>c" not in page

    estimated = json.loads(cli(*run_flags(folder), *flags, "--dry-run", "--json").out)["mix"]
    assert estimated["sources"] == plan["sources"]
    assert row.search(cli("mix", out, *flags, "--mix-name=other", "--dry-run").out)
    assert not list(out.glob("mixes/other*"))


def test_a_dry_run_refuses_a_later_phase_whose_source_has_changed(folder, cli):
    cli(*run_flags(folder), "--mix=a=1", "--mix-tokens=100")
    later = [
        *run_flags(folder),
        "--mix=a=1",
        "--mix-tokens=100",
        "--mix-name=later",
        "--mix-after=mix",
        "--dry-run",
    ]
    cli(*later)
    (folder / "in/a/more.jsonl").write_text('{"text": "one more"}\n')
    cli(*run_flags(folder))
    assert "the source 'a' has changed since that mix" in cli(*later, status=1).err


def test_the_command_and_what_reads_its_result(folder, cli):
    out = folder / "out"
    assert "is not a folder" in cli("mix", out, "--mix=a=1", status=2).err
    cli(*run_flags(folder))
    assert "nothing to mix" in cli("mix", out, status=2).err
    (config := folder / "c.toml").write_text('input = "in"\nmix_tokens = "3k"\n[mix]\na = 2\nb = 1\n')
    exports = [f"--export={name}" for name in ("megatron", "datatrove", "olmo", "llmc", "nanotron")]
    outcome = json.loads(cli("mix", out, "--config", config, *exports, "--json").out)
    assert f"Megatron: --data-path {out}/mixes/mix_train" in outcome["trainer_lines"]
    file = out / "mixes/mix_train.bin"
    assert tokens_by_source(file) == {"a": 2000, "b": 1000}
    assert "cached: " in cli("mix", out, "--config", config, *exports).out

    first = mixed_documents(file)[0]
    assert f"source {first.source}, {first.file} line {first.row + 1}" in cli("show", file).out
    assert "mixes/mix: ok" in cli("verify", out).out
    file.write_bytes(bytes(file.stat().st_size))
    assert "mixes/mix: FAILED" in cli("verify", out, status=1).out


def test_pieces_that_lie_apart_are_joined(tmp_path):
    make_best_fit_set(tmp_path)
    mix(tmp_path, mix={"packed": 1})
    found = sorted(document.ids for document in mixed_documents(tmp_path / "mixes/mix_train.bin"))
    assert found == numbered_documents([6, 3, 2])


@pytest.mark.parametrize("layout", [{}, {"pack": "best-fit", "seq_len": 4}])
def test_empty_files_and_sources_without_validation(tmp_path, layout):
    make_set(tmp_path, "a1", [], val=[])
    make_set(tmp_path, "a2", numbered_documents([4]))
    assert "less than a token, so they give none: 'a1'" in mix(tmp_path, mix={"a*": 1}, **layout).warnings[0]
    assert [len(TokenFile(tmp_path / f"mixes/mix_{side}.bin")) for side in ("train", "val")] == [4, 0]


def test_the_first_releases_output_will_do(tmp_path):
    out = shutil.copytree(ROOT / "tests/fixtures/format-1/out", tmp_path / "out")
    mix(out, mix={"notes": 1})
    assert sorted(mixed_documents(out / "mixes/mix_train.bin")) == sorted(
        mixed_documents(out / "notes_train.bin")
    )
