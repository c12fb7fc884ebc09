"""The part cache: a folder for each output name, which runs with other outputs and tokenizers may share.

Each user of a folder keeps a claim there, a list of the keys of its parts. Parts go when nobody claims them.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from corpusmill.store.checksums import fingerprint
from corpusmill.store.publish import locked

# Nothing else is ever deleted: the cache may be a folder that the user keeps other things in.
_OUR_NAME = re.compile(r"[0-9a-f]{32}\.(.+\.)?(part|list|draft|beacon|claim)")


@dataclass(frozen=True)
class PartCache:
    """One user's view of the parts of one output name. Hold the cache's lock on that name."""

    folder: Path
    user: str  # 32 hexadecimal digits.

    def claim(self, keys: Collection[str]) -> None:
        """Add to this user's claim, before the parts are made."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._claim.open("a") as file:
            file.writelines(f"\n{key}" for key in keys)

    def keep_only(self, parts: Collection[Path]) -> None:
        """Give up all of this user's parts but these, and delete what nobody claims."""
        keys = {_key(path) for path in parts}
        self._claim.unlink(missing_ok=True)
        files = _our_files(self.folder)
        claims = [path for path in files if path.suffix == ".claim"]
        others = {key for path in claims for key in path.read_text(errors="replace").split()}
        keep = {*parts, *claims, *(self.folder / f"{key}.list" for key in keys)}
        for path in files:
            if path not in keep and (_key(path) not in others or path.suffix in (".draft", ".beacon")):
                path.unlink(missing_ok=True)
        if keys:
            self.claim(keys)
        with suppress(OSError):
            self.folder.rmdir()

    @property
    def _claim(self) -> Path:
        return self.folder / f"{self.user}.claim"


def write_chunk_list(folder: Path, key: str, names: list[str]) -> None:
    """Note the names of all the parts of a span that has several."""
    (folder / f"{key}.list").write_text(" ".join([*names, fingerprint(names)]))


def read_chunk_list(folder: Path, key: str) -> list[str]:
    """Empty if the list is absent or damaged."""
    try:
        *names, check = (folder / f"{key}.list").read_text().split()
    except (FileNotFoundError, ValueError):
        return []
    return names if check == fingerprint(names) else []


def parts_folder(cache: Path, name: str) -> Path:
    return cache / "parts" / name


def cached_names(cache: Path) -> list[str]:
    return sorted(folder.name for folder in (cache / "parts").glob("*") if _our_files(folder))


def remove_parts(cache: Path, name: str) -> int:
    """Delete everyone's parts of one output name, unless a run is using them. Returns the bytes freed."""
    folder, freed = parts_folder(cache, name), 0
    with locked(cache, name):
        for path in _our_files(folder):
            freed += path.stat().st_size
            path.unlink()
        with suppress(OSError):
            folder.rmdir()
    return freed


def _key(path: Path) -> str:
    return path.name.partition(".")[0]


def _our_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if _OUR_NAME.fullmatch(path.name)]
