"""Keeping credentials out of the parameters that Prefect stores and shows.

`serve` stores its settings masked, and hands the originals to its runs in the environment.
"""

import json
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from corpusmill.sources.locations import public_location

_VARIABLE = "CORPUSMILL_SERVED_CREDENTIALS"


def masked(settings: dict[str, Any]) -> dict[str, Any]:
    return dict(_replace_urls(settings, _mask))


def hand_to_runs(settings: dict[str, Any]) -> None:
    """Let child processes undo `masked`."""
    originals: dict[str, str] = {}
    _replace_urls(settings, lambda place, url: originals.setdefault(f"{place} {_mask(place, url)}", url))
    os.environ[_VARIABLE] = json.dumps(originals)


def unmasked(settings: dict[str, Any]) -> dict[str, Any]:
    """A URL that was changed in the form gets none of the original's credentials."""
    originals = json.loads(os.environ.get(_VARIABLE, "{}"))
    return dict(_replace_urls(settings, lambda place, url: originals.get(f"{place} {url}", url)))


def _mask(place: str, url: str) -> str:
    if place != "/notify_url":
        return public_location(url)
    parts = urlsplit(url)  # All that follows a webhook's host is its secret.
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/***"


def _replace_urls(value: Any, replace: Callable[[str, str], str], place: str = "") -> Any:
    """A copy of the settings in which each URL, at any depth, is `replace(its place, it)`."""
    if isinstance(value, dict):
        return {key: _replace_urls(item, replace, f"{place}/{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_urls(item, replace, f"{place}/{index}") for index, item in enumerate(value)]
    return replace(place, value) if isinstance(value, str) and "://" in value else value
