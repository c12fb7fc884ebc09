"""Copies across sources: finding them, keeping outputs current, and estimating them unasked."""

import random
import shutil
import signal

import pytest
from pydantic import ValidationError

from corpusmill import CorpusmillError, build
from corpusmill.estimate.dry_run import estimate
from corpusmill.loader import TokenFile
from corpusmill.store.cache import remove_parts
from corpusmill.tasks import overlap
from corpusmill.tasks.across_sources import compare_all
from support.building import contents, prose, settings_in, verify_folder, write_jsonl
from support.copies import ACROSS, dropped_rows, expected_drops, found_drops, plant_copies
from support.pausing import paused_at


def run(folder, **options):
    return build(settings_in(folder, **ACROSS | options))


def statuses(summary):
    return {source.source: source.status for source in summary.sources}


def times(folder, name):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob(f"{name}[._]*")}


@pytest.fixture
def whole(tmp_path):
    """The bytes of one undisturbed run on all three sources."""
    plant_copies(tmp_path / "whole/in")
    assert run(tmp_path / "whole", workers=1).ok
    return contents(tmp_path / "whole/out")


@pytest.mark.parametrize(("prefer", "ranked"), [([], "abc"), (["c"], "cab"), (["b", "c"], "bca")])
def test_every_planted_copy_names_the_one_that_stayed(tmp_path, prefer, ranked):
    plant_copies(tmp_path / "in")
    summary = run(tmp_path, prefer=prefer)
    assert found_drops(tmp_path / "out", "abc") == expected_drops(ranked)
    assert sum(source.documents for source in summary.sources) == 600
    assert all(
        source.records == source.documents + sum(source.dropped.values()) for source in summary.sources
    )
    assert {(row["reason"], row["similarity"]) for row in dropped_rows(tmp_path / "out", "a")} == {
        ("duplicate", 1)
    }
    assert [source.copied_share for source in summary.sources] == [0, 0, 0]


def test_the_bytes_do_not_depend_on_workers_or_chunks(tmp_path, whole):
    plant_copies(tmp_path / "in")
    run(tmp_path, workers=5, chunk_mb=32)
    assert contents(tmp_path / "out") == whole


@pytest.mark.parametrize("order", ["abc", "cba", "bca"])
def test_sources_added_one_run_at_a_time_give_the_same_bytes_and_are_encoded_once(tmp_path, whole, order):
    for name in order:
        plant_copies(tmp_path / "in", name)
        older = [source for source in run(tmp_path).sources if source.source != name]
        assert all(source.chunks_reused == source.chunks for source in older)
    assert contents(tmp_path / "out") == whole


@pytest.mark.integration
@pytest.mark.parametrize(
    "moment", [r"/parts/b/.*\.draft", r"/staging/b/b_train\.bin", r"^os.rename .*/compared/"]
)
def test_a_kill_changes_no_byte(tmp_path, whole, moment):
    plant_copies(tmp_path / "in")
    flags = [
        "--tokenizer",
        "binaryllm",
        "--dedup",
        "--dedup-scope",
        "corpus",
        "--val-fraction",
        0.1,
        "--no-prefect",
    ]
    with paused_at(moment, "run", tmp_path / "in", "--output", tmp_path / "out", *flags) as process:
        process.send_signal(signal.SIGKILL)
    assert run(tmp_path).ok and contents(tmp_path / "out") == whole


def test_only_outputs_whose_verdicts_changed_are_touched(tmp_path):
    plant_copies(tmp_path / "in")
    run(tmp_path)
    before = {name: times(tmp_path / "out", name) for name in "ab"}
    write_jsonl(tmp_path / "in/0new/n.jsonl", prose(200, seed=3)[100:110])
    assert [source.status for source in estimate(settings_in(tmp_path, **ACROSS)).sources] == ["to build"] * 4
    summary = run(tmp_path)
    assert statuses(summary) == {"0new": "built", "a": "cached", "b": "cached", "c": "built"}
    assert {name: times(tmp_path / "out", name) for name in "ab"} == before
    assert summary.warnings == [
        "The finished datasets of 'c' lose documents to the new '0new'. "
        "To keep them as they were, pass --prefer a --prefer b --prefer c."
    ]
    run(tmp_path, prefer=["a", "b", "c"])
    assert found_drops(tmp_path / "out", "abc") == expected_drops("abc")


def test_a_current_corpus_needs_no_parts(tmp_path):
    plant_copies(tmp_path / "in")
    run(tmp_path, keep_parts=False)
    assert set(statuses(run(tmp_path)).values()) == {"cached"}
    assert not list(tmp_path.glob("out/.corpusmill/parts/*/*"))
    assert {source.status for source in estimate(settings_in(tmp_path, **ACROSS)).sources} == {"current"}


def test_copies_come_back_when_their_source_or_the_scope_goes(tmp_path):
    plant_copies(tmp_path / "in")
    run(tmp_path)
    shutil.rmtree(tmp_path / "in/a")
    assert statuses(run(tmp_path)) == {"b": "built", "c": "built"}
    assert found_drops(tmp_path / "out", "bc") == expected_drops("bc")
    assert statuses(run(tmp_path, dedup_scope="source")) == {"b": "cached", "c": "built"}
    assert found_drops(tmp_path / "out", "c") == expected_drops("c")


def test_only_compares_all_and_writes_the_named(tmp_path):
    plant_copies(tmp_path / "in", "bc")
    run(tmp_path, only="c")
    assert found_drops(tmp_path / "out", "c")["c"] == expected_drops("bc")["c"]
    assert not (tmp_path / "out/b_train.bin").exists()
    plant_copies(tmp_path / "in", "a")
    warning = run(tmp_path, only="a").warnings[-1]
    assert warning.startswith("The dataset of 'c' is no longer current")
    assert dict(verify_folder(tmp_path / "out")) == {"a": [], "c": [warning]}
    assert run(tmp_path).ok and dict(verify_folder(tmp_path / "out")) == {"a": [], "b": [], "c": []}


def test_a_set_that_lacks_what_another_dropped_for_it_is_marked_stale(tmp_path):
    write_jsonl(tmp_path / "in/a/a.jsonl", ["one"])
    write_jsonl(tmp_path / "in/b/b.jsonl", ["two", "three"])
    run(tmp_path)
    write_jsonl(tmp_path / "in/a/a.jsonl", ["one", "two"])
    (warning,) = run(tmp_path, only="b").warnings
    assert "its files have changed" in warning and dict(verify_folder(tmp_path / "out")) == {
        "a": [warning],
        "b": [],
    }
    assert "the source is skipped" in run(tmp_path, sources={"a": {"skip": True}}).warnings[0]


@pytest.mark.parametrize("obstacle", ["a_train.bin", "a.manifest.json"])
def test_no_copy_is_dropped_for_a_document_that_could_not_be_published(tmp_path, obstacle):
    plant_copies(tmp_path / "in", "ab")
    (tmp_path / "out" / obstacle).mkdir(parents=True)
    a, b = run(tmp_path).sources
    assert obstacle in a.error and "The source 'a', which ranks above it, failed" in b.error
    assert not (tmp_path / "out/b_train.bin").exists()


def test_parts_that_are_cleaned_away_after_comparing_are_encoded_again(tmp_path, whole, monkeypatch):
    def compare_and_clean(*arguments):
        comparison = compare_all(*arguments)
        for name in "abc":
            remove_parts(tmp_path / "out/.corpusmill", name)
        return comparison

    plant_copies(tmp_path / "in")
    monkeypatch.setattr("corpusmill.tasks.across_sources.compare_all", compare_and_clean)
    monkeypatch.setattr("corpusmill.tasks.runner.retry_delays", lambda _: [0])
    assert run(tmp_path).ok and contents(tmp_path / "out") == whole


def test_a_source_that_is_not_deduplicated_still_gets_its_estimate(tmp_path):
    write_jsonl(tmp_path / "in/a/a.jsonl", ["one"])
    write_jsonl(tmp_path / "in/b/b.jsonl", ["two"] * 10)
    summary = run(tmp_path, dedup=False, sources={"a": {"dedup": True}})
    assert [source.copied_share for source in summary.sources] == [0, 0.9]


def test_a_source_with_deduplication_off_loses_nothing_and_ranks_first(tmp_path):
    plant_copies(tmp_path / "in")
    run(tmp_path, prefer="b", sources={"c": {"dedup": False}})
    assert found_drops(tmp_path / "out", "abc") == expected_drops("cba") | {"c": {}}


def test_no_copy_is_dropped_for_a_document_that_a_filter_drops(tmp_path):
    write_jsonl(tmp_path / "in/a/a.jsonl", ["short", "a text that is long enough"])
    write_jsonl(tmp_path / "in/b/b.jsonl", ["short", "a text that is long enough"])
    a, b = run(tmp_path, sources={"a": {"min_doc_tokens": 5}}).sources
    assert (a.dropped, b.dropped, b.documents) == ({"too_short": 1}, {"duplicate": 1}, 1)
    assert dropped_rows(tmp_path / "out", "a")[0]["match_source"] is None


@pytest.mark.parametrize(
    "layout", [{"export": ["megatron", "llmc"]}, {"pack": "best-fit", "seq_len": 8}, {"shuffle": True}]
)
def test_a_source_of_nothing_but_copies_gives_an_empty_set(tmp_path, layout):
    for name in "ab":
        write_jsonl(tmp_path / f"in/{name}/x.jsonl", prose(20))
    _, b = run(tmp_path, **layout).sources
    assert (b.status, b.documents, b.dropped) == ("built", 0, {"duplicate": 20})
    assert b.warnings[0] == "most of its records are dropped as duplicate: 20 of 20."
    assert "its dataset is empty" in b.warnings[1]
    assert dict(verify_folder(tmp_path / "out")) == {"a": [], "b": []}
    assert len(TokenFile(tmp_path / "out/b_train.bin")) == 0


def test_sources_below_a_failed_one_fail_and_keep_their_output(tmp_path):
    plant_copies(tmp_path / "in")
    run(tmp_path)
    before = contents(tmp_path / "out")
    (tmp_path / "in/b/b.parquet").write_bytes(b"PAR1")
    summary = run(tmp_path)
    assert statuses(summary) == {"a": "cached", "b": "failed", "c": "failed"}
    assert "The source 'b', which ranks above it, failed" in summary.sources[2].error
    assert contents(tmp_path / "out") == before


def test_options_without_effect_and_unknown_names_are_refused(tmp_path):
    plant_copies(tmp_path / "in")
    with pytest.raises(ValidationError, match="pass --dedup-scope corpus"):
        run(tmp_path, dedup_scope="source", prefer="a")
    with pytest.raises(ValidationError, match="unless duplicates are dropped"):
        run(tmp_path, dedup=False)
    with pytest.raises(CorpusmillError, match="--prefer x: there is no such source"):
        run(tmp_path, prefer="x")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "layout", [{}, {"pack": "best-fit", "seq_len": 16, "shuffle": True}, {"dedup": True}]
)
def test_the_overlap_of_small_sources_is_what_deduplication_would_drop(tmp_path, layout):
    plant_copies(tmp_path / "in")
    apart = build(settings_in(tmp_path, **layout))
    together = run(tmp_path, **layout, val_fraction=0, output=tmp_path / "together")
    for before, after in zip(apart.sources, together.sources, strict=True):
        left = (after.train_tokens - after.padding_tokens) / (before.train_tokens - before.padding_tokens)
        assert before.copied_share == pytest.approx(1 - left, abs=1e-4)
    assert (
        "duplicates, mostly of documents in 'b'. --dedup --dedup-scope corpus drops them"
        in apart.sources[2].warnings[0]
    )
    assert "Duplicates" in (tmp_path / "out/report.html").read_text()


def test_a_sample_finds_a_small_source_inside_a_large_one_and_is_kept(tmp_path, monkeypatch):
    large = prose(30_000)
    write_jsonl(tmp_path / "in/a/x.jsonl", large)
    write_jsonl(tmp_path / "in/b/x.jsonl", large[500:520])
    write_jsonl(
        tmp_path / "in/c/x.jsonl", random.Random(0).sample(large[:2500] + prose(7500, seed=1), 10_000)
    )
    a, b, c = first = build(settings_in(tmp_path)).sources
    assert (a.copied_share, a.warnings, b.copied_share) == (0, [], 1)
    assert c.copied_share == pytest.approx(0.25, abs=0.02)
    monkeypatch.delattr(overlap, "estimate_duplicated_shares")
    again = build(settings_in(tmp_path)).sources
    assert [(s.copied_share, s.warnings) for s in again] == [(s.copied_share, s.warnings) for s in first]
