"""`--limit`: the first records of each source, as a set that never passes for whole."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from corpusmill import CorpusmillError, build
from corpusmill.assemble.merge import merge
from corpusmill.cli import main
from corpusmill.estimate.dry_run import estimate
from corpusmill.runs.other_datasets import checked_plan
from corpusmill.runs.run import open_run
from corpusmill.tasks.corpus import build_corpus
from corpusmill.tasks.runner import Runner
from support.building import built, contents, manifest_of, prose, segments, settings_in, write_jsonl
from support.copies import ACROSS, dropped_rows, plant_copies

SMALL = {"chunk_mb": 0.004}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A source with every kind of span, of 150 records a kind, and the documents of a whole run."""
    root = tmp_path_factory.mktemp("whole")
    folder = root / "in/s"
    lines = write_jsonl(folder / "a.jsonl", prose(150)).read_bytes()
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(lines))
    pq.write_table(pa.table({"text": prose(150, 1)}), folder / "c.parquet", row_group_size=50)
    (folder / "d.csv").write_text("text,n\n" + "".join(f"{text},1\n" for text in prose(150, 2)))
    for number in range(50):
        write_jsonl(folder / f"e{number:02}.jsonl", [f"{number}a", "b", "c"])
    built(root, **SMALL)
    return root, segments(root / "out/s_train.bin")


@pytest.mark.parametrize("limit", [1, 149, 150, 151, 280, 350, 420, 590, 601, 680, 750, 751])
def test_a_trial_is_the_start_of_the_whole_set_and_a_dry_run_knows_it(tmp_path, whole, limit):
    root, documents = whole
    options = SMALL | {"input": root / "in", "limit": limit}
    (foreseen,) = estimate(settings_in(tmp_path, **options)).sources
    outcome = built(tmp_path, **options)
    assert segments(tmp_path / "out/s_train.bin") == documents[:limit]
    assert (outcome.records, outcome.partial) == (min(limit, 750), True)
    opened = [file["path"] for file in manifest_of(tmp_path / "out/s_train.bin")["inputs"]]
    assert opened == list(dict.fromkeys(document["file"] for document in documents[:limit]))
    assert (foreseen.exact, foreseen.records, foreseen.tokens, foreseen.files) == (
        True,
        outcome.records,
        outcome.train_tokens,
        len(opened),
    )


def test_dropped_records_count_and_later_files_are_not_even_probed(tmp_path):
    write_jsonl(tmp_path / "in/s/a.jsonl", ["one", "", "two"])
    (tmp_path / "in/s/b.jsonl").write_bytes(b"PK\x03\x04")
    assert estimate(settings_in(tmp_path, limit=3)).sources[0].documents == 2
    assert built(tmp_path, limit=3).dropped == {"empty": 1}
    assert "b.jsonl: this is a ZIP archive" in build(settings_in(tmp_path, limit=4)).sources[0].error


def test_a_folder_of_articles_still_gives_a_document_a_file(tmp_path):
    (tmp_path / "in/s").mkdir(parents=True)
    for number in range(5):
        (tmp_path / f"in/s/{number}.txt").write_text("\n\n".join(prose(4, number)))
    built(tmp_path, limit=2)
    assert [document["file"] for document in segments(tmp_path / "out/s_train.bin")] == ["0.txt", "1.txt"]


def test_copies_are_sought_among_the_first_records_alone(tmp_path):
    plant_copies(tmp_path / "in")
    assert build(settings_in(tmp_path, **ACROSS, limit=25)).ok
    assert [row["row"] for row in dropped_rows(tmp_path / "out", "b")] == list(range(15))


def test_everything_says_that_the_output_is_partial_until_a_whole_run(tmp_path, capsys):
    write_jsonl(tmp_path / "in/s/a.jsonl", prose(300))
    out = tmp_path / "out"

    def run(*flags):
        places = ["run", str(tmp_path / "in"), "--output", str(out), "--tokenizer", "binaryllm"]
        assert main([*places, "--no-prefect", "--chunk-mb", "0.004", *flags]) == 0
        printed, summary = capsys.readouterr(), json.loads((out / "summary.json").read_text())
        main(["merge", str(out / "s_train.bin"), "--output", str(tmp_path / "all.bin")])
        main(["verify", str(out)])
        return summary["sources"][0], {
            "Partial token files" in printed.out,
            "The output is partial: --limit 200" in printed.err,
            ">partial<" in (out / "report.html").read_text(),
            "s: ok, but partial" in capsys.readouterr().out,
            summary["partial"],
            manifest_of(out / "s_train.bin")["partial"],
            json.loads((tmp_path / "all.manifest.json").read_text())["partial"],
        }

    for status in ("built", "cached"):
        source, signs = run("--limit", "200")
        assert (source["status"], source["records"], signs) == (status, 200, {True})
    trial_chunks = source["chunks"]
    source, signs = run()
    assert (source["status"], source["records"], signs) == ("built", 300, {False})
    assert source["chunks_reused"] == trial_chunks - 1 > 0


def test_a_whole_set_goes_only_by_force_and_its_parts_stay(tmp_path):
    write_jsonl(tmp_path / "in/s/a.jsonl", prose(300))
    trial = settings_in(tmp_path, **SMALL, limit=5)
    begun_earlier = checked_plan(trial)
    built(tmp_path, **SMALL)
    before = contents(tmp_path / "out")
    for attempt in (build, estimate):
        with pytest.raises(CorpusmillError, match=r"holds a whole dataset of 's'.*--force"):
            attempt(trial)
    with open_run(begun_earlier) as run, Runner(run) as runner:
        assert "holds a whole dataset" in build_corpus(run, runner).sources[0].error
    assert contents(tmp_path / "out") == before

    assert built(tmp_path, **SMALL, limit=5, force=True, keep_parts=False).records == 5
    again = built(tmp_path, **SMALL)
    assert again.chunks_reused == again.chunks > 1 and contents(tmp_path / "out") == before


def test_a_merge_of_partial_sets_says_so_and_replaces_no_whole_one(tmp_path):
    write_jsonl(tmp_path / "in/s/a.jsonl", prose(30))
    built(tmp_path)
    merge([tmp_path / "out/s_train.bin"], tmp_path / "whole.bin")
    before = (tmp_path / "whole.bin").read_bytes()
    built(tmp_path, limit=5, force=True)
    with pytest.raises(CorpusmillError, match="is a whole merge"):
        merge([tmp_path / "out/s_train.bin"], tmp_path / "whole.bin")
    assert (tmp_path / "whole.bin").read_bytes() == before
    assert "is partial" in merge([tmp_path / "out/s_train.bin"], tmp_path / "part.bin").findings.warnings[0]


def test_a_trial_of_one_source_leaves_the_others_current(tmp_path):
    write_jsonl(tmp_path / "in/a/1.jsonl", prose(30))
    write_jsonl(tmp_path / "in/a/2.jsonl", prose(30, 1))
    write_jsonl(tmp_path / "in/b/1.jsonl", prose(30)[:3] + prose(30, 2))
    assert build(settings_in(tmp_path, **ACROSS, only=["a"])).ok
    assert build(settings_in(tmp_path, **ACROSS, only=["b"], limit=5)).ok
    assert not manifest_of(tmp_path / "out/a_train.bin")["stale"]
