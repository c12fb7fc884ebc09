"""Parts: the cached ids of one chunk, without BOS or EOS, and a row for each of its records.

A part is a run of pages (ids, then rows), a JSON footer, and the footer's size and checksum. Later
stages take one page at a time, which bounds their memory whatever the documents' size. Parts are
not synced: one that a crash damaged fails its checksums and is encoded again.
"""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from corpusmill.store.checksums import checksum, read_array

PART_VERSION = 2  # In the key of every part and output. Raise it when a part would come out differently.
_PAGE_TOKENS, _PAGE_ROWS = 1 << 22, 1 << 16
_TAIL = 8 + 16


Rows = NDArray[np.void]


def row_dtype(scripts: int) -> np.dtype[np.void]:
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
        ]
    )


class DamagedPart(OSError):
    """A transient fault: the next attempt encodes the part again."""


@dataclass(frozen=True, slots=True)
class Page:
    path: Path
    dtype: str
    scripts: int
    offset: int
    tokens: int
    records: int
    ids_checksum: str
    rows_checksum: str

    def read_ids(self) -> NDArray[Any]:
        return self._read(np.dtype(self.dtype), self.offset, self.tokens, self.ids_checksum)

    def read_rows(self) -> NDArray[np.void]:
        start = self.offset + self.tokens * np.dtype(self.dtype).itemsize
        return self._read(row_dtype(self.scripts), start, self.records, self.rows_checksum)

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
    unknown_characters: dict[str, int]
    text_digest: str  # Of its records' text and places.
    stamp: str  # Of the files that it was read from.
    reused: bool = False


class PartWriter:
    """Writes a part under a temporary name, so that it is either whole or absent."""

    def __init__(self, path: Path, dtype: np.dtype[Any], scripts: int) -> None:
        self._path, self._dtype, self._scripts = path, dtype.str, scripts
        self._draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}.draft")
        self._file = self._draft.open("wb")
        self._pages: list[list[Any]] = []
        self._ids: list[NDArray[Any]] = []
        self._rows: list[NDArray[np.uint8]] = []
        self._tokens = self._records = 0

    def add(self, ids: NDArray[Any], rows: NDArray[np.void]) -> None:
        self._ids.append(ids.view(np.uint8))
        self._rows.append(rows.view(np.uint8))
        self._tokens += len(ids)
        self._records += len(rows)
        if self._tokens >= _PAGE_TOKENS or self._records >= _PAGE_ROWS:
            self._end_page()

    def _end_page(self) -> None:
        if self._records:
            sums = checksum(*self._ids), checksum(*self._rows)
            self._pages.append([self._file.tell(), self._tokens, self._records, *sums])
            self._file.writelines(piece.data for piece in (*self._ids, *self._rows))
        self._ids, self._rows, self._tokens, self._records = [], [], 0, 0

    def commit(
        self, *, next_row: int, unknown_characters: dict[str, int], text_digest: str, stamp: str
    ) -> Part:
        self._end_page()
        footer = {
            "dtype": self._dtype,
            "scripts": self._scripts,
            "pages": self._pages,
            "next_row": next_row,
            "unknown_characters": unknown_characters,
            "text_digest": text_digest,
            "stamp": stamp,
        }
        self._file.write(_footer_bytes(footer))
        self._file.close()
        self._draft.replace(self._path)
        return _part(self._path, **footer)  # type: ignore[arg-type]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._file.close()
        self._draft.unlink(missing_ok=True)


def _part(path: Path, *, dtype: str, scripts: int, pages: list[list[Any]], **facts: Any) -> Part:
    return Part(path, [Page(path, dtype, scripts, *page) for page in pages], **facts)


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
            page.read_ids()
            page.read_rows()
    except (FileNotFoundError, DamagedPart):
        return None
    return part


def restamp(part: Part, stamp: str) -> Part:
    """Note that a part also stands for other files, whose text was found to be the same."""
    footer = (_read_footer(part.path) or {}) | {"stamp": stamp}
    with part.path.open("ab") as file:
        file.write(_footer_bytes(footer))
    return replace(part, stamp=stamp)
