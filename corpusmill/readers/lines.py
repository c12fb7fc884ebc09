"""Files of lines, as text, JSON and CSV are: cutting them where a record ends, and finding the records."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import BinaryIO, NamedTuple, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.arrow import Bytes, Positions, binary_array
from corpusmill.readers import kernels, streams
from corpusmill.readers.encoding import decoded
from corpusmill.readers.reader import Excerpt, Extent, Layout, Parsed, Probe, Reader, Records, Sampled, Window
from corpusmill.sources.compression import decompressed

END_OF_TEXT = "<|endoftext|>"
TAIL = bytes(128)  # Kernels read and write whole vectors, so this follows the data that they get.
_FEW_PIECES = 1000
_PARAGRAPH_END = re.compile(rb"\n[ \t\r]*\n")
_LAST_PARAGRAPH_END = re.compile(rb"(?s).*" + _PARAGRAPH_END.pattern)
_LINE_END = re.compile(rb"\n")
_WINDOW = 64 << 10  # Read at a time while looking for a record's end; also the slack on its size.


class Lines(NamedTuple):
    """The lines of several excerpts, grouped into records."""

    data: Bytes  # Padded.
    starts: Positions
    ends: Positions  # Of each record, where its line feed is.
    row: Positions  # Each record's first line.
    excerpt_bounds: Positions  # The line at which each excerpt starts, and the count of all lines.


class LineReader(Reader):
    """A format whose records end at line feeds. Plain files are split by bytes.

    Its excerpts are lines that are not parsed yet. So the one reader of an unsplittable file leaves that work to
    other threads, and many small files are parsed in one call.
    """

    @abstractmethod
    def parse(self, lines: Lines, layout: Layout) -> Records: ...

    def parse_excerpts(self, excerpts: Sequence[Excerpt]) -> Parsed:
        lines = split_lines(excerpts)
        records = self.parse(lines, excerpts[0].layout)
        counts = np.diff(np.searchsorted(records.row, lines.excerpt_bounds))
        records = records._replace(row=records.row - np.repeat(lines.excerpt_bounds[:-1], counts))
        return records, counts.tolist(), np.diff(lines.excerpt_bounds).tolist()

    def pieces(self, stream: BinaryIO, layout: Layout, size: int, place: str) -> Iterable[bytes]:
        """The whole file as lines of UTF-8."""
        return text_pieces(stream, layout, size, place)

    def can_seek(self, layout: Layout) -> bool:
        is_plain = layout.compression is None and layout.encoding in ("utf-8", "utf-8-sig")
        return is_plain and not layout.cr_lines and layout.unit != "file" and not layout.separator

    def split(self, probe: Probe, size: int, chunk_bytes: int, place: str) -> list[Extent] | None:
        if not self.can_seek(probe.layout):
            return None
        count = -(-size // chunk_bytes)
        cuts = [size * number // count for number in range(count + 1)]
        return [Extent(start, stop, stop - start) for start, stop in pairwise(cuts)]

    def read(
        self, stream: BinaryIO, layout: Layout, extent: Extent | None, size: int, place: str
    ) -> Iterator[Excerpt]:
        if extent is None:
            pieces = self.pieces(stream, layout, size, place)
        else:
            pieces = _range_pieces(stream, layout, extent, size, place)
        return (Excerpt(lines, len(lines), layout, place) for lines in cut_at_records(pieces, layout, place))

    def read_window(self, stream: BinaryIO, layout: Layout, window: Window, place: str) -> Sampled:
        """From the first record that begins in the window, or from the file's start if none does."""
        end = window.file_size
        start = (window.extent.start if window.extent else 0) + int(window.at * window.span_size)
        for first in (start, 0):
            extent = Extent(first, end, end - first)
            excerpts, ended = window.take(self.read(stream, layout, extent, window.excerpt_size, place))
            if excerpts:
                break
        stored = end if ended and not first else sum(excerpt.size for excerpt in excerpts)
        share = stored / window.span_size if window.span_size else 1
        return excerpts, share, share


def text_pieces(stream: BinaryIO, layout: Layout, size: int, place: str) -> Iterable[bytes]:
    """A whole file as UTF-8 with line feeds."""
    pieces = decoded(decompressed(stream, layout.compression, size, place), layout.encoding)
    return (piece.replace(b"\r", b"\n") for piece in pieces) if layout.cr_lines else pieces


def _range_pieces(stream: BinaryIO, layout: Layout, extent: Extent, size: int, place: str) -> Iterable[bytes]:
    """The records that begin in a range of a file's bytes."""
    start, stop = (_next_bound(stream, at, layout, place) for at in (extent.start, extent.stop))
    if stop - start > layout.max_record and stop - extent.stop > _WINDOW:  # Its last record is long.
        refuse_large_records(streams.read_range(stream, start, stop, _WINDOW), layout, place)
    return decoded(streams.read_range(stream, start, stop, size), layout.encoding if start == 0 else "utf-8")


def cut_at_records(pieces: Iterable[bytes], layout: Layout, place: str) -> Iterator[Bytes]:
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


def joined(pieces: Sequence[bytes | memoryview | Bytes]) -> Bytes:
    """Unlike `bytes.join` on views, this copies outside the GIL. For very many pieces, that is the slower way."""
    if len(pieces) > _FEW_PIECES:
        return np.frombuffer(bytearray().join(cast(Sequence[bytes], pieces)), np.uint8)
    arrays = [np.frombuffer(piece, np.uint8) for piece in pieces]
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def line_ends(data: Bytes) -> Positions:
    """Where the line feeds are in padded data."""
    ends = np.empty(len(data) // 32, np.int64)  # Lines are seldom shorter.
    while (count := kernels.find_line_feeds(data, len(data) - len(TAIL), ends)) > len(ends):
        ends = np.empty(count, np.int64)
    return ends[:count]


def split_lines(excerpts: Sequence[Excerpt]) -> Lines:
    """Find the records in excerpts of one layout, with no Python object for a record."""
    layout = excerpts[0].layout
    data = joined([*(cast(Bytes, excerpt.content) for excerpt in excerpts), TAIL])
    ends = line_ends(data)
    starts = np.concatenate([[0], ends + 1])[:-1]
    bounds = np.searchsorted(ends, np.cumsum([0, *(excerpt.size for excerpt in excerpts)]))

    blank = _blank_lines(data, starts, ends, layout)
    if layout.unit == "file":
        first, last = bounds[:-1], bounds[1:] - 1
        if layout.unit_is_guessed:  # A file of blank lines is empty.
            is_empty = np.logical_and.reduceat(blank, first)
            starts[first[is_empty]] = ends[last[is_empty]]
    else:
        first = last = np.flatnonzero(~blank)
    if layout.unit == "paragraph":
        parted = np.ones(len(starts) + 1, np.bool_)  # Whether a line is parted from the one before.
        parted[1:-1] = blank[1:] | blank[:-1]
        parted[bounds] = True
        first, last = first[parted[first]], last[parted[last + 1]]

    if len(large := np.flatnonzero(ends[last] - starts[first] > layout.max_record)):
        raise layout.too_large(excerpts[np.searchsorted(bounds[1:], first[large[0]], "right")].place)
    return Lines(data, starts[first], ends[last], first, bounds)


def _blank_lines(data: Bytes, starts: Positions, ends: Positions, layout: Layout) -> NDArray[np.bool_]:
    if layout.format == "text" and layout.unit == "line" and not layout.unit_is_guessed:
        return cast(NDArray[np.bool_], ends <= starts + (data[starts] == ord("\r")))
    kernels.mark_blank(data, starts, ends, blank := np.empty(len(starts), np.bool_))
    if layout.unit_is_guessed:  # An end-of-text marker that the probe did not meet is still no text.
        marker = np.frombuffer(END_OF_TEXT.encode(), np.uint8)
        alike = np.flatnonzero(ends - starts - (data[ends - 1] == ord("\r")) == len(marker))
        blank[alike] |= (data[starts[alike, None] + np.arange(len(marker))] == marker).all(axis=1)
    return blank


def text_records(lines: Lines) -> Records:
    """Each record with its lines as its text."""
    texts = copy_texts(lines.data, lines.starts, lines.ends)
    return Records(texts, np.zeros(len(texts), np.uint8), lines.row, int(lines.excerpt_bounds[-1]))


def copy_texts(data: Bytes, starts: Positions, ends: Positions) -> pa.Array:
    out, bounds = np.empty_like(data), np.zeros(len(starts) + 1, np.int64)
    kernels.copy_texts(data, starts, ends, out, bounds)
    return binary_array(out, bounds)
