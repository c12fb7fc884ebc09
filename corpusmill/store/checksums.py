"""Checksums of files, a range at a time, so that threads can write and check one file together."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from corpusmill.store.manifest import FileRecord

RANGE_BYTES = 16 << 20


def checksum(*pieces: bytes | NDArray[Any]) -> str:
    """XXH3-64 of the pieces end to end, in hex."""
    state = xxhash.xxh3_64()
    for piece in pieces:
        state.update(piece if isinstance(piece, bytes) else piece.data)
    return state.hexdigest()


def fingerprint(*facts: Any) -> str:
    """128 bits, in hex, that stand for values which JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(facts, sort_keys=True).encode())


def record_file(path: Path) -> FileRecord:
    """Sync a finished file to disk and describe it."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        ranges = [(len(data), checksum(data)) for data in iter(lambda: file.read(RANGE_BYTES), b"")]
    return FileRecord(size=sum(size for size, _ in ranges), blocks=ranges)


def read_array(path: Path, dtype: np.dtype[Any] | str, start: int, count: int) -> NDArray[Any]:
    """Read `count` items from byte `start`, or as many as there are.

    A plain read, since pages of a memory map count as the process's memory and fault on I/O errors.
    """
    array = np.empty(count, dtype)
    with path.open("rb") as file:
        file.seek(start)
        return array[: file.readinto(array.view(np.uint8).data) // array.itemsize]
