"""Warning of finished sets whose verdicts a comparison has changed."""

import shlex
from typing import TYPE_CHECKING

from corpusmill.runs.plan import Job, RunPlan
from corpusmill.runs.state import Inputs

if TYPE_CHECKING:
    from corpusmill.curation.copies import Copies


def warn_of_changed_sets(compared: "list[tuple[Job, Inputs, Copies | None]]", plan: RunPlan) -> list[str]:
    """Takes the sources in rank order."""
    manifests = {job.label: plan.output.published(job.name) for job, _, _ in compared}
    new = {label for label, manifest in manifests.items() if manifest is None}
    robbed, takers, unwritten = [], set(), []
    for job, inputs, copies in compared:
        manifest = manifests[job.label]
        if copies and manifest and manifest.key == inputs.key and manifest.copies_digest != copies.digest:
            if taken_by := new & copies.by_source.keys() - manifest.counts.copies_of.keys():
                robbed.append(job.label)
                takers |= taken_by
            if job not in plan.jobs:
                unwritten.append(job.label)
    warnings = []
    if robbed:
        # The finished sources above them are named too, or their order would change.
        finished = [job.label for job, _, _ in compared if job.label not in new and not job.keeps_copies]
        flags = shlex.join(
            word for label in finished[: finished.index(robbed[-1]) + 1] for word in ("--prefer", label)
        )
        warnings.append(
            f"The finished sets of {', '.join(robbed)} lose documents to the new {', '.join(sorted(takers))}. "
            f"To keep them as they were, pass {flags}."
        )
    if unwritten:
        warnings.append(
            f"The sets of {', '.join(unwritten)} are no longer current, since other documents are now copies. "
            "Run without --only to write them again."
        )
    return warnings
