"""`corpusmill mix`, and how every command shows a mix."""

import argparse
import sys

from rich import box
from rich.table import Table
from rich.text import Text

from corpusmill.assemble.mixing.describe import cells, remarks
from corpusmill.assemble.mixing.mix import finished_sets, prepare_mix
from corpusmill.cli.display import plain_console
from corpusmill.cli.exits import say, stop_on_signals
from corpusmill.cli.flags import settings_from
from corpusmill.errors import OutputError, SettingsError, explain
from corpusmill.process import keep_pandas_out
from corpusmill.sources.locations import absolute
from corpusmill.store.destinations import open_destination
from corpusmill.store.mixes import MIXES_FOLDER, MixRecord, MixSummary
from corpusmill.store.stale import CopyReview
from corpusmill.text import printable
from corpusmill.workers.threads import ThreadPool, Workers


def main(arguments: argparse.Namespace) -> int:
    # A run's config serves here too. No text is read, so its input and tokenizer are never used.
    arguments.input = arguments.tokenizer = "none"
    arguments.chat = (
        True  # The sets say whether they hold conversations, for which --seq-len alone is enough.
    )
    settings = settings_from(arguments)
    if not settings.mix:
        raise SettingsError("There is nothing to mix. Name the sources, as in --mix web=70 --mix code=30.")
    output = open_destination(
        absolute(str(settings.output)), settings.cache_dir and settings.cache_dir.expanduser()
    )
    mix = prepare_mix(output, finished_sets(output), settings)
    if arguments.seq_len and not mix.draft.seq_len:
        raise SettingsError("--seq-len has no effect on a stream: pass --pack blocks or --pack best-fit.")
    if not arguments.json:
        print_plan(mix.plan)
    if arguments.dry_run:
        draft = mix.draft
        outcome = MixSummary(
            **dict(mix.plan), status="planned", partial=draft.partial, warnings=draft.findings.warnings
        )
    else:
        keep_pandas_out()
        with ThreadPool(settings.workers) as pool, Workers(pool) as workers:
            stop_on_signals(pool.stop.set)
            try:
                outcome = mix.make(workers)
                outcome = outcome.model_copy(
                    update={"warnings": outcome.warnings + CopyReview(output).mark()}
                )
            except (OSError, MemoryError) as error:
                raise OutputError(explain(error, mix.mixes)) from error
    if arguments.json:
        print(outcome.model_dump_json(indent=1, ensure_ascii=True))
    elif arguments.dry_run:
        print("Nothing was written.")
    else:
        print_outcome(outcome)
    sys.stdout.flush()
    for warning in outcome.warnings:
        say(f"warning: {warning}")
    return 0


def print_plan(plan: MixRecord, *, is_estimate: bool = False) -> None:
    rows = [cells(row) for row in plan.sources]
    table = Table(box=box.SIMPLE, show_edge=False, pad_edge=False)
    table.add_column("source", overflow="fold")
    for title in list(rows[0])[1:]:
        table.add_column(title, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row.values()))
    print(
        printable(
            f"The plan of {MIXES_FOLDER}/{plan.name}, in tokens{', estimated from a sample' * is_estimate}:"
        )
    )
    plain_console().print(table)
    print("\n".join(map(printable, remarks(plan))), flush=True)


def print_outcome(outcome: MixSummary) -> None:
    for line in (f"{outcome.status}: {outcome.file}", *outcome.trainer_lines):
        print(printable(line))
