"""No text of an output's validation is in its training files."""

import random
import shutil

import pyarrow.parquet as pq
import pytest

from corpusmill import build
from corpusmill.cli import main
from corpusmill.estimate.dry_run import estimate
from support.building import contents, manifest_of, prose, segments, settings_in, verify_folder, write_jsonl
from support.chatting import byte_tokenizer, talk, write_records


def run(folder, **options):
    summary = build(settings_in(folder, **options))
    assert summary.ok, summary
    return {source.source: source for source in summary.sources}


def hashes(folder, side, name="*"):
    files = (folder / "out").glob(f"{name}_{side}.bin")
    return [row["hash"] for file in files for row in segments(file) if row["doc"] >= 0]


def leaked(folder):
    return set(hashes(folder, "train")) & set(hashes(folder, "val"))


def faulty(folder):
    return {name: faults for name, faults in verify_folder(folder / "out") if faults}


@pytest.fixture
def folder(tmp_path):
    """`wiki` has its own validation, of which `crawl` has 8 texts and its own training file 2."""
    held_out = prose(10, 1)
    write_jsonl(tmp_path / "in/crawl/a.jsonl", prose(20, 2) + held_out[:8])
    write_jsonl(tmp_path / "in/wiki/train.jsonl", prose(20, 3) + held_out[8:])
    write_jsonl(tmp_path / "in/wiki/validation.jsonl", held_out)
    return tmp_path


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dedup": True},
        {"dedup": True, "dedup_scope": "corpus"},
        {"near_dedup": True, "dedup_scope": "corpus", "similarity": 1, "pack": "best-fit", "seq_len": 32},
    ],
)
def test_the_training_copy_goes(folder, options):
    sources = run(folder, split="given", **options)
    assert [source.dropped for source in sources.values()] == [{"in_validation": 8}, {"in_validation": 2}]
    assert len(set(hashes(folder, "val", "wiki"))) == 10
    assert not leaked(folder)
    assert pq.read_table(folder / "out/crawl.dropped.parquet").to_pylist()[3] == {
        **{"reason": "in_validation", "file": "a.jsonl", "row": 23, "similarity": None},
        **{"match_source": "wiki", "match_file": "validation.jsonl", "match_row": 3},
    }
    assert {source.status for source in run(folder, split="given", **options).values()} == {"cached"}
    assert {its.status for its in estimate(settings_in(folder, split="given", **options)).sources} == {
        "current"
    }


def test_show_gives_both_places(folder, capsys):
    run(folder, split="given")
    assert main(["show", str(folder / "out/crawl.dropped.parquet"), "--count", "1"]) == 0
    assert "matches wiki, validation.jsonl line 1" in capsys.readouterr().out


def test_sources_with_different_fractions(tmp_path):
    for name in "abc":
        write_jsonl(tmp_path / f"in/{name}/1.jsonl", prose(200))
    sources = run(tmp_path, val_fraction=0.1, sources={"b": {"val_fraction": 0.5}, "c": {"val_fraction": 0}})
    small, large = (len(hashes(tmp_path, "val", name)) for name in "ab")
    assert 0 < small < large
    dropped = [source.dropped.get("in_validation") for source in sources.values()]
    assert dropped == [large - small, None, large]
    assert not leaked(tmp_path)


def test_conversations(tmp_path):
    write_records(tmp_path / "in/talk/train.jsonl", [talk("a", "b"), talk("c", "d")])
    write_records(tmp_path / "in/talk/dev.jsonl", [talk("c", "d")])
    chat = {
        "tokenizer": byte_tokenizer(tmp_path / "t"),
        "chat": True,
        "chat_template": "chatml",
        "seq_len": 64,
    }
    assert run(tmp_path, split="given", **chat)["talk"].dropped == {"in_validation": 1}


def test_the_random_split_is_left_as_it_is(folder):
    sources = run(folder, split="given", sources={"crawl": {"split": "random"}})
    assert sources["crawl"].dropped == {}


def test_sources_that_agree_on_the_split_do_not_wait_for_each_other(tmp_path):
    """Otherwise the changed source would need the other's parts, and make them again."""
    for seed, name in enumerate("ab"):
        write_jsonl(tmp_path / f"in/{name}/1.jsonl", prose(50, seed))
    options = {"split": "given", "val_fraction": 0.2}
    run(tmp_path, keep_parts=False, **options)
    write_jsonl(tmp_path / "in/a/2.jsonl", prose(50, 1))
    run(tmp_path, **options)
    assert [path.parent.name for path in (tmp_path / "out").rglob("*.part")] == ["a"]
    assert not leaked(tmp_path)


def test_only_writes_what_a_whole_run_would(folder):
    run(folder, split="given", only="crawl")
    alone = contents(folder / "out")
    assert "wiki_train.bin" not in alone
    assert run(folder, split="given")["crawl"].status == "cached"
    assert alone.items() <= contents(folder / "out").items()


def test_a_set_that_the_run_leaves_is_marked_until_it_is_built_again(folder):
    run(folder)
    summary = build(settings_in(folder, split="given", only="wiki"))
    assert "training file of 'crawl' holds text that is in the validation of 'wiki'" in summary.warnings[0]
    assert list(faulty(folder)) == ["crawl"]
    assert run(folder, only="crawl")["crawl"].dropped == {"in_validation": 8}
    assert not leaked(folder)
    assert not faulty(folder)


def test_a_failed_source_keeps_its_published_validation_out_of_training(folder):
    run(folder, split="given")
    (folder / "in/wiki/train.jsonl").write_text("{\n" * 9)
    write_jsonl(folder / "in/crawl/b.jsonl", prose(10, 1)[8:])
    crawl, wiki = build(settings_in(folder, split="given")).sources
    assert (wiki.status, crawl.status, crawl.dropped) == ("failed", "built", {"in_validation": 10})
    assert not leaked(folder)


def test_documents_come_back_when_the_validation_goes(folder):
    run(folder, split="given")
    assert manifest_of(folder / "out/crawl_train.bin")["counts"]["in_validation_of"] == {"wiki": 8}
    shutil.rmtree(folder / "in/wiki")
    assert run(folder, split="given")["crawl"].dropped == {}
    assert list(faulty(folder)) == ["wiki"]


@pytest.mark.parametrize("scope", ["source", "corpus"])
def test_incremental_builds_equal_clean_ones(tmp_path, scope):
    rng, texts = random.Random(7), prose(40)
    files = ["a/train", "a/validation", "b/train", "b/validation", "c/train", "d/train"]
    for file in files[::2] + files[-1:]:
        write_jsonl(tmp_path / f"in/{file}.jsonl", rng.sample(texts, 15))
    for _ in range(8):
        write_jsonl(tmp_path / f"in/{rng.choice(files)}.jsonl", rng.sample(texts, rng.randint(3, 15)))
        tables = {"c": {"val_fraction": rng.choice([0, 0.3, 0.3])}}
        options = {
            "split": "given",
            "val_fraction": 0.1,
            "dedup": True,
            "dedup_scope": scope,
            "sources": tables,
            "mix": {"*": 1},
        }
        run(tmp_path, **options)
        run(tmp_path, output=tmp_path / "clean", **options)
        for folder in (".", "mixes"):
            assert contents(tmp_path / "out" / folder) == contents(tmp_path / "clean" / folder) != {}
        assert not leaked(tmp_path)
        shutil.rmtree(tmp_path / "clean")


def test_sets_that_were_built_apart_are_not_verified_mixed_or_merged(folder, capsys):
    out, apart = folder / "out", folder / "apart"
    run(folder, input=folder / "in/crawl", single=True)
    run(folder, input=folder / "in/wiki", single=True, split="given", output=apart)
    leak = "The training file of 'crawl' holds text that is in the validation of 'wiki'."
    merge = ["merge", str(out / "crawl_train.bin"), "--output", str(folder / "merged/all.bin")]
    assert main([*merge[:2], str(apart / "wiki_train.bin"), *merge[2:]]) == 2
    assert leak in capsys.readouterr().err
    for path in apart.glob("wiki*"):
        shutil.copy(path, out)
    for command in (["verify", str(out)], ["mix", str(out), "--mix", "*=1"]):
        assert main(command) == 1
        assert leak in "".join(capsys.readouterr())
    run(folder, split="given")
    assert main(["mix", str(out), "--mix", "*=1"]) == main(["verify", str(out)]) == 0
    assert main([*merge[:2], str(out / "wiki_train.bin"), *merge[2:]]) == 0


def test_of_near_duplicates_the_one_in_validation_files_stays(tmp_path):
    rng = random.Random(0)
    texts = [" ".join(f"{rng.random():.6f}" for _ in range(60)) for _ in range(12)]
    write_jsonl(tmp_path / "in/crawl/a.jsonl", [text + " more" for text in texts[:8]] + texts[10:])
    write_jsonl(tmp_path / "in/wiki/train.jsonl", [texts[10] + " again"])
    write_jsonl(tmp_path / "in/wiki/validation.jsonl", texts[:4])
    options = {"split": "given", "near_dedup": True, "dedup_scope": "corpus"}
    dropped = [source.dropped for source in run(tmp_path, **options).values()]
    assert dropped == [{"near_duplicate": 4}, {"near_duplicate": 1}]
    write_jsonl(tmp_path / "in/wiki/validation.jsonl", texts[2:10])
    assert run(tmp_path, **options)["crawl"].dropped == {"near_duplicate": 6}
    assert len(hashes(tmp_path, "val")) == 8
    drops = pq.read_table(tmp_path / "out/crawl.dropped.parquet").to_pylist()
    assert [(row["row"], row["match_file"], row["match_row"]) for row in drops] == [
        (row + 2, "validation.jsonl", row) for row in range(6)
    ]
    assert {source.status for source in run(tmp_path, **options).values()} == {"cached"}
