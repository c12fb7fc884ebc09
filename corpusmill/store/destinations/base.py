"""What every destination offers, and what follows from that in the same way for all."""

import builtins
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from corpusmill.errors import Diagnostic, OutputError
from corpusmill.store.lock import locked
from corpusmill.store.manifest import SUFFIX, FileRecord, Manifest
from corpusmill.store.publish import STATE_FOLDER
from corpusmill.store.verify import REBUILD, Map


class Destination(ABC):
    """Files go by their path from here, and sets by their name. As text, it is its place without credentials."""

    @abstractmethod
    def __str__(self) -> str: ...

    @property
    @abstractmethod
    def folder(self) -> Path:
        """The local folder in which its sets are staged and locked."""

    @abstractmethod
    def below(self, path: str) -> "Destination":
        """A destination within this one, with sets of its own."""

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
        """Raises `FileNotFoundError` if there is no such set, and `OutputError` if it is half published."""

    @abstractmethod
    def unfinished(self) -> list[str]:
        """The names of the sets that are half published."""

    @abstractmethod
    def writing(self, name: str) -> AbstractContextManager[None]:
        """Hold a set's lock, and complete what a killed run left of its publishing if that needs no new build."""

    @abstractmethod
    def publish(
        self, staged: Path, manifest: Manifest, check_stop: Callable[[], object], *, force: bool
    ) -> list[str]:
        """Replace a set with a staged and validated one. Returns the old files that were removed.

        With `force`, no old file is trusted to be the same as a new one.
        """

    @abstractmethod
    def find_faults(self, manifest: Manifest, map: Map) -> list[str]:
        """What is wrong with a set, by reading all of it."""

    @abstractmethod
    def is_intact(self, manifest: Manifest, map: Map) -> bool:
        """Whether a set matches its manifest. Files that are untouched since the last check are not read."""

    @abstractmethod
    def on_disk(self, files: dict[str, FileRecord], purpose: str, map: Map) -> AbstractContextManager[Path]:
        """A local folder that holds these published files. One run at a time may use it for a `purpose`."""

    def place(self, file: str) -> str:
        """A file's name in messages."""
        return f"{str(self).rstrip('/')}/{file}"

    def locked(self, name: str) -> AbstractContextManager[None]:
        return locked(self.folder / STATE_FOLDER, name)

    def names(self) -> list[str]:
        """Of its sets, whole or half published."""
        manifests = (file for file in self.files() if file.endswith(SUFFIX) and not file.startswith("."))
        return sorted({*(file.removesuffix(SUFFIX) for file in manifests), *self.unfinished()})

    def published(self, name: str) -> Manifest | None:
        """None if there is no such set, or if it is damaged or half published."""
        with suppress(FileNotFoundError, NotADirectoryError, OutputError):
            return self.read_manifest(name)
        return None

    def write_manifest(self, manifest: Manifest) -> None:
        """Hold the set's lock."""
        self.write(manifest.name + SUFFIX, manifest.model_dump_json(indent=1))

    def manifests(self, *, but: Collection[str] = ()) -> list[Manifest]:
        """Of its sets that can be read. The others are for `verify` to name."""
        found = []
        for name in self.names():
            with suppress(OutputError, OSError):
                found += [] if name in but else [self.read_manifest(name)]
        return found

    def mark_stale(self, manifest: Manifest, why: str | None) -> None:
        """Make `verify` fail on a set, until a run finds it current or replaces it."""
        if manifest.stale != why:
            with suppress(OutputError, OSError), self.locked(manifest.name):
                if self.published(manifest.name) == manifest:
                    self.write_manifest(manifest.model_copy(update={"stale": why}))

    def owner(self, token_file: str) -> Manifest | None:
        """The manifest of the set that has this token file, if the file is there."""
        if self.size(token_file) is None:
            return None
        return next((its for its in self.manifests() if token_file in its.files), None)

    def leftovers(self, manifest: Manifest) -> list[str]:
        """Files that a trainer would take for part of this set, but that are from some earlier one."""
        files = [f"{manifest.name}_val.bin", *(f"{side.stem}.idx" for side in manifest.sides.values())]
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
        """Each set's name and its faults, then the token files that no manifest lists."""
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
