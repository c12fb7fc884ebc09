"""Locations, and the files at them. The one place that knows a local path from a URL."""

import errno
import io
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO, cast

from corpusmill.errors import DataError
from corpusmill.sources import remote
from corpusmill.sources.types import Entry, InputFile, Listing

_URL = re.compile(r"[A-Za-z][\w+.:-]*://")
_LEAST_AHEAD, _MOST_AHEAD = 16 << 10, 8 << 20
# A server that ignores ranges sends the whole file each time that it is opened.
_LARGEST_WITHOUT_RANGES = 64 << 20


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


def public_location(location: str) -> str:
    """The location without `user:password@` and without a query, fit to be shown and stored."""
    return remote.without_credentials(location) if is_url(location) else location


def absolute(location: str) -> str:
    """The location in full. Links are kept, because a source is named after the link."""
    if location.startswith("file://"):
        location = location.removeprefix("file://")
    return location if is_url(location) else os.path.normpath(Path(location).expanduser().absolute())


def child(location: str, path: str) -> str:
    base, mark, query = location.partition("?") if is_url(location) else (location, "", "")
    return f"{base.rstrip('/')}/{path}{mark}{query}"


def parent(location: str) -> str:
    base, mark, query = location.partition("?") if is_url(location) else (location, "", "")
    return f"{base.rstrip('/').rpartition('/')[0] or '/'}{mark}{query}"


def location_parts(location: str) -> list[str]:
    return [part for part in public_location(location).split("/") if part]


class Storage:
    """Files by their path from a location. With `is_file`, every path means the location itself.

    `pinned` is the URL to read from, if that is not the one which messages name.
    """

    def __init__(self, location: str, *, is_file: bool = False, pinned: str | None = None) -> None:
        self._is_file = is_file
        self.remote = is_url(location)
        self._public = public_location(location)
        self._folder = self._public.rstrip("/")
        self._server = remote.RemoteFiles(pinned or location)

    @classmethod
    def of(cls, listing: Listing) -> "Storage":
        return cls(absolute(listing.source.location), is_file=listing.is_file, pinned=listing.pinned)

    def place(self, path: str = "") -> str:
        """The file's name in messages; for a local file, also its real path."""
        return self._public if self._is_file or not path else f"{self._folder}/{path}"

    def real_path(self, path: str = "") -> Path | None:
        """Where a local path leads once its links are followed."""
        return None if self.remote else Path(os.path.realpath(self.place(path)))

    def identity(self, path: str = "") -> Path:
        """What to look for among the paths that a run ignores, where a URL is resolved as if it were a path."""
        return Path(os.path.realpath(self.place(path)))

    def entry(self, path: str = "") -> Entry | None:
        try:
            if not self.remote:
                return _local_entry(path, os.stat(self.place(path)))  # noqa: PTH116 - four times as fast
            if not path:  # Every listing starts with this question, and must see the present state.
                self._server.forget_listings()
            return self._server.entry(self._within(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def entries(self, path: str = "", *, kinds_only: bool = False) -> list[Entry]:
        """What lies directly in a folder, by name. `kinds_only` spares a system call for each plain local file."""
        if not self.remote:
            with os.scandir(self.place(path)) as found:
                return [
                    Entry(each.name, "file")
                    if kinds_only and each.is_file(follow_symlinks=False)
                    else _scanned_entry(each)
                    for each in sorted(found, key=attrgetter("name"))
                ]
        return self._server.entries(path)

    def read(self, path: str) -> bytes:
        """The whole of a small file that describes the data."""
        if not self.remote:
            return Path(self.place(path)).read_bytes()
        return self._server.read(path)

    @contextmanager
    def open(self, file: InputFile) -> Iterator[BinaryIO]:
        """Open a listed file, and fail unless it is still as listed when the reading ends."""
        try:
            with self._open(file) as stream:
                yield stream
        except Exception:
            self._check_unchanged(file)  # A change explains any other fault.
            raise
        self._check_unchanged(file)

    def _open(self, file: InputFile) -> BinaryIO:
        self._check_unchanged(file)  # Spare the reading if it is already known to fail.
        if self.remote:
            return cast(BinaryIO, io.BufferedReader(_Ranges(self, file)))
        return open(self.place(file.path), "rb")  # noqa: PTH123

    def _check_unchanged(self, file: InputFile) -> None:
        now = self.entry(file.path)
        if self.remote and (now is None or now.version != file.version):
            self._server.forget_listings()
            now = self.entry(file.path)
        if now is None or (now.size, now.version) != (file.size, file.version):
            raise DataError(
                f"{self.place(file.path)}: the file {'changed' if now else 'vanished'} while it was being "
                "read. Run again when nothing is writing to the source."
            )

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        return self._server.read(self._within(path), start, stop)

    def _within(self, path: str) -> str:
        return "" if self._is_file else path


class _Ranges(io.RawIOBase):
    """A remote file, read by ranged requests that grow for as long as reading goes straight on."""

    def __init__(self, storage: Storage, file: InputFile) -> None:
        self._storage, self._file, self._position = storage, file, 0
        self._held, self._held_from, self._run = memoryview(b""), 0, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._file.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._file.size:
            return 0
        if not 0 <= self._position - self._held_from < len(self._held):
            self._fetch(len(buffer))
        data = self._held[self._position - self._held_from :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self, wanted: int) -> None:
        start, path = self._position, self._file.path
        self._run = self._run + len(self._held) if start == self._held_from + len(self._held) else 0
        size = min(max(wanted + _LEAST_AHEAD, min(self._run // 2, _MOST_AHEAD)), self._file.size - start)
        self._held, self._held_from = memoryview(self._storage.read_range(path, start, start + size)), start
        if len(self._held) == size:
            return
        place = self._storage.place(path)
        if len(self._held) != self._file.size:
            raise OSError(errno.EIO, f"{place}: the server did not send the range asked for")
        if self._file.size > _LARGEST_WITHOUT_RANGES:
            raise DataError(f"{place}: the server cannot send a part of a file. Download the file first.")
        self._held_from = 0


def _local_entry(name: str, found: os.stat_result, *, is_link: bool = False) -> Entry:
    if stat.S_ISREG(found.st_mode):
        stamp = f"{found.st_ino} {found.st_ctime_ns}"
        return Entry(name, "file", found.st_size, str(found.st_mtime_ns), is_link, stamp)
    return Entry(name, "folder" if stat.S_ISDIR(found.st_mode) else "special file", is_link=is_link)


def _scanned_entry(found: os.DirEntry[str]) -> Entry:
    try:
        return _local_entry(found.name, found.stat(), is_link=found.is_symlink())
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ELOOP, errno.ENOTDIR):
            raise
        return Entry(found.name, "broken link")
