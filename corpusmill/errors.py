"""The faults that corpusmill reports. Each message names the place, the cause and the way out."""

from importlib import import_module
from types import ModuleType


class CorpusmillError(Exception):
    """A fault that trying again will not mend. Passing faults are plain `OSError`s."""


class SettingsError(CorpusmillError, ValueError):
    """The settings cannot work; raised before any work is done."""


class DataError(CorpusmillError):
    """A source cannot be read without losing something."""


class OutputError(CorpusmillError, ValueError):
    """Stored files are missing, damaged, locked or not the ones expected."""


class Stopped(CorpusmillError):
    """The run was asked to stop."""

    def __str__(self) -> str:
        return "The run was stopped. Finished parts are kept: run it again to go on."


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise SettingsError(
            f"{purpose} needs the {module} package, which cannot be imported ({error}). "
            f"Install it with: pip install 'corpusmill[{extra}]'"
        ) from error
