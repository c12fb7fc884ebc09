"""Which sources an input holds."""

import os
from collections.abc import Sequence
from pathlib import Path

from corpusmill.errors import DataError, SettingsError
from corpusmill.settings.model import ReadOptions
from corpusmill.sources import conventions, names
from corpusmill.sources.locations import Entry, Storage, absolute, child, location_parts
from corpusmill.sources.types import Source

_SPLIT_FOLDERS = {"train", "test", "validation", "valid", "val", "dev", "eval"}
_DOWNLOAD_MARKS = {"README.md", ".cache", ".gitattributes"}


def find_sources(
    input: str, *, single: bool, ignore: Sequence[Path], options: ReadOptions | None = None
) -> list[Source]:
    """The input's sources, by name. The folders in `ignore`, such as the output, are none.

    With `options`, a file directly in the input makes a source also if only they make it data.
    """
    location = absolute(input)
    storage = Storage(location)
    try:
        ignored = {Path(os.path.realpath(path)) for path in ignore}
        found = _sources(storage, location, single, ignored, options or ReadOptions())
    except OSError as error:
        raise SettingsError(
            f"{storage.place()}: the input cannot be read ({error.strerror or error}). "
            "Check its address and your access to it."
        ) from None
    if not found:
        raise SettingsError(
            f"{storage.place()}: there are no data files or folders here. "
            "Give a folder of Parquet, Arrow, JSON, CSV or text files."
        )
    return sorted(found, key=lambda source: source.name)


def _sources(
    storage: Storage, location: str, single: bool, ignore: set[Path], options: ReadOptions
) -> list[Source]:
    root = storage.entry()
    if root is None:
        raise SettingsError(f"{storage.place()}: the input does not exist. Check the path.")
    *above, name = location_parts(location) or ["root"]
    if root.kind == "special file":
        raise SettingsError(f"{storage.place()}: a pipe or device cannot be read twice. Save it as a file.")
    if root.kind == "file":
        return [Source(names.stem(name).lstrip(".") or "data", location)]
    if above[-1:] == ["snapshots"] and len(above) > 1 and (cached := conventions.cached_name(above[-2])):
        return [Source(cached, location)]
    if single or conventions.cached_name(name):
        return [_folder_source(name, location)]

    entries = storage.entries()
    present = {entry.name for entry in entries}
    ours = conventions.our_outputs(storage, "", present, is_output=storage.real_path() in ignore)
    entries = [entry for entry in entries if entry.name not in ours and not names.is_hidden(entry.name)]
    folders = [entry.name for entry in entries if _is_source_folder(storage, entry, ignore)]
    if _is_one_dataset(storage, present, folders):
        return [Source(name, location)]
    found = [_folder_source(folder, child(location, folder)) for folder in folders]
    included = names.matcher(options.include)
    if any(
        _is_loose_data(entry, alone=not folders) or (entry.kind == "file" and included(entry.name))
        for entry in entries
    ):
        found.append(Source(name, location, loose=True))
    return found


def _folder_source(name: str, location: str) -> Source:
    cached = conventions.cached_name(name)
    snapshot = conventions.current_snapshot(Storage(location), "") if cached else None
    return Source(cached or name, child(location, snapshot) if snapshot else location)


def _is_source_folder(storage: Storage, entry: Entry, ignore: set[Path]) -> bool:
    if entry.kind == "broken link":  # Perhaps to a disk that is not mounted: let it fail by name.
        return not names.suffix(entry.name) and not names.why_not_data(entry.name)
    if entry.kind != "folder" or _holds_only_ignored(storage, entry.name, ignore):
        return False
    is_model = entry.name.startswith(("models--", "spaces--"))
    return not (is_model and storage.entry(f"{entry.name}/snapshots"))


def _holds_only_ignored(storage: Storage, path: str, ignore: set[Path]) -> bool:
    real = storage.real_path(path)
    if real in ignore:
        return True
    if not any(real in ignored.parents for ignored in ignore):
        return False
    inner = [entry for entry in storage.entries(path) if not names.is_hidden(entry.name)]
    return all(
        not entry.is_link and _holds_only_ignored(storage, f"{path}/{entry.name}", ignore) for entry in inner
    )


def _is_one_dataset(storage: Storage, present: set[str], folders: list[str]) -> bool:
    """Whether the folder is a saved dataset, a folder of splits or a Hugging Face download."""
    try:
        if "dataset_dict.json" in present or conventions.saved_shards(storage, "", present) is not None:
            return True
    except DataError:
        return True  # A damaged one, which fails when its files are listed.
    lower = {folder.lower() for folder in folders}
    if "train" in lower and (len(lower) == 1 or len(lower & _SPLIT_FOLDERS) > 1):
        return True
    if folders == ["data"]:
        return bool(present & _DOWNLOAD_MARKS)
    return "data" in folders and storage.entry(".cache/huggingface") is not None


def _is_loose_data(entry: Entry, *, alone: bool) -> bool:
    if entry.kind not in ("file", "broken link") or names.why_not_data(entry.name):
        return False
    has_suffix = names.suffix(entry.name) not in ("", "md") or names.is_compressed(entry.name)
    return alone or bool(has_suffix and not names.may_be_metadata(entry.name))
