"""The commands as a user meets them."""

import json
import os
import pty
import subprocess
import sys
import unicodedata

import pytest

from corpusmill.cli import main
from corpusmill.errors import flag_of
from corpusmill.settings import Settings
from support.building import MODEL, command, contents, corpusmill, prose, write_jsonl

RUN = ["run", "in", "--tokenizer", "binaryllm", "--output", "out"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("corpusmill.cli.run.stop_on_signals", lambda stop: None)  # They are pytest's.
    write_jsonl(tmp_path / "in/a/x.jsonl", prose(30))
    write_jsonl(tmp_path / "in/b/x.jsonl", ["", *prose(10)])


def token_files(folder):
    return sorted(path.name for path in folder.glob("*.bin"))


def test_run_prints_a_table_then_verify_and_clean(tmp_path, capsys):
    assert main([*RUN, "--no-prefect"]) == 0
    table = capsys.readouterr().out.splitlines()
    assert table[2].split()[:4] == ["a", "built", "30", "0"]
    assert table[5].split()[:3] == ["total", "40", "1"] and table[6].strip() == "dropped: 1 empty"
    assert main(["verify", "out"]) == 0 and capsys.readouterr().out == "a: ok\nb: ok\n"

    assert main(["clean", "out"]) == 0 and not list(tmp_path.glob("out/.corpusmill/parts/*"))
    assert main(["verify", "out"]) == 0
    (tmp_path / "out/b_train.bin").write_bytes(b"")
    assert main(["verify", "out"]) == 1 and "b_train.bin: 0 bytes" in capsys.readouterr().out
    assert main(["verify", "in"]) == 1 and "no manifest" in capsys.readouterr().err


def test_json_is_alone_on_standard_output_and_a_failed_source_gives_1(tmp_path):
    (tmp_path / "in/c").mkdir()
    (tmp_path / "in/c/x.parquet").write_bytes(b"PAR1 cut short")
    result = corpusmill(*RUN, "--no-prefect", "--json")
    summary = json.loads(result.stdout)
    assert result.returncode == 1 and "x.parquet" in result.stderr
    assert summary == json.loads((tmp_path / "out/summary.json").read_text())
    assert [source["status"] for source in summary["sources"]] == ["built", "built", "failed"]
    promised = "source status error format records documents dropped train_tokens val_tokens unknown_tokens"
    assert {*promised.split(), "chunks", "chunks_reused", "elapsed_s"} <= summary["sources"][0].keys()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--only", "b"], ["b_train.bin"]),
        (["--single"], ["in_train.bin"]),
        (["--name", "v1_{source}"], ["v1_a_train.bin", "v1_b_train.bin"]),
        (["--only", "a", "--name", "mine"], ["mine_train.bin"]),
    ],
)
def test_choosing_and_naming(tmp_path, flags, expected):
    assert main([*RUN, "--no-prefect", "--val-fraction", "0", *flags]) == 0
    assert token_files(tmp_path / "out") == expected


def test_a_config_with_tables_for_sources(tmp_path, capsys):
    write_jsonl(tmp_path / "far/y.jsonl", ["short", "a longer one"])
    (tmp_path / "c.toml").write_text(
        'input = "in"\noutput = "out"\ntokenizer = "binaryllm"\nmax_doc_tokens = 4\n'
        '[sources.a]\nskip = true\n[sources.extra]\npath = "far"\nmin_doc_tokens = 4\n'
    )
    assert main(["run", "--config", "c.toml", "--no-prefect", "--json"]) == 0
    sources = json.loads(capsys.readouterr().out)["sources"]
    assert [(s["source"], s["dropped"]) for s in sources] == [
        ("b", {"empty": 1}),
        ("extra", {"too_short": 1}),
    ]
    assert sources[1]["train_tokens"] == 5


def test_a_decomposed_name_is_found_as_typed(tmp_path):
    (tmp_path / "in/a").rename(tmp_path / "in" / unicodedata.normalize("NFD", "한글"))
    assert main([*RUN, "--no-prefect", "--only", "한글", "--val-fraction", "0"]) == 0
    assert token_files(tmp_path / "out") == [unicodedata.normalize("NFD", "한글_train.bin")]


def test_names_that_are_not_utf8_are_built(tmp_path):
    write_jsonl(tmp_path / "in" / os.fsdecode(b"\xc7\xd1") / os.fsdecode(b"\xb1\xdb.jsonl"), ["text"])
    assert main([*RUN, "--no-prefect"]) == 0 and main(["verify", "out"]) == 0
    assert len(token_files(tmp_path / "out")) == 6


def test_names_stay_text_in_the_terminal(tmp_path, capsys):
    (tmp_path / "in/a").rename(tmp_path / "in/[red]:smile:\x1b[2J")
    assert main([*RUN, "--no-prefect"]) == 0
    out, err = capsys.readouterr()
    assert "[red]:smile:\\x1b[2J" in out and "\x1b" not in out + err


@pytest.mark.integration
def test_a_terminal_gets_a_bar_with_bytes_speed_and_time_left(tmp_path):
    (tmp_path / "in/a/long.jsonl").write_text('{"text": "enough to outlast the first drawing"}\n' * 1_000_000)
    ours, theirs = pty.openpty()
    argv = command(*RUN, "--no-prefect", "--tokenizer", MODEL)
    with subprocess.Popen(argv, stderr=theirs, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        shown = b""
        with os.fdopen(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
            while True:
                shown += terminal.read(4096)
    assert b"/2 sources" in shown and b"MB" in shown and b":--" in shown


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--val-fraction", "2"], "--val-fraction: '2' will not do: input should be less than 1"),
        (["--pack", "blocks"], "needs a block length: pass --seq-len"),
        (["--pack", "tight"], "'stream', 'blocks' or 'best-fit'"),
        (["--min-doc-tokens", "9", "--max-doc-tokens", "3"], "--max-doc-tokens is below"),
        (["--keep-script", "hangul"], "write NAME=SHARE"),
        (["--keep-script", "elvish=0.1"], "there is no such script"),
        (["--encoding", "korean-ish"], "not a text encoding"),
        (["--only", "c"], "Use one of: a, b"),
        (["--name", "all"], "'a' and 'b' would both be written as 'all'"),
        (["--name", "{nope}"], "only placeholder"),
        (["--tokenizer", "missing.model"], "missing.model"),
        (["--eos-token", "<nope>"], "has no token '<nope>'"),
        (["--export", "nanogpt"], "uint16"),
        (["--output", "in/a/x.jsonl/out"], "is not a folder"),
        (["--config", "absent.toml"], "absent.toml: No such file"),
        (["--preset", "absent"], "Use korean-extra"),
        (["--bogus"], "unrecognized arguments: --bogus"),
    ],
)
def test_bad_settings_get_one_line_and_status_2(tmp_path, capsys, flags, message):
    assert main([*RUN, *flags]) == 2
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1 and message in err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("names", [("x y", "x_y"), ("Wiki", "wiki")])
def test_sources_that_would_share_a_name_stop_the_run(tmp_path, capsys, names):
    for name in names:
        write_jsonl(tmp_path / "in" / name / "x.jsonl", ["text"])
    assert main([*RUN, "--only", names[0]]) == 2
    assert "would both be written" in capsys.readouterr().err


def test_loose_files_beside_a_folder_of_the_inputs_name_stop_the_run(tmp_path, capsys):
    write_jsonl(tmp_path / "in/loose.jsonl", ["text"])
    write_jsonl(tmp_path / "in/in/x.jsonl", ["text"])
    assert main(RUN) == 2 and "Two sources are named 'in'" in capsys.readouterr().err


def imported(*arguments):
    script = "import sys; from corpusmill.cli import main\ntry: main()\nfinally: print(*sys.modules, file=sys.stderr)"
    result = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True
    )
    return set(result.stderr.splitlines()[-1].split())


@pytest.mark.integration
def test_heavy_libraries_load_only_when_needed():
    assert not {"numpy", "pyarrow"} & imported("run", "--help")
    assert not {"prefect", "numba"} & imported("run", "missing", *RUN[2:])
    arguments = [*RUN, "--no-prefect", "--tokenizer", MODEL]
    assert {"prefect", "numba"} & imported(*arguments) == {"numba"}
    assert not {"prefect", "numba"} & imported(*arguments)


def test_every_setting_is_a_flag_with_help(capsys):
    with pytest.raises(SystemExit):
        main(["run", "--help"])
    shown = capsys.readouterr().out
    for name, field in Settings.model_fields.items():
        assert field.description
        assert name in ("input", "sources", "mixes") or flag_of(name) in shown
    assert shown.index("--near-dedup") < shown.index("--export") < shown.index("--tiktoken")


def test_merging_and_then_building_under_that_name(tmp_path, capsys):
    assert main([*RUN, "--no-prefect", "--val-fraction", "0"]) == 0
    assert main(["merge", "out/a_train.bin", "out/b_train.bin", "--output", "out/all_train.bin"]) == 0
    assert main(["merge", "out/a_train.bin", "--output", "out/all_val.bin"]) == 0
    made = contents(tmp_path / "out")
    assert made["all_train.bin"] == made["a_train.bin"] + made["b_train.bin"]
    write_jsonl(tmp_path / "in/all/x.jsonl", ["text"])
    assert main([*RUN, "--no-prefect", "--only", "all"]) == 1
    assert "which this source did not make" in capsys.readouterr().err
    assert contents(tmp_path / "out") == made and main(["verify", "out"]) == 0


def test_merge_refuses_a_url_as_its_output(capsys):
    assert main(["merge", "a.bin", "--output", "s3://bucket/all.bin"]) == 2
    assert "cannot write to a URL" in capsys.readouterr().err
