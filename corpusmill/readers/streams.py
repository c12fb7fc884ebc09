"""A file's bytes: in pieces of bounded size, or many tiny files in one call."""

import ctypes
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import compress, groupby, islice
from typing import BinaryIO

import numpy as np
from numba import types

from corpusmill.arrow import Bytes, Positions
from corpusmill.native.jit import kernel
from corpusmill.sources import names
from corpusmill.sources.locations import Storage
from corpusmill.sources.types import InputFile

_TINY_BYTES, _AT_ONCE = 16 << 10, 256
_HAS_STATX = hasattr(ctypes.CDLL(None), "statx")  # Unlike that of `stat`, its result has one layout.
_FLAGS = os.O_RDONLY | os.O_CLOEXEC
_AT_EMPTY_PATH, _STATX_MTIME, _MTIME_AT, _STATX_WORDS = 0x1000, 0x40, 14, 32
_INT, _ADDRESS = types.intc, types.uintp
_open = types.ExternalFunction("open", _INT(_ADDRESS, _INT))
_read = types.ExternalFunction("read", types.intp(_INT, _ADDRESS, types.intp))
_statx = types.ExternalFunction("statx", _INT(_INT, _ADDRESS, _INT, _INT, _ADDRESS))
_close = types.ExternalFunction("close", _INT(_INT))


def read_range(stream: BinaryIO, start: int, stop: int, size: int) -> Iterator[bytes]:
    stream.seek(start)
    while start < stop and (piece := stream.read(min(size, stop - start))):
        start += len(piece)
        yield piece


def first_bytes(pieces: Iterable[bytes], size: int) -> bytes:
    taken = bytearray()
    for piece in pieces:
        taken += piece
        if len(taken) >= size:
            break
    return bytes(taken[:size])


def read_tiny(storage: Storage, files: Sequence[InputFile]) -> Iterator[bytes | None]:
    """The content of each file that is tiny, local or in an archive, and still as it was listed.

    Any other gives None. It has to be opened by `Storage.open`, which also says what is wrong with it.

    Local ones are read by a kernel, outside the GIL. From Python, each system call hands the GIL to another thread
    and waits to get it back. With two threads that costs more than the calls themselves.
    """
    archives_of = cache(names.archives_above)
    for archives, alike in groupby(files, lambda file: archives_of(file.path[: file.path.rfind("/") + 1])):
        read = storage.read_members if archives else partial(_contents, storage)
        can_read = bool(archives) or (_HAS_STATX and not storage.remote)
        while group := list(islice(alike, _AT_ONCE)):
            is_tiny = [can_read and file.size <= _TINY_BYTES for file in group]
            contents = iter(read(list(compress(group, is_tiny))) if any(is_tiny) else ())
            yield from [next(contents) if flag else None for flag in is_tiny]


def _contents(storage: Storage, files: list[InputFile]) -> Iterator[bytes | None]:
    paths = np.frombuffer(
        os.fsencode("\0".join([storage.place(file.path) for file in files]) + "\0"), np.uint8
    )
    bounds = np.cumsum([0, *(file.size for file in files)])
    buffer, times = np.empty(bounds[-1] + 1, np.uint8), np.full(len(files), -1, np.int64)
    _read_files(paths, np.flatnonzero(paths == 0), buffer, bounds, times, np.empty(_STATX_WORDS, np.int64))
    content = buffer.tobytes()
    for file, start, time in zip(files, bounds.tolist(), times.tolist(), strict=False):
        yield content[start : start + file.size] if time >= 0 and str(time) == file.version else None


@kernel
def _read_files(
    paths: Bytes, path_ends: Positions, buffer: Bytes, bounds: Positions, times: Positions, status: Positions
) -> None:
    """Give each file that has the expected size its time of change, as it is after the reading."""
    for i in range(len(times)):
        descriptor = _open(paths[path_ends[i - 1] + 1 if i else 0 :].ctypes.data, _FLAGS)
        if descriptor < 0:
            continue
        size, no_path = bounds[i + 1] - bounds[i], paths[path_ends[i] :].ctypes.data
        if (
            _read(descriptor, buffer[bounds[i] :].ctypes.data, size + 1) == size
            and _statx(descriptor, no_path, _AT_EMPTY_PATH, _STATX_MTIME, status.ctypes.data) == 0
        ):
            times[i] = status[_MTIME_AT] * 10**9 + (status[_MTIME_AT + 1] & 0xFFFFFFFF)
        _close(descriptor)
