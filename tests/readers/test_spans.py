"""Chunks and batches never change the records, and they bound the work and the memory."""

import csv
import gzip
import io
import json
import os
import shutil
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corpusmill.errors import DataError
from corpusmill.readers.plan import plan_reading
from corpusmill.readers.streams import read_tiny
from corpusmill.readers.types import BATCH_BYTES
from corpusmill.settings.model import ReadOptions
from corpusmill.sources.compression import zstd
from corpusmill.sources.locations import Storage
from corpusmill.sources.types import InputFile
from support.reading import arrow, jsonl, listing, parquet, plan, records, records_of, texts, write

MB = 1 << 20
TEXTS = st.lists(
    st.sampled_from(["\n", "\n\n", "\r\n", " ", '"', ",", "\\", "]", "가", "🙂", "word " * 9]), max_size=8
)


def batches(spans, *size):
    return (batch for span in spans for chunk in span.chunks() for batch in chunk.batches(*size))


@settings(max_examples=30)
@given(
    docs=st.lists(TEXTS.map("".join), min_size=1, max_size=20),
    noise=st.lists(st.sampled_from([b"\n", b" \n", b"{cut\n", b'"\xff"\n', b""]), max_size=4),
    unit=st.sampled_from(["line", "paragraph", "file", None]),
    chunk_bytes=st.sampled_from([13, 100, 700, 30_000]),
    batch_bytes=st.sampled_from([1, 90, 1000]),
)
def test_records_do_not_depend_on_chunks_or_batches(docs, noise, unit, chunk_bytes, batch_bytes):
    lines = jsonl("first").encode() + b"".join(noise).join(jsonl(doc).encode() for doc in docs[:2])
    lines += jsonl(*docs).encode() + b"".join(noise[:1])
    csv.writer(table := io.StringIO()).writerows([["id", "text"], *enumerate(docs)])
    files = {
        **{"a.jsonl": lines, "b.jsonl.gz": gzip.compress(lines), "c.json": json.dumps(docs, indent=1)},
        **{"d.txt": "\ufeff" + "\n".join(docs), "e.txt": "\n".join(docs).encode("utf-16"), "f.txt": ""},
        "e2.txt": "<|endoftext|>\n" + "<|endoftext|>".join(docs),
        **{"g.csv": table.getvalue(), "h.parquet": parquet({"text": docs}, row_group_size=7)},
        **{"i.arrow": arrow({"text": docs}, 3), "j.arrow": arrow({"text": docs}, 5, pa.ipc.new_file)},
    }
    with tempfile.TemporaryDirectory() as folder:
        whole = records(write(folder, files), text_unit=unit)
        assert records(folder, batch_bytes, text_unit=unit, chunk_mb=chunk_bytes / MB) == whole
    for name in ("c.json", "h.parquet", "i.arrow", "j.arrow"):
        assert [(record.row, record.text) for record in whole if record.file == name] == list(enumerate(docs))


DOCS = [f"document {number:05} " * 6 for number in range(3000)]
LARGE = {
    "a.jsonl": (jsonl(*DOCS), False),
    "a.txt": ("\n\n".join(DOCS), False),
    "a.parquet": (parquet({"text": DOCS}, row_group_size=100), False),
    "a.arrow": (arrow({"text": DOCS}, 100), False),
    "file.arrow": (arrow({"text": DOCS}, 100, pa.ipc.new_file), False),
    "one-group.parquet": (parquet({"text": DOCS}), True),
    "one-batch.arrow": (arrow({"text": DOCS}), True),
    "dictionary.arrow": (arrow({"text": pa.array(DOCS).dictionary_encode()}, 100), True),
    "a.jsonl.gz": (gzip.compress(jsonl(*DOCS).encode(), compresslevel=0), True),
    "a.json": (json.dumps(DOCS), True),
    "a.csv": ("\n".join(["text", *DOCS]), True),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_large_file_gives_many_chunks_that_any_thread_can_read(tmp_path, name):
    content, sequential = LARGE[name]
    spans = plan(write(tmp_path, {name: content}), chunk_mb=0.03).spans
    assert {span.sequential for span in spans} == {sequential}
    assert sum(span.size for span in spans) == (tmp_path / name).stat().st_size
    assert len({span.identity for span in spans}) == len(spans)
    chunks = [chunk for span in spans for chunk in span.chunks()]
    assert 5 <= len(chunks) <= 15
    with ThreadPoolExecutor(3) as pool:
        read = list(pool.map(lambda chunk: list(chunk.batches(2000)), chunks))
    assert [text for chunk in read for batch in chunk for text in batch.texts.to_pylist()] == DOCS
    assert max(len(batch.texts) for chunk in read for batch in chunk) < 60


@pytest.mark.parametrize("size", [8 * MB, BATCH_BYTES])
def test_a_dictionary_does_not_swell_a_batch(tmp_path, size):
    column = pa.DictionaryArray.from_arrays(pa.array([0] * 2000, pa.int32()), ["x" * 100_000])
    write(
        tmp_path,
        {"a.parquet": parquet({"text": column}, store_schema=False), "b.arrow": arrow({"text": column})},
    )
    before, rows = pa.total_allocated_bytes(), 0
    for batch in batches(plan(tmp_path).spans, size):
        rows += len(batch.texts)
        assert pa.total_allocated_bytes() - before < 3.75 * size
    assert rows == 4000


def test_one_huge_row_group_is_streamed(tmp_path):
    docs = [f"{number:05}" * 1000 for number in range(12_000)]
    options = {"compression": "none", "use_dictionary": False, "write_batch_size": 100}
    (span,) = plan(write(tmp_path, {"a.parquet": parquet({"text": docs}, **options)}), chunk_mb=2).spans
    before, rows = pa.total_allocated_bytes(), 0
    for batch in batches([span]):
        rows += len(batch.texts)
        assert pa.total_allocated_bytes() - before < 20 * MB
    assert rows == len(docs)


@pytest.mark.parametrize("is_dictionary", [False, True])
def test_long_rows_after_short_ones_do_not_swell_a_batch(tmp_path, is_dictionary):
    column = pa.DictionaryArray.from_arrays(
        pa.array([0] * 5000 + [1] * 3000, pa.int32()), ["a", "x" * 30_000]
    )
    name, store = ("a.arrow", arrow) if is_dictionary else ("a.parquet", partial(parquet, store_schema=False))
    write(tmp_path, {name: store({"text": column})})
    before, rows = pa.total_allocated_bytes(), 0
    for batch in batches(plan(tmp_path).spans, 4 * MB):
        rows += len(batch.texts)
        assert pa.total_allocated_bytes() - before < 30 * MB  # All the long rows are 90 MB.
    assert rows == 8000


LONG = {
    "a.jsonl": (b'"first"\n{"text": "%s"}\n"last"', {}),
    "first.jsonl": (b'{"text": "%s"}\n', {}),
    "path.jsonl": (b'{"a": [{"b": "%s"}]}\n', {"text_column": ["a.b"]}),
    "a.json": (b'[{"text": "%s"}]', {}),
    "a.txt": (b"first\n%s\nlast", {}),
    "parted.txt": (b"first--%s--last", {"separator": "--"}),
    "a.csv": (b'id,text\n1,"%s"\n2,last\n', {}),
}


@pytest.mark.parametrize("name", LONG)
def test_a_long_record_takes_about_three_times_its_size(tmp_path, name):
    form, options = LONG[name]
    texts(write(tmp_path, {name: form % b"loads the kernels"}), **options)
    write(tmp_path, {name: form % ("012345🙂".encode() * 2 * MB)})
    tracemalloc.start()
    try:
        found = batches(plan(tmp_path, **options).spans, MB)
        assert max(text.as_buffer().size for batch in found for text in batch.texts) == 20 * MB
        assert tracemalloc.get_traced_memory()[1] < 3.5 * 20 * MB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("pack", [bytes, zstd.compress, lambda data: gzip.compress(data, 1)])
@pytest.mark.parametrize("start", [b"", b'{"text": "a"}\n'])
def test_an_endless_record_is_refused_without_being_held(tmp_path, pack, start):
    texts(write(tmp_path, {"a.jsonl": jsonl("loads the kernels")}))
    write(tmp_path, {"a.jsonl": pack(start + b'{"text": "' + b"x" * 40 * MB)})
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match="--max-record-mb"):
            texts(tmp_path, max_record_mb=1)
        assert tracemalloc.get_traced_memory()[1] < 12 * MB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("name", "unit"), [("a.jsonl", None), ("a.txt", "line"), ("a.txt", "file")])
def test_a_plain_record_just_over_the_limit_is_never_held(tmp_path, name, unit):
    texts(write(tmp_path, {name: jsonl("loads the kernels")}))
    write(tmp_path, {name: jsonl("a", "x" * 21 * MB)})
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match="--max-record-mb"):
            texts(tmp_path, max_record_mb=20, chunk_mb=8, text_unit=unit)
        assert tracemalloc.get_traced_memory()[1] < 5 * MB
    finally:
        tracemalloc.stop()


def test_small_files_share_batches_and_a_new_file_changes_only_its_bundle(tmp_path):
    write(tmp_path, {f"{number:04}.jsonl": jsonl(str(number)) for number in range(0, 2000, 2)})
    before = plan(tmp_path, chunk_mb=0.002).spans
    assert 3 < len(before) < 20
    assert len(list(batches(before))) == len(before)
    assert [(record.text, record.row) for record in records_of(before)] == [
        (str(n), 0) for n in range(0, 2000, 2)
    ]
    after = plan(write(tmp_path, {"0501.jsonl": jsonl("new")}), chunk_mb=0.002).spans
    assert len({span.identity for span in before} - {span.identity for span in after}) == 1


def test_a_file_that_is_not_small_has_its_own_span(tmp_path):
    write(tmp_path, {"a.jsonl": jsonl("a"), "b.jsonl": jsonl("b" * 20_000), "c.jsonl": jsonl("c")})
    assert [len(span.files) for span in plan(tmp_path, chunk_mb=1).spans] == [1, 1, 1]


def test_identity_follows_what_changes_the_records(tmp_path):
    def identity(folder="here", **options):
        return [span.identity for span in plan(tmp_path / folder, **options).spans]

    write(tmp_path / "here", {"a.jsonl": '{"text": "a", "title": "b", "x": ["c"], "y": ["d"]}', "b.txt": "c"})
    shutil.copytree(tmp_path / "here", tmp_path / "moved")
    first = identity()
    assert identity("moved") == identity(max_malformed=0.5, exclude=["*.csv"]) == first
    changes = [
        {"text_column": ["title"]},
        {"text_unit": "file"},
        {"text_unit": "line"},
        {"encoding": "cp949"},
    ]
    changes += [{"separator": "--"}, {"separator": "=="}, {"format": "text"}, {"format": "wikiextractor"}]
    changes += [{"records": "x"}, {"records": "y"}]
    assert len({str(first), *(str(identity(**options)) for options in changes)}) == len(changes) + 1
    os.utime(tmp_path / "here/b.txt", ns=(1, 1))
    assert identity() != first


def test_planning_in_parallel_gives_the_same_plan(tmp_path):
    write(tmp_path, {f"{number}.jsonl": jsonl("a") for number in range(600)})
    with ThreadPoolExecutor(2) as pool:
        assert plan_reading(listing(tmp_path), ReadOptions(), map=pool.map) == plan(tmp_path)


def test_a_chunk_of_blank_lines_still_counts_them(tmp_path):
    spans = plan(write(tmp_path, {"a.jsonl": "\n" * 300 + jsonl("a")}), chunk_mb=0.0001).spans
    (batch,) = batches(spans[:1])
    assert len(batch.texts) == 0 < batch.next_row
    assert [record.row for record in records_of(spans)] == [300]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("fault", ["changed", "vanished"])
def test_a_file_that_changes_or_vanishes_fails(tmp_path, name, started, fault):
    reading = batches(plan(write(tmp_path, {name: LARGE[name][0]}), chunk_mb=0.1).spans[-1:], 1000)
    if started:
        next(reading)
    if fault == "changed":
        os.truncate(tmp_path / name, 100)
    else:
        (tmp_path / name).unlink()
    with pytest.raises(DataError, match=f"{name}: the file {fault} while it was being read"):
        list(reading)


@pytest.mark.parametrize("content", [None, "ab", "abcd", "xyz"])
def test_a_tiny_file_that_changes_or_vanishes_fails(tmp_path, content):
    path = write(tmp_path, {"a.txt": "abc"}) / "a.txt"
    os.utime(path, ns=(1, 1))
    spans = plan(tmp_path).spans
    path.write_text(content) if content else path.unlink()
    with pytest.raises(DataError, match=f"a.txt: the file {'changed' if content else 'vanished'}"):
        records_of(spans)


def test_tiny_files_are_read_together_unless_they_are_not_as_listed(tmp_path):
    contents = {f"{number:03}.txt": "가" * (number % 7) for number in range(300)} | {"100.txt": "x" * 20_000}
    write(tmp_path, contents)
    storage = Storage(str(tmp_path))
    files = [InputFile(entry.name, entry.size, entry.version) for entry in storage.entries()]
    (tmp_path / "001.txt").write_text("it has grown")
    (tmp_path / "002.txt").unlink()
    (tmp_path / "003.txt").unlink()
    (tmp_path / "003.txt").mkdir()  # It opens, and cannot be read.
    os.utime(tmp_path / "299.txt", ns=(1, 1))
    left = {"001.txt", "002.txt", "003.txt", "100.txt", "299.txt"}
    expected = [None if name in left else text.encode() for name, text in contents.items()]
    descriptors = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    assert list(read_tiny(storage, files)) == expected
    assert len(os.listdir("/proc/self/fd")) == descriptors  # noqa: PTH208


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet", "a.arrow"])
def test_an_io_fault_stays_an_os_error(tmp_path, name, monkeypatch):
    class Failing(io.BufferedReader):
        def read(self, size=-1):
            raise OSError(5, "Input/output error")

    spans = plan(write(tmp_path, {name: LARGE[name][0]})).spans
    monkeypatch.setattr(
        "corpusmill.sources.locations.open", lambda path, *_: Failing(io.FileIO(path)), raising=False
    )
    with pytest.raises(OSError, match="Input/output error"):
        records_of(spans)
