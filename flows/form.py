"""The form in Prefect's UI, made from the fields of the settings, and messages in that form's words.

The only thing that Prefect's forms can hide is a tab that is not chosen. So each group of options is a choice
between "Defaults", which shows nothing, and "Change". A deployment's parameters stay flat all the same: the
form passes on the keys that it does not show, and the API still takes and checks each of them.
"""

import re
from collections.abc import Mapping
from typing import Any

from prefect.context import FlowRunContext
from prefect.runtime import deployment
from pydantic import BaseModel

from corpusmill.settings import Settings
from corpusmill.text import printable

_OFTEN_SET = ("input", "tokenizer", "output", "only", "limit", "force")
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "pattern"}
_BOUNDS |= {"additionalProperties"}  # The values of a table, such as the weights of a mix.
_FLAG = re.compile(r"(?<![^\s(])(?P<verb>[Pp]ass )?(?:--(?P<off>no-)?(?P<name>[a-z][a-z-]*)|INPUT)(?![\w/-])")
_VALUE = re.compile(r" (?!(?:or|and|to|with|if|for)\b)[\w']")


def _groups() -> dict[str, type[BaseModel]]:
    """The classes that the settings are made of, by name, in the order of `--help`."""
    bases = reversed(Settings.__mro__[1:])
    return {base.__name__: base for base in bases if issubclass(base, BaseModel) and base is not BaseModel}


def _title(name: str) -> str:
    return name.replace("_", " ").title()


def _help(name: str) -> str:
    field = Settings.model_fields[name]
    if field.is_required() or field.default in (None, [], {}):
        return str(field.description)
    default = {True: "on", False: "off"}[field.default] if field.annotation is bool else field.default
    return f"{field.description} Default: {default}."


def folded(schema: Mapping[str, Any], deployed: Settings) -> dict[str, Any]:
    """The settings' JSON schema, with only what is often set, or what this deployment sets, left in sight."""
    hidden = {
        name: field | {"title": _title(name), "description": _help(name)}
        for name, field in schema["properties"].items()
    }
    changed = [name for name in hidden if getattr(deployed, name) != Settings.model_fields[name].default]
    shown = {name: hidden.pop(name) for name in dict.fromkeys([*_OFTEN_SET, *changed, "sources"])}
    checked = {f"^{name}$": field for name, field in hidden.items()}
    for key, group in _groups().items():
        if fields := {name: _unbounded(hidden.pop(name)) for name in group.model_fields if name in hidden}:
            opened = {"type": "object", "properties": _in_order(fields), "additionalProperties": False}
            shown[key] = {
                "title": group.__doc__,
                "description": f"{', '.join(map(_title, fields))}.",
                "anyOf": [{"type": "null", "title": "Defaults"}, opened | {"title": "Change"}],
                "default": None,
            }
    return {**schema, "properties": _in_order(shown | hidden), "patternProperties": checked}


def _unbounded(field: dict[str, Any]) -> dict[str, Any]:
    """The forms refuse a bad value in a group without naming it, so the run is left to check its bounds."""
    kept = {key: value for key, value in field.items() if key not in _BOUNDS}
    return kept | ({"anyOf": list(map(_unbounded, kept["anyOf"]))} if "anyOf" in kept else {})


def _in_order(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: field | {"position": number} for number, (name, field) in enumerate(fields.items())}


def unfolded(given: Mapping[str, Any]) -> dict[str, Any]:
    """What the form sent, as flat settings."""
    flat = dict(given)
    for key in _groups():
        flat |= flat.pop(key, None) or {}
    return flat


def is_deployed() -> bool:
    """Within a flow that no deployment started, `deployment.id` would ask the server each time."""
    context = FlowRunContext.get()
    return bool(context.flow_run.deployment_id if context and context.flow_run else deployment.id)


def worded(message: str) -> str:
    """A message for Prefect's UI. A run of the deployment has no command line, so there flags become fields."""
    return printable(_FLAG.sub(_as_field, message) if is_deployed() else message)


def _as_field(flag: re.Match[str]) -> str:
    name = (flag["name"] or "input").replace("-", "_")
    if name not in Settings.model_fields:  # It is another program's.
        return flag[0]
    verb = {"Pass ": "Set ", "pass ": "set ", None: ""}[flag["verb"]]
    field = f"{verb}“{_title(name)}”{' off' if flag['off'] else ''}"
    if flag.string.startswith(" --", flag.end()):
        return f"{field} with"
    takes_value = verb and Settings.model_fields[name].annotation is not bool
    return f"{field} to" if takes_value and _VALUE.match(flag.string, flag.end()) else field
