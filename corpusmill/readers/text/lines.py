"""Cutting text, JSON and CSV files into excerpts that end where a record does."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, cast

import numpy as np

from corpusmill.arrow import Bytes, Positions
from corpusmill.readers import streams
from corpusmill.readers.encoding import decoded
from corpusmill.readers.layout import Extent, Layout

TAIL = bytes(128)  # Kernels read and write whole vectors, so this follows the data that they get.
_FEW_PIECES = 1000
_PARAGRAPH_END = re.compile(rb"\n[ \t\r]*\n")
_LAST_PARAGRAPH_END = re.compile(rb"(?s).*" + _PARAGRAPH_END.pattern)
_LINE_END = re.compile(rb"\n")
_WINDOW = 64 << 10  # Read at a time while looking for a record's end; also the slack on its size.


def text_pieces(stream: BinaryIO, layout: Layout, size: int, place: str) -> Iterable[bytes]:
    """A whole file as UTF-8 with line feeds."""
    pieces = decoded(streams.decompressed(stream, layout.compression, size, place), layout.encoding)
    return (piece.replace(b"\r", b"\n") for piece in pieces) if layout.cr_lines else pieces


def range_pieces(stream: BinaryIO, layout: Layout, extent: Extent, size: int, place: str) -> Iterable[bytes]:
    """The records that begin in a range of a file's bytes."""
    start, stop = (_next_bound(stream, at, layout, place) for at in (extent.start, extent.stop))
    if stop - start > layout.max_record and stop - extent.stop > _WINDOW:  # Its last record is long.
        refuse_large_records(streams.read_range(stream, start, stop, _WINDOW), layout, place)
    return decoded(streams.read_range(stream, start, stop, size), layout.encoding if start == 0 else "utf-8")


def whole_records(pieces: Iterable[bytes], layout: Layout, place: str) -> Iterator[Bytes]:
    """Regroup pieces so that each ends with a record's line feed, which is added if the last lacks it."""
    held: list[bytes] = []
    size = 0
    for piece in pieces:
        if bound := _last_bound(piece, layout):
            whole, held, size = joined([*held, memoryview(piece)[:bound]]), [], 0
            yield whole
        if bound < len(piece):
            held.append(piece[bound:])
            size += len(piece) - bound
            if size > layout.max_record + _WINDOW:
                raise layout.too_large(place)
    if held or layout.unit == "file":
        whole, held = joined(held if held and held[-1].endswith(b"\n") else [*held, b"\n"]), []
        yield whole


def refuse_large_records(pieces: Iterable[bytes], layout: Layout, place: str) -> None:
    """Fail on a record that is well over the limit, without holding any of it."""
    size = 0
    for piece in pieces:
        size = 0 if _last_bound(piece, layout) else size + len(piece)
        if size > layout.max_record + _WINDOW:
            raise layout.too_large(place)


def joined(pieces: Sequence[bytes | memoryview | Bytes]) -> Bytes:
    """Unlike `bytes.join` on views, this copies outside the GIL. For very many pieces, that is the slower way."""
    if len(pieces) > _FEW_PIECES:
        return np.frombuffer(bytearray().join(cast(Sequence[bytes], pieces)), np.uint8)
    arrays = [np.frombuffer(piece, np.uint8) for piece in pieces]
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def line_ends(data: Bytes) -> Positions:
    """Where the line feeds are in padded data."""
    from corpusmill.readers.text.kernels import find_line_feeds

    ends = np.empty(len(data) // 32, np.int64)  # Lines are seldom shorter.
    while (count := find_line_feeds(data, len(data) - len(TAIL), ends)) > len(ends):
        ends = np.empty(count, np.int64)
    return ends[:count]


def _last_bound(piece: bytes, layout: Layout) -> int:
    if layout.unit == "line":
        return piece.rfind(b"\n") + 1
    found = _LAST_PARAGRAPH_END.match(piece) if layout.unit == "paragraph" else None
    return found.end() if found else 0


def _next_bound(stream: BinaryIO, position: int, layout: Layout, place: str) -> int:
    """The first bound between records past a position. Neighbouring ranges find the same one."""
    if position == 0:
        return 0
    pattern = _LINE_END if layout.unit == "line" else _PARAGRAPH_END
    stream.seek(position)
    passed, open_line = 0, b""
    while piece := stream.read(_WINDOW):
        if found := pattern.search(open_line + piece):
            return position + passed + found.end() - len(open_line)
        passed += len(piece)
        if passed > layout.max_record + _WINDOW:
            raise layout.too_large(place)
        open_line = b"\n" if (open_line + piece).rstrip(b" \t\r").endswith(b"\n") else b""
    return position + passed
