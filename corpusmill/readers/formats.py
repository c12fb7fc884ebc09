"""The readers, and which of them a file is for."""

import csv
import io
import re
import zipfile
from collections.abc import Sequence
from functools import lru_cache
from itertools import filterfalse
from typing import BinaryIO

from corpusmill.errors import DataError
from corpusmill.readers import json_values, streams
from corpusmill.readers.csv import CsvReader, numbers_columns
from corpusmill.readers.encoding import choose_encoding, decoded, refuse_garbled_start, to_text
from corpusmill.readers.fields import USUAL
from corpusmill.readers.json import JsonReader, json_format
from corpusmill.readers.reader import MB, Head, Layout, Probe, Reader
from corpusmill.readers.tables import TableReader
from corpusmill.readers.text import ARTICLE_START, TextReader
from corpusmill.readers.web import WebReader
from corpusmill.settings.model import ReadOptions
from corpusmill.sources import names
from corpusmill.sources.compression import ZIP_MEMBER, compression_of, damaged, decompressed
from corpusmill.sources.locations import Storage
from corpusmill.sources.types import InputFile

_READERS = (JsonReader(), TableReader(), CsvReader(), TextReader(), WebReader())
READERS: dict[str, Reader] = {name: reader for reader in _READERS for name in reader.formats}
# Values of --format that are not the name of their format.
_VARIANTS = {"tsv": "csv", "tsv-unquoted": "csv", "wikiextractor": "text"}

_HEAD = 64 << 10
_layout = lru_cache(64)(Layout)  # Files that are alike share one, which is quicker to find than to make.
_CR = ord("\r")
_MAGIC = {magic: name for reader in _READERS for magic, name in reader.magic.items()}
_REFUSED = {
    b"version https://git-lfs.github.com/spec/": "a Git LFS pointer. Fetch the data with `git lfs pull`",
    b"PK\x03\x04": "a ZIP archive or a spreadsheet. Name it .zip, or save it as CSV",
    b"7z\xbc\xaf\x27\x1c": "a 7-Zip archive. Unpack it",
    b"\x04\x22\x4d\x18": "compressed with LZ4. Decompress it",
}
_ANY_MAGIC = (*_MAGIC, *_REFUSED)
_TAR_MAGIC, _TAR_MAGIC_AT = (b"ustar\0", b"ustar  \0"), 257
# The start of an object, of an array of objects or strings, or of a string with an escape, as no quotation has.
_OBJECT = re.compile(rb'\s*+(?:[\[{]\s*+){1,2}"|"[^\n"\\]*+\\[n"u]')
_OBJECT_SOON = re.compile(rb"(?:[^\n]*+\n)??(?:%s)" % _OBJECT.pattern)  # The first line may be a broken one.
_COLUMN_NAME = re.compile(r"[\w .#()/-]{0,40}")
_LABEL = re.compile(r"[\w-]+", re.ASCII)  # An id or a class, at one end of a row.
_LIST_MARK = re.compile(r"[^\w\s]|\(?\w{1,3}[.)]|\D{1,30}:")  # A bullet, a number or a speaker, before a tab.
_MAY_BE_HEADER = re.compile(rb"[^\n\t]*+\t|[^\n,;|]*+[,;|](?! )|[a-z_]++(?:[,;] [a-z_]++)++\r?\n")
_LINES, _TABLE_BYTES = 10, 64 << 10  # What is looked at, for JSON lines and for a table.


def probe_file(storage: Storage, file: InputFile, options: ReadOptions, *, find_text: bool = True) -> Probe:
    """Without `find_text`, the file needs no text field, and its records can only be read whole."""
    with storage.open(file) as stream:
        return _probe(stream, storage, file, options, find_text)


def probe_files(storage: Storage, options: ReadOptions, files: Sequence[InputFile]) -> list[Probe]:
    shared: dict[Layout, Probe] = {}  # Equal ones become one object, to keep plans and spans small.
    probes = []
    for file, content in zip(files, streams.read_tiny(storage, files), strict=True):
        if content is None:
            probe = probe_file(storage, file, options)
        else:
            probe = _probe(io.BytesIO(content), storage, file, options, find_text=True)
        first = shared.setdefault(probe.layout, probe)
        probes.append(first if probe == first else probe._replace(layout=first.layout))
    return probes


def _probe(
    stream: BinaryIO, storage: Storage, file: InputFile, options: ReadOptions, find_text: bool
) -> Probe:
    """Magic bytes decide the compression and the format, then `--format`, then the suffix and the text."""
    place, given = storage.place(file.path), options.format and _VARIANTS.get(options.format, options.format)
    head = stream.read(min(_HEAD, file.size))
    if compression := compression_of(head):
        head = streams.first_bytes(decompressed(stream, compression, _HEAD, place), 16 * _HEAD)
    elif not head and names.is_compressed(file.path):
        raise damaged(place, "compressed", "it is empty")
    elif isinstance(stream, zipfile.ZipExtFile):
        compression = ZIP_MEMBER
    kind = _format_by_magic(head, place) or given or names.FORMATS.get(names.suffix(file.path))
    if kind == "html" and not given and _is_json(head, len(head) < _HEAD):  # As some servers name an export.
        kind = None
    elif kind is None and names.is_code(file.path) and not (options.text_unit or options.separator):
        kind = "code"
    max_record = int(options.max_record_mb * MB)
    if kind and not READERS[kind].is_text:
        opened = Head(stream, place, storage.remote, find_text, head)
        return READERS[kind].probe(opened, Layout(kind, max_record, compression), options)

    is_whole = len(head) < _HEAD
    later = b"" if compression or is_whole else _later_samples(stream, file.size)
    sample = head + later
    if options.encoding not in (None, "utf-8") and not is_whole and sample.isascii() and 0 not in sample:
        pieces = decompressed(stream, compression, MB, place)  # The rest may still be UTF-8.
        sample += next(filterfalse(bytes.isascii, pieces), b"")
    if (encoding := choose_encoding(sample, options.encoding, place)) != "utf-8":
        head = b"".join(decoded([head], encoding))
    cr_lines = _CR in head and _has_cr_lines(head, later, kind)
    head = head.replace(b"\r", b"\n") if cr_lines else head
    refuse_garbled_start(head, place)
    warning = None
    if kind is None or (not given and kind in JsonReader.formats):
        kind = json_format(head, kind)
    if not given and kind == "text" and names.suffix(file.path) != "md":
        kind, warning = _sniff_format(head, options, is_whole=is_whole)
    opened = Head(stream, place, storage.remote, find_text, head, later, is_whole)
    probe = READERS[kind].probe(opened, _layout(kind, max_record, compression, encoding, cr_lines), options)
    return probe._replace(warning=warning) if warning else probe


def _format_by_magic(head: bytes, place: str) -> str | None:
    if head.startswith(_TAR_MAGIC, _TAR_MAGIC_AT):
        raise DataError(f"{place}: this is a tar archive. Name it .tar, or .tar.gz if it is compressed.")
    if not head.startswith(_ANY_MAGIC):
        return None
    magic = next(filter(head.startswith, _ANY_MAGIC))
    if magic not in _MAGIC:
        raise DataError(f"{place}: this is {_REFUSED[magic]}.")
    return _MAGIC[magic]


def _has_cr_lines(head: bytes, later: bytes, kind: str | None) -> bool:
    """Whether lines end with CR alone. Spreadsheets that end rows so still break a cell's lines with LF."""
    feeds = head.rstrip().count(b"\n") + later.count(b"\n")
    return head.count(b"\r") > feeds and b"\r\n" not in head and (kind == "csv" or not feeds)


def _later_samples(stream: BinaryIO, size: int) -> bytes:
    """Windows spread over the rest of a file, since its start may be plain ASCII."""
    windows, window = 8, _HEAD // 4
    if size <= _HEAD + windows * window:
        return stream.read()
    step = (size - _HEAD - window) // windows // 4 * 4  # UTF-16 and UTF-32 stay aligned.
    starts = (_HEAD + step * (number + 1) for number in range(windows))
    return b"".join(piece for at in starts for piece in streams.read_range(stream, at, at + window, window))


def _sniff_format(head: bytes, options: ReadOptions, *, is_whole: bool) -> tuple[str, str | None]:
    """The format of a file that is named as text, and a doubt about it if that is `text`.

    JSON, and a table with a usual text column, are read as such unless the user says what a text's documents are.
    """
    if options.text_unit and ARTICLE_START.match(head):
        return "text", "its <doc> tags are read as text. Pass --format wikiextractor, or --format text."
    is_text = bool(options.text_unit or options.separator)
    if _is_json(head, is_whole):
        if is_text and not (options.text_column or options.records or options.chat):
            doubt = "it looks like JSON but is read as plain text. Pass --format jsonl, or --format text."
            return "text", doubt
        return json_format(head, "jsonl"), None
    if not _MAY_BE_HEADER.match(head) and not options.text_column:
        return "text", None
    lines = [to_text(line) for line in head[:_TABLE_BYTES].splitlines() if line.strip()]
    for delimiter in "\t,;|":
        if not lines or delimiter not in lines[0]:
            continue
        cells = [cell.strip().strip('"') for cell in lines[0].split(delimiter)]
        if numbers_columns(options) or not set(cells).isdisjoint(options.text_column):
            return "csv", None
        is_tight = f"{delimiter} " not in lines[0]
        has_header = all(map(_COLUMN_NAME.fullmatch, cells)) and (
            is_tight or all(map(str.isidentifier, cells))
        )
        is_named = has_header and not {cell.lower() for cell in cells}.isdisjoint(USUAL)
        has_label = cells[0].isdigit() or (is_tight and any(map(_LABEL.fullmatch, (cells[0], cells[-1]))))
        is_list = len(cells) == 2 and _LIST_MARK.fullmatch(cells[0])
        if is_list or not (has_header or has_label or delimiter == "\t"):
            continue
        rows, share = _fitting_rows(lines, delimiter)
        if is_named and share >= 0.9 and not is_text:
            return "csv", None
        if (is_named and share >= 0.5) or (rows > 1 and share >= 0.9):
            return "text", (
                f"it looks like a table, whose first row is {lines[0][:80]!r}. Name its text column with "
                "--text-column; without a header, they are column1, column2 and so on. If it is plain text, "
                f"pass {'--format text' if is_text else '--text-unit line, paragraph or file'}."
            )
    return "text", None


def _is_json(head: bytes, is_whole: bool) -> bool:
    """Whether most of the first lines are JSON objects, or the file is one value that starts with an object."""
    if not _OBJECT_SOON.match(head):
        return False
    lines = [line for line in head.split(b"\n", _LINES)[:_LINES] if line.strip()]
    objects = sum(
        bool(_OBJECT.match(line)) and json_values.parse(line) is not json_values.NOT_JSON for line in lines
    )
    if objects * 2 > len(lines):
        return True
    if is_whole:
        return bool(_OBJECT.match(head)) and json_values.parse(head) is not json_values.NOT_JSON
    return all(map(_OBJECT.match, lines)) or (bool(_OBJECT.match(head)) and json_format(head, None) == "json")


def _fitting_rows(lines: list[str], delimiter: str) -> tuple[int, float]:
    """How many rows below the first have as many cells as it has, and their share. An indent is no cell."""
    fits = []
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
        first, *rows = csv.reader(lines, delimiter=delimiter, quoting=quoting)
        count = sum(len(row) == len(first) and sum(map(bool, row)) > 1 for row in rows)
        fits.append((count, count / max(len(rows), 1)))
    return max(fits, key=lambda fit: fit[::-1])
