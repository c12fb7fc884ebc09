"""Reading the options of a mix, as people type them."""

import re
from collections import Counter
from fractions import Fraction
from typing import Any

_COUNT = re.compile(r"(\d+(?:\.\d+)?(?:e\d\d?)?) ?([kmbt]?)")
_SCALES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


def token_count(value: Any) -> Any:
    """A count such as 2000000, 2,000,000, 2e6 or 2M, as a number."""
    if not isinstance(value, str):
        return value
    match = _COUNT.fullmatch(re.sub(r"[,_](?=\d{3}(\D|$))", "", value.strip().lower()))
    if not match or (count := Fraction(match[1]) * _SCALES[match[2]]).denominator != 1:
        raise ValueError("write a whole number of tokens, such as 2000000, 500M, 10B or 1.5T")
    return int(count)


def mix_name(name: str) -> str:
    if not re.fullmatch(r"[^./\\\s][^/\\]*", name) or not name.isprintable():
        raise ValueError("use a name without folders, such as phase2")
    return name


def weights(value: Any) -> Any:
    """NAME=WEIGHT pairs, or a table, as a table."""
    value = [value] if isinstance(value, str) else value
    if isinstance(value, list | tuple):
        if not all(isinstance(pair, str) and "=" in pair for pair in value):
            raise ValueError("write NAME=WEIGHT, such as wiki=10")
        pairs = [[part.strip() for part in pair.rsplit("=", 1)] for pair in value]
        if twice := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
            raise ValueError(f"{twice[0]} is named twice; give it one weight")
        return dict(pairs)
    for name, weight in value.items() if isinstance(value, dict) else ():
        if isinstance(weight, dict):
            raise ValueError(f'put a name with a dot in quotes, as in "{name}.{next(iter(weight), "")}" = 10')
        if str(name).replace("-", "_") in ("mix_tokens", "max_epochs", "mix_name", "mix_after"):
            raise ValueError(f"{name} is an option, not a source; move it above the first [table]")
    return value
