"""Keeping credentials out of what Prefect stores and shows."""

from typing import Any
from urllib.parse import urlsplit

from corpusmill.settings.model import Trait, options_with
from corpusmill.sources.locations import public_location


def masked(settings: dict[str, Any]) -> dict[str, Any]:
    """A copy of the settings in which no URL, at any depth, has its credentials."""
    return {key: _mask(key, value) for key, value in settings.items()}


def _mask(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return masked(value)
    if isinstance(value, list):
        return [_mask(key, item) for item in value]
    if not isinstance(value, str) or "://" not in value:
        return value
    if key not in options_with(Trait.SECRET):
        return public_location(value)
    parts = urlsplit(value)  # All that follows a webhook's host is its secret.
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/***"
