"""A whole source as its parts describe it: a row for every record, read a page at a time."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill.readers.types import Span
from corpusmill.store.checksums import fingerprint
from corpusmill.store.manifest import InputRecord
from corpusmill.store.parts import Page, Part, Rows
from corpusmill.store.tables import describe_place
from corpusmill.text import storable


@dataclass(frozen=True)
class SourcePage:
    """A page of a part, and where its records lie in the source."""

    stored: Page
    number: int
    records: slice  # Within the source.
    files: NDArray[np.int32]  # The source's number for each of the span's files.
    first_row: int  # The row of its file at which its chunk begins.
    span: Span
    chunk: int  # Within the span.
    first_in_chunk: int  # The records of its chunk that come before it.

    def read_rows(self) -> Rows:
        """Its rows, with files and rows counted as in the source."""
        rows = self.stored.read_rows()
        rows["file"] = self.files[rows["file"]]
        rows["row"] += self.first_row
        return rows


@dataclass(frozen=True)
class SourceRecords:
    source: str
    inputs: list[InputRecord]
    parts: list[Part]
    pages: list[SourcePage]

    def __len__(self) -> int:
        return self.pages[-1].records.stop if self.pages else 0

    @property
    def reused(self) -> int:
        """How many of the parts came from the cache."""
        return sum(part.reused for part in self.parts)

    @property
    def text_digest(self) -> str:
        return fingerprint([part.text_digest for part in self.parts])

    @property
    def causes(self) -> dict[str, str]:
        """Of the first conversation that has each kind of fault."""
        return {kind: cause for part in reversed(self.parts) for kind, cause in part.causes.items()}

    def read_opening(self, record: int, tokens: int) -> NDArray[Any]:
        """At most so many of one record's ids."""
        page = self.pages[bisect_right(self.pages, record, key=lambda page: page.records.start) - 1]
        return page.stored.read_opening(record - page.records.start, tokens)

    def describe_places(self, rows: Rows) -> list[str]:
        """Where these records are, as in "a.jsonl line 3"."""
        places = rows[["file", "row"]].tolist()
        return [describe_place(self.inputs[file].path, self.inputs[file].format, row) for file, row in places]


def join_parts(
    source: str, inputs: list[InputRecord], spans: list[Span], parts: list[list[Part]]
) -> SourceRecords:
    """Put the parts of each span in a row. Successive chunks of one file continue each other's rows."""
    numbers = {file.path: number for number, file in enumerate(inputs)}
    pages: list[SourcePage] = []
    previous, first_row, passed = None, 0, 0
    for span, its_parts in zip(spans, parts, strict=True):
        files = np.array([numbers[storable(file.path)] for file in span.files], np.int32)
        for chunk, part in enumerate(its_parts):
            if span.files != previous:
                previous, first_row = span.files, 0
            before = passed
            for page in part.pages:
                records = slice(passed, passed + page.records)
                pages.append(
                    SourcePage(page, len(pages), records, files, first_row, span, chunk, passed - before)
                )
                passed = records.stop
            first_row += part.next_row if len(span.files) == 1 else 0
    return SourceRecords(source, inputs, [part for its_parts in parts for part in its_parts], pages)
