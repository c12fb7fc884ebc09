"""A folder as a destination. `store.publish` has the way in which its sets are replaced."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from corpusmill.errors import SettingsError
from corpusmill.store import publish, verify
from corpusmill.store.checksums import checksum
from corpusmill.store.destinations.base import Destination
from corpusmill.store.manifest import FileRecord, Manifest, manifest_path, parse_manifest
from corpusmill.store.verify import Map


class FolderDestination(Destination):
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
        publish.write_atomically(self.folder / file, content)

    def read_manifest(self, name: str) -> Manifest:
        publish.refuse_unfinished(self.folder, name)
        stored = (path := manifest_path(self.folder, name)).read_bytes()
        digest, known = checksum(stored), self._parsed.get(name)
        if not known or known[0] != digest:
            known = self._parsed[name] = digest, parse_manifest(stored, path)
        return known[1]

    def unfinished(self) -> list[str]:
        return publish.unfinished(self.folder)

    @contextmanager
    def writing(self, name: str) -> Iterator[None]:
        with self.locked(name):
            publish.finish_publishing(self.folder, name)
            yield

    def publish(
        self, staged: Path, manifest: Manifest, check_stop: Callable[[], object], *, force: bool
    ) -> list[str]:
        check_stop()
        removed = publish.publish(staged, self.folder, manifest)
        self._parsed[manifest.name] = (
            checksum(manifest_path(self.folder, manifest.name).read_bytes()),
            manifest,
        )
        verify.note_intact(self.folder, manifest)
        return removed

    def find_faults(self, manifest: Manifest, map: Map) -> list[str]:
        return verify.find_faults(self.folder, manifest, map=map)

    def is_intact(self, manifest: Manifest, map: Map) -> bool:
        return verify.is_intact(self.folder, manifest, map=map)

    def on_disk(self, files: dict[str, FileRecord], purpose: str, map: Map) -> AbstractContextManager[Path]:
        return nullcontext(self.folder)
