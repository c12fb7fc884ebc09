"""Spaces and line breaks that were typed or pasted around a value by accident."""

import os
from collections.abc import Callable
from typing import Any


def _each(value: Any, trim: Callable[[str], str]) -> Any:
    if isinstance(value, list):
        return [_each(item, trim) for item in value]
    return trim(value) if isinstance(value, str) else value


def trimmed_places(value: Any) -> Any:
    """Paths, URLs, globs and file names without the space around them, unless a file has that very name."""

    def trim(place: str) -> str:
        if os.path.lexists(place):
            return place
        if place.isspace() or len(place.strip().splitlines()) > 1:
            raise ValueError("write one path or name, on one line")
        return place.strip()

    return _each(value, trim)


def trimmed_names(value: Any) -> Any:
    """Names from the data without line breaks around them. Spaces stay, since a column may be named ` text`."""
    return _each(value, lambda name: name.strip("\r\n"))
