"""Combining the places where options are set. Flags beat variables, which beat the config, then the preset.

The layers lie in a ChainMap, not in a BaseSettings. That would merge a config's `keep_script` into the
preset's instead of replacing it, and forget the layer in which a bad value was set.
"""

import difflib
import os
import unicodedata
from collections import ChainMap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from corpusmill.errors import SettingsError, flag_of
from corpusmill.settings.files import preset_path, read_options
from corpusmill.settings.model import Settings, SourceOptions, SourceTable, as_list

_PREFIX = "CORPUSMILL_"
_COMMAND_FLAGS = {"dry_run", "no_prefect", "json", "cron", "timezone"}
_LISTS = ("exclude", "decontaminate")  # They remove data, so they add up, as `where` does.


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
    flags = dict(flags)
    conditions = flags.pop("where", [])
    lists = {key: len(as_list(flags[key])) for key in _LISTS if key in flags}
    layers = {
        "{flag}": flags,
        "{variable}": _from_variables(environ),
        f"{config}: {{key}}": from_config,
        f"preset {preset}: {{key}}": read_options(preset_path(str(preset))) if preset else {},
    }
    for key in lists:
        flags[key] = [*as_list(ChainMap(*list(layers.values())[1:]).get(key, [])), *as_list(flags[key])]
    settings = _validated(layers)
    if not all(map(str.strip, conditions)):
        raise SettingsError("--where: the condition is empty. Write one, such as: int_score >= 3.")
    return _with_removals(
        settings, conditions, {key: getattr(settings, key)[-count:] for key, count in lists.items() if count}
    )


def stored_settings(values: dict[str, Any]) -> Settings:
    """Settings that were whole already, such as a flow's stored parameter. Nothing is added to their tables."""
    return _validated({"{flag}": values})


def laid_over(served: Settings, fields: dict[str, Any], lines: dict[str, Any]) -> Settings:
    """The served settings with the changes of Prefect's form, whose fields beat its lines of config.

    A source's table changes only the keys that it names. What removes data is added to the served value.
    """
    if "preset" in lines:
        raise SettingsError("Settings: preset: only the served config can have one. Write its lines instead.")
    values, tables = served.model_dump(), {}
    if isinstance(lines.get("sources"), dict):
        spellings = {unicodedata.normalize("NFC", name): name for name in served.sources}
        for name, table in lines["sources"].items():
            tables[spellings.get(unicodedata.normalize("NFC", name), name)] = table
        merged = {
            name: values["sources"].get(name, {}) | table if isinstance(table, dict) else table
            for name, table in tables.items()
        }
        lines = lines | {"sources": merged}
    changed = _validated({"{key}": fields, "Settings: {key}": lines, "The served config: {key}": values})
    summed = _with_removals(
        changed.model_copy(update=_sums(served, changed, lines, "") | {"where": served.where}),
        [changed.where] if changed.where and "where" in lines else [],
        {key: getattr(changed, key) for key in _LISTS if key in lines},
    )
    for name, table in tables.items():
        sums = _sums(served._options_for(name), changed.sources[name], table, f"sources.{name}.")
        summed.sources[name] = summed.sources[name].model_copy(update=sums)
    return summed


def _sums(served: SourceOptions, changed: SourceOptions, given: dict[str, Any], table: str) -> dict[str, Any]:
    """Of the given options that remove data, the served value together with the new one."""
    sums: dict[str, Any] = {"where": _conjunction(served.where, changed.where)} if "where" in given else {}
    for key in filter(given.__contains__, _LISTS):
        if getattr(served, key) and not getattr(changed, key):
            raise SettingsError(
                f"Settings: {table}{key}: the form can only add to the served list. Empty it in the served config."
            )
        sums[key] = list(dict.fromkeys(getattr(served, key) + getattr(changed, key)))
    return sums


def _validated(layers: dict[str, dict[str, Any]]) -> Settings:
    values = dict(ChainMap(*layers.values()))
    if isinstance(values.get("sources"), dict):
        # Each source's table comes from the first layer that has one.
        tables = [layer["sources"] for layer in layers.values() if isinstance(layer.get("sources"), dict)]
        values["sources"] = dict(ChainMap(*tables))
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        # A misspelt key explains a missing one, so it goes first.
        first = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise SettingsError(_explain(first, layers)) from None


def _with_removals(settings: Settings, conditions: list[str], lists: dict[str, list[str]]) -> Settings:
    """A flag that removes data also holds for a source whose table has its own value for that option."""

    def added_to(table: SourceTable) -> SourceTable:
        news = {key: own + added for key, added in lists.items() if (own := getattr(table, key))}
        if "where" in table.model_fields_set:
            news["where"] = _conjunction(table.where, *conditions)
        return table.model_copy(update=news)

    tables = {name: added_to(table) for name, table in settings.sources.items()}
    return settings.model_copy(update={"where": _conjunction(settings.where, *conditions), "sources": tables})


def _conjunction(*conditions: str | None) -> str | None:
    if len(given := list(filter(None, conditions))) < 2:
        return next(iter(given), None)
    # The line break ends a comment that would swallow the bracket.
    return " and ".join(f"({each}\n)" if "--" in each else f"({each})" for each in given)


def _from_variables(environ: Mapping[str, str]) -> dict[str, Any]:
    texts = {
        name.removeprefix(_PREFIX).lower(): text
        for name, text in environ.items()
        if name.startswith(_PREFIX) and text
    }
    if not texts:
        return {}
    from corpusmill.settings.variables import NotJson, Variables  # Slow to import, and seldom needed.

    # pydantic-settings ignores what is no field. A name far from every option is someone else's variable.
    mistaken = {key: text for key, text in texts.items() if _resembles_an_option(key)}
    try:
        return mistaken | Variables(texts)()
    except NotJson as error:
        variable = _PREFIX + str(error).upper()
        raise SettingsError(f"{variable}: this is not JSON. Mend it, or separate items by commas.") from None


def _resembles_an_option(key: str) -> bool:
    close = difflib.get_close_matches(key.removeprefix("no_"), Settings.model_fields, cutoff=0.85)
    return key not in Settings.model_fields and (key in _COMMAND_FLAGS or bool(close))


def _explain(fault: ErrorDetails, layers: dict[str, dict[str, Any]]) -> str:
    cause = fault["msg"].removeprefix("Value error, ")
    if not fault["loc"]:
        return f"{cause}."
    field, key = str(fault["loc"][0]), ".".join(part for part in fault["loc"] if isinstance(part, str))
    if fault["type"] == "missing":
        return f"{flag_of(field)} is missing. Give it on the command line, or as {field} in a --config file."
    place = next(place for place, layer in layers.items() if field in layer)
    for name, spelling in (("key", key), ("variable", _PREFIX + field.upper()), ("flag", flag_of(field))):
        place = place.replace(f"{{{name}}}", spelling)
    if fault["type"] == "extra_forbidden":
        name = str(fault["loc"][-1])
        if name in _COMMAND_FLAGS:
            return f"{place}: this is no setting. Pass {flag_of(name)} on the command line."
        if place.startswith(_PREFIX) and name.startswith("no_") and name[3:] in Settings.model_fields:
            return f"{place}: there is no such option. Set {_PREFIX}{name[3:].upper()}=false."
        if field == "sources" and name in Settings.model_fields:
            return f"{place}: this option holds for the whole run. Move it above the first [table]."
        known = SourceTable.model_fields if field == "sources" else Settings.model_fields
        return f"{place}: there is no such option. {_suggest(name, known)}"
    if field == "notify_url":  # Its value may be a secret.
        return f"{place}: give a URL that starts with http:// or https://."
    shown = repr(fault["input"])
    if ":/" in shown:  # A URL may hold credentials.
        shown = "the value"
    return f"{place}: {shown} will not do: {cause[0].lower()}{cause[1:]}."


def _suggest(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {close[0]}?" if close else "See corpusmill run --help."
