"""Looking into one file to learn how to read it."""

import io
from collections.abc import Sequence
from functools import lru_cache
from itertools import filterfalse
from typing import BinaryIO

from corpusmill.errors import DataError
from corpusmill.readers import streams
from corpusmill.readers.csv.probe import probe_csv
from corpusmill.readers.encoding import choose_encoding, decoded, refuse_garbled_start
from corpusmill.readers.json.probe import json_format, probe_json
from corpusmill.readers.layout import MB, Layout, Probe
from corpusmill.readers.tables.files import probe_table
from corpusmill.readers.text.probe import choose_separator, true_format
from corpusmill.readers.tiny_files import read_tiny
from corpusmill.settings.model import ReadOptions
from corpusmill.sources import names
from corpusmill.sources.locations import Storage
from corpusmill.sources.types import InputFile

_HEAD = 64 << 10
_CR = ord("\r")
_TABLES = {b"PAR1\x15": "parquet", b"ARROW1\0\0": "arrow", b"\xff\xff\xff\xff": "arrow"}
_REFUSED = {
    b"version https://git-lfs.github.com/spec/": "a Git LFS pointer. Fetch the data with `git lfs pull`",
    b"PK\x03\x04": "a ZIP archive or a spreadsheet. Unpack it, or save it as CSV",
    b"7z\xbc\xaf\x27\x1c": "a 7-Zip archive. Unpack it",
    b"\x04\x22\x4d\x18": "compressed with LZ4. Decompress it",
    b"WARC/1.": "a WARC or WET web archive. Convert it to JSON lines, for instance with warcio",
}
_ANY_MAGIC = (*_TABLES, *_REFUSED)
_TAR_MAGIC, _TAR_MAGIC_AT = (b"ustar\0", b"ustar  \0"), 257
_READERS = {"tsv": "csv", "tsv-unquoted": "csv", "wikiextractor": "text"}  # For these values of --format.


def probe_file(storage: Storage, file: InputFile, options: ReadOptions, *, find_text: bool = True) -> Probe:
    """Without `find_text`, it stops short of the file's fields, and of a CSV file's dialect."""
    with storage.open(file) as stream:
        return _probe(stream, storage, file, options, find_text)


def probe_files(storage: Storage, options: ReadOptions, files: Sequence[InputFile]) -> list[Probe]:
    shared: dict[Layout, Layout] = {}  # Equal layouts become one object, to keep spans small.
    probes = []
    for file, content in zip(files, read_tiny(storage, files), strict=True):
        if content is None:
            probe = probe_file(storage, file, options)
        else:
            probe = _probe(io.BytesIO(content), storage, file, options, find_text=True)
        layout = shared.setdefault(probe.layout, probe.layout)
        probes.append(probe if layout is probe.layout else probe._replace(layout=layout))
    return probes


def _probe(
    stream: BinaryIO, storage: Storage, file: InputFile, options: ReadOptions, find_text: bool
) -> Probe:
    """Magic bytes decide the compression and the format, then `--format`, then the suffix and the text."""
    place, given = storage.place(file.path), options.format and _READERS.get(options.format, options.format)
    named = names.FORMATS.get(names.suffix(file.path))
    head = stream.read(min(_HEAD, file.size))
    if compression := streams.compression_of(head):
        head = streams.first_bytes(streams.decompressed(stream, compression, _HEAD, place), 16 * _HEAD)
    elif not head and names.is_compressed(file.path):
        raise streams.damaged(place, "compressed", "it is empty")
    kind = _format_by_magic(head, place) or given or named
    max_record = int(options.max_record_mb * MB)
    if kind in ("parquet", "arrow"):
        layout = Layout(kind, max_record, compression)
        return (
            probe_table(stream, layout, options, place, split=not storage.remote)
            if find_text
            else Probe(layout)
        )

    is_whole = len(head) < _HEAD
    later = b"" if compression or is_whole else _later_samples(stream, file.size)
    sample = head + later
    if options.encoding not in (None, "utf-8") and not is_whole and sample.isascii() and 0 not in sample:
        pieces = streams.decompressed(stream, compression, MB, place)  # The rest may still be UTF-8.
        sample += next(filterfalse(bytes.isascii, pieces), b"")
    if (encoding := choose_encoding(sample, options.encoding, place)) != "utf-8":
        head = b"".join(decoded([head], encoding))
    cr_lines = _CR in head and _has_cr_lines(head, later, kind)
    head = head.replace(b"\r", b"\n") if cr_lines else head
    refuse_garbled_start(head, place)
    warning = None
    if not given and kind not in ("text", "csv"):
        kind = json_format(head, kind)
    if not given and kind == "text" and names.suffix(file.path) != "md":
        kind, warning = true_format(head, options, is_whole=is_whole)
    plain = _plain_probe(kind, max_record, compression, encoding, cr_lines)
    if kind == "text" and options.chat:
        raise DataError(
            f"{place}: plain text holds no conversations. Leave the file out with --exclude, name its "
            "--format, or set --chat for single sources."
        )
    if kind == "text":
        separator = choose_separator(head + later, options)
        return (
            Probe(plain.layout._replace(separator=separator), warning=warning)
            if separator or warning
            else plain
        )
    if not find_text:
        return plain
    if kind == "csv":
        return probe_csv(stream, plain.layout, options, place)
    whole = head if is_whole else None
    return probe_json(stream, plain.layout, options, place, whole=whole, dot_json=named == "json")


@lru_cache(64)
def _plain_probe(kind: str, max_record: int, compression: str | None, encoding: str, cr_lines: bool) -> Probe:
    """Files that are alike share one object, which is quicker to find than to make."""
    return Probe(Layout(kind, max_record, compression, encoding, cr_lines))


def _format_by_magic(head: bytes, place: str) -> str | None:
    if head.startswith(_TAR_MAGIC, _TAR_MAGIC_AT):
        raise DataError(f"{place}: this is a tar archive. Unpack it.")
    if not head.startswith(_ANY_MAGIC):
        return None
    magic = next(filter(head.startswith, _ANY_MAGIC))
    if magic in _REFUSED:
        raise DataError(f"{place}: this is {_REFUSED[magic]}.")
    return _TABLES[magic]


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
