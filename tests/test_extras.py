"""A missing optional package is reported with the extra that installs it."""

import socket
import sys
import tomllib

import pytest

from corpusmill import build
from corpusmill.errors import SettingsError
from support.building import ROOT, settings_in


def test_a_web_address_needs_the_http_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{ours.getsockname()[1]}/a.jsonl"
        with pytest.raises(SettingsError, match=r"needs the aiohttp package.*pip install '\.\[http\]'"):
            build(settings_in(tmp_path, input=url))
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras["http"][0].startswith("aiohttp")
