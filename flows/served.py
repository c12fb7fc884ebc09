"""The config that a deployment serves, and masking credentials in what Prefect stores and shows.

The config reaches each run in the environment, so no credential reaches the server.
"""

import base64
import os
import zlib
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import BaseModel

from corpusmill.settings import Settings
from corpusmill.settings.layers import load_settings
from corpusmill.settings.model import Trait, options_with
from corpusmill.sources.locations import absolute, public_location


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


_VARIABLE = "CORPUSMILL_SERVED"


class Served(BaseModel):
    settings: Settings
    folder: Path  # Where the form's relative paths start.

    @classmethod
    def from_config(cls, settings: Settings, config: str | None = None) -> Self:
        config = config or os.environ.get("CORPUSMILL_CONFIG")
        folder = Path(config).expanduser().parent if config else Path()
        return cls(settings=settings, folder=folder.absolute())

    @classmethod
    def of_this_run(cls) -> Self:
        """What `serve` checked when it started, or in a work pool, the file in CORPUSMILL_CONFIG."""
        if packed := os.environ.get(_VARIABLE):
            return cls.model_validate_json(zlib.decompress(base64.b64decode(packed)))
        return cls.from_config(load_settings({}))

    def hand_to_runs(self) -> None:
        """Compressed, since a variable holds 128 KB and a config may have thousands of tables."""
        os.environ[_VARIABLE] = base64.b64encode(zlib.compress(self.model_dump_json().encode())).decode()

    @property
    def shown(self) -> dict[str, str]:
        """What the form begins with. A field that is left so keeps its credentials."""
        places = {key: absolute(str(getattr(self.settings, key))) for key in ("input", "output")}
        return masked(places | {"tokenizer": self.settings.tokenizer or ""})
