"""Flags, made from the fields of the settings."""

import argparse
from collections.abc import Collection
from typing import Any, NoReturn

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
                group.add_argument(flag_of(name), **flag_options(field))
    files = parser.add_argument_group(
        "Settings from files (flags beat CORPUSMILL_* variables, which beat these)"
    )
    files.add_argument(
        "--config", metavar="FILE", help="A TOML file with keys as the flags. Beats the preset."
    )
    files.add_argument("--preset", metavar="NAME", help=f"{', '.join(preset_names())}, or a TOML file.")


def flag_options(field: FieldInfo) -> dict[str, Any]:
    """What argparse needs for a field. Values stay text, for the model to check; None means not given."""
    text, option = field.description or "", model.Option.of(field)
    if field.annotation is bool:
        return {"action": argparse.BooleanOptionalAction, "help": text + (" On by default." * field.default)}
    repeatable = model.takes_several(field) or model.Trait.CUMULATIVE in option.traits
    if repeatable:
        text += " Repeatable."
    elif not field.is_required() and field.default is not None:
        text += f" Default: {field.default}."
    choices = model.choices_of(field.annotation)
    return {
        "action": "append" if repeatable else "store",
        "metavar": f"{{{','.join(choices)}}}" if choices else option.placeholder,
        "help": text.replace("%", "%%"),
    }


def settings_from(arguments: argparse.Namespace) -> model.Settings:
    given = {name: getattr(arguments, name, None) for name in model.Settings.model_fields}
    flags = {name: value for name, value in given.items() if value is not None}
    return load_settings(flags, config=arguments.config, preset=arguments.preset)
