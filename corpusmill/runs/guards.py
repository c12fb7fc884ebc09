"""What a run does to an output only with --force: replace whole sets with partial ones, or mix tokenizers."""

from corpusmill.errors import SettingsError
from corpusmill.runs.orphans import other_sets
from corpusmill.runs.plan import Job, RunPlan
from corpusmill.sources.names import some_of
from corpusmill.store.manifest import Manifest


def refuse_to_replace_whole(plan: RunPlan, jobs: list[Job]) -> None:
    if not plan.is_trial or plan.settings.force:
        return
    for job in jobs:
        if (previous := plan.output.published(job.name)) and not previous.partial:
            raise SettingsError(
                f"{plan.output} holds a whole set of {job.label}, which --limit would replace with a partial one. "
                "Choose another --output, or pass --force."
            )


def refuse_other_tokenizers(plan: RunPlan) -> None:
    """No model can train on a folder whose sets were made by two tokenizers."""
    if plan.settings.force or plan.settings.train_file:  # The second names one file, not a folder's set.
        return

    def is_ours(manifest: Manifest | None) -> bool:
        return bool(
            manifest
            and manifest.tokenizer
            and manifest.tokenizer.fingerprint == plan.encoder.info.fingerprint
        )

    others = [its for its in other_sets(plan, {job.name for job in plan.jobs}) if not is_ours(its)]
    if others and not all(is_ours(plan.output.published(job.name)) for job in plan.jobs):
        made_by = others[0].tokenizer.name if others[0].tokenizer else "another tokenizer"
        first = "Run without --only, choose" if plan.settings.only else "Choose"
        raise SettingsError(
            f"{plan.output} holds {some_of([its.name for its in others])}, made by {made_by}, and this run "
            f"would add tokens of {plan.encoder.info.name}. No model can train on both. "
            f"{first} another --output, or pass --force."
        )


def trial_warnings(plan: RunPlan) -> list[str]:
    if not plan.is_trial:
        return []
    return [
        f"The output is partial: --limit {plan.settings.limit} reads no more than that many records of each "
        "source. Run without it for the whole sets."
    ]
