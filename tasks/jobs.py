"""From settings to a job for each source. Whatever is wrong with the settings is found here."""

import glob
import os
import time
from dataclasses import dataclass
from pathlib import Path

from corpusmill.encoders import Encoder, load_encoder
from corpusmill.errors import SettingsError, require
from corpusmill.exports import check_exports
from corpusmill.settings.model import Settings, SourceOptions
from corpusmill.sources.types import Source
from corpusmill.store.publish import STATE_FOLDER
from corpusmill.tasks.naming import output_name, token_files
from corpusmill.tasks.scripts import script_ranges
from corpusmill.tasks.selection import select_sources
from corpusmill.text import Ranges, storable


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

    @property
    def scripts(self) -> tuple[Ranges, ...]:
        return tuple(script_ranges(name) for name in sorted(self.options.keep_script))


@dataclass(frozen=True)
class Agenda:
    jobs: list[Job]
    encoder: Encoder
    output: Path
    present: set[str]  # The labels of all sources, also those that this run leaves alone.
    warnings: list[str]


def plan_jobs(settings: Settings, encoder: Encoder | None = None) -> Agenda:
    """Check the settings against the world and list the work. Writes nothing."""
    pattern = str(_expanded(settings.output))
    output = Path(pattern.replace("{date}", time.strftime("%Y-%m-%d")))
    cache = _expanded(settings.cache_dir) if settings.cache_dir else output / STATE_FOLDER
    earlier = glob.glob(glob.escape(pattern).replace("{date}", "????-??-??"))  # noqa: PTH207 - absolute
    ignore = tuple(dict.fromkeys([output, cache, *map(Path, earlier)]))
    _check_folder(output, "--output")
    _check_folder(cache, "--cache-dir")
    selection = select_sources(settings, output, ignore)
    if settings.dask:
        require("distributed", extra="dask", purpose="--dask")
    encoder = encoder or load_encoder(settings.tokenizer)
    specials = _specials(settings, encoder)
    check_exports(
        settings.export, dtype=encoder.info.dtype.name, pack=settings.pack, train_file=settings.train_file
    )
    jobs = []
    for source, table in selection.chosen:
        options, name = settings._options_for(table), output_name(source.name, settings)
        for script in options.keep_script:
            script_ranges(script)
        files = token_files(name, settings)
        jobs.append(Job(source, name, files, options, settings, specials, output, cache, ignore))
    return Agenda(jobs, encoder, output, selection.present, selection.warnings)


def _expanded(path: Path) -> Path:
    try:
        return path.expanduser().absolute()
    except RuntimeError:
        raise SettingsError(f"{path}: there is no such user's home folder. Give the whole path.") from None


def _check_folder(folder: Path, flag: str) -> None:
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise SettingsError(f"{nearest} is not a folder, so nothing can be written in it. Change {flag}.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise SettingsError(f"{nearest} is not writable. Change its permissions, or choose another {flag}.")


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
