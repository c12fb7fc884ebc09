"""A program that follows the manual of a release keeps working: the surface may grow, and never loses a part."""

import json
from pathlib import Path

import pytest

from corpusmill import Settings, Summary
from support import surface

RELEASES = sorted((Path(__file__).parent / "fixtures").glob("surface-*.json"))

# What differs on purpose. CHANGELOG.md has the upgrade steps.
CHANGED = {
    "Settings.tokenizer": {"required": False, "default": "None"},
    "Settings.pack": {"default": "None"},
    **{f"{command} --preset": {"takes": "AppendAction None"} for command in ("run", "serve", "mix")},
    "run --where": {"takes": "AppendAction None"},
    "serve --where": {"takes": "AppendAction None"},
}


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def assert_kept(before, now):
    for name, old in before.items():
        assert name in now
        assert set(old["choices"]) <= set(now[name]["choices"]), name
        assert old | CHANGED.get(name, {}) | {"choices": []} == now[name] | {"choices": []}, name
    owners = {name.replace(".", " ").split()[0] for name in before}
    added = [name for name in now.keys() - before.keys() if name.replace(".", " ").split()[0] in owners]
    assert [name for name in added if now[name]["required"]] == []


def test_flags(released, monkeypatch):
    monkeypatch.delenv("CORPUSMILL_TOKENIZER", raising=False)
    assert_kept(released["flags"], surface.flags())


def test_settings_and_summary_fields(released):
    assert_kept(released["fields"], surface.fields(Settings) | surface.fields(Summary))


def test_signatures(released):
    now = surface.signatures()
    for name, old in released["signatures"].items():
        assert name in now
        in_order = [parameter for parameter in old if parameter[1].startswith("POSITIONAL")]
        assert now[name][: len(in_order)] == in_order, name
        assert [parameter for parameter in old if parameter not in now[name]] == [], name
        added = [parameter for parameter in now[name] if parameter not in old]
        assert all(default is not None or kind.startswith("VAR") for _, kind, default in added), name


@pytest.mark.integration
def test_keys_of_what_is_printed_and_stored(released):
    assert set(released["keys"]) - set(surface.printed_keys()) == set()
