"""A URL as a destination, such as s3://bucket/tokens.

Object stores cannot rename, so a set is whole exactly when its manifest is there: the old manifest is
removed before the first file is replaced, and the new one goes up last.

Each set also has its receipts there, which name every file that may be ours. A file's receipt is a digest
of its ETag and of the checksums of what was uploaded. So any machine can tell without a download that a file
is intact, and the run after a failed upload knows which files to skip and which to remove.
"""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from corpusmill.errors import OutputError, SettingsError
from corpusmill.sources.locations import child, public_location
from corpusmill.sources.remote import RemoteFiles
from corpusmill.sources.types import Entry
from corpusmill.store.checksums import fingerprint
from corpusmill.store.destinations.base import Destination
from corpusmill.store.manifest import SUFFIX, FileRecord, Manifest, lies_within, parse_manifest
from corpusmill.store.publish import STATE_FOLDER, staging
from corpusmill.store.space import require_space
from corpusmill.store.verify import Map, checksum_fault, size_fault

_RECEIPTS = f"{STATE_FOLDER}/receipts"


class UrlDestination(Destination):
    def __init__(self, url: str, cache: Path | None) -> None:
        self._url, self._cache, self._server = url, cache, RemoteFiles(url)

    def __str__(self) -> str:
        return public_location(self._url).rstrip("/")

    def require_readable(self) -> None:
        if self._url.startswith(("http://", "https://")):
            raise SettingsError(
                f"{self}: a web address cannot be an output. Give one such as s3://bucket/tokens."
            )
        with self._refusing("read"):
            self.files()

    @contextmanager
    def _refusing(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = str(error.strerror).removeprefix(str(self)).partition(": ")[2]
            raise SettingsError(
                f"{self}: the output cannot be {action} ({cause}). Check its address and your access to it."
            ) from None

    @property
    def folder(self) -> Path:
        if self._cache is None:
            raise SettingsError(
                f"{self}: an output at a URL needs a local folder for staging. Pass --cache-dir."
            )
        return self._cache

    def below(self, path: str) -> Destination:
        return UrlDestination(child(self._url, path), self._cache and self._cache / path)

    def prepare(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._refusing("written"):
            self.write(probe := f"{STATE_FOLDER}/probe-{os.urandom(8).hex()}", "")
            self._server.remove(probe)

    def files(self, folder: str = "") -> list[str]:
        with suppress(FileNotFoundError):
            return [entry.name for entry in self._server.entries(folder)]
        return []

    def size(self, file: str) -> int | None:
        return entry.size if (entry := self._entry(file)) else None

    def _entry(self, file: str) -> Entry | None:
        with suppress(FileNotFoundError):
            if (entry := self._server.entry(file)).kind == "file":
                return entry
        return None

    def read(self, file: str) -> bytes:
        return self._server.read(file)

    def write(self, file: str, content: str | bytes) -> None:
        # An upload's content type follows the local file's suffix, and by that type a browser shows the report.
        with tempfile.NamedTemporaryFile(suffix=Path(file).suffix) as local:
            local.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
            local.flush()
            self._server.upload(Path(local.name), file)

    def read_manifest(self, name: str) -> Manifest:
        try:
            return parse_manifest(self.read(name + SUFFIX), self.place(name + SUFFIX))
        except FileNotFoundError:
            if not self._has_files(name):
                raise
        raise OutputError(
            f"{self.place(name + SUFFIX)}: the upload has not finished, so old and new files may be mixed. "
            "Wait for the running command, or run it again."
        )

    def unfinished(self) -> list[str]:
        here = set(self.files())
        return [name for name in self.files(_RECEIPTS) if name + SUFFIX not in here and self._has_files(name)]

    def _has_files(self, name: str) -> bool:
        return any(map(self._entry, self._receipts(name)))

    def writing(self, name: str) -> AbstractContextManager[None]:
        return self.locked(name)

    def publish(
        self, staged: Path, manifest: Manifest, check_stop: Callable[[], object], *, force: bool
    ) -> list[str]:
        name, previous = manifest.name, self.published(manifest.name)
        receipts = dict.fromkeys([*(previous.files if previous else ()), *manifest.files], "")
        receipts |= {file: "" if force else receipt for file, receipt in self._receipts(name).items()}
        check_stop()
        self._write_receipts(name, receipts)
        self._server.remove(name + SUFFIX)
        for file, record in manifest.files.items():
            if not receipts[file] or receipts[file] != self._receipt(file, record):
                check_stop()
                self._server.upload(staged / file, file, check_stop)
                receipts[file] = self._receipt(file, record)
                self._write_receipts(name, receipts)
        removed = [file for file in receipts if file not in manifest.files and self._entry(file)]
        for file in removed:
            self._server.remove(file)
        for file, record in manifest.files.items():
            if not receipts[file] or receipts[file] != self._receipt(file, record):
                raise OutputError(
                    f"{self.place(file)}: this is not the file that was uploaded. "
                    "Run again when nothing else is writing this set."
                )
        self._write_receipts(name, {file: receipts[file] for file in manifest.files})
        self.write_manifest(manifest)
        return removed

    def _receipts(self, name: str) -> dict[str, str]:
        """By file. Empty if they are absent or damaged."""
        with suppress(FileNotFoundError, ValueError, AttributeError):
            found = json.loads(self.read(f"{_RECEIPTS}/{name}"))
            return {file: receipt for file, receipt in found.items() if lies_within(file)}
        return {}

    def _write_receipts(self, name: str, receipts: dict[str, str]) -> None:
        self.write(f"{_RECEIPTS}/{name}", json.dumps(receipts))

    def _receipt(self, file: str, record: FileRecord) -> str:
        """What vouches for the object that is there now, if it has this content. Empty if it cannot have."""
        entry = self._entry(file)
        return fingerprint(entry.version, record.blocks) if entry and entry.size == record.size else ""

    def is_intact(self, manifest: Manifest, map: Map) -> bool:
        now = dict(map(lambda item: (item[0], self._receipt(*item)), manifest.files.items()))
        if not all(now.values()):
            return False
        receipts = self._receipts(manifest.name)
        unknown = {file: record for file, record in manifest.files.items() if now[file] != receipts.get(file)}
        if any(self._fault(file, record, map) for file, record in unknown.items()):
            return False
        if unknown:
            self._write_receipts(manifest.name, receipts | now)
        return True

    def find_faults(self, manifest: Manifest, map: Map) -> list[str]:
        """Ids and delimiters were checked before the upload, so the checksums vouch for them."""
        return [fault for file, record in manifest.files.items() if (fault := self._fault(file, record, map))]

    def _fault(
        self, file: str, record: FileRecord, map: Map, keep: Callable[[bytes], object] = lambda _: None
    ) -> str | None:
        """Download a file a range at a time, and hand each to `keep` until one does not match its checksum."""
        if fault := size_fault(self.place(file), self.size(file), record):
            return fault
        ranges = [(start, size, digest) for start, size, digest in record.ranges() if size]
        pieces = map(lambda its: self._server.read(file, its[0], its[0] + its[1]), ranges)
        for its_range, piece in zip(ranges, pieces, strict=True):
            if fault := checksum_fault(self.place(file), its_range, piece):
                return fault
            keep(piece)
        return None

    @contextmanager
    def on_disk(self, files: dict[str, FileRecord], purpose: str, map: Map) -> Iterator[Path]:
        name = f".{purpose}"  # No set's name starts with a dot.
        with self.locked(name), staging(self.folder, name) as folder:
            require_space(folder, sum(record.size for record in files.values()))
            for file, record in files.items():
                with (folder / file).open("wb") as local:
                    if fault := self._fault(file, record, map, local.write):
                        raise OutputError(fault)
            yield folder
