"""Whether a source has the fields that a condition names. Most sources show it in their first records."""

import builtins
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import cast

from corpusmill.readers.batches import parse_lines
from corpusmill.readers.fields import Kind, note_fields
from corpusmill.readers.json.values import outline
from corpusmill.readers.layout import MB, Records
from corpusmill.readers.spans import FileSpan, read_excerpts
from corpusmill.readers.tables.files import table_fields
from corpusmill.readers.types import Span
from corpusmill.readers.where.types import FieldPath, Where, is_text
from corpusmill.text import printable

_START = 64 << 10  # The bytes of each file that are looked at first.
_AT_ONCE = 64  # Files or spans that are searched before the next look at what is still missing.
_FILES_SHOWN, _RECORDS_SHOWN, _FIELDS_SHOWN, _DEPTH_SHOWN = 8, 100, 60, 3


def find_missing_field(
    spans: Sequence[Span],
    where: Where,
    *,
    map: Callable[..., Iterable[set[FieldPath]]] = builtins.map,
    check_stop: Callable[[], None] = lambda: None,
    only_starts: bool = False,
) -> str | None:
    """What to say if no record has one of the fields.

    In JSON, any record may be the first to have a field. So all are searched before one is called missing,
    unless `only_starts` is given.
    """
    missing = {path for path in where.paths if not is_text(path)}
    searches = [(_files(spans), True)] + [(_json_files(spans), False)] * (not only_starts)
    for units, is_start in searches:
        count = 1
        while missing and (some := list(islice(units, count))):
            search = partial(_search, frozenset(missing), is_start, check_stop)
            missing = missing.difference(*map(search, some))
            count = min(2 * count, _AT_ONCE)
    if not missing:
        return None
    names = list(
        dict.fromkeys(name for file in islice(_files(spans), _FILES_SHOWN) for name in _fields(file))
    )
    shown = ", ".join(names[:_FIELDS_SHOWN]) + (", ..." if len(names) > _FIELDS_SHOWN else "")
    field = ".".join(min(missing, key=where.paths.index))
    return (
        f"{where.flag} names the field {printable(field)}, which no record has. The fields are: "
        f"{printable(shown) or 'text'}. A text value needs single quotes, as in 'ko'. If the condition is "
        "meant for other sources, put it in their [sources.NAME] tables."
    )


def _single_files(spans: Sequence[Span]) -> Iterator[FileSpan]:
    for span in cast(Sequence[FileSpan], spans):
        for file, layout in zip(span.files, span.layouts, strict=True):
            yield replace(span, files=(file,), layouts=(layout,))


def _files(spans: Sequence[Span]) -> Iterator[FileSpan]:
    """Each file once, whole."""
    previous = None
    for span in _single_files(spans):
        if span.files != previous:
            yield replace(span, extent=None)
        previous = span.files


def _json_files(spans: Sequence[Span]) -> Iterator[FileSpan]:
    return (span for span in _single_files(spans) if span.layouts[0].format in ("json", "jsonl"))


def _search(
    wanted: frozenset[FieldPath], is_start: bool, check_stop: Callable[[], None], span: FileSpan
) -> set[FieldPath]:
    """Those of the fields that a span of one file has."""
    found: set[FieldPath] = set()
    layout, place = span.layouts[0], span.storage.place(span.files[0].path)
    if layout.format == "text":
        return found
    with span.storage.open(span.files[0]) as stream:
        for excerpt in read_excerpts(stream, layout, span.extent, _START if is_start else 4 * MB, place):
            check_stop()
            records = excerpt.content if isinstance(excerpt.content, Records) else parse_lines([excerpt])[0]
            given = {path for group in records.groups for path in group.values}
            found |= {path for path in wanted for start in given if path[: len(start)] == start}
            if found == wanted or (is_start and not records.malformed.all()):
                break
    return found


def _fields(span: FileSpan) -> Iterable[str]:
    """The fields of a file, or of its first records."""
    layout, place = span.layouts[0], span.storage.place(span.files[0].path)
    if layout.format in ("csv", "text"):
        return layout.dialect.header or ["text"]
    seen: dict[str, Kind] = {}
    with span.storage.open(span.files[0]) as stream:
        if layout.format in ("parquet", "arrow"):
            return table_fields(stream, layout, place)
        for excerpt in islice(read_excerpts(stream, layout, None, _START, place), 1):
            for line in bytes(cast(bytes, excerpt.content)).split(b"\n")[:_RECORDS_SHOWN]:
                if isinstance(record := outline(line), dict):
                    note_fields(record, seen, _DEPTH_SHOWN)
    return seen
