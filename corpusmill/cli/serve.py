"""`corpusmill serve`."""

import argparse
import signal
from contextlib import suppress
from types import FrameType

from corpusmill.cli.display import showing_progress
from corpusmill.cli.exits import say
from corpusmill.cli.flags import settings_from
from corpusmill.errors import SettingsError
from corpusmill.tasks.jobs import plan_jobs

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def main(arguments: argparse.Namespace) -> int:
    settings = settings_from(arguments)
    if not 0 < arguments.port < 65536:
        raise SettingsError(f"--port {arguments.port}: no such port. Give one from 1 to 65535.")
    plan_jobs(settings)
    for number in _SIGNALS:
        signal.signal(number, _begin_stopping)
    with suppress(KeyboardInterrupt), showing_progress():
        from corpusmill.flows.environment import silence_console

        silence_console()
        from corpusmill.flows.deployment import cron_schedule

        schedule = cron_schedule(arguments.cron, arguments.timezone)
        from corpusmill.flows.serving import serve

        serve(settings, schedule, arguments.port)
    say("Stopped.")
    return 0


def _begin_stopping(_number: int, _frame: FrameType | None) -> None:
    """A second signal ends the process at once, and its server with it."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    raise KeyboardInterrupt
