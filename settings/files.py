"""Reading options from TOML files, as people save and type them."""

import io
import math
import os
import tomllib
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from corpusmill.errors import SettingsError
from corpusmill.settings.model import (
    BY_NAME,
    FIELDS,
    MixTable,
    Settings,
    SourceTable,
    Trait,
    add_up,
    choices_of,
    is_scheduler_file,
    options_with,
)
from corpusmill.settings.values import each_text

TABLES: dict[str, type[BaseModel]] = {"sources": SourceTable, "mixes": MixTable}  # One for each name.
_BUNDLED = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.toml"))}
_PATHS, _PATHS_OR_NAMES = options_with(Trait.PATH), options_with(Trait.PATH_OR_NAME)


def read_preset(preset: str, allowed: Collection[str] | None = None) -> dict[str, Any]:
    """Its options. With `allowed`, it may hold no others but edits, scores, rules and blocklists."""
    if not (path := _BUNDLED.get(preset, Path(preset))).is_file():
        raise SettingsError(f"--preset {preset}: no such preset. Use {', '.join(_BUNDLED)} or a TOML file.")
    options = _read_unless_unchanged(path.absolute(), path.read_bytes())
    if "preset" in options:
        raise SettingsError(f"preset {preset}: a preset cannot name others. List them all in the config.")
    if allowed is not None and (others := options.keys() - {*allowed, *BY_NAME}):
        raise SettingsError(
            f"preset {preset}: it sets {min(others)}, but here a preset may hold only {', '.join(BY_NAME)}. "
            "Name it at the top of the config file, or write its other lines in its place."
        )
    return options


@lru_cache(16)  # Thousands of sources may name one preset.
def _read_unless_unchanged(path: Path, _content: bytes) -> dict[str, Any]:
    return read_options(path)


def read_options(path: Path) -> dict[str, Any]:
    """A file's options by field name. Its relative paths start from its own folder."""
    import charset_normalizer  # Slow to import, and `--help` does without it.

    try:
        raw = path.expanduser().read_bytes()
        decoded = charset_normalizer.from_bytes(
            raw, cp_isolation=["utf_8", "utf_16"], threshold=math.inf
        ).best()
        if decoded is None:
            raise SettingsError(f"{path}: the file is not UTF-8. Save it as UTF-8.")
    except OSError as error:
        raise SettingsError(f"{path}: {error.strerror}. Give the path of a TOML file.") from None
    except RuntimeError:
        raise SettingsError(f"{path}: there is no such user's home folder. Give the whole path.") from None
    return parse_options(str(decoded), str(path), path.expanduser().absolute().parent)


def parse_options(text: str, place: str, folder: Path) -> dict[str, Any]:
    """The options in lines of TOML. Errors name `place`, and relative paths start from `folder`."""
    try:
        content = tomllib.loads(io.StringIO(text, newline=None).read())
    except tomllib.TOMLDecodeError as error:
        cause = str(error).replace("end of document", f"line {len(text.splitlines())}")
        raise SettingsError(
            f"{place}: not valid TOML: {cause}. Write key = value once a key, with true and false in lower case, "
            "text in straight quotes, and paths with backslashes in single quotes."
        ) from None
    options = tidy_options(content, place, folder)
    for key in TABLES:
        if isinstance(tables := options.get(key), dict):
            options[key] = {
                name: tidy_options(table, place, folder) if isinstance(table, dict) else table
                for name, table in tables.items()
            }
    return options


def tidy_options(table: dict[str, Any], place: str, folder: Path) -> dict[str, Any]:
    """Take keys as the flags are spelled, in any letter case."""
    options: dict[str, Any] = {}
    for spelling, value in table.items():
        key = spelling.strip().lower().replace("-", "_")
        if key.startswith("no_") and key[3:] in Settings.model_fields and isinstance(value, bool):
            key, value = key[3:], not value
        if key in options:
            raise SettingsError(f"{place}: {spelling} sets {key} a second time. Remove one of them.")
        with suppress(ValueError):  # The model will say what is wrong with it.
            value = add_up(key, value) if key in BY_NAME else value
        options[key] = each_text(value, partial(_tidy_text, key, folder))
    return options


def _tidy_text(key: str, folder: Path, text: str) -> str:
    if key in FIELDS and choices_of(FIELDS[key].annotation):
        return text.strip().lower().replace("_", "-")
    is_path = key in _PATHS and (key != "dask" or is_scheduler_file(text))
    if not is_path and key not in _PATHS_OR_NAMES:
        return text
    path = text if os.path.lexists(folder / text) else text.strip()
    if is_path and path and "://" not in path:
        return path if path.startswith("~") else str(folder / path)
    return str(folder / path) if path and (folder / path).exists() else text
