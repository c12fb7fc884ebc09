"""A run says why it builds something again, and a dry run foresees it."""

import shutil

import pytest

from corpusmill import build
from corpusmill.cli import main
from corpusmill.estimate.dry_run import estimate
from support.building import prose, settings_in, write_jsonl


@pytest.fixture
def folder(tmp_path):
    for seed, file in enumerate(["a/1", "a/2", "b/1"]):
        write_jsonl(tmp_path / f"in/{file}.jsonl", prose(20, seed))
    (tmp_path / "in/a/meta.json").write_text('{"rows": 40}')
    return tmp_path


def reasons(folder, **options):
    settings = settings_in(folder, **options)
    foreseen, summary = estimate(settings), build(settings)
    assert summary.ok
    return [source.reason for source in foreseen.sources], [source.reason for source in summary.sources]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda at: None, None),
        (lambda at: write_jsonl(at / "in/a/1.jsonl", ["other"]), "1.jsonl has changed"),
        (lambda at: [write_jsonl(at / f"in/a/{n}.jsonl", [n]) for n in "34"], "3.jsonl and 1 more are new"),
        (lambda at: (at / "in/a/2.jsonl").unlink(), "2.jsonl is gone"),
        (lambda at: (at / "out/a_train.offsets").unlink(), "a file of it is missing or damaged"),
        (
            lambda at: (at / "out/a.manifest.json").write_text("{"),
            "its manifest is damaged, or a run was interrupted",
        ),
    ],
)
def test_a_change_of_files(folder, change, reason):
    assert reasons(folder) == ([None, None], [None, None])
    change(folder)
    assert reasons(folder) == ([reason, None], [reason, None])


def test_a_change_of_settings_or_of_a_benchmark(folder):
    exam = write_jsonl(
        folder / "exam.jsonl", ["Why does a miller dress the stones again after several weeks?"]
    )
    reasons(folder, decontaminate=exam)
    assert reasons(folder, decontaminate=exam, force=True) == (["--force is given"] * 2,) * 2
    write_jsonl(exam, ["Which part of the mill lifts the runner stone from the bed stone below?"])
    assert reasons(folder, decontaminate=exam) == (["a benchmark has changed"] * 2,) * 2
    assert reasons(folder, decontaminate=exam, bos=True) == (["--bos from off to on"] * 2,) * 2


def test_a_source_that_only_has_to_be_compared_again_is_kept(folder):
    across = {"dedup": True, "dedup_scope": "corpus"}
    reasons(folder, **across)
    write_jsonl(folder / "in/a/3.jsonl", ["no copy"])
    foreseen, given = reasons(folder, **across)
    assert (foreseen[1], given[1]) == ("the sources that it is compared with have changed", None)
    shutil.copy(folder / "in/b/1.jsonl", folder / "in/a/3.jsonl")
    assert reasons(folder, **across)[1][1] == "other sources change which of its documents are dropped"


def test_the_terminal_gives_each_reason_once_and_that_of_the_mix(folder, capsys):
    command = ["run", str(folder / "in"), "--tokenizer", "binaryllm", "--output", str(folder / "out")]
    command += ["--no-prefect", "--val-fraction", "0", "--mix", "a=1"]
    assert main(command) == 0
    assert "built again" not in capsys.readouterr().err
    for name in "ab":
        write_jsonl(folder / f"in/{name}/9.jsonl", [name])
    assert main(command) == 0
    assert [line for line in capsys.readouterr().err.splitlines() if "built again" in line] == [
        "a, b: built again: 9.jsonl is new.",
        "mixes/mix: built again: a_train.bin has changed.",
    ]
    assert "Built again: 9.jsonl is new." in (folder / "out/report.html").read_text()


def test_a_dry_run_says_why_a_mix_would_be_built_again(folder, capsys):
    def foreseen(**options):
        return estimate(settings_in(folder, **{"mix": {"a": 1}} | options)).mix.reason

    assert foreseen() is None
    assert build(settings_in(folder, mix={"a": 1})).ok
    write_jsonl(folder / "in/b/9.jsonl", ["not in the mix"])
    assert foreseen() is None
    assert foreseen(mix_tokens=20) == build(settings_in(folder, mix={"a": 1}, mix_tokens=20)).mix.reason
    (folder / "out/mixes/mix_train.bin").unlink()
    assert foreseen(mix_tokens=20) == "a file of it is missing or damaged"
    write_jsonl(folder / "in/a/9.jsonl", ["more"])
    command = ["run", str(folder / "in"), "--tokenizer", "binaryllm", "--output", str(folder / "out")]
    assert main([*command, "--val-fraction", "0", "--mix", "a=1", "--dry-run"]) == 0
    assert "\nnot current: it draws on 'a', which the run builds\n" in capsys.readouterr().out


def test_a_failed_mix_counts_at_the_top_of_the_report(folder):
    assert not build(settings_in(folder, mix={"a": 1}, mix_tokens="1B")).ok
    header = (folder / "out/report.html").read_text().partition("</header>")[0]
    assert "the mix failed" in header
    assert "Needs attention: 1 error" in header
