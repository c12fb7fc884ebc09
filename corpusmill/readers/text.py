"""Plain text and source code: a document for each line, paragraph or file, or between separators."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from statistics import median
from typing import BinaryIO

import numpy as np

from corpusmill.errors import DataError
from corpusmill.readers import streams
from corpusmill.readers.encoding import to_utf8
from corpusmill.readers.lines import (
    END_OF_TEXT,
    TAIL,
    LineReader,
    Lines,
    copy_texts,
    line_ends,
    text_pieces,
    text_records,
)
from corpusmill.readers.reader import MB, Excerpt, Extent, Head, Layout, Probe, Records
from corpusmill.settings.model import ReadOptions, TextUnit
from corpusmill.sources import names
from corpusmill.sources.locations import Storage
from corpusmill.sources.types import InputFile

ARTICLE_START = re.compile(rb'\s*<doc id="[^\n]*>\r?\n')
_ARTICLE_TAGS = r'<(?:/doc|doc id="[^\n]{0,4000})>(?=\r?\n)'  # As wikiextractor writes them.
_LONGEST_TAG = 4096
_CONTENT = re.compile(rb"(?:[ \t\r]*+\n)*+([ \t\r]*+[^\n])")  # After any blank lines.
_MARKER = END_OF_TEXT.encode()
_MARKER_LINE = re.compile(rb"^[ \t]*%s[ \t\r]*$" % re.escape(_MARKER), re.MULTILINE)

_FILES, _BYTES = 16, 256 << 10  # The sample from which the unit is chosen.
_LONGEST_BOOK = 8 * MB
_LONGEST_ARTICLE = 50  # Lines, where no blank ones part them.
_SHARD = re.compile(
    r"(?<![a-z])(part|shard|chunk|split|dump|corpus|data|train|lines|wiki(?=_\d\d$))(?![a-z])"
)


class TextReader(LineReader):
    formats = ("text", "code")
    has_fields = False

    def probe(self, head: Head, layout: Layout, options: ReadOptions) -> Probe:
        """The unit is left open, since `choose_unit` settles it for all of a source's files at once."""
        if options.chat:
            raise DataError(
                f"{head.place}: plain text holds no conversations. Leave the file out with --exclude, name its "
                "--format, or set --chat for single sources."
            )
        if layout.format == "code":
            return Probe(layout._replace(unit="file", unit_is_guessed=True))
        separator = _choose_separator(head.start + head.later, options)
        return Probe(layout._replace(separator=separator) if separator else layout)

    def split(self, probe: Probe, size: int, chunk_bytes: int, place: str) -> list[Extent] | None:
        layout = probe.layout
        if layout.unit == "file" and layout.encoding == "utf-8" and size > layout.max_record + 1:
            raise layout.too_large(place)
        return super().split(probe, size, chunk_bytes, place)

    def read(
        self, stream: BinaryIO, layout: Layout, extent: Extent | None, size: int, place: str
    ) -> Iterator[Excerpt]:
        if layout.separator:
            return _read_separated(text_pieces(stream, layout, size, place), layout, place)
        return super().read(stream, layout, extent, size, place)

    def parse(self, lines: Lines, layout: Layout) -> Records:
        return text_records(lines)

    def notes(self, layout: Layout, options: ReadOptions) -> Iterator[str]:
        if layout.format == "code":
            yield "Source code gives a document for each file: {} (--text-unit changes it)."
        if layout.separator and not options.separator and not options.format:
            bound = "<doc> tags" if layout.separator == _ARTICLE_TAGS else END_OF_TEXT
            yield f"Documents are parted by {bound} in {{}}."


def _choose_separator(sample: bytes, options: ReadOptions) -> str | None:
    """The pattern of what stands between a file's documents, or None if the text unit decides."""
    if options.format == "wikiextractor":
        return _ARTICLE_TAGS
    if options.separator:
        return _separator_pattern(options.separator)
    if options.text_unit:
        return None
    if not options.format and ARTICLE_START.match(sample):
        return _ARTICLE_TAGS
    has_marker = sample.find(_MARKER) >= 0 and _MARKER_LINE.search(sample)
    return _separator_pattern(END_OF_TEXT) if has_marker else None


def _separator_pattern(separator: str) -> str:
    """A regular expression for the text, whose line breaks may be CRLF in a file."""
    return r"\r?\n".join(map(re.escape, separator.split("\n")))


def _read_separated(pieces: Iterable[bytes], layout: Layout, place: str) -> Iterator[Excerpt]:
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
    texts, status = copy_texts(data, starts, ends), np.zeros(len(starts), np.uint8)
    records = Records(texts, status, feeds.searchsorted(starts), len(feeds))
    return Excerpt(records, len(text) - len(TAIL), layout, place)


def _without_blank_lines(text: bytearray, start: int, end: int) -> tuple[int, int] | None:
    """A range without the blank lines at its ends, or None if it has no others."""
    if not (first := _CONTENT.match(text, start, end)):
        return None
    while (feed := text.rfind(b"\n", first.end(), end)) >= 0 and not _CONTENT.match(text, feed, end):
        end = feed
    return first.start(1), end


def needs_unit(layout: Layout) -> bool:
    return layout.format == "text" and not layout.separator


def with_unit(layout: Layout, unit: TextUnit, options: ReadOptions) -> Layout:
    return layout._replace(unit=unit, unit_is_guessed=not options.text_unit) if needs_unit(layout) else layout


def choose_unit(storage: Storage, files: Sequence[tuple[InputFile, Layout]], *, among: int = 0) -> TextUnit:
    """A file for a folder of books or articles, a paragraph where blank lines part documents, else a line.

    If these are only some of the source's text files, `among` says how many it has.
    """
    total = among or len(files)
    sample = (
        [files[index * len(files) // _FILES] for index in range(_FILES)] if len(files) > _FILES else files
    )
    counts = [_count_lines(storage, file, layout) for file, layout in sample]
    lines, gaps = (sum(column) for column in zip(*counts, strict=True))
    has_paragraphs = gaps * 100 >= lines and (gaps > 1 or 0 < lines <= 20 * gaps)

    shards = sum(bool(_SHARD.search(names.stem(file.path.rpartition("/")[2]).lower())) for file, _ in sample)
    size = median(file.size * (4 if layout.compression else 1) for file, layout in sample)
    if total > 1 and shards * 2 <= len(sample) and size <= _LONGEST_BOOK:
        are_articles = total > 2 and median(count[0] for count in counts) <= _LONGEST_ARTICLE
        if has_paragraphs or are_articles:
            return "file"
    return "paragraph" if has_paragraphs else "line"


def _count_lines(storage: Storage, file: InputFile, layout: Layout) -> tuple[int, int]:
    """The lines with text at the start of a file, and the blank gaps between them."""
    with storage.open(file) as stream:
        head = streams.first_bytes(text_pieces(stream, layout, _BYTES, storage.place(file.path)), _BYTES)
    marks = "".join("x" if line.strip() else " " for line in head.split(b"\n"))
    return marks.count("x"), marks.strip().count(" x")


def refuse_other_guess(source: str, now: TextUnit | None, before: TextUnit | None) -> None:
    """Fail if the guessed unit is not that of the output which would be replaced."""
    if now and before and now != before:
        raise DataError(
            f"its output has a document for each {before}, but its text files now look as if they had "
            f"one for each {now}. Pass --text-unit {before} to keep that, or --text-unit {now} to change it.",
            source=source,
        )
