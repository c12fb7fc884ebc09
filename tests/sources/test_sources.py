import subprocess
import sys

import pytest

from corpusmill.errors import DataError, SettingsError
from corpusmill.settings.model import ReadOptions
from corpusmill.sources.find import find_sources
from corpusmill.sources.listing import list_files
from support.reading import jsonl, plan, saved_dataset, texts, write

DOC = jsonl("a")


def found(path, single=False, ignore=(), **flags):
    """Each source's name, with its files."""
    options = ReadOptions(**flags)
    return {
        source.name: [file.path for file in list_files(source, options, ignore=ignore).files]
        for source in find_sources(str(path), single=single, ignore=ignore, options=options)
    }


def touch(folder, paths):
    return write(folder, dict.fromkeys(paths.split(), DOC))


@pytest.mark.parametrize(
    ("paths", "sources"),
    [
        ("b/1.jsonl a/x/2.jsonl c.txt", {"a": ["x/2.jsonl"], "b": ["1.jsonl"], "in": ["c.txt"]}),
        (
            "a/1.jsonl README.md NOTES.md meta.json logo.png Makefile .git/x.json __MACOSX/a/._1.jsonl",
            {"a": ["1.jsonl"]},
        ),
        ("a/1.jsonl pictures/x.png", {"a": ["1.jsonl"], "pictures": []}),
        ("train/1.jsonl test/1.jsonl", {"in": ["train/1.jsonl"]}),
        ("train/1.jsonl wiki/1.jsonl", {"train": ["1.jsonl"], "wiki": ["1.jsonl"]}),
        ("train.jsonl test.jsonl", {"in": ["train.jsonl"]}),
        ("part-00000 _SUCCESS", {"in": ["part-00000"]}),
        ("data/train-0.parquet data/test-0.parquet README.md .cache/x", {"in": ["data/train-0.parquet"]}),
        (
            "ko/train-0.parquet en/train-0.parquet README.md",
            {"en": ["train-0.parquet"], "ko": ["train-0.parquet"]},
        ),
        ("data/1.jsonl", {"data": ["1.jsonl"]}),
    ],
)
def test_sources_of_a_folder(tmp_path, paths, sources):
    assert list(found(touch(tmp_path / "in", paths)).items()) == list(sources.items())


def test_flags_can_make_a_source_of_files_directly_in_the_input(tmp_path):
    folder = touch(tmp_path / "in", "a.raw README.txt")
    with pytest.raises(SettingsError, match=r"no data files.*a.raw .*--include"):
        found(folder)
    assert found(folder, include=["*.raw"]) == found(folder, format="text") == {"in": ["a.raw"]}
    touch(folder, "b/1.raw b/2.txt")
    assert found(folder, include=["*.raw"]) == {"b": ["1.raw"], "in": ["a.raw"]}
    assert found(folder, include=["*.txt"]) == {"b": ["2.txt"]}


def test_single_makes_one_source(tmp_path):
    assert found(touch(tmp_path / "in", "a/1.txt b/2.txt"), single=True) == {"in": ["a/1.txt", "b/2.txt"]}


def test_a_file_is_a_source_named_without_its_suffixes(tmp_path):
    path = touch(tmp_path, "news.2019.JSONL.gz") / "news.2019.JSONL.gz"
    assert found(path) == {"news.2019": ["news.2019.JSONL.gz"]}
    assert texts(path) == ["a"]


def test_a_relative_input_is_named_after_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(touch(tmp_path / "books", "1.txt"))
    assert found(".") == {"books": ["1.txt"]}


def test_a_saved_dataset_is_one_source(tmp_path):
    write(tmp_path, saved_dataset("one", x=["a"]) | saved_dataset("dict/train", y=["b"]))
    write(
        tmp_path,
        saved_dataset("dict/extra", z=["c"]) | {"dict/dataset_dict.json": '{"splits": ["train", "extra"]}'},
    )
    assert found(tmp_path / "one") == {"one": ["x.arrow"]}
    assert found(tmp_path / "dict") == {"dict": ["train/y.arrow"]}


def test_a_hugging_face_cache_stands_for_its_current_snapshots(tmp_path):
    repository = tmp_path / "datasets--org--news"
    write(
        repository, {"refs/main": "new", "blobs/1f": jsonl("now"), "snapshots/old/train.jsonl": jsonl("then")}
    )
    (repository / "snapshots/new").mkdir()
    (repository / "snapshots/new/train.jsonl").symlink_to("../../blobs/1f")
    touch(tmp_path, "datasets--squad/snapshots/x/a.jsonl models--org--gpt/snapshots/y/vocab.json .locks/x")
    assert found(tmp_path) == {"org_news": ["train.jsonl"], "squad": ["a.jsonl"]}
    assert found(repository) == found(repository / "snapshots/new") == {"org_news": ["train.jsonl"]}
    assert texts(repository) == ["now"]


def test_blobs_and_models_of_a_cache_are_never_read(tmp_path):
    hub, snapshot = tmp_path / "home/hub", "datasets--org--set/snapshots/1"
    touch(hub, f"{snapshot}/a.txt datasets--org--set/blobs/1f blobs/ab/abab version.txt CACHEDIR.TAG")
    touch(hub, "models--org--gpt/snapshots/2/merges.txt models--org--gone/refs/main")
    touch(hub.parent, "xet/chunks/1.txt modules/a.txt datasets/set/train.arrow")
    for place in (hub.parent, hub, hub / "datasets--org--set/snapshots", hub / "datasets--org--set/blobs"):
        assert found(place) == {"org_set": ["a.txt"]}
    assert found(hub, single=True) == found(hub, single=True, include=["*"]) == {"hub": [f"{snapshot}/a.txt"]}
    assert found(hub.parent, single=True) == {"home": [f"hub/{snapshot}/a.txt"]}
    with pytest.raises(SettingsError, match=r"no data files.*part of the Hugging Face cache"):
        found(hub / "models--org--gpt")
    assert found(touch(tmp_path / "datasets--org--begun", "refs/main blobs/1f")) == {"org_begun": []}


def test_a_folder_named_blobs_outside_a_cache_is_a_source(tmp_path):
    assert found(touch(tmp_path, "blobs/1.txt hub/2.txt")) == {"blobs": ["1.txt"], "hub": ["2.txt"]}


@pytest.mark.parametrize("output", ["out", "build/tokens"])
def test_the_output_folder_is_no_source(tmp_path, output):
    touch(tmp_path, f"a/1.jsonl {output}/summary.json {output}/a_train.index.parquet")
    assert found(tmp_path, ignore=[tmp_path / output]) == {"a": ["1.jsonl"]}


def test_outputs_in_the_input_folder_are_no_source(tmp_path):
    touch(tmp_path, "a/1.jsonl summary.json a_train.index.parquet a.dropped.parquet a.csv.gz a_olmo/x.csv")
    write(
        tmp_path, {"a.manifest.json": '{"format_version": 1, "files": {"a.csv.gz": {}, "a_olmo/x.csv": {}}}'}
    )
    assert found(tmp_path, ignore=[tmp_path]) == {"a": ["1.jsonl"]}


def test_a_folder_without_data_fails_by_name(tmp_path):
    with pytest.raises(DataError, match=r"no data files. Left out: 2 like a.png .*--include"):
        plan(touch(tmp_path, "a.png b.png"))


def test_broken_and_looping_links_to_sources_fail_by_name(tmp_path):
    (tmp_path / "gone").symlink_to("nowhere")
    (tmp_path / "loop").symlink_to(".")
    gone, loop = find_sources(str(tmp_path), single=False, ignore=[])
    with pytest.raises(DataError, match=r"gone: .*broken link"):
        list_files(gone, ReadOptions(), ignore=[])
    with pytest.raises(DataError, match=r"loop: .*makes a loop"):
        list_files(loop, ReadOptions(), ignore=[])


def test_nothing_to_read_is_a_settings_error(tmp_path):
    with pytest.raises(SettingsError, match="missing: the input does not exist"):
        found(tmp_path / "missing")
    with pytest.raises(SettingsError, match="no data files or folders"):
        found(touch(tmp_path, "README.md"))
    with pytest.raises(SettingsError, match="this kind of URL cannot be read"):
        found("nosuchscheme://bucket/corpus")


def test_finding_and_listing_load_no_heavy_library(tmp_path):
    script = """
import sys
from corpusmill.sources.listing import ReadOptions, list_files
from corpusmill.sources.find import find_sources
(source,) = find_sources(sys.argv[1], single=False, ignore=[])
files = list_files(source, ReadOptions(), ignore=[]).files
print(len(files), {"pyarrow", "numba", "numpy", "fsspec", "yaml"} & {*sys.modules})
"""
    command = [sys.executable, "-c", script, touch(tmp_path, "a/1.jsonl")]
    assert subprocess.check_output(command, text=True) == "1 set()\n"
