"""Looking into a JSON file: how its records are laid out, and which field is their text."""

import io
import re
import shlex
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice, takewhile
from typing import Any, BinaryIO

from corpusmill.readers.conversations import probe_conversations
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
from corpusmill.readers.json import values
from corpusmill.readers.json.elements import NoSuchList, find_records, json_pieces
from corpusmill.readers.layout import MB, Layout, Probe
from corpusmill.readers.text.lines import refuse_large_records, whole_records
from corpusmill.settings.model import ReadOptions
from corpusmill.sources import names

_ARRAY = re.compile(rb'\[\s*([{"\]]|null|$)')
_OBJECT = re.compile(rb'\{\s*"')
_GOES_ON = re.compile(rb'\s*("[^"\n]*"\s*:|[\]}])|[ \t]+\S')
_LINE = re.compile(rb"[^\n]*+\n")
_STEP, _DEPTH = 64 << 10, 6
# Records are sampled until one has the field asked for, or `text`. The search ends sooner where they
# have another usual name, and soon after that where a guess is allowed.
_SAMPLE_BYTES, _RECORDS_IF_USUAL, _RECORDS_FOR_GUESS = 16 * MB, 100, 1000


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


def probe_json(
    stream: BinaryIO, layout: Layout, options: ReadOptions, place: str, *, whole: bytes | None, dot_json: bool
) -> Probe:
    """Choose the text field. `whole` is the file's text if it is at hand, which spares reading it again."""
    if options.records:
        try:
            layout = layout._replace(
                format="json", records=find_records(stream, layout, options.records, place)
            )
        except NoSuchList as error:
            if dot_json and names.may_be_metadata(place):
                return Probe(layout, no_data=str(error))
            raise
    if whole is not None and layout.format == "jsonl" and not layout.cr_lines:
        sample: Iterator[Any] = map(values.parse, io.BytesIO(whole))
    else:
        sample = _sample(stream, layout, place)
    if options.chat:
        return _probe_chat(sample, layout, options, place, dot_json)
    first = next(sample, None)
    is_usual = isinstance(first, dict) and isinstance(first.get("text"), str)
    if is_usual and not options.text_column and not options.text_fallback:
        return _usual_probe(layout)
    seen, objects, strings = _survey(chain([first], sample), options)

    # A lone object is most often a description, so its only string is not taken for a document.
    is_lone = len(objects) + strings <= 1 and not options.records
    may_describe = dot_json and not options.records and (is_lone or names.may_be_metadata(place))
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
        if seen and (
            (wanted and not options.text_fallback) or (strings < len(objects) and not is_lone_fault)
        ):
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


def _probe_chat(
    sample: Iterator[Any], layout: Layout, options: ReadOptions, place: str, dot_json: bool
) -> Probe:
    seen: dict[str, Kind] = {}
    objects = [value for value in islice(sample, _RECORDS_FOR_GUESS) if isinstance(value, dict)]
    for record in objects:
        note_fields(record, seen, _DEPTH if options.chat_field else 1)
    if not objects:  # Nothing but faults, which are counted when they are read.
        return Probe(layout._replace(fields=Fields((), chat=tuple(options.chat_field))))
    try:
        return probe_conversations(seen, layout, options.chat_field, place)
    except NoTextField as error:
        if dot_json and names.may_be_metadata(place):
            return Probe(layout, no_data=str(error))
        if (
            len(objects) == 1
            and not options.records
            and any(isinstance(v, list) for v in objects[0].values())
        ):
            raise NoTextField(
                f"{error} If one of them lists the conversations, name it with --records."
            ) from None
        raise


@lru_cache(64)
def _usual_probe(layout: Layout) -> Probe:
    """What a survey would find where the first record has a `text`. Most files need no more."""
    return Probe(layout._replace(fields=Fields(USUAL, joined=False)), USUAL[:1])


def _is_whole(first: bytes, rest: bytes) -> bool:
    return bool(rest.strip()) and values.parse(first) is not values.NOT_JSON


def _sample(stream: BinaryIO, layout: Layout, place: str) -> Iterator[Any]:
    if layout.records is None:
        first_line = takewhile(lambda piece: b"\n" not in piece, json_pieces(stream, layout, _STEP, place))
        refuse_large_records(first_line, layout, place)
    size = 0
    for lines in whole_records(json_pieces(stream, layout, _STEP, place), layout, place):
        for line in _LINE.finditer(lines.data):
            yield values.outline(lines.data[line.start() : line.end()])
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
