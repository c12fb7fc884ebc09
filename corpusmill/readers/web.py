"""Web pages: in WARC and WET files, which FastWARC takes apart, and as HTML files.

An excerpt is a pickled list of pages. Finding their main content is most of the work, and is left to any free thread.
"""

import pickle
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, BinaryIO, ClassVar, NamedTuple, cast

import numpy as np
import pyarrow as pa

from corpusmill.errors import DataError, require
from corpusmill.readers import main_content
from corpusmill.readers.columns import TEXT, Values, as_strings
from corpusmill.readers.encoding import choose_encoding, repair
from corpusmill.readers.fields import Fields, Kind, pick_columns
from corpusmill.readers.reader import Excerpt, Extent, Head, Layout, Parsed, Probe, Reader, Records
from corpusmill.readers.streams import first_bytes
from corpusmill.readers.tables import field_at
from corpusmill.readers.types import Status
from corpusmill.settings.model import ReadOptions
from corpusmill.sources.compression import PieceStream, damaged, decompressed

if TYPE_CHECKING:
    from fastwarc.warc import WarcRecord

_FIELDS = ("text", "url", "date")
_PAGE_TYPES = ("response", "resource", "conversion")  # Other records only describe the crawl.
_PAGE_TYPE = re.compile(rf"(?im)^WARC-Type: *({'|'.join(_PAGE_TYPES)})".encode())
_HTML_TYPES = ("text/html", "application/xhtml+xml")


class _Page(NamedTuple):
    body: bytes = b""
    encoding: str | None = None
    status: Status = Status.OK
    url: str | None = None
    date: str | None = None


class WebReader(Reader):
    formats = ("warc", "wet", "html")
    magic: ClassVar = {b"WARC/1.": "warc", b"WARC/0.1": "warc"}
    is_text = False  # Each page has its own encoding.

    def probe(self, head: Head, layout: Layout, options: ReadOptions) -> Probe:
        require("resiliparse", extra="web", purpose=f"{head.place}: reading web pages")
        if options.chat:
            raise DataError(
                f"{head.place}: web pages hold no conversations. Leave the file out with --exclude."
            )
        if options.text_column and not options.text_fallback:
            pick_columns({"text": Kind.STRING}, options, head.place, None)
        if layout.format == "html":
            layout = layout._replace(encoding=choose_encoding(head.start, options.encoding, head.place))
        elif not head.start.startswith(tuple(self.magic)):
            raise damaged(head.place, "WARC", "it does not start with a record")
        elif first := _PAGE_TYPE.search(head.start):
            layout = layout._replace(format="wet" if first[1].lower() == b"conversion" else "warc")
        return Probe(layout._replace(fields=Fields(TEXT)))

    def read(
        self, stream: BinaryIO, layout: Layout, extent: Extent | None, size: int, place: str
    ) -> Iterator[Excerpt]:
        pieces = decompressed(stream, layout.compression, min(size, 1 << 20), place)
        if layout.format == "html":
            encoding = None if layout.encoding == "utf-8" else layout.encoding
            pages: Iterable[_Page] = [_Page(first_bytes(pieces, layout.max_record + 1), encoding)]
        else:
            pages = _archived_pages(pieces, layout, place)
        held: list[_Page] = []
        held_bytes = 0
        for page in pages:
            if len(page.body) > layout.max_record:
                raise layout.too_large(place)
            held.append(page)
            held_bytes += len(page.body) + len(page.url or "")
            if held_bytes >= size:
                yield Excerpt(pickle.dumps(held), held_bytes, layout, place)
                held, held_bytes = [], 0
        if held:
            yield Excerpt(pickle.dumps(held), held_bytes, layout, place)

    def parse_excerpts(self, excerpts: Sequence[Excerpt]) -> Parsed:
        layout = excerpts[0].layout
        lists: list[list[_Page]] = [pickle.loads(cast(bytes, excerpt.content)) for excerpt in excerpts]
        pages, counts = [page for its in lists for page in its], list(map(len, lists))
        status = np.array([page.status for page in pages], np.uint8)
        found = _texts(pages, layout, excerpts[0].place)
        for at, text in enumerate(found if layout.format == "warc" else ()):
            # No --encoding could mend one page of a crawl.
            if b"\xff" in text and repair(text)[1] == Status.GARBLED:
                found[at], status[at] = b"", Status.MALFORMED
        texts = pa.array(found, pa.large_binary())
        urls = pa.array([page.url for page in pages], pa.string())
        dates = pa.array([page.date for page in pages], pa.string())
        table = pa.record_batch([as_strings(texts), urls, dates], _FIELDS)
        columns = {
            path: [Values(np.arange(len(pages)), field[0], keys_left=field[1])]
            for path in layout.wanted_columns
            if (field := field_at(table, path))
        }
        row = np.concatenate([np.arange(count) for count in counts])
        return Records(texts, status, row, len(pages), columns), counts, counts

    def field_names(self, stream: BinaryIO, layout: Layout, place: str) -> Iterable[str]:
        return _FIELDS


def _archived_pages(pieces: Iterator[bytes], layout: Layout, place: str) -> Iterator[_Page]:
    """FastWARC takes a file that is cut short for a whole one, so each record's length is checked here."""
    from fastwarc.warc import ArchiveIterator

    stream = cast(BinaryIO, PieceStream(pieces))
    try:
        for record in ArchiveIterator(stream, parse_http=False, stream_detect=False):
            headers, block = record.headers, record.reader.read(layout.max_record)
            if len(block) + record.consume() != record.content_length or "Content-Length" not in headers:
                raise OSError("it ends in the middle of a record")
            if headers.get("WARC-Type") in _PAGE_TYPES:
                page = _page(record, block, layout)
                if page.body and record.content_length > layout.max_record:
                    raise layout.too_large(place)
                url = headers.get("WARC-Target-URI")
                yield page._replace(url=url and url.strip("<>"), date=headers.get("WARC-Date"))
    except OSError as error:
        if error.errno is not None:
            raise
        raise damaged(place, layout.format.upper(), error) from None


def _page(record: "WarcRecord", block: bytes, layout: Layout) -> _Page:
    from resiliparse.parse.encoding import map_encoding_to_html5

    if layout.format == "wet" and record.headers.get("WARC-Type") == "conversion":
        return _Page(block.strip(b"\r\n"))
    if layout.format == "wet" or not record.is_http:
        is_page = layout.format == "warc" and _is_html(record.headers.get("Content-Type"))
        return _Page(block) if is_page else _Page(status=Status.NOT_HTML)
    record.set_bytes_content(block)
    try:
        record.parse_http(auto_decode="all", quirks_mode=True)
        kind = record.http_content_type or record.headers.get("WARC-Identified-Payload-Type")
        if record.http_headers.status_code != 200 or not _is_html(kind):
            return _Page(status=Status.NOT_HTML)
        encoding = map_encoding_to_html5(record.http_charset or "?", fallback_utf8=False)
        return _Page(record.reader.read(layout.max_record + 1), encoding)
    except OSError:  # The server's answer was faulty, and the archive is sound.
        return _Page(status=Status.MALFORMED)


def _is_html(content_type: str | None) -> bool:
    return (content_type or "").lower().startswith(_HTML_TYPES)


def _texts(pages: list[_Page], layout: Layout, place: str) -> list[bytes]:
    if layout.format == "wet":
        return [page.body for page in pages]
    try:
        return main_content.extract([(page.body, page.encoding) for page in pages])
    except (ChildProcessError, LookupError, ValueError) as error:
        raise DataError(
            f"{place}: resiliparse failed on a page of this file or of one after it: {error}. "
            "If it fails again, leave the file out with --exclude."
        ) from None
