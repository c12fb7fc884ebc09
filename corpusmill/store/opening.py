"""Opening a token file for reading: ours by its manifest, another tool's by a dtype."""

import ctypes
import mmap
import os
import struct
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from corpusmill.errors import OutputError, SettingsError
from corpusmill.store.checksums import checksum
from corpusmill.store.manifest import FileRecord, Manifest, SplitRecord, find_manifest
from corpusmill.store.publish import refuse_unfinished

_HEADERS = {
    b"\x93NUMPY": "NumPy",
    struct.pack("<2i", 20240520, 1): "llm.c",
    struct.pack("<2i", 20240801, 7): "llm.c",
}
_SCAN_TOKENS = 1 << 20


@dataclass(frozen=True)
class StoredFile:
    """What is known of a token file. A bare file has neither `manifest` nor `split`."""

    path: Path
    dtype: np.dtype[Any]
    eos_id: int | None
    manifest: Manifest | None = None
    split: SplitRecord | None = None

    @property
    def has_mask(self) -> bool:
        return bool(self.manifest and self.manifest.has_mask)

    @property
    def split_name(self) -> str | None:
        splits = self.manifest.sides if self.manifest else {}
        return next((name for name, split in splits.items() if split == self.split), None)

    def map(self, name: str, dtype: DTypeLike) -> NDArray[Any]:
        """Map a file of the dataset, after checking its size and its first and last range."""
        path = self.path.with_name(name)
        try:
            with path.open("rb") as file:
                data = _map_whole(file)
        except FileNotFoundError:
            raise mismatch(path, "the file is missing") from None
        if self.manifest:
            _check_ends(path, np.frombuffer(data, np.uint8), self.manifest.files[name])
            refuse_unfinished(path.parent, self.manifest.name)
        return np.frombuffer(data, dtype)


def _map_whole(file: BinaryIO) -> memoryview:
    """Python's own map keeps a file descriptor open, and a mix of a few hundred files would run out of them."""
    if not (size := os.fstat(file.fileno()).st_size):
        return memoryview(b"")  # An empty file cannot be mapped.
    libc, length = ctypes.CDLL(None, use_errno=True), ctypes.c_size_t(size)
    libc.mmap.restype = ctypes.c_ssize_t
    address = libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), ctypes.c_long(0))
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), file.name)
    data = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(data, libc.munmap, ctypes.c_void_p(address), length).atexit = False
    return memoryview(data).toreadonly()


def describe(
    path: Path, dtype: DTypeLike | None = None, eos_id: int | None = None, *, merging: bool = False
) -> StoredFile:
    """Find out how to read a token file. `dtype` and `eos_id` must agree with a manifest, if it has one.

    Conversations record no EOS id. When `merging` them, `eos_id` is for the bare files beside them.
    """
    for name in (path.stem, path.stem.rpartition("_")[0]):
        refuse_unfinished(path.parent, name)
    if not path.is_file():
        cause = "this is a folder" if path.is_dir() else "no such file"
        raise OutputError(f"{path}: {cause}. Give the path of a token file, such as out/wiki_train.bin.")
    given = None if dtype is None else _token_dtype(dtype)
    for place in dict.fromkeys((path.absolute(), path.resolve())):
        if found := find_manifest(place):
            manifest, split = found
            refuse_unfinished(place.parent, manifest.name)
            if given is not None and given.name != manifest.dtype:
                raise OutputError(
                    f"{path}: it holds {manifest.dtype}, not {given.name}. Leave the dtype out."
                )
            if eos_id not in (None, manifest.eos_id) and not (merging and manifest.has_mask):
                raise OutputError(f"{path}: its EOS id is {manifest.eos_id}, not {eos_id}. Leave the id out.")
            return StoredFile(place, _token_dtype(manifest.dtype), manifest.eos_id, manifest, split)
    if given is None:
        raise OutputError(
            f"{path}: no manifest beside it lists this file. Copy the whole dataset with its manifest, "
            "or, for a bare file from another tool, give its dtype (uint16 or uint32)."
        )
    _check_bare(path, given, eos_id)
    return StoredFile(path.absolute(), given, eos_id)


def mismatch(path: Path, cause: str) -> OutputError:
    return OutputError(f"{path} does not match its manifest: {cause}. Copy or build the dataset again.")


def document_ends(tokens: NDArray[Any], eos_id: int | None) -> Iterator[NDArray[np.int64]]:
    """Where the documents of a bare file end, in batches: after each EOS, and with the file."""
    if eos_id is not None:
        for start in range(0, len(tokens) - 1, _SCAN_TOKENS):
            yield np.flatnonzero(tokens[:-1][start : start + _SCAN_TOKENS] == eos_id) + start + 1
    if len(tokens):
        yield np.array([len(tokens)])


def _token_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        found = np.dtype(dtype)
    except TypeError:
        found = np.dtype(object)
    # Ids are never negative, so Megatron's int32 has the bytes of uint32.
    if found.str not in ("<u2", "<u4", "<i4"):
        raise SettingsError(f"dtype {dtype}: token files hold little-endian uint16, uint32 or int32.")
    return np.dtype(f"<u{found.itemsize}")


def _check_bare(path: Path, dtype: np.dtype[Any], eos_id: int | None) -> None:
    if eos_id is not None and not 0 <= eos_id <= np.iinfo(dtype).max:
        raise SettingsError(f"{path}: the EOS id {eos_id} cannot occur in {dtype.name}. Check both.")
    if (size := path.stat().st_size) % dtype.itemsize:
        raise OutputError(
            f"{path}: {size:,} bytes are not a whole number of {dtype.name} ids. "
            "The dtype is wrong, or the file was cut short."
        )
    with path.open("rb") as file:
        head = file.read(8)
    for magic, tool in _HEADERS.items():
        if head.startswith(magic):
            raise OutputError(f"{path}: its {tool} header would be read as tokens. Save the ids without it.")


def _check_ends(path: Path, data: NDArray[np.uint8], record: FileRecord) -> None:
    if len(data) != record.size:
        raise mismatch(path, f"it has {len(data):,} bytes, not {record.size:,}")
    ranges = list(record.ranges())
    for start, size, digest in dict.fromkeys(ranges[:1] + ranges[-1:]):
        if checksum(data[start : start + size]) != digest:
            raise mismatch(path, f"the checksum of the range at byte {start:,} differs")
