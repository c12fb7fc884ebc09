"""From settings to a job for each source. Whatever is wrong with the settings is found here."""

import glob
import os
import re
import time
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from corpusmill.encoders import Encoder, load_encoder
from corpusmill.errors import SettingsError, require
from corpusmill.readers.sources import find_sources
from corpusmill.readers.types import Source
from corpusmill.settings.model import Settings, SourceOptions
from corpusmill.store.exports import check_exports
from corpusmill.store.publish import STATE_FOLDER
from corpusmill.tasks.scripts import script_ranges
from corpusmill.text import storable


@dataclass(frozen=True)
class Specials:
    """The ids to write before a document, after it, and as padding. None where none is written."""

    bos: int | None
    eos: int | None
    pad: int | None

    @property
    def per_document(self) -> int:
        return (self.bos is not None) + (self.eos is not None)


@dataclass(frozen=True)
class Job:
    """One source, and all that is needed to build it."""

    source: Source
    name: str  # Of its output.
    token_files: dict[str, str]  # By side.
    options: SourceOptions
    settings: Settings
    specials: Specials
    output: Path
    cache: Path
    ignore: tuple[Path, ...]  # Our own folders, should they lie inside the input.

    @property
    def label(self) -> str:
        return storable(self.source.name)


@dataclass(frozen=True)
class Agenda:
    jobs: list[Job]
    encoder: Encoder
    output: Path
    present: set[str]  # The labels of all sources, also those that this run leaves alone.
    warnings: list[str]


def plan_jobs(settings: Settings, encoder: Encoder | None = None) -> Agenda:
    """Check the settings against the world and list the work. Writes nothing."""
    pattern = str(settings.output.expanduser().absolute())
    output = Path(pattern.replace("{date}", time.strftime("%Y-%m-%d")))
    cache = settings.cache_dir.expanduser().absolute() if settings.cache_dir else output / STATE_FOLDER
    earlier = glob.glob(glob.escape(pattern).replace("{date}", "????-??-??"))  # noqa: PTH207 - absolute
    ignore = tuple(dict.fromkeys([output, cache, *map(Path, earlier)]))
    _check_folder(output, "--output")
    _check_folder(cache, "--cache-dir")
    sources = _find_sources(settings, ignore)
    chosen = _choose(sources, settings)
    names = _name_outputs(_rivals(sources, chosen, settings), settings)
    if settings.dask:
        require("distributed", extra="dask", purpose="--dask")
    encoder = encoder or load_encoder(settings.tokenizer)
    specials = _specials(settings, encoder)
    check_exports(
        settings.export, dtype=encoder.info.dtype.name, pack=settings.pack, train_file=settings.train_file
    )
    jobs = []
    for source in chosen:
        options = settings._options_for(_table_name(source, settings))
        for script in options.keep_script:
            script_ranges(script)
        name = names[source.name]
        jobs.append(
            Job(
                source, name, _token_files(name, settings), options, settings, specials, output, cache, ignore
            )
        )
    warnings = [
        f"The data files directly in {storable(source.name)} were not read. Move them into a folder of their own."
        for source in sources
        if source.loose and not settings.loose_files
    ]
    return Agenda(jobs, encoder, output, {storable(source.name) for source in sources}, warnings)


def _check_folder(folder: Path, flag: str) -> None:
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise SettingsError(f"{nearest} is not a folder, so nothing can be written in it. Change {flag}.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise SettingsError(f"{nearest} is not writable. Change its permissions, or choose another {flag}.")


def _composed(name: str) -> str:
    """macOS stores Hangul names decomposed, and keyboards type them composed."""
    return unicodedata.normalize("NFC", name)


def _table_name(source: Source, settings: Settings) -> str | None:
    return next((name for name in settings.sources if _composed(name) == _composed(source.name)), None)


def _find_sources(settings: Settings, ignore: tuple[Path, ...]) -> list[Source]:
    found = find_sources(settings.input, single=settings.single, ignore=ignore)
    sources = {_composed(s.name) if _table_name(s, settings) else s.name: s for s in found}
    if len(sources) < len(found):
        twin = Counter(source.name for source in found).most_common(1)[0][0]
        raise SettingsError(
            f"Two sources are named {twin!r}, as when files lie in the input beside a folder of its own name. "
            "Move or rename one, or pass --single to read them as one source."
        )
    for name, table in settings.sources.items():
        if table.path is not None:
            sources[_composed(name)] = Source(
                name, find_sources(table.path, single=True, ignore=ignore)[0].location
            )
        elif _composed(name) not in sources and not table.skip:
            raise SettingsError(
                f"[sources.{name}] names no source. Give it a path, or use one of: {_list(found)}."
            )
    return sorted(sources.values(), key=lambda source: source.name)


def _list(sources: list[Source]) -> str:
    return ", ".join(source.name for source in sources[:20]) + (", ..." if len(sources) > 20 else "")


def _choose(sources: list[Source], settings: Settings) -> list[Source]:
    only = {_composed(name) for name in settings.only}
    if unknown := only - {_composed(source.name) for source in sources}:
        raise SettingsError(f"--only {min(unknown)}: there is no such source. Use one of: {_list(sources)}.")
    skipped = {_composed(name) for name, table in settings.sources.items() if table.skip} - only
    chosen = [
        source
        for source in sources
        if (_composed(source.name) in only or not only)
        and _composed(source.name) not in skipped
        and (settings.loose_files or not source.loose)
    ]
    if not chosen:
        raise SettingsError(
            "No source is left to build: the input has no folders, or all of them are skipped."
        )
    return chosen


def _rivals(sources: list[Source], chosen: list[Source], settings: Settings) -> list[Source]:
    """The sources whose names must differ: also those that another `--only` would write to the same folder."""
    if "{source}" not in settings.name or settings.train_file:
        return chosen
    return (
        list({*chosen, *_choose(sources, settings.model_copy(update={"only": []}))})
        if settings.only
        else chosen
    )


def _name_outputs(sources: list[Source], settings: Settings) -> dict[str, str]:
    names: dict[str, str] = {}
    taken: dict[str, str] = {}
    for source in sorted(sources, key=lambda source: source.name):
        safe = re.sub(r"^\.|[\s/\\\x00-\x1f\x7f-\x9f]", "_", storable(source.name))
        name = settings.name.replace("{source}", safe)
        if settings.train_file:
            name = Path(settings.train_file).stem.removesuffix("_train")
        other = taken.setdefault(_composed(name).casefold(), source.name)
        if other != source.name:
            raise SettingsError(
                f"The sources {other!r} and {source.name!r} would both be written as {name!r}. "
                "Rename or skip one, or keep {source} in --name."
            )
        names[source.name] = name
    return names


def _token_files(name: str, settings: Settings) -> dict[str, str]:
    train, val = f"{name}_train.bin", f"{name}_val.bin"
    if settings.train_file:
        train, path = settings.train_file, Path(settings.train_file)
        val = train.replace("train", "val") if "train" in path.stem else f"{path.stem}_val{path.suffix}"
    return {"train": train, "val": val} if settings.val_fraction else {"train": train}


def _specials(settings: Settings, encoder: Encoder) -> Specials:
    def resolve(kind: str, token: str | None, own: int | None, otherwise: str) -> int:
        found = own if token is None else encoder.token_id(token)
        if found is None:
            cause = f"has no {kind.upper()} id" if token is None else f"has no token {token!r}"
            raise SettingsError(f"{encoder.info.name} {cause}. Name one with --{kind}-token, or {otherwise}.")
        return found

    info = encoder.info
    bos = resolve("bos", settings.bos_token, info.bos_id, "leave out --bos") if settings.bos else None
    eos = resolve("eos", settings.eos_token, info.eos_id, "pass --no-eos") if settings.eos else None
    pad = None if settings.pack == "stream" else info.pad_id
    if settings.pack != "stream" and pad is None:
        pad = resolve("eos", settings.eos_token, info.eos_id, "use --pack stream, which needs no padding")
    return Specials(bos, eos, pad)
