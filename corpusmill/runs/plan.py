"""From settings to a job for each source. Whatever is wrong with the settings is found here."""

import glob
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache as cache_results
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from corpusmill.assemble.mix import earlier_positions
from corpusmill.assemble.mix_plan import match_sources
from corpusmill.assemble.write import dataset_bytes
from corpusmill.chat.options import Chat, resolve_chat
from corpusmill.curation.benchmarks import Benchmarks, list_benchmarks, split_field
from corpusmill.curation.cleaning import Cleaning, parse_cleaning
from corpusmill.curation.named_files import NamedFile, find_named_file
from corpusmill.curation.rules import script_ranges
from corpusmill.curation.sql import Condition, FieldUse, checked_condition, field_uses
from corpusmill.encoders import Encoder, load_encoder
from corpusmill.encoders.base import NO_TOKENIZER
from corpusmill.errors import SettingsError, require
from corpusmill.exports import check_exports
from corpusmill.readers.columns import WHOLE_RECORD, FieldPath
from corpusmill.readers.types import ReadPlan
from corpusmill.runs.choosing import Ignored, choose_sources, composed, output_name, token_files
from corpusmill.settings.model import Packing, Settings, SourceOptions, SourceTable
from corpusmill.sources.locations import public_location
from corpusmill.sources.types import Source
from corpusmill.store.destinations import Destination, open_destination
from corpusmill.store.manifest import Accounts, Manifest, SpecialIds
from corpusmill.store.publish import STATE_FOLDER
from corpusmill.text import storable
from corpusmill.workers.threads import same_encoder, usable_cores


@dataclass(frozen=True)
class Job:
    """One source's work in a run."""

    source: Source
    name: str  # Of its output.
    token_files: dict[str, str]  # By split. Empty if only its text is written.
    options: SourceOptions
    packing: Packing
    benchmarks: Benchmarks | None
    cleaning: Cleaning
    exempt: bool  # Its table switches deduplication off.
    exports_text: bool
    credits: dict[str, str]  # The `license` and `url` of its manifest.
    chat: Chat | None = None

    def for_pairs(self, plan: ReadPlan) -> "Job":
        """Preference pairs are written as text alone."""
        if not plan.pairs_file:
            return self
        return replace(self, token_files={}, chat=Chat.for_text(self.options, pairs=True))

    @property
    def kept_fields(self) -> tuple[str, ...] | None:
        """Those that the text export has as metadata. None stands for all. Edits do not reach them."""
        return tuple(self.options.keep_field) if self.options.keep_field or self.options.edits else None

    @property
    def label(self) -> str:
        return storable(self.source.name)

    @property
    def condition(self) -> Condition | None:
        """Raises `SettingsError` for a bad one. The first use loads DuckDB."""
        return checked_condition(self.options.where) if self.options.where else None

    @property
    def field_uses(self) -> list[FieldUse]:
        way_out = "If it is meant for other sources, put it in their [sources.NAME] tables."
        kept = (
            FieldUse("--keep-field", (tuple(name.split(".")),), way_out) for name in self.options.keep_field
        )
        return [*(field_uses(self.condition) if self.condition else ()), *self.cleaning.field_uses, *kept]

    @property
    def columns(self) -> tuple[FieldPath, ...]:
        """The fields to read."""
        whole = [WHOLE_RECORD] if self.exports_text and self.kept_fields != () else []
        return (*dict.fromkeys(path for use in self.field_uses for path in use.paths), *whole)


@dataclass(frozen=True)
class RunPlan:
    """The settings, checked against the world."""

    settings: Settings
    jobs: list[Job]  # The sources that this run writes, by name.
    ranked: list[Job]  # All that are not skipped. Of duplicates, the one in the earliest source stays.
    encoder: Encoder
    specials: SpecialIds
    output: Destination
    cache: Path
    ignore: Ignored  # Our own folders and the files that options name, should they lie inside the input.
    present: set[str]  # The labels of all sources, also those that are skipped.
    warnings: list[str]

    @property
    def compares_sources(self) -> bool:
        return self.settings.dedup_scope == "corpus"

    @cached_property
    def consulted(self) -> list[Job]:
        """The sources that it may have to read: also those that --only leaves out, if they can change the others."""
        if self.compares_sources:
            return self.ranked
        splits = {(job.options.split, job.options.val_fraction) for job in self.ranked}
        can_leak = len(splits) > 1 or any(split == "given" for split, _ in splits)
        share_a_folder = len({job.name for job in self.ranked}) == len(self.ranked)
        return sorted(self.ranked, key=lambda job: job.name) if can_leak and share_a_folder else self.jobs

    def writes(self, job: Job) -> bool:
        return job.name in self._written

    @cached_property
    def _written(self) -> set[str]:
        return {job.name for job in self.jobs}

    @property
    def sources_at_once(self) -> int:
        """Two more than threads, so that those syncing to disk leave no core idle."""
        return (self.settings.workers or usable_cores()) + 2

    @property
    def is_trial(self) -> bool:
        """Whether it makes partial datasets. It then removes no parts, which a whole run may need."""
        return self.settings.limit is not None

    @property
    def shares_sources(self) -> bool:
        """Whether runs with another --only need the same sources' parts, to compare their own with."""
        return len(self.consulted) > len(self.jobs)

    @property
    def delimiters(self) -> str:
        """A sentence on what is written around each document. It may load the tokenizer's decoder."""

        def named(token: int) -> str:
            return f"{self.encoder.decode(np.array([token], self.encoder.info.dtype))!r} (id {token})"

        if self.encoder.info.name == NO_TOKENIZER:
            return ""
        if all(job.chat for job in self.jobs):
            return "The chat template writes the delimiters."
        bos, eos, _ = self.specials
        begin = "" if bos is None else f"begin with {named(bos)} and "
        end = "no EOS" if eos is None else f"{named(eos)}; --eos-token names another"
        return f"Documents {begin}end with {end}."

    def specials_of(self, job: Job) -> SpecialIds:
        """A chat template writes its own delimiters."""
        pad = self.specials.pad if job.packing.seq_len else None
        return SpecialIds(None, None, pad) if job.chat else self.specials._replace(pad=pad)

    def needs_sketches(self, job: Job) -> bool:
        """Also a source that loses no near-duplicates needs them, if others are compared with it."""
        return any(other.options.near_dedup for other in (self.ranked if self.compares_sources else [job]))

    def bytes_needed(self, job: Job, counts: Accounts) -> int:
        """Roughly the disk that a dataset takes, with its index and exports."""
        if not job.token_files:
            return 0
        delimiters = counts.documents * self.specials_of(job).per_document
        tokens = counts.text_tokens - counts.truncated_tokens + delimiters
        width = self.encoder.info.dtype.itemsize
        return dataset_bytes(
            tokens, counts.documents, width, self.settings._token_exports, masked=bool(job.chat)
        )

    def __getstate__(self) -> dict[str, Any]:
        """Another process loads the tokenizer for itself."""
        return vars(self) | {"encoder": self.encoder.info}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, encoder=same_encoder(state["encoder"]))


def plan_run(settings: Settings, encoder: Encoder | None = None) -> RunPlan:
    """Raises `SettingsError` for whatever is wrong with the settings. Writes nothing."""
    output, cache, ours = _places(settings)
    ignore = tuple(dict.fromkeys([*ours, *_named_paths(settings)]))
    choice = choose_sources(settings, output, ignore)
    if settings.dask:
        require("distributed", extra="dask", purpose="--dask")
    encoder = encoder or load_encoder(settings.tokenizer or NO_TOKENIZER, tiktoken=settings.tiktoken)
    finders = cache_results(list_benchmarks), cache_results(find_named_file)
    jobs = {
        key: _job(source, choice.tables.get(key), settings, *finders) for key, source in choice.wanted.items()
    }
    for key, job in jobs.items():
        dtype, pack = encoder.info.dtype.name, job.packing.pack
        check_exports(
            settings._token_exports,
            dtype=dtype,
            pack=pack,
            masked=job.options.chat,
            train_file=settings.train_file,
        )
        if job.options.chat:
            named = {"bos": settings.bos_token is not None, "eos": settings.eos_token is not None}
            _special_ids(settings.model_copy(update=named), encoder)  # Refuses a token that does not exist.
            jobs[key] = replace(job, chat=resolve_chat(job.options, settings, encoder))
    has_delimiters = encoder.info.name != NO_TOKENIZER and not all(job.chat for job in jobs.values())
    unused = {"bos": False, "eos": False} if not has_delimiters else {}
    specials = _special_ids(settings.model_copy(update=unused), encoder)
    for job in jobs.values():
        if job.benchmarks and not _was_used("benchmarks_key", job.benchmarks.key, output.published(job.name)):
            job.benchmarks.load()  # Refuses one that cannot be read.
        if job.options.where and not _was_used("where", job.options.where, output.published(job.name)):
            checked_condition(job.options.where)
    for job in {job.cleaning.key: job for job in jobs.values() if job.cleaning.key}.values():
        job.cleaning.check(its.settings.get("cleaning_key") if (its := output.published(job.name)) else None)
    preferred = [key for key in map(composed, settings.prefer) if key in jobs]
    ranked = [jobs[key] for key in dict.fromkeys([*preferred, *jobs])]
    # Sources that lose nothing come first. Without the corpus scope, only the estimate of overlap uses the order.
    ranked.sort(key=lambda job: job.options.dedup if settings.dedup_scope == "corpus" else not job.exempt)
    chosen = [job for key, job in jobs.items() if key in choice.chosen]
    for mix in () if settings.only else settings._each_mix:
        match_sources(mix.mix, {job.name: job.label for job in chosen})
        if mix.mix_after not in [its.mix_name for its in settings._each_mix]:
            earlier_positions(output, mix)
    unread = (warning for job in jobs.values() if job.benchmarks for warning in job.benchmarks.warnings)
    warnings = [*choice.warnings, *dict.fromkeys(unread)]
    if settings.limit:
        warnings.append(
            f"The output is partial: --limit {settings.limit} reads no more than that many records of each "
            "source. Run without it for the whole datasets."
        )
    return RunPlan(
        settings, chosen, ranked, encoder, specials, output, cache, ignore, choice.present, warnings
    )


def _places(settings: Settings) -> tuple[Destination, Path, list[Path]]:
    """Today's output, the cache, and all local folders that runs with these settings write to."""
    given, today = settings.output, time.strftime("%Y-%m-%d")
    pattern = given if isinstance(given, str) else str(_expanded(given))
    cache = settings.cache_dir and _expanded(settings.cache_dir)
    output = open_destination(pattern.replace("{date}", today), cache)
    cache, earlier = cache or output.folder / STATE_FOLDER, []
    if isinstance(given, str):
        _refuse_within_input(output, settings)
        output.require_readable()
    else:
        _check_folder(output.folder, "--output")
        earlier = glob.glob(glob.escape(pattern).replace("{date}", "????-??-??"))  # noqa: PTH207 - absolute
    _check_folder(cache, "--cache-dir")
    return output, cache, [output.folder, cache, *map(Path, earlier)]


def _refuse_within_input(output: Destination, settings: Settings) -> None:
    """Only local folders are left out of a listing."""
    for location in (settings.input, *(table.path for table in settings.sources.values() if table.path)):
        if output.place("").startswith(f"{public_location(location).rstrip('/')}/"):
            raise SettingsError(
                f"{output} lies within the input {public_location(location)}, so the next run would take it "
                "for a source. Choose an --output beside the input."
            )


def _job(
    source: Source,
    table: str | None,
    settings: Settings,
    listed: Callable[..., Benchmarks],
    find: Callable[[str, str], NamedFile],
) -> Job:
    options, name = settings._options_for(table), output_name(source.name, settings)
    for script in options.keep_script:
        script_ranges(script)
    given = settings.sources.get(table or "", SourceTable())
    exempt = "dedup" in given.model_fields_set and not options.dedup
    benchmarks = None
    if options.decontaminate:
        benchmarks = listed(tuple(options.decontaminate), options.overlap, options.encoding)
    packing = settings._packing(conversations=options.chat and bool(settings.tokenizer))
    files = token_files(name, settings, options) if settings.tokenizer else {}
    credits = {"license": given.license, "url": public_location(given.url)}
    exports_text = bool(settings._text_format)
    cleaning = parse_cleaning(options, find, all_scores=exports_text)
    if "tokens" in cleaning.signals and not settings.tokenizer:
        raise SettingsError("--rule: signals.tokens needs a --tokenizer. Pass one, or use signals.words.")
    return Job(source, name, files, options, packing, benchmarks, cleaning, exempt, exports_text, credits)


def _was_used(setting: str, value: str, manifest: Manifest | None) -> bool:
    """Whether an earlier run succeeded with this value, so that a run with nothing to do need not check it."""
    return manifest is not None and manifest.settings.get(setting) == value


def _named_paths(settings: Settings) -> list[Path]:
    """Of benchmarks, models, scores and blocklists."""
    tables = map(settings._options_for, (None, *settings.sources))
    given = [
        path
        for its in tables
        for path in (*its.decontaminate, *its.scores.values(), *chain(*its.blocklist.values()))
    ]
    return [Path(public_location(location)) for location, _ in map(split_field, given)]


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


def _special_ids(settings: Settings, encoder: Encoder) -> SpecialIds:
    def resolve(kind: str, token: str | None, own: int | None, otherwise: str) -> int:
        found = own if token is None else encoder.token_id(token)
        if found is None:
            cause = f"has no {kind.upper()} id" if token is None else f"has no token {token!r}"
            raise SettingsError(f"{encoder.info.name} {cause}. Name one with --{kind}-token, or {otherwise}.")
        return found

    info = encoder.info
    bos = resolve("bos", settings.bos_token, info.bos_id, "leave out --bos") if settings.bos else None
    eos = resolve("eos", settings.eos_token, info.eos_id, "pass --no-eos") if settings.eos else None
    pad = info.pad_id if settings.seq_len else None
    if settings.seq_len and pad is None:
        pad = resolve("eos", settings.eos_token, info.eos_id, "use --pack stream, which needs no padding")
    return SpecialIds(bos, eos, pad)
