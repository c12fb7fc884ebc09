"""JSON one record at a time: the slow path, which defines what the kernels must give."""

import json
import re
from typing import Any

import orjson

from corpusmill.readers.fields import Fields
from corpusmill.readers.streams import to_text, to_utf8

BLANK, NOT_JSON = object(), object()
# Takes raw control characters, NaN, lone surrogates and integers of any length.
_LENIENT = json.JSONDecoder(strict=False, parse_int=float)
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}]')
_MAX_DEPTH = 100


def parse(line: bytes) -> Any:
    """The line's value, or `BLANK`, or `NOT_JSON`."""
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        text = to_text(line).strip().lstrip("\ufeff")  # Files that were joined keep their marks.
    if not text.strip():
        return BLANK
    try:
        try:
            return _LENIENT.decode(text)
        except RecursionError:
            return _LENIENT.decode(_without_depths(text))
    except (ValueError, RecursionError):
        return NOT_JSON


def text_of(value: Any, fields: Fields) -> bytes | None:
    """A parsed line's text, or None if it is malformed."""
    if isinstance(value, str):
        return to_utf8(value)
    return fields.text_of(value) if isinstance(value, dict) else None


def _without_depths(text: str) -> str:
    """The JSON with 0 in place of whatever is nested too deeply for Python."""
    kept, depth, start = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(text):
        if token[0] in ("[", "{"):
            depth += 1
            if depth == _MAX_DEPTH:
                kept.append(text[start : token.start()] + "0")
                start = len(text)
        elif token[0] in ("]", "}"):
            if depth == _MAX_DEPTH:
                start = token.end()
            depth -= 1
    return "".join(kept) + text[start:]
