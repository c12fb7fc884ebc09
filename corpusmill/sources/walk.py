"""Walking a source's folder, and recognising the layouts that other programs write.

- `save_to_disk` of the datasets library lists its files in state.json, and its splits in dataset_dict.json.
- In the Hugging Face cache, `datasets--org--name/snapshots/COMMIT/` has links to the files in `blobs/`.
- Delta Lake and Iceberg tables keep the files of deleted and replaced rows. A table is read as plain
  Parquet only if its log shows that every file in its folder is live and whole.
- corpusmill's own output is never data.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from corpusmill.errors import DataError
from corpusmill.sources import names
from corpusmill.sources.cards import CARD_NAMES
from corpusmill.sources.locations import Storage, location_parts, parent, within
from corpusmill.sources.splits import is_validation_name, split_kind
from corpusmill.sources.types import Entry, InputFile

HELD_OUT = "a test or validation split; --include reads it"
_TOOL_FOLDERS = (".git", ".cache", ".ipynb_checkpoints", ".corpusmill", ".trash")
_OUR_SUFFIXES = (".manifest.json", ".index.parquet", ".dropped.parquet")
_TOKENIZER_FOLDER = re.compile(r"tokenizer-[0-9a-f]{12}")
_CACHE_PART = "part of the Hugging Face cache"
_REPOSITORY = re.compile(r"(datasets|models|spaces|kernels)--.+")
_IN_A_REPOSITORY = ("snapshots", "refs", "blobs")
_BESIDE_REPOSITORIES = ("blobs", "version.txt", "version_diffusers_cache.txt", "CACHEDIR.TAG")
_BESIDE_HUB = ("xet", "assets", "modules", "accelerate", "token", "stored_tokens")  # In HF_HOME.
_DELTA_COMMIT = re.compile(r"\d{20}\.json")
_ICEBERG_VERSION = re.compile(r"(?:v(\d+)|(\d+)-[\w-]+)(?:\.gz)?\.metadata\.json(?:\.gz)?")


@dataclass(slots=True)
class Candidate:
    """A file, or a folder that is not entered."""

    path: str  # A folder's ends with a slash.
    entry: Entry
    excluded_because: str | None
    include_can_override: bool = True
    shard: int | None = None  # Its place in a saved dataset.
    archive: str | None = None  # The path of the archive that it lies in.
    fault: str | None = None  # Why it cannot be read, if it is an archive.

    @property
    def file(self) -> InputFile:
        return InputFile(self.path, self.entry.size, self.entry.version, self.entry.stamp)


@dataclass
class Walk:
    storage: Storage
    ignore: set[Path]
    loose: bool  # Enter no folder: they are other sources.
    enter_all: bool  # Enter folders that a rule leaves out, since --include may want their files.
    every_split: bool
    with_validation: bool  # Enter the validation splits of a saved `DatasetDict`.
    is_excluded: Callable[[str], bool]  # By --exclude. Such an archive is not opened.
    archive: str | None = None  # The one that it is in.
    # What the walk has met so far, outermost first, by folder.
    card_names: dict[str, list[str]] = field(default_factory=dict)
    table_logs: dict[str, str] = field(default_factory=dict)
    saved_validation: list[str] = field(default_factory=list)  # The folders so entered, with a final slash.

    def folder(self, folder: str, ancestors: list[Path]) -> Iterator[Candidate]:
        """Everything below a folder. `ancestors` has the real paths of it and of the folders that led to it."""
        entries = {entry.name: entry for entry in self.storage.entries(folder)}
        if cards := [name for name in CARD_NAMES if name in entries and entries[name].kind == "file"]:
            self.card_names[folder] = cards
        never_read = self._never_read(
            folder, entries, is_output=bool(ancestors) and ancestors[-1] in self.ignore
        )
        shards = saved_shards(self.storage, folder, entries)
        other_splits = {} if self.every_split else self._other_saved_splits(folder, entries)
        for number, name in enumerate(shards or []):
            entry = entries.pop(name, Entry(name, "broken link"))
            yield Candidate(within(folder, name), entry, None, shard=number)
        for name, entry in entries.items():
            path = within(folder, name)
            if name in never_read:
                yield _left_out(path, entry, never_read[name])
            elif entry.kind == "folder":
                yield from self._subfolder(path, entry, ancestors, other_splits.get(name))
            elif entry.kind == "special file":
                yield _left_out(path, entry, names.DOUBLE_SLASH if "/" in name else names.SPECIAL_FILE)
            elif shards is not None:
                is_state = name == "state.json" or names.may_be_metadata(name)
                why = names.DESCRIPTION if is_state else names.why_not_data(name)
                yield _left_out(path, entry, why or names.NOT_IN_STATE)
            elif entry.kind == "broken link" and not names.suffix(name):
                yield _left_out(path, entry, names.why_not_data(name) or names.BROKEN_LINK)
            elif (why := names.why_not_data(name, entry.size)) is None and names.is_archive(name):
                yield from self.members(path, entry)
            else:
                yield Candidate(path, entry, why)

    def members(self, path: str, entry: Entry) -> list[Candidate]:
        """What an archive holds. One that cannot be listed stands for itself, and fails unless a rule leaves it out."""
        if entry.kind != "file" or self.is_excluded(path):
            return [Candidate(path, entry, None)]
        if self.archive:
            fault = (
                f"{self.storage.place(path)}: an archive within another is not read. Unpack the outer one, or leave "
                "this one out with --exclude."
            )
            return [Candidate(path, entry, None, fault=fault)]
        try:
            found = list(replace(self, loose=False, archive=path).folder(path, []))
        except DataError as error:
            return [Candidate(path, entry, None, fault=str(error))]
        for item in found:
            item.archive = path
        return found

    def _never_read(self, folder: str, entries: dict[str, Entry], *, is_output: bool) -> dict[str, str]:
        """The names in a folder that not even --include reads, each with the reason."""
        ours = own_output_files(self.storage, folder, entries, is_output=is_output)
        reasons = hub_cache_files(self.storage, folder, entries)
        if log := table_log_folder(self.storage, folder, entries):
            self.table_logs[folder] = log
            reasons[log] = "a table's log"
        reasons |= dict.fromkeys(
            ignored_files(self.storage, folder, entries.values(), self.ignore), "a benchmark"
        )
        return reasons | dict.fromkeys(ours, "written by corpusmill")

    def _subfolder(
        self, path: str, entry: Entry, ancestors: list[Path], why: str | None
    ) -> Iterator[Candidate]:
        real = self.storage.real_path(path)
        if names.is_hidden(entry.name):
            why = names.HIDDEN if self._hides_data(path, entry.name) else "a hidden or tool folder"
        if self.storage.identity(path) in self.ignore:
            yield _left_out(path, entry, "the output, the cache or a benchmark")
        elif why and (self.loose or not self.enter_all):
            yield _left_out(path, entry, why)
        elif self.loose:
            return
        elif real and entry.is_link and any(above.is_relative_to(real) for above in ancestors):
            yield _left_out(path, entry, f"a link that makes a loop, back to {real}")
        else:
            yield from self.folder(path, [*ancestors, real] if real else [])

    def _hides_data(self, path: str, name: str) -> bool:
        """Whether a hidden folder has data files directly in it. Tools keep settings as JSON and Markdown."""
        if name.startswith(".") and not name.lower().startswith(_TOOL_FOLDERS):
            with suppress(OSError):
                suffixes = {names.suffix(entry.name) for entry in self.storage.entries(path)}
                return not suffixes.isdisjoint(names.FORMATS.keys() - {"json", "md", "html", "htm"})
        return False

    def _other_saved_splits(self, folder: str, entries: dict[str, Entry]) -> dict[str, str]:
        """The folders beside `train` in a saved `DatasetDict`, each with the reason for leaving it out."""
        splits = _saved_splits(self.storage, folder, entries)
        if "train" not in splits:
            return {}
        if "train" not in entries:
            raise DataError(
                f"{self.storage.place(folder)}: the train split that dataset_dict.json lists is missing. "
                "Save or download the dataset again."
            )
        entered = [name for name in splits if self.with_validation and is_validation_name(name)]
        self.saved_validation += [f"{within(folder, name)}/" for name in entered]
        return {
            name: HELD_OUT if split_kind(name) == "held out" else names.OTHER_SAVED_SPLIT
            for name in splits
            if name != "train" and name not in entered
        }


def _left_out(path: str, entry: Entry, why: str) -> Candidate:
    return Candidate(f"{path}/" if entry.kind == "folder" else path, entry, why, include_can_override=False)


def ignored_files(storage: Storage, folder: str, entries: Iterable[Entry], ignore: set[Path]) -> list[str]:
    """The names of a folder's files that are in `ignore`. Most need no look at the disk."""
    ignored_names = {path.name for path in ignore}
    suspects = (
        entry for entry in entries if entry.kind == "file" and (entry.is_link or entry.name in ignored_names)
    )
    return [entry.name for entry in suspects if storage.identity(within(folder, entry.name)) in ignore]


def tokenizer_folder(fingerprint: str) -> str:
    """Where in an output the copy of a tokenizer lies."""
    return f"tokenizer-{fingerprint[:12]}"


def saved_shards(storage: Storage, folder: str, names: Collection[str]) -> list[str] | None:
    """The files of the dataset saved in this folder, in order, or None if it holds none."""
    if "state.json" not in names:
        return None
    path = within(folder, "state.json")
    try:
        return [str(shard["filename"]) for shard in _read_json(storage, path)["_data_files"]]
    except (KeyError, TypeError):
        if any(name.endswith(".arrow") for name in names):
            raise DataError(
                f"{storage.place(path)}: it is damaged and does not list the dataset's files. "
                "Save or download the dataset again."
            ) from None
        return None


def _saved_splits(storage: Storage, folder: str, names: Collection[str]) -> list[str]:
    """The splits of the `DatasetDict` saved in this folder, if it holds one."""
    if "dataset_dict.json" not in names:
        return []
    return [str(name) for name in _read_json(storage, within(folder, "dataset_dict.json")).get("splits", [])]


def own_output_files(storage: Storage, folder: str, names: Collection[str], *, is_output: bool) -> set[str]:
    """The names in this folder that corpusmill wrote."""
    ours: set[str] = set()
    for name in names:
        if name.endswith(".manifest.json"):
            manifest = _read_json(storage, within(folder, name))
            if "format_version" in manifest and isinstance(manifest.get("files"), dict):
                ours.update([name], (path.partition("/")[0] for path in manifest["files"]))
    if ours or is_output:
        ours.update(["summary.json", "report.html", "DATACARD.md"])
        ours.update(name for name in names if name.endswith(_OUR_SUFFIXES))
        ours.update(filter(_TOKENIZER_FOLDER.fullmatch, names))
    return ours


def _read_json(storage: Storage, path: str) -> dict[str, Any]:
    """A small file's JSON object, or an empty one if it holds none."""
    try:
        content = json.loads(storage.read(path))
    except (ValueError, FileNotFoundError, IsADirectoryError):
        return {}
    return content if isinstance(content, dict) else {}


def hub_dataset_name(folder_name: str) -> str | None:
    """`org_name` for the cache folder `datasets--org--name`."""
    kind, *repository = folder_name.split("--")
    return "_".join(repository) if kind == "datasets" and repository else None


def _is_repository(storage: Storage, path: str = "") -> bool:
    """Whether this is the cache's folder for one dataset, model or the like."""
    name = "".join(location_parts(storage.place(path))[-1:])
    return bool(_REPOSITORY.fullmatch(name)) and any(
        storage.entry(within(path, part)) for part in _IN_A_REPOSITORY
    )


def is_hf_home(storage: Storage, folder: str, present: Collection[str]) -> bool:
    """Whether the folder is HF_HOME, in which the cache is named `hub`."""
    hub = within(folder, "hub")
    if "hub" not in present or (entry := storage.entry(hub)) is None or entry.kind != "folder":
        return False
    return any(_is_repository(storage, within(hub, entry.name)) for entry in storage.entries(hub))


def current_snapshot(storage: Storage, folder: str) -> str | None:
    """The path, from a repository's folder, of the snapshot that `main` names, or else of its only one."""
    if storage.entry(within(folder, "snapshots")) is None:
        return None
    found = [entry.name for entry in storage.entries(within(folder, "snapshots")) if entry.kind == "folder"]
    if len(found) > 1 and storage.entry(within(folder, "refs/main")):
        main = storage.read(within(folder, "refs/main")).decode(errors="replace").strip()
        found = [name for name in found if name == main]
    return f"snapshots/{found[0]}" if len(found) == 1 else None


def hub_cache_files(storage: Storage, folder: str, present: Collection[str]) -> dict[str, str]:
    """The names in a folder that belong to a cache and lead to no current snapshot, each with the reason."""
    *_, parent, name = ["", "", *location_parts(storage.place(folder))]
    if _REPOSITORY.fullmatch(name) and _is_repository(storage, folder):
        return {item: _CACHE_PART for item in present if item != "snapshots" or not hub_dataset_name(name)}
    if hub_dataset_name(parent) and name == "snapshots" and folder and present:
        if (current := current_snapshot(storage, folder.rpartition("/")[0])) is None:
            raise DataError(
                f"{storage.place(folder)}: refs/main does not say which snapshot is current. "
                "Give the folder of one snapshot as the input."
            )
        return {item: "an older snapshot" for item in present if f"snapshots/{item}" != current}
    if is_hf_home(storage, folder, present):
        return dict.fromkeys(_BESIDE_HUB, _CACHE_PART) | {"datasets": names.PREPARED_BY_DATASETS}
    repositories = [
        item for item in present if _REPOSITORY.match(item) and _is_repository(storage, within(folder, item))
    ]
    others = [item for item in repositories if not hub_dataset_name(item)]
    return dict.fromkeys([*others, *_BESIDE_REPOSITORIES], _CACHE_PART) if repositories else {}


def table_log_folder(storage: Storage, folder: str, present: Collection[str]) -> str | None:
    """The name of the folder that holds the log, if this folder is a table."""
    if "_delta_log" in present:
        return "_delta_log"
    return "metadata" if "metadata" in present and _newest_iceberg_version(storage, folder) else None


def refuse_deleted_rows(storage: Storage, folder: str, log: str) -> None:
    if log == "_delta_log":
        kind, live = "a Delta Lake", _live_delta_files(storage, within(folder, log))
        reader = "deltalake's DeltaTable(path).to_pyarrow_dataset()"
    else:
        kind, live = "an Iceberg", _live_iceberg_files(storage, folder)
        reader = "pyiceberg's table.scan().to_arrow_batch_reader()"
    if live is None or live != _count_parquet_files(storage, folder):
        raise DataError(
            f"{storage.place(folder)}: this is {kind} table, and its files may hold rows that were deleted or "
            f"replaced. Write its current rows to another folder as Parquet, from {reader} or Spark, and read that."
        )


def refuse_part_of_table(location: str) -> None:
    """Refuse a partition (`year=2020`) or the `data` folder of a table that would be refused whole."""
    while any(name == "data" or "=" in name for name in location_parts(location)[-1:]):
        location = parent(location)
        storage = Storage(location)
        with suppress(OSError):  # The user may have no access above the source.
            present = [name for name in ("_delta_log", "metadata") if storage.entry(name)]
            if log := table_log_folder(storage, "", present):
                refuse_deleted_rows(storage, "", log)


def _live_delta_files(storage: Storage, log: str) -> int | None:
    """How many files were added, or None unless the log is complete and removes nothing."""
    commits = [entry.name for entry in storage.entries(log) if _DELTA_COMMIT.fullmatch(entry.name)]
    if commits != [f"{version:020}.json" for version in range(len(commits))]:
        return None
    added = 0
    for commit in commits:
        try:
            actions = [json.loads(line) for line in storage.read(within(log, commit)).splitlines() if line]
            if any("remove" in action or action.get("add", {}).get("deletionVector") for action in actions):
                return None
        except (ValueError, TypeError, AttributeError):
            return None
        added += sum("add" in action for action in actions)
    return added


def _live_iceberg_files(storage: Storage, folder: str) -> int | None:
    """How many data files the current snapshot has, or None unless it is known to have no delete files."""
    table = _read_json(storage, within(folder, f"metadata/{_newest_iceberg_version(storage, folder)}"))
    with suppress(KeyError, TypeError, ValueError):
        summaries = {snapshot["snapshot-id"]: snapshot["summary"] for snapshot in table["snapshots"]}
        summary = summaries[table["current-snapshot-id"]]
        return None if int(summary["total-delete-files"]) else int(summary["total-data-files"])
    return None


def _newest_iceberg_version(storage: Storage, folder: str) -> str | None:
    path = within(folder, "metadata")
    if (entry := storage.entry(path)) is None or entry.kind != "folder":
        return None
    found = (_ICEBERG_VERSION.fullmatch(entry.name) for entry in storage.entries(path))
    return max(((int(match[1] or match[2]), match[0]) for match in found if match), default=(0, None))[1]


def _count_parquet_files(storage: Storage, folder: str) -> int:
    return sum(
        _count_parquet_files(storage, within(folder, entry.name))
        if entry.kind == "folder" and not entry.is_link
        else names.suffix(entry.name) == "parquet"
        for entry in storage.entries(folder)
        if not names.is_hidden(entry.name)
    )
