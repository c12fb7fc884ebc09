"""Combining the places where options are set. Flags beat variables, which beat the config, then the preset."""

import difflib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from corpusmill.errors import SettingsError
from corpusmill.settings.files import preset_path, read_options
from corpusmill.settings.model import Settings, SourceTable

_PREFIX = "CORPUSMILL_"
_COMMAND_FLAGS = {"dry_run", "no_prefect", "json", "cron", "timezone"}


def flag_of(field: str) -> str:
    return "INPUT" if field == "input" else "--" + field.replace("_", "-")


def load_settings(
    flags: Mapping[str, Any],
    *,
    config: str | Path | None = None,
    preset: str | None = None,
    environ: Mapping[str, str] = os.environ,
) -> Settings:
    """Raises `SettingsError` with one line that names the place where a bad value was set."""
    config = config or environ.get(_PREFIX + "CONFIG")
    from_config = read_options(Path(config)) if config else {}
    preset_in_config = from_config.pop("preset", None)
    preset = preset or environ.get(_PREFIX + "PRESET") or preset_in_config
    layers = [
        (f"{preset}: {{key}}", read_options(preset_path(str(preset))) if preset else {}),
        (f"{config}: {{key}}", from_config),
        ("{variable}", _from_environment(environ)),
        ("{flag}", flags),
    ]
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for origin, layer in layers:
        for key, value in layer.items():
            both_tables = key == "sources" and isinstance(value, dict) and isinstance(values.get(key), dict)
            values[key], origins[key] = values[key] | value if both_tables else value, origin
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        # A misspelt key explains a missing one, so it goes first.
        first = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise SettingsError(_explain(first, origins)) from None


def _from_environment(environ: Mapping[str, str]) -> dict[str, Any]:
    """Lists are JSON or comma-separated. A name far from any option is someone else's variable."""
    values: dict[str, Any] = {}
    for variable, text in environ.items():
        key = variable.removeprefix(_PREFIX).lower()
        if not variable.startswith(_PREFIX) or not text:
            continue
        if key.removeprefix("no_") in Settings.model_fields and key.startswith("no_"):
            raise SettingsError(f"{variable}: there is no such option. Set {_PREFIX}{key[3:].upper()}=false.")
        if key not in Settings.model_fields:
            if key in _COMMAND_FLAGS or difflib.get_close_matches(key, Settings.model_fields, cutoff=0.85):
                values[key] = text
        elif get_origin(Settings.model_fields[key].annotation) not in (list, dict):
            values[key] = text
        else:
            try:
                values[key] = (
                    json.loads(text) if text[0] in "[{" else [item.strip() for item in text.split(",")]
                )
            except ValueError:
                raise SettingsError(
                    f"{variable}: this is not JSON. Mend it, or separate items by commas."
                ) from None
    return values


def _explain(fault: ErrorDetails, origins: dict[str, str]) -> str:
    cause = fault["msg"].removeprefix("Value error, ")
    if not fault["loc"]:
        return f"{cause}."
    field, key = str(fault["loc"][0]), ".".join(part for part in fault["loc"] if isinstance(part, str))
    if fault["type"] == "missing":
        return f"{flag_of(field)} is missing. Give it on the command line, or as {field} in a --config file."
    place = origins[field]
    for name, spelling in (("key", key), ("variable", _PREFIX + field.upper()), ("flag", flag_of(field))):
        place = place.replace(f"{{{name}}}", spelling)
    if fault["type"] == "extra_forbidden":
        name = str(fault["loc"][-1])
        if name in _COMMAND_FLAGS:
            return f"{place}: this is no setting. Pass {flag_of(name)} on the command line."
        if field == "sources" and name in Settings.model_fields:
            return f"{place}: this option holds for the whole run. Move it above the first [table]."
        known = SourceTable.model_fields if field == "sources" else Settings.model_fields
        return f"{place}: there is no such option. {_suggest(name, known)}"
    if field == "notify_url":  # Its value may be a secret.
        return f"{place}: give a URL that starts with http:// or https://."
    return f"{place}: {fault['input']!r} will not do: {cause[0].lower()}{cause[1:]}."


def _suggest(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {close[0]}?" if close else "See corpusmill run --help."
