"""The one way to decompress and decode a file into pieces of UTF-8.

Whatever cannot be decoded becomes the byte 0xFF, which UTF-8 never has. So every kind of damage
reaches the one place that repairs and counts it, `batches.checked`.
"""

import bz2
import codecs
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import zstandard

from corpusmill.errors import DataError

_MAGIC = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
}
_DECOMPRESSORS: dict[str, Any] = {
    "gzip": lambda: zlib.decompressobj(zlib.MAX_WBITS | 16),
    "bzip2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
}
DAMAGE = "\udcff"


def _mark_damage(error: UnicodeError) -> tuple[str | bytes, int]:
    if isinstance(error, UnicodeEncodeError):
        return b"\xff" * (error.end - error.start), error.end
    if isinstance(error, UnicodeDecodeError):
        return DAMAGE, error.end
    raise error


codecs.register_error("corpusmill", _mark_damage)


def to_text(data: bytes, encoding: str = "utf-8") -> str:
    return data.decode(encoding, "corpusmill")


def to_utf8(text: str) -> bytes:
    return text.encode("utf-8", "corpusmill")


def damaged(place: str, kind: str, cause: object) -> DataError:
    reason = " ".join(str(cause).split()).rstrip(".")
    return DataError(
        f"{place}: the {kind} file is truncated or corrupt ({reason}). "
        "Download or write it again, or leave it out with --exclude."
    )


def compression_of(head: bytes) -> str | None:
    return next((name for name, magic in _MAGIC.items() if magic.match(head)), None)


def read_range(stream: BinaryIO, start: int, stop: int, size: int) -> Iterator[bytes]:
    stream.seek(start)
    while start < stop and (piece := stream.read(min(size, stop - start))):
        start += len(piece)
        yield piece


def decompressed(stream: BinaryIO, compression: str | None, size: int, place: str) -> Iterator[bytes]:
    """The content from its start, in pieces of about `size` bytes however well it was compressed."""
    stream.seek(0)
    try:
        if compression is None:
            yield from iter(lambda: stream.read(size), b"")
        elif compression == "zstd":
            for block in _zstd_blocks(stream):
                yield from (block[at : at + size] for at in range(0, len(block), size))
        else:
            yield from _members(stream, compression, size)
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        if getattr(error, "errno", None) is not None:
            raise
        raise damaged(place, str(compression), error) from None


def decoded(pieces: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    """The pieces in UTF-8, without a byte order mark."""
    if encoding == "utf-8":
        yield from pieces
    elif encoding == "utf-8-sig":
        skip = len(codecs.BOM_UTF8)
        for piece in pieces:
            yield piece[skip:]
            skip = max(0, skip - len(piece))
    else:
        decoder = codecs.getincrementaldecoder(encoding)("corpusmill")
        yield from (to_utf8(decoder.decode(piece)) for piece in pieces)
        yield to_utf8(decoder.decode(b"", final=True))


def first_bytes(pieces: Iterable[bytes], size: int) -> bytes:
    taken = bytearray()
    for piece in pieces:
        taken += piece
        if len(taken) >= size:
            break
    return bytes(taken[:size])


def _members(stream: BinaryIO, compression: str, size: int) -> Iterator[bytes]:
    """Every member's content. The standard `bz2.open` and `lzma.open` pass over a corrupt later one."""
    data = b""
    while data or (data := stream.read(size)):
        if not (data := data.lstrip(b"\0")):  # Padding may follow a member.
            continue
        member = _DECOMPRESSORS[compression]()
        while not member.eof:
            piece = member.decompress(data, size)
            data = getattr(member, "unconsumed_tail", b"")
            if piece:
                yield piece
            elif not (member.eof or data or (data := stream.read(size))):
                raise EOFError("it ends in the middle of the data")
        data = member.unused_data


def _zstd_blocks(stream: BinaryIO) -> Iterator[bytes]:
    """Every frame's content, fed block by block: `zstandard` can neither limit output nor notice a cut."""

    def take(size: int) -> bytes:
        if len(data := stream.read(size)) < size:
            raise EOFError("it ends in the middle of a frame")
        return data

    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    while magic := stream.read(4):
        if magic[1:] == b"\x2a\x4d\x18":  # A frame to skip.
            take(int.from_bytes(take(4), "little"))
            continue
        frame, header = decompressor.decompressobj(), magic + take(1)
        frame.decompress(header + take(zstandard.frame_header_size(header) - len(header)))
        last = False
        while not last:
            bits = int.from_bytes(header := take(3), "little")
            last, is_run = bool(bits & 1), bits >> 1 & 3 == 1
            yield frame.decompress(header + take(1 if is_run else bits >> 3))
        if not frame.eof:
            frame.decompress(take(4))  # The checksum.
