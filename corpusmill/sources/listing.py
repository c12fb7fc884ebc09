"""Which files of a source are read, in which order, and why the others are not.

In order of precedence: --include and --exclude, what a dataset card or a saved dataset declares, and file names.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from corpusmill.errors import DataError, Diagnostic
from corpusmill.settings.model import ReadOptions, SplitOptions
from corpusmill.sources import cards, names, unread
from corpusmill.sources.locations import RemoteFiles, Storage, absolute, location_parts
from corpusmill.sources.splits import find_splits
from corpusmill.sources.types import InputFile, Listing, Source
from corpusmill.sources.walk import HELD_OUT, Candidate, Walk, refuse_deleted_rows, refuse_part_of_table


def list_files(
    source: Source, options: ReadOptions, *, ignore: Sequence[Path], every_split: bool = False
) -> Listing:
    """List a source without opening its data files. Files and folders in `ignore` are left out.

    With `every_split`, as for a benchmark, no split and no config is left out.
    Under `--split given`, the validation files are listed too. They come first, so that deduplication
    drops the duplicate in training and leaves validation as it was given.
    """
    is_given = isinstance(options, SplitOptions) and options.split == "given"
    location = absolute(source.location)
    storage = Storage(location)
    root = storage.entry()
    if root is None:
        raise DataError(f"{storage.place()}: it does not exist, or is a broken link. Check the path.")
    notes = []
    if pinned := RemoteFiles(location).pin():
        storage, notes = Storage(location, pinned=pinned), [f"It is read at one commit: {pinned}."]
        root = storage.entry() or root
    name = "".join(location_parts(location)[-1:])
    if is_file := root.kind == "file":
        storage = Storage(location, is_file=True, pinned=pinned)
    if is_file and not names.is_archive(name):
        files = [InputFile(name, root.size, root.version, root.stamp)]
        notes += _split_notes(options, frozenset()) + _unversioned_notes(files)
        return Listing(source, files, [], is_file=True, notes=notes, is_complete=True, pinned=pinned)
    real = storage.real_path()
    if real and real in Path(location).parents:
        raise DataError(f"{storage.place()}: this link makes a loop, back to {real}. Remove it.")
    refuse_part_of_table(location)

    ignored = {Path(os.path.realpath(path)) for path in ignore}
    walk = Walk(
        storage,
        ignored,
        loose=source.loose,
        enter_all=bool(options.include),
        every_split=every_split,
        with_validation=is_given,
        is_excluded=names.matcher(options.exclude, storage.root),
    )
    found = walk.members(name, root) if is_file else list(walk.folder("", [real] if real else []))
    rules = _Rules(found, options, storage.root, walk.is_excluded, notes)
    if options.include:
        rules.apply_include()
        declared = {item.path for item in rules.kept()}
    else:
        rules.apply_format()
        declared = set() if every_split else rules.apply_cards(storage, walk.card_names)
    rules.found = unread.without_unpacked(walk, rules.found)
    if not options.include:
        rules.apply_html()
        rules.apply_suffixes()
    if source.stray:
        for item in rules.kept():
            item.excluded_because = None if item.archive or item.fault else names.BESIDE_SOURCES
    suspects, ambiguous = (set(), set()) if every_split else rules.apply_split_names(declared)
    if is_given:
        rules.take_validation(tuple(walk.saved_validation))
    rules.apply_exclude()
    rules.prefer_warc()

    validation = frozenset(item.path for item in rules.kept() if is_given and item.path in rules.validation)
    kept = sorted(rules.kept(), key=lambda item: (item.path not in validation, _reading_order(item)))
    _refuse_unreadable(storage, kept, walk.table_logs)
    _refuse_ambiguous(storage, [item.path for item in kept], ambiguous - validation)
    unread.check_unread_files(walk, rules.found, rules.undeclared)
    files = [item.file for item in kept]
    left_out = sorted((item.path, item.excluded_because) for item in rules.found if item.excluded_because)
    rules.notes += _split_notes(options, validation) + _unversioned_notes(files)
    if held_out := [path for path, why in left_out if why == HELD_OUT]:
        rules.notes.append(
            f"Left out as test or validation data: {names.some_of(held_out)}. --include reads them."
        )
    warnings = rules.warnings + names.warn_of_left_out(left_out)
    if doubtful := suspects.intersection(file.path for file in files) - validation:
        cause = f"read, though named like test or validation data: {names.some_of(doubtful)}."
        warnings.append(Diagnostic("held_out_names", f"{cause} --exclude leaves them out."))
    warnings += names.warn_of_missing_shards(
        (file.path for file in files), (item.path for item in rules.found)
    )
    return Listing(
        source,
        files,
        left_out,
        is_file=is_file,
        notes=rules.notes,
        warnings=warnings,
        validation=validation,
        is_complete=True,
        pinned=pinned,
    )


@dataclass
class _Rules:
    """Each rule changes the candidates' `excluded_because`, and may add something to tell the user."""

    found: list[Candidate]
    options: ReadOptions
    root: str  # The source's location, with which a glob may start.
    is_excluded: Callable[[str], bool]
    notes: list[str]
    warnings: list[str] = field(default_factory=list)
    validation: set[str] = field(default_factory=set)  # The paths of the source's own validation split.
    undeclared: set[str] = field(default_factory=set)  # What lies below a card that does not train on it.

    def kept(self) -> list[Candidate]:
        return [item for item in self.found if item.excluded_because is None]

    def apply_include(self) -> None:
        included = names.matcher(self.options.include, self.root)
        for item in self.found:
            is_unknown = item.fault and not item.archive  # Any member of it may match.
            if item.include_can_override and not is_unknown:
                item.excluded_because = None if included(item.path) else names.NOT_INCLUDED

    def apply_exclude(self) -> None:
        for item in self.found:
            if self.is_excluded(item.path):
                item.excluded_because = "matched by --exclude"

    def apply_format(self) -> None:
        """With --format, unknown suffixes count where no file has a known one."""
        if not self.options.format or _data_suffixes(self.kept()) - {"md"}:
            return
        unknown = [
            item
            for item in self.found
            if item.excluded_because in (names.UNKNOWN_FORMAT, names.HTML)
            and item.include_can_override
            and names.may_have_any_format(item.path)
        ]
        for item in unknown:
            item.excluded_because = None
        if unknown:
            self.notes.append(f"Read because of --format: {names.some_of(item.path for item in unknown)}.")

    def apply_cards(self, storage: Storage, card_names: dict[str, list[str]]) -> set[str]:
        """Keep what dataset cards declare to be training data, and return those paths."""
        declared: set[str] = set()
        decided: tuple[str, ...] = ()
        for folder, present in card_names.items():
            prefix = f"{folder}/" if folder else ""
            if prefix.startswith(decided) or (card := cards.read_card(storage, folder, present)) is None:
                continue
            # A card outside an archive names the archive, and not its members.
            named = [
                (item.archive if item.archive and len(prefix) <= len(item.archive) else item.path, item)
                for item in self.found
                if item.path.startswith(prefix)
            ]
            below = {path for path, item in named if item.excluded_because is None and item.shard is None}
            all_paths = sorted({path for path, item in named if item.include_can_override})
            choice = cards.choose(card, sorted(below), all_paths, self.is_excluded)
            if choice is None:
                if below:
                    warning = f"{card.place} names none of the files that are here, so it is ignored."
                    self.warnings.append(Diagnostic("card_ignored", warning))
                continue
            decided += (prefix,)
            declared |= {item.path for path, item in named if path in choice.train}
            self.undeclared |= {item.path for path, item in named if path not in choice.wanted}
            self.validation |= {item.path for path, item in named if path in choice.validation}
            self.notes.append(choice.note)
            if choice.missing:
                cause = f"{card.place} names training data that is not here: {names.some_of(choice.missing)}."
                self.warnings.append(
                    Diagnostic("card_incomplete", f"{cause} The download may be incomplete.")
                )
            for path, item in named:
                if path in choice.train or item.excluded_because or item.shard is not None:
                    continue
                item.excluded_because = (
                    HELD_OUT if path in choice.held_out
                    else names.NOT_TRAIN_IN_CARD if path in choice.named
                    else names.NOT_IN_CARD
                )  # fmt: skip
        return declared

    def apply_html(self) -> None:
        """Read HTML that is alone or the larger part. A few pages describe the data, and `a.html` made `a.txt`."""
        pages = {
            item.path: item
            for item in self.found
            if item.excluded_because == names.HTML
            and item.include_can_override
            and item.path not in self.undeclared
        }
        if not pages:
            return
        others = {item.path: item.entry.size for item in self.kept() if not names.may_be_metadata(item.path)}
        if others:
            sizes = {path: item.entry.size for path, item in pages.items()}
            pages = {path: pages[path] for path in unread.real_part(sizes, others, every_split=True)}
            if sum(sizes[path] for path in pages) <= sum(others.values()):
                return
            self.notes.append("HTML files are read, since they are the larger part of the source.")
        for item in pages.values():
            item.excluded_because = None

    def prefer_warc(self) -> None:
        """Leave out `a.warc.wet.gz` beside `a.warc.gz`, also where they lie in `wet/` and `warc/`."""

        def crawl(path: str) -> tuple[str, ...]:
            steps = names.stem(path).lower().removesuffix(".warc").split("/")
            return tuple(step for step in steps if step not in ("warc", "wet"))

        alike = [item for item in self.kept() if ".w" in item.path.lower()]
        crawls = {crawl(item.path) for item in alike if names.suffix(item.path) == "warc"}
        for item in alike:
            if names.suffix(item.path) == "wet" and crawl(item.path) in crawls:
                item.excluded_because = names.BESIDE_WARC

    def apply_suffixes(self) -> None:
        """Leave out files without a suffix beside those with one, and Markdown beside a larger amount of tables."""
        suffixes = _data_suffixes(self.kept())
        for item in self.kept():
            if suffixes and not names.suffix(item.path) and not names.is_compressed(item.path):
                item.excluded_because = names.NO_SUFFIX
        formats = {
            self.options.format or names.FORMATS.get(suffix) for suffix in suffixes - {"md", "html", "htm"}
        }
        if "md" not in suffixes or formats <= {"text"}:
            return
        markdown = [item for item in self.kept() if names.suffix(item.path) == "md"]
        if 2 * sum(item.entry.size for item in markdown) > sum(item.entry.size for item in self.kept()):
            self.notes.append("Markdown files are read, since they are the larger part of the source.")
        else:
            for item in markdown:
                item.excluded_because = names.MARKDOWN

    def apply_split_names(self, declared: set[str]) -> tuple[set[str], set[str]]:
        """Leave out held-out splits, unless --include or a card declares them.

        Return all files that may be such, and those of them that nothing decides.
        """
        kept = self.kept()
        splits = find_splits(
            [item.path for item in kept], texts_are_documents=self.options.text_unit == "file"
        )
        for item in kept:
            if item.path in splits.held_out and item.path not in declared:
                item.excluded_because = HELD_OUT
        # A card may declare any name to be training data, but --include only says what is read.
        self.validation |= splits.validation if self.options.include else splits.validation - declared
        return splits.held_out | splits.ambiguous, splits.ambiguous - declared

    def take_validation(self, saved_folders: tuple[str, ...]) -> None:
        """Read the validation split after all. What a saved dataset says of a folder beats its name."""
        self.validation |= {item.path for item in self.found if item.path.startswith(saved_folders)}
        for item in self.found:
            if item.excluded_because == HELD_OUT and item.path in self.validation:
                item.excluded_because = None


def _split_notes(options: ReadOptions, validation: frozenset[str]) -> list[str]:
    if validation:
        return [f"Validation is the source's own split: {names.some_of(validation)}."]
    if not isinstance(options, SplitOptions) or options.split != "given":
        return []
    outcome = "it is split by hash" if options.val_fraction else "at --val-fraction 0 it gets no validation"
    return [f"It has no validation split of its own, so {outcome}."]


def _data_suffixes(items: list[Candidate]) -> set[str]:
    """The suffixes of known formats that these files have."""
    suffixes: set[str] = set()
    for item in items:
        if (suffix := names.suffix(item.path)) not in suffixes and not names.may_be_metadata(item.path):
            suffixes.add(suffix)
    return suffixes & names.FORMATS.keys()


def _reading_order(item: Candidate) -> tuple[bool, list[str]]:
    parts = item.path.split("/")
    if item.shard is not None:
        parts[-1] = f"{item.shard:09}"
    return names.suffix(item.path) == "json", parts


def _refuse_unreadable(storage: Storage, kept: list[Candidate], logs: dict[str, str]) -> None:
    for folder, log in logs.items():
        if not folder or any(item.path.startswith(f"{folder}/") for item in kept):
            refuse_deleted_rows(storage, folder, log)
    for item in kept:
        if item.fault:
            raise DataError(item.fault)
        if item.entry.kind == "broken link":
            raise DataError(
                f"{storage.place(item.path)}: the file is missing, or is a link that is broken or makes a "
                "loop. Restore it, or leave it out with --exclude."
            )


def _refuse_ambiguous(storage: Storage, paths: list[str], ambiguous: set[str]) -> None:
    if ambiguous := ambiguous.intersection(paths):
        raise DataError(
            f"{storage.place()}: by their names, these may be test or validation data: {names.some_of(ambiguous)}. "
            "To train on them, name all the files to read with --include. To leave them out, pass "
            f"{names.exclusion(storage.root, ambiguous, paths)}"
        )


def _unversioned_notes(files: list[InputFile]) -> list[str]:
    if not (paths := [file.path for file in files if not file.version]):
        return []
    return [f"The server gives neither an ETag nor a time for {names.some_of(paths)}, so every run reads it."]
