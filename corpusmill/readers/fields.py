"""The one way to pick a file's text field, and to take a record's text from it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from corpusmill.errors import DataError
from corpusmill.readers.streams import to_utf8
from corpusmill.settings.model import ReadOptions

USUAL = ("text", "content", "document", "body", "passage")


class Kind(IntEnum):
    """What a field holds. Where records differ, the highest counts."""

    OTHER = 0
    NULL = 1
    LIST = 2
    BINARY = 3
    STRING = 4


class NoTextField(DataError):
    """None of a file's fields is known to be its text."""


@dataclass(frozen=True)
class Fields:
    """Where a record's text is."""

    names: tuple[str, ...]
    joined: bool = True  # Every name or path gives a part. Otherwise the first that a record has gives all.
    past_empty: int = 0  # Among this many first names, an empty value defers to the next.

    def text_of(self, record: Mapping[str, Any]) -> bytes | None:
        """The text, empty if there is none, or None if it is a number or an object."""
        if not self.joined:
            return _joined([self._first_value(record)])
        parts = [_joined(list(_values_at(record, path))) for path in self.names]
        return None if None in parts else b"\n".join(filter(None, parts))

    def _first_value(self, record: Mapping[str, Any]) -> Any:
        for name in self.names[: self.past_empty]:
            if record.get(name):
                return record[name]
        for name in self.names:
            if record.get(name) is not None:
                return record[name]
        return next((record[key] for name in USUAL for key in record if key.lower() == name), None)


def pick_columns(seen: Mapping[str, Kind], options: ReadOptions, place: str, *, guess: bool = True) -> Fields:
    """Choose among a table's fields. `seen` has nested ones too, by path, each after its parent."""
    wanted = options.text_column
    if wanted and all(seen.get(name) for name in wanted):
        return Fields(tuple(wanted))
    if wanted and not options.text_fallback:
        name = next(name for name in wanted if not seen.get(name))
        cause = f"the field {name!r} holds no text" if name in seen else f"there is no field {name!r}"
        raise _no_text_field(place, cause, seen)
    spelled = [key for name in USUAL for key in sorted(seen, reverse=True) if key.lower() == name]
    if options.text_fallback:
        spelled.sort(key=lambda key: key not in USUAL)
    if usual := [key for key in spelled if seen[key] > Kind.NULL] or [key for key in spelled if seen[key]]:
        return Fields((usual[0],))
    if spelled:
        raise _no_text_field(place, f"the field {spelled[0]!r} holds no text", seen)
    outer = [key for key in seen if not _is_nested(key, seen) and not key.startswith("__index_level_")]
    best = max((seen[key] for key in outer), default=Kind.OTHER)
    candidates = [key for key in outer if seen[key] == best and best > Kind.NULL and guess]
    if len(candidates) != 1:
        cause = "several fields could be the text" if candidates else "there is no text field"
        raise _no_text_field(place, cause, seen)
    return Fields((candidates[0],))


def pick_keys(
    seen: Mapping[str, Kind], options: ReadOptions, place: str, *, guess: bool
) -> tuple[Fields, tuple[str, ...]]:
    """Choose for JSON, whose records may differ. Also gives the names of the file's own field."""
    wanted = tuple(options.text_column)
    is_plain = len(wanted) == 1 and not _is_nested(wanted[0], seen)
    if wanted and all(name in seen for name in wanted) and not (options.text_fallback and is_plain):
        return Fields(wanted), wanted
    own = pick_columns(seen, options, place, guess=guess).names
    # A usual name outranks a guess, in case the sample missed it.
    names = own + USUAL if own[0].lower() in USUAL else USUAL + own
    preferred = tuple(dict.fromkeys(wanted[:1] + USUAL[:3])) if options.text_fallback else ()
    return Fields(tuple(dict.fromkeys(preferred + names)), joined=False, past_empty=len(preferred)), own


def note_fields(record: Mapping[str, Any], seen: dict[str, Kind], depth: int, prefix: str = "") -> None:
    """Add a JSON record's fields to `seen`, down to `depth` levels."""
    for key, value in record.items():
        items = list(_flat(value))
        kind = Kind.OTHER if items else Kind.NULL
        if items and all(isinstance(item, str) for item in items):
            kind = Kind.STRING if isinstance(value, str) else Kind.LIST
        seen[prefix + key] = max(kind, seen.get(prefix + key, kind))
        for item in items if depth > 1 else []:
            if isinstance(item, dict):
                note_fields(item, seen, depth - 1, f"{prefix}{key}.")


def _no_text_field(place: str, cause: str, seen: Mapping[str, Kind]) -> NoTextField:
    shown = ", ".join(repr(name[:60]) for name in list(seen)[:40]) + (", ..." if len(seen) > 40 else "")
    return NoTextField(
        f"{place}: {cause}. Its fields are: {shown or 'none'}. "
        "Name the right one with --text-column, or leave the file out with --exclude."
    )


def _is_nested(path: str, seen: Mapping[str, Kind]) -> bool:
    return "." in path and path.rpartition(".")[0] in seen


def _flat(value: Any) -> Iterator[Any]:
    """A value, or the items of lists within lists, without nulls."""
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), list):
            pending.extend(reversed(item))
        elif item is not None:
            yield item


def _values_at(record: Mapping[str, Any], path: str) -> Iterator[Any]:
    """The values at a path. A key that is spelled like the path comes before a step into an object."""
    if path in record:
        yield record[path]
    elif "." in path:
        key, _, rest = path.partition(".")
        for item in _flat(record.get(key)):
            if isinstance(item, dict):
                yield from _values_at(item, rest)


def _joined(values: list[Any]) -> bytes | None:
    items = list(_flat(values))
    if not all(isinstance(item, str | bytes) for item in items):
        return None
    if not any(items):
        return b""
    return b"\n".join(to_utf8(item) if isinstance(item, str) else item for item in items)
