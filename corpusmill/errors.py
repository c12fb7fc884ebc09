"""Errors, and the diagnostics that errors and warnings carry. Each names the place, the cause and the way out."""

import errno
import traceback
from importlib import import_module
from types import ModuleType
from typing import Any, Self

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


def flag_of(option: str) -> str:
    if option in ("edits", "scores", "rules"):  # Each flag gives one entry of the table.
        return f"--{option[:-1]}"
    return "INPUT" if option == "input" else "--" + option.replace("_", "-")


class Diagnostic(str):
    """An error or a warning as a value. Code decides by its attributes, and never by its words.

    It is also its default wording, since summaries and manifests hold messages as strings.
    As in `logging`, a template that is given nothing to fill in is literal.
    """

    code: str  # The same for all messages of one kind.
    template: str
    arguments: tuple[Any, ...]  # For the template's `{}`.
    source: str | None  # The source that it is about. Its name leads the default wording.
    option: str | None  # The option at fault, for the template's `{option}`.

    def __new__(
        cls, code: str, template: str, *arguments: Any, source: str | None = None, option: str | None = None
    ) -> Self:
        text = template.format(*arguments, option=flag_of(option or "")) if arguments or option else template
        self = super().__new__(cls, storable(text if source is None else f"{source}: {text}"))
        vars(self).update(code=code, template=template, arguments=arguments, source=source, option=option)
        return self

    def __getnewargs_ex__(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self.code, self.template, *self.arguments), {"source": self.source, "option": self.option}

    @classmethod
    def of(cls, message: str) -> "Diagnostic":
        """A plain string is a kind of its own."""
        return message if isinstance(message, Diagnostic) else cls(message, message)

    def about(self, source: str) -> "Diagnostic":
        """As it is worded where this source is named already."""
        if self.source != source:
            return self
        return Diagnostic(self.code, self.template, *self.arguments, option=self.option)

    def spelling(self, option: str) -> str:
        """As it is worded for someone who did not set the option by its flag."""
        return self.template.format(*self.arguments, option=option)


class CorpusmillError(Exception):
    """A fault that trying again will not mend. Transient faults are plain `OSError`s."""

    def __init__(self, *args: object, source: str | None = None) -> None:
        super().__init__(*args)
        self.source = source  # If the fault is a whole source's. Its message then names no place.

    def __str__(self) -> str:
        return str(self.args[0]) if self.source is None else f"{self.source}: {self.args[0]}"


class SettingsError(CorpusmillError, ValueError):
    """The settings cannot work; raised before any work is done."""


class DataError(CorpusmillError):
    """A source cannot be read without losing something."""


class TooMuchLost(DataError):
    """Too many of a source's records would be dropped."""

    def __init__(
        self, message: str, records: int, dropped: dict[str, int], source: str | None = None
    ) -> None:
        super().__init__(message, records, dropped, source=source)
        self.records, self.dropped = records, dict(sorted(dropped.items()))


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


def explain(error: BaseException, subject: object) -> Diagnostic:
    """Any exception as a diagnostic. Its code is where it was raised. `subject` is what was being worked on."""
    source: str | None = str(subject)
    if isinstance(error, CorpusmillError):
        source, text = error.source, str(error if error.source is None else error.args[0])
    elif isinstance(error, OSError):
        way_out = _LASTING.get(error.errno or 0, "Check the storage and run again; finished parts are kept.")
        text = f"{str(error.strerror or error).rstrip('.')}. {way_out}"
        if error.filename:
            source, text = None, f"{error.filename}: {text}"
    elif isinstance(error, MemoryError):
        text = "out of memory. Lower --workers, or leave out --dedup, --shuffle and best-fit."
    else:
        text = f"{type(error).__name__}: {error}. Please report this bug."
    origins = [f"{frame.f_code.co_name}:{line}" for frame, line in traceback.walk_tb(error.__traceback__)]
    # The error keeps it, since a pickle loses the traceback.
    return Diagnostic(vars(error).setdefault("origin", origins[-1] if origins else text), text, source=source)
