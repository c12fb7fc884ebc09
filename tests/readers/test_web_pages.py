"""WARC, WET and HTML files."""

import gzip
import re
import sys

import psutil
import pytest

from corpusmill.cli import main
from corpusmill.errors import DataError, SettingsError
from support.building import built
from support.raw import page, response, warc_record
from support.reading import advice, jsonl, judge_encodings, listing, outcomes, plan, texts, write

A, B = "The tide came in early.", "똠방각하는 버스가 늦게 왔다고 말했다."
RECORDS = [
    warc_record("warcinfo", "software: none"),
    warc_record("request", "GET / HTTP/1.1\r\n\r\n"),
    response(page(A), "https://a.example/"),
    response(page("Gone"), status="404 Not Found"),
    response(b"\x89PNG", headers="Content-Type: image/png"),
    response(
        page(B).encode("cp949"), "<https://b.example/>", headers="content-type: TEXT/HTML; charset=EUC-KR"
    ),
    response(
        gzip.compress(page(A * 2).encode()), headers="Content-Type: text/html\r\nContent-Encoding: gzip"
    ),
    response("<html></html>"),
]
WARC = b"".join(RECORDS)
WET = (
    RECORDS[0]
    + warc_record("conversion", f"Home\n{A}\n")
    + warc_record("conversion", B, "https://b.example/")
)


@pytest.mark.parametrize("chunk_mb", [16, 0.0001])
@pytest.mark.parametrize(
    "files",
    [
        {"a.warc": WARC},
        {"A.WARC.GZ": b"".join(map(gzip.compress, RECORDS))},
        {"a.txt.gz": gzip.compress(WARC)},
    ],
    ids=range(3),
)
def test_a_warc_file_gives_the_main_content_of_its_pages(tmp_path, files, chunk_mb):
    assert outcomes(write(tmp_path, files), chunk_mb=chunk_mb) == [
        (A, "ok", 0),
        ("", "not_html", 1),
        ("", "not_html", 2),
        (B, "ok", 3),
        (A * 2, "ok", 4),
        ("", "empty", 5),
    ]


def test_a_faulty_response_costs_only_itself(tmp_path):
    broken = response(page(A), headers="Content-Type: text/html\r\nContent-Encoding: gzip")
    garbled = response(page(B).encode("cp949"), headers="Content-Type: text/html; charset=utf-8")
    cut = response(f"<p>{B}".encode()[:-2], headers="Content-Type: text/html; charset=utf-8")
    assert outcomes(write(tmp_path, {"a.warc": broken + garbled + cut})) == [
        ("", "malformed", 0),
        ("", "malformed", 1),
        (B[:-2] + "\ufffd", "repaired", 2),
    ]


def test_a_wet_file_is_read_unless_its_warc_file_is(tmp_path):
    write(tmp_path, {"wet/a.warc.wet.gz": gzip.compress(WET)})
    assert texts(tmp_path) == [f"Home\n{A}", B]
    write(tmp_path, {"warc/a.warc": response(page(A))})
    assert texts(tmp_path) == [A]
    assert texts(tmp_path, exclude=["*.warc"]) == [f"Home\n{A}", B]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_cut_within_a_record_fails(tmp_path, pack):
    last = pack(RECORDS[2])
    for kept in range(1, len(last) - 4, 7):
        write(tmp_path, {"a.warc": pack(RECORDS[2]) + last[:kept]})
        with pytest.raises(DataError, match=r"a.warc: the \w+ file is truncated or corrupt \(.+\). Download"):
            texts(tmp_path)


def test_a_run_counts_what_is_no_page_and_filters_by_url_and_date(tmp_path, capsys):
    write(tmp_path / "in", {"s/a.warc": WARC, "s/b.wet": WET})
    source = built(tmp_path, where="url LIKE 'https://b.%' AND date >= '2024-05'")
    dropped = {reason: count for reason, count in source.dropped.items() if count}
    assert (source.documents, dropped) == (2, {"empty": 1, "not_html": 2, "where": 3})
    assert main(["show", str(tmp_path / "out/s.dropped.parquet"), "--reason", "where"]) == 0
    assert A * 2 in capsys.readouterr().out
    assert built(tmp_path, limit=4, output=tmp_path / "trial").documents == 2


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (page(B).encode(), {}),
        (page(B, '<meta charset="windows-1252">').encode("utf-8-sig"), {}),
        (page(B).encode("utf-16"), {}),
        (page(B, '<meta charset="euc-kr">').encode("cp949"), {}),
        (page(B, '<meta charset="utf-8">').encode("cp949"), {"encoding": "cp949"}),
    ],
    ids=range(5),
)
def test_an_html_file_is_a_document_in_any_encoding(tmp_path, content, options):
    assert texts(write(tmp_path, {"a.HTM": content, "test.html": page(A), "z.html": page(A)}), **options) == [
        B,
        A,
        A,
    ]


def test_html_in_an_encoding_that_it_does_not_declare_is_asked_about(tmp_path):
    write(tmp_path, {"a.html": page(B, '<meta charset="utf-8">').encode("cp949")})
    with pytest.raises(DataError, match="--encoding cp949"):
        judge_encodings(tmp_path)


def test_html_beside_other_data_is_read_only_as_the_larger_part(tmp_path):
    write(tmp_path, {"a.txt": B * 9, "a.html": page(B * 99), "index.html": page(A * 99)})
    assert texts(tmp_path) == [B * 9] and "index.html (HTML beside" in listing(tmp_path).warnings[0]
    write(tmp_path, {f"{n}.html": page(A) for n in range(3)})
    assert texts(tmp_path) == [A, A, A, B * 9, A * 99]
    write(tmp_path, {"b.jsonl": jsonl(B * 99)})
    assert texts(tmp_path, **advice(tmp_path, "HTML beside other data")) == [B * 9, B * 99]


def test_an_empty_html_file_alone_is_an_empty_page(tmp_path):
    assert outcomes(write(tmp_path, {"a.html": ""})) == [("", "empty", 0)]


def test_a_dead_extractor_names_the_file_and_is_replaced(tmp_path):
    assert texts(write(tmp_path, {"a.html": page(A)})) == [A]
    extractors = [its for its in psutil.Process().children() if "corpusmill.children" in its.cmdline()]
    for extractor in extractors:
        extractor.kill()
    for _ in extractors:
        with pytest.raises(DataError, match=r"a.html: resiliparse failed .* status -9.*--exclude"):
            texts(tmp_path)
    assert extractors and texts(tmp_path) == [A]


def test_web_pages_need_the_web_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "resiliparse", None)
    with pytest.raises(SettingsError, match=r"a.warc: .*pip install '\.\[web\]'"):
        plan(write(tmp_path, {"a.warc": WARC}))


def test_a_particle_between_links_stays(tmp_path):
    (tmp_path / "a.html").write_text("<p><a>서울</a>은 <a>한국</a>의 수도이다.</p>")
    assert texts(tmp_path / "a.html") == ["서울은 한국의 수도이다."]


def test_real_pages_are_what_resiliparse_finds(shared):
    from fastwarc.warc import ArchiveIterator, WarcRecordType
    from resiliparse.extract.html2text import extract_plain_text
    from resiliparse.parse.encoding import bytes_to_str, detect_encoding

    with (shared / "web/pages.warc").open("rb") as stream:
        bodies = [record.reader.read() for record in ArchiveIterator(stream, WarcRecordType.response)]
    expected = [
        extract_plain_text(bytes_to_str(body, detect_encoding(body)), main_content=True) for body in bodies
    ]
    found = texts(shared / "web/pages.warc")
    assert len(found) == 16 and sum(map(str.__eq__, found, expected)) > 8
    for ours, theirs in zip(found, expected, strict=True):  # Ours also has the lone letters that it loses.
        rest = iter(ours)
        assert all(character in rest for character in theirs if not character.isspace())
        assert re.sub(r"[\s\u0800-\uffff]", "", ours) == re.sub(r"[\s\u0800-\uffff]", "", theirs)
    (wet,), (warc,) = texts(shared / "web/one_page.warc.wet.gz"), texts(shared / "web/one_page.warc.gz")
    assert wet.startswith("Escopete - Biquipedia") and "Ir al contenido" not in warc and "Escopete" in warc
