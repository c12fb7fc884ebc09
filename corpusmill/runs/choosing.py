"""Which sources a run builds, and what their outputs are called."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from corpusmill.errors import DataError, SettingsError
from corpusmill.settings.model import Settings, SplitOptions
from corpusmill.sources.find import find_sources
from corpusmill.sources.listing import list_files
from corpusmill.sources.locations import absolute
from corpusmill.sources.names import BESIDE_SOURCES, may_be_metadata, warn_of_left_out
from corpusmill.sources.types import Source
from corpusmill.store.destinations import Destination
from corpusmill.store.manifest import SUFFIX
from corpusmill.text import storable


def composed(name: str) -> str:
    """macOS stores Hangul names decomposed, and keyboards type them composed."""
    return unicodedata.normalize("NFC", name)


def output_name(source: str, settings: Settings) -> str:
    if settings.train_file:
        return Path(settings.train_file).stem.removesuffix("_train")
    return settings.name.replace("{source}", re.sub(r"^\.|[\s/\\\x00-\x1f\x7f-\x9f]", "_", storable(source)))


def refuse_shared_names(sources: Iterable[str], settings: Settings) -> None:
    """Names that differ only in case are the same on the file systems that outputs get copied to."""
    taken: dict[str, str] = {}
    for source in sorted(sources):
        name = output_name(source, settings)
        if (other := taken.setdefault(composed(name).casefold(), source)) != source:
            raise SettingsError(
                f"The sources {other!r} and {source!r} would both be written as {name!r}. "
                "Rename or skip one, or keep {source} in --name."
            )


def token_files(name: str, settings: Settings, options: SplitOptions) -> dict[str, str]:
    train, val = f"{name}_train.bin", f"{name}_val.bin"
    if settings.train_file:
        train, path = settings.train_file, Path(settings.train_file)
        val = train.replace("train", "val") if "train" in path.stem else f"{path.stem}_val{path.suffix}"
    has_validation = options.val_fraction or options.split == "given"
    return {"train": train, "val": val} if has_validation else {"train": train}


Ignored = tuple[Path, ...]


@dataclass(frozen=True)
class ChosenSources:
    """All by their composed names."""

    wanted: dict[str, Source]  # The sources that are not skipped, by name.
    chosen: set[str]  # Those of them that this run writes.
    tables: dict[str, str]  # The spelling of each table's name in the settings.
    present: set[str]  # The labels of all sources, also those that are skipped.
    warnings: list[str]


def choose_sources(settings: Settings, output: Destination, ignore: Ignored) -> ChosenSources:
    found = find_sources(settings.input, single=settings.single, ignore=ignore, options=settings)
    if twins := [name for name, count in Counter(composed(s.name) for s in found).items() if count > 1]:
        raise SettingsError(
            f"Two sources are named {twins[0]!r}, as when files lie in the input beside a folder of its own name. "
            "Move or rename one, or pass --single to read them as one source."
        )
    sources = _with_tables({composed(source.name): source for source in found}, settings, output, ignore)
    tables, only = {composed(name): name for name in settings.sources}, set(map(composed, settings.only))
    for flag, names in (("--only", only), ("--prefer", set(map(composed, settings.prefer)))):
        if unknown := names - sources.keys():
            raise SettingsError(
                f"{flag} {min(unknown)}: there is no such source. Use one of: {_list(sources)}."
            )
    wanted = {
        key
        for key, source in sources.items()
        if (key in only or key not in tables or not settings.sources[tables[key]].skip)
        and (settings.loose_files or not source.loose)
    }
    chosen = wanted & only if only else wanted
    if not chosen:
        raise SettingsError(
            "No source is left to build: the input has no folders, or all of them are skipped."
        )
    # Sources that another `--only` would write to this folder must have other names too.
    is_named_by_source = "{source}" in settings.name and not settings.train_file
    named = wanted if is_named_by_source or settings.dedup_scope == "corpus" else chosen
    refuse_shared_names((sources[key].name for key in named), settings)
    return ChosenSources(
        {key: sources[key] for key in sorted(wanted)},
        chosen,
        tables,
        {storable(source.name) for source in sources.values()},
        _unread_beside(found, settings, ignore) + _needless_skips(sources, chosen, settings, output),
    )


def _with_tables(
    sources: dict[str, Source], settings: Settings, output: Destination, ignore: Ignored
) -> dict[str, Source]:
    """A table whose source is missing is a mistake, unless it was built before: then the source has gone."""
    for name, table in settings.sources.items():
        was_built = output.size(output_name(name, settings) + SUFFIX) is not None
        if table.path is not None:
            location = absolute(table.path)  # If it has gone, it fails by itself and the others go on.
            with suppress(*[SettingsError] * (was_built or table.skip)):
                location = find_sources(table.path, single=True, ignore=ignore)[0].location
            sources[composed(name)] = Source(name, location)
        elif composed(name) not in sources and not table.skip and not was_built:
            raise SettingsError(
                f"[sources.{name}] names no source. Give it a path, or use one of: {_list(sources)}."
            )
    return sources


def _needless_skips(
    sources: dict[str, Source], chosen: set[str], settings: Settings, output: Destination
) -> list[str]:
    """A skip that names no source may be a slip of the keys, by which another is built after all.

    Raises `SettingsError` if it looks like one.
    """
    warnings = []
    for name, table in settings.sources.items():
        if table.skip and composed(name) not in sources and not output.published(output_name(name, settings)):
            (nearest,) = difflib.get_close_matches(composed(name), sources, n=1, cutoff=0)
            warning = (
                f"[sources.{name}] skips nothing, since there is no such source. The nearest is {nearest}."
            )
            is_new = nearest in chosen and not output.published(output_name(sources[nearest].name, settings))
            if is_new and nearest not in map(composed, settings.sources) and _is_misspelt(name, nearest):
                raise SettingsError(storable(f"{warning} Mend the name, or remove the table."))
            warnings.append(storable(warning))
    return warnings


def _is_misspelt(name: str, source: str) -> bool:
    """Names that differ only in digits are siblings, such as the dumps of two years."""
    one, other = (re.sub(r"\d", "", composed(each)) for each in (name, source))
    return one != other and difflib.SequenceMatcher(None, one.lower(), other.lower()).ratio() >= 0.75


def _list(sources: dict[str, Source]) -> str:
    return ", ".join(sorted(sources)[:20]) + (", ..." if len(sources) > 20 else "")


def _unread_beside(found: list[Source], settings: Settings, ignore: Ignored) -> list[str]:
    """A warning of files that lie directly in a folder of sources, and belong to none."""
    root = absolute(settings.input)
    if settings.single or any(s.location == root and (settings.loose_files or not s.loose) for s in found):
        return []
    try:
        listing = list_files(Source("", root, loose=True), settings, ignore=ignore)
    except (DataError, OSError):
        return []
    unread = [file.path for file in listing.files if not (may_be_metadata(file.path) and file.size < 1 << 16)]
    warnings = warn_of_left_out([*((path, BESIDE_SOURCES) for path in unread), *listing.left_out])
    return [storable(f"directly in the input: {warning}") for warning in warnings]
