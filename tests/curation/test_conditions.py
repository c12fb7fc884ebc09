import datetime
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from corpusmill.curation.sql import Condition
from corpusmill.errors import DataError, SettingsError

RECORDS = pa.table(
    {
        "Score": [1, None, 5],
        "text": ["a casino", "B", "한글"],
        "meta": [{"lang": "ko"}, None, {"lang": "en"}],
        "sizes": [[2], [2, 3], []],
        "nothing": pa.nulls(3),
        "raw json": ['{"a": 1}', '{"a": 2}', None],
        "date": [datetime.date(year, 1, 1) for year in (2019, 2020, 2021)],
    }
)


@pytest.mark.parametrize(
    ("sql", "fields", "expected"),
    [
        ("score >= 3 or score is null -- good", ["score"], [0, 1, 1]),
        ("not SCORE >= 3", ["SCORE"], [1, 0, 0]),
        ("meta.lang = 'en' and not contains(text, 'casino')", ["meta", "text"], [0, 0, 1]),
        ("text.lower() = 'b'", ["text"], [0, 1, 0]),
        ("len([x for x in sizes if x > score]) > 0", ["sizes", "score"], [1, 0, 0]),
        ("list_reduce(sizes, lambda A, text: a + text, 0) > len(text)", ["sizes", "text"], [0, 1, 0]),
        ("list_sum(sizes) = 2 and 2 in sizes", ["sizes"], [1, 0, 0]),
        ("(\"raw json\" -> 'a')::int = 2", ["raw json"], [0, 1, 0]),
        ("year(date + interval 1 year) = 2021", ["date"], [0, 1, 0]),
        ("nothing", ["nothing"], [0, 0, 0]),
        ("'random(); now()' <> ''", [], [1, 1, 1]),
    ],
)
def test_fields_and_verdicts(sql, fields, expected):
    condition = pickle.loads(pickle.dumps(Condition(sql)))
    assert list(condition.fields) == fields
    assert [value is True for value in condition.evaluate(RECORDS, "a.jsonl").to_pylist()] == expected
    assert condition.evaluate(RECORDS[:0], "a.jsonl").to_pylist() == []


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("", "cannot be read"),
        ("score >", "syntax error"),
        ("true; select 1", "more than one statement"),
        ("true from records", "FROM clause"),
        ("true, false", "single expression"),
        ("lang ko", "ko follows it without an operator"),
        ("text in (select * from 'words.csv')", "subquery"),
        ("read_text('words.txt') = text", "gives a table"),
        ("unnest(sizes) > 1", "gives a table"),
        ("st_area(text) > 1", "no function st_area"),
        ("score > avg(score)", "several records"),
        ("row_number() over () < 9", "several records"),
        ("columns(*) > 1", "name each field"),
        ("#1 > 1", "by its name"),
        ("score > ?", "parameter"),
        ("list_filter(sizes, x -> x > 1) = []", "lambda x: x > 1"),
        ("RANDOM() < 0.5", "changes from run to run"),
        ("[x + random() for x in sizes] = []", "changes from run to run"),
        ("date < now()", "changes from run to run"),
        ("date < current_date", "changes from run to run"),
        ("date < ago(interval 1 day)", "changes from run to run"),
        ("date.age() > interval 1 day", "changes from run to run"),
        ("text = version()", "changes from run to run"),
        ("text = '\udcff'", "not valid UTF-8"),
    ],
)
def test_what_is_more_or_less_than_a_steady_expression_is_refused(sql, cause):
    with pytest.raises(SettingsError, match=f"^--where .*{cause}"):
        Condition(sql)


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("lang = 'ko'", "field lang, which is not there. The fields are: Score, text, meta, sizes"),
        ("meta.site = 'a'", 'key "site".*meta is struct<lang: string>'),
        ("text > 3", "Cannot compare.*text is string"),
        ("text::int = 3", "Could not convert string 'a casino'"),
        ("score", "gives BIGINT, not true or false"),
    ],
)
def test_records_that_it_does_not_fit(sql, cause):
    with pytest.raises(DataError, match=f"^a.jsonl: --where .*{cause}"):
        Condition(sql).evaluate(RECORDS, "a.jsonl")


def test_fields_that_differ_only_in_case_are_not_guessed_at():
    table = pa.table({"ID": [1], "id": [2]})
    assert [Condition(sql).evaluate(table, "a")[0].as_py() for sql in ("ID = 1", "id = 2")] == [True, True]
    for sql in ("Id = 1", "ID < id"):
        with pytest.raises(DataError, match="cannot tell the fields ID and id apart"):
            Condition(sql).evaluate(table, "a")


def test_rows_keep_their_order_on_any_thread():
    condition, numbers = Condition("n % 7 = 0"), np.random.default_rng(0).integers(0, 99, (6, 300_000))
    tables = [pa.table({"n": pa.chunked_array(np.split(row, 10))}) for row in numbers]
    with ThreadPoolExecutor(3) as pool:
        assert np.array_equal(list(pool.map(condition.evaluate, tables, "abcdef")), numbers % 7 == 0)


def test_duckdb_is_imported_late_and_ignores_the_machines_time_zone():
    program = """
import sys, pyarrow as pa
from corpusmill.curation.sql import Condition
print("duckdb" in sys.modules)
print(Condition("hour(to_timestamp(0)) = 0").evaluate(pa.table([pa.nulls(1)], ["a"]), "a")[0].as_py())
"""
    output = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"TZ": "Asia/Seoul"})
    assert output.split() == [b"False", b"True"]
