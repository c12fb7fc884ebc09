"""Unicode character classes as the reference libraries define them, which differs from `unicodedata`."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
from numpy.typing import NDArray

POINTS = 1 << 21  # As many as four bytes can spell, so that no decoded value lies outside a table.
# The releases that the tests have compared with these classes on every character.
_TESTED_VERSIONS = {"tokenizers": ("0.22.", "0.23.", "1.0."), "tiktoken": ("0.14.",)}


@cache
def _classes() -> dict[str, str]:
    return tomllib.loads(files(__package__).joinpath("unicode.toml").read_text("ascii"))


def ranges(name: str) -> list[range]:
    """The code points of a class in unicode.toml."""
    return parse_ranges(_classes()[name])


def parse_ranges(text: str) -> list[range]:
    ends = (entry.split("-") for entry in text.split())
    return [range(int(pair[0], 16), int(pair[-1], 16) + 1) for pair in ends]


def points(name: str) -> list[int]:
    return [point for span in ranges(name) for point in span]


def class_table(values: dict[str, int], dtype: type[np.integer[Any]], default: int = 0) -> NDArray[Any]:
    """By code point: the value of the last of these classes that it is in."""
    table = np.full(POINTS, default, dtype)
    for name, value in values.items():
        for span in ranges(name):
            table[span.start : span.stop] = value
    return table


def is_tested(versions: dict[str, str]) -> bool:
    """Whether these releases were tested. A newer one may know characters that are unassigned here."""
    return all(version.startswith(_TESTED_VERSIONS.get(library, "")) for library, version in versions.items())
