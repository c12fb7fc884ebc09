"""Cutting text, JSON and CSV files into blocks that end where a record does."""

import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from corpusmill.readers import streams
from corpusmill.readers.layout import Block, Layout, Part

_PARAGRAPH_END = re.compile(rb"\n[ \t\r]*\n")
_LAST_PARAGRAPH_END = re.compile(rb"(?s).*" + _PARAGRAPH_END.pattern)
_LINE_END = re.compile(rb"\n")
_WINDOW = 64 << 10  # Read at a time while looking for a record's end; also the slack on its size.


def read_lines(stream: BinaryIO, layout: Layout, part: Part | None, size: int, place: str) -> Iterator[Block]:
    """The blocks of a file, or of a range of its bytes, each about `size` bytes long."""
    if part is None:
        pieces = text_pieces(stream, layout, size, place)
    else:
        start, stop = (_next_bound(stream, at, layout, place) for at in (part.start, part.stop))
        if stop - start > layout.max_record and stop - part.stop > _WINDOW:  # Its last record is long.
            refuse_large_records(streams.read_range(stream, start, stop, _WINDOW), layout, place)
        pieces = streams.read_range(stream, start, stop, size)
        pieces = streams.decoded(pieces, layout.encoding if start == 0 else "utf-8")
    for content in whole_records(pieces, layout, place):
        yield Block(content, len(content), layout, place)


def text_pieces(stream: BinaryIO, layout: Layout, size: int, place: str) -> Iterator[bytes]:
    """A whole file as UTF-8 with line feeds. A JSON array comes as a line for each element."""
    pieces = streams.decoded(streams.decompressed(stream, layout.compression, size, place), layout.encoding)
    if layout.cr_lines:
        pieces = (piece.replace(b"\r", b"\n") for piece in pieces)
    return json_lines(pieces, place) if layout.format == "json" else pieces


def whole_records(pieces: Iterable[bytes], layout: Layout, place: str) -> Iterator[NDArray[np.uint8]]:
    """Regroup pieces so that each ends with a record's line feed, which is added if the last lacks it."""
    held: list[bytes] = []
    size = 0
    for piece in pieces:
        if bound := _last_bound(piece, layout):
            block, held, size = _joined([*held, memoryview(piece)[:bound]]), [], 0
            yield block
        if bound < len(piece):
            held.append(piece[bound:])
            size += len(piece) - bound
            if size > layout.max_record + _WINDOW:
                raise layout.too_large(place)
    if held or layout.unit == "file":
        yield _joined(held if held and held[-1].endswith(b"\n") else [*held, b"\n"])


def refuse_large_records(pieces: Iterable[bytes], layout: Layout, place: str) -> None:
    """Fail on a record that is well over the limit, without holding any of it."""
    size = 0
    for piece in pieces:
        size = 0 if _last_bound(piece, layout) else size + len(piece)
        if size > layout.max_record + _WINDOW:
            raise layout.too_large(place)


def _joined(pieces: Iterable[bytes | memoryview]) -> NDArray[np.uint8]:
    """Unlike `bytes.join` on views, this copies outside the GIL."""
    arrays = [np.frombuffer(piece, np.uint8) for piece in pieces]
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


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


def json_lines(pieces: Iterable[bytes], place: str) -> Iterator[bytes]:
    from corpusmill.readers.json_kernels import elements_to_lines

    state = np.zeros(5, np.int64)
    for piece in pieces:
        out = np.empty(2 * len(piece) + 64, np.uint8)
        yield out[: elements_to_lines(np.frombuffer(piece, np.uint8), out, state)].tobytes()
    if state[:3].any():
        raise streams.damaged(place, "JSON", "a bracket or a quote is never closed")
