"""Names and quantities as people should see them."""

import re
from collections.abc import Iterable

Ranges = tuple[tuple[int, int], ...]  # Of characters: the first and last code point of each.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line that a terminal shows and does not obey: control characters are spelled out."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def legible(text: str) -> str:
    """Line breaks and tabs stay, and whatever else a terminal would obey is spelled out."""
    return "\n".join("\t".join(map(printable, line.split("\t"))) for line in text.split("\n"))


def shortened(text: str, size: int) -> str:
    return text if len(text) <= size else f"{text[:size]}…"


def storable(text: str) -> str:
    """Text that UTF-8 can hold. A file name need not be: its stray bytes are spelled out."""
    stored = text.encode(errors="backslashreplace").decode()
    return text if stored == text else stored  # So a diagnostic stays one.


def quoted(names: Iterable[str]) -> str:
    """Names for a sentence, in which one such as `all` must not read as a word."""
    return ", ".join(map(repr, names))


def format_bytes(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"
