"""Detect: list a source's files, and tell whether its output still stands for them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corpusmill import __version__
from corpusmill.encoders.base import TokenizerInfo
from corpusmill.errors import OutputError
from corpusmill.settings.model import LayoutOptions, Settings
from corpusmill.sources.listing import list_files
from corpusmill.sources.locations import public_location
from corpusmill.sources.types import Listing
from corpusmill.store.checksums import fingerprint
from corpusmill.store.manifest import Manifest, manifest_path, read_manifest
from corpusmill.store.publish import refuse_unfinished
from corpusmill.store.verify import Map, is_intact
from corpusmill.tasks.jobs import Job
from corpusmill.text import storable

# These act through the listing, or not at all, so they are no part of the key.
_IMMATERIAL = {"include", "exclude", "chunk_mb", "single", "loose_files"}


@dataclass(frozen=True)
class Detected:
    listing: Listing
    key: str
    previous: Manifest | None  # The output that is there now,
    current: bool  # and whether it is whole and made from these files with these settings.


def detect(job: Job, tokenizer: TokenizerInfo, *, map: Map) -> Detected:
    listing = list_files(job.source, job.options, ignore=job.ignore)
    key = fingerprint(
        __version__,
        job.label,
        job.token_files,
        {name: value for name, value in recorded_settings(job).items() if name not in _IMMATERIAL},
        [tokenizer.fingerprint, tokenizer.versions, job.specials.bos, job.specials.eos, job.specials.pad],
        [(file.path, file.size, file.version) for file in listing.files],
    )
    try:
        refuse_unfinished(job.output, job.name)
        previous = read_manifest(manifest_path(job.output, job.name))
    except (FileNotFoundError, OutputError):
        return Detected(listing, key, None, False)
    current = not job.settings.force and previous.key == key and is_intact(job.output, previous, map=map)
    return Detected(listing, key, previous, current)


def recorded_settings(job: Job) -> dict[str, Any]:
    """The settings that a manifest keeps: none that says how the run went, none that can hold a secret."""
    shared = job.settings.model_dump(
        mode="json", include={*LayoutOptions.model_fields, "single", "loose_files"}
    )
    return job.options.model_dump(mode="json") | shared


def refreshed(manifest: Manifest, job: Job, listing: Listing) -> Manifest:
    """The manifest with what can change while the tokens stay: where the source lies, what it leaves out."""
    read = {storable(file.path) for file in listing.files}
    left_out = [(storable(path), storable(why)) for path, why in listing.left_out]
    left_out += [(path, why) for path, why in manifest.findings.left_out if path in read]
    old = manifest.findings
    notes, warnings = list(map(storable, listing.notes)), list(map(storable, listing.warnings))
    findings = {
        "left_out": left_out,
        "notes": [text for text in old.notes if text not in old.from_listing] + notes,
        "warnings": [text for text in old.warnings if text not in old.from_listing] + warnings,
        "from_listing": notes + warnings,
    }
    return manifest.model_copy(
        update={
            "location": storable(public_location(job.source.location)),
            "input": input_label(job.settings),
            "stale": None,
            "findings": old.model_copy(update=findings),
        }
    )


def input_label(settings: Settings) -> str:
    """The run's input, the same from any working folder."""
    given = settings.input
    return storable(public_location(given) if "://" in given else str(Path(given).expanduser().resolve()))
