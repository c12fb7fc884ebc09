"""Filters, delimiters and splits, on inputs small enough to check by eye."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import xxhash

from corpusmill import build
from corpusmill.assemble.merge import merge
from corpusmill.assemble.splits import Splitting
from corpusmill.settings.model import LayoutOptions, SplitOptions
from support.building import (
    BOS,
    EOS,
    MODEL,
    built,
    documents,
    pairs,
    prose,
    segments,
    settings_in,
    write_jsonl,
)


def test_by_default_every_document_is_kept_whole_with_eos(tmp_path):
    write_jsonl(tmp_path / "in/s/a.jsonl", ["ab", "abc"])
    outcome = built(tmp_path)
    assert np.fromfile(tmp_path / "out/s_train.bin", "<u4").tolist() == [0x6162, EOS, 0x6162, 0x63, EOS]
    index = pq.read_table(tmp_path / "out/s_train.index.parquet")
    assert index["text_bytes"].to_pylist() == [2, 3]
    assert index.drop_columns("text_bytes").to_pylist() == [
        {"length": 2, "doc": 0, "source": "s", "file": "a.jsonl", "row": 0, "hash": 0x65F708CA92D04A61},
        {"length": 3, "doc": 1, "source": "s", "file": "a.jsonl", "row": 1, "hash": 0x44BC2CF5AD770999},
    ]
    assert (outcome.status, outcome.format, outcome.records, outcome.train_tokens) == ("built", "jsonl", 2, 5)
    assert not (tmp_path / "out/s_val.bin").exists()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"eos": False}, [0x6162]),
        ({"bos": True}, [BOS, 0x6162, EOS]),
        ({"bos": True, "eos": False}, [BOS, 0x6162]),
        ({"eos_token": "<BOS>"}, [0x6162, BOS]),
    ],
)
def test_bos_and_eos_are_independent(tmp_path, options, expected):
    write_jsonl(tmp_path / "in/s/a.jsonl", ["ab"])
    built(tmp_path, **options)
    assert documents(tmp_path / "out/s_train.bin") == [expected]


def test_every_drop_is_counted_and_located(tmp_path):
    texts = ["abcdef", "", "ab", "漢字漢字", "abcdef", "가나다라마바사", None]
    path = write_jsonl(tmp_path / "in/s/a.jsonl", texts)
    path.write_bytes(path.read_bytes() + b'\n{"text": "cut')
    scripts = {"hangul": 0.5, "ascii": 0.5}
    outcome = built(tmp_path, min_doc_tokens=2, max_doc_tokens=4, keep_script=scripts, dedup=True)
    assert documents(tmp_path / "out/s_train.bin") == [[*pairs("abcdef"), EOS], [*pairs("가나다")[:4], EOS]]
    assert outcome.dropped == {"duplicate": 1, "empty": 2, "malformed": 1, "script": 1, "too_short": 1}
    assert (outcome.records, outcome.documents, outcome.truncated) == (8, 2, 1)
    dropped = pq.read_table(tmp_path / "out/s.dropped.parquet").to_pydict()
    assert dropped["reason"] == ["empty", "too_short", "script", "duplicate", "empty", "malformed"]
    assert dropped["row"] == [1, 2, 3, 4, 6, 8]
    assert outcome.warnings == ["malformed records dropped: 1, first at a.jsonl line 9."]


def test_a_script_share_is_met_at_equality(tmp_path):
    write_jsonl(tmp_path / "in/s/a.jsonl", ["가123456789", "가1234567890"])
    built(tmp_path, keep_script={"hangul": 0.1})
    assert [segment["row"] for segment in segments(tmp_path / "out/s_train.bin")] == [0]


def test_too_many_malformed_records_fail_the_source_and_no_other(tmp_path):
    write_jsonl(tmp_path / "in/good/a.jsonl", ["fine"])
    path = write_jsonl(tmp_path / "in/bad/a.jsonl", ["fine"] * 98)
    path.write_text(path.read_text() + "oops\noops\n")
    bad, good = build(settings_in(tmp_path)).sources
    assert (bad.status, good.status) == ("failed", "built")
    assert (
        "2 of 100 records" in bad.error and "a.jsonl line 99" in bad.error and "--max-malformed" in bad.error
    )
    assert not list((tmp_path / "out").glob("bad*"))
    assert json.loads((tmp_path / "out/summary.json").read_text())["sources"][0]["error"] == bad.error
    assert build(settings_in(tmp_path, max_malformed=0.02)).ok


def test_a_source_with_nothing_left_names_the_flags(tmp_path):
    write_jsonl(tmp_path / "in/s/a.jsonl", ["ab", "12"])
    (outcome,) = build(settings_in(tmp_path, min_doc_tokens=5, keep_script={"ascii": 1})).sources
    assert "1 script (--keep-script); 1 too_short (--min-doc-tokens)" in outcome.error


def test_the_hash_split_never_changes():
    hashes = np.array([0, xxhash.xxh64_intdigest(b"abc")], np.uint64)
    assert (
        Splitting(None, SplitOptions(), LayoutOptions(seed=0)).draw(hashes[:1], 0)[0]
        == (0xE220A8397B1DCDAF >> 11) / 2**53
    )  # SplitMix64's first.
    splitting = Splitting(None, SplitOptions(), LayoutOptions(seed=42))
    assert splitting.draw(hashes, 0).tolist() == [0.030709448081447266, 0.9857444711398718]


def test_the_hash_split_is_the_documented_formula(tmp_path):
    def goes_to_validation(text):
        z = (xxhash.xxh64_intdigest(text.encode()) + 8 * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return ((z ^ z >> 31) >> 11) / 2**53 < 0.3

    write_jsonl(tmp_path / "in/s/a.jsonl", texts := prose(200))
    built(tmp_path, val_fraction=0.3, seed=7)
    rows = [segment["row"] for segment in segments(tmp_path / "out/s_val.bin")]
    assert rows == [row for row, text in enumerate(texts) if goes_to_validation(text)]
    assert 40 < len(rows) < 80


def test_the_random_split_draws_once_for_each_kept_document(tmp_path):
    write_jsonl(tmp_path / "in/s/a.jsonl", [text for kept in prose(100) for text in ("", kept)])
    built(tmp_path, val_fraction=0.3, seed=7, split="random", chunk_mb=0.001)
    rng = np.random.default_rng(7)
    expected = [row for row in range(1, 200, 2) if rng.random() < 0.3]
    assert [segment["row"] for segment in segments(tmp_path / "out/s_val.bin")] == expected


def test_a_useless_validation_side_names_a_fraction_that_works(tmp_path):
    write_jsonl(tmp_path / "in/s/a.jsonl", prose(1000))
    (warning,) = built(tmp_path, val_fraction=1e-9).warnings
    assert (tmp_path / "out/s_val.bin").read_bytes() == b""
    fraction = float(warning.split("--val-fraction ")[1].split()[0])
    outcome = built(tmp_path, val_fraction=fraction, output=tmp_path / "again")
    assert outcome.val_tokens > 2048 and not outcome.warnings


def test_blocks_pad_only_the_end(tmp_path):
    write_jsonl(tmp_path / "in/s/a.jsonl", ["aabb", "ccdd"])
    outcome = built(tmp_path, pack="blocks", seq_len=4, bos=True, eos=False)
    assert documents(tmp_path / "out/s_train.bin") == [
        [BOS, 0x6161, 0x6262],
        [BOS, 0x6363, 0x6464],
        [EOS, EOS],
    ]
    assert np.fromfile(tmp_path / "out/s_train.fill", "<u4").tolist() == [4, 2]
    assert (outcome.padding_tokens, outcome.documents_cut) == (2, 1)


def test_best_fit_cuts_only_what_cannot_fit(tmp_path):
    write_jsonl(tmp_path / "in/s/a.jsonl", ["1122", "aabbccddee", "xxyy", "zz"])
    outcome = built(tmp_path, pack="best-fit", seq_len=4)
    assert np.fromfile(tmp_path / "out/s_train.bin", "<u4").reshape(-1, 4).tolist() == [
        [0x3131, 0x3232, EOS, EOS],
        [0x6161, 0x6262, 0x6363, 0x6464],
        [0x6565, EOS, 0x7A7A, EOS],
        [0x7878, 0x7979, EOS, EOS],
    ]
    assert [segment["doc"] for segment in segments(tmp_path / "out/s_train.bin")] == [0, -1, 1, 1, 2, 3, -1]
    assert (outcome.padding_tokens, outcome.documents_cut) == (2, 1)


@pytest.mark.parametrize("pack", [{}, {"pack": "best-fit", "seq_len": 64}])
def test_the_shuffle_follows_the_seed(tmp_path, pack):
    write_jsonl(tmp_path / "in/s/a.jsonl", prose(300))

    def order(seed):
        built(tmp_path, shuffle=True, seed=seed, force=True, **pack)
        return [s["row"] for s in segments(tmp_path / "out/s_train.bin") if s["doc"] >= 0]

    first = order(1)
    assert first == order(1) != order(2)
    assert abs(np.corrcoef(first, np.arange(len(first)))[0, 1]) < 0.2


def test_files_that_may_hold_text_are_never_left_out_quietly(tmp_path):
    write_jsonl(tmp_path / "in/s/a.jsonl", ["text"])
    for name in ("README.md", "s/README.md", "s/meta.json"):
        (tmp_path / "in" / name).write_text('{"rows": 1}')
    summary = build(settings_in(tmp_path))
    assert summary.warnings == summary.sources[0].warnings == []

    for name in ("wiki.7z", "part-00000", "s/b.jsonl.1"):
        write_jsonl(tmp_path / "in" / name, ["more"])
    top, source = build(settings_in(tmp_path)).sources
    assert "not read: part-00000" in top.error and "wiki.7z" in top.error
    assert "not read: b.jsonl.1" in source.error
    summary = build(settings_in(tmp_path, exclude=["*.1", "*.7z", "part-*"]))
    assert summary.warnings == summary.sources[0].warnings == []


def test_differing_text_fields_are_pointed_out(tmp_path):
    write_jsonl(tmp_path / "in/s/a.jsonl", ["text"])
    (tmp_path / "in/s/urls.jsonl").write_text('{"url": "a"}\n{"url": "b"}\n')
    assert "different fields: text, url" in built(tmp_path).warnings[0]


def test_quotes_in_an_unquoted_tsv_join_no_rows(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.tsv").write_text('id\ttext\n1\t"ab\n2\tcd\n3\tef"\n4\t"g\nh"\n')
    (outcome,) = build(settings_in(tmp_path)).sources
    assert "the quotes on line 2 can be read in two ways" in outcome.error
    (tmp_path / "in/a.tsv").write_text('id\ttext\n1\t"ab\n2\tcd\n3\tef"\n')
    built(tmp_path)
    assert documents(tmp_path / "out/in_train.bin") == [[*pairs(t), EOS] for t in ('"ab', "cd", 'ef"')]


def test_merged_validation_files_are_exported_as_validation(tmp_path):
    write_jsonl(tmp_path / "in/s/a.jsonl", prose(50))
    built(tmp_path, tokenizer=MODEL, val_fraction=0.3)
    for side in ("train", "val"):
        merge([tmp_path / f"out/s_{side}.bin"], tmp_path / f"m/all_{side}.bin", export=["nanogpt"])
        assert (tmp_path / f"m/nanogpt/all/{side}.bin").read_bytes() == (
            tmp_path / f"out/s_{side}.bin"
        ).read_bytes()


def test_another_encoding_anywhere_in_a_file_fails_it_and_stray_bytes_do_not(tmp_path):
    path, plain = tmp_path / "in/s/a.txt", b"The tide came in early.\n" * 50_000
    path.parent.mkdir(parents=True)
    path.write_bytes(plain + "버스가 늦게 왔다.\n".encode("cp949") * 1200 + plain * 9)
    (outcome,) = build(settings_in(tmp_path, text_unit="line", chunk_mb=1)).sources
    assert (
        "a.txt: 1,200 of 501,200 records, first at line 50001" in outcome.error
        and "--encoding" in outcome.error
    )
    path.write_bytes(plain + b"a stray \xff byte\n" * 3 + plain)
    assert built(tmp_path, text_unit="line").repaired == 3
