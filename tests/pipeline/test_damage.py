"""Damaged manifests, settings at their limits, and what a failed source still tells."""

import random
import shutil
from pathlib import Path

import pytest
from pydantic import ValidationError

from corpusmill import Settings, build
from corpusmill.errors import OutputError, SettingsError
from corpusmill.loader import TokenFile
from support.building import built, prose, settings_in, verify_folder, write_jsonl

PACKED = {"pack": "best-fit", "seq_len": 16}


def test_any_changed_character_of_a_manifest_is_caught_and_mended(tmp_path):
    write_jsonl(tmp_path / "in/s/a.jsonl", prose(5))
    built(tmp_path, **PACKED)
    path = tmp_path / "out/s.manifest.json"
    whole = path.read_bytes()
    marks = [at for at, byte in enumerate(whole) if not chr(byte).isspace()]
    to_mend = {
        *random.Random(0).sample(marks, 8),
        *(whole.index(word) + 4 for word in (b"seq_len", b'train"', b"checksum")),
    }
    for at in marks:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        assert dict(verify_folder(tmp_path / "out"))["s"], whole[at - 30 : at + 1]
        if at in to_mend:
            with pytest.raises(OutputError):
                TokenFile(tmp_path / "out/s_train.bin")
            assert built(tmp_path, **PACKED).status == "built" and path.read_bytes() == whole


@pytest.mark.parametrize(
    ("word", "typo"), [("seq_len", "seq_lel"), ("train", "trail"), ("padding", "paddinh")]
)
def test_a_changed_key_is_caught_in_a_manifest_without_a_checksum(tmp_path, word, typo):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/out", tmp_path / "out")
    path = folder / "notes.manifest.json"
    path.write_text(path.read_text().replace(f'"{word}":', f'"{typo}":', 1))
    assert "the manifest is damaged" in dict(verify_folder(folder))["notes"][0]


def _numbers(schema):
    if isinstance(schema, dict) and schema.get("type") in ("integer", "number"):
        yield schema
    elif isinstance(schema, dict | list):
        for inner in schema.values() if isinstance(schema, dict) else schema:
            yield from _numbers(inner)


def test_every_number_in_the_settings_has_both_bounds():
    for name, field in Settings.model_json_schema()["properties"].items():
        for number in _numbers(field):
            assert number.keys() & {"minimum", "exclusiveMinimum"}, name
            assert number.keys() & {"maximum", "exclusiveMaximum"}, name


def test_the_largest_numbers_build_and_larger_ones_are_refused(tmp_path):
    write_jsonl(tmp_path / "in/s/a.jsonl", prose(5))
    largest = {"max_doc_tokens": 2**63 - 1, "seed": 2**63 - 1, "chunk_mb": 1e9, "workers": 65_536}
    assert built(tmp_path, **largest, **PACKED, shuffle=True, dedup=True).documents == 5
    for name, value in largest.items():
        with pytest.raises(ValidationError, match=name):
            settings_in(tmp_path, **{name: value * 2})


@pytest.mark.parametrize("scope", [{}, {"dedup": True, "dedup_scope": "corpus"}])
def test_a_failed_source_keeps_the_counts_that_it_reached(tmp_path, scope):
    write_jsonl(tmp_path / "in/s/a.jsonl", [*prose(5), ""])
    (outcome,) = build(settings_in(tmp_path, min_doc_tokens=1000, **scope)).sources
    assert (outcome.status, outcome.records, outcome.dropped) == ("failed", 6, {"empty": 1, "too_short": 5})
    (tmp_path / "out/s_train.bin").mkdir()
    (outcome,) = build(settings_in(tmp_path, **scope)).sources
    assert (outcome.status, outcome.records, outcome.dropped) == ("failed", 6, {"empty": 1})


def test_a_misspelt_skip_stops_the_run(tmp_path):
    for name in ("walks", "news"):
        write_jsonl(tmp_path / f"in/{name}/a.jsonl", [name])
    with pytest.raises(
        SettingsError, match=r"sources.wlaks\] skips nothing.* nearest is walks. Mend the name"
    ):
        build(settings_in(tmp_path, sources={"wlaks": {"skip": True}}))
    summary = build(settings_in(tmp_path, sources={"walks": {"skip": True}, "scratch": {"skip": True}}))
    assert [source.source for source in summary.sources] == ["news"]
    assert summary.warnings[0].startswith("[sources.scratch] skips nothing")
    write_jsonl(tmp_path / "in/wiki_2024/a.jsonl", ["wiki"])
    assert build(settings_in(tmp_path, sources={"wiki_2023": {"skip": True}})).ok
