"""--where, from each format to the accounts."""

import csv
import gzip
import io
import json
import random
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from corpusmill import build
from corpusmill.cli import main
from corpusmill.curation.sql import checked_condition
from corpusmill.errors import DataError, SettingsError
from corpusmill.estimate.dry_run import estimate
from corpusmill.readers.plan import plan_reading
from corpusmill.readers.types import Status
from corpusmill.settings.model import ReadOptions
from corpusmill.tasks.where import apply_where
from support.building import EOS, ROOT, built, contents, documents, pairs, settings_in
from support.reading import arrow, listing, parquet, write

RECORDS = [
    {
        "body": f"문서 {n}" + " casino" * (n % 5 == 0),
        "score": n % 7 or None,
        "meta": {"lang": "ko" if n % 3 else "en"},
        "tags": ["a", "news"][: n % 4],
    }
    for n in range(300)
]
COLUMNS = {key: [record[key] for record in RECORDS] for key in RECORDS[0]}
SQL = "score >= 3 and meta.lang = 'ko' and not contains(text, 'casino') and not 'news' in tags"
WANTED = [n for n in range(300) if n % 7 >= 3 and n % 3 and n % 5 and n % 4 < 2]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def as_csv(rows):
    csv.writer(out := io.StringIO()).writerows(rows)
    return out.getvalue()


def kept(folder, sql, batch_bytes=1 << 20, **options):
    """The numbers of the records that keep their text."""
    condition = checked_condition(sql)
    plan = plan_reading(listing(folder), ReadOptions(**options), condition.paths)
    batches = [
        apply_where(batch, condition, None)
        for span in plan.spans
        for chunk in span.chunks()
        for batch in chunk.batches(batch_bytes)
    ]
    texts = [text for batch in batches for text in batch.texts.to_pylist()]
    statuses = [status for batch in batches for status in batch.status]
    assert [bool(text) for text in texts] == [status <= Status.REPAIRED for status in statuses]
    return [number for number, text in enumerate(texts) if text]


def outcome(folder, **options):
    (source,) = build(settings_in(folder, **options)).sources
    return source


FILES = {
    "a.jsonl": lines(RECORDS),
    "a.jsonl.gz": gzip.compress(lines(RECORDS).encode()),
    "a.json": json.dumps(RECORDS, indent=1),
    "a.parquet": parquet(COLUMNS, row_group_size=70),
    "a.arrow": arrow(COLUMNS, rows=70),
}


@pytest.mark.parametrize("name", FILES)
def test_nested_fields_lists_and_the_text_in_every_format(tmp_path, name):
    write(tmp_path, {name: FILES[name]})
    assert kept(tmp_path, SQL) == kept(tmp_path, SQL, 4000, chunk_mb=0.005) == WANTED


def test_text_files_and_json_that_wraps_its_records(tmp_path):
    write(tmp_path, {"a/a.txt": "one\ntwo\nthree\n", "b/a.json": json.dumps({"data": RECORDS})})
    assert kept(tmp_path / "a", "TEXT like 't%'") == [1, 2]
    assert kept(tmp_path / "a", "text like 't%'", separator="two") == [1]
    assert kept(tmp_path / "b", SQL, records="data") == WANTED


def test_string_views_and_dictionaries_beside_an_empty_text(tmp_path):
    views = pa.string_view()
    columns = {
        "text": pa.array(["", "b", "c", "d"], views),
        "tags": pa.array([["x"], ["x"], ["y"], ["x"]], pa.large_list(views)),
        "lang": pa.array(["ko", "ko", "ko", "en"]).dictionary_encode(),
    }
    assert kept(write(tmp_path, {"a.arrow": arrow(columns)}), "'x' in tags and lang = 'ko'") == [1]


RAGGED = r"""{"text": "0", "n": 3, "m": {"a": 1, "k": "x"}, "l": ["a", "b"]}
{"n": 3.4, "text": "1 \\", "m": {"k": "y", "deep": {"a": 1}}, "l": []}
{"text": "2 \"n\": 9", "n": "4", "m": null, "l": ["b", null, 1]}
{"text": "3", "n": null, "m": "words", "l": [{"role": "user"}, {"other": 1}]}

{"text": "4", "other": {"n": 9, "m": {"a": 1}}, "l": [{"other": [2]}]}
"5"
{"text": "6", "N": 5, "m": {"a": 1}, "m": {"\u006b": "\ud55c"}}
{"text": "7", "n": 18446744073709551615, "N": 0, "m": {}}
{"text": "8", "n": NaN, "m" : { "a" : 1.0 } }
{"text": "9", "n": -1e1, "m": {"k": 7}}
{"text": "", "n": "never looked at"}
{"text": "cut", "n": "never looked at", "m": {"k": "
"""


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("n >= 3", [0, 1, 2, 6, 7]),
        ("not n >= 3", [9]),
        ("n = 3", [0]),
        ("n is null", [3, 4, 5, 8]),
        ("n = 18446744073709551615", [7]),
        ("n::varchar in ('3', '3.4', '4')", [0, 1, 2]),
        ("m.a = 1", [0, 8]),
        ("m['k'] in ('x', '한', '7')", [0, 6, 9]),
        ("m.k.upper() = 'Y' or m.deep.a = 2", [1]),
        ("m is null", [2, 4, 5]),
        ("len(l) = 2", [0, 3]),
        ("text in ('5', '1 \\')", [1, 5]),
        ("true", list(range(10))),
    ],
)
def test_ragged_json_is_judged_record_by_record(tmp_path, sql, expected):
    write(tmp_path, {"a.jsonl": RAGGED})
    assert kept(tmp_path, sql) == kept(tmp_path, sql, 1) == expected


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("l[1].role = 'user'", [0]),
        ("len([x for x in l if x.role is null]) > 0", [0, 1]),
        ("l[1].role is null", [1, 2, 3]),
    ],
)
def test_keys_that_the_items_of_a_list_may_lack(tmp_path, sql, expected):
    lists = [[{"role": "user", "n": 1}, {"n": "one"}], [{"other": [2.5, 1]}], [], None]
    assert (
        kept(write(tmp_path, {"a.jsonl": lines({"text": "t", "l": its} for its in lists)}), sql) == expected
    )


def test_the_scanner_finds_what_a_json_parser_does(tmp_path):
    rng, words = random.Random(0), ["", "x", '"', "\\", '\\"', "}", '{"a":', "한" * 30, "\n"]

    def value(depth):
        kind = rng.randrange(6 if depth else 3)
        if kind < 3:
            return rng.choice([None, 1, "x", "x", "".join(rng.choices(words, k=3))])
        return [value(depth - 1)] if kind == 3 else {key: value(depth - 1) for key in rng.sample("abc", 2)}

    records = [
        {
            "z": value(3),
            "text": "t",
            "a": {"b": value(0), "c": value(2)} if n % 2 else value(1),
            "b": value(2),
        }
        for n in range(2000)
    ]
    write(
        tmp_path,
        {
            "a.jsonl": "".join(
                json.dumps(record, ensure_ascii=n % 3 == 0) + "\n" for n, record in enumerate(records)
            )
        },
    )
    found = [record["a"].get("b") if isinstance(record["a"], dict) else None for record in records]
    assert kept(tmp_path, "a.b = 'x'") == [n for n, its in enumerate(found) if its == "x"]
    assert kept(tmp_path, "a.b like '%\\\"%'") == [n for n, its in enumerate(found) if '\\"' in str(its)]


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("n > 9", [1, 2]),
        ("n > other", [1]),
        ("n = 9", [0]),
        ("n is null", [3, 4, 5]),
        ("code = '007'", [0]),
        ("code = 'NA' or code like '1%'", [2, 3]),
        ("good", [0, 2]),
        ("code::varchar = '7' and text = 'b\nc'", [1]),
    ],
)
def test_csv_cells_are_numbers_where_the_condition_takes_them_so(tmp_path, sql, expected):
    header = ["text", "n", "other", "code", "good"]
    rows = [
        ["a", "9", "10", "007", "True"],
        ["b\nc", "10", "9", "7", "false"],
        header,
        ["d", " 1e2", "200", "1984", "TRUE"],
        ["e", "", "1", "NA", ""],
        ["f", "N/A", "1", "Dune"],
        ["g"],
    ]
    write(tmp_path, {"a.csv": as_csv([header, *rows])})
    assert kept(tmp_path, sql) == kept(tmp_path, sql, 1) == expected


def test_a_field_named_text_is_itself(tmp_path):
    columns = {"title": ["a", "b"], "text": ["b", "a"]}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    write(
        tmp_path, {"a.parquet": parquet(columns), "b.jsonl": lines(rows), "c.csv": "title,text\na,b\nb,a\n"}
    )
    assert kept(tmp_path, "text = 'a'", text_column="title") == [1, 3, 5]


def test_invalid_bytes_in_a_field_are_repaired(tmp_path):
    damaged = pa.array([b"a\xff", b"b"]).view(pa.string())
    write(
        tmp_path,
        {
            "a.arrow": arrow({"text": ["t", "t"], "u": damaged}),
            "b.jsonl": b'{"text":"t","u":"a\xff"}\n',
            "c.csv": b"text,u\nt,a\xff\n",
        },
    )
    assert kept(tmp_path, "upper(u) = 'A\ufffd'") == [0, 2, 3]


def test_parquet_columns_that_are_not_named_are_not_read(tmp_path):
    content = bytearray(parquet({"text": ["a", "b"], "n": [1, 2], "other": [3, 4]}, use_dictionary=False))
    start = pq.read_metadata(pa.BufferReader(content)).row_group(0).column(2).data_page_offset
    content[start : start + 16] = b"\xff" * 16
    assert kept(write(tmp_path, {"a.parquet": bytes(content)}), "n = 2") == [1]
    with pytest.raises(DataError, match="truncated or corrupt"):
        kept(tmp_path, "other = 4")


def test_accounts_reuse_and_the_same_bytes_however_it_is_read(tmp_path):
    files = {f"a{n or ''}{name[1:]}": FILES[name] for n, name in enumerate(FILES)} | {
        "b.csv": "text,score\nlacks the others,5\n",
        "b.txt": "only text\n",
        "c.jsonl": '{"text": ""}\n{"text\n',
    }
    write(tmp_path / "in/s", files)
    options = {"where": SQL, "keep_script": {"hangul": 0.1}}
    first = built(tmp_path, **options, workers=1)
    assert documents(tmp_path / "out/s_train.bin") == [[*pairs(f"문서 {n}"), EOS] for n in WANTED] * 5
    assert first.dropped == {"empty": 1, "malformed": 1, "where": 5 * (300 - len(WANTED)) + 2}
    assert first.records == 1504 == first.documents + sum(first.dropped.values())
    drops = pq.read_table(tmp_path / "out/s.dropped.parquet").to_pylist()
    assert [drop["row"] for drop in drops if drop["file"] == "a.jsonl"] == sorted({*range(300)} - {*WANTED})

    built(tmp_path, **options, workers=3, chunk_mb=0.005, output=tmp_path / "other")
    assert contents(tmp_path / "other") == contents(tmp_path / "out")
    assert (
        estimate(settings_in(tmp_path, **options, output=tmp_path / "dry")).sources[0].dropped
        == first.dropped
    )
    assert built(tmp_path, where=SQL, keep_script={"hangul": 0.2}).chunks_reused > 0
    changed = built(tmp_path, **options | {"where": "score = 1"})
    assert (changed.chunks_reused, changed.documents) == (0, 5 * 43)


def test_a_trial_counts_the_records_that_are_read(tmp_path):
    write(tmp_path / "in/s", {"a.jsonl": lines(RECORDS)})
    options = {"where": "score = 1", "limit": 14}
    assert (
        estimate(settings_in(tmp_path, **options)).sources[0].dropped
        == built(tmp_path, **options).dropped
        == {"where": 12}
    )
    assert "which no record has" in outcome(tmp_path, where="scor = 1", limit=14).error


def test_each_source_may_have_its_own_condition(tmp_path):
    write(tmp_path / "in", {f"{name}/a.jsonl": lines(RECORDS[:7]) for name in "abc"})
    tables = {"b": {"where": "score < 3"}, "c": {"where": "true"}}
    sources = build(settings_in(tmp_path, where="score = 1", sources=tables)).sources
    assert [source.documents for source in sources] == [1, 2, 7]
    with pytest.raises(SettingsError, match="changes from run to run"):
        build(settings_in(tmp_path, sources={"c": {"where": "random() < 1"}}, output=tmp_path / "other"))
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize(
    ("name", "content", "sql", "fields"),
    [
        ("a.jsonl", FILES["a.jsonl"], "meta.language = 'ko'", "body, score, meta, meta.lang, tags"),
        ("a.parquet", FILES["a.parquet"], "meta.language = 'ko'", "body, score, meta, meta.lang, tags"),
        ("a.csv", "id,text\n1,a\n", "id = 1 or language = 'ko'", "id, text"),
        ("a.txt", "words\n", "language = 'ko'", "text"),
    ],
    ids=range(4),
)
def test_a_field_that_the_source_lacks_fails_it_and_keeps_its_output(tmp_path, name, content, sql, fields):
    write(tmp_path / "in/s", {name: content})
    built(tmp_path)
    before, error = contents(tmp_path / "out"), outcome(tmp_path, where=sql).error
    assert f"language, which no record has. The fields are: {fields}. " in error
    assert estimate(settings_in(tmp_path, where=sql)).sources[0].error == error
    assert contents(tmp_path / "out") == before


def test_a_field_that_only_the_last_record_has_is_not_lacking(tmp_path):
    write(
        tmp_path / "in/s", {"a.jsonl": lines([{"text": "t" * 99}] * 2000 + [{"text": "last", "rare": True}])}
    )
    assert built(tmp_path, where="rare", chunk_mb=0.1).documents == 1


def test_a_value_that_it_cannot_compare_is_named_with_the_way_out(tmp_path):
    write(
        tmp_path / "in/s",
        {"a.jsonl": lines({"text": f"doc {n}", "n": n if n != 5 else "high"} for n in range(9))},
    )
    error = outcome(tmp_path, where="n >= 3").error
    assert "a.jsonl, in the record that starts 'doc 5'" in error
    assert "try_cast" in error
    assert built(tmp_path, where="try_cast(n as double) >= 3").documents == 5


def test_a_condition_does_not_hide_a_wrong_encoding(tmp_path):
    write(tmp_path / "in/s", {"a.txt": b"plain words\n" * 200 + "한국어 문서입니다\n".encode("cp949") * 50})
    assert "--encoding cp949" in outcome(tmp_path, where="regexp_matches(text, '[a-z]|문서')").error


def test_a_run_with_nothing_to_do_does_not_load_duckdb(tmp_path):
    write(tmp_path / "in/s", {"a.jsonl": lines(RECORDS)})
    built(tmp_path, where=SQL)
    program = (
        "import sys; from corpusmill import Settings, build; "
        "print(build(Settings.model_validate_json(sys.argv[1])).sources[0].status, 'duckdb' in sys.modules)"
    )
    settings = settings_in(tmp_path, where=SQL).model_dump_json()
    assert subprocess.check_output([sys.executable, "-c", program, settings], cwd=ROOT).split() == [
        b"cached",
        b"False",
    ]


@pytest.mark.parametrize(
    ("flags", "plain", "own"),
    [
        ([], [1, 3, 5, 7], [0, 1, 2, 3]),
        (["--where", "n > 1 -- a comment"], [3, 5, 7], [2, 3]),
        (["--where", "n = 0 or n > 2", "--where", "n != 5"], [3, 7], [0, 3]),
        (["--exclude", "b.jsonl"], [1, 3], [0, 1, 2, 3]),
        (["--exclude", "a.jsonl", "--where", "n != 7"], [5], None),
    ],
)
def test_flags_that_remove_data_hold_beside_a_tables_own(tmp_path, flags, plain, own):
    for name in ("plain", "own"):
        (tmp_path / "in" / name).mkdir(parents=True)
        for file, numbers in (("a", range(4)), ("b", range(4, 8))):
            (tmp_path / f"in/{name}/{file}.jsonl").write_text(
                lines({"text": f"{n}", "n": n} for n in numbers)
            )
    (tmp_path / "c.toml").write_text(
        'input = "in"\noutput = "out"\ntokenizer = "binaryllm"\nval_fraction = 0\nwhere = "n % 2 = 1"\n'
        '[sources.own]\nwhere = "n < 4"\nexclude = ["c.*"]\n'
    )
    assert main(["run", "--config", str(tmp_path / "c.toml"), "--no-prefect", *flags]) == (own is None)
    for name, numbers in (("plain", plain), ("own", own)):
        file = tmp_path / f"out/{name}_train.bin"
        assert documents(file) == [[*pairs(f"{n}"), EOS] for n in numbers] if numbers else not file.exists()
