"""What a build says of itself: its manifest, and its warnings."""

from collections import Counter

from corpusmill.encoders.base import Encoder, TokenizerInfo
from corpusmill.readers.types import ReadPlan
from corpusmill.settings.model import SourceOptions
from corpusmill.store.manifest import Accounts, Findings, InputRecord, Manifest, TokenizerRecord
from corpusmill.store.parts import Part
from corpusmill.tasks.accounts import Ledger
from corpusmill.tasks.detect import Detected, recorded_settings, refreshed
from corpusmill.tasks.jobs import Job
from corpusmill.tasks.write import Written
from corpusmill.text import storable

NOTABLE_UNKNOWN_RATE = 0.01


def gather_findings(
    plan: ReadPlan,
    parts: list[Part],
    ledger: Ledger,
    written: Written,
    encoder: Encoder,
    options: SourceOptions,
) -> Findings:
    unknown: Counter[str] = Counter()
    for part in parts:
        unknown.update(part.unknown_characters)
    commonest = sorted(unknown.items(), key=lambda item: (-item[1], item[0]))[:20]
    warnings = [*map(storable, plan.warnings), *written.warnings]
    if (rate := ledger.sums["unknown_tokens"] / ledger.sums["text_tokens"]) > NOTABLE_UNKNOWN_RATE:
        examples = " ".join(repr(character) for character, _ in commonest[:3])
        warnings.append(
            f"{rate:.1%} of tokens are unknown to the tokenizer{f', most often {examples}' if examples else ''}. "
            "report.html lists the characters."
        )
    for reason, count, what in (
        ("malformed", ledger.dropped["malformed"], "malformed records dropped"),
        ("repaired", ledger.sums["repaired"], "records with invalid bytes, now U+FFFD"),
    ):
        if count:
            warnings.append(f"{what}: {count:,}, first at {ledger.places[reason][0]}.")
    if len({name.lower() for name in plan.text_fields}) > 1 and not options.text_column:
        warnings.append(
            f"its files give their text in different fields: {storable(', '.join(plan.text_fields))}. "
            "If one of them is not text, pass --exclude or --text-column."
        )
    if redone := sum(part.redone for part in parts):
        warnings.append(
            f"{encoder.engine} disagreed with the reference tokenizer in {redone:,} chunks, "
            "which the reference then encoded. Please report this bug."
        )
    return Findings(
        text_fields=[storable(name) for name in plan.text_fields],
        notes=[storable(note) for note in plan.notes],
        warnings=warnings,
        left_out=[(storable(path), storable(why)) for path, why in plan.left_out],
        places=ledger.places,
        lengths=ledger.lengths[: ledger.lengths.nonzero()[0][-1] + 1].tolist(),
        unknown_characters=commonest,
    )


def make_manifest(
    job: Job,
    detected: Detected,
    tokenizer: TokenizerInfo,
    inputs: list[InputRecord],
    chunks: int,
    counts: Accounts,
    findings: Findings,
    written: Written,
) -> Manifest:
    manifest = Manifest(
        name=job.name,
        source=job.label,
        key=detected.key,
        dtype="uint16" if tokenizer.dtype.itemsize == 2 else "uint32",
        tokenizer=TokenizerRecord.model_validate(tokenizer, from_attributes=True),
        bos_id=job.specials.bos,
        eos_id=job.specials.eos,
        pad_id=job.specials.pad,
        pack=job.settings.pack,
        seq_len=job.settings.seq_len,
        settings=recorded_settings(job),
        inputs=inputs,
        chunks=chunks,
        counts=counts,
        findings=findings,
        sides=written.sides,
        exports=list(job.settings.export),
        files=written.files,
    )
    return refreshed(manifest, job, detected.listing)


def replacement_warnings(previous: Manifest | None, manifest: Manifest, removed: list[str]) -> list[str]:
    warnings = []
    if gone := [name for name in removed if not name.endswith(".dropped.parquet")]:
        warnings.append(f"removed what these settings no longer make: {', '.join(gone)}.")
    if previous and previous.location != manifest.location:
        warnings.append(f"replaced an output that was built from {previous.location}.")
    return warnings
