"""What a run shows in the terminal. Names and text from the corpus are never read as markup or escapes."""

import logging
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from corpusmill.chat.display import CLOSE, OPEN, with_marks
from corpusmill.cli.exits import say
from corpusmill.errors import Diagnostic
from corpusmill.runs.run import active_runs
from corpusmill.sources.names import some_of
from corpusmill.store.mixes import MIXES_FOLDER
from corpusmill.store.summary import SourceSummary, Summary
from corpusmill.text import format_bytes, printable
from corpusmill.workers.progress import stage_log

if TYPE_CHECKING:
    from corpusmill.estimate.dry_run import Estimate

_LINE_EVERY_S = 30  # In place of the bar, when standard error is a file.


def plain_console() -> Console:
    """Standard output, on which a table keeps its full width when piped."""
    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 400)


class _Messages(logging.Handler):
    """Shows warnings and what a run waits for. A source's stages are on the bar, and its warnings in the summary."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.name != stage_log.name:
            say(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())
        if record.exc_info:
            for line in logging.Formatter().formatException(record.exc_info).splitlines():
                say(line)


@contextmanager
def showing_progress() -> Iterator[None]:
    logger, handler, over = logging.getLogger("corpusmill"), _Messages(), threading.Event()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    painter = threading.Thread(target=_draw_bar if sys.stderr.isatty() else _print_lines, args=[over.wait])
    painter.daemon = True
    painter.start()
    try:
        yield
    finally:
        over.set()
        painter.join()
        logger.removeHandler(handler)
        logger.propagate = True


def _standing() -> tuple[str, int, int] | None:
    """What is going on, and the bytes done of all bytes."""
    sources = [at for run in active_runs() for at in run.progress.values()]
    busy = [f"{at.source}: {at.stage}" for at in sources if at.stage != "waiting" and not at.has_ended]
    if not busy:
        return None
    label = printable(f"{sum(at.has_ended for at in sources)}/{len(sources)} sources, {busy[0]}")
    return label, sum(at.done_bytes for at in sources), sum(at.total_bytes for at in sources)


def _draw_bar(wait: Callable[[float], bool]) -> None:
    from rich import progress as bars

    columns = bars.BarColumn(), bars.DownloadColumn(), bars.TransferSpeedColumn(), bars.TimeRemainingColumn()
    label = bars.TextColumn("{task.description}", markup=False)
    with bars.Progress(
        *columns, label, console=Console(stderr=True), transient=True, auto_refresh=False
    ) as bar:
        task = bar.add_task("", visible=False)
        while not wait(0.2):
            if standing := _standing():
                description, done, total = standing
                bar.update(
                    task, description=description, completed=done, total=total, visible=True, refresh=True
                )


def _print_lines(wait: Callable[[float], bool]) -> None:
    started = time.monotonic()
    while not wait(_LINE_EVERY_S):
        if (standing := _standing()) and standing[1]:
            label, done, total = standing
            speed = done / (time.monotonic() - started)
            left = (total - done) / speed
            say(
                f"{format_bytes(done)} of {format_bytes(total)}, {format_bytes(speed)}/s, {left:.0f} s left; {label}"
            )


def print_summary(summary: Summary, *, as_json: bool) -> None:
    if as_json:
        print(summary.model_dump_json(indent=1, ensure_ascii=True))
    else:
        for name, loss in summary.main_losses:
            print(printable(f"warning: {name}: {loss}"))
        plain_console().print(_table(summary.sources))
        files = "Partial token files" if summary.partial else "Token files"
        print(printable(f"{summary.elapsed_s:.1f} s. {files} and report.html are in {summary.output}"))
        for line in filter(None, [summary.delimiters, *summary.trainer_lines]):
            print(printable(line))
        if summary.mix and summary.mix.sources:
            from corpusmill.cli.mix import print_outcome, print_plan

            print()
            print_plan(summary.mix)
            print_outcome(summary.mix)
    sys.stdout.flush()
    _say_reasons(summary)
    for source in summary.sources:
        for note in source.notes:
            say(f"{source.source}: {note}")
        if source.conversation:
            say(f"{source.source}: its first conversation, with what is trained on marked {OPEN}so{CLOSE}:")
            for line in with_marks(source.conversation).splitlines():
                say(f"    {line}")
    say_problems(summary, "failed", said=[] if as_json else summary.main_losses)
    if summary.error:
        say(f"error: {summary.error}")


def _say_reasons(summary: Summary) -> None:
    """Why each output was built again, with each reason once. A change of settings is a warning already."""
    names = defaultdict[str, list[str]](list)
    for source in summary.sources:
        if source.reason and not any(
            source.reason in Diagnostic.of(its).arguments for its in source.warnings
        ):
            names[source.reason].append(source.source)
    if summary.mix and summary.mix.reason:
        names[summary.mix.reason].append(f"{MIXES_FOLDER}/{summary.mix.name}")
    for reason, its in names.items():
        say(f"{some_of(its)}: built again: {reason}.")


def say_problems(found: "Summary | Estimate", failing: str, said: Collection[tuple[str, str]] = ()) -> None:
    """Errors come last, where they are seen."""
    for source in found.sources:
        for warning in source.warnings:
            if (source.source, warning) not in said:
                say(f"warning: {source.source}: {warning}")
    for warning in [*found.warnings, *(found.mix.warnings if found.mix else [])]:
        say(f"warning: {warning}")
    for source in found.sources:
        if source.error:
            say(f"error: {source.source!r} {failing}: {Diagnostic.of(source.error).about(source.source)}")
    if found.mix and found.mix.error:
        say(f"error: the mix {failing}: {found.mix.error}")


def _table(sources: list[SourceSummary]) -> Table:
    counts = {
        "documents": [source.documents for source in sources],
        "dropped": [sum(source.dropped.values()) for source in sources],
        "truncated": [source.truncated for source in sources],
        "train tokens": [source.train_tokens for source in sources],
        "val tokens": [source.val_tokens for source in sources],
        "trained": [source.trained_tokens or 0 for source in sources],
        "padding": [source.padding_tokens for source in sources],
        "cut": [source.documents_cut for source in sources],
    }
    counts = {
        name: c
        for name, c in counts.items()
        if any(c) or name not in ("truncated", "trained", "padding", "cut")
    }
    table = Table(box=box.SIMPLE, show_footer=len(sources) > 1, show_edge=False, pad_edge=False)
    table.add_column("source", "total", overflow="fold")
    table.add_column("status", no_wrap=True)
    for name, column in counts.items():
        table.add_column(name, f"{sum(column):,}", justify="right", no_wrap=True)
    for row, source in enumerate(sources):
        status = Text(source.status, style="red" if source.status == "failed" else "")
        table.add_row(
            Text(printable(source.source)), status, *(f"{column[row]:,}" for column in counts.values())
        )
    reasons = sorted({reason for source in sources for reason in source.dropped})
    if reasons:
        totals = (
            f"{sum(source.dropped.get(reason, 0) for source in sources):,} {reason}" for reason in reasons
        )
        table.caption, table.caption_justify = f"dropped: {', '.join(totals)}", "left"
    return table
