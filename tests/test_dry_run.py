import bz2
import gzip
import json
import lzma
import random
import re
import shutil
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from corpusmill import build
from corpusmill.cli import main
from corpusmill.estimate import dry_run as estimating
from corpusmill.estimate.dry_run import estimate
from corpusmill.sources.compression import zstd
from corpusmill.store.manifest import read_manifest
from support.inspecting import EXAMPLES, TOKENIZER, build_files, jsonl, settings_for, write_files


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr(estimating, "SAMPLE_BYTES", (128 << 10,) * 3)
    monkeypatch.setattr("corpusmill.readers.sample.SPOT_BYTES", 8 << 10)


def dry_run(folder, *flags):
    locations = [str(folder / "in"), "--output", str(folder / "out"), "--tokenizer", "binaryllm"]
    return main(["run", *locations, "--val-fraction", "0", "--dry-run", *flags])


def snapshot(folder):
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in [folder, *folder.rglob("*")]}


def disk_use(folder, pattern):
    return sum(path.stat().st_size for path in folder.glob(pattern))


def prose(count, words=40):
    rng = random.Random(0)
    vocabulary = ["".join(rng.choices("abcdefghij가나다", k=6)) for _ in range(500)]
    return [" ".join(rng.choices(vocabulary, k=rng.randrange(1, 2 * words))) for _ in range(count)]


def byte_pairs(texts):
    """The tokens that binaryllm gives, with EOS."""
    return sum((len(text.encode()) + 1) // 2 + 1 for text in texts)


def parquet(texts, **options):
    pq.write_table(pa.table({"text": texts, "other": texts}), sink := pa.BufferOutputStream(), **options)
    return sink.getvalue().to_pybytes()


def arrow(texts, new=pa.ipc.new_stream, **options):
    table, sink = pa.table({"text": texts}), pa.BufferOutputStream()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=200)
    return sink.getvalue().to_pybytes()


FORMS = {
    "a.jsonl": lambda texts: jsonl(*texts),
    "a.jsonl.gz": lambda texts: gzip.compress(jsonl(*texts), 1),
    "a.jsonl.zst": lambda texts: zstd.compress(jsonl(*texts)),
    "a.jsonl.bz2": lambda texts: bz2.compress(jsonl(*texts), 1),
    "a.jsonl.xz": lambda texts: lzma.compress(jsonl(*texts), preset=0),
    "utf16.jsonl": lambda texts: jsonl(*texts).decode().encode("utf-16"),
    "a.json": lambda texts: json.dumps([{"text": text} for text in texts], indent=1).encode(),
    "a.csv": lambda texts: "".join(f"7,{text}\n" for text in texts).join(["id,text\n", ""]).encode(),
    "bom.txt": lambda texts: "\n".join(texts).encode("utf-8-sig"),
    "one_group.parquet": parquet,
    "many_groups.parquet": lambda texts: parquet(texts, row_group_size=100),
    "stream.arrow": arrow,
    "file.arrow": lambda texts: arrow(texts, pa.ipc.new_file, compression="zstd"),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_small_source_is_counted_exactly_and_a_large_one_closely(tmp_path, small_sample, name):
    small, large = prose(100), prose(6000)
    write_files(tmp_path / "in", {f"small/{name}": FORMS[name](small), f"large/{name}": FORMS[name](large)})
    sampled, whole = estimate(settings_for(tmp_path)).sources
    assert (whole.exact, whole.documents, whole.tokens) == (True, 100, byte_pairs(small))
    assert not sampled.exact
    assert sampled.tokens == pytest.approx(byte_pairs(large), rel=0.07)
    assert sampled.documents == pytest.approx(6000, rel=0.1)


@pytest.mark.parametrize(
    "options",
    [
        {"bos": True, "pack": "best-fit", "seq_len": 64, "chunk_mb": 0.01},
        {"min_doc_tokens": 90, "max_doc_tokens": 110, "eos": False},
        {"keep_script": {"ascii": 0.01}, "dedup": True},
    ],
)
def test_a_whole_sample_gives_the_figures_of_the_run(tmp_path, options):
    shutil.copytree(EXAMPLES / "corpus", tmp_path / "in")
    extra = jsonl("the " * 99, "", "the " * 99, "가 " * 99) + b"{broken\n"
    write_files(tmp_path / "in", {f"{name}/extra.jsonl": extra for name in ("ko_weather", "walks")})
    settings = settings_for(tmp_path, tokenizer=TOKENIZER, val_fraction=0.1, **options)
    before = estimate(settings).sources
    for guess, real, after in zip(before, build(settings).sources, estimate(settings).sources, strict=True):
        tokens = real.train_tokens + real.val_tokens - real.padding_tokens
        for found, status in ((guess, "to build"), (after, "current")):
            assert (found.status, found.exact, found.format, found.tokens) == (
                status,
                True,
                real.format,
                tokens,
            )
            side = read_manifest(tmp_path / f"out/{real.name}.manifest.json").sides["val"]
            assert (found.val_documents, found.val_tokens) == (side.documents, side.tokens - side.padding)
            assert found.bytes_per_token == after.bytes_per_token
            assert (found.records, found.documents, found.dropped) == (
                real.records,
                real.documents,
                real.dropped,
            )


@pytest.mark.release
def test_estimates_for_real_text_are_near_the_run(tmp_path, shared):
    settings = settings_for(
        tmp_path, input=shared / "corpus", tokenizer=shared / "tokenizers/korean_64k.model"
    )
    guesses, summary = estimate(settings).sources, build(settings)
    for guess, real in zip(guesses, summary.sources, strict=True):
        assert not guess.exact
        assert guess.tokens == pytest.approx(real.train_tokens, rel=0.05)
        assert guess.output_bytes == pytest.approx(disk_use(settings.output, f"{real.name}[_.]*"), rel=0.05)
        parts = disk_use(settings.output, f".corpusmill/parts/{real.name}/*")
        assert guess.cache_bytes == pytest.approx(parts, rel=0.05)
    assert sum(guess.documents for guess in guesses) == pytest.approx(62_364, rel=0.1)


@pytest.mark.parametrize("name", ["a.jsonl", "many_groups.parquet"])
def test_the_sample_is_spread_over_a_file_and_filtered(tmp_path, small_sample, name):
    kept = [text.replace("a", "한글") * 2 for text in prose(2000)]
    write_files(tmp_path / "in/s", {name: FORMS[name]([f"{n} " * 100 for n in range(3000)] + kept)})
    (source,) = estimate(settings_for(tmp_path, keep_script={"hangul": 0.01})).sources
    assert source.tokens == pytest.approx(byte_pairs(kept), rel=0.15)
    assert source.dropped["script"] == pytest.approx(3000, rel=0.15)


def test_text_that_parquet_stores_once_is_counted_each_time(tmp_path, small_sample):
    texts = prose(20) * 2000
    write_files(tmp_path / "in/s", {"a.parquet": parquet(texts)})
    assert estimate(settings_for(tmp_path)).sources[0].tokens == pytest.approx(byte_pairs(texts), rel=0.05)


def test_of_many_files_the_large_and_some_small_ones_are_opened(tmp_path, small_sample, monkeypatch):
    monkeypatch.setattr(estimating, "FILES_OPENED", (50,) * 3)
    small, large = prose(400), prose(500)
    files = {f"{number}.jsonl": jsonl(text) for number, text in enumerate(small)}
    write_files(tmp_path / "in/s", files | {"77x.jsonl": jsonl(*large)})
    (source,) = estimate(settings_for(tmp_path)).sources
    assert (source.files, source.exact) == (401, False)
    assert source.notes == ["51 of 401 files were opened; the others are unchecked."]
    assert source.tokens == pytest.approx(byte_pairs(small + large), rel=0.05)


def test_nothing_is_written_and_only_whole_outputs_are_current(tmp_path):
    files = {f"{name}/a.jsonl": jsonl("text") for name in ("changed", "lost", "same")}
    write_files(tmp_path / "in", files)
    before = snapshot(tmp_path)
    assert dry_run(tmp_path, "--cache-dir", str(tmp_path / "cache")) == 0
    assert snapshot(tmp_path) == before

    build_files(tmp_path, files)
    write_files(tmp_path / "in", {"changed/b.jsonl": jsonl("more")})
    (tmp_path / "out/lost_train.bin").unlink()
    shutil.rmtree(tmp_path / "out/.corpusmill")
    before = snapshot(tmp_path)
    sources = estimate(settings_for(tmp_path)).sources
    assert [source.status for source in sources] == ["to build", "to build", "current"]
    assert sources[2].output_bytes == sources[2].cache_bytes == 0
    assert estimate(settings_for(tmp_path, force=True)).sources[2].status == "to build"
    assert snapshot(tmp_path) == before


def test_the_sample_leaves_nothing_in_the_temporary_folder(tmp_path, monkeypatch):
    write_files(tmp_path / "in", {"good/a.jsonl": jsonl("text", "text"), "bad/a.jsonl": jsonl("", "")})
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    bad, good = estimate(settings_for(tmp_path, dedup=True)).sources
    assert (bad.status, good.dropped, list(scratch.iterdir())) == ("would fail", {"duplicate": 1}, [])


def test_sources_that_would_fail_have_the_errors_of_the_run(tmp_path, capsys):
    files = {
        "cut/a.jsonl.gz": gzip.compress(jsonl(*prose(50)))[:300],
        "good/a.jsonl": jsonl("fine"),
        "malformed/a.jsonl": jsonl("fine") + b"{no\n{no\n",
        "no_files/a.png": b"",
        "no_records/a.jsonl": b"",
        "only_empty/a.jsonl": jsonl("", ""),
        "two_fields/a.jsonl": b'{"a": "x", "b": "y"}\n' * 3,
    }
    write_files(tmp_path / "in", files)
    assert dry_run(tmp_path, "--json") == 1
    out, err = capsys.readouterr()
    sources = json.loads(out)["sources"]
    assert [source["error"] for source in sources] == [s.error for s in build(settings_for(tmp_path)).sources]
    assert [source["tokens"] for source in sources if source["status"] != "would fail"] == [3]
    assert err.count("would fail: ") == 6


def test_a_failure_seen_in_a_sample_says_so(tmp_path, small_sample):
    write_files(tmp_path / "in/s", {"a.jsonl": jsonl(*prose(1000)) + b"{no\n" * 50_000})
    (source,) = estimate(settings_for(tmp_path)).sources
    assert source.error.startswith("s: in a sample, ")
    assert "are malformed, first at a.jsonl. " in source.error


def test_the_terminal_shows_fields_notes_and_files_left_out_as_text(tmp_path, capsys):
    files = {f"[red]\x1b/{number}.png": b"" for number in range(5)}
    files |= {"[red]\x1b/a.jsonl": b'{"body": "abcd"}\n' * 3, "notes/a.txt": b"one\ntwo\n"}
    write_files(tmp_path / "in", files)
    assert dry_run(tmp_path) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "[red]\\x1b to build jsonl 51 B 3 9" in lines
    assert "[red]\\x1b: 1 file, text from 'body'" in lines
    for start in (
        "left out: 0.png, 1.png, 2.png and 2 more (",
        "Text files give a document",
        "Disk:",
        "Time:",
    ):
        assert any(line.startswith(start) for line in lines)


def test_a_disk_too_small_for_output_and_parts_gets_a_warning(tmp_path, monkeypatch):
    write_files(tmp_path / "in/s", {"a.jsonl": jsonl("x" * 500_000)})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1_500_000))
    (warning,) = estimate(settings_for(tmp_path)).warnings
    assert "needs about 2.0 MB and 1.5 MB is free" in warning


def test_lengths_and_token_boundaries_are_shown(tmp_path, capsys):
    write_files(tmp_path / "in/s", {"a.jsonl": jsonl(*["ab"] * 2, *["a\n가!"] * 7, "ab" * 200)})
    assert dry_run(tmp_path) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "s 2.00 0% 1 3 3 200 0 0" in lines
    assert sorted(line for line in lines if line.startswith(">")) == [
        "> a\\n││가! (3 tokens)",
        "> ab (1 token)",
        f"> {'│'.join(['ab'] * 30)}… (200 tokens)",
    ]


def test_two_tokenizers_show_the_same_documents(tmp_path):
    shown = []
    for tokenizer in ("binaryllm", TOKENIZER):
        settings = settings_for(tmp_path, input=EXAMPLES / "corpus/ko_weather", tokenizer=tokenizer)
        (source,) = estimate(settings).sources
        shown.append(["".join(sample.opening)[:20] for sample in source.samples])
    assert shown[0] == shown[1]
    assert len(shown[0]) == 3


@pytest.mark.parametrize(
    ("count", "words", "promise"), [(150, 400, "gives enough"), (6000, 40, "very likely gives enough")]
)
def test_the_fraction_that_is_named_works(tmp_path, small_sample, count, words, promise):
    write_files(tmp_path / "in/s", {"a.jsonl": jsonl(*prose(count, words))})
    (source,) = estimate(settings_for(tmp_path, val_fraction=0.0001)).sources
    fraction = re.search(rf"--val-fraction (\S+) {promise}", source.warnings[0])[1]
    settings = settings_for(tmp_path, val_fraction=fraction)
    assert estimate(settings).sources[0].warnings == []
    assert 2048 < build(settings).sources[0].val_tokens < source.tokens / 20


def test_a_small_given_split_is_counted_beside_a_large_training_one(tmp_path, small_sample):
    files = {"train.jsonl": jsonl(*prose(6000)), "validation.jsonl": jsonl(*prose(30))}
    write_files(tmp_path / "in/s", files)
    (source,) = estimate(settings_for(tmp_path, split="given")).sources
    assert (source.exact, source.val_documents, source.val_tokens) == (False, 30, byte_pairs(prose(30)))
