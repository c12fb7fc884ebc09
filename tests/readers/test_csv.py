"""CSV and TSV files: their header, their quotes and their faulty rows."""

import pytest

from corpusmill.errors import DataError
from support.reading import outcomes, plan, records, texts, write


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("text\nwith, comma; and more\nplain\n", ["with, comma; and more", "plain"]),
        ('text\n"quoted, here"\n', ["quoted, here"]),
        ('id, Text\n1, "a, b"\n2, c\n', ["a, b", "c"]),
        ("n;review\n1,5;good, very\n2,5;bad\n", ["good, very", "bad"]),
        ('id\ttext\n1\t"Hi," she said\n2\t"open\n3\tend\n', ['"Hi," she said', '"open', "end"]),
        ("id,text\n1,a\nid,text\n2,b\n", ["a", "b"]),
        ('id,text\r1,"a\nb"\r2,c\r', ["a\nb", "c"]),
        ("day,note\n2024-03-10,a\n2024-03-11T09:30Z,b\n", ["a", "b"]),
        ("id,text,\n1,a,\n2,b,,\n", ["a", "b"]),
        ("id,text\n1," + "long " * 50_000 + "\n", ["long " * 50_000]),
        ("text\nfirst\n\ufeffsecond\nnul\0\n", ["first", "\ufeffsecond", "nul\0"]),
        ('id,text,more\n1,"a\r\nb"\r\r\n2,c,d\n', ["a\nb", "c"]),
    ],
    ids=range(12),
)
def test_csv_as_people_write_it(tmp_path, content, expected):
    assert texts(write(tmp_path, {"a.csv": content})) == texts(tmp_path, chunk_mb=1e-6) == expected


def test_a_faulty_csv_row_costs_only_itself(tmp_path):
    write(tmp_path, {"a.csv": 'id,text\n1,a\n2,"open\n3,"b"\n4,too,many\n5,\n\n6\n7,c\n8,"cut\n'})
    assert outcomes(tmp_path) == [
        *[("a", "ok", 1), ("", "malformed", 2), ("b", "ok", 3), ("", "malformed", 4)],
        *[("", "empty", 5), ("", "malformed", 7), ("c", "ok", 8), ("", "malformed", 9)],
    ]


def test_csv_columns_are_chosen_like_any_others(tmp_path):
    write(tmp_path, {"a.csv": "q,a\nwhy,text\nhow,so\n"})
    assert texts(tmp_path, text_column=["q", "a"]) == ["why\ntext", "how\nso"]
    with pytest.raises(DataError, match="Its fields are: 'q', 'a'"):
        plan(tmp_path)


def test_a_csv_without_a_header_fails(tmp_path):
    with pytest.raises(DataError, match="line 1 looks like data"):
        plan(write(tmp_path, {"a.csv": "1,first\n2,second\n"}))


@pytest.mark.parametrize(
    "content",
    [
        ",message,type\n0,hello,text\n1,bye,image\n",
        ",,,message,type\na,b,c,hello,text\n",
        "message,type,\nhello,image,\nbye,text,\n",
        "message,type,note\nhello,text,new\n",
        "message,type\n\nhello,text\n\nbye,image\n",
        "Reviews,\nmessage,type\nhello,text\n",
    ],
    ids=range(6),
)
def test_a_cell_that_says_text_does_not_make_a_header(tmp_path, content):
    with pytest.raises(DataError, match=r"several fields.*'message', 'type'"):
        plan(write(tmp_path, {"a.csv": content}))
    assert texts(tmp_path, text_column=["message"])[0] == "hello"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("message\nhello\ntext\nbye\n", ["hello", "text", "bye"]),
        ("Owner,Kim\nSite,Busan\n\nid,text\n1,a\n", ["a"]),
        ("Owner,Kim,\n" * 9 + "id,day,text\n1,2,a\n", ["a"]),
        ("Reviews of the last week\ntext\na\n", ["a"]),
        ("score,review\n1,good\nN/A,bad\n3,so so\n", ["good", "bad", "so so"]),
    ],
    ids=range(5),
)
def test_the_header_is_the_first_row_that_can_be_one(tmp_path, content, expected):
    assert texts(write(tmp_path, {"a.csv": content})) == expected


def test_a_late_quote_shows_that_a_whole_tsv_is_unquoted(tmp_path):
    docs = ['"Quoted all through"', *["plain"] * 9000, '"Yes," I said.', '"Open', "last"]
    write(tmp_path, {"a.tsv": "id\ttext\n" + "".join(f"1\t{doc}\n" for doc in docs)})
    assert texts(tmp_path) == docs
    assert plan(tmp_path).notes == ["Quotes are read as text in a.tsv (--format tsv changes it)."]


def test_one_bad_row_does_not_make_a_quoted_tsv_unquoted(tmp_path):
    write(tmp_path, {"a.tsv": 'id\ttext\n1\t"say ""a"""\n2\t"b\n3\tc"\n4\t"cut\n'})
    assert outcomes(tmp_path) == [('say "a"', "ok", 1), ("b\n3\tc", "ok", 2), ("", "malformed", 4)]


@pytest.mark.parametrize("plain", [0, 20_000])  # The second is past the 8 MB that are sampled.
def test_quotes_that_fit_two_readings_are_asked_about(tmp_path, plain):
    write(tmp_path, {"a.tsv": "id\ttext\n" + f"0\t{'plain' * 100}\n" * plain + '1\t"a\n2\tb"\n3\tc\n'})
    with pytest.raises(DataError, match=f"a.tsv: the quotes on line {plain + 2} .*--format tsv-unquoted"):
        texts(tmp_path)
    assert texts(tmp_path, format="tsv-unquoted")[plain:] == ['"a', 'b"', "c"]
    assert texts(tmp_path, format="tsv")[plain:] == ["a\n2\tb", "c"]


def test_rows_that_each_leave_a_quote_open_are_malformed_one_by_one(tmp_path):
    write(tmp_path, {"a.csv": "id,text\n" + "1,a\n" * 300 + '12","screen size\n' * 50_000})
    assert [record.status for record in records(tmp_path)] == ["ok"] * 300 + ["malformed"] * 50_000


@pytest.mark.parametrize("end", ["", '"\n'])
def test_a_quote_that_stays_open_past_the_limit_is_located(tmp_path, end):
    write(tmp_path, {"a.csv": 'id,text\n1,a\n2,"b\n' + "3,c\n" * 50_000 + end})
    with pytest.raises(
        DataError, match=r"a.csv: a record is larger than 0.1 MB. It starts on line 3. If a quote"
    ):
        texts(tmp_path, max_record_mb=0.1, chunk_mb=0.01)


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
@pytest.mark.parametrize("start", ["", "\ufeff", "sep=;\r\n"])
def test_columns_without_a_header_are_numbered(tmp_path, name, start):
    write(tmp_path, {name: start + '1;Tide;"It came in; early."\r\n2;Bus;It was late.\r\n'})
    with pytest.raises(DataError, match="column1"):
        texts(tmp_path, format="csv")
    assert texts(tmp_path, text_column=["column2", "column3"]) == [
        "Tide\nIt came in; early.",
        "Bus\nIt was late.",
    ]


def test_a_header_is_not_read_as_a_row_of_numbered_columns(tmp_path):
    assert texts(write(tmp_path, {"a.csv": "column1,column2\n1,a\n"}), text_column=["column2"]) == ["a"]
    with pytest.raises(DataError, match=r"no field 'column2'\. Its fields are: 'id', 'text'"):
        texts(write(tmp_path, {"a.csv": "id,text\n1,a\n"}), text_column=["column2"])
