"""Hashes that are stored. A file has a checksum for each range, so that threads can write and check it together."""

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
    """A 128-bit hash, in hex, of values that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(facts, sort_keys=True).encode())


def splitmix64(values: NDArray[np.uint64], seed: int = 0) -> NDArray[np.uint64]:
    """SplitMix64's output function of `value + (seed + 1) * 0x9E3779B97F4A7C15`.

    Stored splits, shuffles and loader states rest on this formula, so it can never change.
    """
    z: NDArray[np.uint64] = values + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    z ^= z >> np.uint64(31)
    return z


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
    unread, descriptor = array.view(np.uint8).data, os.open(path, os.O_RDONLY)
    try:
        while unread and (size := os.preadv(descriptor, [unread], start)):
            unread, start = unread[size:], start + size
    finally:
        os.close(descriptor)
    return array[: (array.nbytes - len(unread)) // array.itemsize]
