"""The one way to pick a file's text field, and to take a record's text from it."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

from corpusmill.errors import DataError
from corpusmill.readers.encoding import NAME_THE_ENCODING, to_utf8
from corpusmill.settings.model import ReadOptions

Record = Mapping[str, Any]
USUAL = ("text", "content", "document", "body", "passage")
# The fields of conversations: a list of messages, or a question and its answer.
LISTS = ("messages", "conversations", "conversation")
PAIRS = (("instruction", "output"), ("prompt", "completion"), ("prompt", "response"), ("question", "answer"))
# A file's only record may be one document of several parts, but with more than these it may be a corpus.
MOST_PARTS = 20
_PANDAS_INDEX = re.compile(r"|Unnamed: \d+|__index_level_\d+__")


class Kind(IntEnum):
    """What a field holds. Where records differ, the highest counts."""

    OTHER = 0
    NULL = 1
    LIST = 2
    BINARY = 3
    STRING = 4


class NoTextField(DataError):
    """None of a file's fields is known to be its text."""


class Fields(NamedTuple):
    """Where a record's text is."""

    names: tuple[str, ...]
    joined: bool = True  # Every name or path gives a part. Otherwise the first that a record has gives all.
    past_empty: int = 0  # Among this many first names, an empty value defers to the next.
    chat: tuple[str, ...] | None = None  # With --chat, its --chat-field. The text is then the record as JSON.
    are_pairs: bool = False  # Its records are preference pairs.

    def text_of(self, record: Record) -> bytes | None:
        """The text, empty if there is none, or None if it is a number or an object."""
        if not self.joined:
            return _joined([self._first_value(record)])
        parts = [_joined(list(values_at(record, path))) for path in self.names]
        return None if None in parts else b"\n".join(filter(None, parts))

    def _first_value(self, record: Record) -> Any:
        for name in self.names[: self.past_empty]:
            if record.get(name):
                return record[name]
        for name in self.names:
            if record.get(name) is not None:
                return record[name]
        return next((record[key] for name in USUAL for key in record if key.lower() == name), None)


def pick_columns(
    seen: Mapping[str, Kind], options: ReadOptions, place: str, sample: Iterable[Record] | None
) -> tuple[Fields, str | None]:
    """Choose among a table's fields, and give the start of a value if the choice is a guess.

    `seen` has nested fields too, by path, each after its parent. The sample is read only for a guess,
    and without one there is none.
    """
    wanted = options.text_column
    if wanted and all(seen.get(name) for name in wanted):
        return Fields(tuple(wanted)), None
    if wanted and not options.text_fallback:
        name = next(name for name in wanted if not seen.get(name))
        cause = f"the field {name!r} holds no text" if name in seen else f"there is no field {name!r}"
        raise _no_text_field(place, cause, seen)
    spelled = [key for name in USUAL for key in sorted(seen, reverse=True) if key.lower() == name]
    if options.text_fallback:
        spelled.sort(key=lambda key: key not in USUAL)
    if usual := [key for key in spelled if seen[key] > Kind.NULL] or [key for key in spelled if seen[key]]:
        return Fields((usual[0],)), None
    if spelled:
        raise _no_text_field(place, f"the field {spelled[0]!r} holds no text", seen)
    if sample is None:
        raise _no_text_field(place, "there is no text field", seen)
    return _guess(seen, place, sample)


def _guess(seen: Mapping[str, Kind], place: str, sample: Iterable[Record]) -> tuple[Fields, str]:
    """Take the only string field, unless another field holds more text at any depth."""
    outer = [key for key in seen if not _is_nested(key, seen) and not _PANDAS_INDEX.fullmatch(key)]
    best = max((seen[key] for key in outer), default=Kind.OTHER)
    candidates = [key for key in outer if seen[key] == best and best > Kind.NULL]
    if len(candidates) != 1:
        cause = "several fields could be the text" if candidates else "there is no text field"
        raise _no_text_field(place, cause, seen)
    name, records = candidates[0], list(sample)
    sizes = {key: text_sizes({key: record.get(key)} for record in records) for key in outer}
    largest = max(outer, key=lambda key: sizes[key].total())
    if sizes[largest].total() > sizes[name].total():
        path = sizes[largest].most_common(1)[0][0]
        raise _no_text_field(place, f"{path!r} holds more text than {name!r}, the only string field", seen)
    fields = Fields((name,))
    example = next(filter(None, map(fields.text_of, records)), b"")
    if example and not sizes[name].total():
        raise _no_text_field(place, f"the binary field {name!r} holds no text", seen)
    return fields, example[:240].decode(errors="replace")[:60]


def count_joined(record: Record, path: str) -> int:
    """How many values a record's text is joined from."""
    return sum(1 for _ in flat(list(values_at(record, path))))


def text_sizes(records: Iterable[Record]) -> Counter[str]:
    """How many characters the records hold at each path."""
    sizes: Counter[str] = Counter()
    pending = [("", record) for record in records]
    while pending:
        prefix, record = pending.pop()
        for key, value in record.items():
            for item in flat(value):
                if isinstance(item, dict):
                    pending.append((f"{prefix}{key}.", item))
                elif isinstance(item, str):
                    sizes[prefix + key] += len(item)
                elif isinstance(item, bytes) and b"\0" not in item:  # Images and sound have NULs.
                    sizes[prefix + key] += len(item.decode(errors="replace"))
    return sizes


def pick_keys(
    seen: Mapping[str, Kind], options: ReadOptions, place: str, sample: Iterable[Record] | None
) -> tuple[Fields, tuple[str, ...], str | None]:
    """Choose as `pick_columns` does for JSON, whose records may differ. Also names the file's own field."""
    wanted = tuple(options.text_column)
    is_plain = len(wanted) == 1 and not _is_nested(wanted[0], seen)
    if wanted and all(name in seen for name in wanted) and not (options.text_fallback and is_plain):
        return Fields(wanted), wanted, None
    (own, *_), example = pick_columns(seen, options, place, sample)
    # A usual name outranks a guess, in case the sample missed it.
    names = own + USUAL if own[0].lower() in USUAL else USUAL + own
    preferred = tuple(dict.fromkeys(wanted[:1] + USUAL[:3])) if options.text_fallback else ()
    return Fields(tuple(dict.fromkeys(preferred + names)), False, len(preferred)), own, example


def note_fields(record: Record, seen: dict[str, Kind], depth: int, prefix: str = "") -> None:
    """Add a JSON record's fields to `seen`, down to `depth` levels."""
    for key, value in record.items():
        if isinstance(value, str):
            seen[prefix + key] = Kind.STRING
            continue
        items = list(flat(value))
        kind = Kind.OTHER if items else Kind.NULL
        if items and all(isinstance(item, str) for item in items):
            kind = Kind.LIST
        seen[prefix + key] = max(kind, seen.get(prefix + key, kind))
        for item in items if depth > 1 else []:
            if isinstance(item, dict):
                note_fields(item, seen, depth - 1, f"{prefix}{key}.")


def list_fields(seen: Collection[str]) -> str:
    return ", ".join(repr(name[:60]) for name in list(seen)[:40]) + ", ..." * (len(seen) > 40) or "none"


def _no_text_field(place: str, cause: str, seen: Mapping[str, Kind]) -> NoTextField:
    advice = "Name the right one with --text-column, or leave the file out with --exclude."
    if any(key in seen for key in LISTS) or any(one in seen and other in seen for one, other in PAIRS):
        advice = (
            "These look like conversations: pass --chat. To read a field as text, name it with --text-column."
        )
    if any("\udcff" in name for name in seen):
        advice = f"Their names are not valid UTF-8. {NAME_THE_ENCODING}"
    return NoTextField(f"{place}: {cause}. Its fields are: {list_fields(seen)}. {advice}")


def _is_nested(path: str, seen: Mapping[str, Kind]) -> bool:
    return "." in path and path.rpartition(".")[0] in seen


def flat(value: Any) -> Iterator[Any]:
    """A value, or the items of lists within lists, without nulls."""
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), list):
            pending.extend(reversed(item))
        elif item is not None:
            yield item


def values_at(record: Record, path: str) -> Iterator[Any]:
    """The values at a path. A key that is spelled like the path comes before a step into an object."""
    if path in record:
        yield record[path]
    elif "." in path:
        key, _, rest = path.partition(".")
        for item in flat(record.get(key)):
            if isinstance(item, dict):
                yield from values_at(item, rest)


def _joined(values: list[Any]) -> bytes | None:
    items = list(flat(values))
    if not all(isinstance(item, str | bytes) for item in items):
        return None
    if not any(items):
        return b""
    return b"\n".join(to_utf8(item) if isinstance(item, str) else item for item in items)
