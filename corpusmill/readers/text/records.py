"""Text to records: by line, paragraph or file, or between separators."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.arrow import Bytes, Positions, binary_array
from corpusmill.readers.encoding import to_utf8
from corpusmill.readers.layout import Excerpt, Layout, Records
from corpusmill.readers.text.lines import TAIL, joined, line_ends

END_OF_TEXT = "<|endoftext|>"
ARTICLE_TAGS = r'<(?:/doc|doc id="[^\n]{0,4000})>(?=\r?\n)'  # As wikiextractor writes them.
_LONGEST_TAG = 4096
_CONTENT = re.compile(rb"(?:[ \t\r]*+\n)*+([ \t\r]*+[^\n])")  # After any blank lines.


class Lines(NamedTuple):
    """The lines of several excerpts, grouped into records."""

    data: Bytes  # Padded.
    starts: Positions
    ends: Positions  # Of each record, where its line feed is.
    row: Positions  # Each record's first line.
    excerpt_bounds: Positions  # The line at which each excerpt starts, and the count of all lines.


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


def text_records(lines: Lines) -> Records:
    texts = _copy_texts(lines.data, lines.starts, lines.ends)
    return Records(texts, np.zeros(len(texts), np.bool_), lines.row, int(lines.excerpt_bounds[-1]))


def separator_pattern(separator: str) -> str:
    """A regular expression for the text, whose line breaks may be CRLF in a file."""
    return r"\r?\n".join(map(re.escape, separator.split("\n")))


def read_separated(pieces: Iterable[bytes], layout: Layout, place: str) -> Iterator[Excerpt]:
    """The text between separators, wherever in a line they stand. What is only white space is no record."""
    pattern = re.compile(to_utf8(str(layout.separator)))
    reach = _LONGEST_TAG + len(pattern.pattern)
    held, searched = bytearray(), 0
    for piece in chain(pieces, [None]):
        held += b"\n" if piece is None else piece
        separators = [found.span() for found in pattern.finditer(held, searched)]
        if piece is None:
            separators.append((len(held), len(held)))
        if separators:
            done, held = held, held[separators[-1][1] :]
            del done[separators[-1][1] :]
            yield _between(separators, done, layout, place)
        if len(held) > layout.max_record + reach:
            raise layout.too_large(place)
        searched = max(0, len(held) - reach)


def _between(separators: list[tuple[int, int]], text: bytearray, layout: Layout, place: str) -> Excerpt:
    spans = zip([0, *(end for _, end in separators)], (start for start, _ in separators), strict=False)
    found = [bounds for start, end in spans if (bounds := _without_blank_lines(text, start, end))]
    starts, ends = np.array(found, np.int64).reshape(-1, 2).T.copy()
    if np.any(ends - starts > layout.max_record):
        raise layout.too_large(place)
    text += TAIL
    data = np.frombuffer(text, np.uint8)
    feeds = line_ends(data)
    records = Records(
        _copy_texts(data, starts, ends),
        np.zeros(len(starts), np.bool_),
        feeds.searchsorted(starts),
        len(feeds),
    )
    return Excerpt(records, len(text) - len(TAIL), layout, place)


def _without_blank_lines(text: bytearray, start: int, end: int) -> tuple[int, int] | None:
    """A range without the blank lines at its ends, or None if it has no others."""
    if not (first := _CONTENT.match(text, start, end)):
        return None
    while (feed := text.rfind(b"\n", first.end(), end)) >= 0 and not _CONTENT.match(text, feed, end):
        end = feed
    return first.start(1), end


def _blank_lines(data: Bytes, starts: Positions, ends: Positions, layout: Layout) -> NDArray[np.bool_]:
    from corpusmill.readers.text.kernels import mark_blank

    if layout.format == "text" and layout.unit == "line" and not layout.unit_is_guessed:
        return cast(NDArray[np.bool_], ends <= starts + (data[starts] == ord("\r")))
    mark_blank(data, starts, ends, blank := np.empty(len(starts), np.bool_))
    if layout.unit_is_guessed:  # An end-of-text marker that the probe did not meet is still no text.
        marker = np.frombuffer(END_OF_TEXT.encode(), np.uint8)
        alike = np.flatnonzero(ends - starts - (data[ends - 1] == ord("\r")) == len(marker))
        blank[alike] |= (data[starts[alike, None] + np.arange(len(marker))] == marker).all(axis=1)
    return blank


def _copy_texts(data: Bytes, starts: Positions, ends: Positions) -> pa.Array:
    from corpusmill.readers.text.kernels import copy_texts

    out, bounds = np.empty_like(data), np.zeros(len(starts) + 1, np.int64)
    copy_texts(data, starts, ends, out, bounds)
    return binary_array(out, bounds)
