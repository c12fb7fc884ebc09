"""Where datasets are published: a folder, or a URL. Runs reach their output only through a `Destination`."""

import builtins
import json
import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from corpusmill.errors import Diagnostic, OutputError, SettingsError
from corpusmill.sources.locations import RemoteFiles, absolute, child, is_url, public_location
from corpusmill.sources.types import Entry
from corpusmill.store import publish as publishing
from corpusmill.store.checksums import checksum, fingerprint
from corpusmill.store.manifest import SUFFIX, FileRecord, Manifest, lies_within, manifest_path, parse_manifest
from corpusmill.store.publish import STATE_FOLDER, locked, require_space, staging
from corpusmill.store.verify import REBUILD, Map, checksum_fault, find_faults, size_fault

_INTACT = f"{STATE_FOLDER}/intact"
_RECEIPTS = f"{STATE_FOLDER}/receipts"


class Destination(ABC):
    """Files go by their path from here, and datasets by their name. As text, it is its place without credentials."""

    @abstractmethod
    def __str__(self) -> str: ...

    @property
    @abstractmethod
    def folder(self) -> Path:
        """The local folder in which its datasets are staged and locked."""

    @abstractmethod
    def below(self, path: str) -> "Destination":
        """A destination within this one, with datasets of its own."""

    @abstractmethod
    def require_readable(self) -> None:
        """Raises `SettingsError` unless it can be listed."""

    @abstractmethod
    def prepare(self) -> None:
        """Make it ready for writing, before any work is done."""

    @abstractmethod
    def files(self) -> list[str]:
        """The names of what lies directly here."""

    @abstractmethod
    def size(self, file: str) -> int | None:
        """None if there is no such file."""

    @abstractmethod
    def read(self, file: str) -> bytes:
        """The whole of a small file."""

    @abstractmethod
    def write(self, file: str, content: str | bytes) -> None:
        """Replace a small file, so that it is always whole."""

    @abstractmethod
    def read_manifest(self, name: str) -> Manifest:
        """Raises `FileNotFoundError` if there is no such dataset, and `OutputError` if it is half published."""

    @abstractmethod
    def unfinished(self) -> list[str]:
        """The names of the datasets that are half published."""

    @abstractmethod
    def writing(self, name: str) -> AbstractContextManager[None]:
        """Hold a dataset's lock, and complete what a killed run left of its publishing if that needs no new build."""

    @abstractmethod
    def publish(
        self, staged: Path, manifest: Manifest, check_stop: Callable[[], object], *, force: bool
    ) -> list[str]:
        """Replace a dataset with a staged and validated one. Returns the old files that were removed.

        With `force`, no old file is trusted to be the same as a new one.
        """

    @abstractmethod
    def find_faults(self, manifest: Manifest, map: Map) -> list[str]:
        """What is wrong with a dataset, by reading all of it."""

    @abstractmethod
    def is_intact(self, manifest: Manifest, map: Map) -> bool:
        """Whether a dataset matches its manifest. Files that are untouched since the last check are not read."""

    @abstractmethod
    def on_disk(self, files: dict[str, FileRecord], purpose: str, map: Map) -> AbstractContextManager[Path]:
        """A local folder that holds these published files. One run at a time may use it for a `purpose`."""

    def place(self, file: str) -> str:
        """A file's name in messages."""
        return f"{str(self).rstrip('/')}/{file}"

    def locked(self, name: str) -> AbstractContextManager[None]:
        return locked(self.folder / STATE_FOLDER, name)

    def names(self) -> list[str]:
        """Of its datasets, whole or half published."""
        manifests = (file for file in self.files() if file.endswith(SUFFIX) and not file.startswith("."))
        return sorted({*(file.removesuffix(SUFFIX) for file in manifests), *self.unfinished()})

    def published(self, name: str) -> Manifest | None:
        """None if there is no such dataset, or if it is damaged or half published."""
        with suppress(FileNotFoundError, NotADirectoryError, OutputError):
            return self.read_manifest(name)
        return None

    def write_manifest(self, manifest: Manifest) -> None:
        """Hold the dataset's lock."""
        self.write(manifest.name + SUFFIX, manifest.model_dump_json(indent=1))

    def manifests(self, *, but: Collection[str] = ()) -> list[Manifest]:
        """Of its datasets that can be read. The others are for `verify` to name."""
        found = []
        for name in self.names():
            with suppress(OutputError, OSError):
                found += [] if name in but else [self.read_manifest(name)]
        return found

    def mark_stale(self, manifest: Manifest, why: str | None) -> None:
        """Make `verify` fail on a dataset, until a run finds it current or replaces it."""
        if manifest.stale != why:
            with suppress(OutputError, OSError), self.locked(manifest.name):
                if self.published(manifest.name) == manifest:
                    self.write_manifest(manifest.model_copy(update={"stale": why}))

    def owner(self, token_file: str) -> Manifest | None:
        """The manifest of the dataset that has this token file, if the file is there."""
        if self.size(token_file) is None:
            return None
        return next((its for its in self.manifests() if token_file in its.files), None)

    def leftovers(self, manifest: Manifest) -> list[str]:
        """Files that a trainer would take for part of this dataset, but that are from some earlier one."""
        files = [f"{manifest.name}_val.bin", *(f"{split.stem}.idx" for split in manifest.sides.values())]
        return [
            Diagnostic(
                "leftover",
                f"{self.place(file)}: this file is left from an earlier build, and does not go with the present one. "
                "Delete it.",
            )
            for file in files
            if file not in manifest.files and self.size(file) is not None and not self.owner(file)
        ]

    def verify(self, map: Map = builtins.map) -> Iterator[tuple[str, list[str]]]:
        """Each dataset's name and its faults, then the token files that no manifest lists."""
        names, listed = self.names(), set[str]()
        for name in names:
            try:
                manifest = self.read_manifest(name)
            except OutputError as error:
                yield name, [str(error)]
                continue
            listed.update(manifest.files)
            stale = [manifest.stale] if manifest.stale else []
            yield name, stale + self.leftovers(manifest) + self.find_faults(manifest, map)
        for file in self.files():
            stem = file.removesuffix(".offsets")
            if stem != file and file not in listed and stem.rpartition("_")[0] not in names:
                yield stem, [f"{self.place(stem)}.bin: no manifest lists this file. {REBUILD}"]


class FolderDestination(Destination):
    """A local folder, in which `store.publish` replaces datasets atomically."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # By name, each manifest and its digest. A run reads one often, and 100,000 files take a second to parse.
        self._parsed: dict[str, tuple[str, Manifest]] = {}

    def __str__(self) -> str:
        return str(self._folder)

    @property
    def folder(self) -> Path:
        return self._folder

    def below(self, path: str) -> Destination:
        return FolderDestination(self.folder / path)

    def require_readable(self) -> None:
        if not self.folder.is_dir():
            raise SettingsError(f"{self} is not a folder. Give the --output folder of a run.")

    def prepare(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)

    def files(self) -> list[str]:
        return sorted(path.name for path in self.folder.glob("*"))

    def size(self, file: str) -> int | None:
        return path.stat().st_size if (path := self.folder / file).is_file() else None

    def read(self, file: str) -> bytes:
        return (self.folder / file).read_bytes()

    def write(self, file: str, content: str | bytes) -> None:
        (self.folder / file).parent.mkdir(parents=True, exist_ok=True)
        publishing.write_atomically(self.folder / file, content)

    def read_manifest(self, name: str) -> Manifest:
        publishing.refuse_unfinished(self.folder, name)
        stored = (path := manifest_path(self.folder, name)).read_bytes()
        digest, known = checksum(stored), self._parsed.get(name)
        if not known or known[0] != digest:
            known = self._parsed[name] = digest, parse_manifest(stored, path)
        return known[1]

    def unfinished(self) -> list[str]:
        return publishing.unfinished(self.folder)

    @contextmanager
    def writing(self, name: str) -> Iterator[None]:
        with self.locked(name):
            publishing.finish_publishing(self.folder, name)
            yield

    def publish(
        self, staged: Path, manifest: Manifest, check_stop: Callable[[], object], *, force: bool
    ) -> list[str]:
        check_stop()
        removed = publishing.publish(staged, self.folder, manifest)
        self._parsed[manifest.name] = checksum(self.read(manifest.name + SUFFIX)), manifest
        self._note_intact(manifest)
        return removed

    def find_faults(self, manifest: Manifest, map: Map) -> list[str]:
        return find_faults(self.folder, manifest, map=map)

    def is_intact(self, manifest: Manifest, map: Map) -> bool:
        with suppress(FileNotFoundError):
            if self.read(f"{_INTACT}/{manifest.name}") == self._stat_fingerprint(manifest).encode():
                return True
        if self.find_faults(manifest, map):
            return False
        self._note_intact(manifest)
        return True

    def _note_intact(self, manifest: Manifest) -> None:
        with suppress(OSError):  # Without the note, the next run reads the files.
            self.write(f"{_INTACT}/{manifest.name}", self._stat_fingerprint(manifest))

    def _stat_fingerprint(self, manifest: Manifest) -> str:
        found = [((self.folder / name).stat(), record.blocks) for name, record in manifest.files.items()]
        return fingerprint([(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns, sums) for s, sums in found])

    def on_disk(self, files: dict[str, FileRecord], purpose: str, map: Map) -> AbstractContextManager[Path]:
        return nullcontext(self.folder)


class UrlDestination(Destination):
    """An object store, such as s3://bucket/tokens.

    Object stores cannot rename, so a dataset is complete exactly when its manifest is there: the old manifest
    is removed before the first file is replaced, and the new one is uploaded last.

    Each dataset also has its receipts there, which name every file that may be ours. A receipt is a hash of the
    file's ETag and of the checksums of what was uploaded. So any machine can tell without a download that a file
    is intact, and the run after a failed upload knows which files to skip and which to remove.
    """

    def __init__(self, url: str, cache: Path | None) -> None:
        self._url, self._cache, self._server = url, cache, RemoteFiles(url)

    def __str__(self) -> str:
        return public_location(self._url).rstrip("/")

    def require_readable(self) -> None:
        if self._url.startswith(("http://", "https://")):
            raise SettingsError(
                f"{self}: a web address cannot be an output. Give one such as s3://bucket/tokens."
            )
        with self._as_settings_error("read"):
            self.files()

    @contextmanager
    def _as_settings_error(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SettingsError(
                f"{self}: the output cannot be {action} ({error.strerror}). Check its address and your access to it."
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
        with self._as_settings_error("written"):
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
                    "Run again when nothing else is writing this dataset."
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
        name = f".{purpose}"  # No dataset's name starts with a dot.
        with self.locked(name), staging(self.folder, name) as folder:
            require_space(folder, sum(record.size for record in files.values()))
            for file, record in files.items():
                with (folder / file).open("wb") as local:
                    if fault := self._fault(file, record, map, local.write):
                        raise OutputError(fault)
            yield folder


def open_destination(output: Path | str, cache: Path | None = None) -> Destination:
    """Nothing is read or written yet. Writing to a URL needs the `cache`."""
    if isinstance(output, str) and is_url(output):
        output = absolute(output)  # It makes a path of file://.
        if is_url(output):
            return UrlDestination(output, cache)
    return FolderDestination(Path(output))
