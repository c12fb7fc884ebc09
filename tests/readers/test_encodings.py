"""Text in another encoding is read rightly or refused. A stray byte is repaired."""

import pytest

from corpusmill.errors import DataError
from corpusmill.readers.encoding import refuse_other_encoding, repair
from support.reading import jsonl, judge_encodings, parquet, plan, texts, write

A, B = "The tide came in early.", "버스가 늦게 왔다."


@pytest.mark.parametrize(
    ("encoding", "text"), [("cp949", "안녕하세요 여러분"), ("shift_jis", "こんにちは、世界の皆さん")]
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", "a.csv"])
def test_another_encoding_fails_until_it_is_named(tmp_path, name, encoding, text):
    content = {"a.jsonl": jsonl(text, text), "a.txt": f"{text}\n{text}", "a.csv": f"text\n{text}\n{text}"}[
        name
    ]
    write(tmp_path, {name: content.encode(encoding)})
    with pytest.raises(DataError, match=f"{name}: .* not valid UTF-8.*--encoding"):
        texts(tmp_path)
    assert texts(tmp_path, encoding=encoding) == [text, text]


def test_a_named_encoding_spares_files_that_are_utf8(tmp_path):
    text = "안녕하세요 여러분"
    write(
        tmp_path,
        {f"{encoding}.jsonl": jsonl(text).encode(encoding) for encoding in ("cp949", "utf-8", "utf-16")},
    )
    assert texts(tmp_path, encoding="cp949") == [text] * 3


def test_a_named_encoding_spares_a_utf8_file_whose_sample_is_ascii(tmp_path):
    docs = [A] * 3000 + ["Un café"] + [A] * 90_000
    assert texts(write(tmp_path, {"a.txt": "\n".join(docs)}), encoding="cp1252") == docs


def test_utf16_without_a_mark_fails_until_it_is_named(tmp_path):
    write(tmp_path, {"a.jsonl": jsonl(A, B).encode("utf-16-be")})
    with pytest.raises(DataError, match="--encoding utf-16-be"):
        texts(tmp_path)
    assert texts(tmp_path, encoding="utf-16") == texts(tmp_path, encoding="utf-16-be") == [A, B]


@pytest.mark.parametrize(
    ("record", "status"),
    [
        (B.encode("cp949"), "GARBLED"),
        ("Un café au lait".encode("cp1252"), "GARBLED"),
        ("It’s early".encode("cp1252"), "GARBLED"),
        ("Il va à la gare".encode("cp1252"), "GARBLED"),
        (A.encode() * 1000 + B.encode("cp949") * 5, "GARBLED"),
        (A.encode() * 1000 + "It’s early".encode("cp1252"), "REPAIRED"),
        (B.encode() + "It’s early".encode("cp1252"), "REPAIRED"),
        (b"A cut character " + B.encode()[:2], "REPAIRED"),
        (b"A stray \x92 byte", "REPAIRED"),
        ("A mark \ufffd from before".encode(), "OK"),
    ],
    ids=range(10),
)
def test_what_damage_looks_like(record, status):
    mended, found = repair(record)
    assert (mended, found.name) == (record.decode(errors="replace").encode(), status)


@pytest.mark.parametrize(("count", "is_refused"), [(5, False), (40, False), (60, True)])
def test_another_encoding_is_judged_by_the_count_in_the_whole_file(tmp_path, count, is_refused):
    docs = [A] * 4000 + [B] * count + [A] * 1000
    write(tmp_path, {"a.txt": "\n".join(docs).encode("cp949")})
    if is_refused:
        with pytest.raises(
            DataError, match=r"a.txt: 60 of 5,060 records, first at line 4001, .*--encoding cp949"
        ):
            judge_encodings(tmp_path)
    else:
        assert sum(record.status == "garbled" for record in judge_encodings(tmp_path)) == count
    assert [record.text for record in judge_encodings(tmp_path, encoding="cp949")] == docs


def test_a_thousand_garbled_records_are_too_many_for_any_file():
    refuse_other_encoding("a.txt", "text", records=10**9, garbled=999, first_row=0)
    with pytest.raises(DataError, match="--encoding"):
        refuse_other_encoding("a.txt", "text", records=10**9, garbled=1000, first_row=0)


def test_a_table_in_another_encoding_is_not_offered_the_flag(tmp_path):
    write(tmp_path, {"a.parquet": parquet({"text": [A.encode()] * 99 + [B.encode("cp949")] * 9})})
    with pytest.raises(DataError, match=r"9 of 108 records, first at row 99, .*--text-column") as caught:
        judge_encodings(tmp_path)
    assert "--encoding" not in str(caught.value)


def test_field_names_in_another_encoding_get_the_right_advice(tmp_path):
    write(tmp_path, {"a.csv": ("제목,본문\n" + "a,b\n" * 9).encode("cp949")})
    with pytest.raises(DataError, match="--encoding cp949"):
        plan(tmp_path, text_column=["본문"])
    assert texts(tmp_path, text_column=["본문"], encoding="cp949") == ["b"] * 9
