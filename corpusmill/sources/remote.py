"""Files at a URL, through fsspec. No message that leaves this module holds a URL's credentials."""

import errno
import re
import time
from collections.abc import Callable
from contextlib import suppress
from http.client import responses
from pathlib import Path
from typing import Any, TypeVar, cast
from urllib.parse import unquote
from uuid import uuid4

from corpusmill.errors import CorpusmillError, SettingsError, require
from corpusmill.sources.types import Entry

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


def without_credentials(url: str) -> str:
    """The URL without `user:password@` and without a query."""
    return _USER.sub(r"\1", url).partition("?")[0]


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
        return cast(
            bytes,
            self._call(path, lambda system, key: system.cat_file(key, start=start, end=stop, **options)),
        )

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

    def forget_listings(self) -> None:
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
            return OSError(_ERRNO_OF_STATUS.get(status, errno.EIO), f"{self._place(path)}: {cause}")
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
        return OSError(number, f"{self._place(path)}: {cause}")

    def _place(self, path: str) -> str:
        public = without_credentials(self._url)
        return f"{public.rstrip('/')}/{path}" if path else public


def _file_system(url: str) -> tuple[Any, str]:
    import fsspec

    options: dict[str, Any] = {"use_listings_cache": False}
    if url.startswith(("s3://", "s3a://")):
        require("s3fs", extra="s3", purpose="Using S3")
        if user := _USER.search(url):
            key, _, secret = user[2].partition(":")
            options.update(key=unquote(key), secret=unquote(secret))
        url = without_credentials(url)
    elif url.startswith(("http://", "https://")):
        require("aiohttp", extra="http", purpose="Reading a web address")
    try:
        fsspec.get_filesystem_class(re.split("::|://", url)[0])
    except (ImportError, ValueError) as error:
        raise SettingsError(f"{without_credentials(url)}: this kind of URL cannot be read: {error}") from None
    return cast(tuple[Any, str], fsspec.core.url_to_fs(url, **options))


def _http_status(error: BaseException) -> int | None:
    """The status behind an error of aiohttp or huggingface_hub, which may be wrapped in another."""
    for fault in (error, error.__cause__):
        status = getattr(fault, "status", None) or getattr(
            getattr(fault, "response", None), "status_code", None
        )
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
    stamp = _COMMIT.sub("", without_credentials(info["name"])) if version else uuid4().hex
    return Entry(name, "file", int(info["size"]), version.strip('"'), stamp=stamp)
