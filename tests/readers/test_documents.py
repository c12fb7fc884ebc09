"""Where a document ends: lists within JSON, separators, tags, and files that are not what they are named."""

import gzip
import json
import re
import shlex

import pytest

from corpusmill.errors import DataError
from support.reading import jsonl, outcomes, plan, texts, write

A, B, C = "The tide came in early.", "버스가 늦게 왔다.", "Bread needs time to rise."
SQUAD = {
    "version": "1",
    "data": [
        {"title": "t", "paragraphs": [{"context": A, "qas": [{"q": "Why?"}]}, {"context": B, "qas": []}]},
        {"title": "u", "paragraphs": [{"context": C, "qas": []}]},
    ],
}


def offered(message):
    """The options that a message offers."""
    flags = shlex.split(re.search(r"pass (--records .*)\.$", message)[1])
    named = dict(zip(flags[::2], flags[1::2], strict=True))
    return {"records": named["--records"], "text_column": [*filter(None, [named.get("--text-column")])]}


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "document",
    [
        SQUAD,
        {"data": [{"text": text, "notes": "longer than the text " * 9} for text in (A, B, C)]},
        {"자료 모음": {"문서": [{"본문": {"글": text}} for text in (A, B, C)]}},
        {"n": 3, "lines": [A, B, C]},
    ],
    ids=range(4),
)
def test_the_flags_offered_for_a_list_in_one_object_give_its_documents(tmp_path, document, indent):
    with pytest.raises(DataError, match=r"a.json: it is one object that holds a list") as caught:
        plan(write(tmp_path, {"a.json": json.dumps(document, indent=indent)}))
    for chunk_mb in (32, 1e-5):
        found = outcomes(tmp_path, **offered(str(caught.value)), chunk_mb=chunk_mb)
        assert found == [(A, "ok", 0), (B, "ok", 1), (C, "ok", 2)]


def test_a_list_in_one_object_beside_other_data_is_not_left_out_in_silence(tmp_path):
    write(tmp_path, {"a.json": json.dumps(SQUAD), "b.jsonl": jsonl(A)})
    assert any("--records data.paragraphs --text-column context" in text for text in plan(tmp_path).warnings)


def test_a_file_that_is_joined_into_one_document_gets_a_warning(tmp_path):
    path = {"text_column": ["data.paragraphs.context"]}
    (warning,) = plan(write(tmp_path, {"a.json": json.dumps(SQUAD)}), **path).warnings
    assert "joined into one document" in warning
    assert texts(tmp_path, **offered(warning)) == [A, B, C]
    assert plan(write(tmp_path, {"a.json": f"{json.dumps(SQUAD)}\n" * 2}), **path).warnings == []


def test_records_are_streamed_from_documents_over_the_limit(tmp_path):
    document = json.dumps({"data": [{"text": A}] * 10_000}) + "\n"
    write(tmp_path, {"a.jsonl.gz": gzip.compress(document.encode() * 2, 1), "stats.json": '{"n": 1}'})
    with pytest.raises(DataError, match="--records"):
        texts(tmp_path, max_record_mb=0.2)
    assert texts(tmp_path, records="data", max_record_mb=0.2) == [A] * 20_000


def test_faults_among_records_cost_only_themselves(tmp_path):
    items = [rb'"a\ud83d\u0041 \ud83d\ude42"', b'"\xff"', rb'"c:\\users \b\u0100"', b"7", b'{"text": null}']
    write(tmp_path, {"a.json": b'{"data": [%s, {"n": 1e999, "text": "b"}]}' % b", ".join(items)})
    assert [found[:2] for found in outcomes(tmp_path, records="data", chunk_mb=1e-5)] == [
        *[("a\ufffdA 🙂", "repaired"), ("\ufffd", "repaired"), ("c:\\users \b\u0100", "ok")],
        *[("", "malformed"), ("", "empty"), ("b", "ok")],
    ]


def test_records_that_are_absent_or_cut_fail(tmp_path):
    with pytest.raises(DataError, match=r"no list at 'version'. Its lists are: 'data', 'data.paragraphs', "):
        plan(write(tmp_path, {"a.json": json.dumps(SQUAD)}), records="version")
    with pytest.raises(DataError, match=r"a.json: the JSON file is truncated"):
        texts(write(tmp_path, {"a.json": json.dumps(SQUAD)[:-1]}), records="data.paragraphs")


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("chunk_mb", [32, 1e-5])
@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (f"{A}\n\n{B}\n<|endoftext|>\n \n<|endoftext|>\n{C}", {}, [(f"{A}\n\n{B}", 0), (C, 6)]),
        (f"{A}\n<|endoftext|>\n", {"text_unit": "line"}, [(A, 0), ("<|endoftext|>", 1)]),
        (f"{A} <|endoftext|> is a marker\n", {}, [(f"{A} <|endoftext|> is a marker", 0)]),
        (f"{A}*.*{B}\n*.*\n\n {C}\n \n\n*.*", {"separator": "*.*"}, [(A, 0), (B, 0), (f" {C}", 3)]),
        (f"{A} -\n-\n{B}", {"separator": "\n-\n"}, [(f"{A} -", 0), (B, 2)]),
        (
            f'<doc id="1" title="a > b">\nSea\n\n{A}\n\n</doc>\n<doc id="2" title="Bus">\nBus\n\n{B}\n</doc>',
            {},
            [(f"Sea\n\n{A}", 1), (f"Bus\n\n{B}", 7)],
        ),
        (f"{A}\n \t\n{B}\n" + f"{C}\n" * 200, {}, [(A, 0), (B, 2), *((C, n) for n in range(3, 203))]),
    ],
    ids=range(7),
)
def test_what_parts_the_documents_of_a_text_file(tmp_path, content, options, expected, chunk_mb, end):
    write(tmp_path, {"a.txt": content.replace("\n", end)})
    assert outcomes(tmp_path, chunk_mb=chunk_mb, **options) == [(text, "ok", row) for text, row in expected]


def test_a_separator_that_was_not_asked_for_is_announced(tmp_path):
    write(tmp_path, {"a.txt": f"{A}\n<|endoftext|>\n", "b.txt": f"{B}\n<|endoftext|>\n"})
    assert plan(tmp_path).notes == ["Documents are parted by <|endoftext|> in a.txt and 1 more."]


def test_tags_that_a_text_unit_makes_text_are_warned_of(tmp_path):
    write(tmp_path, {"wiki_00": f'<doc id="1">\n{A}\n</doc>\n'})
    assert "--format wikiextractor" in plan(tmp_path, text_unit="line").warnings[0]
    assert texts(tmp_path, text_unit="line", format="wikiextractor") == [A]


def test_a_marker_that_no_sample_meets_is_still_no_text(tmp_path):
    write(tmp_path, {"a.txt": f"{A}\n" * 3000 + "<|endoftext|>\n" + f"{A}\n" * 50_000})
    assert texts(tmp_path) == [A] * 53_000


@pytest.mark.parametrize(
    ("content", "flag"),
    [
        (f"id\tdocument\tlabel\n1\t{A}\t1\n2\t{B}\t0\n", "--text-column"),
        (f'id,document\n1,"{A}"\n2,{B}\n', "--text-column"),
        (jsonl(A, B, field="document"), "--format jsonl"),
    ],
    ids=range(3),
)
def test_a_table_named_txt_is_read_by_its_column_or_warned_of(tmp_path, content, flag):
    (warning,) = plan(write(tmp_path, {"a.txt": content})).warnings
    assert warning.startswith("a.txt: it looks like") and flag in warning
    assert texts(tmp_path, text_column=["document"]) == [A, B]
    assert plan(tmp_path, format="text").warnings == []


@pytest.mark.parametrize(
    "content", ["Well, yes\nNo, never\n", "\tIndented\n\tprose\n", "{a} b\n", "| a | b |\n"]
)
def test_prose_is_not_taken_for_a_table(tmp_path, content):
    assert plan(write(tmp_path, {"a.txt": content})).warnings == []
