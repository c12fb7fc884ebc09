"""A file's content in pieces of bounded size, whether it is compressed or not, and pieces or ranges as a file."""

import bz2
import errno
import io
import lzma
import re
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, BinaryIO

from corpusmill.errors import DataError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
    rb"|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\x00)"
)
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: zlib.decompressobj(zlib.MAX_WBITS | 16),
    "zstd": lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31}),
    "bzip2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
}
ZIP_MEMBER = "zip"  # A stream that decompresses by itself. Each seek back costs a pass from its start.
_LARGEST_PIECE = 1 << 20
_LARGEST_READ = 256 << 10  # Each member's end copies the rest of a read, and some files have millions.


def damaged(place: str, kind: str, cause: object) -> DataError:
    reason = " ".join(str(cause).split()).rstrip(".")
    return DataError(
        f"{place}: the {kind} file is truncated or corrupt ({reason}). "
        "Download or write it again, or leave it out with --exclude."
    )


def compression_of(head: bytes) -> str | None:
    found = _MAGIC.match(head)
    return found.lastgroup if found else None


def decompressed(stream: BinaryIO, compression: str | None, size: int, place: str) -> Iterator[bytes]:
    """The content from its start, in pieces of at most `size` bytes however well it was compressed."""
    stream.seek(0)
    if compression in (None, ZIP_MEMBER):
        return iter(lambda: stream.read(size), b"")
    return _members(stream, str(compression), size, place)


def unpacked(stream: BinaryIO, compression: str, place: str) -> BinaryIO:
    """The content as a nameless temporary file, for a reader that has to seek."""
    try:
        with ExitStack() as after_a_fault:
            plain = after_a_fault.enter_context(tempfile.TemporaryFile())
            plain.writelines(decompressed(stream, compression, _LARGEST_PIECE, place))
            plain.flush()
            after_a_fault.pop_all()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise DataError(
            f"{place}: {tempfile.gettempdir()} has no room to decompress it. "
            "Set TMPDIR to a folder on a larger disk; finished parts are kept."
        ) from None
    return plain


def _members(stream: BinaryIO, compression: str, size: int, place: str) -> Iterator[bytes]:
    """Every member's content. `bz2.open` and `lzma.open` would pass over a corrupt later one in silence."""
    data, step = b"", min(size, _LARGEST_READ)
    try:
        while data or (data := stream.read(step)):
            if not (data := data.lstrip(b"\0")):  # Padding may follow a member.
                continue
            member = _DECOMPRESSORS[compression]()
            while not member.eof:
                piece = member.decompress(data, min(size, _LARGEST_PIECE))
                data = getattr(member, "unconsumed_tail", b"")
                if piece:
                    yield piece
                elif not (member.eof or data or (data := stream.read(step))):
                    raise EOFError("it ends in the middle of the data")
            data = member.unused_data
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        if getattr(error, "errno", None) is not None:
            raise
        raise damaged(place, compression, error) from None


class PieceStream(io.RawIOBase):
    """Pieces as a file. It can seek forward, and back to where its last read began."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._held = pieces, b""
        self._start = self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position)[whence]
        return self._position

    def read(self, size: int = _LARGEST_PIECE) -> bytes:
        while self._start + len(self._held) < self._position + size and (piece := next(self._pieces, b"")):
            passed = min(self._position - self._start, len(self._held))
            self._held, self._start = self._held[passed:] + piece, self._start + passed
        at = self._position - self._start
        data = self._held[at : at + size]
        self._position += len(data)
        return data


class FileRange(io.RawIOBase):
    """A range of a file, as a file. `read_at` may give fewer bytes than it is asked for."""

    def __init__(self, read_at: Callable[[int, int], bytes | memoryview], start: int, size: int) -> None:
        self._read_at, self._start, self._size, self._position = read_at, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        if (size := min(len(buffer), self._size - self._position)) <= 0:
            return 0
        data = self._read_at(size, self._start + self._position)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
