"""The values that pass between the readers and the pipeline."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa
    from numpy.typing import NDArray

    from corpusmill.readers.columns import FieldColumns
    from corpusmill.readers.reader import Layout
    from corpusmill.readers.spans import Span
    from corpusmill.settings.model import TextUnit

READER_VERSION = 3  # Raise it when the same files and options would give other records or chunks.
BATCH_BYTES = 16 << 20  # Each batch costs a millisecond or two under the GIL, whatever its size.


class Status(IntEnum):
    """What reading made of a record."""

    OK = 0
    REPAIRED = 1
    EMPTY = 2
    MALFORMED = 3
    GARBLED = 4  # Kept and counted as repaired, but its damage looks like another encoding.
    UNWANTED = 5  # It fails the condition of --where, so its text is not passed on.
    UNWANTED_GARBLED = 6  # The same, but it still counts against its file's encoding.
    # Of conversations, once they are rendered.
    NO_ANSWER = 7
    TEMPLATE = 8
    TOO_LONG = 9
    NOT_HTML = 20  # A response in a web archive that is no HTML, or whose status is not 200.


def is_repaired(status: NDArray[np.uint8]) -> NDArray[np.bool_]:
    return cast("NDArray[np.bool_]", (status == Status.REPAIRED) | is_garbled(status))


def is_garbled(status: NDArray[np.uint8]) -> NDArray[np.bool_]:
    return cast("NDArray[np.bool_]", (status == Status.GARBLED) | (status == Status.UNWANTED_GARBLED))


@dataclass(frozen=True)
class TextBatch:
    """Consecutive records, including those that gave no text."""

    # large_string, valid UTF-8, no nulls; "" exactly where the record is empty, malformed, unwanted or no HTML.
    texts: pa.Array
    status: NDArray[np.uint8]
    file: NDArray[np.int32]  # An index into the span's files.
    row: NDArray[np.int64]  # The line or row, from 0, counted from where this chunk enters the file.
    next_row: int  # Rows of the last file that the chunk has passed so far, blank lines included.
    columns: FieldColumns = field(default_factory=dict)  # The fields that were asked for.
    places: Mapping[int, str] = field(default_factory=dict)  # The location of each file, for messages.
    layouts: Mapping[int, Layout] = field(default_factory=dict)  # How each is read.

    def slice(self, start: int, stop: int) -> TextBatch:
        next_row = self.next_row if stop == len(self.texts) else int(self.row[stop - 1]) + 1
        columns = {
            path: [each.slice(start, stop) for each in column] for path, column in self.columns.items()
        }
        by_record = {name: getattr(self, name)[start:stop] for name in ("texts", "status", "file", "row")}
        return replace(self, **by_record, next_row=next_row, columns=columns)


@dataclass(frozen=True)
class ReadPlan:
    """How a source will be read."""

    spans: list[Span]  # In reading order.
    formats: dict[str, str]  # By file path.
    text_fields: list[str]  # The distinct fields chosen.
    left_out: list[tuple[str, str]]  # The listing's, and files whose content showed that they are no data.
    text_unit: TextUnit | None = None  # If some file needs one.
    pairs_file: str | None = None  # The first file that holds preference pairs.
    notes: list[str] = field(default_factory=list)  # Choices to tell the user, such as the text unit.
    warnings: list[str] = field(default_factory=list)  # What may be wrong with how the files are read.
