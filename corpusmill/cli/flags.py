"""Flags, made from the fields of the settings."""

import argparse
from collections.abc import Collection
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from corpusmill.errors import SettingsError, flag_of
from corpusmill.settings import model
from corpusmill.settings.files import preset_names
from corpusmill.settings.layers import load_settings

_GROUPS = (
    model.Locations,
    model.ReadOptions,
    model.ChatOptions,
    model.FilterOptions,
    model.CompareOptions,
    model.SplitOptions,
    model.LayoutOptions,
    model.MixOptions,
    model.RunOptions,
)
_PLACEHOLDERS = {
    "tokenizer": "T",
    "output": "OUT",
    "only": "NAME",
    "prefer": "NAME",
    "max_repetition": "SHARE",
    "decontaminate": "PATH",
    "similarity": "S",
    "name": "PATTERN",
    "train_file": "FILE",
    "text_column": "FIELD",
    "records": "PATH",
    "separator": "TEXT",
    "encoding": "NAME",
    "include": "GLOB",
    "exclude": "GLOB",
    "where": "SQL",
    "keep_script": "NAME=SHARE",
    "chat_template": "T",
    "chat_field": "ROLE=FIELD",
    "chat_system": "TEXT",
    "chat_arg": "KEY=VALUE",
    "eos_token": "TOKEN",
    "bos_token": "TOKEN",
    "mix": "NAME=WEIGHT",
    "mix_name": "NAME",
    "mix_after": "NAME",
    "dask": "ADDRESS",
    "cache_dir": "DIR",
    "notify_url": "URL",
}


class Parser(argparse.ArgumentParser):
    """Reports a bad command line in one line, like any other bad setting."""

    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message}. See {self.prog} --help.")


def add_settings_flags(parser: argparse.ArgumentParser, only: Collection[str] = ()) -> None:
    for options in _GROUPS:
        group = parser.add_argument_group(options.__doc__)
        for name, field in options.model_fields.items():
            if only and name not in only:
                continue
            if name == "input":
                group.add_argument(name, nargs="?", metavar="INPUT", help=field.description)
            elif not (options is model.ReadOptions and name in model.ChatOptions.model_fields):
                group.add_argument(flag_of(name), **flag_options(name, field))
    files = parser.add_argument_group(
        "Settings from files (flags beat CORPUSMILL_* variables, which beat these)"
    )
    files.add_argument(
        "--config", metavar="FILE", help="A TOML file with keys as the flags. Beats the preset."
    )
    files.add_argument("--preset", metavar="NAME", help=f"{', '.join(preset_names())}, or a TOML file.")


def flag_options(name: str, field: FieldInfo) -> dict[str, Any]:
    """What argparse needs for a field. Values stay text, for the model to check; None means not given."""
    text = field.description or ""
    if field.annotation is bool:
        return {"action": argparse.BooleanOptionalAction, "help": text + (" On by default." * field.default)}
    repeatable = get_origin(field.annotation) in (list, dict) or name == "where"
    if repeatable:
        text += " Repeatable."
    elif not field.is_required() and field.default is not None:
        text += f" Default: {field.default}."
    choices = _choices(field.annotation)
    return {
        "action": "append" if repeatable else "store",
        "metavar": f"{{{','.join(choices)}}}" if choices else _PLACEHOLDERS.get(name, "N"),
        "help": text.replace("%", "%%"),
    }


def _choices(annotation: Any) -> Collection[str]:
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]


def settings_from(arguments: argparse.Namespace) -> model.Settings:
    given = {name: getattr(arguments, name, None) for name in model.Settings.model_fields}
    flags = {name: value for name, value in given.items() if value is not None}
    return load_settings(flags, config=arguments.config, preset=arguments.preset)
