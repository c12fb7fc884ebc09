"""Dataset cards: the `configs` in a README's YAML header say which files are training data.

The rules are those of the `datasets` library.
"""

import posixpath
import re
import shlex
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from corpusmill.errors import DataError
from corpusmill.sources import names
from corpusmill.sources.locations import Storage, within
from corpusmill.sources.splits import find_splits, is_validation_name, split_kind

TEXT_EXPORT_TAG = "corpusmill-text-export"  # In the card of our own export, whose folders are sources.
CARD_NAMES = (".huggingface.yaml", "README.md")  # The first overrides the second.
_HEADER = re.compile(r"\s*---\r?\n(.*?)\n---[ \t]*(\r?\n|$)", re.DOTALL)
_WILDCARD = re.compile(r"[*?[]")


class _Split(BaseModel):
    split: str
    path: str | list[str]


class _CardConfig(BaseModel):
    config_name: str
    data_files: str | list[str] | list[_Split] = ""
    data_dir: str = ""
    default: bool = False


class Card(NamedTuple):
    place: str  # For messages.
    folder: str  # Within the source.
    configs: list[_CardConfig]


class Choice(NamedTuple):
    """What a card makes of the files that are present. Paths are those within the source."""

    train: set[str]
    held_out: set[str]
    validation: set[str]  # Those of the held-out files that are in no test split.
    named: set[str]  # By any config.
    note: str
    missing: list[str]  # The patterns of the training data that match no file.
    wanted: set[str]  # All files that those patterns match, data or not.


def read_card(storage: Storage, folder: str, present: Collection[str]) -> Card | None:
    """The card in this folder, if it has one that declares configs."""
    for path in (within(folder, name) for name in CARD_NAMES if name in present):
        header = storage.read(path).decode("utf-8-sig", errors="replace")
        if path.endswith(".md"):
            header = found[1] if (found := _HEADER.match(header)) else ""
        # Old cards list bare names under `configs`, and say nothing of files.
        may_declare = re.search(r"configs\W*:", header) and re.search("config_name|data_files", header)
        if may_declare and (configs := _parse(header, storage.place(path))):
            return Card(storage.place(path), folder, configs)
    return None


def choose(
    card: Card, paths: Sequence[str], all_paths: Sequence[str], is_excluded: Callable[[str], bool]
) -> Choice | None:
    """The default config's training files, or None if the card names none of the data files in `paths`.

    A download is often of one config only, so a config counts only if some of its files are present.
    `all_paths` are all that --include could match, and both lists are sorted.
    """
    files = {config.config_name: _files_by_split(card, config, paths) for config in card.configs}
    named = {path for splits in files.values() for found in splits.values() for path in found}
    present = [
        config
        for config in card.configs
        if not all(is_excluded(path) for found in files[config.config_name].values() for path in found)
    ]
    if not present:
        return None
    train = {config.config_name: _training_files(files[config.config_name]) for config in present}
    defaults = [config for config in present if config.default or config.config_name == "default"]
    config, *alternatives = defaults or present
    if any(train[other.config_name] != train[config.config_name] for other in alternatives):
        raise _ambiguous_config(card, [config, *alternatives], files, all_paths)

    splits, chosen = files[config.config_name], train[config.config_name]
    read = _training_splits(splits)
    held_out_splits = [split for split in splits if split_kind(split) == "held out"]
    held_out = {path for split in held_out_splits for path in splits[split]} - chosen
    tests = {path for split in held_out_splits if not is_validation_name(split) for path in splits[split]}
    note = (
        f"By the dataset card {card.place}, config {config.config_name}, split {names.some_of(read)} is read."
    )
    if others := files.keys() - {config.config_name}:
        note += f" Its other configs are not: {names.some_of(others)}."
    patterns = _patterns(card, config)
    wanted = [pattern for split in {"train", *read} for pattern in patterns.get(split, [])]
    matched = {pattern: set(_matches(card, pattern, all_paths)) for pattern in wanted}
    missing = [pattern for pattern, found in matched.items() if not found]
    return Choice(chosen, held_out, held_out - tests, named, note, missing, set().union(*matched.values()))


def _parse(header: str, place: str) -> list[_CardConfig]:
    import yaml

    try:
        # The base loader keeps every value a string, so that the config `no` stays Norwegian.
        content = yaml.load(header, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        configs = content.get("configs") if isinstance(content, dict) else None
        if not isinstance(configs, list):
            configs = [configs]
        return [_CardConfig.model_validate(config) for config in configs if isinstance(config, dict)]
    except yaml.YAMLError as error:
        raise _unreadable(place, " ".join(str(error).split())) from None
    except ValidationError as error:
        raise _unreadable(place, f"{error.errors()[0]['loc'][0]} is missing or has the wrong form") from None


def _unreadable(place: str, cause: str) -> DataError:
    return DataError(
        f"{place}: the dataset card's configs cannot be read ({cause}). "
        "Mend the card, or name the files to read with --include."
    )


def _patterns(card: Card, config: _CardConfig) -> dict[str, list[str]]:
    """Each split's patterns, from the source's root. Without a split's name, they are those of train."""
    patterns: dict[str, list[str]] = {}
    declared = config.data_files or "**"
    for item in [declared] if isinstance(declared, str) else declared:
        split, paths = ("train", item) if isinstance(item, str) else (item.split, item.path)
        for path in [paths] if isinstance(paths, str) else paths:
            inner = posixpath.normpath(posixpath.join(config.data_dir, path))
            patterns.setdefault(split, []).append(within(card.folder, inner))
    return patterns


def _matches(card: Card, pattern: str, paths: Sequence[str]) -> Iterator[str]:
    """The paths that a pattern matches. `*` stays within a name, and `**` crosses folders."""
    from fsspec.utils import glob_translate

    wildcard = _WILDCARD.search(pattern, len(card.folder))
    start = pattern[: wildcard.start()] if wildcard else pattern
    try:
        glob = re.compile(glob_translate(pattern[len(card.folder) :]))
    except ValueError as error:
        raise _unreadable(card.place, f"{pattern}: {error}") from None
    # Cards have up to thousands of configs, so only the paths that start as the pattern does are tried.
    for path in paths[bisect_left(paths, start) : bisect_left(paths, start + "\U0010ffff")]:
        if glob.match(path, len(card.folder)):
            yield path


def _files_by_split(card: Card, config: _CardConfig, paths: Sequence[str]) -> dict[str, set[str]]:
    """The config's splits that have files."""
    splits = {
        split: {path for pattern in patterns for path in _matches(card, pattern, paths)}
        for split, patterns in _patterns(card, config).items()
    }
    if not config.data_files:
        held_out, ambiguous, validation = find_splits(splits["train"])
        held_out |= ambiguous  # The library takes a split's word anywhere in a name for that split.
        splits = {
            "train": splits["train"] - held_out,
            "validation": validation,
            "test": held_out - validation,
        }
    return {split: found for split, found in splits.items() if found}


def _training_splits(splits: Collection[str]) -> list[str]:
    """`train`; or else splits like `train_sft`; or else those not held out, such as languages; or else all."""
    if "train" in splits:
        return ["train"]
    with_role = {role: [split for split in splits if split_kind(split) == role] for role in ("train", None)}
    return with_role["train"] or with_role[None] or list(splits)


def _training_files(splits: dict[str, set[str]]) -> set[str]:
    return {path for split in _training_splits(splits) for path in splits[split]}


def _ambiguous_config(
    card: Card, configs: list[_CardConfig], files: dict[str, dict[str, set[str]]], all_paths: Sequence[str]
) -> DataError:
    offers = []
    for config in configs[:3]:
        splits, patterns = files[config.config_name], _patterns(card, config)
        globs = [glob for split in _training_splits(splits) for glob in patterns[split]]
        offers.append(f"for {config.config_name}, {_flags(globs, _training_files(splits), all_paths)}")
    return DataError(
        f"{card.place}: the dataset card has several configs and no single default "
        f"({names.some_of((config.config_name for config in configs), 12)}). "
        f"Name the files of the one to read: {'; '.join(offers)}"
    )


def _flags(globs: list[str], wanted: set[str], all_paths: Sequence[str]) -> str:
    """Flags that choose just the wanted files. Our globs match more than a card's, so some may need excluding."""
    included = names.matcher(globs)
    if not all(map(included, wanted)):  # The card's folder has a wildcard in its name.
        globs = sorted(wanted)
        included = names.matcher(globs)
    needed = {folder for path in wanted for folder in names.folders_above(path)}
    needed |= {name for path in wanted for name in path.split("/")}
    extra = set()
    for path in all_paths:
        if path not in wanted and included(path):
            extra.add(next((folder for folder in names.folders_above(path) if folder not in needed), path))
    flags = [("--include", glob) for glob in globs] + [("--exclude", path) for path in sorted(extra)]
    return " ".join(shlex.join(flag) for flag in flags)
