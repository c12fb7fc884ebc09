"""A source's own fraction, and its own validation split."""

import json
import re

import pytest

from corpusmill import build
from corpusmill.settings.layers import load_settings
from support.building import EOS, built, contents, documents, pairs, prose, settings_in, write_jsonl
from support.inspecting import build_files, jsonl, write_files

TRAIN, VAL, TEST = jsonl("train"), jsonl("val"), jsonl("test")


def card(**splits):
    config = {"config_name": "default"}
    config |= (
        {"data_files": [{"split": name, "path": path} for name, path in splits.items()]} if splits else {}
    )
    return f"---\nconfigs: {json.dumps([config])}\n---\n".encode()


def sides(folder):
    return [documents(folder / f"out/s_{side}.bin") for side in ("train", "val")]


def encoded(*texts):
    return [[*pairs(text), EOS] for text in texts]


LAYOUTS = {
    "files": {"train.jsonl": TRAIN, "dev.jsonl": VAL, "test.jsonl": TEST, "eval.jsonl": TEST},
    "folders": {
        "train/a.jsonl": TRAIN,
        "valid/a.jsonl": VAL,
        "test/dev.jsonl": TEST,
        "valid/test.jsonl": TEST,
    },
    "shards": {
        "Test bank/x-train-00000-of-00001.jsonl": TRAIN,
        "Test bank/x-validation-00000-of-00001.jsonl": VAL,
        "Test bank/x-test-00000-of-00001.jsonl": TEST,
    },
    "card": {
        "README.md": card(train="dev.jsonl", validation="b.jsonl", test="val.jsonl"),
        "dev.jsonl": TRAIN,
        "b.jsonl": VAL,
        "val.jsonl": TEST,
    },
    "card without files": {"README.md": card(), "train.jsonl": TRAIN, "val.jsonl": VAL, "test.jsonl": TEST},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_given_split_is_validation_and_a_test_split_stays_out(tmp_path, layout):
    write_files(tmp_path / "in/s", LAYOUTS[layout])
    outcome = built(tmp_path, split="given", val_fraction=0.99)
    assert sides(tmp_path) == [encoded("train"), encoded("val")]
    assert sum(note.startswith("Validation is the source's own split") for note in outcome.notes) == 1
    assert not any("named like" in warning for warning in outcome.warnings)


def test_a_saved_dataset_dict_gives_its_validation_split(tmp_path):
    from datasets import Dataset, DatasetDict

    texts = {"train": "train", "Validation_matched": "val", "test": "test", "unsupervised": "other"}
    splits = {name: Dataset.from_dict({"text": [text]}) for name, text in texts.items()}
    DatasetDict(splits).save_to_disk(tmp_path / "in/s")
    built(tmp_path, split="given")
    assert sides(tmp_path) == [encoded("train"), encoded("val")]


def test_globs_choose_among_the_validation_files(tmp_path):
    write_files(tmp_path / "in/s", {"train.jsonl": TRAIN, "val.jsonl": VAL, "dev.jsonl": jsonl("dev")})
    for options in ({"exclude": "dev*"}, {"include": ["train*", "val*"]}):
        built(tmp_path, split="given", **options)
        assert sides(tmp_path) == [encoded("train"), encoded("val")]


def test_a_source_without_one_is_split_by_hash_and_says_so(tmp_path):
    write_jsonl(tmp_path / "in/s/train.jsonl", prose(50))
    write_jsonl(tmp_path / "in/s/test.jsonl", ["test"])
    built(tmp_path, val_fraction=0.3, output=tmp_path / "hashed")
    outcome = built(tmp_path, val_fraction=0.3, split="given")
    assert "It has no validation split of its own, so it is split by hash." in outcome.notes
    assert contents(tmp_path / "out") == contents(tmp_path / "hashed")


def test_deduplication_drops_the_copy_in_training(tmp_path):
    files = {"s/train.jsonl": jsonl("both", "train"), "s/validation.jsonl": jsonl("val", "both")}
    build_files(tmp_path, files, split="given", dedup=True)
    assert sides(tmp_path) == [encoded("train"), encoded("val", "both")]


def test_a_limit_counts_training_records_alone(tmp_path):
    files = {"s/train.jsonl": jsonl("a", "b", "c"), "s/validation.jsonl": jsonl("x", "y", "z")}
    build_files(tmp_path, files, split="given", limit=2)
    assert sides(tmp_path) == [encoded("a", "b"), encoded("x", "y", "z")]


def test_a_card_that_moves_a_file_across_is_followed(tmp_path):
    files = {"s/a.jsonl": jsonl("a"), "s/b.jsonl": jsonl("b"), "s/c.jsonl": jsonl("c")}
    build_files(tmp_path, files | {"s/README.md": card(train="[bc].jsonl", dev="a.jsonl")}, split="given")
    build_files(tmp_path, {"s/README.md": card(train="c.jsonl", dev="[ab].jsonl")}, split="given")
    assert sides(tmp_path) == [encoded("c"), encoded("a", "b")]


def test_the_advised_table_gives_that_source_alone_enough(tmp_path):
    for seed, name in enumerate(("few.v2", "none", "other")):
        write_jsonl(tmp_path / f"in/{name}/a.jsonl", prose(300, seed))
    first = build(settings_in(tmp_path, val_fraction=0.002)).sources
    key, table = re.search(r"set (val_fraction = \S+) under (\[.*\])\.", first[0].warnings[0]).groups()
    (tmp_path / "c.toml").write_text(f"{table}\n{key}\n[sources.none]\nval_fraction = 0\n")
    places = {"input": tmp_path / "in", "output": tmp_path / "out", "tokenizer": "binaryllm"}
    few, _, other = build(load_settings(places, config=tmp_path / "c.toml")).sources
    assert first[0].val_tokens <= 2048 < few.val_tokens
    assert not (tmp_path / "out/none_val.bin").exists()
    assert (other.status, other.val_tokens) == ("cached", first[2].val_tokens)
