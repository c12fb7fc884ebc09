"""Keeping the partial sets of a run with `--limit` from being taken for whole ones, or replacing them."""

from corpusmill.errors import SettingsError
from corpusmill.runs.plan import Job, RunPlan


def refuse_to_replace_whole(plan: RunPlan, jobs: list[Job]) -> None:
    if not plan.is_trial or plan.settings.force:
        return
    for job in jobs:
        if (previous := plan.output.published(job.name)) and not previous.partial:
            raise SettingsError(
                f"{plan.output} holds a whole set of {job.label}, which --limit would replace with a partial one. "
                "Choose another --output, or pass --force."
            )


def trial_warnings(plan: RunPlan) -> list[str]:
    if not plan.is_trial:
        return []
    return [
        f"The output is partial: --limit {plan.settings.limit} reads no more than that many records of each "
        "source. Run without it for the whole sets."
    ]
