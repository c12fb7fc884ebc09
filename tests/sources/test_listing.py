import os
import unicodedata

import pytest

from corpusmill.errors import DataError
from support.reading import arrow, jsonl, listing, parquet, plan, saved_dataset, texts, write


def paths(folder, **options):
    return [file.path for file in listing(folder, **options).files]


def touch(folder, names):
    return write(folder, {name: jsonl(name) for name in names.split()})


def test_files_are_sorted_as_paths_with_json_after_jsonl(tmp_path):
    touch(tmp_path, "a.json a-b/1.jsonl a/2.jsonl a.jsonl B.jsonl z.jsonl 10.jsonl 9.jsonl")
    assert paths(tmp_path) == [
        "10.jsonl",
        "9.jsonl",
        "B.jsonl",
        "a/2.jsonl",
        "a-b/1.jsonl",
        "a.jsonl",
        "z.jsonl",
        "a.json",
    ]


def test_every_file_left_out_is_listed_with_its_reason(tmp_path):
    touch(
        tmp_path, "a.jsonl .git/x.json .git/y.json .cache/x.json .ipynb_checkpoints/a.jsonl __MACOSX/a.jsonl"
    )
    touch(tmp_path, "._a.jsonl _SUCCESS a.jsonl.crc README.md LICENSE.txt dataset_infos.json a.png test.7z")
    touch(tmp_path, "Makefile out/x.jsonl")
    os.mkfifo(tmp_path / "pipe")
    result = listing(tmp_path, ignore=[tmp_path / "out"])
    assert [file.path for file in result.files] == ["a.jsonl"]
    assert dict(result.left_out) == {
        **dict.fromkeys([".git/", ".cache/", ".ipynb_checkpoints/", "__MACOSX/"], "a hidden or tool folder"),
        **dict.fromkeys(["._a.jsonl", "_SUCCESS", "a.jsonl.crc"], "a hidden or tool file"),
        **dict.fromkeys(["README.md", "LICENSE.txt", "dataset_infos.json"], "a description, not data"),
        "a.png": "not a known data format; --include reads it",
        "test.7z": "a 7-Zip or RAR archive; unpack it to have it read",
        "Makefile": "it has no suffix; --include reads it",
        "pipe": "not a regular file",
        "out/": "the output, the cache or a benchmark",
    }


@pytest.mark.parametrize("meta", ['{"name": "news"}', '{\n  "rows": 2,\n  "by": {"text": "me"}\n}', "[1, 2]"])
def test_a_json_file_without_a_text_field_is_left_out(tmp_path, meta):
    write(tmp_path, {"a.jsonl": jsonl("a"), "meta.json": meta})
    assert texts(tmp_path) == ["a"]
    assert plan(tmp_path).left_out == [("meta.json", "it holds no text field")]


def test_markdown_is_data_among_text_files_or_as_the_larger_part(tmp_path):
    write(tmp_path, {"a.md": "x" * 50, "b.txt": "x" * 99, "meta.json": "{}", "README.md": "x" * 999})
    assert paths(tmp_path) == ["a.md", "b.txt", "meta.json"]
    assert paths(tmp_path, format="tsv") == ["b.txt", "meta.json"]
    smaller = listing(write(tmp_path, {"links.csv": "text\nx\n"}))
    assert [file.path for file in smaller.files] == ["b.txt", "links.csv", "meta.json"]
    assert "files not read: 1, such as a.md (Markdown" in smaller.warnings[0]
    larger = listing(write(tmp_path, {"c.md": "x" * 99}))
    assert [file.path for file in larger.files] == ["a.md", "b.txt", "c.md", "links.csv", "meta.json"]
    assert "Markdown files are read" in larger.notes[0] and not larger.warnings


@pytest.mark.parametrize(
    "name",
    ["b.raw", "b.7z", "part-0", "Notice.txt", "authors.md", ".b.jsonl", ".old/b.jsonl", "saved/b.jsonl"],
)
def test_a_small_file_that_may_hold_text_is_left_out_with_a_warning_that_exclude_silences(tmp_path, name):
    write(touch(tmp_path, f"a.jsonl {name}"), saved_dataset("saved", x=["x" * 9000]))
    shown = name.replace(".old/b.jsonl", ".old/")
    (warning,) = listing(tmp_path).warnings
    assert warning.startswith(f"files not read: 1, such as {shown} (")
    assert not listing(tmp_path, exclude=[shown]).warnings


def test_descriptions_and_tools_files_get_no_question_unless_they_are_large(tmp_path):
    touch(
        tmp_path, "a.jsonl README.md NOTICE.txt LICENSE .git/x.txt .vscode/settings.json ._a.jsonl _SUCCESS"
    )
    assert not listing(tmp_path).warnings
    with pytest.raises(DataError, match=r"not read: readme_all.txt"):
        listing(write(tmp_path, {"readme_all.txt": "x" * 2**21}))


def test_the_warning_names_every_reason(tmp_path):
    os.mkfifo(touch(tmp_path, "1.png 2.png 3.png 4.png z.7z") / "pipe")
    (warning,) = listing(write(tmp_path, {"a.jsonl": jsonl("a" * 9000)})).warnings
    assert all(part in warning for part in ("not read: 6", "3.png and 1 more", "z.7z", "pipe"))


def test_with_a_format_unknown_suffixes_count_where_no_file_has_a_known_one(tmp_path):
    touch(tmp_path, "a.dat wiki_00 README.md logo.png get.py test.7z")
    assert paths(tmp_path, format="jsonl") == ["a.dat", "wiki_00"]
    assert listing(tmp_path, format="jsonl").notes == ["Read because of --format: a.dat."]
    assert paths(write(tmp_path, {"c.txt": jsonl("c" * 9000)}), format="jsonl") == ["c.txt"]


@pytest.mark.parametrize(
    ("names", "warning"),
    [
        (
            "t-00000-of-00004.jsonl t-00002-of-00004.jsonl",
            "2 of the 4 like t-00000-of-00004.jsonl, first number 1",
        ),
        (
            "d/t-00000-of-00002-9a7e11b0.jsonl",
            "1 of the 2 like d/t-00000-of-00002-9a7e11b0.jsonl, first number 1",
        ),
        ("t-1-of-3.jsonl t-3-of-3.jsonl", "1 of the 3 like t-1-of-3.jsonl, first number 2"),
        ("part-8.jsonl part-11.jsonl.gz", "2 of the 4 like part-8.jsonl, first number 9"),
        (
            "t-1-of-2.jsonl t-2-of-2.jsonl u-0-of-1.jsonl part-3.jsonl part-4.jsonl 2019.jsonl 2021.jsonl",
            None,
        ),
        ("train-0-of-1.jsonl test-0-of-2.jsonl", None),
    ],
)
def test_missing_shards_are_named(tmp_path, names, warning):
    expected = [f"shards missing: {warning}. The download may be incomplete."] if warning else []
    assert listing(touch(tmp_path, names)).warnings == expected


def test_a_shard_that_is_excluded_is_not_missing(tmp_path):
    assert not listing(touch(tmp_path, "t-0-of-2.jsonl t-1-of-2.jsonl"), exclude=["t-1*"]).warnings


def test_a_glob_that_starts_with_the_sources_location_matches_only_from_there(tmp_path):
    touch(tmp_path, "s/a.jsonl s/b/a.jsonl t/a.jsonl")
    assert paths(tmp_path / "s", exclude=[f"{tmp_path}/s/a.jsonl"]) == ["b/a.jsonl"]
    assert paths(tmp_path / "t", exclude=[f"{tmp_path}/s/*.jsonl"]) == ["a.jsonl"]
    assert paths(tmp_path / "s", include=[f"{tmp_path}/s/b/"]) == ["b/a.jsonl"]


def test_a_meta_json_with_text_is_read(tmp_path):
    assert texts(write(tmp_path, {"a.jsonl": jsonl("a"), "meta.json": jsonl("b")})) == ["a", "b"]


@pytest.mark.parametrize(
    ("options", "read"),
    [
        ({"include": ["test.jsonl"]}, "test.jsonl"),
        ({"include": [".hidden/*", "README.md", "*.log"]}, ".hidden/a.jsonl README.md x.log"),
        ({"include": ["**/t*.jsonl"]}, "test.jsonl train.jsonl"),
        ({"include": ["b[1].jsonl"]}, "sub/b[1].jsonl"),
        ({"include": ["*.jsonl"], "exclude": [".*", "sub"]}, "test.jsonl train.jsonl"),
        ({"exclude": ["sub/"]}, "train.jsonl"),
        ({"exclude": ["train*"]}, "sub/b[1].jsonl"),
    ],
)
def test_globs_override_the_rules(tmp_path, options, read):
    touch(tmp_path, "train.jsonl test.jsonl .hidden/a.jsonl README.md x.log sub/b[1].jsonl")
    assert paths(tmp_path, **options) == read.split()


def test_any_name_is_read(tmp_path):
    names = ["A.JSONL", "b [1] (copy).NdJson", "한글.jsonl", unicodedata.normalize("NFD", "자료/글.jsonl")]
    names.append(os.fsdecode(b"\xc7\xd1.jsonl"))
    write(tmp_path, {name: jsonl(str(number)) for number, name in enumerate(names)})
    assert texts(tmp_path) == ["0", "1", "3", "2", "4"]
    assert texts(tmp_path, include=["자료/*"]) == ["3"]


def test_links_are_followed_and_a_loop_is_named(tmp_path):
    touch(tmp_path, "file.jsonl folder/1.jsonl source/own.jsonl")
    for name, target in {"a.jsonl": "../file.jsonl", "b": "../folder", "up": "..", "self": "self"}.items():
        (tmp_path / "source" / name).symlink_to(target)
    with pytest.raises(DataError, match=r"self \(a link that is broken"):
        listing(tmp_path / "source")
    (tmp_path / "source/self").unlink()
    assert texts(tmp_path / "source") == ["file.jsonl", "folder/1.jsonl", "source/own.jsonl"]
    assert listing(tmp_path / "source").left_out == [
        ("up/", f"a link that makes a loop, back to {tmp_path}"),
    ]


def test_a_broken_link_to_data_fails(tmp_path):
    (touch(tmp_path, "a.jsonl") / "b.jsonl").symlink_to("gone")
    with pytest.raises(DataError, match=r"b.jsonl: .*broken.*--exclude"):
        listing(tmp_path)
    assert paths(tmp_path, exclude=["b.jsonl"]) == ["a.jsonl"]


def test_mixed_folders_and_spark_folders(tmp_path):
    write(tmp_path, {"a.jsonl": jsonl("a"), "data.parquet/part-0.snappy.parquet": parquet({"text": ["b"]})})
    assert texts(touch(tmp_path, "data.parquet/_SUCCESS")) == ["a", "b"]


def test_a_saved_dataset_gives_its_listed_files_in_order_at_any_depth(tmp_path):
    write(tmp_path, saved_dataset("x/y", z=["first"], a=["second"]))
    write(tmp_path, dict.fromkeys(["x/y/stale.arrow", "x/y/cache-1f.arrow"], arrow({"text": ["old"]})))
    assert texts(tmp_path) == texts(tmp_path, include=["*.arrow"]) == ["first", "second"]
    assert dict(listing(tmp_path).left_out)["x/y/stale.arrow"] == "not listed in state.json"


def test_a_dataset_dict_gives_train_unless_asked(tmp_path):
    write(tmp_path, saved_dataset("train", a=["a"]) | saved_dataset("other", a=["b"]))
    write(tmp_path, {"dataset_dict.json": '{"splits": ["train", "other"]}'})
    assert texts(tmp_path) == ["a"]
    assert texts(tmp_path, include=["other/*"]) == ["b"]


def test_a_missing_shard_or_a_damaged_state_fails(tmp_path):
    (write(tmp_path, saved_dataset("", a=["a"], b=["b"])) / "b.arrow").unlink()
    with pytest.raises(DataError, match=r"b.arrow: the file is missing"):
        listing(tmp_path)
    with pytest.raises(DataError, match=r"state.json: it is damaged"):
        listing(write(tmp_path, {"state.json": '{"_data_fi'}))


def test_our_outputs_are_never_data(tmp_path):
    touch(
        tmp_path, "a.jsonl summary.json a.manifest.json a_train.index.parquet a.dropped.parquet a_train.bin"
    )
    assert paths(tmp_path, ignore=[tmp_path]) == ["a.jsonl"]
    assert paths(tmp_path, ignore=[tmp_path], include=["*.json*", "*.parquet"]) == ["a.jsonl"]
