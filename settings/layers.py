"""Combining the places where options are set. Flags beat variables, which beat the config, then the preset.

The layers lie in a ChainMap, not in a BaseSettings. That would merge a config's `keep_script` into the
preset's instead of replacing it, and forget the layer in which a bad value was set.
"""

import difflib
import json
import os
import unicodedata
from collections import ChainMap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from corpusmill.errors import Diagnostic, SettingsError, flag_of
from corpusmill.settings.files import TABLES, read_options, read_preset
from corpusmill.settings.model import (
    BY_NAME,
    FIELDS,
    Settings,
    SourceOptions,
    SourceTable,
    Trait,
    add_up,
    options_with,
    takes_several,
)
from corpusmill.settings.values import as_list

_PREFIX = "CORPUSMILL_"
_COMMAND_FLAGS = {"dry_run", "no_prefect", "json", "cron", "timezone"}
_LISTS = [key for key in options_with(Trait.CUMULATIVE) if takes_several(FIELDS[key])]


class _Layer(NamedTuple):
    values: dict[str, Any]
    spell: Callable[[str], str]  # A key, such as sources.web.split, as a message names it in this layer.


def load_settings(
    flags: Mapping[str, Any],
    *,
    config: str | Path | None = None,
    preset: str | list[str] | None = None,
    environ: Mapping[str, str] = os.environ,
) -> Settings:
    """Raises `SettingsError` with one line that names the place where a bad value was set."""
    config = config or environ.get(_PREFIX + "CONFIG")
    from_config = read_options(Path(config)) if config else {}
    flags = dict(flags) | ({"preset": preset} if preset else {})
    conditions = flags.pop("where", [])
    lists = {key: len(as_list(flags[key])) for key in _LISTS if key in flags}
    below = [_Layer(_from_variables(environ), _variable), _Layer(from_config, lambda key: f"{config}: {key}")]
    presets = as_list(ChainMap(*(layer.values for layer in below)).get("preset", []))
    if isinstance(presets, list):  # Otherwise the model will say what is wrong with it.
        below += map(_preset_layer, reversed([*presets, *as_list(flags.get("preset", []))]))
    for key in lists:
        earlier = ChainMap(*(layer.values for layer in below)).get(key, [])
        flags[key] = [*as_list(earlier), *as_list(flags[key])]
    settings = _validated([_Layer(flags, _flag), *below])
    if not all(map(str.strip, conditions)):
        raise SettingsError("--where: the condition is empty. Write one, such as: int_score >= 3.")
    added = {key: getattr(settings, key)[-count:] for key, count in lists.items() if count}
    return _with_removals(
        settings, conditions, added | {key: add_up(key, flags.get(key, {})) for key in BY_NAME}
    )


def _preset_layer(preset: object) -> _Layer:
    """Without its tables of edits and rules, which `Settings` adds up with those of each source's presets."""
    options = read_preset(str(preset).strip())
    return _Layer(
        {key: options[key] for key in options if key not in BY_NAME}, lambda key: f"preset {preset}: {key}"
    )


def stored_settings(values: dict[str, Any]) -> Settings:
    """Settings that were whole already, such as a flow's stored parameter. Nothing is added to their tables."""
    return _validated([_Layer(values, _flag)])


def laid_over(served: Settings, fields: dict[str, Any], lines: dict[str, Any]) -> Settings:
    """The served settings with the changes of Prefect's form, whose fields beat its lines of config.

    A source's table changes only the keys that it names. What removes data is added to the served value.
    """
    values, tables = served.model_dump(), {}
    if isinstance(lines.get("sources"), dict):
        spellings = {unicodedata.normalize("NFC", name): name for name in served.sources}
        for name, table in lines["sources"].items():
            tables[spellings.get(unicodedata.normalize("NFC", name), name)] = table
        merged = {
            name: _added_up([table, values["sources"].get(name, {})]) if isinstance(table, dict) else table
            for name, table in tables.items()
        }
        lines = lines | {"sources": merged}
    changed = _validated(
        [
            _Layer(fields, str),
            _Layer(lines, "Settings: {}".format),
            _Layer(values, "The served config: {}".format),
        ]
    )
    for preset in set(changed.preset) - set(served.preset):
        read_preset(preset, allowed=())
    summed = _with_removals(
        changed.model_copy(update=_sums(served, changed, lines, "") | {"where": served.where}),
        [changed.where] if changed.where and "where" in lines else [],
        {key: getattr(changed, key) for key in _LISTS if key in lines}
        | {key: add_up(key, lines.get(key, {})) for key in BY_NAME},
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


def _added_up(layers: list[dict[str, Any]]) -> dict[str, Any]:
    """Each option from the first layer that has it, but tables by name from all, the last layer's first."""
    values = dict(ChainMap(*layers))
    return values | {
        key: [its[key] for its in reversed(layers) if key in its] for key in values.keys() & BY_NAME
    }


def _validated(layers: list[_Layer]) -> Settings:
    values = _added_up([layer.values for layer in layers])
    for key in TABLES:
        if isinstance(values.get(key), dict):  # Each name's table comes from the first layer that has one.
            values[key] = dict(
                ChainMap(*(given[key] for given, _ in layers if isinstance(given.get(key), dict)))
            )
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        # A misspelt key explains a missing one, so it goes first.
        first = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise SettingsError(_explain(first, layers)) from None


def _with_removals(settings: Settings, conditions: list[str], added: dict[str, Any]) -> Settings:
    """A flag that removes data also holds for a source whose table has its own value for that option."""

    def added_to(table: SourceTable) -> SourceTable:
        owns = {key: own for key in added if (own := getattr(table, key))}
        news = {
            key: add_up(key, [own, added[key]]) if key in BY_NAME else own + added[key]
            for key, own in owns.items()
        }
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
    """A list or a table is JSON, or items between commas."""
    found: dict[str, Any] = {}
    for name, text in environ.items():
        if not name.startswith(_PREFIX) or not text:
            continue
        key = name.removeprefix(_PREFIX).lower()
        if key in Settings.model_fields and takes_several(FIELDS[key]):
            try:
                items = [text] if key in BY_NAME else list(map(str.strip, text.split(",")))  # SQL has commas.
                found[key] = json.loads(text) if text[0] in "[{" else items
            except ValueError:
                raise SettingsError(
                    f"{name}: this is not JSON. Mend it, or separate items by commas."
                ) from None
        elif _resembles_an_option(key):
            found[key] = text
    return found


def _resembles_an_option(key: str) -> bool:
    """A name far from every option is someone else's variable."""
    close = difflib.get_close_matches(key.removeprefix("no_"), Settings.model_fields, cutoff=0.85)
    return key in _COMMAND_FLAGS or bool(close)


def _flag(key: str) -> str:
    return flag_of(key.partition(".")[0])


def _variable(key: str) -> str:
    return _PREFIX + key.partition(".")[0].upper()


def _explain(fault: ErrorDetails, layers: list[_Layer]) -> str:
    error = fault.get("ctx", {}).get("error")
    if isinstance(error, SettingsError):  # Of a preset.
        return str(error)
    cause = error.args[0] if type(error) is ValueError else str(error or fault["msg"])
    if not fault["loc"]:
        return f"{_as_it_was_set(Diagnostic.of(cause), layers)}."
    field, name = str(fault["loc"][0]), str(fault["loc"][-1])
    if fault["type"] == "missing" and field in TABLES:
        return f"[{field}.{fault['loc'][1]}] has no {name}. Add them, as in: {name} = {{ wiki = 10 }}"
    if fault["type"] == "missing":
        return f"{flag_of(field)} is missing. Give it on the command line, or as {field} in a --config file."
    spell = next(layer.spell for layer in layers if field in layer.values)
    place = spell(".".join(part for part in fault["loc"] if isinstance(part, str)))
    if fault["type"] == "extra_forbidden":
        if name in _COMMAND_FLAGS:
            return f"{place}: this is no setting. Pass {flag_of(name)} on the command line."
        if spell is _variable and name.startswith("no_") and name[3:] in Settings.model_fields:
            return f"{place}: there is no such option. Set {_variable(name[3:])}=false."
        if field == "sources" and name in Settings.model_fields:
            return f"{place}: this option holds for the whole run. Move it above the first [table]."
        close = difflib.get_close_matches(name, TABLES.get(field, Settings).model_fields)
        advice = f"Did you mean {close[0]}?" if close else "See corpusmill run --help."
        return f"{place}: there is no such option. {advice}"
    if field in options_with(Trait.SECRET):
        return f"{place}: give a URL that starts with http:// or https://."
    shown = repr(
        fault["input"][-1] if field in BY_NAME and isinstance(fault["input"], list) else fault["input"]
    )
    if ":/" in shown:  # A URL may hold credentials.
        shown = "the value"
    return f"{place}: {shown} will not do: {cause[0].lower()}{cause[1:]}."


def _as_it_was_set(fault: Diagnostic, layers: list[_Layer]) -> str:
    """With its option spelled as a key or a variable, if that is how the user wrote it."""
    key = (fault.option or "").removeprefix("no_")
    spell = next((layer.spell for layer in layers if key in layer.values), _flag)
    return fault if spell is _flag or fault.source else fault.spelling(spell(key))
