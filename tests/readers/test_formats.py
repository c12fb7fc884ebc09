"""The same documents in every form give the same texts."""

import bz2
import contextlib
import csv
import gzip
import io
import json
import lzma
import re
import tarfile

import pyarrow as pa
import pytest

from corpusmill.errors import DataError
from corpusmill.sources.compression import zstd
from support.reading import arrow, jsonl, parquet, plan, records, texts, write

DOCS = ["첫 문서입니다. 안녕하세요", 'two\nlines, "quoted";\ttabbed \\', "a\u2028b\u2029c\x85d 🙂", " "]
ROWS = [{"id": number, "text": text} for number, text in enumerate(DOCS)]
LINES = jsonl(*DOCS)
PLAIN = LINES.encode()


def delimited(delimiter, end="\r\n"):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator=end).writerows([["id", "text"], *enumerate(DOCS)])
    return out.getvalue()


def long_window(data):
    compressor = zstd.ZstdCompressor()
    frame = compressor.compress(data) + compressor.flush()
    return frame[:5] + bytes([21 << 3]) + frame[6:]  # Small input gets a small window; declare 2 GiB.


COMPRESS = {"gz": gzip.compress, "zst": zstd.compress, "bz2": bz2.compress, "xz": lzma.compress}
FORMS = {
    "a.parquet": parquet({"text": DOCS}, row_group_size=3),
    "stream.arrow": arrow({"text": DOCS}, 1),
    "file.arrow": arrow({"text": DOCS}, 1, pa.ipc.new_file),
    "packed.feather": arrow({"text": DOCS}, 2, pa.ipc.new_file, compression="zstd"),
    "a.jsonl": LINES,
    "a.ndjson": LINES,
    "lines.json": LINES,
    "no-suffix": LINES,
    "escaped.jsonl": "".join(json.dumps(row) + "\n" for row in ROWS),
    "strings.jsonl": "".join(json.dumps(text) + "\n" for text in DOCS),
    "compact.json": json.dumps(ROWS, separators=(",", ":")),
    "indented.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "array.jsonl": json.dumps(ROWS),
    "strings.json": json.dumps(DOCS),
    "objects.json": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "comma.csv": delimited(","),
    "semicolon.csv": delimited(";"),
    "tab.csv": delimited("\t"),
    "a.tsv": delimited("\t", "\n"),
    "windows.csv": delimited(",", "\n").replace("\n", "\r\n"),
    "title.csv": "Export of 3 May, by hand\n\n" + delimited(","),
    "padded-title.csv": "Export;\n;\n" + delimited(";"),
    "hint.csv": "sep=;\n" + delimited(";"),
    "utf16.tsv": delimited("\t").encode("utf-16"),
    "bom.csv": delimited(",").encode("utf-8-sig"),
    "bom.json": json.dumps(ROWS).encode("utf-8-sig"),
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "joined-boms.jsonl": b"".join(jsonl(text).encode("utf-8-sig") for text in DOCS),
    "utf16.jsonl": LINES.encode("utf-16"),
    "utf16be.jsonl": ("\ufeff" + LINES).encode("utf-16-be"),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "cr.jsonl": LINES.replace("\n", "\r"),
    "unended.jsonl": LINES[:-1],
    "blanks.jsonl": "\n" + LINES.replace("\n", "\n \r\n\n"),
    **{f"a.jsonl.{suffix}": pack(PLAIN) for suffix, pack in COMPRESS.items()},
    **{f"two.jsonl.{suffix}": pack(PLAIN[:11]) + pack(PLAIN[11:]) for suffix, pack in COMPRESS.items()},
    **{f"really-{suffix}.jsonl": pack(PLAIN) for suffix, pack in COMPRESS.items()},
    "really-plain.jsonl.gz": PLAIN,
    "really-parquet.jsonl": parquet({"text": DOCS}),
    "padded.jsonl.gz": gzip.compress(PLAIN) + bytes(500),
    "long.jsonl.zst": long_window(PLAIN),
    "checked.jsonl.zst": b"\x50\x2a\x4d\x18\1\0\0\0x"
    + zstd.compress(PLAIN, options={zstd.CompressionParameter.checksum_flag: 1}),
    "a.parquet.gz": gzip.compress(parquet({"text": DOCS})),
    "utf16.json.xz": lzma.compress(json.dumps(ROWS).encode("utf-16")),
    "a.csv.bz2": bz2.compress(delimited(",").encode()),
}


@pytest.mark.parametrize("chunk_mb", [32, 0.00002])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_texts(tmp_path, name, chunk_mb):
    found = records(write(tmp_path, {name: FORMS[name]}), chunk_mb=chunk_mb)
    assert [(record.text, record.status) for record in found] == [(text, "ok") for text in DOCS]


@pytest.mark.parametrize(
    ("name", "format", "rows"),
    [
        ("a.parquet", "parquet", [0, 1, 2, 3]),
        ("stream.arrow", "arrow", [0, 1, 2, 3]),
        ("blanks.jsonl", "jsonl", [1, 4, 7, 10]),
        ("lines.json", "jsonl", [0, 1, 2, 3]),
        ("indented.json", "json", [0, 1, 2, 3]),
        ("title.csv", "csv", [3, 4, 6, 7]),
    ],
)
def test_formats_and_rows(tmp_path, name, format, rows):
    assert plan(write(tmp_path, {name: FORMS[name]})).formats == {name: format}
    assert [record.row for record in records(tmp_path, chunk_mb=0.00002)] == rows


def test_one_bundle_may_hold_every_form(tmp_path):
    write(tmp_path, {f"{n}{name}": FORMS[name] for n, name in enumerate(FORMS) if name != "no-suffix"})
    assert texts(tmp_path) == DOCS * (len(FORMS) - 1)


@pytest.mark.parametrize(
    "name", ["a.parquet", "file.arrow", "compact.json", *(f"a.jsonl.{s}" for s in COMPRESS)]
)
def test_a_file_cut_anywhere_fails(tmp_path, name):
    content = FORMS[name]
    for size in {*range(12, len(content), 7), len(content) - 8, len(content) - 1}:
        with pytest.raises(
            DataError, match=rf"{re.escape(name)}: the \w+ file is truncated or corrupt .*again"
        ):
            texts(write(tmp_path, {name: content[:size]}))


@pytest.mark.parametrize("kind", [pa.string(), pa.dictionary(pa.int8(), pa.string())], ids=str)
def test_an_arrow_stream_cut_between_batches_fails_unless_its_format_is_named(tmp_path, kind):
    content, read = arrow({"text": pa.array(DOCS, kind)}, 2), []
    for size in range(16, len(content), 4):
        with pytest.raises(DataError, match="truncated or corrupt") as refused:
            texts(write(tmp_path, {"a.arrow": content[:size]}))
        with contextlib.suppress(DataError):
            read.append(texts(tmp_path, format="arrow"))
            assert "--format arrow" in str(refused.value)
    assert [found for found in read if found] == [DOCS[:2], DOCS]


def test_a_saved_dataset_that_is_cut_between_batches_always_fails(tmp_path):
    import datasets

    datasets.Dataset.from_dict({"text": ["a"] * 1500}).save_to_disk(tmp_path)
    assert len(texts(tmp_path)) == 1500
    (file,) = tmp_path.glob("*.arrow")
    stream = pa.BufferReader(file.read_bytes())
    assert len(pa.ipc.open_stream(stream).read_next_batch()) < 1500
    file.write_bytes(file.read_bytes()[: stream.tell()])
    for format in (None, "arrow"):
        with pytest.raises(DataError, match=r"truncated or corrupt \(it has no end marker\)"):
            texts(tmp_path, format=format)


@pytest.mark.parametrize("suffix", COMPRESS)
def test_a_corrupt_later_member_fails(tmp_path, suffix):
    good = COMPRESS[suffix](PLAIN * 8000)
    with pytest.raises(DataError, match="truncated or corrupt"):
        texts(write(tmp_path, {f"a.jsonl.{suffix}": good + b"junk" + good[4:]}))


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.jsonl.gz"])
def test_an_empty_binary_file_fails(tmp_path, name):
    with pytest.raises(DataError, match="truncated or corrupt"):
        texts(write(tmp_path, {name: b""}))


@pytest.mark.release
@pytest.mark.parametrize("name", ["a.parquet", "stream.arrow", "file.arrow"])
def test_damage_to_any_byte_of_a_table_never_crashes(tmp_path, name):
    content, refused = FORMS[name], 0
    for at in range(len(content)):
        try:
            texts(write(tmp_path, {name: content[:at] + bytes([content[at] ^ 0x11]) + content[at + 1 :]}))
        except DataError:
            refused += 1
    assert refused > len(content) / 10


def test_a_corrupt_parquet_page_fails(tmp_path):
    content = parquet({"text": DOCS}, compression="none", write_page_checksum=True)
    with pytest.raises(DataError, match=r"a.parquet: the Parquet file is truncated or corrupt"):
        texts(write(tmp_path, {"a.parquet": content.replace(b"quoted", b"QUOTED", 1)}))


def test_corrupt_arrow_offsets_and_joined_streams_fail(tmp_path):
    content = arrow({"text": ["abc", "defg"]})
    for damaged in (content.replace(b"\3\0\0\0\7\0\0\0", b"\3\0\0\x70\7\0\0\0"), content + content):
        with pytest.raises(DataError, match=r"a.arrow: the Arrow file is truncated or corrupt"):
            texts(write(tmp_path, {"a.arrow": damaged}))


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.txt", "a.json.gz"])
def test_a_git_lfs_pointer_fails(tmp_path, name):
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
    with pytest.raises(DataError, match=f"{name}: this is a Git LFS pointer.*git lfs pull"):
        texts(write(tmp_path, {name: pointer}))


def test_archives_are_refused_by_name(tmp_path):
    with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    for content, name in [(tar.getvalue(), "a tar archive"), (b"7z\xbc\xaf\x27\x1c", "a 7-Zip archive")]:
        with pytest.raises(DataError, match=f"a.txt.gz: this is {name}"):
            plan(write(tmp_path, {"a.txt.gz": content}))


@pytest.mark.parametrize(
    ("format", "form"),
    [("jsonl", "a.jsonl"), ("json", "indented.json"), ("csv", "semicolon.csv"), ("tsv", "a.tsv")],
)
def test_a_named_format_outranks_the_suffix(tmp_path, format, form):
    write(tmp_path, {"a.txt": FORMS[form], "b.csv": FORMS[form], "c.jsonl": FORMS["a.parquet"]})
    assert texts(tmp_path, format=format) == DOCS * 3


def test_the_real_corpus(shared):
    expected = {"ko_statutes": 417, "ko_reviews": 2068, "en_novels": 8, "many_scripts": 845}
    assert {name: len(texts(shared / "corpus" / name, chunk_mb=1)) for name in expected} == expected
    files = sorted((shared / "corpus/ko_reviews").iterdir())
    lines = [line for path in files for line in path.read_bytes().splitlines()]
    assert texts(shared / "corpus/ko_reviews") == [json.loads(line)["text"] for line in lines]
