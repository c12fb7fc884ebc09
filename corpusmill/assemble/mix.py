"""A mix of published datasets: what is refused, whether it is current, and how it is published."""

import json
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from corpusmill import __version__
from corpusmill.assemble.mix_plan import Supply, match_sources, plan_mix, supply_of
from corpusmill.assemble.write import check_alike, validate_staged
from corpusmill.curation.leaks import leaking_datasets
from corpusmill.errors import OutputError, SettingsError
from corpusmill.exports import add_exports, check_exports, trainer_lines
from corpusmill.settings import Settings
from corpusmill.settings.model import LAYOUT_OF_MIX, MixOptions, Packing
from corpusmill.store.checksums import fingerprint
from corpusmill.store.destinations import Destination
from corpusmill.store.manifest import SUFFIX, Findings, InputRecord, Manifest
from corpusmill.store.mixes import MIXES_FOLDER, MixPosition, MixRecord, MixSummary
from corpusmill.store.publish import require_space, staging
from corpusmill.store.status import Build, StalenessReview, status, version_of
from corpusmill.text import quoted, storable
from corpusmill.workers.threads import Workers


def finished_datasets(output: Destination) -> list[Manifest]:
    """The datasets in an output that can be mixed. Merged files are not among them: they repeat the others."""
    output.require_readable()
    found = map(output.read_manifest, output.names())
    if not (datasets := [its for its in found if its.sides and not its.is_derived]):
        raise SettingsError(f"{output} holds no source's token files. Give the --output folder of a run.")
    return datasets


def published_mixes(output: Destination) -> list[Manifest]:
    return [its for its in output.below(MIXES_FOLDER).manifests() if its.mix]


def summarize_mix(output: Destination, manifest: Manifest, **outcome: Any) -> MixSummary:
    val = manifest.sides.get("val")
    return MixSummary(
        **dict(manifest.mix or ()),
        **outcome,
        partial=manifest.partial,
        file=storable(output.below(MIXES_FOLDER).place(manifest.sides["train"].file)),
        val_tokens=val.tokens - val.padding if val else 0,
        padding_tokens=sum(split.padding for split in manifest.sides.values()),
        trained_tokens=manifest.trained_tokens,
        warnings=manifest.findings.warnings,
    )


def earlier_positions(output: Destination, settings: Settings) -> dict[str, MixPosition]:
    """Where the mix that --mix-after names stopped."""
    if not (name := settings.mix_after):
        return {}
    mixes = output.below(MIXES_FOLDER)
    if not (earlier := mixes.read_manifest(name).mix if name in mixes.names() else None):
        raise SettingsError(
            f"--mix-after {name}: there is no such mix in {mixes}. Give an earlier --mix-name."
        )
    if earlier.seed != settings.seed:
        raise SettingsError(
            f"--mix-after {name}: that mix drew its documents by another seed. Pass --seed {earlier.seed}."
        )
    return earlier.positions


@dataclass(frozen=True)
class Mix:
    """A planned mix, whose settings and source manifests have passed their checks."""

    output: Destination
    datasets: list[Manifest]  # In the order of the plan's rows.
    plan: MixRecord
    draft: Manifest  # As far as it is known before the writing.
    settings: Settings

    @property
    def mixes(self) -> Destination:
        return self.output.below(MIXES_FOLDER)

    def make(self, workers: Workers, before_writing: Callable[[], None] = lambda: None) -> MixSummary:
        """Publish the mix, unless it is current. A failure leaves the previous one in place."""
        name = self.plan.name
        with self.mixes.writing(name):
            is_intact = partial(self.mixes.is_intact, map=workers.map)
            current, reason = status(self.mixes, Build.of(self.draft), is_intact, force=self.settings.force)
            if current and current.mix:
                return self._summary(self._refresh_manifest(current, current.mix), "cached")
            before_writing()
            require_space(self.mixes.folder, self.plan.bytes_needed)
            with staging(self.mixes.folder, name) as staged:
                manifest = self._stage(staged, workers)
                self.mixes.publish(staged, manifest, workers.raise_if_stopped, force=self.settings.force)
        return self._summary(manifest, "built", reason)

    def check_leaks(self, workers: Workers) -> None:
        """Refuse datasets that train on each other's validation. A run has checked those that it mixes."""
        for source, leak in leaking_datasets([(self.output, its) for its in self.datasets], workers.map):
            raise OutputError(
                f"{source.source!r} cannot be mixed. {leak} Build them again, which drops that text."
            )

    def _summary(
        self, manifest: Manifest, status: Literal["built", "cached"], reason: str | None = None
    ) -> MixSummary:
        lines = [
            *trainer_lines(str(self.mixes), [manifest]),
            *_weight_lines(self.output, self.datasets, manifest.mix or self.plan),
        ]
        lines = list(map(storable, lines))
        return summarize_mix(self.output, manifest, status=status, reason=reason, trainer_lines=lines)

    def _refresh_manifest(self, previous: Manifest, made: MixRecord) -> Manifest:
        """The manifest of a current mix, brought up to date."""
        plan = self.plan.model_copy(update={"positions": self.plan.positions | _own_positions(made)})
        plan = plan.with_taken([row.taken for row in made.sources])
        updates = {
            name: getattr(self.draft, name) for name in ("settings", "inputs", "findings", "partial", "stale")
        } | {"mix": plan}
        if (manifest := previous.model_copy(update=updates)) != previous:
            self.mixes.write_manifest(manifest)
        return manifest

    def _stage(self, staged: Path, workers: Workers) -> Manifest:
        from corpusmill.assemble.mix_draw import write_mix

        for source in self.datasets:
            self._check_files(source, workers)
        files = {name: source.files[name] for source in self.datasets for name in _files(source)}
        with self.output.on_disk(files, f"mix-{self.plan.name}", workers.map) as folder:
            manifest, faults = write_mix(folder, self.datasets, self.plan, self.draft, staged, workers)
        for source in self.datasets:
            self._check_not_replaced(source)
        manifest = add_exports(staged, manifest, self.settings._token_exports, workers.raise_if_stopped)
        validate_staged(staged, manifest, faults, workers)
        return manifest

    def _check_files(self, source: Manifest, workers: Workers) -> None:
        """Files that are untouched since they were last found whole are not read for this."""
        if not self.output.is_intact(source, workers.map):
            # The exports and the table of dropped records are not needed, and may have been left behind.
            needed = {name: source.files[name] for name in _files(source)}
            if faults := self.output.find_faults(source.model_copy(update={"files": needed}), workers.map):
                raise OutputError(f"{source.source!r} cannot be mixed: {faults[0]}")

    def _check_not_replaced(self, source: Manifest) -> None:
        if self.output.read_manifest(source.name).files != source.files:
            raise OutputError(f"{source.source}: another run has just replaced its output. Mix again.")


def prepare_mix(
    output: Destination, datasets: Sequence[Manifest], settings: Settings, others: Sequence[str] = ()
) -> Mix:
    """Plan a mix of these datasets in `output`, or raise. Reads no tokens, and writes nothing.

    `others` are more datasets to list as left out.
    """
    positions, by_name = earlier_positions(output, settings), {its.name: its for its in datasets}
    matched = match_sources(settings.mix, {its.name: its.source for its in datasets})
    supplies = {name: Supply.of(its) for name, its in by_name.items()}
    supplies |= {
        name: supply_of(output, by_name[name], settings) for names in matched.values() for name in names
    }
    plan = plan_mix(supplies, settings, positions, lambda name: 2 if by_name[name].dtype == "uint16" else 4)
    named = [by_name[row.name] for row in plan.sources]
    if stale := next((its for its in named if its.stale), None):
        raise SettingsError(f"{stale.source!r} cannot be mixed, since it is stale. {stale.stale}")
    check_alike(
        [(output.place(its.sides["train"].file), its) for its in named],
        ("tokenizers", "dtypes", "special ids"),
    )
    packing = settings._packing(conversations=any(its.has_mask for its in named))
    check_exports(
        settings._token_exports,
        dtype=named[0].dtype,
        pack=packing.pack,
        masked=any(its.has_mask for its in named),
    )
    _check_destination(output.below(MIXES_FOLDER), settings, is_partial=any(its.partial for its in named))
    starts = {its.source: start_position(its, positions, settings) for its in named}
    earlier = output.below(MIXES_FOLDER).published(settings.mix_after) if settings.mix_after else None
    if earlier and (why := StalenessReview(output).why_stale(earlier)):
        raise SettingsError(f"--mix-after {settings.mix_after}: {why}")
    plan = plan.model_copy(
        update={"positions": positions | starts, "left_out": sorted([*plan.left_out, *others])}
    )
    for row, source in zip(plan.sources, named, strict=True):
        if 0 < row.taken < source.specials.per_document:
            raise SettingsError(
                f"--mix-tokens {plan.tokens:,}: the source {row.source!r} would give one token, which cannot "
                "hold both BOS and EOS. Raise the budget, or that source's weight."
            )
    return Mix(output, named, plan, _draft(named, plan, packing, settings), settings)


def start_position(source: Manifest, positions: dict[str, MixPosition], settings: Settings) -> MixPosition:
    digest = fingerprint(source.files[source.sides["train"].index_file].blocks)
    position = positions.get(source.source, MixPosition(digest=digest))
    if position.digest != digest:
        raise SettingsError(
            f"--mix-after {settings.mix_after}: the source {source.source!r} has changed since that mix was made, "
            "so it is not known which of its documents were used. Build it as it was, or make that mix again."
        )
    return position


def _own_positions(record: MixRecord) -> dict[str, MixPosition]:
    return {row.source: record.positions[row.source] for row in record.sources}


def _files(source: Manifest) -> list[str]:
    """The files of a dataset from which its documents are read."""
    names = (
        (its.file, its.offsets_file, its.index_file, its.fill_file, its.mask_file)
        for its in source.sides.values()
    )
    return [name for its in names for name in its if name in source.files]


def _check_destination(mixes: Destination, settings: Settings, *, is_partial: bool) -> None:
    """A mix replaces only an earlier mix of its name: not a merged file, or a source that was built there."""
    name = settings.mix_name
    previous = mixes.published(name)
    owners = [previous, *(mixes.owner(f"{name}_{split_name}.bin") for split_name in ("train", "val"))]
    if other := next((its for its in owners if its and not its.mix), None):
        raise SettingsError(
            f"{mixes.place(other.name + SUFFIX)} is not a mix's, and its files would be replaced. "
            "Choose another --mix-name."
        )
    if is_partial and previous and not previous.partial and not settings.force:
        raise SettingsError(
            f"{mixes} holds a whole mix named {name}, which a mix of partial datasets would replace. "
            "Choose another --mix-name, or pass --force."
        )


def _draft(datasets: list[Manifest], plan: MixRecord, packing: Packing, settings: Settings) -> Manifest:
    first = min(datasets, key=lambda its: its.has_mask)  # A source of text, if there is one.
    pads = [*(its.pad_id for its in datasets), first.eos_id, 0]
    pad = None if packing.pack == "stream" else next(token for token in pads if token is not None)
    recorded = settings.model_dump(mode="json", include={*MixOptions.model_fields, *LAYOUT_OF_MIX})
    recorded |= packing._asdict() | {"export": settings._token_exports}
    key = fingerprint(
        __version__,
        [recorded[name] for name in LAYOUT_OF_MIX],
        [first.tokenizer and first.tokenizer.fingerprint, first.bos_id, first.eos_id, pad],
        [(row.source, row.taken, row.share, plan.positions[row.source].documents) for row in plan.sources],
        [[its.files[name].blocks for name in _files(its)] for its in datasets],
    )
    inputs = [
        InputRecord(
            path=split.file, size=its.files[split.file].size, version=version_of(its, split), format="tokens"
        )
        for its in datasets
        for split in its.sides.values()
    ]
    manifest = Manifest(
        name=plan.name,
        source=plan.name,
        key=key,
        partial=any(its.partial for its in datasets),
        dtype=first.dtype,
        tokenizer=first.tokenizer,
        bos_id=first.bos_id,
        eos_id=first.eos_id,
        pad_id=pad,
        pack=packing.pack,
        seq_len=packing.seq_len,
        settings=recorded,
        inputs=inputs,
        findings=Findings(warnings=_warnings(datasets, plan)),
        sides={},
        exports=list(settings._token_exports),
        files={},
        mix=plan,
    )
    return manifest.with_mask() if any(its.has_mask for its in datasets) else manifest


def _warnings(datasets: list[Manifest], plan: MixRecord) -> list[str]:
    warnings = []
    if partial := [its.source for its in datasets if its.partial]:
        warnings.append(
            f"the mix is partial, since these sources were built with --limit: {quoted(partial)}."
        )
    warnings += [
        f"conversations of {row.source!r} that are longer than a block are left out: {row.too_long:,}. "
        "Build it with --max-doc-tokens to shorten them instead."
        for row in plan.sources
        if row.too_long
    ]
    if empty := [row.source for row in plan.sources if not row.taken]:
        warnings.append(
            f"the share of these sources is less than a token, so they give none: {quoted(empty)}."
        )
    return warnings


def _weight_lines(output: Destination, datasets: list[Manifest], plan: MixRecord) -> Iterator[str]:
    """How to give a trainer the same shares of the sources' own files."""
    weighted = [
        (its, float(f"{row.share:.6g}")) for its, row in zip(datasets, plan.sources, strict=True) if row.share
    ]
    paths = (f"{share} {shlex.quote(output.place(its.sides['train'].stem))}" for its, share in weighted)
    needs = "" if all("megatron" in its.exports for its, _ in weighted) else " (build with --export megatron)"
    if not any(its.has_mask for its in datasets):
        yield f"To mix while training, in Megatron{needs}: --data-path {' '.join(paths)}"
    files = {output.place(its.sides["train"].file): share for its, share in weighted}
    yield f"To mix while training, in Python: TokenLoader({json.dumps(files, ensure_ascii=False)}, seq_len, batch_size)"
