"""Which sources an input holds."""

import os
from collections.abc import Sequence
from pathlib import Path

from corpusmill.errors import DataError, SettingsError
from corpusmill.settings.model import ReadOptions
from corpusmill.sources import cards, names
from corpusmill.sources.listing import list_files
from corpusmill.sources.locations import Storage, absolute, child, location_parts, parent
from corpusmill.sources.types import Entry, Source
from corpusmill.sources.unread import UnreadFiles
from corpusmill.sources.walk import (
    current_snapshot,
    hub_cache_files,
    hub_dataset_name,
    ignored_files,
    is_hf_home,
    own_output_files,
    refuse_deleted_rows,
    saved_shards,
    table_log_folder,
)

_SPLIT_FOLDERS = {"train", "test", "validation", "valid", "val", "dev", "eval"}
_DOWNLOAD_MARKS = {"README.md", ".cache", ".gitattributes"}


def find_sources(
    input: str, *, single: bool, ignore: Sequence[Path], options: ReadOptions | None = None
) -> list[Source]:
    """The input's sources, by name. The paths in `ignore`, such as the output, are skipped.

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
    if above[-1:] == ["snapshots"] and len(above) > 1 and (dataset := hub_dataset_name(above[-2])):
        return [Source(dataset, location)]
    if name in ("snapshots", "blobs") and above and hub_dataset_name(above[-1]):
        return [_folder_source(above[-1], parent(location))]
    if single or hub_dataset_name(name):
        return [_folder_source(name, location)]

    entries = storage.entries(kinds_only=True)
    present = {entry.name for entry in entries}
    ours = own_output_files(storage, "", present, is_output=storage.real_path() in ignore)
    cached = hub_cache_files(storage, "", present)
    ours.update(ignored_files(storage, "", entries, ignore))
    entries = [entry for entry in entries if entry.name not in ours and entry.name not in cached]
    folders = [entry.name for entry in entries if _is_source_folder(storage, entry, ignore)]
    if _is_one_dataset(storage, entries, folders):
        return [Source(name, location)]
    found = [_folder_source(folder, child(location, folder)) for folder in folders]
    if is_hf_home(storage, "", folders):
        hub = child(location, "hub")
        found = [source for source in found if source.location != hub]
        found += _sources(Storage(hub), hub, False, ignore, options)
    if _has_loose_data(entries, options, alone=not folders):
        found.append(Source(name, location, loose=True))
    elif found and _has_stray_data(
        stray := Source(name, location, loose=True, stray=True), entries, options, ignore
    ):
        found.append(stray)
    if not found:
        reasons = cached | {entry.name: names.why_not_data(entry.name) or "" for entry in entries}
        left_out = [f"{name} ({why})" for name, why in reasons.items() if why and name in present]
        raise SettingsError(
            f"{storage.place()}: there are no data files or folders here"
            + (f", only {names.some_of(left_out)}" if left_out else "")
            + ". Give a folder of Parquet, Arrow, JSON, CSV or text files."
        )
    return found


def _has_stray_data(source: Source, entries: list[Entry], options: ReadOptions, ignore: set[Path]) -> bool:
    """Whether archives beside the sources hold data, or unread files there hold a significant part of the input."""
    try:
        return bool(list_files(source, options, ignore=list(ignore)).files)
    except DataError as error:
        return isinstance(error, UnreadFiles) or any(names.is_archive(entry.name) for entry in entries)


def _folder_source(name: str, location: str) -> Source:
    cached = hub_dataset_name(name)
    snapshot = current_snapshot(Storage(location), "") if cached else None
    return Source(cached or name, child(location, snapshot) if snapshot else location)


def _is_source_folder(storage: Storage, entry: Entry, ignore: set[Path]) -> bool:
    if entry.kind == "file" or names.is_hidden(entry.name):
        return False
    if entry.kind == "broken link":  # Perhaps to a disk that is not mounted: let it fail by name.
        return not names.suffix(entry.name) and not names.why_not_data(entry.name)
    return entry.kind == "folder" and not _holds_only_ignored(storage, entry.name, ignore)


def _holds_only_ignored(storage: Storage, path: str, ignore: set[Path]) -> bool:
    real = storage.identity(path)
    if real in ignore:
        return True
    if not any(real in ignored.parents for ignored in ignore):
        return False
    inner = [entry for entry in storage.entries(path) if not names.is_hidden(entry.name)]
    files = ignored_files(storage, path, inner, ignore)
    return all(
        entry.name in files
        or (
            entry.kind == "folder"
            and not entry.is_link
            and _holds_only_ignored(storage, f"{path}/{entry.name}", ignore)
        )
        or names.why_not_data(entry.name) == names.DESCRIPTION
        for entry in inner
    )


def _is_one_dataset(storage: Storage, entries: list[Entry], folders: list[str]) -> bool:
    """Whether the folder is a saved dataset, a folder of splits, a Hugging Face download or an Iceberg table."""
    present = {entry.name for entry in entries}
    try:
        if "README.md" in present and f"\n- {cards.TEXT_EXPORT_TAG}".encode() in storage.read("README.md"):
            return False
        if "dataset_dict.json" in present or saved_shards(storage, "", present) is not None:
            return True
        if cards.read_card(storage, "", [entry.name for entry in entries if entry.kind == "file"]):
            return True
        if log := table_log_folder(storage, "", present):
            refuse_deleted_rows(storage, "", log)
            if log in folders:
                return True
    except DataError:
        return True  # It fails by name when its files are listed.
    lower = {folder.lower() for folder in folders}
    if "train" in lower and (len(lower) == 1 or len(lower & _SPLIT_FOLDERS) > 1):
        return True
    if folders == ["data"]:
        return bool(present & _DOWNLOAD_MARKS)
    return "data" in folders and storage.entry(".cache/huggingface") is not None


def _has_loose_data(entries: list[Entry], options: ReadOptions, *, alone: bool) -> bool:
    """Whether the files directly in the input make a source. Beside folders, they must plainly be data."""
    included = names.matcher(options.include)
    for entry in entries:
        name, why = entry.name, names.why_not_data(entry.name)
        if entry.kind not in ("file", "broken link"):
            is_data = alone and "/" in name  # An object store's key with `//`, which the listing explains.
        elif alone:
            has_format = options.format and why == names.UNKNOWN_FORMAT and names.may_have_any_format(name)
            is_data = bool(why in (None, names.HTML) or has_format or included(name))
        elif included(name):
            is_data = why in (None, names.UNKNOWN_FORMAT, names.HTML) and not (
                names.may_be_metadata(name) or names.is_archive(name)
            )
        else:
            has_suffix = names.suffix(name) not in ("", "md") or names.is_compressed(name)
            is_data = not why and has_suffix and not (names.may_be_metadata(name) or names.is_archive(name))
        if is_data:
            return True
    return False
