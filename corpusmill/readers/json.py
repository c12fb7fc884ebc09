"""JSON lines, JSON arrays, and lists of records within a JSON document.

A clean record makes no Python object. JSON that is not one value a line is rewritten as if it were. ijson finds the
list that `--records` names. A plain array stays with our own kernel, because ijson gives up on a whole file for one
faulty element or one NaN, and holds the GIL.
"""

import io
import json
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice, takewhile
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from corpusmill.arrow import Bytes, Positions, binary_array, join_columns, sizes_of
from corpusmill.errors import DataError
from corpusmill.readers import json_kernels, json_values
from corpusmill.readers.chat_fields import probe_conversations
from corpusmill.readers.columns import WHOLE_RECORD, FieldPath, Form, Values, as_strings
from corpusmill.readers.encoding import to_text, to_utf8
from corpusmill.readers.fields import (
    MOST_PARTS,
    USUAL,
    Fields,
    Kind,
    NoTextField,
    Record,
    count_joined,
    note_fields,
    pick_keys,
    text_sizes,
    values_at,
)
from corpusmill.readers.lines import (
    LineReader,
    Lines,
    copy_texts,
    cut_at_records,
    refuse_large_records,
    text_pieces,
    text_records,
)
from corpusmill.readers.reader import MB, Head, Layout, Probe, Records
from corpusmill.readers.types import Status
from corpusmill.settings.model import ReadOptions
from corpusmill.sources import names
from corpusmill.sources.compression import damaged

_ARRAY = re.compile(rb'\[\s*([{"\]]|null|$)')
_OBJECT = re.compile(rb'\{\s*"')
_GOES_ON = re.compile(rb'\s*("[^"\n]*"\s*:|[\]}])|[ \t]+\S')
_LINE = re.compile(rb"[^\n]*+\n")
_STEP, _DEPTH = 64 << 10, 6
# Records are sampled until one has the field asked for, or `text`. The search ends sooner where they
# have another usual name, and soon after that where a guess is allowed.
_SAMPLE_BYTES, _RECORDS_IF_USUAL, _RECORDS_FOR_GUESS = 16 * MB, 100, 1000
_RECORDS_SHOWN, _DEPTH_SHOWN = 100, 3  # Where a message lists the fields.
_SCANNED_DEPTH = 8192  # The text of a line that is nested more deeply takes the slow path.
_FORMS = {
    json_kernels.STRING: Form.STRING,
    json_kernels.LITERAL: Form.LITERAL,
    json_kernels.NESTED: Form.NESTED,
}
# ijson refuses a file for one stray byte, and silently alters lone surrogates. So it gets each byte as a
# character of Latin-1, and \u escapes in a disguise that no such text can hold.
_ESCAPE, _DISGUISE = "\\u", "\\b\u0100"
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=float, check_circular=False)


class JsonReader(LineReader):
    formats = ("jsonl", "json")
    is_ragged = True

    def probe(self, head: Head, layout: Layout, options: ReadOptions) -> Probe:
        place = head.place
        if options.records:
            try:
                prefix = _find_records(head.stream, layout, options.records, place)
            except _NoSuchList as error:
                if _may_be_metadata(place):
                    return Probe(layout, no_data=str(error))
                raise
            layout = layout._replace(format="json", records=prefix)
        if not head.find_text:
            return Probe(layout)
        if head.is_whole and layout.format == "jsonl" and not layout.cr_lines:
            sample: Iterator[Any] = map(json_values.parse, io.BytesIO(head.start))
        else:
            sample = _sample(head.stream, layout, place)
        return (_probe_chat if options.chat else _probe_text)(sample, layout, options, place)

    def can_seek(self, layout: Layout) -> bool:
        return layout.format == "jsonl" and super().can_seek(layout)

    def pieces(self, stream: BinaryIO, layout: Layout, size: int, place: str) -> Iterable[bytes]:
        return _json_pieces(stream, layout, size, place)

    def parse(self, lines: Lines, layout: Layout) -> Records:
        fields, wanted = layout.fields, layout.wanted_columns
        paths = [path for path in wanted if path != WHOLE_RECORD]
        if fields.chat is not None or not fields.names:
            records, columns = text_records(lines), _scan(lines, (), fields, paths)[1] if paths else {}
        else:
            first, *others = [(name,) for name in fields.names] if fields.joined else [fields.names]
            texts, columns = _scan(lines, first, fields, paths)
            records = _settle(lines, [texts, *(_scan(lines, its, fields, [])[0] for its in others)], fields)
        if WHOLE_RECORD in wanted:
            whole = copy_texts(lines.data, lines.starts, lines.ends)
            columns[WHOLE_RECORD] = [Values(np.arange(len(whole)), whole, Form.RECORD)]
        if columns and len(records.row) < len(lines.row):
            is_record = np.isin(lines.row, records.row)
            columns = {path: [each.among(is_record) for each in column] for path, column in columns.items()}
        return records._replace(columns=columns)

    def field_names(self, stream: BinaryIO, layout: Layout, place: str) -> Iterable[str]:
        seen: dict[str, Kind] = {}
        for record in islice(_sample(stream, layout, place), _RECORDS_SHOWN):
            if isinstance(record, dict):
                note_fields(record, seen, _DEPTH_SHOWN)
        return seen

    def decode(self, record: bytes, layout: Layout, *, is_malformed: bool) -> Any:
        if (value := json_values.parse(record)) is json_values.NOT_JSON:
            raise ValueError("is not valid JSON")
        return None if value is json_values.BLANK else value


def _scan(
    lines: Lines, text_names: tuple[str, ...], fields: Fields, paths: Sequence[FieldPath]
) -> tuple[pa.Array, dict[FieldPath, list[Values]]]:
    """Each line's text under the first of the names that it has, or nothing if the kernel is not sure; and columns."""
    # Fields have no slow path, so no depth may stop their scan. Room that is never written to takes no memory.
    depth = int((lines.ends - lines.starts).max(initial=0)) if paths else _SCANNED_DEPTH
    search = json_kernels.Search(
        *_end_to_end(text_names),
        is_path=fields.joined and any("." in name for name in text_names),
        takes_strings=text_names == fields.names,
        closers=np.empty(depth, np.uint8),
        places=np.empty(depth, np.int64),
    )
    out, bounds = np.empty_like(lines.data), np.zeros(len(lines.starts) + 1, np.int64)
    if not paths:
        json_kernels.extract_texts(lines.data, lines.starts, search, out, bounds)
        return binary_array(out, bounds), {}
    tree = sorted({path[: length + 1] for path in paths for length in range(len(path))})
    keys = json_kernels.Keys(
        *_end_to_end([key[-1] for key in tree]),
        parents=np.array([tree.index(key[:-1]) if key[1:] else json_kernels.ROOT for key in tree], np.int64),
        stops=np.array([at + sum(its[: len(key)] == key for its in tree) for at, key in enumerate(tree)]),
        starts=np.empty(len(tree), np.int64),
        ends=np.empty(len(tree), np.int64),
        likeness=np.empty(len(tree), np.uint8),
        opened=np.empty(depth, np.int64),
    )
    found = np.empty((len(tree), 2, len(lines.starts)), np.int64)
    json_kernels.extract_fields(lines.data, lines.starts, search, out, bounds, keys, found)
    columns = {path: list(_column(lines.data, found[tree.index(path)])) for path in paths}
    return binary_array(out, bounds), columns


def _end_to_end(keys: Sequence[str]) -> tuple[Bytes, Positions]:
    spelled = list(map(to_utf8, keys))
    return np.frombuffer(b"".join(spelled), np.uint8), np.cumsum([0, *map(len, spelled)], dtype=np.int64)


def _column(data: Bytes, found: Positions) -> Iterator[Values]:
    """The values that were found for one key, parted by their kinds."""
    count = found.shape[1]
    # An item of a list is at least three bytes long.
    out, bounds = np.empty_like(data), np.empty(count + len(data) // 3 + 2, np.int64)
    firsts, kinds = np.zeros(count + 1, np.int64), np.empty(count, np.uint8)
    bounds[0] = 0
    json_kernels.copy_values(data, found, out, bounds, firsts, kinds)
    bounds = bounds[: firsts[-1] + 1].copy()
    items = binary_array(out[: bounds[-1]], bounds)
    for kind in np.flatnonzero(np.bincount(kinds)).tolist():
        records = np.flatnonzero(kinds == kind)
        if kind == json_kernels.STRINGS:
            yield Values(records, pa.LargeListArray.from_arrays(firsts, as_strings(items)).take(records))
        elif kind != json_kernels.MISSING:
            array = items if len(items) == len(records) else items.take(firsts[records])
            yield Values(records, array, _FORMS[kind])


def _settle(lines: Lines, found: list[pa.Array], fields: Fields) -> Records:
    """Join the texts that each scan found, and parse the lines of which a scan was not sure."""
    is_sure = np.all([sizes_of(texts) > 0 for texts in found], axis=0)
    texts, unsure = join_columns(found), np.flatnonzero(~is_sure)
    status, rows = np.zeros(len(texts), np.uint8), int(lines.excerpt_bounds[-1])
    if not len(unsure):
        return Records(texts, status, lines.row, rows)

    parsed, is_record = [], np.ones(len(texts), np.bool_)
    for index in unsure.tolist():
        value = json_values.parse_view(lines.data[lines.starts[index] : lines.ends[index]].data)
        text = json_values.text_of(value, fields)
        parsed.append(text or b"")
        status[index] = Status.MALFORMED if text is None else Status.OK
        is_record[index] = value is not json_values.BLANK
    order = np.arange(len(texts))
    order[unsure] = len(texts) + np.arange(len(unsure))
    texts = pa.concat_arrays([texts, pa.array(parsed, pa.large_binary())]).take(order[is_record])
    return Records(texts, status[is_record], lines.row[is_record], rows)


def json_format(head: bytes, named: str | None) -> str:
    """`jsonl` for a value a line; `json` for an array or indented objects; `text` if unnamed and neither."""
    first, _, rest = head.lstrip().partition(b"\n")
    if first.startswith(b"["):
        is_line = _is_whole(first, rest) and (named != "json" or rest.lstrip().startswith(b"{"))
        if not is_line and (_ARRAY.match(head.lstrip()) or named == "json"):
            return "json"
    elif first.startswith(b"{") and (named or _OBJECT.match(head.lstrip())):
        return "json" if _GOES_ON.match(rest) and not _is_whole(first, rest) else "jsonl"
    return "jsonl" if named else "text"


def _is_whole(first: bytes, rest: bytes) -> bool:
    return bool(rest.strip()) and json_values.parse(first) is not json_values.NOT_JSON


def _is_dot_json(place: str) -> bool:
    return names.FORMATS.get(names.suffix(place)) == "json"


def _may_be_metadata(place: str) -> bool:
    return _is_dot_json(place) and names.may_be_metadata(place)


def _probe_text(sample: Iterator[Any], layout: Layout, options: ReadOptions, place: str) -> Probe:
    """Choose the text field."""
    first = next(sample, None)
    is_usual = isinstance(first, dict) and isinstance(first.get("text"), str)
    if is_usual and not options.text_column and not options.text_fallback:
        return _usual_probe(layout)
    seen, objects, strings = _survey(chain([first], sample), options)

    # A lone object is most often a description, so its only string is not taken for a document.
    is_lone = len(objects) + strings <= 1 and not options.records
    may_describe = _is_dot_json(place) and not options.records and (is_lone or names.may_be_metadata(place))
    try:
        fields, own, example = pick_keys(seen, options, place, None if may_describe or strings else objects)
    except NoTextField as error:
        offer = _offer_records(objects[0], options.text_column) if is_lone and objects else None
        if offer and not names.may_be_metadata(place):
            question = f"{place}: it is one object that holds a list. {offer}"
            if not may_describe:
                raise NoTextField(question) from None
            return Probe(layout, no_data=question, holds_list=True)
        if may_describe and (objects or names.may_be_metadata(place)):
            return Probe(layout, no_data=str(error))
        wanted = options.text_column
        is_lone_fault = len(objects) == 1 and not seen.keys().isdisjoint(USUAL)
        is_required = wanted and not options.text_fallback
        if seen and (is_required or (strings < len(objects) and not is_lone_fault)):
            raise
        # Bare strings, or nothing but faults, which are counted when they are read.
        return Probe(layout._replace(fields=Fields(tuple(wanted)) if wanted else Fields(USUAL, joined=False)))
    probe = Probe(layout._replace(fields=fields), own, example=example)
    count, path = max((count_joined(objects[0], path), path) for path in own) if objects else (0, "")
    if count <= 1 or options.format:
        return probe
    is_line = layout.format == "jsonl" and names.FORMATS.get(names.suffix(place)) == "jsonl"
    if not is_lone or (is_line and count <= MOST_PARTS):
        return probe._replace(parts=count)
    doubt = (
        f"all its texts at {path!r} are joined into one document. If they are one, pass --format json. "
        f"{_flags_for(objects[0], path) or ''}".strip()
    )
    return probe._replace(warning=doubt, holds_list=True, parts=count)


def _probe_chat(sample: Iterator[Any], layout: Layout, options: ReadOptions, place: str) -> Probe:
    seen: dict[str, Kind] = {}
    objects = [value for value in islice(sample, _RECORDS_FOR_GUESS) if isinstance(value, dict)]
    for record in objects:
        note_fields(record, seen, _DEPTH if options.chat_field else 1)
    if not objects:  # Nothing but faults, which are counted when they are read.
        return Probe(layout._replace(fields=Fields((), chat=tuple(options.chat_field))))
    try:
        return probe_conversations(seen, layout, options.chat_field, place)
    except NoTextField as error:
        if _may_be_metadata(place):
            return Probe(layout, no_data=str(error))
        is_lone = len(objects) == 1 and not options.records
        if is_lone and any(isinstance(value, list) for value in objects[0].values()):
            raise NoTextField(
                f"{error} If one of them lists the conversations, name it with --records."
            ) from None
        raise


@lru_cache(64)
def _usual_probe(layout: Layout) -> Probe:
    """What a survey would find where the first record has a `text`. Most files need no more."""
    return Probe(layout._replace(fields=Fields(USUAL, joined=False)), USUAL[:1])


def _sample(stream: BinaryIO, layout: Layout, place: str) -> Iterator[Any]:
    if layout.records is None:
        first_line = takewhile(lambda piece: b"\n" not in piece, _json_pieces(stream, layout, _STEP, place))
        refuse_large_records(first_line, layout, place)
    size = 0
    for lines in cut_at_records(_json_pieces(stream, layout, _STEP, place), layout, place):
        for line in _LINE.finditer(lines.data):
            yield json_values.outline(lines.data[line.start() : line.end()])
        if size > _SAMPLE_BYTES:  # So there is a look past a first record of any size.
            return
        size += len(lines)


def _survey(sample: Iterable[Any], options: ReadOptions) -> tuple[dict[str, Kind], list[Record], int]:
    """The fields of the first records, the objects among those records, and the count of bare strings."""
    wanted = options.text_column
    depth = max([_DEPTH, *(name.count(".") + 1 for name in wanted)])
    seen: dict[str, Kind] = {}
    objects: list[Record] = []
    strings, is_found = 0, False
    for number, value in enumerate(sample):
        if isinstance(value, dict):
            if len(objects) <= _RECORDS_FOR_GUESS:
                objects.append(value)
            if is_found:
                break
            note_fields(value, seen, depth)
        strings += isinstance(value, str)
        is_found = all(seen.get(name, Kind.OTHER) > Kind.NULL for name in wanted or USUAL[:1])
        if is_found and (strings or len(objects) > 1):  # A second record shows that the first is not alone.
            break
        may_stop = number >= _RECORDS_IF_USUAL and (not wanted or options.text_fallback)
        if may_stop and (number >= _RECORDS_FOR_GUESS or any(key.lower() in USUAL for key in seen)):
            break
    return seen, objects, strings


def _offer_records(record: Record, wanted: list[str]) -> str | None:
    """How to read the list in a lone object: for the field asked for, a usual one, or the largest."""
    paths = [path for path, _ in text_sizes([record]).most_common()]
    liked = [path for name in wanted or USUAL for path in paths if path.endswith(f".{name}")]
    return _flags_for(record, (liked or paths)[0]) if paths else None


def _flags_for(record: Record, path: str) -> str | None:
    """The flags that make a document of each element of the innermost list on a path."""
    keys = path.split(".")
    for count in range(len(keys), 0, -1):
        records, column = ".".join(keys[:count]), ".".join(keys[count:])
        if any(isinstance(value, list) for value in values_at(record, records)):
            flags = ["--records", records, *(["--text-column", column] if column else [])]
            return f"For a document an element, pass {shlex.join(flags)}."
    return None


def _json_pieces(stream: BinaryIO, layout: Layout, size: int, place: str) -> Iterable[bytes]:
    """A JSON file as UTF-8, with a line for each record."""
    pieces = text_pieces(stream, layout, size, place)
    if layout.records is not None:
        found = _parse_with_ijson(pieces, layout, place, prefix=layout.records)
        return (_revealed("".join(f"{_ENCODER.encode(item)}\n" for item in items)) for items in found)
    return array_lines(pieces, place) if layout.format == "json" else pieces


def array_lines(pieces: Iterable[bytes], place: str) -> Iterator[bytes]:
    state = np.zeros(5, np.int64)
    for piece in pieces:
        out = np.empty(2 * len(piece) + 64, np.uint8)
        yield out[: json_kernels.elements_to_lines(np.frombuffer(piece, np.uint8), out, state)].tobytes()
    if state[:3].any():
        raise damaged(place, "JSON", "a bracket or a quote is never closed")


def _find_records(stream: BinaryIO, layout: Layout, path: str, place: str) -> str:
    """The ijson prefix of the elements at a path, which also names each list on the way to them."""
    lists: dict[str, None] = {}
    keys: list[str | None] = []  # For each object that is open, its latest key. None stands for a list.
    for events in _parse_with_ijson(text_pieces(stream, layout, _STEP, place), layout, place, prefix=None):
        for prefix, event, value in events:
            if event == "map_key":
                keys[-1] = json_values.parse(_revealed(_ENCODER.encode(value)))
            elif event in ("start_map", "start_array"):
                if event == "start_array":
                    found = ".".join(key for key in keys if key is not None)
                    if found == path:
                        return f"{prefix}.item"
                    if len(lists) < 20 and found:
                        lists[found] = None
                keys.append(None)
            elif event in ("end_map", "end_array"):
                keys.pop()
    raise _NoSuchList(
        f"{place}: there is no list at {path!r}. Its lists are: {', '.join(map(repr, lists)) or 'none'}. "
        "Name the right one with --records, or leave the file out with --exclude."
    )


class _NoSuchList(DataError):
    """A file lacks the list that `--records` names."""


def _parse_with_ijson(
    pieces: Iterable[bytes], layout: Layout, place: str, *, prefix: str | None
) -> Iterator[list[Any]]:
    """The values at a prefix, or all of ijson's events, in as many lists as it takes."""
    import ijson

    found = ijson.sendable_list()
    if prefix is None:
        parser = ijson.parse_coro(found, multiple_values=True)
    else:
        parser = ijson.items_coro(found, prefix, multiple_values=True)
    held, fed = bytearray(), 0
    try:
        for piece in pieces:
            held += piece
            # ijson scans an unfinished string again with every piece, so pieces grow while nothing ends.
            if held and len(held) >= fed and not held.endswith(b"\\"):
                parser.send(_disguised(held))
                fed = 0 if found else fed + len(held)
                held.clear()
                yield found
                found.clear()
            if fed > layout.max_record:
                raise layout.too_large(place)
        parser.send(_disguised(held + b" "))
        parser.close()
    except ijson.JSONError as error:
        cause = error.args[0]
        cause = to_text(cause) if isinstance(cause, bytes) else str(cause)
        raise damaged(place, "JSON", cause.partition("\n")[0]) from None
    yield found


def _disguised(data: bytearray) -> bytes:
    return data.decode("latin-1").replace(_ESCAPE, _DISGUISE).encode()


def _revealed(text: str) -> bytes:
    return text.replace(_DISGUISE, _ESCAPE).encode("latin-1")
