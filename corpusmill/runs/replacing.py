"""Saying what differs when a finished set is replaced under other settings."""

import json
from typing import Any

from corpusmill.runs.plan import Job, RunPlan
from corpusmill.runs.state import Inputs, recorded_settings
from corpusmill.settings import Settings
from corpusmill.settings.layers import flag_of
from corpusmill.store.manifest import Manifest

_UNTOLD = {"chunk_mb", "single", "loose_files", "benchmarks_key"}  # They change no set, or are no options.


def warn_of_other_settings(previous: Manifest | None, job: Job, plan: RunPlan, inputs: Inputs) -> list[str]:
    """A warning if this job's settings or tokenizer are not those of the set that it replaces."""
    if not previous or not previous.tokenizer or not previous.key:
        return []
    old, new, tokenizer = previous.settings, recorded_settings(job, plan.settings), plan.encoder.info
    changes = []
    if previous.tokenizer.fingerprint != tokenizer.fingerprint:
        both = (f"{its.name} ({its.fingerprint[:12]})" for its in (previous.tokenizer, tokenizer))
        changes.append(f"--tokenizer from {' to '.join(both)}")
    # An option that the set's release did not have was at its default.
    old = {key: _default(key) for key in new} | old
    changes += [
        f"{flag_of(key)} from {_shown(old[key])} to {_shown(value)}"
        for key, value in new.items()
        if key not in _UNTOLD and _shown(old[key]) != _shown(value)
    ]
    if not changes:
        return []
    warning = f"its set is replaced under other settings: {', '.join(changes)}."
    if (val := previous.sides.get("val")) and val.documents and _may_move(old, new, inputs):
        warning += " Documents of its earlier validation can now be in training."
    return [warning]


def _default(key: str) -> Any:
    """A manifest records no similarity unless near copies were sought."""
    return None if key in (*_UNTOLD, "similarity") else Settings.model_fields[key].default


def _may_move(old: dict[str, Any], new: dict[str, Any], inputs: Inputs) -> bool:
    """By hash and with the same seed, a larger fraction keeps every validation document where it was."""
    if old["split"] != new["split"] or new["split"] == "random":
        return True
    return not inputs.listing.validation and (
        old["seed"] != new["seed"] or old["val_fraction"] > new["val_fraction"]
    )


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return f"{value:.15g}"
    return "none" if value in (None, [], {}) else json.dumps(value, ensure_ascii=False, sort_keys=True)
