"""The members of a ZIP file, of which there may be a million tiny ones.

`zipfile` unpacks them, but does not list them: it takes twice as long as a file system does for their folder.
"""

import io
import stat
import struct
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO, NamedTuple, cast

# Of each record, its signature and the fields that are used.
_END = struct.Struct("<4sH6xII2x")  # The disk's number, and the directory's size and offset.
_END_64 = struct.Struct("<4s12xI20xQQ20x")  # The same, with the locator that follows it.
_LISTED = struct.Struct("<4s4xHH4xIIIHHH4xII")
_LOCAL = struct.Struct("<4s22xHH")  # The lengths of the name and the extra field.
_LONGEST_COMMENT, _IN_ZIP_64 = 0xFFFF, 0xFFFFFFFF
_ENCRYPTED = 0x1
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_GZIP_HEADER, _GZIP_TRAILER = b"\x1f\x8b\x08" + bytes(7), struct.Struct("<II")
_UNLISTED = "its list of members, which stands at its end, cannot be read"


class Member(NamedTuple):
    name: bytes
    start: int
    size: int
    is_regular: bool
    method: int | None = None  # Only a member of a ZIP file has this and the following.
    packed_size: int = 0
    crc: int = 0


def members(stream: BinaryIO) -> Iterator[Member]:
    """Raises `NotImplementedError` for one that is encrypted or packed by an unknown method."""
    directory, shift = _directory(stream)
    at = 0
    while at < len(directory):
        signature, flags, method, crc, packed, size, name, extra, comment, mode, start = _LISTED.unpack_from(
            directory, at
        )
        if signature != b"PK\x01\x02":
            raise zipfile.BadZipFile(_UNLISTED)
        if flags & _ENCRYPTED or method not in _METHODS:
            raise NotImplementedError
        at += _LISTED.size + name
        if _IN_ZIP_64 in (size, packed, start):
            size, packed, start = _widened([size, packed, start], directory[at : at + extra])
        yield Member(
            directory[at - name : at], start + shift, size, not stat.S_ISLNK(mode >> 16), method, packed, crc
        )
        at += extra + comment
    if at > len(directory):
        raise zipfile.BadZipFile(_UNLISTED)


def _directory(stream: BinaryIO) -> tuple[bytes, int]:
    """Also gives the size of what stands before the archive, such as a program that unpacks it."""
    first = stream.seek(max(stream.seek(0, io.SEEK_END) - _LONGEST_COMMENT - _END.size - _END_64.size, 0))
    tail = stream.read()
    if (end := tail.rfind(b"PK\x05\x06", 0, len(tail) - _END.size + 4)) < 0:
        raise zipfile.BadZipFile(_UNLISTED)
    _, disk, size, offset = _END.unpack_from(tail, end)
    if end >= _END_64.size and tail.startswith(b"PK\x06\x06", end - _END_64.size):
        end -= _END_64.size
        _, disk, size, offset = _END_64.unpack_from(tail, end)
    if disk or size + offset > first + end:
        raise zipfile.BadZipFile(_UNLISTED)
    start = stream.seek(first + end - size)
    return stream.read(size), start - offset


def _widened(numbers: list[int], extra: bytes) -> list[int]:
    """The numbers, with those that did not fit taken from the ZIP64 field."""
    while not extra.startswith(b"\x01\x00"):
        extra = extra[4 + struct.unpack_from("<2xH", extra)[0] :]
    wide = iter(struct.unpack_from(f"<4x{numbers.count(_IN_ZIP_64)}Q", extra))
    return [next(wide) if number == _IN_ZIP_64 else number for number in numbers]


def unzipping(stream: BinaryIO, member: Member) -> BinaryIO:
    info = zipfile.ZipInfo(member.name.decode(errors="replace"))
    info.compress_type, info.CRC = cast(int, member.method), member.crc
    info.compress_size, info.file_size = member.packed_size, member.size
    stream.seek(member.start)
    signature, name, extra = _LOCAL.unpack(stream.read(_LOCAL.size))
    if signature != b"PK\x03\x04":
        raise zipfile.BadZipFile(f"{info.filename} is not where its list of members says")
    stream.seek(name + extra, io.SEEK_CUR)
    return cast(BinaryIO, zipfile.ZipExtFile(stream, "r", info))


def inflate_all(stream: BinaryIO, members: list[Member]) -> list[bytes] | None:
    """The contents of deflated members, or None if one is damaged.

    They are framed as one gzip file, so that one call outside the GIL unpacks and checks them all.
    """
    import pyarrow as pa

    framed, sizes = list[bytes](), []
    for _, start, size, _, _, packed_size, crc in members:
        stream.seek(start)
        _, name, extra = _LOCAL.unpack(stream.read(_LOCAL.size))
        data = stream.read(name + extra + packed_size)[name + extra :]
        framed += _GZIP_HEADER, data, _GZIP_TRAILER.pack(crc, size)
        sizes.append(size)
    with suppress(OSError):
        plain = pa.CompressedInputStream(pa.BufferReader(b"".join(framed)), "gzip").read(sum(sizes) + 1)
        return list(map(io.BytesIO(plain).read, sizes)) if len(plain) == sum(sizes) else None
    return None
