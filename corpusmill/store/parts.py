"""Parts: the cached ids of one chunk, without BOS or EOS, and a row for each of its records.

A part is a run of pages, a JSON footer, and the footer's size and checksum. A page holds ids, rows, and
any sketches and mask. Later stages take one page at a time, which bounds their memory whatever the
documents' size. Parts are not synced: one that a crash damaged fails its checksums and is encoded again.
"""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from corpusmill.readers.types import Status
from corpusmill.store.checksums import checksum, read_array

PART_VERSION = 6  # In the key of every part and output. Raise it when a part would come out differently.
_PAGE_BYTES, _PAGE_ROWS = 8 << 20, 1 << 16  # Of ids, and of records.
_TAIL = 8 + 16
CHAT_COLUMNS = {
    "question_hash": "<u8",  # XXH64 of the first user message.
    "cut_tokens": "<i8",  # Lost with its last turns.
    "trained_unknown": "<u4",
    "typed_specials": "<u4",
    "refused": "<u4",  # Whether it stops the run.
}
_OPTIONAL = CHAT_COLUMNS | {
    "repetition": "<f4",  # The share of its shingles that came earlier in it.
    "benchmark_string": "<i4",  # The first that it holds, or -1.
}


Rows = NDArray[np.void]
CharacterCounts = tuple[list[int], list[int]]  # Code points, and how often each occurs.


@cache
def row_dtype(scripts: int, measured: tuple[str, ...]) -> np.dtype[np.void]:
    """With a column for so many scripts, and for each optional measure that is named."""
    return np.dtype(
        [
            ("length", "<i8"),  # Tokens.
            ("row", "<i8"),  # Within the chunk.
            ("hash", "<u8"),  # XXH64 of the text.
            ("ids_hash", "<u8"),  # XXH64 of the ids: with `hash`, 128 bits by which duplicates are known.
            ("bytes", "<u4"),
            ("unknown", "<u4"),
            ("file", "<i4"),  # Within the span.
            ("status", "<u4"),
            ("characters", "<u4"),  # Counted only with scripts.
            ("scripts", "<u4", (scripts,)),
            *((name, _OPTIONAL[name]) for name in measured),
        ]
    )


def is_chat(rows: Rows) -> bool:
    return "question_hash" in (rows.dtype.names or ())


def faulty(conversations: Rows | dict[str, NDArray[Any]]) -> dict[str, NDArray[np.bool_]]:
    """The records that have each kind of fault whose cause a part keeps."""
    return {
        "refused": conversations["refused"] > 0,
        "malformed": conversations["status"] == Status.MALFORMED,
        "template": conversations["status"] == Status.TEMPLATE,
    }


class DamagedPart(OSError):
    """A transient fault: the next attempt encodes the part again."""


@dataclass(frozen=True, slots=True)
class Page:
    path: Path
    dtype: np.dtype[Any]
    row_dtype: np.dtype[np.void]
    offset: int
    tokens: int
    records: int
    sketch_bytes: int  # Of all its records.
    ids_checksum: str
    rows_checksum: str
    sketches_checksum: str
    mask_checksum: str | None = None  # Of conversations alone.
    is_mask: bool = False

    @property
    def mask(self) -> "Page":
        """The page with its mask in the place of its ids."""
        return replace(self, is_mask=True)

    @property
    def sketches_offset(self) -> int:
        return self._rows_offset + self.records * self.row_dtype.itemsize

    @property
    def _rows_offset(self) -> int:
        return self.offset + self.tokens * self.dtype.itemsize

    @property
    def _ids(self) -> tuple[np.dtype[Any], int, str]:
        """Their type, first byte and checksum."""
        if self.is_mask:
            return np.dtype("u1"), self.sketches_offset + self.sketch_bytes, str(self.mask_checksum)
        return self.dtype, self.offset, self.ids_checksum

    def read_ids(self) -> NDArray[Any]:
        dtype, offset, expected = self._ids
        return self._read(dtype, offset, self.tokens, expected)

    def read_rows(self) -> Rows:
        return self._read(self.row_dtype, self._rows_offset, self.records, self.rows_checksum)

    def read_opening(self, record: int, tokens: int) -> NDArray[Any]:
        """At most so many of one record's ids."""
        lengths, (dtype, offset, _) = self.read_rows()["length"], self._ids
        start = offset + int(lengths[:record].sum()) * dtype.itemsize
        return read_array(self.path, dtype, start, min(int(lengths[record]), tokens))

    def check(self) -> None:
        self.read_ids()
        if self.mask_checksum:
            self.mask.read_ids()
        self.read_rows()
        self._read(np.dtype("u1"), self.sketches_offset, self.sketch_bytes, self.sketches_checksum)

    def _read(self, dtype: np.dtype[Any], start: int, count: int, expected: str) -> NDArray[Any]:
        array = read_array(self.path, dtype, start, count)
        if checksum(array.view(np.uint8)) != expected:
            raise DamagedPart(f"{self.path}: this cached part is damaged. The next run encodes it again.")
        return array


@dataclass(frozen=True)
class Part:
    path: Path
    pages: list[Page]
    next_row: int  # Where the next chunk of the same file takes up.
    benchmark_strings: list[int]  # All that its documents hold.
    text_digest: str  # Of its records' text and places.
    stamp: str  # Of the files that it was read from.
    reused: bool = False
    # Of the first conversation of each kind in `faulty`.
    causes: dict[str, str] = field(default_factory=dict)

    def read_unknown_characters(self) -> CharacterCounts:
        """There can be thousands, so they are not held for every part."""
        points, counts = (_read_footer(self.path) or {}).get("unknown_characters", ([], []))
        return points, counts


class PartWriter:
    """Writes a part under a temporary name, so that it is either whole or absent."""

    def __init__(self, path: Path, dtype: np.dtype[Any], scripts: int, measured: tuple[str, ...]) -> None:
        self._path, self._shape = path, {"dtype": dtype.str, "scripts": scripts, "measured": measured}
        self._draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}.draft")
        self._file = self._draft.open("wb")
        self._pages: list[list[Any]] = []
        self._held: list[tuple[NDArray[Any], ...]] = []
        self._tokens = self._records = 0

    def add(
        self,
        ids: NDArray[Any],
        rows: Rows,
        sketches: NDArray[np.uint8],
        mask: NDArray[np.uint8] | None = None,
    ) -> None:
        self._held.append((ids, rows, sketches) if mask is None else (ids, rows, sketches, mask))
        self._tokens += len(ids)
        self._records += len(rows)
        if self._tokens * ids.itemsize >= _PAGE_BYTES or self._records >= _PAGE_ROWS:
            self._end_page()

    def _end_page(self) -> None:
        if self._records:
            sections = [
                [array.ravel().view(np.uint8) for array in kind] for kind in zip(*self._held, strict=True)
            ]
            sizes = self._tokens, self._records, sum(map(len, sections[2]))
            self._pages.append([self._file.tell(), *sizes, *(checksum(*section) for section in sections)])
            self._file.writelines(array.data for section in sections for array in section)
        self._held, self._tokens, self._records = [], 0, 0

    def commit(self, **facts: Any) -> Part:
        """Takes the other fields of the `Part`, and its `unknown_characters`."""
        self._end_page()
        footer = {**self._shape, "pages": self._pages, **facts}
        self._file.write(_footer_bytes(footer))
        self._file.close()
        self._draft.replace(self._path)
        return _part(self._path, **footer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._file.close()
        self._draft.unlink(missing_ok=True)


def _part(
    path: Path, *, dtype: str, scripts: int, measured: list[str], pages: list[list[Any]], **facts: Any
) -> Part:
    facts.pop("unknown_characters", None)
    return Part(
        path,
        [Page(path, np.dtype(dtype), row_dtype(scripts, tuple(measured)), *page) for page in pages],
        **facts,
    )


def _footer_bytes(footer: dict[str, Any]) -> bytes:
    encoded = json.dumps(footer).encode()
    return encoded + len(encoded).to_bytes(8, "little") + checksum(encoded).encode()


def _read_footer(path: Path) -> dict[str, Any] | None:
    size = path.stat().st_size
    tail = read_array(path, "u1", max(size - _TAIL, 0), _TAIL).tobytes()
    length = int.from_bytes(tail[:8], "little")
    if length > size - _TAIL:
        return None
    footer = read_array(path, "u1", size - _TAIL - length, length).tobytes()
    return json.loads(footer) if checksum(footer).encode() == tail[8:] else None


def open_part(path: Path) -> Part | None:
    """A cached part, checked in full. None if it is absent or damaged."""
    try:
        if (footer := _read_footer(path)) is None:
            return None
        part = _part(path, reused=True, **footer)
        for page in part.pages:
            page.check()
    except (FileNotFoundError, DamagedPart):
        return None
    return part


def restamp(part: Part, stamp: str) -> Part:
    """Note that a part also stands for other files, whose text was found to be the same."""
    footer = (_read_footer(part.path) or {}) | {"stamp": stamp}
    with part.path.open("ab") as file:
        file.write(_footer_bytes(footer))
    return replace(part, stamp=stamp)
