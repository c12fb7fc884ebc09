"""What a second run does again, and what it does not."""

import errno
import gzip
import os
import shutil
import time

import pytest

from corpusmill import build
from corpusmill.encoders.binaryllm import BinaryLLMEncoder
from corpusmill.store import publish as publishing
from corpusmill.store.manifest import read_manifest
from corpusmill.tasks import runner, tokenize
from corpusmill.tasks.corpus import build_with
from support.building import (
    MODEL,
    built,
    contents,
    documents,
    prose,
    segments,
    settings_in,
    verify_folder,
    write_jsonl,
)

SMALL = {"chunk_mb": 0.005, "val_fraction": 0.2}


@pytest.fixture
def first(tmp_path):
    write_jsonl(tmp_path / "in/s/a.jsonl", prose(200))
    zipped = write_jsonl(tmp_path / "in/s/c.jsonl.gz", prose(200, seed=1))
    zipped.write_bytes(gzip.compress(zipped.read_bytes()))
    outcome = built(tmp_path, **SMALL)
    assert outcome.chunks > 6 and outcome.chunks_reused == 0
    return outcome


def parts(tmp_path):
    return sorted((tmp_path / "out/.corpusmill/parts/s").glob("*.part"))


def test_an_unchanged_source_is_cached_also_after_a_copy(tmp_path, first):
    again = built(tmp_path, **SMALL, workers=3)
    assert (again.status, again.train_tokens, again.records) == ("cached", first.train_tokens, 400)
    shutil.copytree(tmp_path / "out", tmp_path / "moved", ignore=shutil.ignore_patterns(".corpusmill"))
    assert built(tmp_path, **SMALL, output=tmp_path / "moved").status == "cached"
    forced = built(tmp_path, **SMALL, force=True)
    assert (forced.status, forced.chunks_reused) == ("built", 0)


@pytest.mark.parametrize("name", ["s_train.bin", "s_val.offsets", "s_train.index.parquet", "s.manifest.json"])
@pytest.mark.parametrize("harm", ["delete", "flip"])
def test_a_lost_or_changed_output_is_made_again_from_the_parts(tmp_path, first, name, harm):
    before, path = contents(tmp_path / "out"), tmp_path / "out" / name
    stamps, data = path.stat(), path.read_bytes()
    time.sleep(0.02)  # File times tick coarsely.
    if harm == "delete":
        path.unlink()
    else:
        path.write_bytes(bytes([data[0] ^ 1]) + data[1:])
        os.utime(path, ns=(stamps.st_atime_ns, stamps.st_mtime_ns))
    assert any(faults for _, faults in verify_folder(tmp_path / "out"))
    again = built(tmp_path, **SMALL)
    assert (again.status, again.chunks_reused) == ("built", first.chunks)
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize(
    "change",
    [
        {"min_doc_tokens": 9},
        {"max_doc_tokens": 9},
        {"seed": 1},
        {"bos": True},
        {"dedup": True, "shuffle": True},
        {"pack": "best-fit", "seq_len": 32},
        {"export": "megatron"},
    ],
)
def test_a_new_plan_needs_no_second_encoding(tmp_path, first, change):
    again = built(tmp_path, **SMALL, **change)
    assert (again.status, again.chunks_reused) == ("built", first.chunks)


def test_another_tokenizer_encodes_anew_and_stale_parts_go(tmp_path, first):
    old = parts(tmp_path)
    assert built(tmp_path, **SMALL, tokenizer=MODEL).chunks_reused == 0
    assert len(parts(tmp_path)) == len(old) and not set(old) & set(parts(tmp_path))


@pytest.mark.parametrize("version", ["readers.types.READER_VERSION", "store.parts.PART_VERSION"])
def test_a_new_reader_or_part_version_reaches_finished_outputs(tmp_path, first, monkeypatch, version):
    monkeypatch.setattr(f"corpusmill.{version}", 1000)
    again = built(tmp_path, **SMALL)
    assert (again.status, again.chunks_reused) == ("built", 0)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize("place", ["other", "in"])
def test_a_look_alike_input_gets_its_own_tokens(tmp_path, name, place):
    def put(folder, middle):
        path = write_jsonl(tmp_path / folder / "s" / name, [*prose(3000), middle, *prose(3000, seed=1)])
        if name.endswith(".gz"):
            path.write_bytes(gzip.compress(path.read_bytes(), compresslevel=0))
        os.utime(path, (1, 1))

    put("in", "ab")
    built(tmp_path)
    shutil.rmtree(tmp_path / "in")
    time.sleep(0.02)  # File times tick coarsely.
    put(place, "cd")
    assert built(tmp_path, input=tmp_path / place).status == "built"
    assert documents(tmp_path / "out/s_train.bin")[3000][0] == 0x6364


@pytest.mark.parametrize("move", [os.rename, shutil.copytree], ids=["renamed", "to another disk"])
def test_a_moved_corpus_is_cached_and_never_encoded_again(tmp_path, first, monkeypatch, move):
    move(tmp_path / "in", tmp_path / "moved")
    monkeypatch.setattr(tokenize, "encode_chunk", None)
    assert built(tmp_path, **SMALL, input=tmp_path / "moved").status == "cached"
    monkeypatch.setattr(tokenize, "read_chunk", None)
    assert built(tmp_path, **SMALL, input=tmp_path / "moved").status == "cached"
    assert built(tmp_path, **SMALL, input=tmp_path / "moved", seed=1).status == "built"


@pytest.mark.parametrize(
    "other", [{"tokenizer": MODEL}, {"output": "two", "text_column": "text", "keep_parts": False}]
)
def test_users_of_one_cache_keep_each_others_parts(tmp_path, monkeypatch, other):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "in/s/a.jsonl", prose(20))
    built(tmp_path, cache_dir="cache")
    built(tmp_path, cache_dir="cache", **other)
    assert built(tmp_path, cache_dir="cache", seed=1).chunks_reused == 1


@pytest.mark.parametrize("globs", [{"include": "*.josnl"}, {"exclude": "*"}])
@pytest.mark.parametrize("file", ["s/a.jsonl", "loose.jsonl"])
def test_a_mistyped_glob_leaves_the_output_good(tmp_path, globs, file):
    write_jsonl(tmp_path / "in" / file, prose(5))
    write_jsonl(tmp_path / "in/t/a.jsonl", prose(5, seed=1))
    assert build(settings_in(tmp_path)).ok
    assert not build(settings_in(tmp_path, **globs)).ok
    assert [faults for _, faults in verify_folder(tmp_path / "out")] == [[], []]


def test_only_an_added_file_is_encoded_and_no_document_changes_side(tmp_path, first):
    def old_validation():
        return [(s["file"], s["row"]) for s in segments(tmp_path / "out/s_val.bin") if s["file"] != "b.jsonl"]

    before = old_validation()
    write_jsonl(tmp_path / "in/s/b.jsonl", prose(20, seed=2))
    again = built(tmp_path, **SMALL)
    assert (again.records, again.chunks, again.chunks_reused) == (420, first.chunks + 1, first.chunks)
    assert old_validation() == before


def test_a_file_that_is_left_out_is_listed_without_a_rebuild(tmp_path, first):
    (tmp_path / "in/s/photo.png").write_bytes(b"\x89PNG\0")
    assert built(tmp_path, **SMALL).status == "cached"
    assert [path for path, _ in read_manifest(tmp_path / "out/s.manifest.json").findings.left_out] == [
        "photo.png"
    ]


def test_damaged_parts_are_encoded_again(tmp_path, first):
    before = contents(tmp_path / "out")
    flipped, cut, emptied, gone = parts(tmp_path)[:4]
    flipped.write_bytes(b"\xff" + flipped.read_bytes()[1:])
    cut.write_bytes(cut.read_bytes()[:-30])
    emptied.write_bytes(b"")
    gone.unlink()
    (tmp_path / "out/s_train.bin").unlink()
    assert built(tmp_path, **SMALL).chunks_reused == first.chunks - 4
    assert contents(tmp_path / "out") == before


def test_dated_outputs_share_one_cache(tmp_path):
    write_jsonl(tmp_path / "in/s/a.jsonl", prose(20))
    built(tmp_path, output=tmp_path / "2001-01-01", cache_dir=tmp_path / "cache")
    assert built(tmp_path, output=tmp_path / "{date}", cache_dir=tmp_path / "cache").chunks_reused == 1
    assert contents(tmp_path / time.strftime("%Y-%m-%d")) == contents(tmp_path / "2001-01-01")


def test_parts_can_be_left_out(tmp_path, first):
    assert built(tmp_path, **SMALL, keep_parts=False).status == "cached"
    assert parts(tmp_path) == []


def test_a_validation_file_no_longer_wanted_is_removed_and_reported(tmp_path, first):
    warning, changed = built(tmp_path, chunk_mb=0.005).warnings
    assert "from those of the last build: --val-fraction from" in changed
    assert "s_val.bin" in warning and not list((tmp_path / "out").glob("s_val*"))


def test_a_removed_source_never_passes_for_current(tmp_path, first):
    write_jsonl(tmp_path / "in/t/a.jsonl", prose(5))
    assert build(settings_in(tmp_path, **SMALL, only="t")).warnings == []
    (tmp_path / "in/s").rename(tmp_path / "away")
    (warning,) = build(settings_in(tmp_path, **SMALL)).warnings
    assert "source s is no longer in" in warning
    assert dict(verify_folder(tmp_path / "out")) == {"s": [warning], "t": []}
    (tmp_path / "away").rename(tmp_path / "in/s")
    assert [source.status for source in build(settings_in(tmp_path, **SMALL)).sources] == ["cached", "cached"]
    assert dict(verify_folder(tmp_path / "out")) == {"s": [], "t": []}


def test_separate_runs_share_an_output_folder(tmp_path, first):
    before = contents(tmp_path / "out")
    write_jsonl(tmp_path / "elsewhere/t/a.jsonl", prose(5))
    assert build(settings_in(tmp_path, input=tmp_path / "elsewhere")).warnings == []
    assert before.items() <= contents(tmp_path / "out").items() and len(parts(tmp_path)) == first.chunks
    assert dict(verify_folder(tmp_path / "out")) == {"s": [], "t": []}


def test_an_output_inside_the_input_is_not_read(tmp_path):
    write_jsonl(tmp_path / "in/s/a.jsonl", prose(5))
    statuses = [built(tmp_path, output=tmp_path / "in/tokens").status for _ in range(2)]
    assert statuses == ["built", "cached"]


@pytest.mark.parametrize(
    ("code", "attempts", "status"), [(errno.EIO, 3, "built"), (errno.ENOSPC, 1, "failed")]
)
def test_only_transient_faults_are_retried(tmp_path, monkeypatch, code, attempts, status):
    write_jsonl(tmp_path / "in/s/a.jsonl", prose(5))
    calls, publish = [], publishing.publish

    def flaky(*arguments):
        calls.append(1)
        if len(calls) < 3:
            raise OSError(code, os.strerror(code))
        return publish(*arguments)

    assert runner.retry_delays(3) == [1, 4, 16]
    monkeypatch.setattr(publishing, "publish", flaky)
    monkeypatch.setattr(runner, "retry_delays", lambda _: [0, 0, 0])
    (outcome,) = build(settings_in(tmp_path)).sources
    assert (len(calls), outcome.status) == (attempts, status)


class Wrong(BinaryLLMEncoder):
    """An encoder whose fast engine is off by one."""

    def _encode(self, texts):
        ids, offsets = super()._encode(texts)
        return ids ^ 1, offsets


@pytest.mark.parametrize("texts", [prose(50), ["long " * 20_000]], ids=["short", "long"])
def test_an_engine_that_fails_the_spot_check_gives_way_to_the_reference(tmp_path, texts):
    write_jsonl(tmp_path / "in/s/a.jsonl", texts)
    (outcome,) = build_with(settings_in(tmp_path), Wrong()).sources
    assert "disagreed with the reference tokenizer" in outcome.warnings[0]
    built(tmp_path, output=tmp_path / "right")
    assert documents(tmp_path / "out/s_train.bin") == documents(tmp_path / "right/s_train.bin")


def test_an_engine_that_only_validation_catches_is_distrusted_too(tmp_path):
    class WrongAtFirst(BinaryLLMEncoder):
        def _encode(self, texts):
            ids, offsets = super()._encode(texts)
            return ids ^ (ids == 0x7A7A), offsets

    write_jsonl(tmp_path / "in/s/a.jsonl", ["zz", *prose(200)])
    (outcome,) = build_with(settings_in(tmp_path), WrongAtFirst()).sources
    assert "disagreed with the reference" in outcome.warnings[0]
    assert documents(tmp_path / "out/s_train.bin")[0][0] == 0x7A7A


class Sly(BinaryLLMEncoder):
    """Wrong in the middle of each large batch, where no check looks, and wherever a text says so."""

    def _encode(self, texts):
        ids, offsets = super()._encode(texts)
        ids = ids.copy()
        if len(texts) > 150:
            ids[offsets[40]] ^= 1
        return ids ^ ("caught" in texts.to_pylist()), offsets


@pytest.mark.parametrize("scope", [{}, {"dedup": True, "dedup_scope": "corpus"}])
def test_an_engine_that_is_caught_once_is_distrusted_in_every_source_and_part(tmp_path, scope):
    def run(name, encoder):
        return build_with(settings_in(tmp_path, **scope, output=tmp_path / name), encoder)

    write_jsonl(tmp_path / "in/a/a.jsonl", prose(200))
    assert run("out", Sly()).ok and run("right", None).ok
    assert contents(tmp_path / "out") != contents(tmp_path / "right")
    write_jsonl(tmp_path / "in/b/a.jsonl", prose(200, seed=1))
    write_jsonl(tmp_path / "in/c/a.jsonl", ["caught"])
    assert [source.status for source in run("out", Sly()).sources] == ["built"] * 3
    assert run("right", None).ok and contents(tmp_path / "out") == contents(tmp_path / "right")
    assert [source.status for source in run("out", Sly()).sources] == ["cached"] * 3


@pytest.mark.parametrize(
    ("position", "token", "fault"),
    [
        (0, 7, "is not as the reference encodes it"),
        (-1, 7, "lack their EOS"),
        (0, 70_000, "outside the vocabulary"),
    ],
)
def test_wrong_tokens_are_never_published(tmp_path, monkeypatch, position, token, fault):
    from corpusmill.assemble import parts

    write_jsonl(tmp_path / "in/s/a.jsonl", prose(5))
    built(tmp_path)
    before, frame = contents(tmp_path / "out"), parts.frame

    def spoiled(*arguments):
        tokens = frame(*arguments)
        tokens[position] = token
        return tokens

    monkeypatch.setattr(parts, "frame", spoiled)
    (outcome,) = build(settings_in(tmp_path, force=True)).sources
    assert "validation failed" in outcome.error and fault in outcome.error
    assert contents(tmp_path / "out") == before


def test_parts_of_a_stream_that_failed_its_checksum_are_not_reused(tmp_path):
    path = write_jsonl(tmp_path / "in/s/a.jsonl.gz", prose(20_000))
    good = gzip.compress(path.read_bytes(), compresslevel=0)

    def put(data):
        path.write_bytes(data)
        os.utime(path, (1, 1))

    put(good.replace(b"river", b"rover", 1))
    assert not build(settings_in(tmp_path, chunk_mb=0.2, workers=1)).ok
    put(good)
    outcome = built(tmp_path, chunk_mb=0.2)
    built(tmp_path, output=tmp_path / "clean")
    assert 0 < outcome.chunks_reused < outcome.chunks
    assert contents(tmp_path / "out") == contents(tmp_path / "clean")


def test_the_cache_deletes_only_its_own_files(tmp_path):
    write_jsonl(tmp_path / "in/s/a.jsonl", prose(5))
    mine = [write_jsonl(tmp_path / "scratch" / name, ["mine"]) for name in ("parts/s/x.part", "locks/s")]
    built(tmp_path, cache_dir=tmp_path / "scratch", keep_parts=False)
    assert list((tmp_path / "scratch/parts/s").iterdir()) == mine[:1]
    assert all("mine" in path.read_text() for path in mine)


def test_files_of_a_lost_manifest_do_not_pass_for_the_new_ones(tmp_path, first):
    built(tmp_path, **SMALL, export="megatron")
    (tmp_path / "out/s.manifest.json").write_text("{")
    warnings = built(tmp_path).warnings
    assert [warning.split(":")[0].rpartition("/")[2] for warning in warnings] == ["s_val.bin", "s_train.idx"]
    assert dict(verify_folder(tmp_path / "out")) == {"s": warnings}


@pytest.mark.parametrize("way", ["emptied", "with a table", "with a path"])
def test_other_ways_for_a_source_to_go(tmp_path, way):
    write_jsonl(tmp_path / "in/t/a.jsonl", prose(5))
    file = write_jsonl(tmp_path / ("far" if way == "with a path" else "in/s") / "a.jsonl", prose(5))
    tables = {
        "emptied": {},
        "with a table": {"s": {"dedup": True}},
        "with a path": {"s": {"path": file.parent}},
    }
    assert build(settings_in(tmp_path, sources=tables[way])).ok
    assert (
        build(settings_in(tmp_path, only="t")).warnings == []
    )  # It is still there, known to this run or not.
    file.unlink()
    if way != "emptied":
        file.parent.rmdir()
    summary = build(settings_in(tmp_path, sources=tables[way]))
    assert summary.sources[-1].status == "cached" and "source s is no longer in" in summary.warnings[0]
    assert dict(verify_folder(tmp_path / "out")) == {"s": summary.warnings, "t": []}
