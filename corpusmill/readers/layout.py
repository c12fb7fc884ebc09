"""How one file is to be read, and the forms that its records take on their way to a batch."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.errors import DataError
from corpusmill.readers.fields import Fields
from corpusmill.settings.model import TextUnit

MB = 1 << 20


@dataclass(frozen=True)
class Dialect:
    """How a CSV file is written."""

    delimiter: str
    quoted: bool = True
    spaced: bool = False  # A space follows each delimiter.
    header: tuple[str, ...] = ()
    header_line: int = 0


@dataclass(frozen=True)
class Layout:
    """All that decides a file's records, besides its bytes."""

    format: str
    max_record: int  # In bytes.
    compression: str | None = None
    encoding: str = "utf-8"
    cr_lines: bool = False  # Lines end with a carriage return alone.
    fields: Fields = Fields(())  # noqa: RUF009 - it is frozen
    unit: TextUnit = "line"
    dialect: Dialect = Dialect(",")

    @property
    def splits_by_bytes(self) -> bool:
        """Whether the next record can be found from any byte of the file."""
        is_plain = self.compression is None and self.encoding in ("utf-8", "utf-8-sig") and not self.cr_lines
        return is_plain and self.format in ("jsonl", "text") and self.unit != "file"

    def too_large(self, place: str) -> DataError:
        advice = ", or choose a smaller --text-unit" if self.unit != "line" else ""
        return DataError(
            f"{place}: a record is larger than {round(self.max_record / MB, 5):g} MB. "
            f"If it really is one document, raise --max-record-mb{advice}."
        )


class Part(NamedTuple):
    """A range of a file: of bytes, row groups or record batches, as its format has them."""

    start: int
    stop: int
    size: int  # Stored bytes.
    sequential: bool = False  # It holds too much for one chunk.


class Records(NamedTuple):
    """Records whose text is not yet known to be valid UTF-8."""

    texts: pa.Array  # large_binary, no nulls.
    malformed: NDArray[np.bool_]
    row: NDArray[np.int64]
    rows: int  # Rows passed, with those that hold no record.


class Block(NamedTuple):
    """Whole records of one file: lines that are still to be parsed, or values from a table."""

    content: NDArray[np.uint8] | Records
    size: int
    layout: Layout
    place: str
    file: int = 0
