"""ZIP and tar files, seen as folders.

A compressed tar file can only be read from its start. So it is listed in one pass, and decompressed to a nameless
temporary file once a member is wanted.
"""

import io
import lzma
import os
import re
import struct
import tarfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import BinaryIO, cast

from corpusmill.errors import DataError
from corpusmill.sources import names, zips
from corpusmill.sources.compression import (
    FileRange,
    PieceStream,
    compression_of,
    damaged,
    decompressed,
    unpacked,
)
from corpusmill.sources.types import Entry, InputFile
from corpusmill.sources.zips import Member

_MOST_GROWTH, _HARMLESS_BYTES = 200, 32 << 20
_LARGEST_HELD = 8 << 20  # A larger member of a ZIP file is streamed, from its start and by one worker.
_PIECE = 256 << 10
_BUFFER = 64 << 10  # For many tiny members, since each system call hands the GIL to another thread.
_LITTER = re.compile(r"(?i)/(?:__MACOSX/|\._|(?:\.DS_Store|Thumbs\.db|desktop\.ini)$)")
_EMPTY_STEP = re.compile(r"/\.{0,2}(?=/|$)")
_ODD = re.compile(r"/(?![^./_TtDd])")  # Only such a path can match the two above, which are slow.
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, EOFError, struct.error, zlib.error, lzma.LZMAError)
_Spool = Callable[[], FileRange]  # Opens a decompressed tar file, with a position of its own.
# A spool is removed unless it is among the last few that were read, or is the last that some thread read.
_keep_recent, _of_thread = lru_cache(8)(lambda _: None), threading.local()


@dataclass(eq=False)
class _Index:
    compression: str | None
    members: dict[str, Member] = field(default_factory=dict)
    folders: dict[str, list[str]] = field(default_factory=lambda: {"": []})  # The names in each.
    spooling: threading.Lock = field(default_factory=threading.Lock)
    spool: Callable[[], _Spool | None] = lambda: None  # A weak reference.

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
        with self._reading() as stream:
            if member.size <= _LARGEST_HELD:
                yield io.BytesIO(_content(stream, member))
            elif member.method is not None:
                yield zips.unzipping(stream, member)
            else:
                yield io.BufferedReader(FileRange(partial(_read_at, stream), member.start, member.size))

    def read_all(self, paths: Sequence[str]) -> list[bytes]:
        """Small members, for the cost of opening the archive once."""
        members = _index(self).members
        with self._reading() as stream:
            return _contents(stream, [members[path] for path in paths])

    @contextmanager
    def _reading(self) -> Iterator[BinaryIO]:
        index = _index(self)
        with self.open_file(self.file) as stream, _explaining(self):
            if not index.compression:
                yield cast(BinaryIO, io.BufferedReader(cast(io.RawIOBase, stream), _BUFFER))
                return
            with index.spooling:
                spool = index.spool() or _spool(unpacked(stream, index.compression, self.place))
                index.spool, _of_thread.spool = weakref.ref(spool), spool
            _keep_recent(spool)
            yield cast(BinaryIO, io.BufferedReader(spool(), _BUFFER))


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
    except NotImplementedError:
        raise _unpack_it(
            archive.place, "it is encrypted, or compressed by a method such as Deflate64"
        ) from None


@lru_cache(1024)
def _index(archive: Archive) -> _Index:
    with archive.open_file(archive.file) as stream, _explaining(archive):
        if names.suffix(archive.file.path) == "zip":
            index, found = _Index(None), zips.members(stream)
        else:
            index = _Index(compression_of(stream.read(16)))
            found = _tar_members(stream, index.compression, archive.place)
        total, most = 0, max(_MOST_GROWTH * archive.file.size, _HARMLESS_BYTES)
        for member in found:
            if (total := total + member.size) > most:
                raise _unpack_it(archive.place, f"it unpacks to more than {_MOST_GROWTH} times its size")
            path = _decoded_name(member.name)
            if member.method is not None:  # Some programs on Windows write these.
                path = path.replace("\\", "/")
            if _ODD.search(f"/{path}"):
                is_folder, path = path.endswith("/"), _EMPTY_STEP.sub("", f"/{path}")[1:]
                if is_folder or not path or _LITTER.search(f"/{path}"):
                    continue
            if path in index.members:
                raise _unpack_it(archive.place, f"it holds {path} twice")
            index.members[path] = member
            index.add_name(path)
    if both := index.members.keys() & index.folders.keys():
        raise _unpack_it(archive.place, f"it holds {min(both)} as a file and as a folder")
    return index


def _unpack_it(place: str, cause: str) -> DataError:
    return DataError(f"{place}: {cause}. If you trust it, unpack it. Leave the archive out with --exclude.")


def _tar_members(stream: BinaryIO, compression: str | None, place: str) -> Iterator[Member]:
    stream.seek(0)
    if compression:
        stream = cast(BinaryIO, PieceStream(decompressed(stream, compression, _PIECE, place)))
    with tarfile.open(fileobj=stream, mode="r:", encoding="utf-8") as tar:
        for info in tar:
            if not info.isdir():
                name = info.name.encode("utf-8", "surrogateescape")
                yield Member(name, info.offset_data, info.size, info.isreg() and not info.issparse())
        stream.seek(tar.offset)
    # tarfile takes any fault in a header for the end.
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError("it has no end marker")
    while rest := stream.read(_PIECE):
        if rest.strip(b"\0"):
            raise EOFError("more data follows its end marker")


def _decoded_name(name: bytes) -> str:
    """Archives seldom state a name's encoding. Most programs write UTF-8, and Korean Windows CP949."""
    for encoding in ("utf-8", "cp949"):
        try:
            return name.decode(encoding)
        except UnicodeDecodeError:
            continue
    return name.decode("cp437")


def _spool(plain: BinaryIO) -> _Spool:
    spool = partial(FileRange, partial(os.pread, plain.fileno()), 0, plain.tell())
    weakref.finalize(spool, plain.close)
    return spool


def _contents(stream: BinaryIO, members: list[Member]) -> list[bytes]:
    deflated = [each for each in members if each.method == zipfile.ZIP_DEFLATED]
    if not (inflated := deflated and zips.inflate_all(stream, deflated)):  # zipfile names a damaged member.
        return [_content(stream, each) for each in members]
    rest = iter(inflated)
    return [next(rest) if each.method == zipfile.ZIP_DEFLATED else _content(stream, each) for each in members]


def _content(stream: BinaryIO, member: Member) -> bytes:
    if member.method is None:
        return _read_at(stream, member.size, member.start)
    return zips.unzipping(stream, member).read(member.size + 1)
