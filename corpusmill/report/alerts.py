"""The errors and warnings of a run's sources, with those that say the same thing side by side."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_WORD = re.compile(r"(?<!\S)[A-Za-z]+(?=[,:;.]?(?!\S))")  # Not a number, a file's name or a quotation.
_TELLING_WORDS = 4


class Alert(NamedTuple):
    anchor: str  # Of the source's section.
    source: str
    text: str


def group_alike(alerts: Iterable[Alert]) -> list[list[Alert]]:
    """Group the alerts that begin with the same plain words, the largest group first.

    Manifests keep warnings as sentences, so their wording is all that tells their kind.
    """
    groups: dict[tuple[str, ...], list[Alert]] = {}
    for alert in alerts:
        groups.setdefault(tuple(_WORD.findall(alert.text)[:_TELLING_WORDS]), []).append(alert)
    return sorted(groups.values(), key=len, reverse=True)
