"""ZIP and tar files are read as folders are."""

import gzip
import io
import json
import random
import tarfile
import tempfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from corpusmill import build
from corpusmill.cli import main
from corpusmill.errors import DataError
from corpusmill.readers.streams import read_tiny
from corpusmill.sources.compression import zstd
from corpusmill.sources.locations import Storage
from support.building import built, settings_in
from support.inspecting import TOKENIZER
from support.raw import archive, page, response
from support.reading import advice, jsonl, listing, parquet, plan, records, saved_dataset, texts, write

A, B, C = "The tide came in early.", "버스가 늦게 왔다.", "A mill stands by the river."
KINDS = pytest.mark.parametrize("name", ["b.zip", "b.tar", "b.tar.gz"])
FILES = {
    "뉴스/2.jsonl.gz": gzip.compress(jsonl(B).encode()),
    "뉴스/1.json": json.dumps({"text": C}),
    "a.parquet": parquet({"text": [A, A * 2]}),
    "c.CSV": f"id;text\r\n1;{B * 2}\r\n".encode("utf-16"),
    "d.warc": response(page(C * 2)),
    "test.jsonl": jsonl("held out"),
    "README.md": "About",
    **saved_dataset("saved", y=["y"], x=["x"]),
}
LITTER = dict.fromkeys(
    ["__MACOSX/뉴스/._1.json", "._a.txt", ".DS_Store", "뉴스/Thumbs.db"], b"\0\5\x16\7" * 999
)


@pytest.mark.parametrize("name", ["b.zip", "B.ZIP", "b.tar", "b.tar.gz", "b.tgz", "b.tar.zst"])
def test_an_archive_gives_what_its_folder_gives(tmp_path, name):
    expected = records(write(tmp_path / "folder", FILES))
    assert [record.text for record in expected] == [A, A * 2, B * 2, C * 2, "y", "x", B, C]
    packed = archive(name, FILES | LITTER)
    if name.endswith("zst"):
        packed[name] = zstd.compress(gzip.decompress(packed[name]))
    folder = write(tmp_path / "in", packed)
    for location in (folder, folder / name):
        assert records(location) == [record._replace(file=f"{name}/{record.file}") for record in expected]
        assert not plan(location).warnings and not listing(location).warnings
    assert texts(folder, include=["*1.json"]) == [C]


@KINDS
def test_a_large_member_is_read_in_chunks(tmp_path, name):
    documents = [random.Random(n).randbytes(200).hex() * 50 for n in range(450)]
    write(tmp_path, archive(name, {"a.jsonl": jsonl(*documents)}))
    assert sum(1 for span in plan(tmp_path, chunk_mb=1).spans for _ in span.chunks()) > 4
    assert texts(tmp_path, chunk_mb=1) == documents


@pytest.mark.parametrize("encoding", ["cp949", "utf-8"])
def test_names_whose_encoding_is_not_stated(tmp_path, encoding):
    spelled = "뉴스\\똠방.txt".encode(encoding)
    zipped = archive("a.zip", {"x" * len(spelled): A})["a.zip"].replace(b"x" * len(spelled), spelled)
    with tarfile.open(tmp_path / "b.tar", "w", format=tarfile.GNU_FORMAT, encoding=encoding) as tar:
        (info := tarfile.TarInfo("./기사.txt")).size = 1
        tar.addfile(info, io.BytesIO(b"b"))
    found = records(write(tmp_path, {"a.zip": zipped}))
    assert [record.file for record in found] == ["a.zip/뉴스/똠방.txt", "b.tar/기사.txt"]


@pytest.mark.parametrize(
    "method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
)
@pytest.mark.parametrize("form", ["plain", "zip64", "comment", "self-extracting"])
def test_each_form_of_zip_file(tmp_path, monkeypatch, method, form):
    if form == "zip64":
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    with zipfile.ZipFile(sink := io.BytesIO(), "w", method) as zipped:
        zipped.mkdir("data")
        zipped.writestr("data/2.jsonl", jsonl(B))
        (info := zipfile.ZipInfo("data/1.jsonl")).comment = b"PK\1\2"
        info.extra = b"UT\x05\x00\x01\x01\x00\x00\x00"
        zipped.writestr(info, jsonl(A), method)
        zipped.comment = b"x" * 65535 * (form == "comment")
    packed = b"MZ" * 999 * (form == "self-extracting") + sink.getvalue()
    assert (b"PK\6\6" in packed) == (form == "zip64")
    assert texts(write(tmp_path, {"b.zip": packed})) == [A, B]


def test_a_damaged_list_of_members_fails_or_changes_nothing(tmp_path):
    whole = archive("b.zip", {"1.jsonl": jsonl(B), "2.jsonl": jsonl(C)})["b.zip"]
    for at in range(whole.index(b"PK\1\2"), len(whole)):
        damaged = whole[:at] + bytes([whole[at] ^ 0x40]) + whole[at + 1 :]
        with suppress(DataError):
            assert sorted(texts(write(tmp_path / str(at), {"b.zip": damaged}))) == [C, B], at


@KINDS
def test_members_that_lie_unpacked_are_left_out(tmp_path, name):
    write(tmp_path, archive(name, {"x/a.jsonl": jsonl(A), "x/b.jsonl": jsonl(B), "README.md": "About"}))
    assert texts(write(tmp_path, {"a.jsonl": jsonl(A.upper())})) == [A.upper(), A, B]
    assert texts(write(tmp_path, {"a.jsonl": jsonl(A)})) == [A, B]
    found = listing(write(tmp_path, {"b.jsonl": jsonl(B)}))
    assert [file.path for file in found.files] == ["a.jsonl", "b.jsonl"]
    assert [path for path, _ in found.left_out] == [name] and not found.warnings
    assert texts(tmp_path, include=[name], exclude=["*.md"]) == [A, B]


@pytest.mark.parametrize("copy", ["b.tar.gz", "b (1).zip"])
def test_one_archive_twice_is_asked_about(tmp_path, copy):
    write(tmp_path, archive("b.zip", {"a.jsonl": jsonl(A)}) | archive(copy, {"a.jsonl": jsonl(A)}))
    assert texts(tmp_path, **advice(tmp_path, "read twice")) == [A]


def test_advice_is_right_for_an_archive_that_is_the_input(tmp_path):
    write(tmp_path, archive("b.zip", {"a.jsonl": jsonl(A), "c.raw": jsonl(B)}))
    options = advice(tmp_path / "b.zip", "not read: b.zip/c.raw")
    assert options == {"exclude": [f"{tmp_path}/b.zip/c.raw"]} and texts(tmp_path / "b.zip", **options) == [A]


@KINDS
def test_an_archive_cut_anywhere_fails(tmp_path, name):
    whole = archive(name, {"1.jsonl": jsonl(B), "2.jsonl": jsonl(C)})[name]
    for kept in [0, 1024, 2048, 2100, *range(1, 2048, 61)]:
        write(tmp_path, {"a.jsonl": jsonl(A * 9999), name: whole[: min(kept, len(whole) - 1)]})
        with pytest.raises(DataError, match=rf"{name}: the \w+ file is truncated or corrupt.*--exclude"):
            texts(tmp_path)
    assert texts(tmp_path, exclude=[name]) == [A * 9999]


@pytest.mark.parametrize("count", [1, 2000, 400_000])
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_corrupt_member_fails(tmp_path, count, method):
    with zipfile.ZipFile(sink := io.BytesIO(), "w", method, compresslevel=0) as zipped:
        zipped.writestr("a.txt", f"{A}\n" * count + "last")
    with pytest.raises(DataError, match=r"b.zip: the ZIP file is truncated or corrupt \(Bad CRC-32 .*a.txt"):
        texts(write(tmp_path, {"b.zip": sink.getvalue().replace(b"last", b"lost")}))


@pytest.mark.parametrize(
    ("name", "members", "cause"),
    [
        ("b.zip", lambda: {"a.txt": b"a" * (33 << 20)}, "b.zip: it unpacks to more than 200 times its size"),
        ("b.tgz", lambda: {"a.txt": b"a" * (33 << 20)}, "b.tgz: it unpacks to more than 200 times its size"),
        ("b.zip", lambda: archive("c.tar", {"a.txt": B}), "b.zip/c.tar: an archive within another"),
        ("b.tar", lambda: {"a.txt": B, "./a.txt": C}, "b.tar: it holds a.txt twice"),
    ],
)
def test_archives_that_are_refused(tmp_path, name, members, cause):
    with pytest.raises(DataError, match=f"{cause}.*--exclude"):
        listing(write(tmp_path, {"a.jsonl": jsonl(A)} | archive(name, members())))
    assert texts(tmp_path, exclude=[name]) == [A]


def test_an_encrypted_archive_is_refused(tmp_path):
    zipped = bytearray(archive("b.zip", {"a.txt": A})["b.zip"])
    zipped[zipped.index(b"PK\1\2") + 8] |= 1
    with pytest.raises(DataError, match=r"b.zip: it is encrypted.*unpack it"):
        listing(write(tmp_path, {"b.zip": zipped}))


def test_a_card_names_archives_and_a_folder_may_be_named_like_one(tmp_path):
    card = "---\nconfigs:\n- config_name: default\n  data_files: data/*.zip\n---\n"
    write(
        tmp_path / "1",
        {"README.md": card} | archive("data/1.zip", {"a.txt": A}) | archive("2.zip", {"b.txt": B}),
    )
    assert texts(tmp_path / "1") == [A]
    assert texts(write(tmp_path / "2", {"b.zip/a.txt": A} | archive("b.zip/c.zip", {"b.txt": B}))) == [A, B]


def test_an_archive_that_changes_after_it_was_listed_fails(tmp_path):
    found = listing(write(tmp_path, archive("b.zip", {"a.txt": A})))
    storage = Storage.of(found)
    write(tmp_path, archive("b.zip", {"a.txt": A.upper()}))
    assert list(read_tiny(storage, found.files)) == [None]
    with pytest.raises(DataError, match=r"b.zip/a.txt: the file changed"), storage.open(found.files[0]):
        pass


def test_archives_beside_folders_are_a_source_with_their_splits(tmp_path):
    files = archive("train.zip", {"1.jsonl": jsonl(A, B)}) | archive("validation.zip", {"1.jsonl": jsonl(C)})
    write(tmp_path / "in", {"s/a.jsonl": jsonl(A)} | files)
    assert [(each.source, each.documents) for each in build(settings_in(tmp_path)).sources] == [
        ("in", 2),
        ("s", 1),
    ]
    assert build(settings_in(tmp_path, split="given")).sources[0].documents == 3
    write(tmp_path / "in", {"train.zip": files["train.zip"][:-9]})
    damaged, other = build(settings_in(tmp_path)).sources
    assert "train.zip: the ZIP file is truncated" in damaged.error and other.error is None


def test_the_commands_name_the_archive_and_the_member(tmp_path, capsys):
    write(tmp_path, archive("news.tar.gz", {"x/a.jsonl": jsonl(A, B) + "no JSON\n"}))
    run = [
        "run",
        f"{tmp_path}/news.tar.gz",
        "--tokenizer",
        str(TOKENIZER),
        "--output",
        f"{tmp_path}/out",
        "--no-prefect",
    ]
    assert main([*run, "--dry-run"]) == main([*run, "--limit", "1"]) == main(run) == 0
    capsys.readouterr()
    assert main(["show", f"{tmp_path}/out/news_train.bin", "--doc", "1"]) == 0
    assert "news.tar.gz/x/a.jsonl line 2" in capsys.readouterr().out
    assert main(["show", f"{tmp_path}/out/news.dropped.parquet"]) == 0
    assert "no JSON" in capsys.readouterr().out


def test_many_threads_decompress_their_tar_files_once_and_leave_few(tmp_path, monkeypatch):
    for n in range(12):
        write(tmp_path, archive(f"{n}.tgz", {f"{member}.txt": f"{n} {member}" for member in "abc"}))
    made, create, together = [], tempfile.TemporaryFile, threading.Barrier(12, timeout=60)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: made.append(file := create()) or file)

    def read(n):
        for member in "abc":
            assert Storage(str(tmp_path)).read(f"{n}.tgz/{member}.txt") == f"{n} {member}".encode()
            together.wait()

    with ThreadPoolExecutor(12) as threads:
        list(threads.map(read, range(12)))
    assert len(made) == 12 and sum(not file.closed for file in made) == 8


@pytest.mark.parametrize(
    "files",
    [archive("a.tar.gz", {"a.jsonl": jsonl(A)}), {"a.parquet.gz": gzip.compress(parquet({"text": [A]}))}],
    ids=["tar", "parquet"],
)
def test_a_full_temporary_folder_is_named(tmp_path, monkeypatch, files):
    write(tmp_path, files)
    with monkeypatch.context() as full, pytest.raises(DataError, match=r"\.gz: .* has no room .* Set TMPDIR"):
        full.setattr(tempfile, "TemporaryFile", lambda: Path("/dev/full").open("r+b"))  # noqa: SIM115
        texts(tmp_path)
    assert texts(tmp_path) == [A]


def test_a_benchmark_may_be_an_archive(tmp_path):
    item = "Which stone of a water mill turns, and which one lies still beneath it all day long?"
    write(tmp_path, {"in/s/a.jsonl": jsonl(A, item)} | archive("exam.zip", {"test.jsonl": jsonl(item)}))
    assert built(tmp_path, decontaminate=tmp_path / "exam.zip").dropped["contaminated"] == 1
