"""The Hugging Face cache: `datasets--org--name/snapshots/COMMIT/` has links to the files in `blobs/`."""

import re
from collections.abc import Collection

from corpusmill.errors import DataError
from corpusmill.sources import names
from corpusmill.sources.conventions import within
from corpusmill.sources.locations import Storage, location_parts

_PART = "part of the Hugging Face cache"
_REPOSITORY = re.compile(r"(datasets|models|spaces|kernels)--.+")
_IN_A_REPOSITORY = ("snapshots", "refs", "blobs")
_BESIDE_REPOSITORIES = ("blobs", "version.txt", "version_diffusers_cache.txt", "CACHEDIR.TAG")
_BESIDE_HUB = ("xet", "assets", "modules", "accelerate", "token", "stored_tokens")  # In HF_HOME.


def cached_name(folder_name: str) -> str | None:
    """`org_name` for the cache folder `datasets--org--name`."""
    kind, *repository = folder_name.split("--")
    return "_".join(repository) if kind == "datasets" and repository else None


def is_repository(storage: Storage, path: str = "") -> bool:
    """Whether this is the cache's folder for one data set, model or the like."""
    name = "".join(location_parts(storage.place(path))[-1:])
    return bool(_REPOSITORY.fullmatch(name)) and any(
        storage.entry(within(path, part)) for part in _IN_A_REPOSITORY
    )


def holds_hub(storage: Storage, folder: str, present: Collection[str]) -> bool:
    """Whether the folder is HF_HOME, in which the cache is named `hub`."""
    hub = within(folder, "hub")
    if "hub" not in present or (entry := storage.entry(hub)) is None or entry.kind != "folder":
        return False
    return any(is_repository(storage, within(hub, entry.name)) for entry in storage.entries(hub))


def current_snapshot(storage: Storage, folder: str) -> str | None:
    """The path, from a repository's folder, of the snapshot that `main` names, or else of its only one."""
    if storage.entry(within(folder, "snapshots")) is None:
        return None
    found = [entry.name for entry in storage.entries(within(folder, "snapshots")) if entry.kind == "folder"]
    if len(found) > 1 and storage.entry(within(folder, "refs/main")):
        main = storage.read(within(folder, "refs/main")).decode(errors="replace").strip()
        found = [name for name in found if name == main]
    return f"snapshots/{found[0]}" if len(found) == 1 else None


def cache_parts(storage: Storage, folder: str, present: Collection[str]) -> dict[str, str]:
    """The names in a folder that belong to a cache and lead to no current snapshot, each with the reason."""
    *_, parent, name = ["", "", *location_parts(storage.place(folder))]
    if _REPOSITORY.fullmatch(name) and is_repository(storage, folder):
        return {item: _PART for item in present if item != "snapshots" or not cached_name(name)}
    if cached_name(parent) and name == "snapshots" and folder and present:
        if (current := current_snapshot(storage, folder.rpartition("/")[0])) is None:
            raise DataError(
                f"{storage.place(folder)}: refs/main does not say which snapshot is current. "
                "Give the folder of one snapshot as the input."
            )
        return {item: "an older snapshot" for item in present if f"snapshots/{item}" != current}
    if holds_hub(storage, folder, present):
        return dict.fromkeys(_BESIDE_HUB, _PART) | {"datasets": names.PREPARED_BY_DATASETS}
    repositories = [
        item for item in present if _REPOSITORY.match(item) and is_repository(storage, within(folder, item))
    ]
    others = [item for item in repositories if not cached_name(item)]
    return dict.fromkeys([*others, *_BESIDE_REPOSITORIES], _PART) if repositories else {}
