"""What a format must provide, and the forms that its records take on their way to a batch.

The values are named tuples because a source can have a million files, and tuples are quick to make and hash.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from types import MappingProxyType
from typing import Any, BinaryIO, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.arrow import Bytes
from corpusmill.errors import DataError
from corpusmill.readers.columns import TEXT, FieldColumns, FieldPath, is_text
from corpusmill.readers.fields import Fields
from corpusmill.settings.model import ReadOptions, TextUnit

MB = 1 << 20
_READS = 64  # For each window. More reads give a better estimate of the compression ratio.


class Dialect(NamedTuple):
    """How a CSV file is written."""

    delimiter: str
    quoted: bool = True
    quoting_is_assumed: bool = False  # A TSV whose start does not show whether it quotes its cells.
    spaced: bool = False  # A space follows each delimiter.
    header: tuple[str, ...] = ()
    header_line: int = 0


class Layout(NamedTuple):
    """All that decides a file's records, besides its bytes."""

    format: str
    max_record: int  # In bytes.
    compression: str | None = None
    encoding: str = "utf-8"
    cr_lines: bool = False  # Lines end with a carriage return alone.
    fields: Fields = Fields(())
    unit: TextUnit = "line"
    unit_is_guessed: bool = False
    separator: str | None = None  # A regular expression for what stands between a text file's documents.
    records: str | None = None  # Where a JSON document's records are, as an ijson prefix.
    dialect: Dialect = Dialect(",")
    columns: tuple[FieldPath, ...] = ()  # The fields that are asked for.

    @property
    def wanted_columns(self) -> list[FieldPath]:
        """The fields to read beside the text, which is not read twice."""
        names = self.fields.names if self.fields.joined else self.fields.names[:1]
        return [path for path in self.columns if not (names == TEXT and is_text(path))]

    def too_large(self, place: str) -> DataError:
        advice = ""
        if self.separator or self.unit != "line":
            advice = " Otherwise choose a smaller --text-unit, or the --separator that the file has."
        elif self.format in ("json", "jsonl"):
            advice = " If it holds a list of documents, name the list with --records."
        return DataError(
            f"{place}: a record is larger than {round(self.max_record / MB, 5):g} MB. "
            f"If it really is one document, raise --max-record-mb.{advice}"
        )


class Extent(NamedTuple):
    """A range of a file: of bytes, row groups or record batches, as its format has them."""

    start: int
    stop: int
    size: int  # Stored bytes.
    sequential: bool = False  # It holds too much for one chunk.


class Head(NamedTuple):
    """An open file that is to be probed, and its first bytes."""

    stream: BinaryIO
    place: str
    is_remote: bool
    find_text: bool  # Otherwise the records are wanted whole, and need no text field.
    start: bytes  # Decompressed. In a text format, it is UTF-8 with line feeds.
    later: bytes = b""  # In a text format, samples of the rest as they are stored.
    is_whole: bool = False  # The start is the whole file.


class Probe(NamedTuple):
    """What a look into one file showed."""

    layout: Layout
    text_fields: tuple[str, ...] = ()
    extents: list[Extent] | None = None  # If finding them takes a look into the file.
    no_data: str | None = None  # The error to give if no other file of the source is data either.
    holds_list: bool = False  # It is one object, whose list --records could read.
    parts: int = 0  # How many values its first JSON record's text is joined from, if several.
    example: str | None = None  # The start of a value, if the text field was guessed.
    warning: str | None = None


class Records(NamedTuple):
    """Records whose text is not yet known to be valid UTF-8."""

    texts: pa.Array  # large_binary, no nulls.
    status: NDArray[np.uint8]  # `Status.OK`, or why a record has no text.
    row: NDArray[np.int64]
    rows: int  # Rows passed, with those that hold no record.
    columns: FieldColumns = MappingProxyType({})


class Excerpt(NamedTuple):
    """Whole records of one file: bytes that `Reader.parse_excerpts` is still to parse, or parsed records."""

    content: bytes | Bytes | Records
    size: int
    layout: Layout
    place: str
    file: int = 0

    @property
    def held_bytes(self) -> int:
        """Its size, with that of its columns."""
        if not self.layout.columns or not isinstance(self.content, Records):
            return self.size
        return self.size + sum(each.array.nbytes for its in self.content.columns.values() for each in its)


class Window(NamedTuple):
    """A little of a span of one file, for a sample."""

    extent: Extent | None
    span_size: int
    file_size: int
    at: float  # From 0 to 1 within the span.
    limit: int  # The bytes of text after which to stop.

    @property
    def excerpt_size(self) -> int:
        return min(max(self.limit // _READS, 1024), 64 << 10)

    def take(self, excerpts: Iterable[Excerpt]) -> tuple[list[Excerpt], bool]:
        """The first excerpts, up to the limit, and whether there were no more."""
        taken: list[Excerpt] = []
        size = 0
        for excerpt in excerpts:
            if size >= self.limit:
                return taken, False
            taken.append(excerpt)
            size += excerpt.size
        return taken, True


# A window's excerpts, and their share of the span's records and of its bytes.
Sampled = tuple[list[Excerpt], float, float]
# The records of some excerpts, and each excerpt's count of records and of rows. Rows count from an excerpt's start.
Parsed = tuple[Records, list[int], list[int]]


class Reader(ABC):
    """How the files of a format are read. A new one needs only `formats`, `probe` and `read`."""

    formats: tuple[str, ...]  # As manifests and `sources.names.FORMATS` name them.
    magic: ClassVar[dict[bytes, str]] = {}  # First bytes that settle the format, whatever the file's name.
    is_text = True  # Its files have an encoding.
    has_fields = True  # Its records have more than a text.
    is_ragged = False  # Any record may be the first to have a field.

    @abstractmethod
    def probe(self, head: Head, layout: Layout, options: ReadOptions) -> Probe:
        """Complete the layout, which so far has the format, the compression and the encoding."""

    def split(self, probe: Probe, size: int, chunk_bytes: int, place: str) -> list[Extent] | None:
        """The ranges of a file that workers can read apart, or None if one must read all of it."""
        return probe.extents

    @abstractmethod
    def read(
        self, stream: BinaryIO, layout: Layout, extent: Extent | None, size: int, place: str
    ) -> Iterator[Excerpt]:
        """The records of a file or of an extent, with `layout.wanted_columns`, in excerpts of about `size` bytes."""

    def parse_excerpts(self, excerpts: Sequence[Excerpt]) -> Parsed:
        """The work that `read` left to any free thread, for excerpts of one layout."""
        raise NotImplementedError

    def field_names(self, stream: BinaryIO, layout: Layout, place: str) -> Iterable[str]:
        """The paths of the fields of a file, or of its first records, for messages."""
        return ["text"]

    def notes(self, layout: Layout, options: ReadOptions) -> Iterable[str]:
        """The choices that `probe` made and the user should see. In each, {} stands for the files."""
        return ()

    def is_packed(self, layout: Layout) -> bool:
        """Whether the text is much larger than the file."""
        return layout.compression is not None

    def can_seek(self, layout: Layout) -> bool:
        """Whether `read_window` can start within the file. Any other is sampled from its start."""
        return False

    def read_window(self, stream: BinaryIO, layout: Layout, window: Window, place: str) -> Sampled:
        raise NotImplementedError

    def decode(self, record: bytes, layout: Layout, *, is_malformed: bool) -> Any:
        """The Python value of a record in `Form.RECORD`. A `ValueError` says what is wrong with it."""
        raise NotImplementedError
