"""The commands that build: `run`, and `serve`, which runs on demand. Both show their progress."""

import argparse
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console

from corpusmill.cli.commands import settings_from
from corpusmill.cli.display import print_summary
from corpusmill.cli.exits import flag_on_signals, say, stop_on_signals
from corpusmill.errors import SettingsError, Stopped
from corpusmill.process import keep_pandas_out
from corpusmill.runs.plan import plan_run
from corpusmill.runs.run import active_runs
from corpusmill.settings import Settings
from corpusmill.store.summary import Summary
from corpusmill.tasks.corpus import build
from corpusmill.text import format_bytes, printable
from corpusmill.workers.progress import stage_log

_LINE_EVERY_S = 30  # In place of the bar, when standard error is a file.


def run(arguments: argparse.Namespace) -> int:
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
    for active in active_runs():
        active.stop.set()


def _through_prefect(settings: Settings) -> Summary:
    from corpusmill.flows.launch import run_flow

    return run_flow(settings)


def serve(arguments: argparse.Namespace) -> int:
    settings = settings_from(arguments)
    if not 0 < arguments.port < 65536:
        raise SettingsError(f"--port {arguments.port}: no such port. Give one from 1 to 65535.")
    plan_run(settings)
    stop = flag_on_signals()
    with suppress(Stopped), showing_progress():
        from corpusmill.flows.environment import silence_console

        silence_console()
        from corpusmill.flows.serving import cron_schedule

        schedule = cron_schedule(arguments.cron, arguments.timezone)
        from corpusmill.flows.served import Served
        from corpusmill.flows.serving import serve as serve_flow

        serve_flow(Served.from_config(settings, arguments.config), schedule, arguments.port, stop)
    say("Stopped.")
    return 0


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
    painter = threading.Thread(target=_draw_bar if sys.stderr.isatty() else _log_progress, args=[over.wait])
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


def _log_progress(wait: Callable[[float], bool]) -> None:
    started = time.monotonic()
    while not wait(_LINE_EVERY_S):
        if (standing := _standing()) and standing[1]:
            label, done, total = standing
            speed = done / (time.monotonic() - started)
            left = (total - done) / speed
            say(
                f"{format_bytes(done)} of {format_bytes(total)}, {format_bytes(speed)}/s, {left:.0f} s left; {label}"
            )
