"""Faulty records are counted and located; text files are cut into the right ones."""

import pyarrow as pa
import pytest

from corpusmill.errors import DataError
from support.reading import arrow, jsonl, outcomes, parquet, plan, records, texts, write

DEEP = b"[" * 5000 + b"]" * 5000


@pytest.mark.parametrize(
    ("line", "text", "status"),
    [
        (b'{"text": null}', "", "empty"),
        (b'{"text": ""}', "", "empty"),
        (b'{"id": 1}', "", "empty"),
        (b'{"text": [], "deep": %s}' % DEEP, "", "empty"),
        (b"{", "", "malformed"),
        (b"not json", "", "malformed"),
        (b'{"text": "cut', "", "malformed"),
        (b'{"text": "a"}{"text": "b"}', "", "malformed"),
        (b'{"text": "a", "x": [1,]}', "", "malformed"),
        (b"[" * 2000 + b'"' + b'\\"' * 400_000, "", "malformed"),  # Would take hours if it were quadratic.
        (b'{"text": ["a"], "long": "%s", "b": [[]]}' % (rb"\u00e9" * 200_000), "a", "ok"),
        (b'{"text": 5}', "", "malformed"),
        (b'{"text": {"a": "b"}}', "", "malformed"),
        (b'["a"]', "", "malformed"),
        (b'{"text": "raw\ttab"}', "raw\ttab", "ok"),
        (b'{"text": "a\xffb\xe2\x82"}', "a\ufffdb\ufffd", "repaired"),
        (b'{"text": ["a\xffb\xe2\x82"]}', "a\ufffdb\ufffd", "repaired"),
        (rb'{"text": "a\ud83d b\udc00"}', "a\ufffd b\ufffd", "repaired"),
        (rb'{"text": "\ud83d\ude42 \ufffd \u0000"}', "🙂 \ufffd \0", "ok"),
        (b'{"x": 1, "x": "\xff", "y": [NaN, -Infinity, 1e999, {"text": 2}], "text": "a"}', "a", "ok"),
        (b'{"x": %s, "text": ["a"]}' % (b"9" * 5000), "a", "ok"),
        (b'{"deep": %s, "text": "a"}' % DEEP, "a", "ok"),
        (b'{"text": "first", "text": "last"}', "last", "ok"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_one_json_line_among_good_ones(tmp_path, line, text, status):
    good = b'{"text": "good"}\n'
    write(tmp_path, {"a.jsonl": good + line + b"\n" + good, "b.jsonl": line + b"\n" + good + line})
    ours, fine = (text, status), ("good", "ok")
    assert outcomes(tmp_path) == [(*fine, 0), (*ours, 1), (*fine, 2), (*ours, 0), (*fine, 1), (*ours, 2)]


def test_faults_in_a_json_array_are_located_by_element(tmp_path):
    write(tmp_path, {"a.json": '[{"text": "raw\nbreak ]"}, 7,\n null, {"text": null}, {"text": oops}, "b",]'})
    assert outcomes(tmp_path) == [
        *[("raw\nbreak ]", "ok", 0), ("", "malformed", 1), ("", "malformed", 2)],
        *[("", "empty", 3), ("", "malformed", 4), ("b", "ok", 5)],
    ]


BAD = pa.array([b"a\xffb", b"fine"]).view(pa.string())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", b"a\xffb\nfine"),
        ("a.csv", b"text\na\xffb\nfine"),
        ("utf16.txt", "a\ud800b\nfine".encode("utf-16", "surrogatepass")),
        ("a.parquet", parquet({"text": BAD})),
        ("a.arrow", arrow({"text": BAD})),
        ("list.arrow", arrow({"text": pa.ListArray.from_arrays([0, 1, 2], BAD)})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_stray_byte_is_repaired_in_every_format(tmp_path, name, content):
    found = outcomes(write(tmp_path, {name: content}))
    assert [outcome[:2] for outcome in found] == [("a\ufffdb", "repaired"), ("fine", "ok")]


def test_a_character_split_between_two_records_is_invalid_in_both(tmp_path):
    write(tmp_path, {"a.txt": b"a\xc3\n\xa9b\n"})
    assert outcomes(tmp_path) == [("a\ufffd", "repaired", 0), ("\ufffdb", "repaired", 1)]


def test_many_stray_bytes_in_a_large_file_are_repaired(tmp_path):
    write(tmp_path, {"a.txt": (b"an ordinary line\n" * 9 + b"stray \x92 byte\n") * 50})
    assert [record.status for record in records(tmp_path)] == (["ok"] * 9 + ["repaired"]) * 50


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("line", [("one", 1), (" two\u2028too", 2), (" ", 4), ("three", 5)]),
        ("paragraph", [("one\n two\u2028too", 1), ("three", 5)]),
        ("file", [("one\n two\u2028too\n\n \nthree", 0)]),
    ],
)
def test_text_units(tmp_path, unit, expected, end):
    text = "\none\n two\u2028too\n\n \nthree".replace("\n", end)
    write(tmp_path, {"a.txt": text, "b.txt": "\ufeff" + text + end})
    assert outcomes(tmp_path, text_unit=unit) == [(text, "ok", row) for text, row in expected] * 2


def test_an_empty_file_is_an_empty_document(tmp_path):
    write(tmp_path, {"a.txt": "", "b.txt": "b", "c.jsonl": "", "d.json": "[]"})
    assert outcomes(tmp_path, text_unit="file") == [("", "empty", 0), ("b", "ok", 0)]


PROSE, SENTENCES = "A line of prose\nand another.\n\n" * 300, "A sentence.\n" * 900


@pytest.mark.parametrize(
    ("files", "unit"),
    [
        ({"emma.txt": PROSE, "dracula.txt": PROSE}, "file"),
        ({f"{number}.txt": "Headline\nOne paragraph.\nAnother.\n" for number in range(40)}, "file"),
        ({"wiki.txt": PROSE}, "paragraph"),
        ({"part-0.txt": PROSE, "part-1.txt": PROSE}, "paragraph"),
        ({"a.txt": SENTENCES + "\n" + SENTENCES}, "line"),
        ({"a.txt": SENTENCES, "b.txt": SENTENCES, "c.txt": SENTENCES}, "line"),
    ],
)
def test_a_sample_decides_the_text_unit_and_says_so(tmp_path, files, unit):
    (note,) = plan(write(tmp_path, files)).notes
    assert f"a document for each {unit} " in note
    assert texts(tmp_path) == texts(tmp_path, text_unit=unit)


@pytest.mark.parametrize("chunk_mb", [32, 0.0005])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.txt", "a.csv", "a.parquet", "a.arrow"])
def test_a_record_over_the_limit_fails(tmp_path, name, chunk_mb):
    docs = ["short", "x" * 2000, "short"]
    forms = {"a.jsonl": jsonl(*docs), "a.json": str(docs).replace("'", '"'), "a.txt": "\n".join(docs)}
    forms |= {
        "a.csv": "\n".join(["text", *docs]),
        "a.parquet": parquet({"text": docs}),
        "a.arrow": arrow({"text": docs}),
    }
    write(tmp_path, {"0.jsonl": jsonl("short"), name: forms[name]})
    assert texts(tmp_path, max_record_mb=0.002, chunk_mb=chunk_mb) == ["short", *docs]
    with pytest.raises(DataError, match=rf"{name}: a record is larger than 0.001 MB.*--max-record-mb"):
        texts(tmp_path, max_record_mb=0.001, chunk_mb=chunk_mb)
