"""Pack: decide from the rows alone which documents stay, where each is cut, and its BOS and EOS."""

from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from corpusmill.readers.types import Span, Status
from corpusmill.settings.model import FilterOptions
from corpusmill.sources.types import InputFile
from corpusmill.store.parts import Page, Part
from corpusmill.tasks.jobs import Specials
from corpusmill.tasks.pool import Team

Rows = NDArray[np.void]
Segments = NDArray[np.void]

# A stretch of output: a document, a piece of one, or padding.
SEGMENT = np.dtype(
    [
        ("start", "<i8"),  # Of its ids within the sheet.
        ("length", "<i8"),  # With BOS and EOS.
        ("doc", "<i8"),
        ("row", "<i8"),
        ("hash", "<u8"),
        ("file", "<i4"),
        ("sheet", "<i4"),
        ("bos", "?"),
        ("eos", "?"),
    ]
)


class Fate(IntEnum):
    """What becomes of a record. Of several reasons to drop it, the first counts."""

    kept = 0
    empty = 1
    malformed = 2
    script = 3
    too_short = 4
    duplicate = 5


@dataclass(frozen=True)
class Sheet:
    """A page of a part, placed within its source."""

    number: int
    page: Page
    files: NDArray[np.int32]  # The source's number for each of the span's files.
    first_row: int  # Of its chunk, within the file.
    span: Span
    chunk: int  # Within the span.
    first_record: int  # Within the chunk.
    duplicates: NDArray[np.bool_] | None = None  # By record, under --dedup.
    first_document: int = 0  # Kept documents before it.

    def read_rows(self) -> Rows:
        """Its rows, with files and rows counted as in the source."""
        rows = self.page.read_rows()
        rows["file"] = self.files[rows["file"]]
        rows["row"] += self.first_row
        return rows


def place_pages(spans: list[Span], parts: list[list[Part]], files: list[InputFile]) -> list[Sheet]:
    numbers = {file.path: number for number, file in enumerate(files)}
    sheets: list[Sheet] = []
    previous, first_row = None, 0
    for span, its_parts in zip(spans, parts, strict=True):
        its_files = np.array([numbers[file.path] for file in span.files], np.int32)
        for chunk, part in enumerate(its_parts):
            if span.files != previous:
                previous, first_row = span.files, 0
            first_record = 0
            for page in part.pages:
                sheets.append(Sheet(len(sheets), page, its_files, first_row, span, chunk, first_record))
                first_record += page.records
            first_row += part.next_row if len(span.files) == 1 else 0
    return sheets


def judge(
    rows: Rows, options: FilterOptions, duplicates: NDArray[np.bool_] | None = None
) -> NDArray[np.uint8]:
    """Each record's `Fate`."""
    fates = np.zeros(len(rows), np.uint8)
    if duplicates is not None:
        fates[duplicates] = Fate.duplicate
    fates[rows["length"] < options.min_doc_tokens] = Fate.too_short
    if options.keep_script:
        shares = rows["scripts"] / np.maximum(rows["characters"], 1)[:, None]
        wanted = [share for _, share in sorted(options.keep_script.items())]
        fates[~(shares >= wanted).any(axis=1)] = Fate.script
    fates[rows["status"] == Status.MALFORMED] = Fate.malformed
    fates[rows["status"] == Status.EMPTY] = Fate.empty
    return fates


def mark_duplicates(sheets: list[Sheet], team: Team) -> list[Sheet]:
    """Mark every record whose text and ids an earlier one had. Holds about 34 bytes a record."""
    ends = np.cumsum([0, *(sheet.page.records for sheet in sheets)])
    hashes = np.empty((2, ends[-1]), np.uint64)

    def load(sheet: Sheet) -> None:
        rows = sheet.page.read_rows()
        hashes[:, ends[sheet.number] : ends[sheet.number + 1]] = rows["hash"], rows["ids_hash"]

    team.gather(load, sheets)
    order = np.argsort(hashes[0], kind="stable")
    repeats = _equals_previous(hashes[0][order])
    # Only records that share a text hash are sorted by both hashes; the sort keeps their order.
    suspects = order[repeats | np.roll(repeats, -1)]
    suspects = suspects[np.lexsort(hashes[:, suspects])]
    duplicate = np.zeros(ends[-1], np.bool_)
    duplicate[suspects] = _equals_previous(hashes[0][suspects]) & _equals_previous(hashes[1][suspects])
    return [replace(s, duplicates=duplicate[ends[s.number] : ends[s.number + 1]]) for s in sheets]


def _equals_previous(values: NDArray[np.uint64]) -> NDArray[np.bool_]:
    equal = np.zeros(len(values), np.bool_)
    equal[1:] = values[1:] == values[:-1]
    return equal


def kept_documents(sheet: Sheet, options: FilterOptions, specials: Specials) -> Segments:
    """A segment for each document that stays, in reading order."""
    rows = sheet.read_rows()
    kept = np.flatnonzero(judge(rows, options, sheet.duplicates) == Fate.kept)
    lengths = rows["length"][kept]
    segments = np.zeros(len(kept), SEGMENT)
    segments["start"] = np.cumsum(rows["length"])[kept] - lengths
    segments["length"] = (
        lengths.clip(max=options.max_doc_tokens or np.iinfo(np.int64).max) + specials.per_document
    )
    segments["sheet"] = sheet.number
    segments["bos"], segments["eos"] = specials.bos is not None, specials.eos is not None
    for column in ("file", "row", "hash"):
        segments[column] = rows[column][kept]
    return segments
