"""Outcomes in the terminal: a run's summary and a mix's plan. Users' text is never read as markup or escapes."""

import sys
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from corpusmill.chat.display import CLOSE, OPEN, with_marks
from corpusmill.cli.exits import print_lines, say
from corpusmill.errors import Diagnostic
from corpusmill.report.wording import Alert, Outcome, describe_drops, list_errors, list_warnings, main_losses
from corpusmill.sources.names import some_of
from corpusmill.store.mixes import MIXES_FOLDER, MixRecord, MixSummary
from corpusmill.store.summary import SourceSummary, Summary
from corpusmill.text import printable


def print_table(
    rows: list[dict[str, str]], total: dict[str, str] | None = None, *, labels: int = 1, **style: Any
) -> None:
    """Each row has its cells by title. The first `labels` columns are text, and the others figures."""
    footer = total if total and len(rows) > 1 else {}
    table = Table(box=box.SIMPLE, show_footer=bool(footer), show_edge=False, pad_edge=False, **style)
    for number, title in enumerate(rows[0]):
        wraps = number < labels and title != "status"
        table.add_column(
            title,
            footer.get(title, ""),
            justify="left" if number < labels else "right",
            overflow="fold" if wraps else "ellipsis",
            no_wrap=not wraps,
        )
    for row in rows:
        red = {"status": "red"} if row.get("status") in ("failed", "would fail") else {}
        table.add_row(*(Text(printable(cell), style=red.get(title, "")) for title, cell in row.items()))
    # When piped, it keeps its full width.
    Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 400).print(
        table
    )


def print_summary(summary: Summary, *, as_json: bool) -> None:
    losses = [] if as_json else main_losses(summary)
    if as_json:
        print(summary.model_dump_json(indent=1, ensure_ascii=True))
    else:
        print_lines(*(f"warning: {loss}" for loss in losses))
        _print_sources(summary.sources)
        kind = "token" if _has_tokens(summary.sources) else "text"
        files = f"{'partial ' * summary.partial}{kind} files".capitalize()
        print_lines(f"{summary.elapsed_s:.1f} s. {files} and report.html are in {summary.output}")
        print_lines(*filter(None, [summary.delimiters, *summary.trainer_lines]))
        for mix in (mix for mix in summary.mixes if mix.is_of_run and mix.sources):
            print()
            print_plan(mix)
            print_outcome(mix)
    sys.stdout.flush()
    _say_reasons(summary)
    for source in summary.sources:
        for note in source.notes:
            say(f"{source.source}: {note}")
        if source.conversation:
            say(f"{source.source}: its first conversation, with what is trained on marked {OPEN}so{CLOSE}:")
            for line in with_marks(source.conversation).splitlines():
                say(f"    {line}")
    say_problems(summary, "failed", said=losses)


def _has_tokens(sources: list[SourceSummary]) -> bool:
    return any(its.train_tokens or its.val_tokens or not its.documents for its in sources)


def _print_sources(sources: list[SourceSummary]) -> None:
    counts = [
        {
            "documents": source.documents,
            "dropped": sum(source.dropped.values()),
            "truncated": source.truncated,
            "train tokens": source.train_tokens,
            "val tokens": source.val_tokens,
            "trained": source.trained_tokens or 0,
            "padding": source.padding_tokens,
            "cut": source.documents_cut,
        }
        for source in sources
    ]
    sums = {title: sum(its[title] for its in counts) for title in counts[0]}
    always = ["documents", "dropped", *["train tokens", "val tokens"] * _has_tokens(sources)]
    titles = [title for title in sums if sums[title] or title in always]
    rows = [
        {"source": source.source, "status": source.status} | {title: f"{its[title]:,}" for title in titles}
        for source, its in zip(sources, counts, strict=True)
    ]
    total = {"source": "total"} | {title: f"{sums[title]:,}" for title in titles}
    drops = describe_drops(*(source.dropped for source in sources))
    print_table(rows, total, labels=2, caption=drops and f"dropped: {drops}", caption_justify="left")


def print_plan(plan: MixRecord, *, is_estimate: bool = False) -> None:
    print_lines(
        f"The plan of {MIXES_FOLDER}/{plan.name}, in tokens{', estimated from a sample' * is_estimate}:"
    )
    print_table([row.cells for row in plan.sources])
    print_lines(*plan.remarks)


def print_outcome(outcome: MixSummary) -> None:
    print_lines(f"{outcome.status}: {outcome.file}", *outcome.trainer_lines)


def _say_reasons(summary: Summary) -> None:
    """Why each output was built again, with each reason once. A change of settings is a warning already."""
    names = defaultdict[str, list[str]](list)
    for source in summary.sources:
        if source.reason and all(
            source.reason not in Diagnostic.of(its).arguments for its in source.warnings
        ):
            names[source.reason].append(source.source)
    for mix in summary.mixes:
        if mix.reason:
            names[mix.reason].append(f"{MIXES_FOLDER}/{mix.name}")
    for reason, its in names.items():
        say(f"{some_of(its)}: built again: {reason}.")


def say_problems(outcome: Outcome, failed: str, said: Collection[Alert] = ()) -> None:
    """Errors come last, where they are seen."""
    subjects = defaultdict[str, list[str]](list)  # Sources with one warning share its line.
    for warning in list_warnings(outcome):
        if warning not in said:
            subjects[warning.text] += [warning.subject] if warning.subject else []
    for text, names in subjects.items():
        say(f"warning: {Alert(text, some_of(names) if names else '')}")
    for error in list_errors(outcome, failed):
        say(f"error: {error}")
