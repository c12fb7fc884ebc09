"""ZIP and tar files, seen as folders.

A compressed tar file can only be read from its start. So it is listed in one pass, and decompressed to a nameless
temporary file once a member is wanted.
"""

import io
import lzma
import os
import re
import stat
import struct
import tarfile
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import BinaryIO, NamedTuple, cast

from corpusmill.errors import DataError
from corpusmill.sources import names
from corpusmill.sources.compression import (
    FileRange,
    PieceStream,
    ReadAt,
    compression_of,
    damaged,
    decompressed,
)
from corpusmill.sources.types import Entry, InputFile

_MOST_GROWTH, _HARMLESS_BYTES = 200, 32 << 20
_LARGEST_HELD = 8 << 20  # A larger member of a ZIP file is streamed, from its start and by one worker.
_PIECE = 256 << 10
_LITTER = re.compile(r"(?i)/(?:__MACOSX/|\._|(?:\.DS_Store|Thumbs\.db|desktop\.ini)$)")
_EMPTY_STEP = re.compile(r"/\.{0,2}(?=/|$)")
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # Its signature, and the lengths of the name and the extra field.
_GZIP_HEADER, _GZIP_TRAILER = b"\x1f\x8b\x08" + bytes(7), struct.Struct("<II")
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, EOFError, struct.error, zlib.error, lzma.LZMAError)


class _Member(NamedTuple):
    start: int
    size: int
    is_regular: bool
    zipped: zipfile.ZipInfo | None = None

    @property
    def deflated(self) -> zipfile.ZipInfo | None:
        return self.zipped if self.zipped and self.zipped.compress_type == zipfile.ZIP_DEFLATED else None


@dataclass(eq=False)
class _Index:
    compression: str | None
    members: dict[str, _Member] = field(default_factory=dict)
    folders: dict[str, list[str]] = field(default_factory=lambda: {"": []})  # The names in each.
    spooling: threading.Lock = field(default_factory=threading.Lock)

    def add_name(self, path: str) -> None:
        folder, _, name = path.rpartition("/")
        if folder not in self.folders:
            self.folders[folder] = []
            self.add_name(folder)
        self.folders[folder].append(name)


@dataclass(frozen=True)
class Archive:
    """Members by their path within it. They have the archive's version."""

    place: str
    file: InputFile
    open_file: Callable[[InputFile], AbstractContextManager[BinaryIO]] = field(compare=False)

    def entry(self, path: str) -> Entry | None:
        index = _index(self)
        return self._entry(index, path, path) if path in index.members or path in index.folders else None

    def entries(self, folder: str) -> list[Entry]:
        index, prefix = _index(self), folder and f"{folder}/"
        return [self._entry(index, prefix + name, name) for name in sorted(index.folders[folder])]

    def _entry(self, index: _Index, path: str, name: str) -> Entry:
        if (member := index.members.get(path)) is None:
            return Entry(name, "folder")
        if not member.is_regular:
            return Entry(name, "special file")
        return Entry(name, "file", member.size, self.file.version, False, f"{self.file.stamp} {member.start}")

    @contextmanager
    def open(self, path: str) -> Iterator[BinaryIO]:
        member = _index(self).members[path]
        with self._reading() as read_at:
            if member.size <= _LARGEST_HELD:
                yield io.BytesIO(_content(read_at, member))
            elif member.zipped:
                yield _unzipping(read_at, member.zipped)
            else:
                yield io.BufferedReader(FileRange(read_at, member.start, member.size))

    def read_all(self, paths: Sequence[str]) -> list[bytes]:
        """Small members, for the cost of opening the archive once."""
        members = _index(self).members
        with self._reading() as read_at:
            return _contents(read_at, [members[path] for path in paths])

    @contextmanager
    def _reading(self) -> Iterator[ReadAt]:
        index = _index(self)
        with self.open_file(self.file) as stream, _explaining(self):
            if not index.compression:
                yield partial(_read_at, stream)
                return
            with index.spooling:
                plain = _spool(self)
            yield lambda size, start: os.pread(plain.fileno(), size, start)


def _read_at(stream: BinaryIO, size: int, start: int) -> bytes:
    stream.seek(start)
    return stream.read(size)


@contextmanager
def _explaining(archive: Archive) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        kind = "ZIP" if names.suffix(archive.file.path) == "zip" else "tar"
        raise damaged(archive.place, kind, str(error) or "a member ends early") from None


@lru_cache(1024)
def _index(archive: Archive) -> _Index:
    with archive.open_file(archive.file) as stream, _explaining(archive):
        if names.suffix(archive.file.path) == "zip":
            index, found = _Index(None), _zip_members(stream, archive.place)
        else:
            index = _Index(compression_of(stream.read(16)))
            found = _tar_members(stream, index.compression, archive.place)
        total, most = 0, max(_MOST_GROWTH * archive.file.size, _HARMLESS_BYTES)
        for name, member in found:
            if (total := total + member.size) > most:
                raise _unpack_it(archive.place, f"it unpacks to more than {_MOST_GROWTH} times its size")
            path = _EMPTY_STEP.sub("", f"/{name}")[1:]
            if path in index.members:
                raise _unpack_it(archive.place, f"it holds {path} twice")
            if path and not _LITTER.search(f"/{path}"):
                index.members[path] = member
                index.add_name(path)
    if both := index.members.keys() & index.folders.keys():
        raise _unpack_it(archive.place, f"it holds {min(both)} as a file and as a folder")
    return index


def _unpack_it(place: str, cause: str) -> DataError:
    return DataError(f"{place}: {cause}. If you trust it, unpack it. Leave the archive out with --exclude.")


def _zip_members(stream: BinaryIO, place: str) -> Iterator[tuple[str, _Member]]:
    try:
        infos = zipfile.ZipFile(stream).infolist()
    except (zipfile.BadZipFile, UnicodeDecodeError, NotImplementedError):
        raise zipfile.BadZipFile("its list of members, which stands at its end, cannot be read") from None
    for info in infos:
        if info.flag_bits & _ENCRYPTED or info.compress_type not in _METHODS:
            raise _unpack_it(place, "it is encrypted, or compressed by a method such as Deflate64")
        name = info.filename
        if not (info.flag_bits & _UTF8_NAME or name.isascii()):
            name = _decoded_name(info.orig_filename.encode("cp437"))
        if not (name := name.replace("\\", "/")).endswith("/"):
            is_regular = not stat.S_ISLNK(info.external_attr >> 16)
            yield name, _Member(info.header_offset, info.file_size, is_regular, info)


def _tar_members(stream: BinaryIO, compression: str | None, place: str) -> Iterator[tuple[str, _Member]]:
    stream.seek(0)
    if compression:
        stream = cast(BinaryIO, PieceStream(decompressed(stream, compression, _PIECE, place)))
    with tarfile.open(fileobj=stream, mode="r:", encoding="utf-8") as tar:
        for info in tar:
            if not info.isdir():
                name = _decoded_name(info.name.encode("utf-8", "surrogateescape"))
                yield name, _Member(info.offset_data, info.size, info.isreg() and not info.issparse())
        stream.seek(tar.offset)
    # tarfile takes any fault in a header for the end.
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError("it has no end marker")
    while rest := stream.read(_PIECE):
        if rest.strip(b"\0"):
            raise EOFError("more data follows its end marker")


def _decoded_name(name: bytes) -> str:
    """A name whose encoding is not stated: macOS writes UTF-8, and Korean Windows CP949."""
    for encoding in ("utf-8", "cp949"):
        with suppress(UnicodeDecodeError):
            return name.decode(encoding)
    return name.decode("cp437")


@lru_cache(8)
def _spool(archive: Archive) -> BinaryIO:
    plain = tempfile.TemporaryFile()  # noqa: SIM115 - it closes when the cache and its readers have dropped it
    with archive.open_file(archive.file) as stream:
        plain.writelines(decompressed(stream, _index(archive).compression, _PIECE, archive.place))
    plain.flush()
    return plain


def _contents(read_at: ReadAt, members: list[_Member]) -> list[bytes]:
    """Deflated members are framed as one gzip file, so that one call outside the GIL unpacks and checks them all."""
    import pyarrow as pa

    deflated = [info for each in members if (info := each.deflated)]
    framed: list[bytes] = []
    for info in deflated:
        data = read_at(info.compress_size, _data_start(read_at, info))
        framed += _GZIP_HEADER, data, _GZIP_TRAILER.pack(info.CRC, info.file_size)
    size = sum(info.file_size for info in deflated)
    with suppress(OSError):  # zipfile then names the member at fault.
        plain = pa.CompressedInputStream(pa.BufferReader(b"".join(framed)), "gzip").read(size + 1)
        if len(plain) == size:
            take = io.BytesIO(plain).read
            return [take(each.size) if each.deflated else _content(read_at, each) for each in members]
    return [_content(read_at, member) for member in members]


def _content(read_at: ReadAt, member: _Member) -> bytes:
    if member.zipped:
        return _unzipping(read_at, member.zipped).read(member.size + 1)
    return read_at(member.size, member.start)


def _unzipping(read_at: ReadAt, info: zipfile.ZipInfo) -> BinaryIO:
    """`ZipFile.open` would need the archive kept open, or its list of members read again."""
    stored = FileRange(read_at, _data_start(read_at, info), info.compress_size)
    return cast(BinaryIO, zipfile.ZipExtFile(cast(BinaryIO, stored), "r", info))


def _data_start(read_at: ReadAt, info: zipfile.ZipInfo) -> int:
    signature, name, extra = _LOCAL_HEADER.unpack(read_at(_LOCAL_HEADER.size, info.header_offset))
    if signature != b"PK\x03\x04":
        raise zipfile.BadZipFile(f"{info.filename} is not where its list of members says")
    return int(info.header_offset + _LOCAL_HEADER.size + name + extra)
