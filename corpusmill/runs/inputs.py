"""What a source is to be built from: its files, its settings and its tokenizer."""

from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from corpusmill import __version__
from corpusmill.errors import Diagnostic
from corpusmill.readers import types as readers
from corpusmill.runs.plan import Job, RunPlan
from corpusmill.runs.trust import EngineTrust
from corpusmill.settings.model import LayoutOptions, Settings, Trait, options_with
from corpusmill.settings.values import each_text
from corpusmill.sources.listing import list_files
from corpusmill.sources.locations import public_location
from corpusmill.sources.types import Listing
from corpusmill.store import parts
from corpusmill.store.checksums import fingerprint
from corpusmill.store.manifest import Manifest, SplitRule, TokenizerRecord
from corpusmill.store.status import Build, changed_settings
from corpusmill.text import storable

_UNKEYED = options_with(Trait.INDIRECT | Trait.IMMATERIAL)


@dataclass(frozen=True)
class Inputs:
    listing: Listing
    build: Build
    split_rule: SplitRule
    credits: dict[str, str]  # As in a `Job`.


def list_inputs(job: Job, plan: RunPlan, trust: EngineTrust) -> Inputs:
    listing = list_files(job.source, job.options, ignore=plan.ignore)
    tokenizer, settings = plan.encoder.info, recorded_settings(job, plan.settings)
    key = fingerprint(
        [__version__, readers.READER_VERSION, parts.PART_VERSION],
        job.label,
        job.token_files,
        {name: value for name, value in settings.items() if name not in _UNKEYED},
        [tokenizer.fingerprint, tokenizer.versions, plan.specials_of(job), trust.key],
        job.chat and astuple(job.chat),
        [(file.path, file.size, file.version) for file in listing.files],
        sorted(listing.validation),
    )
    stamp = fingerprint([file.stamp for file in listing.files], job.benchmarks and job.benchmarks.stamp)
    files = {storable(file.path): (file.size, file.version) for file in listing.files}
    record = TokenizerRecord.model_validate(tokenizer, from_attributes=True)
    build = Build(job.name, key, record, settings, files, stamp)
    method = "hash" if job.options.split == "given" and not listing.validation else job.options.split
    split_rule = SplitRule(method, job.options.val_fraction, plan.settings.seed)
    return Inputs(listing, build, split_rule, job.credits)


def recorded_settings(job: Job, settings: Settings) -> dict[str, Any]:
    """The settings that a manifest keeps: none that says how the run went, none that can hold a secret."""
    shared = settings.model_dump(
        mode="json", include={*LayoutOptions.model_fields, *options_with(Trait.RECORDED)}
    )
    shared |= job.packing._asdict()
    shared["similarity"] = settings.similarity if job.options.near_dedup else None
    shared["decontaminate"] = job.benchmarks.locations if job.benchmarks else []
    shared["benchmarks_key"] = job.benchmarks and job.benchmarks.key
    shared |= {"cleaning_key": job.cleaning.key, "blocklists_key": job.cleaning.blocklists_key}
    shared |= each_text({"scores": job.options.scores, "blocklist": job.options.blocklist}, public_location)
    return job.options.model_dump(mode="json") | shared


def warn_of_other_settings(previous: Manifest | None, inputs: Inputs) -> list[str]:
    """A warning if the settings or the tokenizer are not those of the dataset that is replaced."""
    if not previous or not previous.split_rule:
        return []
    if not (changes := list(changed_settings(previous, inputs.build))):
        return []
    warning = "the settings differ from those of the last build: {}."
    old, new = previous.split_rule, inputs.split_rule
    # Validation files stay where they are, and so does what a hash holds out, unless the fraction falls.
    may_move = "random" in (old.method, new.method) or (
        old.leaks_into(new) and {old.method, new.method} != {"given"}
    )
    if may_move and (val := previous.sides.get("val")) and val.documents:
        warning += " Documents of its earlier validation can now be in training."
    return [Diagnostic("other_settings", warning, ", ".join(changes))]


def refreshed(manifest: Manifest, inputs: Inputs, settings: Settings) -> Manifest:
    """The manifest with what can change while the tokens stay: where the source lies, what it leaves out."""
    listing = inputs.listing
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
            "location": storable(public_location(listing.source.location)),
            "input": input_label(settings),
            "stamp": inputs.build.stamp,
            "settings": manifest.settings | {"decontaminate": inputs.build.settings["decontaminate"]},
            "stale": None,
            **inputs.credits,
            "findings": old.model_copy(update=findings),
        }
    )


def input_label(settings: Settings) -> str:
    """The run's input, the same from any working folder."""
    given = settings.input
    return storable(public_location(given) if "://" in given else str(Path(given).expanduser().resolve()))
