"""JSON one record at a time: the slow path, which defines what the kernels must give."""

import json
import re
from typing import Any

import orjson

from corpusmill.readers.encoding import to_text, to_utf8
from corpusmill.readers.fields import Fields

BLANK, NOT_JSON = object(), object()
# Takes raw control characters, NaN, lone surrogates and integers of any length.
_LENIENT = json.JSONDecoder(strict=False, parse_int=float)
# A string that is never closed runs to the end. Trying again at each later quote would be quadratic.
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]')
_STRING_START = re.compile(rb'"(?:[^"\\]|\\.){4096}[^"\\]{0,8}')
_MAX_DEPTH = 100
_OUTLINE_BYTES = 1 << 20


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
            return _LENIENT.decode(to_text(_pruned(to_utf8(text), outline=False)))
    except (ValueError, RecursionError):
        return NOT_JSON


def outline(line: bytes | memoryview) -> Any:
    """As `parse`, but of a long line only enough to show its fields, so that it takes little memory."""
    return parse(bytes(line) if len(line) <= _OUTLINE_BYTES else _pruned(line, outline=True))


def parse_view(line: memoryview) -> Any:
    """As `parse`, but a long line that was cut is found out before it takes many times its size."""
    is_faulty = len(line) > _OUTLINE_BYTES and outline(line) is NOT_JSON
    return NOT_JSON if is_faulty else parse(bytes(line))


def text_of(value: Any, fields: Fields) -> bytes | None:
    """A parsed line's text, or None if it is malformed."""
    if isinstance(value, str):
        return to_utf8(value)
    return fields.text_of(value) if isinstance(value, dict) else None


def _pruned(line: bytes | memoryview, *, outline: bool) -> bytes:
    """The JSON with null for whatever is nested too deeply for Python.

    An outline also shortens long strings, and keeps no more objects and arrays once it is long.
    """
    kept = bytearray()
    depth = copied = pruned_at = 0
    for token in _STRING_OR_BRACKET.finditer(line):
        start, end = token.span()
        if line[start] in b"[{":
            depth += 1
            is_full = outline and len(kept) + start - copied > _OUTLINE_BYTES
            if not pruned_at and (depth == _MAX_DEPTH or is_full):
                kept += bytes(line[copied:start]) + b"null"
                pruned_at = depth
        elif line[start] in b"]}":
            if depth == pruned_at:
                copied, pruned_at = end, 0
            depth -= 1
        elif outline and not pruned_at and end - start > 1 << 16:
            kept += line[copied : (_STRING_START.match(line, start) or token).end()]
            copied = end - 1
    return bytes(kept if pruned_at else kept + line[copied:])
