"""The one place that knows a local path from a URL, and that keeps a URL's credentials out of sight."""

import errno
import io
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, cast
from urllib.parse import unquote

from corpusmill.errors import DataError, SettingsError, require
from corpusmill.sources.types import InputFile

_URL = re.compile(r"[A-Za-z][\w+.:-]*://")
# A password may hold slashes, as AWS's secrets do; digits between the colon and a slash are a port.
_USER = re.compile(r"(?<=://)([^/]*|[^/@:]*:(?!\d+/)[^@]*)@")
_TINY = 16 << 10  # Such files are read at once: their cost is in the number of system calls.
_LEAST_AHEAD, _MOST_AHEAD = 16 << 10, 8 << 20
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "blob_id", "LastModified", "mtime", "updated", "created")


class Entry(NamedTuple):
    name: str
    kind: Literal["file", "folder", "broken link", "special file"]
    size: int = 0
    version: str = ""
    is_link: bool = False
    stamp: str = ""


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


def public_location(location: str) -> str:
    """The location without `user:password@` and without a query, fit to be shown and stored."""
    return _USER.sub("", location).partition("?")[0] if is_url(location) else location


def absolute(location: str) -> str:
    """The location in full. Links are kept, because a source is named after the link."""
    if location.startswith("file://"):
        location = location.removeprefix("file://")
    return location if is_url(location) else os.path.normpath(Path(location).expanduser().absolute())


def child(location: str, path: str) -> str:
    base, mark, query = location.partition("?") if is_url(location) else (location, "", "")
    return f"{base.rstrip('/')}/{path}{mark}{query}"


def location_parts(location: str) -> list[str]:
    return [part for part in public_location(location).split("/") if part]


class Storage:
    """Files by their path from a location. With `is_file`, every path means the location itself."""

    def __init__(self, location: str, *, is_file: bool = False) -> None:
        self._location = location
        self._is_file = is_file
        self.remote = is_url(location)
        self._public = public_location(location)

    def place(self, path: str = "") -> str:
        """The file's name in messages; for a local file, also its real path."""
        return self._public if self._is_file or not path else f"{self._public.rstrip('/')}/{path}"

    def real_path(self, path: str = "") -> Path | None:
        """Where a local path leads once its links are followed."""
        return None if self.remote else Path(os.path.realpath(self.place(path)))

    def entry(self, path: str = "") -> Entry | None:
        try:
            if not self.remote:
                return _local_entry(path, os.stat(self.place(path)))  # noqa: PTH116 - four times as fast
            with self._remote(path) as (system, key):
                return _remote_entry(path, system.info(key))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def entries(self, path: str = "") -> list[Entry]:
        """What lies directly in a folder, by name."""
        if not self.remote:
            with os.scandir(self.place(path)) as found:
                return sorted(map(_scanned_entry, found))
        with self._remote(path) as (system, key):
            named = {info["name"].rstrip("/"): info for info in system.ls(key, detail=True)}
        named.pop(key.rstrip("/"), None)  # Object stores may list a marker for the folder itself.
        return sorted(_remote_entry(name.rpartition("/")[2], info) for name, info in named.items())

    def read(self, path: str) -> bytes:
        """The whole of a small file that describes the data."""
        if not self.remote:
            return Path(self.place(path)).read_bytes()
        with self._remote(path) as (system, key):
            return cast(bytes, system.cat_file(key))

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
        is_tiny = file.size <= _TINY
        if not is_tiny:
            self._check_unchanged(file)  # Spare the reading if it is already known to fail.
        if self.remote:
            return cast(BinaryIO, io.BufferedReader(_Ranges(self, file)))
        if not is_tiny:
            return open(self.place(file.path), "rb")  # noqa: PTH123
        with open(self.place(file.path), "rb", 0) as stream:  # noqa: PTH123
            content = stream.read(file.size)
            return io.BytesIO(content if len(content) == file.size else content + stream.read())

    def _check_unchanged(self, file: InputFile) -> None:
        now = self.entry(file.path)
        if now is None or (now.size, now.version) != (file.size, file.version):
            raise DataError(
                f"{self.place(file.path)}: the file {'changed' if now else 'vanished'} while it was being "
                "read. Run again when nothing is writing to the source."
            )

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        with self._remote(path) as (system, key):
            return cast(bytes, system.cat_file(key, start=start, end=stop))

    @contextmanager
    def _remote(self, path: str) -> Iterator[tuple[Any, str]]:
        """A file system and the path's key in it. Its faults become `OSError`s free of credentials."""
        try:
            system, root = _file_system(self._location)
            if path and not self._is_file:
                base, mark, query = root.partition("?")
                root = f"{base.rstrip('/')}/{path}{mark}{query}"
            yield system, root
        except SettingsError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            for secret in _secrets(self._location):
                cause = cause.replace(secret, "***")
            number = getattr(error, "errno", None)
            if isinstance(error, FileNotFoundError | PermissionError):
                number = errno.ENOENT if isinstance(error, FileNotFoundError) else errno.EACCES
            elif number in (None, errno.EINVAL):
                number = errno.EIO
            raise OSError(number, f"{self.place(path)}: {cause}") from None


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
        if len(self._held) != size:
            raise OSError(
                errno.EIO, f"{self._storage.place(path)}: the server did not send the range asked for"
            )


def _file_system(location: str) -> tuple[Any, str]:
    import fsspec

    options: dict[str, Any] = {"use_listings_cache": False}
    if location.startswith(("s3://", "s3a://")):
        require("s3fs", extra="s3", purpose="Reading from S3")
        if user := _USER.search(location):
            key, _, secret = user[1].partition(":")
            options.update(key=unquote(key), secret=unquote(secret))
        location = public_location(location)
    try:
        fsspec.get_filesystem_class(re.split("::|://", location)[0])
    except (ImportError, ValueError) as error:
        raise SettingsError(
            f"{public_location(location)}: this kind of URL cannot be read: {error}"
        ) from None
    return cast(tuple[Any, str], fsspec.core.url_to_fs(location, **options))


def _secrets(location: str) -> list[str]:
    """The parts of a URL that no message may show, longest first."""
    query = location.partition("?")[2]
    found = [query, *(pair.partition("=")[2] for pair in query.split("&"))]
    for user in _USER.findall(location):
        found += [user, *user.split(":", 1)]
    return sorted({form for text in found for form in (text, unquote(text)) if form}, key=len, reverse=True)


def _local_entry(name: str, found: os.stat_result, *, is_link: bool = False) -> Entry:
    if stat.S_ISREG(found.st_mode):
        return Entry(
            name,
            "file",
            found.st_size,
            str(found.st_mtime_ns),
            is_link,
            f"{found.st_ino} {found.st_ctime_ns}",
        )
    return Entry(name, "folder" if stat.S_ISDIR(found.st_mode) else "special file", is_link=is_link)


def _scanned_entry(found: os.DirEntry[str]) -> Entry:
    try:
        return _local_entry(found.name, found.stat(), is_link=found.is_symlink())
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ELOOP, errno.ENOTDIR):
            raise
        return Entry(found.name, "broken link")


def _remote_entry(name: str, info: dict[str, Any]) -> Entry:
    if info["type"] == "directory":
        return Entry(name, "folder")
    if info.get("size") is None:
        raise OSError("the server does not tell the file's size; download the file first")
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    return Entry(name, "file", int(info["size"]), version.strip('"'), stamp=public_location(info["name"]))
