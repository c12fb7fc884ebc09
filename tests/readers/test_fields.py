import json
import runpy

import pyarrow as pa
import pytest

from corpusmill.errors import DataError
from support.reading import advice, arrow, jsonl, parquet, plan, records, texts, write


@pytest.fixture(params=["jsonl", "parquet", "arrow"])
def stored(request, tmp_path):
    """Store two copies of a record in each format."""

    def store(record):
        table = pa.Table.from_pylist([record] * 2)
        forms = {"jsonl": f"{json.dumps(record)}\n" * 2, "parquet": parquet(table), "arrow": arrow(table)}
        return write(tmp_path, {f"a.{request.param}": forms[request.param]})

    return store


def lines(folder, *rows):
    return write(folder, {"a.jsonl": "".join(json.dumps(row) + "\n" for row in rows)})


@pytest.mark.parametrize(
    ("record", "columns", "text"),
    [
        ({"content": "no", "text": "yes"}, [], "yes"),
        ({"document": "no", "content": "yes"}, [], "yes"),
        ({"body": "no", "document": "yes"}, [], "yes"),
        ({"passage": "no", "body": "yes"}, [], "yes"),
        ({"title": "no", "passage": "yes"}, [], "yes"),
        ({"content": "no", "TeXt": "yes"}, [], "yes"),
        ({"Text": "no", "text": "yes"}, [], "yes"),
        ({"document": 7, "body": "yes"}, [], "yes"),
        ({"id": 1, "tags": ["no"], "문장": "yes"}, [], "yes"),
        ({"text": ["a", None, "", "b"]}, [], "a\n\nb"),
        ({"text": "no", "title": "yes"}, ["title"], "yes"),
        ({"text": "no", "meta": {"body": "yes"}}, ["meta.body"], "yes"),
        ({"meta.body": "yes"}, ["meta.body"], "yes"),
        ({"talk": [{"says": [{"v": "a"}, {"v": "b"}]}, {"says": [{"v": "c"}]}]}, ["talk.says.v"], "a\nb\nc"),
        ({"text": "b", "title": "a", "note": None}, ["title", "note", "text"], "a\nb"),
    ],
)
def test_the_text_field(stored, record, columns, text):
    assert texts(stored(record), text_column=columns) == [text] * 2


@pytest.mark.parametrize(
    ("record", "columns", "message"),
    [
        ({"q": "a", "a": "b"}, [], "several fields could be the text. Its fields are: 'q', 'a'"),
        ({"id": 1, "meta": {"body": "a"}}, [], "no text field. Its fields are: 'id', 'meta', 'meta.body'"),
        ({"text": {"ko": "a"}}, [], "'text' holds no text. Its fields are: 'text', 'text.ko'"),
        ({"id": "c1", "turns": [{"by": "a", "says": "Hello"}]}, [], "'turns.says' holds more text than 'id'"),
        ({"url": "a/1", "a": {"b": {"c": {"d": "Hello"}}}}, [], "'a.b.c.d' holds more.*'a.b.c', 'a.b.c.d'"),
        ({"id": "c1", "lines": ["ab", "cd"]}, [], "'lines' holds more text than 'id'"),
        ({"text": "a"}, ["body"], "no field 'body'. Its fields are: 'text'"),
        ({"text": "a"}, ["text", "title"], "no field 'title'"),
    ],
)
def test_an_unclear_text_field_fails_with_the_fields(stored, record, columns, message):
    with pytest.raises(DataError, match=rf"a\.\w+: .*{message}.*--text-column"):
        plan(stored(record), text_column=columns)


def test_a_file_of_urls_beside_text_is_asked_about(tmp_path):
    write(tmp_path, {"a.jsonl": jsonl("A text."), "b.jsonl": jsonl("B text.", "문장", field="sentence")})
    write(tmp_path, {"urls.csv": "url\nexample.org/1\nexample.org/2\n"})
    options = advice(tmp_path, "urls.csv: its only string field, 'url', .* does not look like text")
    assert texts(tmp_path, **options) == ["A text.", "B text.", "문장"]


def test_a_preferred_column_falls_back(stored):
    assert texts(stored({"content": "a", "x": "b"}), text_column=["absent"], text_fallback=True) == ["a"] * 2
    assert texts(stored({"content": "a", "x": "b"}), text_column=["x"], text_fallback=True) == ["b"] * 2


def test_a_json_record_without_the_files_field_tries_the_others(tmp_path):
    rows = {"text": "a"}, {"BODY": "b"}, {"text": None, "content": "c"}, {"text": "", "content": "no"}, "d"
    assert texts(lines(tmp_path, *rows)) == ["a", "b", "c", "", "d"]
    assert texts(tmp_path, text_column=["text"]) == ["a", "", "", "", "d"]


def test_a_named_field_may_first_appear_late(tmp_path):
    lines(tmp_path, *[{"id": "x"}] * 3000, {"id": "x", "note": "late"})
    assert texts(tmp_path, text_column=["note"]) == [""] * 3000 + ["late"]


def test_fallback_gives_the_texts_of_the_reference(shared, tmp_path):
    reference = runpy.run_path(str(shared / "reference/tokenize_extra.py"))
    rows = [
        *(
            {"text": "a", "mine": "b"},
            {"mine": "", "text": "c"},
            {"text": "", "content": "", "document": "d"},
        ),
        *({"text": 0, "content": "e"}, {"text": [], "content": "f"}, {"Text": "no", "content": "g"}, "h"),
        *({"text": "", "body": "no"}, {"content": "no", "text": "i"}, {"text": None}),
    ]
    lines(tmp_path, *rows)
    write(
        tmp_path, {"0.json": '{"text": "no", "text": "last"}\n', "a/b.jsonl": '\x0c{"content": "j"}\u3000\n'}
    )
    for column in ("text", "mine", "content", "absent"):
        expected = list(reference["_iter_jsonl"](tmp_path, column))
        assert texts(tmp_path, text_column=[column], text_fallback=True) == expected


@pytest.mark.parametrize("store", [parquet, arrow])
@pytest.mark.parametrize(
    "kind",
    [
        *(pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())),
        *(pa.binary(), pa.large_binary(), pa.binary_view()),
    ],
    ids=str,
)
def test_arrow_types(tmp_path, store, kind):
    values = ["가나다, longer than a view", None, "", "b"] * 30
    write(tmp_path, {"a.arrow": store({"text": pa.array(values, kind), "id": range(120)})})
    found = [(record.text, record.status) for record in records(tmp_path, chunk_mb=0.0001)]
    assert found == [(value, "ok") if value else ("", "empty") for value in values]


def test_files_of_one_source_may_differ_in_schema(tmp_path):
    write(tmp_path, {"1.parquet": parquet({"text": ["a"]}), "2.parquet": parquet({"n": [1], "body": [b"b"]})})
    write(
        tmp_path,
        {"3.parquet": parquet({"text": [None]}), "4.parquet": parquet({"text": pa.array([], "str")})},
    )
    assert texts(tmp_path) == ["a", "b", ""]
    assert plan(tmp_path).text_fields == ["text", "body"]


def test_a_column_of_images_is_not_taken_for_text(tmp_path):
    images = {"image": [bytes(range(256))] * 3}
    with pytest.raises(DataError, match="the binary field 'image' holds no text"):
        plan(write(tmp_path, {"a.parquet": parquet(images)}))
    assert texts(write(tmp_path, {"a.parquet": parquet(images | {"caption": list("abc")})})) == list("abc")


def test_a_guessed_field_is_announced_with_the_start_of_a_value(stored):
    (note,) = plan(stored({"stars": 4, "tags": ["a"], "review": "Good\n" + "x" * 100})).notes
    assert f"the field 'review', which starts 'Good\\n{'x' * 55}' " in note
    assert plan(stored({"stars": 4, "text": "Good"})).notes == []


def test_a_pandas_index_is_never_the_text(tmp_path):
    files = {"a.csv": ",review\nrow one,a\n", "b.csv": "Unnamed: 0,review\nrow one,b\n"}
    files["c.parquet"] = parquet({"review": ["c"], "__index_level_0__": ["row one"]})
    assert texts(write(tmp_path, files)) == ["a", "b", "c"]
