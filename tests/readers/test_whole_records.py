"""Records with all of their fields, as benchmarks are read."""

import gzip
import json

import pytest

from corpusmill.curation.benchmarks import read_items
from corpusmill.errors import DataError
from corpusmill.settings.model import ReadOptions
from support.reading import arrow, listing, parquet, write

ITEMS = [
    {"question": "수도는?", "choices": ["서울", "부산"], "meta": {"n": 1}},
    {"question": "Why?", "choices": [], "meta": {"n": None}},
]
COLUMNS = {key: [item[key] for item in ITEMS] for key in ITEMS[0]}
LINES = "".join(json.dumps(item) + "\n" for item in ITEMS)


def read(folder, name, content, **options):
    found = list(read_items(listing(write(folder, {name: content})), ReadOptions(**options)))
    assert {path for path, _, _ in found} == {name}
    return [(row, value) for _, row, value in found]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("a.jsonl.gz", gzip.compress(LINES.encode())),
        ("a.json", json.dumps(ITEMS, indent=2)),
        ("a.json", json.dumps({"v": "1", "examples": ITEMS})),
        ("a.parquet", parquet(COLUMNS)),
        ("a.arrow", arrow(COLUMNS)),
    ],
    ids=range(6),
)
def test_every_field_is_given(tmp_path, name, content):
    assert read(tmp_path, name, content) == list(enumerate(ITEMS))


def test_rows_count_blank_lines(tmp_path):
    assert read(tmp_path, "a.jsonl", '\n"bare \\ud800"\n\n[1]') == [(1, "bare \ufffd"), (3, [1])]
    assert read(tmp_path / "b", "a.txt", "one\r\n\ntwo", text_unit="line") == [(0, "one"), (2, "two")]


@pytest.mark.parametrize("indent", [None, 1])
def test_a_passage_stays_with_its_questions(tmp_path, indent):
    passages = [{"context": f"passage {n} " * 12, "qas": [{"question": "what " * 400}]} for n in range(3)]
    squad = {"data": [{"title": "A", "paragraphs": passages[:2]}, {"title": "B", "paragraphs": passages[2:]}]}
    content = json.dumps(squad, indent=indent)
    assert read(tmp_path, "a.json", content) == list(enumerate(passages))
    assert read(tmp_path, "a.json", content, records="data") == list(enumerate(squad["data"]))


def test_a_lone_item_is_itself(tmp_path):
    item = {"question": "Which of these?", "choices": [{"text": "this one"}, {"text": "that one"}]}
    assert read(tmp_path, "a.json", json.dumps(item)) == [(0, item)]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            'question,A\r\n"a,\r\nb",1\r\nc,2',
            [(1, {"question": "a,\nb", "A": "1"}), (3, {"question": "c", "A": "2"})],
        ),
        (
            "Who won?,B\nWho lost?,A\n",
            [(0, {"column1": "Who won?", "column2": "B"}), (1, {"column1": "Who lost?", "column2": "A"})],
        ),
        (
            "수도,B\n강,B\n",
            [(0, {"column1": "수도", "column2": "B"}), (1, {"column1": "강", "column2": "B"})],
        ),
    ],
    ids=range(3),
)
def test_a_first_row_is_a_record_unless_it_is_a_header(tmp_path, content, expected):
    assert read(tmp_path, "a.csv", content) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '{"question": "cut', "a.jsonl: line 3 is not valid JSON"),
        ("a.jsonl", LINES.encode() * 9 + '"가나다라"'.encode("cp949"), "line 19 is not valid UTF-8"),
        ("a.json", json.dumps(ITEMS)[:-5], "a.json: the JSON file is truncated"),
        ("a.csv", 'q,a\n1,2\n3,4\n"x"y,2\n', "a.csv: line 4 has a stray quote"),
        ("a.parquet", parquet(COLUMNS)[:-9], "a.parquet: the Parquet file is truncated"),
    ],
    ids=range(5),
)
def test_nothing_is_passed_over(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, name, content)
