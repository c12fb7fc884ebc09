"""The part cache: each chunk's bare token ids, and a row for each of its records.

A part is a run of pages (ids, then rows), a JSON footer, and the footer's size and checksum. Later
stages take one page at a time, which bounds their memory whatever the documents' size. Parts are
not synced: one that a crash damaged fails its checksums and is encoded again.
"""

import json
import os
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from corpusmill.store.checksums import checksum, read_array
from corpusmill.store.lock import locked

PART_VERSION = 1  # In every part's key. Raise it when a part would come out differently.
_PAGE_TOKENS, _PAGE_ROWS = 1 << 22, 1 << 16
_OUR_NAME = re.compile(r"[0-9a-f]{32}\.(.+\.)?(part|list|draft|beacon)")
_TAIL = 8 + 16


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
    """A passing fault: the next attempt encodes the part again."""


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
    redone: bool  # The fast engine disagreed with the reference, which then encoded the chunk.
    reused: bool = False


class PartWriter:
    """Writes a part under a passing name, so that it is either whole or absent."""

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

    def commit(self, *, next_row: int, unknown_characters: dict[str, int], redone: bool) -> Part:
        self._end_page()
        footer = {
            "dtype": self._dtype,
            "scripts": self._scripts,
            "pages": self._pages,
            "next_row": next_row,
            "unknown_characters": unknown_characters,
            "redone": redone,
        }
        encoded = json.dumps(footer).encode()
        self._file.write(encoded + len(encoded).to_bytes(8, "little") + checksum(encoded).encode())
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


def open_part(path: Path) -> Part | None:
    """A cached part, checked in full. None if it is absent or damaged."""
    try:
        size = path.stat().st_size
        tail = read_array(path, "u1", max(size - _TAIL, 0), _TAIL).tobytes()
        length = int.from_bytes(tail[:8], "little")
        if length > size - _TAIL:
            return None
        footer = read_array(path, "u1", size - _TAIL - length, length).tobytes()
        if checksum(footer).encode() != tail[8:]:
            return None
        part = _part(path, reused=True, **json.loads(footer))
        for page in part.pages:
            page.read_ids()
            page.read_rows()
    except (FileNotFoundError, DamagedPart):
        return None
    return part


def parts_folder(cache: Path, name: str) -> Path:
    return cache / "parts" / name


def cached_names(cache: Path) -> list[str]:
    return sorted(folder.name for folder in (cache / "parts").glob("*") if _our_files(folder))


def _our_files(folder: Path) -> list[Path]:
    """Nothing else is ever deleted: the cache folder may be one that the user keeps other things in."""
    return [path for path in folder.glob("*") if _OUR_NAME.fullmatch(path.name)]


def remove_stale_parts(folder: Path, keep: Collection[Path]) -> None:
    """Delete all but these parts and the lists that name them. Hold the lock."""
    names = {name for path in keep for name in (path.name, f"{path.name.partition('.')[0]}.list")}
    for path in _our_files(folder):
        if path.name not in names:
            path.unlink(missing_ok=True)


def remove_parts(cache: Path, name: str) -> int:
    """Delete one output's parts, unless a run is using them. Returns the bytes freed."""
    folder = parts_folder(cache, name)
    if not folder.is_dir():
        return 0
    with locked(cache, name):
        freed = sum(path.stat().st_size for path in _our_files(folder))
        remove_stale_parts(folder, [])
        with suppress(OSError):
            folder.rmdir()
    return freed
