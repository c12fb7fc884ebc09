"""Blanks: stand-ins for the messages' contents, which show that a template only copies them.

A blank can be added to text, trimmed and written out. Any other use raises `Inspected`. So if a template
renders blanks without that, it writes the same around any contents, and one rendering serves all conversations
with the same roles. Rendering is otherwise the largest cost of a short conversation.
"""

from typing import Any, NoReturn

from jinja2.filters import do_trim

BLANK = "\ud803"  # A written blank is its number between two of these lone surrogates.


class Inspected(BaseException):
    """It is no `Exception`, since Jinja would catch those and go on with a default."""


class Blanked:
    """A text with blanks in it. Blank 2n is message n's content, and 2n + 1 is the same trimmed."""

    __slots__ = ("_number", "_written")

    def __init__(self, written: str, number: int | None = None) -> None:
        self._written, self._number = written, number

    def __add__(self, other: Any) -> "Blanked":
        return Blanked(self._written + _as_text(other))

    def __radd__(self, other: Any) -> "Blanked":
        return Blanked(_as_text(other) + self._written)

    def _refuse(self, *_: Any) -> NoReturn:
        raise Inspected

    __str__ = __repr__ = __format__ = __bool__ = __len__ = __iter__ = __contains__ = _refuse
    __eq__ = __ne__ = __hash__ = __getitem__ = __getattr__ = __int__ = __float__ = _refuse


def blank(number: int) -> Blanked:
    return Blanked(f"{BLANK}{number}{BLANK}", number)


def write(value: Any) -> Any:
    """Jinja's `finalize`, through which everything passes on its way to the output."""
    return value._written if type(value) is Blanked else value


def trim(value: Any, chars: str | None = None) -> Any:
    if type(value) is Blanked and value._number is not None and chars is None:
        return blank(value._number | 1)
    return do_trim(value, chars)


def is_string(value: Any) -> bool:
    return type(value) is Blanked or isinstance(value, str)


def as_format(text: str) -> str:
    """A text with written blanks, for `str.format`."""
    parts = text.replace("{", "{{").replace("}", "}}").split(BLANK)
    return "".join(f"{{{part}}}" if at % 2 else part for at, part in enumerate(parts))


def _as_text(value: Any) -> str:
    if type(value) not in (str, Blanked):
        raise Inspected
    return str(write(value))
