"""Everything that lies below a source's folder, with what its name and its folder's layout say of it."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from corpusmill.errors import DataError
from corpusmill.sources import conventions, hub_cache, names, table_logs
from corpusmill.sources.cards import CARD_NAMES
from corpusmill.sources.conventions import within
from corpusmill.sources.locations import Storage
from corpusmill.sources.splits import names_validation, role_of
from corpusmill.sources.types import Entry, InputFile

HELD_OUT = "a test or validation split; --include reads it"
_TOOL_FOLDERS = (".git", ".cache", ".ipynb_checkpoints", ".corpusmill", ".trash")


@dataclass(slots=True)
class Candidate:
    """A file, or a folder that is not entered."""

    path: str  # A folder's ends with a slash.
    entry: Entry
    excluded_because: str | None
    include_can_override: bool = True
    shard: int | None = None  # Its place in a saved dataset.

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
    # What the walk has met so far, outermost first, by folder.
    card_names: dict[str, list[str]] = field(default_factory=dict)
    table_logs: dict[str, str] = field(default_factory=dict)
    saved_validation: list[str] = field(default_factory=list)  # The folders so entered, with a final slash.

    def folder(self, folder: str, trail: list[Path]) -> Iterator[Candidate]:
        """Everything below a folder. `trail` has the real paths of it and of the folders that led to it."""
        entries = {entry.name: entry for entry in self.storage.entries(folder)}
        if cards := [name for name in CARD_NAMES if name in entries and entries[name].kind == "file"]:
            self.card_names[folder] = cards
        never_read = self._never_read(folder, entries, is_output=bool(trail) and trail[-1] in self.ignore)
        shards = conventions.saved_shards(self.storage, folder, entries)
        other_splits = {} if self.every_split else self._other_saved_splits(folder, entries)
        for number, name in enumerate(shards or []):
            entry = entries.pop(name, Entry(name, "broken link"))
            yield Candidate(within(folder, name), entry, None, shard=number)
        for name, entry in entries.items():
            path = within(folder, name)
            if name in never_read:
                yield _left_out(path, entry, never_read[name])
            elif entry.kind == "folder":
                yield from self._subfolder(path, entry, trail, other_splits.get(name))
            elif entry.kind == "special file":
                yield _left_out(path, entry, names.DOUBLE_SLASH if "/" in name else names.SPECIAL_FILE)
            elif shards is not None:
                is_state = name == "state.json" or names.may_be_metadata(name)
                why = names.DESCRIPTION if is_state else names.why_not_data(name)
                yield _left_out(path, entry, why or names.NOT_IN_STATE)
            elif entry.kind == "broken link" and not names.suffix(name):
                yield _left_out(path, entry, names.why_not_data(name) or names.BROKEN_LINK)
            else:
                yield Candidate(path, entry, names.why_not_data(name, entry.size))

    def _never_read(self, folder: str, entries: dict[str, Entry], *, is_output: bool) -> dict[str, str]:
        """The names in a folder that not even --include reads, each with the reason."""
        ours = conventions.our_outputs(self.storage, folder, entries, is_output=is_output)
        reasons = hub_cache.cache_parts(self.storage, folder, entries)
        if log := table_logs.log_folder(self.storage, folder, entries):
            self.table_logs[folder] = log
            reasons[log] = "a table's log"
        reasons |= dict.fromkeys(
            ignored_files(self.storage, folder, entries.values(), self.ignore), "a benchmark"
        )
        return reasons | dict.fromkeys(ours, "written by corpusmill")

    def _subfolder(self, path: str, entry: Entry, trail: list[Path], why: str | None) -> Iterator[Candidate]:
        real = self.storage.real_path(path)
        if names.is_hidden(entry.name):
            why = names.HIDDEN if self._hides_data(path, entry.name) else "a hidden or tool folder"
        if self.storage.identity(path) in self.ignore:
            yield _left_out(path, entry, "the output, the cache or a benchmark")
        elif why and (self.loose or not self.enter_all):
            yield _left_out(path, entry, why)
        elif self.loose:
            return
        elif real and entry.is_link and any(above.is_relative_to(real) for above in trail):
            yield _left_out(path, entry, f"a link that makes a loop, back to {real}")
        else:
            yield from self.folder(path, [*trail, real] if real else [])

    def _hides_data(self, path: str, name: str) -> bool:
        """Whether a hidden folder has data files directly in it. Tools keep settings as JSON and Markdown."""
        if name.startswith(".") and not name.lower().startswith(_TOOL_FOLDERS):
            with suppress(OSError):
                suffixes = {names.suffix(entry.name) for entry in self.storage.entries(path)}
                return not suffixes.isdisjoint(names.FORMATS.keys() - {"json", "md"})
        return False

    def _other_saved_splits(self, folder: str, entries: dict[str, Entry]) -> dict[str, str]:
        """The folders beside `train` in a saved `DatasetDict`, each with the reason for leaving it out."""
        splits = conventions.saved_splits(self.storage, folder, entries)
        if "train" not in splits:
            return {}
        if "train" not in entries:
            raise DataError(
                f"{self.storage.place(folder)}: the train split that dataset_dict.json lists is missing. "
                "Save or download the dataset again."
            )
        entered = [name for name in splits if self.with_validation and names_validation(name)]
        self.saved_validation += [f"{within(folder, name)}/" for name in entered]
        return {
            name: HELD_OUT if role_of(name) == "held out" else names.OTHER_SAVED_SPLIT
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
