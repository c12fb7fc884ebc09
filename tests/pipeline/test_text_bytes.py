import shutil

import pyarrow.parquet as pq
import pytest

from corpusmill.assemble.merge import merge
from support.building import ROOT, built, manifest_of, prose, segments, write_jsonl
from support.mixing import mix


@pytest.mark.parametrize("layout", [{}, {"shuffle": True}, {"pack": "best-fit", "seq_len": 16}])
def test_each_document_is_counted_once_on_its_side(tmp_path, layout):
    texts = prose(60)
    write_jsonl(tmp_path / "in/s/a.jsonl", texts)
    built(tmp_path, val_fraction=0.3, **layout)
    for side in ("train", "val"):
        file, seen = tmp_path / f"out/s_{side}.bin", {-1}
        for row in segments(file):
            assert row["text_bytes"] == (0 if row["row"] in seen else len(texts[row["row"]].encode()))
            seen.add(row["row"])
        assert manifest_of(file)["sides"][side]["text_bytes"] == sum(
            len(texts[n].encode()) for n in seen - {-1}
        )


def test_the_bytes_of_a_truncated_document_are_not_guessed(tmp_path):
    write_jsonl(tmp_path / "in/s/a.jsonl", ["방아", "more than three pairs"])
    built(tmp_path, max_doc_tokens=3)
    assert [row["text_bytes"] for row in segments(tmp_path / "out/s_train.bin")] == [6, None]
    assert manifest_of(tmp_path / "out/s_train.bin")["sides"]["train"]["text_bytes"] is None


def test_a_merge_takes_indexes_with_and_without_the_column(tmp_path):
    old = shutil.copytree(ROOT / "tests/fixtures/format-1/out", tmp_path / "old") / "notes_val.bin"
    write_jsonl(tmp_path / "in/s/a.jsonl", ["방아"])
    built(tmp_path, bos=True, pack="best-fit", seq_len=manifest_of(old)["seq_len"], val_fraction=0.999)
    new = tmp_path / "out/s_val.bin"
    assert merge([new, new], tmp_path / "twice.bin").sides["val"].text_bytes == 12
    assert merge([old, new], tmp_path / "both.bin").sides["val"].text_bytes is None
    index = pq.read_table(tmp_path / "both.index.parquet")
    assert index["text_bytes"].to_pylist() == [None, 0, 6, 0]


@pytest.mark.parametrize("layout", [{}, {"pack": "best-fit", "seq_len": 8}])
def test_a_mix_has_the_bytes_of_all_but_its_cut_document(tmp_path, layout):
    texts = prose(60)
    write_jsonl(tmp_path / "in/s/a.jsonl", texts)
    built(tmp_path, val_fraction=0.3, pack="best-fit", seq_len=16)
    mix(tmp_path / "out", mix={"s": 1}, mix_tokens=500, **layout)
    rows = [row for row in segments(tmp_path / "out/mixes/mix_train.bin") if row["text_bytes"] != 0]
    assert [row["doc"] for row in rows] == list(range(len(rows)))
    assert [row["text_bytes"] for row in rows if row["text_bytes"] != len(texts[row["row"]].encode())] == [
        None
    ]
    source, mixed = (manifest_of(tmp_path / f"out/{name}_val.bin") for name in ("s", "mixes/mix"))
    assert mixed["sides"]["val"]["text_bytes"] == source["sides"]["val"]["text_bytes"] > 0


def test_a_mix_takes_an_index_without_the_column(tmp_path):
    out = shutil.copytree(ROOT / "tests/fixtures/format-1/out", tmp_path / "out")
    mix(out, mix={"notes": 1})
    assert [row["text_bytes"] for row in segments(out / "mixes/mix_train.bin")] == [None] * 3
