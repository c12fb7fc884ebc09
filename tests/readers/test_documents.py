"""Where a document ends: lists within JSON, separators, tags, and files that are not what they are named."""

import gzip
import json
import re
import shlex

import pytest

from corpusmill.errors import DataError
from support.reading import advice, jsonl, outcomes, parquet, plan, texts, write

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


def test_a_list_in_one_object_beside_other_data_is_asked_about(tmp_path):
    write(tmp_path, {"a.json": json.dumps(SQUAD), "b.jsonl": jsonl(A)})
    assert texts(tmp_path, **advice(tmp_path, "--records data.paragraphs --text-column context")) == [A]


def test_many_objects_without_a_text_field_are_asked_about_unless_they_accompany_the_data(tmp_path):
    write(tmp_path, {f"{n}.json": json.dumps({"title": A, "abstract": B}) for n in range(5)} | {"a.txt": C})
    assert texts(tmp_path, **advice(tmp_path, r"0.json: .*'abstract'")) == [C]
    assert texts(write(tmp_path, {f"{n}.txt": C for n in range(5)})) == [C] * 6


@pytest.mark.parametrize(
    ("name", "document", "columns", "expected"),
    [
        ("a.json", SQUAD, ["data.paragraphs.context"], [A, B, C]),
        ("a.json", {"text": [A, B, C]}, [], [A, B, C]),
        ("a.json", [{"data": [{"text": A}, {"text": B}]}], ["data.text"], [A, B]),
        ("a.jsonl", {"data": [{"text": A}] * 21}, ["data.text"], [A] * 21),
    ],
)
def test_a_file_that_would_be_joined_into_one_document_is_asked_about(
    tmp_path, name, document, columns, expected
):
    with pytest.raises(DataError, match=r"joined into one document.*--format json") as asked:
        plan(write(tmp_path, {name: json.dumps(document)}), text_column=columns)
    assert texts(tmp_path, **offered(str(asked.value))) == expected
    assert texts(tmp_path, text_column=columns, format="json") == ["\n".join(expected)]


def test_the_parts_of_documents_are_joined_without_a_question(tmp_path):
    line = json.dumps({"text": [A, B]}) + "\n"
    assert texts(write(tmp_path, {"a.jsonl": line * 2, "b.jsonl": line})) == [f"{A}\n{B}"] * 3
    assert texts(write(tmp_path / "each", {f"{n}.json": line for n in range(5)})) == [f"{A}\n{B}"] * 5


def test_a_table_whose_only_row_is_a_long_list_is_asked_about(tmp_path):
    with pytest.raises(DataError, match=r"all 21 texts of its only row.*--format parquet"):
        plan(write(tmp_path, {"a.parquet": parquet({"text": [[A] * 21]})}))
    assert texts(tmp_path, format="parquet") == ["\n".join([A] * 21)]
    assert len(texts(write(tmp_path, {"a.parquet": parquet({"text": [[A] * 21] * 2})}))) == 2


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
    "content",
    [
        f"id\tdocument\tlabel\n1\t{A}\t1\n2\t{B}\t0\n",
        f'id,document\r\n1,"{A}"\r\n2,{B}\r\n',
        f";Text\n0;{A}\n1;{B}\n",
        jsonl(A, B, field="document"),
        jsonl(A, B, field="sentence").encode("utf-16"),
        json.dumps([{"text": A}, {"text": B}]),
        json.dumps([{"text": A}, {"text": B}], indent=2),
        json.dumps({"text": A, "pad": "x" * 70_000}) + "\n" + jsonl(B),
    ],
    ids=range(8),
)
def test_json_and_a_table_with_a_usual_column_are_read_as_such_though_named_txt(tmp_path, content):
    assert texts(write(tmp_path, {"a.txt": content, "b.txt": C})) == [A, B, C]


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("id\treview\n", f"1\t{A}\n2\tWell, yes.\n3\t{B}\n"),
        ("id,review\n", f'1,{A}\n2,"Well, yes."\n3,{B}\n'),
    ],
)
def test_any_other_table_named_txt_is_asked_about(tmp_path, header, rows):
    for content in (rows, header + rows):
        with pytest.raises(DataError, match=r"a.txt: it looks like a table.*--text-column.*--text-unit line"):
            plan(write(tmp_path, {"a.txt": content}))
        assert texts(tmp_path, text_unit="line") == content.splitlines()
    assert texts(tmp_path, text_column=["review"]) == [A, "Well, yes.", B]
    assert "--format text" in plan(tmp_path, text_unit="line").warnings[0]
    assert plan(tmp_path, format="text").warnings == []


def test_json_named_txt_stays_text_if_a_text_unit_says_so(tmp_path):
    assert texts(write(tmp_path, {"a.txt": jsonl(A)}), text_unit="line") == [jsonl(A).strip()]
    assert "--format jsonl" in plan(tmp_path, text_unit="line").warnings[0]
    assert texts(tmp_path, text_unit="line", format="jsonl") == [A]


@pytest.mark.parametrize(
    "content",
    [
        "Well, yes\nNo, never\nWhy, then\n",
        "\tIndented\n\tprose\n\tagain\n",
        f"Chapter 1\tTides\n\t{A}\n\t{C}\n",
        "".join(f"Chapter {n}\t{n * 9}\n" for n in range(12)) + f"{A}\n" * 9,
        f"Form,content\n{A}\n{C}\n",
        f"1,000 people came.\n{A}\n{C}\n",
        "{a} b\n",
        f'{{"title": "Tides"}}\n{A}\n{C}\n',
        f'{{\n  "title": "Tides"\n}}\n{A}\n',
        "| a | b |\n|---|---|\n| 1 | 2 |\n",
    ],
    ids=range(10),
)
def test_prose_is_not_taken_for_a_table_or_for_json(tmp_path, content):
    assert texts(write(tmp_path, {"a.txt": content})) == content.splitlines()
    assert plan(tmp_path).warnings == []


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "1.\tMix the flour\n2.\tAdd water\n3.\tBake it"),
        ("a.txt", "•\tMix the flour\n•\tAdd water\n•\tBake it"),
        ("a.txt", "Ann:\tIs it done?\nBo:\tNot yet.\nAnn:\tI will wait."),
        ("a.txt", '"Is it done?"\n"Not yet."\n"I will wait."'),
        ("a.md", "|id|text|\n|-|-|\n|1|flour|"),
    ],
    ids=range(5),
)
def test_lists_dialogues_and_markdown_tables_are_text(tmp_path, name, content):
    assert texts(write(tmp_path, {name: content})) == content.splitlines()


def test_one_document_among_many_may_look_like_a_table(tmp_path):
    poem = "床前明月光,疑是地上霜\n举头望明月,低头思故乡\n白日依山尽,黄河入海流"
    write(tmp_path, {"poem.txt": poem, "a.txt": A * 300, "b.txt": C * 300})
    assert texts(tmp_path) == [A * 300, C * 300, poem]
    with pytest.raises(DataError, match="looks like a table"):
        plan(write(tmp_path, {"poem.txt": f"{poem}\n" * 9}))


@pytest.mark.parametrize(
    "row", ["I am as glad as a lark on a morning in May;joy", f'joy,"{A}"', "id, review"]
)
def test_a_table_with_labels_or_spaced_cells_is_asked_about(tmp_path, row):
    with pytest.raises(DataError, match="looks like a table"):
        plan(write(tmp_path, {"a.txt": f"{row}\n" * 4}))


@pytest.mark.parametrize("content", ['[\n "a\\nb",\n "c\\nd"\n]', '"a\\nb"\n"c\\nd"\n'], ids=range(2))
def test_json_strings_are_read_as_such_though_named_txt(tmp_path, content):
    assert texts(write(tmp_path, {"a.txt": content})) == ["a\nb", "c\nd"]


@pytest.mark.parametrize("suffix", ["json", "jsonl"])
def test_a_long_document_among_short_ones_is_joined_but_a_corpus_is_not(tmp_path, suffix):
    def folder(*counts):
        return write(tmp_path, {f"{n}.{suffix}": json.dumps({"text": [A] * k}) for n, k in enumerate(counts)})

    assert texts(folder(2, 3, 30, 2, 2))[2] == "\n".join([A] * 30)
    for counts in [(2, 3, 1001, 2, 2), (30, 30, 30, 2, 2)]:
        with pytest.raises(DataError, match="joined into one document"):
            plan(folder(*counts))


def test_source_code_is_a_document_a_file(tmp_path):
    code = 'def f():\n    return """\n<|endoftext|>\n"""\n\n\nprint(f())'
    write(
        tmp_path, {"a.py": code + "\n", "b.JS": '{"text": "a"}\r\n{"text": "b"}\r\n', "c.txt": "one\ntwo\n"}
    )
    assert texts(tmp_path, include=["*.*"]) == [code, '{"text": "a"}\n{"text": "b"}', "one", "two"]
    assert len(texts(tmp_path, include=["*.py"], text_unit="paragraph")) == 2
