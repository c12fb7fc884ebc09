"""Files at a location, which is a local path or a URL. URLs are reached through fsspec.

No message that leaves this module holds a URL's credentials.
"""

import errno
import io
import os
import re
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from http.client import responses
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast
from urllib.parse import unquote
from uuid import uuid4

from corpusmill.errors import CorpusmillError, DataError, SettingsError, require
from corpusmill.sources import names
from corpusmill.sources.archives import Archive
from corpusmill.sources.compression import FileRange
from corpusmill.sources.types import Entry, InputFile, Listing

_URL = re.compile(r"[A-Za-z][\w+.:-]*://")
_MIN_READAHEAD, _MAX_READAHEAD = 16 << 10, 8 << 20
# A server that ignores ranges sends the whole file each time that it is opened.
_LARGEST_WITHOUT_RANGES = 64 << 20
_T = TypeVar("_T")
# A password may hold slashes, as AWS's secrets do; digits between the colon and a slash are a port.
# In Azure's and Oracle's URLs, a name without a password is a container, and no credential.
_USER = re.compile(r"(?!(?:abfss?|wasbs?|az|oci)://[^/:]*@)\b(\w+://)([^/]*|[^/@:]*:(?!\d+/)[^@]*)@")
_VERSION_KEYS = (
    "ETag", "etag", "md5Hash", "blob_id", "xet_hash", "Content-MD5", "Digest",
    "Last-Modified", "LastModified", "last_modified", "mtime", "updated", "created", "modify",
)  # fmt: skip
_COMMIT = re.compile(r"@[0-9a-f]{40}(?=/)")
_MARKUP = re.compile(rb"(\xef\xbb\xbf)?\s*<(!|\?xml|html|head|body|pre|title|meta)", re.IGNORECASE)
_ERRNO_OF_STATUS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}
_BUSY_STATUSES = {408, 429, 500, 502, 503, 504}
RETRY_DELAYS = (0.5, 1.0, 2.0)  # Seconds. The input is first looked at before a run's own retries apply.


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


def public_location(location: str) -> str:
    """The location without `user:password@` and without a query, fit to be shown and stored."""
    return _USER.sub(r"\1", location).partition("?")[0] if is_url(location) else location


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


def within(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def location_parts(location: str) -> list[str]:
    return [part for part in public_location(location).split("/") if part]


class Storage:
    """Files by their path from a location. With `is_file`, a path's first step means the location itself.

    A path may lead on into a ZIP or tar file, as `a.zip/b.txt` does.
    `pinned` is the URL to read from, if that is not the one which messages name.
    """

    def __init__(self, location: str, *, is_file: bool = False, pinned: str | None = None) -> None:
        self._is_file = is_file
        self.remote = is_url(location)
        self._public = public_location(location)
        self._folder = self._public.rstrip("/")
        self.root = parent(self._public) if is_file else self._public  # Where paths and globs start.
        self._server = RemoteFiles(pinned or location)

    @classmethod
    def of(cls, listing: Listing) -> "Storage":
        return cls(absolute(listing.source.location), is_file=listing.is_file, pinned=listing.pinned)

    def place(self, path: str = "") -> str:
        """The file's name in messages; for a local file, also its real path."""
        path = self._within(path)
        return f"{self._folder}/{path}" if path else self._public

    def real_path(self, path: str = "") -> Path | None:
        """Where a local path leads once its links are followed."""
        return None if self.remote else self.identity(path)

    def identity(self, path: str = "") -> Path:
        """What to look for among the paths that a run ignores, where a URL is resolved as if it were a path."""
        return Path(os.path.realpath(self.place(path)))

    def entry(self, path: str = "") -> Entry | None:
        archive, member = self._archive(path)
        return archive.entry(member) if archive else self._plain_entry(path)

    def _archive(self, path: str) -> tuple[Archive | None, str]:
        """The archive that a path leads into, if any, and the path within it."""
        for outer in names.archives_above(path):
            if (entry := self._plain_entry(outer)) and entry.kind == "file":
                file = InputFile(outer, entry.size, entry.version, entry.stamp)
                return Archive(self.place(outer), file, self._open_plain), path[len(outer) + 1 :]
        return None, path

    def _plain_entry(self, path: str) -> Entry | None:
        try:
            if not self.remote:
                return _local_entry(path, os.stat(self.place(path)))  # noqa: PTH116 - four times as fast
            if not path:  # Every listing starts with this question, and must see the present state.
                self._server.invalidate_cache()
            return self._server.entry(self._within(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def entries(self, path: str = "", *, kinds_only: bool = False) -> list[Entry]:
        """What lies directly in a folder, by name. `kinds_only` spares a system call for each plain local file."""
        archive, folder = self._archive(f"{path}/")
        if archive:
            return archive.entries(folder.rstrip("/"))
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
        archive, member = self._archive(path)
        if archive:
            if (entry := archive.entry(member)) is None or entry.kind != "file":
                raise FileNotFoundError(errno.ENOENT, "the archive has no such file", self.place(path))
            return archive.read_all([member])[0]
        if not self.remote:
            return Path(self.place(path)).read_bytes()
        return self._server.read(path)

    def read_members(self, files: Sequence[InputFile]) -> Sequence[bytes | None]:
        """Small files of one archive. Each is None if there is no archive after all, or it is not as listed."""
        archive, _ = self._archive(files[0].path)
        if not archive or any(file.version != archive.file.version for file in files):
            return [None] * len(files)
        contents = archive.read_all([file.path[len(archive.file.path) + 1 :] for file in files])
        self._check_unchanged(archive.file)
        return contents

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

    def _open(self, file: InputFile) -> AbstractContextManager[BinaryIO]:
        self._check_unchanged(file)  # Spare the reading if it is already known to fail.
        archive, member = self._archive(file.path)
        return archive.open(member) if archive else self._open_plain(file)

    def _open_plain(self, file: InputFile) -> BinaryIO:
        if self.remote:
            return cast(BinaryIO, io.BufferedReader(FileRange(_Readahead(self, file).read_at, 0, file.size)))
        return open(self.place(file.path), "rb")  # noqa: PTH123

    def _check_unchanged(self, file: InputFile) -> None:
        now = self.entry(file.path)
        if self.remote and (now is None or now.version != file.version):
            self._server.invalidate_cache()
            now = self.entry(file.path)
        if now is None or (now.size, now.version) != (file.size, file.version):
            raise DataError(
                f"{self.place(file.path)}: the file {'changed' if now else 'vanished'} while it was being "
                "read. Run again when nothing is writing to the source."
            )

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        return self._server.read(self._within(path), start, stop)

    def _within(self, path: str) -> str:
        return path.partition("/")[2] if self._is_file else path


class _Readahead:
    """A remote file, read by range requests. The readahead grows for as long as the reads are sequential."""

    def __init__(self, storage: Storage, file: InputFile) -> None:
        self._storage, self._file = storage, file
        self._buffer, self._buffer_start, self._sequential_bytes = memoryview(b""), 0, 0

    def read_at(self, size: int, start: int) -> memoryview:
        if not 0 <= start - self._buffer_start < len(self._buffer):
            self._fetch(size, start)
        return self._buffer[start - self._buffer_start :][:size]

    def _fetch(self, wanted: int, start: int) -> None:
        path, is_sequential = self._file.path, start == self._buffer_start + len(self._buffer)
        self._sequential_bytes = self._sequential_bytes + len(self._buffer) if is_sequential else 0
        size = max(wanted + _MIN_READAHEAD, min(self._sequential_bytes // 2, _MAX_READAHEAD))
        size = min(size, self._file.size - start)
        self._buffer = memoryview(self._storage.read_range(path, start, start + size))
        self._buffer_start = start
        if len(self._buffer) == size:
            return
        place = self._storage.place(path)
        if len(self._buffer) != self._file.size:
            raise OSError(errno.EIO, "the server did not send the range asked for", place)
        if self._file.size > _LARGEST_WITHOUT_RANGES:
            raise DataError(f"{place}: the server cannot send a part of a file. Download the file first.")
        self._buffer_start = 0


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


class RemoteFiles:
    """Files by their path from a URL. Faults are raised as `OSError`s."""

    def __init__(self, url: str) -> None:
        self._url = url

    def entry(self, path: str) -> Entry:
        def look(system: Any, key: str) -> Entry:
            info = system.info(key)
            if self._url.startswith(("http://", "https://")) and _is_web_page(system, key, info):
                raise SettingsError(
                    f"{self._place(path)}: this is a folder's index or another web page, not a data file. "
                    "Give the URL of one file's raw content, or download the folder first."
                )
            return _entry(path, info)

        return self._call(path, look)

    def entries(self, path: str) -> list[Entry]:
        def look(system: Any, key: str) -> list[Entry]:
            named = {info["name"].rstrip("/"): info for info in system.ls(key, detail=True)}
            folder = key.rstrip("/")
            # Object stores list the folder itself for its marker, and also for keys that go on with `//`.
            itself = named.pop(folder, None)
            found = [_entry(name.rpartition("/")[2], info) for name, info in named.items()]
            if itself and itself["type"] == "directory":
                keys = (name for name in system.find(key) if name.startswith(f"{folder}//"))
                found += [Entry(name[len(folder) + 1 :], "special file") for name in keys]
            return sorted(found)

        return self._call(path, look)

    def read(self, path: str, start: int | None = None, stop: int | None = None) -> bytes:
        # For each range, hf:// would open a file that reads 5 MB ahead, and then drop it.
        options = {"cache_type": "none"} if self._url.startswith("hf://") else {}
        data = self._call(path, lambda system, key: system.cat_file(key, start=start, end=stop, **options))
        return cast(bytes, data)

    def pin(self) -> str | None:
        """An hf:// URL at the commit that it means now, so that a push cannot mix two states of a dataset."""

        def look(system: Any, key: str) -> str | None:
            from huggingface_hub import HfApi

            found = system.resolve_path(key)
            if not hasattr(found, "revision"):  # A bucket has no commits.
                return None
            commit = HfApi().repo_info(found.repo_id, repo_type=found.repo_type, revision=found.revision).sha
            return f"hf://{found.root.partition('@')[0]}@{commit}/{found.path_in_repo}".rstrip("/")

        return self._call("", look) if self._url.startswith("hf://") else None

    def upload(self, local: Path, path: str, check_stop: Callable[[], object] = lambda: None) -> None:
        """`check_stop` is called between the pieces of a large file, and may raise."""
        from fsspec import Callback

        callback = Callback(hooks={"stop": lambda *_: check_stop()})
        # s3fs would hold ten pieces of 50 MB at a time.
        options = {"max_concurrency": 4} if self._url.startswith(("s3://", "s3a://")) else {}
        self._call(path, lambda system, key: system.put_file(str(local), key, callback=callback, **options))

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._call(path, lambda system, key: system.rm_file(key))

    def invalidate_cache(self) -> None:
        """hf:// keeps its listings for the life of the process, though it is told not to."""
        if self._url.startswith("hf://"):
            self._call("", lambda system, _: system.invalidate_cache())

    def _call(self, path: str, action: Callable[[Any, str], _T]) -> _T:
        """Apply an action to the file system and the path's key in it, again if the server says that it is busy."""
        delays = list(RETRY_DELAYS)
        while True:
            try:
                system, key = _file_system(self._url)
                base, mark, query = key.partition("?")
                return action(system, f"{base.rstrip('/')}/{path}{mark}{query}" if path else key)
            except CorpusmillError:
                raise
            except Exception as error:
                if not delays or _http_status(error) not in _BUSY_STATUSES:
                    raise self._os_error(path, error) from None
            time.sleep(delays.pop(0))

    def _os_error(self, path: str, error: BaseException) -> OSError:
        if status := _http_status(error):
            cause = f"the server answers {status} {responses.get(status, '')}".rstrip()
            return OSError(_ERRNO_OF_STATUS.get(status, errno.EIO), cause, self._place(path))
        if isinstance(error, FileNotFoundError) and self._url.startswith("http"):
            error = error.__cause__ or error  # fsspec calls a file missing whatever kept it from an answer.
        cause = f"{type(error).__name__}: {error}"
        for secret in _secrets(self._url):
            cause = cause.replace(secret, "***")
        number = getattr(error, "errno", None)
        if isinstance(error, FileNotFoundError | PermissionError):
            number = errno.ENOENT if isinstance(error, FileNotFoundError) else errno.EACCES
        elif number in (None, errno.EINVAL):
            number = errno.EIO
        return OSError(number, cause, self._place(path))

    def _place(self, path: str) -> str:
        public = public_location(self._url)
        return f"{public.rstrip('/')}/{path}" if path else public


def _file_system(url: str) -> tuple[Any, str]:
    import fsspec

    options: dict[str, Any] = {"use_listings_cache": False}
    if url.startswith(("s3://", "s3a://")):
        require("s3fs", extra="s3", purpose="Using S3")
        if user := _USER.search(url):
            key, _, secret = user[2].partition(":")
            options.update(key=unquote(key), secret=unquote(secret))
        url = public_location(url)
    elif url.startswith(("http://", "https://")):
        require("aiohttp", extra="http", purpose="Reading a web address")
    try:
        fsspec.get_filesystem_class(re.split("::|://", url)[0])
    except (ImportError, ValueError) as error:
        raise SettingsError(f"{public_location(url)}: this kind of URL cannot be read: {error}") from None
    return cast(tuple[Any, str], fsspec.core.url_to_fs(url, **options))


def _http_status(error: BaseException) -> int | None:
    """The status behind an error of aiohttp or huggingface_hub, which may be wrapped in another."""
    for fault in (error, error.__cause__):
        response = getattr(fault, "response", None)
        status = getattr(fault, "status", None) or getattr(response, "status_code", None)
        if isinstance(status, int) and status >= 400:
            return status
    return None


def _is_web_page(system: Any, url: str, info: dict[str, Any]) -> bool:
    """Some servers call every file HTML, so the content has the last word."""
    is_folder = str(info.get("url", url)).partition("?")[0].endswith("/")  # After any redirect.
    if is_folder or info.get("mimetype") != "text/html":
        return is_folder
    return _MARKUP.match(system.cat_file(url, start=0, end=512)) is not None


def _secrets(url: str) -> list[str]:
    """The parts of a URL that no message may show, longest first."""
    query = url.partition("?")[2]
    found = [query, *(pair.partition("=")[2] for pair in query.split("&"))]
    for _, user in _USER.findall(url):
        found += [user, *user.split(":", 1)]
    return sorted({form for text in found for form in (text, unquote(text)) if form}, key=len, reverse=True)


def _entry(name: str, info: dict[str, Any]) -> Entry:
    if info["type"] == "directory":
        return Entry(name, "folder")
    if info.get("size") is None:
        raise OSError("the server does not tell the file's size; download the file first")
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    # A new commit makes no other file of it. Without a version, only its text tells whether it is the same.
    stamp = _COMMIT.sub("", _USER.sub(r"\1", info["name"]).partition("?")[0]) if version else uuid4().hex
    return Entry(name, "file", int(info["size"]), version.strip('"'), stamp=stamp)
