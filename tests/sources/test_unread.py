"""Files that are not read: a question where they hold a real part of the source, and none elsewhere."""

import pytest

from corpusmill import build
from corpusmill.errors import DataError, SettingsError
from support.building import built, settings_in
from support.raw import archive
from support.reading import advice, excluded_by, jsonl, listing, parquet, texts, write

A, B = "The tide came in early.", "버스가 늦게 왔다."


def test_an_archive_that_cannot_be_looked_into_is_judged_by_its_name(tmp_path):
    advice(write(tmp_path, {"a.jsonl": jsonl(A), "b.7z": b"7z\xbc\xaf\x27\x1c"}), "b.7z")
    assert texts(write(tmp_path, {"b/1.jsonl": jsonl(B)})) == [A, B]


@pytest.mark.parametrize(
    "names",
    [
        "a.raw",
        "part-00000",
        "a.jsonl.1",
        "b.jsonl.lz4",
        "b.jsonl.part",
        "b.xlsx",
        "sub/[b].xml",
        "1.rst 2.rst 3.rst 4.rst",
        " ".join(f"{n}.pdf" for n in range(30)),
    ],
    ids=range(9),
)
def test_other_files_that_may_hold_a_real_part_are_asked_about(tmp_path, names):
    write(tmp_path, {"a.jsonl": jsonl(A)} | dict.fromkeys(names.split(), jsonl(B)))
    assert texts(tmp_path, **advice(tmp_path, "a real part of the data")) == [A]
    assert sorted(texts(tmp_path, include=["a.jsonl", *names.split()])) == [A] + [B] * len(names.split())


def test_markdown_is_asked_about_where_it_is_more_than_a_few_pages(tmp_path):
    write(tmp_path, {"a.jsonl": jsonl(A * 9), "1.md": A, "2.md": A, "3.md": A})
    assert texts(tmp_path) == [A * 9]
    advice(write(tmp_path, {"4.md": A}), r"1.md, 2.md, 3.md and 1 more \(Markdown")


@pytest.mark.parametrize("single", [False, True])
def test_an_ordinary_download_is_built_without_a_question(tmp_path, single):
    clutter = (
        "README.md .gitattributes LICENSE Makefile set.py run.sh plot.R logo.png paper.pdf index.html SHA256SUMS "
        "download.log CITATION.bib tokenizer.json data/train.parquet.sha1 data/train.xlsx data/test.raw "
        "crawl.log.1 crawl.log.2.gz job.err sitemap.xml events.out.tfevents.17.host photo.jfif font.eot"
    )
    files = dict.fromkeys(clutter.split(), '{"a": ["x"]}' + " " * 9000) | {
        "data/train.parquet": parquet({"text": [A]})
    }
    write(tmp_path / "in", files | archive("images.zip", {"1.jpg": "x" * 9000, "README.txt": "x" * 9000}))
    (source,) = build(settings_in(tmp_path, single=single)).sources
    assert (source.error, source.documents) == (None, 1)


@pytest.mark.parametrize(
    ("files", "failed"),
    [
        ({"b.7z": jsonl(B)}, "in"),
        ({"t/b.rar": jsonl(B)}, "t"),
        ({"b.raw": jsonl(B)}, "in"),
        ({"part-00000": jsonl(B)}, "in"),
    ],
    ids=range(4),
)
def test_a_folder_or_the_top_of_the_input_with_only_such_files_fails_alone(tmp_path, files, failed):
    write(tmp_path / "in", {"s/a.jsonl": jsonl(A)} | files)
    errors = {source.source: source.error for source in build(settings_in(tmp_path)).sources}
    assert errors.keys() == {"s", failed} and errors["s"] is None
    assert f"not read: {next(iter(files)).removeprefix('t/')} (" in errors[failed]
    assert ("skip = true" in errors[failed]) == (failed == "t")
    options = excluded_by(errors[failed]) if failed == "in" else {"sources": {"t": {"skip": True}}}
    summary = build(settings_in(tmp_path, **options))
    assert [(source.source, source.error) for source in summary.sources] == [("s", None)]


def test_an_archive_of_validation_data_is_asked_about_only_if_that_is_wanted(tmp_path):
    write(tmp_path / "in", {"train.jsonl": jsonl(A), "validation.7z": jsonl(B)})
    assert build(settings_in(tmp_path)).sources[0].documents == 1
    assert "not read: validation.7z" in build(settings_in(tmp_path, split="given")).sources[0].error


def test_an_archive_beside_the_source_that_it_was_unpacked_to_is_no_source(tmp_path):
    write(tmp_path / "in", {"s/a.jsonl": jsonl(A)} | archive("s.zip", {"s/a.jsonl": jsonl(A)}))
    summary = build(settings_in(tmp_path))
    assert [(source.source, source.error) for source in summary.sources] == [("s", None)]
    assert not summary.warnings


def test_a_single_book_in_another_format_is_asked_about(tmp_path):
    write(tmp_path, {"a.txt": A, "b.epub": "x" * 200_000})
    assert texts(tmp_path, **advice(tmp_path, "b.epub")) == [A]


@pytest.mark.parametrize("name", ["test.7z", "test.raw"])
def test_a_benchmark_with_items_that_are_not_read_stops_the_run_however_few_they_are(tmp_path, name):
    item = "Which stone of a water mill turns, and which one lies still beneath it all day long?"
    write(tmp_path / "in", {"s/a.jsonl": jsonl(A, item)})
    exam = write(
        tmp_path / "exam", {"train.jsonl": jsonl(B * 900), "logo.png": "x" * 9000, name: jsonl(item)}
    )
    with pytest.raises(SettingsError, match=f"items may lie in {name}.*Unpack or convert.*one by one"):
        built(tmp_path, decontaminate=exam)
    given = [exam / "train.jsonl", exam / name]
    assert built(tmp_path, decontaminate=given).dropped["contaminated"] == 1


def test_the_advice_for_many_folders_names_the_first_files(tmp_path):
    pages = {f"{n:02}/{name}.rst": A for n in range(12) for name in "ab"}
    write(tmp_path, {"a.jsonl": jsonl(A), ".draft.rst": A} | pages)
    with pytest.raises(DataError, match=r"04/b.rst and the like for 14 more"):
        listing(tmp_path)
