"""Looking into one file to learn how to read it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Any, BinaryIO, NamedTuple

from corpusmill.errors import DataError
from corpusmill.readers import json_records, streams
from corpusmill.readers.delimited import probe_delimited
from corpusmill.readers.encoding import choose_encoding
from corpusmill.readers.fields import USUAL, Fields, Kind, NoTextField, note_fields, pick_keys
from corpusmill.readers.layout import MB, Layout, Part
from corpusmill.readers.lines import refuse_large_records, text_pieces, whole_records
from corpusmill.readers.tables import probe_table
from corpusmill.settings.model import ReadOptions
from corpusmill.sources import names
from corpusmill.sources.locations import Storage
from corpusmill.sources.types import InputFile

_HEAD = 64 << 10
_TABLES = {b"PAR1\x15": "parquet", b"ARROW1\0\0": "arrow", b"\xff\xff\xff\xff": "arrow"}
_REFUSED = {
    b"version https://git-lfs.github.com/spec/": "a Git LFS pointer. Fetch the data with `git lfs pull`",
    b"PK\x03\x04": "a ZIP archive or a spreadsheet. Unpack it, or save it as CSV",
    b"7z\xbc\xaf\x27\x1c": "a 7-Zip archive. Unpack it",
    b"\x04\x22\x4d\x18": "compressed with LZ4. Decompress it",
}
_ARRAY = re.compile(rb'\[\s*([{"\]]|null|$)')
# Records are sampled until one has the field asked for, or `text`. The search ends sooner where they
# have another usual name, and soon after that where a guess is allowed.
_SAMPLE_BYTES, _RECORDS_IF_USUAL, _RECORDS_FOR_GUESS = 16 * MB, 100, 1000


class Probe(NamedTuple):
    layout: Layout
    text_fields: tuple[str, ...] = ()
    parts: list[Part] | None = None  # Of a table that can be split.
    no_data: str | None = None  # The error to give if no other file of the source is data either.


def probe_file(storage: Storage, file: InputFile, options: ReadOptions) -> Probe:
    """Content decides the compression and the format; the suffix only where content cannot."""
    place, named = storage.place(file.path), names.FORMATS.get(names.suffix(file.path))
    with storage.open(file) as stream:
        head = stream.read(min(_HEAD, file.size))
        if compression := streams.compression_of(head):
            head = streams.first_bytes(streams.decompressed(stream, compression, _HEAD, place), 16 * _HEAD)
        elif not head and names.is_compressed(file.path):
            raise streams.damaged(place, "compressed", "it is empty")
        for magic, what in _REFUSED.items():
            if head.startswith(magic):
                raise DataError(f"{place}: this is {what}.")
        kind = next((kind for magic, kind in _TABLES.items() if head.startswith(magic)), named)
        max_record = int(options.max_record_mb * MB)
        if kind in ("parquet", "arrow"):
            layout = Layout(kind, max_record, compression)
            layout, parts = probe_table(stream, layout, options, place, split=not storage.remote)
            return Probe(layout, layout.fields.names, parts)

        sample = head if compression else head + _later_samples(stream, file.size)
        encoding = choose_encoding(sample, options.encoding, place)
        head = b"".join(streams.decoded([head], encoding))
        feeds = head.rstrip().count(b"\n") + sample.count(b"\n", _HEAD)
        # Spreadsheets that end rows with CR still break a cell's lines with LF.
        cr_lines = head.count(b"\r") > feeds and b"\r\n" not in head and (kind == "csv" or not feeds)
        if kind not in ("text", "csv"):
            kind = _json_format(head.replace(b"\r", b"\n") if cr_lines else head, kind)
        layout = Layout(kind, max_record, compression, encoding, cr_lines)
        if kind == "text":
            return Probe(layout)
        if kind != "csv":
            if compression or file.size > max_record:
                first_line = takewhile(
                    lambda piece: b"\n" not in piece, text_pieces(stream, layout, _HEAD, place)
                )
                refuse_large_records(first_line, layout, place)
            return _probe_json(stream, layout, options, place, named == "json")
        if (found := probe_delimited(stream, layout, options, place)) is None:
            return Probe(layout, no_data=f"{place}: the file is empty. Give a source that holds text.")
        return Probe(found, found.fields.names)


def _later_samples(stream: BinaryIO, size: int) -> bytes:
    """Windows spread over the rest of a file, since its start may be plain ASCII."""
    windows, window = 8, _HEAD // 4
    if size <= _HEAD + windows * window:
        return stream.read() if size > _HEAD else b""
    step = (size - _HEAD - window) // windows // 4 * 4  # UTF-16 and UTF-32 stay aligned.
    starts = (_HEAD + step * (number + 1) for number in range(windows))
    return b"".join(piece for at in starts for piece in streams.read_range(stream, at, at + window, window))


def _json_format(head: bytes, named: str | None) -> str:
    """`jsonl` for a value a line; `json` for an array or indented objects; `text` if unnamed and neither."""
    first, _, rest = head.lstrip().partition(b"\n")
    if not first.startswith((b"{", b"[")):
        return "jsonl" if named else "text"
    is_whole = bool(rest.strip()) and json_records.parse(first) is not json_records.NOT_JSON
    if first.startswith(b"["):
        is_line = is_whole and (named != "json" or rest.lstrip().startswith(b"{"))
        if not is_line and (_ARRAY.match(head.lstrip()) or named == "json"):
            return "json"
        return "jsonl" if named else "text"
    if not named and not re.match(rb'\{\s*"', head.lstrip()):
        return "text"
    goes_on = re.match(rb'\s*("[^"\n]*"\s*:|[\]}])|[ \t]+\S', rest)
    return "json" if goes_on and not is_whole else "jsonl"


def _probe_json(stream: BinaryIO, layout: Layout, options: ReadOptions, place: str, dot_json: bool) -> Probe:
    wanted = options.text_column
    depth = max([3, *(name.count(".") + 1 for name in wanted)])
    seen: dict[str, Kind] = {}
    objects = strings = 0
    for number, value in enumerate(_json_sample(stream, layout, place)):
        strings += isinstance(value, str)
        if isinstance(value, dict):
            objects += 1
            note_fields(value, seen, depth)
        if all(seen.get(name, Kind.OTHER) > Kind.NULL for name in wanted or USUAL[:1]):
            break
        may_stop = number >= _RECORDS_IF_USUAL and (not wanted or options.text_fallback)
        if may_stop and (number >= _RECORDS_FOR_GUESS or any(key.lower() in USUAL for key in seen)):
            break
    # A lone object is most often a description, so its only string is not taken for a document.
    may_describe = dot_json and (objects + strings <= 1 or names.may_be_metadata(place))
    try:
        fields, own = pick_keys(seen, options, place, guess=not may_describe and not strings)
    except NoTextField as error:
        if may_describe and (objects or names.may_be_metadata(place)):
            return Probe(layout, no_data=str(error))
        is_missed = wanted and not options.text_fallback
        is_lone_fault = objects == 1 and not seen.keys().isdisjoint(USUAL)
        if seen and (is_missed or (strings < objects and not is_lone_fault)):
            raise
        # Bare strings, or nothing but faults, which are counted when they are read.
        fields, own = Fields(tuple(wanted)) if wanted else Fields(USUAL, joined=False), ()
    return Probe(replace(layout, fields=fields), own)


def _json_sample(stream: BinaryIO, layout: Layout, place: str) -> Iterator[Any]:
    size = 0
    for block in whole_records(text_pieces(stream, layout, _HEAD, place), layout, place):
        yield from map(json_records.parse, block.tobytes().split(b"\n")[:-1])
        size += len(block)
        if size > _SAMPLE_BYTES:
            return
