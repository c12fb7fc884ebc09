"""`corpusmill run`."""

import argparse

from corpusmill.cli.display import print_summary, showing_progress
from corpusmill.cli.exits import stop_on_signals
from corpusmill.cli.flags import settings_from
from corpusmill.process import keep_pandas_out
from corpusmill.runs.other_datasets import checked_plan
from corpusmill.runs.run import active_runs
from corpusmill.settings import Settings
from corpusmill.store.summary import Summary
from corpusmill.tasks.corpus import build, monitored


def main(arguments: argparse.Namespace) -> int:
    settings = settings_from(arguments)
    if arguments.dry_run:
        from corpusmill.cli.dry_run import dry_run

        return dry_run(settings, as_json=arguments.json)
    return execute(settings, prefect=not arguments.no_prefect, as_json=arguments.json)


def execute(settings: Settings, *, prefect: bool, as_json: bool = False) -> int:
    stop_on_signals(_stop_runs)
    keep_pandas_out()
    with showing_progress():
        summary = _through_prefect(settings) if prefect else build(settings)
    print_summary(summary, as_json=as_json)
    return 0 if summary.ok else 1


def _stop_runs() -> None:
    for run in active_runs():
        run.stop.set()


def _through_prefect(settings: Settings) -> Summary:
    with monitored(settings):
        plan = checked_plan(settings)  # Bad settings should not wait for Prefect to start.
    from corpusmill.flows.launch import run_flow

    return run_flow(plan)
