"""Which files of a source are read, in which order, and why the others are not."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from corpusmill.errors import DataError
from corpusmill.settings.model import ReadOptions
from corpusmill.sources import conventions, names
from corpusmill.sources.conventions import within
from corpusmill.sources.locations import Entry, Storage, absolute, location_parts
from corpusmill.sources.types import InputFile, Listing, Source


class _Found(NamedTuple):
    path: str  # A folder's ends with a slash.
    entry: Entry
    why: str | None  # The rule that leaves it out,
    final: bool = False  # and whether that holds against --include.
    shard: int | None = None  # Its place in a saved dataset.


def list_files(source: Source, options: ReadOptions, *, ignore: Sequence[Path]) -> Listing:
    """List a source from names and sizes alone. Folders in `ignore` are not entered."""
    location = absolute(source.location)
    storage = Storage(location)
    root = storage.entry()
    if root is None:
        raise DataError(f"{storage.place()}: it does not exist, or is a broken link. Check the path.")
    if root.kind == "file":
        file = InputFile(location_parts(location)[-1], root.size, root.version, root.stamp)
        return Listing(source, [file], [], is_file=True)
    real = storage.real_path()
    if real and real in Path(location).parents:
        raise DataError(f"{storage.place()}: this link makes a loop, back to {real}. Remove it.")

    ignored = {Path(os.path.realpath(path)) for path in ignore}
    walk = _Walk(storage, ignored, loose=source.loose, enter_all=bool(options.include))
    found = list(walk.folder("", [real] if real else []))
    found = _chosen_by_globs(found if options.include else _chosen_by_neighbours(found), options)
    kept = sorted((item for item in found if item.why is None), key=_reading_order)
    for item in kept:
        if item.entry.kind == "broken link":
            raise DataError(
                f"{storage.place(item.path)}: the file is missing, or is a link that is broken or makes a "
                "loop. Restore it, or leave it out with --exclude."
            )
    files = [InputFile(item.path, item.entry.size, item.entry.version, item.entry.stamp) for item in kept]
    left_out = sorted((item.path, item.why) for item in found if item.why)
    return Listing(source, files, left_out, warnings=names.warn_of_left_out(left_out))


class _Walk(NamedTuple):
    storage: Storage
    ignore: set[Path]
    loose: bool
    enter_all: bool  # Enter folders that a rule leaves out, since --include may want their files.

    def folder(self, folder: str, trail: list[Path]) -> Iterator[_Found]:
        """Everything below a folder. `trail` has the real paths of it and of the folders that led to it."""
        entries = {entry.name: entry for entry in self.storage.entries(folder)}
        is_output = bool(trail) and trail[-1] in self.ignore
        ours = conventions.our_outputs(self.storage, folder, entries, is_output=is_output)
        shards = conventions.saved_shards(self.storage, folder, entries)
        unwanted = self._unwanted_folders(folder, entries)
        for number, name in enumerate(shards or []):
            entry = entries.pop(name, Entry(name, "broken link"))
            yield _Found(within(folder, name), entry, None, shard=number)
        for name, entry in entries.items():
            path = within(folder, name)
            if name in ours:
                yield _Found(path, entry, "written by corpusmill", final=True)
            elif entry.kind == "folder":
                yield from self._subfolder(path, entry, trail, unwanted.get(name))
            elif entry.kind == "special file":
                yield _Found(path, entry, "not a regular file", final=True)
            elif shards is not None:
                why = "a description, not data" if name == "state.json" else names.why_not_data(name)
                yield _Found(path, entry, why or "not listed in state.json", final=True)
            elif entry.kind == "broken link" and not names.suffix(name):
                yield _Found(path, entry, "a link that is broken or makes a loop", final=True)
            else:
                yield _Found(path, entry, names.why_not_data(name))

    def _subfolder(self, path: str, entry: Entry, trail: list[Path], why: str | None) -> Iterator[_Found]:
        real = self.storage.real_path(path)
        why = "a hidden or tool folder" if names.is_hidden(entry.name) else why
        if real in self.ignore:
            yield _Found(f"{path}/", entry, "the output or cache folder", final=True)
        elif why and (self.loose or not self.enter_all):
            yield _Found(f"{path}/", entry, why, final=True)
        elif self.loose:
            return
        elif real and entry.is_link and any(above.is_relative_to(real) for above in trail):
            yield _Found(f"{path}/", entry, f"a link that makes a loop, back to {real}", final=True)
        else:
            yield from self.folder(path, [*trail, real] if real else [])

    def _unwanted_folders(self, folder: str, entries: dict[str, Entry]) -> dict[str, str]:
        """The subfolders that the layout of a `DatasetDict` or a Hugging Face cache leaves out."""
        splits = conventions.saved_splits(self.storage, folder, entries)
        if "train" in splits:
            if "train" not in entries:
                raise DataError(
                    f"{self.storage.place(folder)}: the train split that dataset_dict.json lists is missing. "
                    "Save or download the dataset again."
                )
            return {name: "a split beside train; --include reads it" for name in splits if name != "train"}
        *_, parent, name = ["", "", *location_parts(self.storage.place(folder))]
        if conventions.cached_name(name) and "snapshots" in entries:
            return {name: "part of the Hugging Face cache" for name in entries if name != "snapshots"}
        if conventions.cached_name(parent) and name == "snapshots" and folder:
            current = conventions.current_snapshot(self.storage, folder.rpartition("/")[0])
            if current is None:
                raise DataError(
                    f"{self.storage.place(folder)}: refs/main does not say which snapshot is current. "
                    "Give the folder of one snapshot as the input."
                )
            return {name: "an older snapshot" for name in entries if f"snapshots/{name}" != current}
        return {}


def _chosen_by_neighbours(found: list[_Found]) -> list[_Found]:
    """Leave out held-out splits beside train, and Markdown or files without a suffix beside plainer data."""
    data = [item.path for item in found if item.why is None]
    has_train = any(names.split_of(path) == "train" for path in data)
    suffixes = {names.suffix(path) for path in data if not names.may_be_metadata(path)} - {""}
    has_records = any(names.FORMATS.get(suffix) != "text" for suffix in suffixes)

    def judged(item: _Found) -> _Found:
        if item.why:
            return item
        if has_train and names.split_of(item.path) == "held out":
            return item._replace(why="a test or validation split beside train; --include reads it")
        if has_records and names.suffix(item.path) == "md":
            return item._replace(why="a description, not data")
        if suffixes and not names.suffix(item.path) and not names.is_compressed(item.path):
            return item._replace(why=names.NO_SUFFIX)
        return item

    return [judged(item) for item in found]


def _chosen_by_globs(found: list[_Found], options: ReadOptions) -> list[_Found]:
    included, excluded = names.matcher(options.include), names.matcher(options.exclude)

    def judged(item: _Found) -> _Found:
        if options.include and not item.final:
            item = item._replace(why=None if included(item.path) else "not matched by --include")
        return item._replace(why="matched by --exclude") if not item.final and excluded(item.path) else item

    return [judged(item) for item in found]


def _reading_order(item: _Found) -> tuple[bool, list[str]]:
    parts = item.path.split("/")
    if item.shard is not None:
        parts[-1] = f"{item.shard:09}"
    return names.suffix(item.path) == "json", parts
