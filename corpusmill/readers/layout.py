"""How one file is to be read, and the forms that its records take on their way to a batch.

These are named tuples because a source can have a million files, and tuples are quick to make and hash.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.arrow import Bytes
from corpusmill.errors import DataError
from corpusmill.readers.fields import Fields
from corpusmill.readers.where.types import Group, Where
from corpusmill.settings.model import TextUnit

MB = 1 << 20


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
    where: Where | None = None  # The last field, since a span's identity treats it apart.

    @property
    def splits_by_bytes(self) -> bool:
        """Whether the next record can be found from any byte of the file."""
        is_plain = self.compression is None and self.encoding in ("utf-8", "utf-8-sig") and not self.cr_lines
        return is_plain and self.format in ("jsonl", "text") and self.unit != "file" and not self.separator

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


class Probe(NamedTuple):
    """What a look into one file showed."""

    layout: Layout
    text_fields: tuple[str, ...] = ()
    extents: list[Extent] | None = None  # Of a table that can be split.
    no_data: str | None = None  # The error to give if no other file of the source is data either.
    holds_list: bool = False  # It is one object, whose list --records could read.
    parts: int = 0  # How many values its first JSON record's text is joined from, if several.
    example: str | None = None  # The start of a value, if the text field was guessed.
    warning: str | None = None


class Records(NamedTuple):
    """Records whose text is not yet known to be valid UTF-8."""

    texts: pa.Array  # large_binary, no nulls.
    malformed: NDArray[np.bool_]
    row: NDArray[np.int64]
    rows: int  # Rows passed, with those that hold no record.
    groups: Sequence[Group] = ()  # The fields that a condition names. A text file has none.


class Excerpt(NamedTuple):
    """Whole records of one file: lines that are still to be parsed, or records that already are."""

    content: bytes | Bytes | Records
    size: int
    layout: Layout
    place: str
    file: int = 0

    @property
    def held_bytes(self) -> int:
        """Its size, with that of the fields that were read for a condition."""
        if self.layout.where is None or not isinstance(self.content, Records):
            return self.size
        return self.size + sum(
            array.nbytes for group in self.content.groups for array in group.values.values()
        )
