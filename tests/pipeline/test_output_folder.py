"""What a run says of the sets that its folder already holds, and what it leaves there for others."""

import json
import shutil

import pytest

from corpusmill import build
from corpusmill.assemble.merge import merge
from corpusmill.cli import main
from corpusmill.encoders import load_encoder
from corpusmill.errors import SettingsError
from corpusmill.estimate.dry_run import estimate
from corpusmill.settings.layers import load_settings
from corpusmill.store.manifest import read_manifest
from corpusmill.store.tokenizers import find_copy
from support.building import MODEL, ROOT, built, contents, prose, settings_in, write_jsonl

MOVED = " Documents of its earlier validation can now be in training."


def replacements(source):
    start = "the settings differ from those of the last build: "
    return [warning.removeprefix(start) for warning in source.warnings if warning.startswith(start)]


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"val_fraction": 0.002}, ["--val-fraction from 0.3 to 0.002." + MOVED]),
        ({"val_fraction": 0.5}, ["--val-fraction from 0.3 to 0.5."]),
        ({"seed": 1}, ["--seed from 42 to 1." + MOVED]),
        ({"split": "random"}, ['--split from "hash" to "random".' + MOVED]),
        ({"max_doc_tokens": 9, "bos": True}, ["--max-doc-tokens from none to 9, --bos from off to on."]),
        ({"chunk_mb": 1, "force": True}, []),
    ],
)
def test_the_run_and_the_dry_run_say_what_changed(tmp_path, options, told):
    write_jsonl(tmp_path / "in/s/a.jsonl", prose(50))
    assert replacements(built(tmp_path, val_fraction=0.3)) == []
    settings = settings_in(tmp_path, **{"val_fraction": 0.3} | options)
    assert replacements(estimate(settings).sources[0]) == told
    assert replacements(build(settings).sources[0]) == told
    assert replacements(build(settings).sources[0]) == []


def test_options_that_the_release_lacked_are_no_change(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "old")
    (source,) = build(load_settings({"output": folder / "out"}, config=folder / "config.toml")).sources
    assert (source.status, replacements(source)) == ("built", [])


@pytest.mark.parametrize("narrowed", [{"only": "b"}, {"sources": {"a": {"skip": True}}}, {"input": "in/b"}])
def test_a_second_tokenizer_in_a_folder_is_refused(tmp_path, narrowed, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        write_jsonl(tmp_path / f"in/{name}/a.jsonl", [f"the {name}"])
    build(settings_in(tmp_path))
    before = contents(tmp_path / "out")
    for command in (estimate, build):
        with pytest.raises(
            SettingsError, match=r"holds a, made by binaryllm.*another --output, or pass --force"
        ):
            command(settings_in(tmp_path, tokenizer=MODEL, **narrowed))
    assert contents(tmp_path / "out") == before
    assert build(settings_in(tmp_path, tokenizer=MODEL, output=tmp_path / "other", **narrowed)).ok


def test_the_main_loss_of_a_source_is_said_first(tmp_path, capsys):
    write_jsonl(tmp_path / "in/half/a.jsonl", ["a", "long enough"])
    write_jsonl(tmp_path / "in/most/a.jsonl", ["a", "b", "long enough"])
    flags = ["--tokenizer", "binaryllm", "--output", str(tmp_path / "out"), "--min-doc-tokens", "3"]
    loss = "most of its records are dropped as too_short: 2 of 3."
    for _ in ("built", "cached"):
        assert main(["run", str(tmp_path / "in"), *flags, "--no-prefect"]) == 0
        shown = capsys.readouterr()
        assert shown.out.startswith(f"warning: most: {loss}\n")
        assert (shown.out + shown.err).count("most of its records") == 1
        assert json.loads((tmp_path / "out/summary.json").read_text())["sources"][1]["warnings"][0] == loss
        assert loss in (tmp_path / "out/report.html").read_text().partition("</header>")[0]


def test_two_tokenizers_by_force_get_a_warning_everywhere(tmp_path, capsys):
    for name in "ab":
        write_jsonl(tmp_path / f"in/{name}/a.jsonl", [f"the {name}"])
    build(settings_in(tmp_path))
    settings = settings_in(tmp_path, tokenizer=MODEL, only="b", force=True)
    (foreseen,), summary = estimate(settings).warnings, build(settings)
    assert summary.warnings == [foreseen]
    assert "made by 2 tokenizers" in foreseen
    assert "a by binaryllm (" in foreseen
    assert f"b by {MODEL} (" in foreseen
    assert replacements(summary.sources[0])[0].startswith("--tokenizer from binaryllm (")
    assert main(["verify", str(tmp_path / "out")]) == 0
    assert capsys.readouterr().err == f"warning: {foreseen}\n"
    assert build(settings_in(tmp_path, tokenizer=MODEL)).warnings == []


def test_the_report_covers_every_set_and_counts_no_token_twice(tmp_path):
    for name in ("first", "second"):
        write_jsonl(tmp_path / f"in/{name}/a.jsonl", [name[:4]])
    built(tmp_path, only="first")
    merge([tmp_path / "out/first_train.bin"], tmp_path / "out/all.bin")
    built(tmp_path, only="second")
    page = (tmp_path / "out/report.html").read_text()
    assert "6 tokens from 2 sources" in page
    assert '>first</a></th><td class="status earlier">' in page
    assert "<code>all.bin</code>, with 3 tokens merged from 1 file." in page
    assert len(json.loads((tmp_path / "out/summary.json").read_text())["sources"]) == 1


@pytest.fixture
def chat_tokenizer(tmp_path):
    """As an instruction-tuned model's: its EOS ends a turn, and only the file beside it says so."""
    (folder := tmp_path / "chat").mkdir()
    model = {"type": "WordLevel", "vocab": {"the": 0, "?": 1}, "unk_token": "?"}
    (folder / "tokenizer.json").write_text(json.dumps({"model": model, "added_tokens": []}))
    config = {
        "eos_token": "<|im_end|>",
        "added_tokens_decoder": {"2": {"content": "<|im_end|>", "special": True}},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    write_jsonl(tmp_path / "in/s/a.jsonl", ["the"])
    return folder


def test_the_delimiter_is_named(tmp_path, chat_tokenizer, capsys):
    command = [
        "run",
        str(tmp_path / "in"),
        "--tokenizer",
        str(chat_tokenizer),
        "--output",
        str(tmp_path / "out"),
    ]
    line = "Documents end with '<|im_end|>' (id 2); --eos-token names another."
    assert main([*command, "--dry-run"]) == 0
    assert line in capsys.readouterr().out.splitlines()
    for _ in ("built", "cached"):
        assert build(settings_in(tmp_path, tokenizer=chat_tokenizer)).delimiters == line
    assert "&lt;|im_end|&gt;" in (tmp_path / "out/report.html").read_text()
    bare = build(settings_in(tmp_path, bos=True, eos=False)).delimiters
    assert bare == "Documents begin with '<BOS>' (id 65536) and end with no EOS."


def test_the_copy_of_the_tokenizer_is_whole_and_is_no_source(tmp_path, chat_tokenizer):
    out = tmp_path / "in"
    for _ in range(2):
        assert built(tmp_path, tokenizer=chat_tokenizer, output=out).source == "s"
    shutil.rmtree(chat_tokenizer)
    made_with = read_manifest(out / "s.manifest.json").tokenizer
    info = load_encoder(find_copy(out / "s_train.bin", made_with)).info
    assert (info.fingerprint, info.eos_id) == (made_with.fingerprint, 2)
