"""Values of options as people type them. Each function converts or checks one, and raises `ValueError` with advice."""

import codecs
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

_URL = re.compile(r"[A-Za-z][\w+.-]*://")
_COUNT = re.compile(r"(\d+(?:\.\d+)?(?:e\d\d?)?) ?([kmbt]?)")
_SCALES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


def each_text(value: Any, convert: Callable[[str], str]) -> Any:
    """Convert a string, or those in a list or a table. Anything else is left for the model to judge."""
    if isinstance(value, dict):
        return {key: each_text(item, convert) for key, item in value.items()}
    if isinstance(value, list):
        return [each_text(item, convert) for item in value]
    return convert(value) if isinstance(value, str) else value


def trimmed_path(path: str) -> str:
    """Without the space that was typed or pasted around it, unless a file has that very name."""
    if os.path.lexists(path):
        return path
    if path.isspace() or len(path.strip().splitlines()) > 1:
        raise ValueError("write one path or name, on one line")
    return path.strip()


def location(value: Any) -> Any:
    for method in ("save_to_disk", "save_pretrained"):  # Those of datasets and of transformers.
        if hasattr(value, method):
            raise ValueError(
                f"a {type(value).__name__} cannot be read from memory: call its {method}(folder), "
                "and give that folder"
            )
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def resembles_url(place: object) -> bool:
    """Also as a Path, which has made s3://bucket into s3:/bucket, whose parent is s3:."""
    return bool(re.match(r"\s*[A-Za-z][\w+.:-]+:(/|$)", str(place)))


def local_folder(place: Any, otherwise: str = "") -> Any:
    place = place.removeprefix("file://") if isinstance(place, str) else place
    if resembles_url(place):
        raise ValueError(f"give a local folder{otherwise}")
    return place


def folder_or_url(place: Any) -> Any:
    if isinstance(place, str) and _URL.match(place.removeprefix("file://")):
        return place.removeprefix("file://")
    return local_folder(place, ", or a URL such as s3://bucket/tokens as a plain string")


def path_unless_url(place: str | Path) -> str | Path:
    return place if _URL.match(str(place)) else Path(place)


def name_pattern(name: str) -> str:
    if not name or name.startswith(".") or re.search(r"[{}/\\]", name.replace("{source}", "")):
        raise ValueError("use a file name without folders, in which {source} is the only placeholder")
    return name


def file_name(name: str) -> str:
    if not re.fullmatch(r"[^./\\][^/\\]*", name):
        raise ValueError("use a file name without folders, such as wiki_train.bin")
    return name


def mix_name(name: str) -> str:
    if not re.fullmatch(r"[^./\\\s][^/\\]*", name) or not name.isprintable():
        raise ValueError("use a name without folders, such as phase2")
    return name


def text_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("not a text encoding; try cp949, shift_jis, utf-16 or latin-1") from None
    return codecs.lookup(name).name


def token_count(value: Any) -> Any:
    """A count such as 2000000, 2,000,000, 2e6 or 2M, as a number."""
    if not isinstance(value, str):
        return value
    match = _COUNT.fullmatch(re.sub(r"[,_](?=\d{3}(\D|$))", "", value.strip().lower()))
    if not match or (count := Fraction(match[1]) * _SCALES[match[2]]).denominator != 1:
        raise ValueError("write a whole number of tokens, such as 2000000, 500M, 10B or 1.5T")
    return int(count)


def _pairs(value: Any, form: str) -> list[str] | None:
    """The items of a table, if it was given as flags are."""
    if not isinstance(items := as_list(value), list | tuple):
        return None
    if not all(isinstance(pair, str) and "=" in pair for pair in items):
        raise ValueError(f"write {form}")
    return list(items)


def by_name(value: Any) -> Any:
    """A table, NAME=VALUE, or a list of such, in which a later value replaces an earlier one of its name."""
    return dict(_entries(value))


def lists_by_name(value: Any) -> Any:
    """Likewise, but the values of one name are gathered. An empty one replaces those before it, and stays."""
    lists: dict[str, list[Any]] = {}
    for name, given in _entries(value):
        for item in given or [""] if isinstance(given, list) else [given]:
            lists[name] = [*lists.get(name, []), item] if item else [""]
    return lists


def _entries(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, str) and (pair := re.fullmatch(r"\s*([\w.-]+)\s*=(.*)", value, re.DOTALL)):
        value = {pair[1]: pair[2]}
    if isinstance(value, list | tuple):
        yield from chain.from_iterable(map(_entries, value))
    elif not isinstance(value, dict):
        raise ValueError("write NAME=VALUE, with a name of letters, digits and underscores")
    for name, its in value.items() if isinstance(value, dict) else ():
        if isinstance(its, dict):  # TOML reads meta.url = ... as a table.
            yield from _entries({f"{name}.{key}": inner for key, inner in its.items()})
        else:
            yield name, its.strip() if isinstance(its, str) else location(its)


def script_shares(value: Any) -> Any:
    if (pairs := _pairs(value, "NAME=SHARE, such as hangul=0.1")) is not None:
        value = dict(pair.split("=", 1) for pair in pairs)
    if isinstance(value, dict):
        return {str(name).strip().lower(): share for name, share in value.items()}
    return value


def mix_weights(value: Any) -> Any:
    if (pairs := _pairs(value, "NAME=WEIGHT, such as wiki=10")) is not None:
        weights = [[part.strip() for part in pair.rsplit("=", 1)] for pair in pairs]
        if twice := [name for name, count in Counter(name for name, _ in weights).items() if count > 1]:
            raise ValueError(f"{twice[0]!r} is named twice; give it one weight")
        return dict(weights)
    for name, weight in value.items() if isinstance(value, dict) else ():
        if isinstance(weight, dict):
            raise ValueError(f'put a name with a dot in quotes, as in "{name}.{next(iter(weight), "")}" = 10')
    return value


def template_variables(value: Any) -> Any:
    if (pairs := _pairs(value, "KEY=VALUE, such as enable_thinking=false")) is not None:
        value = {key.strip(): _json_or_text(text) for key, text in (pair.split("=", 1) for pair in pairs)}
    if isinstance(value, dict) and (taken := {"messages", "add_generation_prompt"} & value.keys()):
        raise ValueError(f"{min(taken)} is set by the run; leave it out")
    return json.loads(json.dumps(value, default=str))  # A date in TOML becomes text.


def _json_or_text(text: str) -> Any:
    """Python's True, False and None count too: as text, all three would be true to a template."""
    spelling = {"True": "true", "False": "false", "None": "null"}.get(text, text)
    with suppress(ValueError):
        return json.loads(spelling, parse_constant=str)
    return text


def role_pairs(value: Any) -> Any:
    """A table of roles, as ROLE=FIELD pairs."""
    if not isinstance(value, dict):
        return as_list(value)
    listed = {role: its if isinstance(its, list) else [its] for role, its in value.items()}
    return [f"{role}={field}" for role, fields in listed.items() for field in fields]


def known_roles(pairs: list[str]) -> list[str]:
    if not all(re.match(r"(system|user|assistant|messages|ignore)=.", pair) for pair in pairs):
        raise ValueError("write ROLE=FIELD, where ROLE is system, user, assistant, messages or ignore")
    roles = [pair.partition("=")[0] for pair in pairs if not pair.startswith(("system=", "ignore="))]
    if roles not in ([], ["messages"]) and set(roles) != {"user", "assistant"}:
        raise ValueError("name the fields of both user and assistant, or one field of messages")
    return pairs
