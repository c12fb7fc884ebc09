"""Whether a published dataset is current, and if not, why. Sources and mixes ask here, in runs and in dry runs.

Mixes and merged files are derived datasets. One is stale when its inputs have changed, since it keeps what was removed.
"""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import PurePosixPath
from typing import Any, NamedTuple, Self

from corpusmill.errors import OutputError, flag_of
from corpusmill.settings.model import BY_NAME, Settings, Trait, options_with
from corpusmill.sources.names import some_of
from corpusmill.store.checksums import fingerprint
from corpusmill.store.destinations import Destination
from corpusmill.store.manifest import InputRecord, Manifest, SplitRecord, TokenizerRecord
from corpusmill.store.mixes import MIXES_FOLDER, MixRecord
from corpusmill.store.publish import STATE_FOLDER

_TOLD = Settings.model_fields.keys() - options_with(Trait.IMMATERIAL)


class Content(NamedTuple):
    """What is known of a source once its text has been read and compared, as a manifest records it."""

    text_digest: str
    copies_digest: str


@dataclass(frozen=True)
class Build:
    """What a dataset is to be made from. The key and the stamp decide, and the rest words the reason."""

    name: str
    key: str
    tokenizer: TokenizerRecord | None
    settings: Mapping[str, Any]
    files: Mapping[str, tuple[int, str]]  # The size and version of each input, by path.
    stamp: str = ""
    # A digest of the other sources on which its verdicts depend: "" if on none, and None if that is not known.
    dependencies: str | None = ""
    content: Content | None = None  # If known, it decides in place of the stamp and the dependencies.

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        files = {file.path: (file.size, file.version) for file in manifest.inputs}
        return cls(manifest.name, manifest.key, manifest.tokenizer, manifest.settings, files)

    @property
    def digest(self) -> str:
        """Stands for it among another source's dependencies."""
        return self.key + self.stamp


class Status(NamedTuple):
    current: Manifest | None  # The published manifest, if building again would give the same dataset.
    reason: str | None  # Why it must be built again. None if it is current, or was never built.


def status(
    output: Destination, build: Build, is_intact: Callable[[Manifest], bool], *, force: bool
) -> Status:
    try:
        manifest = output.read_manifest(build.name)
    except (FileNotFoundError, NotADirectoryError):
        return Status(None, None)
    except OutputError:
        return Status(None, "its manifest is damaged, or a run was interrupted")
    if manifest.key != build.key:
        changes = [*changed_settings(manifest, build), *_changed_inputs(manifest, build)]
        unrecorded = (
            "corpusmill or an earlier phase" if manifest.mix else "corpusmill, a library or a chat template"
        )
        return Status(None, ", ".join(changes) or f"{unrecorded} has changed")
    if reason := _changed_content(output, manifest, build):
        return Status(None, reason)
    if force:
        return Status(None, "--force is given")
    return (
        Status(manifest, None) if is_intact(manifest) else Status(None, "a file of it is missing or damaged")
    )


def changed_settings(manifest: Manifest, build: Build) -> Iterator[str]:
    if (
        manifest.tokenizer
        and build.tokenizer
        and manifest.tokenizer.fingerprint != build.tokenizer.fingerprint
    ):
        both = (f"{its.name} ({its.fingerprint[:12]})" for its in (manifest.tokenizer, build.tokenizer))
        yield f"--tokenizer from {' to '.join(both)}"
    for key, value in build.settings.items():
        if key in BY_NAME:
            entries = manifest.settings.get(key, {})
            if names := [name for name in entries | value if entries.get(name) != value.get(name)]:
                yield f"{flag_of(key)} {some_of(names)}"
        elif key in _TOLD and (old := _shown(manifest.settings.get(key, _default(key)))) != _shown(value):
            yield f"{flag_of(key)} from {old} to {_shown(value)}"


def _default(key: str) -> Any:
    """For an option that a manifest's release did not have. No similarity is recorded without --near-dedup."""
    return None if key == "similarity" else Settings.model_fields[key].default


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return f"{value:.15g}"
    return "none" if value in (None, [], {}) else json.dumps(value, ensure_ascii=False, sort_keys=True)


def _changed_inputs(manifest: Manifest, build: Build) -> Iterator[str]:
    old, new = Build.of(manifest).files, build.files
    # A trial run lists only the files that it opened.
    unlisted = new.keys() if manifest.partial else {path for path, _ in manifest.findings.left_out}
    for one, several, paths in (
        ("is new", "are new", new.keys() - old.keys() - unlisted),
        ("has changed", "have changed", {path for path in new.keys() & old.keys() if new[path] != old[path]}),
        ("is gone", "are gone", old.keys() - new.keys()),
    ):
        if paths:
            yield (
                f"{min(paths)} and {len(paths) - 1:,} more {several}"
                if len(paths) > 1
                else f"{min(paths)} {one}"
            )
    differ = {key for key, value in build.settings.items() if manifest.settings.get(key) != value}
    if "benchmarks_key" in differ and differ.isdisjoint({"decontaminate", "overlap"}):
        yield "a benchmark has changed"
    if "cleaning_key" in differ and differ.isdisjoint(BY_NAME):
        yield "a blocklist, a score's file or the order of its edits and rules has changed"


def _changed_content(output: Destination, manifest: Manifest, build: Build) -> str | None:
    if build.content:
        if manifest.text_digest != build.content.text_digest:
            return "its files, or a benchmark's, hold other text"
        is_same = manifest.copies_digest == build.content.copies_digest
        return None if is_same else "other sources change which of its documents are dropped"
    if manifest.stamp != build.stamp:
        return "its files were copied or replaced, so their text must be compared"
    if not _was_compared(output, manifest, build.dependencies):
        return "the sources that it is compared with have changed"
    return None


def _was_compared(output: Destination, manifest: Manifest, dependencies: str | None) -> bool:
    if dependencies == "":
        return {*manifest.counts.copies_of, *manifest.counts.in_validation_of} <= {manifest.source}
    with suppress(FileNotFoundError):
        return output.read(_note(manifest)) == _comparison(manifest, dependencies).encode()
    return False


def note_comparison(output: Destination, manifest: Manifest, dependencies: str | None) -> None:
    """Remember what a dataset was compared with. Not in its manifest, which a new source must leave untouched."""
    if dependencies:
        output.write(_note(manifest), _comparison(manifest, dependencies))


def _note(manifest: Manifest) -> str:
    return f"{STATE_FOLDER}/compared/{manifest.name}"


def _comparison(manifest: Manifest, dependencies: str | None) -> str:
    return fingerprint(dependencies, manifest.key, manifest.text_digest, manifest.copies_digest)


def version_of(manifest: Manifest, split: SplitRecord) -> str:
    """A fingerprint of a token file and its mask, by which a copy tells that they have changed."""
    names = (split.file, split.mask_file) if manifest.has_mask else (split.file,)
    return fingerprint(*(manifest.files[name].blocks for name in names))


class StalenessReview:
    """Judges the derived datasets in an output by their manifests alone."""

    def __init__(self, output: Destination, sources: Collection[str] | None = None) -> None:
        """A run gives its `sources`, by output name. Otherwise a missing set may just have been left behind."""
        self._output, self._mixes, self._sources = output, output.below(MIXES_FOLDER), sources
        self._token_files = cache(self._read_token_files)

    @classmethod
    def of(cls, folder: Destination, copy: Manifest) -> Self:
        """For a copy that lies in this folder."""
        return cls(folder.below("..") if copy.mix else folder)

    def why_stale(self, manifest: Manifest, later: Collection[Manifest] = ()) -> str | None:
        """Takes a mix in the output's mixes, or a merged file in the output. `later` were made from it."""
        if manifest in later:  # Each of them was made from the other.
            return None
        causes = list(self._changes(manifest, [*later, manifest]))
        causes += self._overlap(manifest.mix, [*later, manifest]) if manifest.mix else []
        if cause := next(filter(None, causes), None):
            what = f"{MIXES_FOLDER}/{manifest.name}" if manifest.mix else manifest.name
            return f"{what} is stale: {cause}. {'Mix' if manifest.mix else 'Merge'} it again, or delete its files."
        return manifest.stale if causes else None

    def mark(self, built: Collection[str] = ()) -> list[str]:
        """Bring the `stale` of each up to date, and warn of those that are stale. `built` names sources."""
        mixes = [(self._mixes, its) for its in self._mixes.manifests() if its.mix]
        merges = [
            (self._output, its) for its in self._output.manifests(but=built) if its.is_derived and not its.mix
        ]
        warnings = []
        for folder, manifest in mixes + merges:
            folder.mark_stale(manifest, why := self.why_stale(manifest))
            warnings += [why] if why else []
        return warnings

    def _changes(self, manifest: Manifest, later: Collection[Manifest]) -> Iterator[str | None]:
        """What has become of its inputs that are not as they were. None stands for one that cannot be judged."""
        for record in manifest.inputs:
            path = PurePosixPath(record.path)
            if not (found := self._token_files(str(path.parent)).get(path.name)):
                is_gone = self._sources is not None and self._is_gone(record)
                yield f"it holds documents of {record.path}, which is gone" if is_gone else None
                continue
            folder, owner, split = found
            # In a manifest of 0.1.0, a merge's input has its time as its version, and a mix's lacks its mask.
            versions = version_of(owner, split), fingerprint(owner.files[split.file].blocks)
            is_same = record.version in versions or len(record.version) != len(versions[0])
            if not is_same or record.size != owner.files[split.file].size:
                yield f"{record.path} has changed since, so it may hold documents that were removed"
            elif owner.stale or (
                owner.is_derived and StalenessReview.of(folder, owner).why_stale(owner, later)
            ):
                yield f"it holds documents of {owner.source}, which is stale"

    def _is_gone(self, record: InputRecord) -> bool:
        """Whether this missing input was a dataset in the output, and no source of the run could make it again."""
        name = record.path.rpartition("_")[0]
        is_sources = "/" not in record.path and len(record.version) == 32 and bool(name)
        return is_sources and name not in (self._sources or ()) and name not in self._output.names()

    def _read_token_files(self, path: str) -> dict[str, tuple[Destination, Manifest, SplitRecord]]:
        folder = self._output if path == "." else self._output.below(path)
        with suppress(OutputError, OSError):  # A merged file may have been moved far from its inputs.
            return {
                split.file: (folder, its, split) for its in folder.manifests() for split in its.sides.values()
            }
        return {}

    def _overlap(self, mix: MixRecord, later: Collection[Manifest]) -> Iterator[str]:
        """A phase must start where the one before it now ends."""
        if not mix.after or not (earlier := self._mixes.published(mix.after)) or not earlier.mix:
            return
        ends = {source: position.tokens for source, position in earlier.mix.positions.items()}
        starts = {source: position.tokens for source, position in mix.positions.items()}
        starts |= {row.source: round(row.epochs * row.available) - row.taken for row in mix.sources}
        if earlier.mix.seed != mix.seed or any(
            starts.get(key, 0) != ends.get(key, 0) for key in starts | ends
        ):
            yield f"{mix.after}, which it follows, has been made anew, so the two may share documents"
        elif self.why_stale(earlier, later):
            yield f"it follows {mix.after}, which is stale"
