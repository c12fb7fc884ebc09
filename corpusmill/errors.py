"""The faults that corpusmill reports. Each message names the place, the cause and the way out."""

import errno
from importlib import import_module
from types import ModuleType

from corpusmill.text import storable

# Faults that waiting does not mend, each with its way out.
_FULL = "Free some space, or move --output or --cache-dir; finished parts are kept."
_FORBIDDEN = "Change the permissions, or use another folder."
_LASTING = {
    errno.ENOSPC: _FULL,
    errno.EDQUOT: _FULL,
    errno.EFBIG: "Raise the limit on file size, or write to another file system.",
    errno.EACCES: _FORBIDDEN,
    errno.EPERM: _FORBIDDEN,
    errno.EROFS: "Use a folder that can be written to.",
    errno.ENAMETOOLONG: "Use a shorter name.",
    errno.ENOTDIR: "Move the file that is in the way.",
    errno.EEXIST: "Move the file that is in the way.",
}


class CorpusmillError(Exception):
    """A fault that trying again will not mend. Transient faults are plain `OSError`s."""


class SettingsError(CorpusmillError, ValueError):
    """The settings cannot work; raised before any work is done."""


class DataError(CorpusmillError):
    """A source cannot be read without losing something."""


class TooMuchLost(DataError):
    """Too many of a source's records would be dropped."""

    def __init__(self, message: str, records: int, dropped: dict[str, int]) -> None:
        super().__init__(message, records, dropped)
        self.records, self.dropped = records, dict(sorted(dropped.items()))

    def __str__(self) -> str:
        return str(self.args[0])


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
            f"In your checkout of corpusmill, run: pip install '.[{extra}]'"
        ) from error


def is_transient(error: BaseException) -> bool:
    """Whether trying again may help: after an I/O fault, but never for bad data or settings."""
    return (
        isinstance(error, OSError) and error.errno not in _LASTING and not isinstance(error, PermissionError)
    )


def explain(error: BaseException, place: object) -> str:
    """A fault as one message that names place, cause and way out."""
    if isinstance(error, CorpusmillError):
        message = str(error)
    elif isinstance(error, OSError):
        way_out = _LASTING.get(error.errno or 0, "Check the storage and run again; finished parts are kept.")
        message = f"{error.filename or place}: {str(error.strerror or error).rstrip('.')}. {way_out}"
    elif isinstance(error, MemoryError):
        message = f"{place}: out of memory. Lower --workers, or leave out --dedup, --shuffle and best-fit."
    else:
        message = f"{place}: {type(error).__name__}: {error}. Please report this bug."
    return storable(message)
