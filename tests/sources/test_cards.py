import json
import re
import shlex
from pathlib import Path

import pytest

from corpusmill.errors import DataError
from corpusmill.sources.find import find_sources
from support.reading import jsonl, listing, write

FILES = "a.jsonl b.jsonl data/1.jsonl data/deep/2.jsonl ko/a.jsonl ko/test.jsonl no/train.jsonl"


def download(folder, configs, files=FILES):
    card = f"---\nlicense: mit\nconfigs: {json.dumps(configs)}\n---\n# About\n"
    return write(folder, {"README.md": card} | {name: jsonl(name) for name in files.split()})


def config(name="default", files=None, **fields):
    if isinstance(files, dict):
        files = [{"split": split, "path": path} for split, path in files.items()]
    return {"config_name": name, **({"data_files": files} if files else {}), **fields}


def paths(folder, **options):
    return " ".join(file.path for file in listing(folder, **options).files)


DECLARED = [
    ([config(files="*.jsonl")], "a.jsonl b.jsonl"),
    ([config("only", ["./b.jsonl", "data/*"])], "b.jsonl data/1.jsonl"),
    ([config(files="data/**")], "data/1.jsonl data/deep/2.jsonl"),
    ([config(files="**/[a2].jsonl")], "a.jsonl data/deep/2.jsonl ko/a.jsonl"),
    ([config(files={"test": "a.jsonl", "train": ["ko/*"]})], "ko/a.jsonl ko/test.jsonl"),
    ([config(files="a*", data_dir="ko")], "ko/a.jsonl"),
    ([config("x", "a.jsonl"), config(files="b.jsonl")], "b.jsonl"),
    ([config("x", "a.jsonl"), config("no", data_dir="no", default=True)], "no/train.jsonl"),
]


@pytest.mark.parametrize(
    ("configs", "read"),
    [
        *DECLARED,
        ([config(data_dir="ko")], "ko/a.jsonl"),
        ([config(files={"train_sft": "a.jsonl", "test_sft": "b.jsonl"})], "a.jsonl"),
        ([config(files={"en": "a.jsonl", "ko": "ko/a*", "test": "b.jsonl"})], "a.jsonl ko/a.jsonl"),
        ([config(files={"test": "b.jsonl"})], "b.jsonl"),
        # Only one config was downloaded.
        ([config(files="all/*"), config("en", "en/*"), config("x", "data/*")], "data/1.jsonl"),
    ],
)
def test_the_card_says_what_is_read_and_makes_one_source(tmp_path, configs, read):
    assert paths(download(tmp_path / "in", configs)) == read
    assert [source.name for source in find_sources(str(tmp_path / "in"), single=False, ignore=[])] == ["in"]
    assert paths(tmp_path) == " ".join(f"in/{path}" for path in read.split())


def test_the_datasets_library_reads_the_same_files(tmp_path):
    from datasets.load import LocalDatasetModuleFactory

    for number, (configs, read) in enumerate(DECLARED):
        folder = download(tmp_path / str(number), configs)
        theirs = LocalDatasetModuleFactory(str(folder)).get_module().builder_configs_parameters
        (default,) = (found for found in theirs.builder_configs if found.name == theirs.default_config_name)
        default._resolve_data_files(str(folder), None)
        assert (
            sorted(str(Path(path).relative_to(folder)) for path in default.data_files["train"])
            == read.split()
        )


def test_a_config_without_patterns_trains_on_no_test_file_of_another_name(tmp_path):
    assert paths(download(tmp_path, [config()], "mnli.train.jsonl xnli.test.jsonl")) == "mnli.train.jsonl"


def test_only_an_archive_that_the_card_trains_on_is_asked_about(tmp_path):
    assert paths(download(tmp_path, [config(files="data/*")], "data/1.jsonl raw.zip")) == "data/1.jsonl"
    with pytest.raises(DataError, match=r"data/2.zip: the ZIP file is truncated or corrupt"):
        listing(write(tmp_path, {"data/2.zip": "x" * 99}))


def test_the_terminal_says_what_is_left_out_or_missing(tmp_path):
    splits = {"train": ["a.jsonl", "gone.jsonl"], "test": "b.jsonl"}
    found = listing(download(tmp_path, [config(files=splits), config("small", "data/**")]))
    assert "config default, split train is read. Its other configs are not: small." in found.notes[0]
    assert "test or validation data: b.jsonl" in found.notes[1]
    assert "not here: gone.jsonl" in found.warnings[0]
    assert re.search(
        r"not read: 5, .*data/1.jsonl.*another config.*ko/a.jsonl.*does not name", found.warnings[1]
    )


@pytest.mark.parametrize("above", ["", "sets/one", "set [1]"])
def test_without_a_default_each_offered_flag_reads_just_that_config(tmp_path, above):
    configs = [config("top", "a.jsonl"), config("flat", "data/*"), config("ko", data_dir="ko")]
    download(tmp_path / above, configs)
    with pytest.raises(DataError, match=r"README.md: .*no single default \(flat, ko, top\)") as asked:
        listing(tmp_path)
    offers = re.findall(r"for \w+, (--include [^;]*)", str(asked.value))
    for offer, read in zip(offers, ["a.jsonl", "data/1.jsonl", "ko/a.jsonl"], strict=True):
        words, options = shlex.split(offer), {}
        for flag, glob in zip(words[::2], words[1::2], strict=True):
            options.setdefault(flag.removeprefix("--"), []).append(glob)
        assert paths(tmp_path, **options) == f"{above}/{read}".lstrip("/")


def test_a_card_as_people_write_it(tmp_path):
    card = "\ufeff---\r\nconfigs:\r\n- config_name: no\r\n  default: true\r\n  data_dir: no\r\n"
    card += "- config_name: 2020\r\n  data_files: a.jsonl\r\n---\r\nText\r\n---\r\n"
    assert paths(write(download(tmp_path, []), {"README.md": card})) == "no/train.jsonl"
    write(tmp_path, {".huggingface.yaml": "configs:\n- config_name: x\n  data_files: b.jsonl\n"})
    assert paths(tmp_path) == "b.jsonl"


def test_a_card_that_says_nothing_of_these_files_leaves_the_choice_to_names(tmp_path):
    assert paths(download(tmp_path, ["en", "ko"], "a.jsonl test.jsonl")) == "a.jsonl"
    assert paths(download(tmp_path, [config(files="*.parquet")], "")) == "a.jsonl"
    assert "names none of the files" in listing(tmp_path).warnings[0]


@pytest.mark.parametrize(
    "configs", ["[{config_name: a", "[{data_files: a}]", "[{config_name: a, data_files: a**}]"]
)
def test_a_damaged_card_fails_with_a_way_out(tmp_path, configs):
    write(tmp_path, {"README.md": f"---\nconfigs: {configs}\n---\n", "a.jsonl": jsonl("a")})
    with pytest.raises(DataError, match=r"README.md: .*configs cannot be read.*--include"):
        listing(tmp_path)
    assert paths(tmp_path, include=["*.jsonl"]) == "a.jsonl"
