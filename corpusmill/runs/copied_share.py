"""Telling the user, unasked, how much of each source is copies."""

import json
from contextlib import suppress

from corpusmill.errors import Diagnostic
from corpusmill.runs.plan import RunPlan
from corpusmill.store.checksums import fingerprint
from corpusmill.store.manifest import Manifest
from corpusmill.store.publish import STATE_FOLDER
from corpusmill.store.summary import SourceSummary
from corpusmill.workers.threads import Workers

NOTABLE_SHARE = 0.02
# By source: its copied share, and the source that has most of the originals.
Shares = dict[str, tuple[float, str | None]]


def with_copied_shares(outcomes: list[SourceSummary], plan: RunPlan, workers: Workers) -> list[SourceSummary]:
    """The outcomes with their `copied_share`, and a warning where it is notable."""
    spared = {job.label for job in plan.ranked if job.exempt or (plan.compares_sources and job.options.dedup)}
    shares = _shares(plan, workers) if len(spared) < len(plan.ranked) else {}
    shares |= dict.fromkeys(spared, (0.0, None))

    def completed(outcome: SourceSummary) -> SourceSummary:
        if outcome.status == "failed" or outcome.source not in shares:
            return outcome
        (share, mostly_of), warnings = shares[outcome.source], list(outcome.warnings)
        if share > NOTABLE_SHARE:
            whose = "its own documents" if mostly_of == outcome.source else f"documents in {mostly_of}"
            warnings.append(
                Diagnostic(
                    "duplicated_share",
                    f"about {share:.0%} of its tokens are copies, mostly of {whose}. "
                    "--dedup --dedup-scope corpus drops them.",
                )
            )
        return outcome.model_copy(update={"copied_share": share, "warnings": warnings})

    return list(map(completed, outcomes))


def _shares(plan: RunPlan, workers: Workers) -> Shares:
    """Of every source that has a set in the output. The result is kept for as long as the sets stay."""
    found = ((job, plan.output.published(job.name)) for job in plan.ranked)
    ranked: list[Manifest] = [
        made for job, made in found if made and made.key and not made.stale and made.source == job.label
    ]
    indexes = [
        (made.source, [made.files[side.index_file].blocks for side in made.sides.values()]) for made in ranked
    ]
    key, note = fingerprint(indexes), f"{STATE_FOLDER}/copied-shares.json"
    with suppress(OSError, ValueError, LookupError, TypeError):
        return {
            source: (share, mostly_of) for source, share, mostly_of in json.loads(plan.output.read(note))[key]
        }
    from corpusmill.curation.copied_share import estimate_copied_shares

    # A set that this run did not check may be damaged, or another run may be replacing it.
    with suppress(OSError, ValueError, IndexError):
        files = {
            side.index_file: made.files[side.index_file] for made in ranked for side in made.sides.values()
        }
        with plan.output.on_disk(files, "overlap", workers.map) as folder:
            shares = estimate_copied_shares(folder, ranked, workers)
        rows = [(made.source, *share) for made, share in zip(ranked, shares, strict=True)]
        plan.output.write(note, json.dumps({key: rows}))
        return {source: (share, mostly_of) for source, share, mostly_of in rows}
    return {}
