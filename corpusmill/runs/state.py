"""Whether a source's output is current: whole, and made from these very files with these settings."""

from contextlib import suppress
from dataclasses import astuple, dataclass
from typing import Any

from corpusmill import __version__
from corpusmill.readers import types as readers
from corpusmill.runs.plan import Job, RunPlan
from corpusmill.runs.trust import EngineTrust
from corpusmill.settings.model import LayoutOptions, Settings
from corpusmill.sources.types import Listing
from corpusmill.store import parts
from corpusmill.store.checksums import fingerprint
from corpusmill.store.destinations import Destination
from corpusmill.store.manifest import Manifest
from corpusmill.store.publish import STATE_FOLDER
from corpusmill.workers.threads import Workers

# These act through a listing, or not at all, so they are no part of the key.
_IMMATERIAL = {"include", "exclude", "chunk_mb", "single", "loose_files", "decontaminate"}


@dataclass(frozen=True)
class Inputs:
    """A source's files, and the digests by which a manifest tells whether it was made from them."""

    listing: Listing
    key: str
    stamp: str
    benchmarks: list[str]  # Where they lie.


def identify_inputs(listing: Listing, job: Job, plan: RunPlan, trust: EngineTrust) -> Inputs:
    tokenizer = plan.encoder.info
    key = fingerprint(
        [__version__, readers.READER_VERSION, parts.PART_VERSION],
        job.label,
        job.token_files,
        {
            name: value
            for name, value in recorded_settings(job, plan.settings).items()
            if name not in _IMMATERIAL
        },
        [tokenizer.fingerprint, tokenizer.versions, plan.specials_of(job), trust.key],
        job.chat and astuple(job.chat),
        [(file.path, file.size, file.version) for file in listing.files],
        sorted(listing.validation),
    )
    stamp = fingerprint([file.stamp for file in listing.files], job.benchmarks and job.benchmarks.stamp)
    return Inputs(listing, key, stamp, job.benchmarks.locations if job.benchmarks else [])


def recorded_settings(job: Job, settings: Settings) -> dict[str, Any]:
    """The settings that a manifest keeps: none that says how the run went, none that can hold a secret."""
    shared = settings.model_dump(mode="json", include={*LayoutOptions.model_fields, "single", "loose_files"})
    shared |= job.packing._asdict()
    shared["limit"] = settings.limit
    shared["similarity"] = settings.similarity if job.options.near_dedup else None
    shared["decontaminate"] = job.benchmarks.locations if job.benchmarks else []
    shared["benchmarks_key"] = job.benchmarks and job.benchmarks.key
    return job.options.model_dump(mode="json") | shared


def is_made_from(manifest: Manifest, inputs: Inputs, rivals: str, output: Destination) -> bool:
    """Whether it is known, without reading any text, that building again would give the same set."""
    if (manifest.key, manifest.stamp) != (inputs.key, inputs.stamp):
        return False
    if not rivals:
        return {*manifest.counts.copies_of, *manifest.counts.in_validation_of} <= {manifest.source}
    with suppress(FileNotFoundError):
        return output.read(_rivals_note(manifest)) == _rivals_text(manifest, rivals).encode()
    return False


def may_keep(manifest: Manifest, plan: RunPlan, workers: Workers) -> bool:
    """Whether its files are whole, and the user has not asked for new ones."""
    return not plan.settings.force and plan.output.is_intact(manifest, workers.map)


def note_rivals(output: Destination, manifest: Manifest, rivals: str) -> None:
    """Remember what a set was compared with. Not in its manifest, which a new source must leave untouched."""
    if rivals:
        output.write(_rivals_note(manifest), _rivals_text(manifest, rivals))


def _rivals_note(manifest: Manifest) -> str:
    return f"{STATE_FOLDER}/compared/{manifest.name}"


def _rivals_text(manifest: Manifest, rivals: str) -> str:
    return fingerprint(rivals, manifest.key, manifest.text_digest, manifest.copies_digest)
