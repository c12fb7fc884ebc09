"""`corpusmill serve`."""

import argparse
import signal
import threading
from contextlib import suppress
from types import FrameType

from corpusmill.cli.display import showing_progress
from corpusmill.cli.exits import say
from corpusmill.cli.flags import settings_from
from corpusmill.errors import SettingsError, Stopped
from corpusmill.runs.plan import plan_run

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def main(arguments: argparse.Namespace) -> int:
    settings = settings_from(arguments)
    if not 0 < arguments.port < 65536:
        raise SettingsError(f"--port {arguments.port}: no such port. Give one from 1 to 65535.")
    plan_run(settings)
    stop = _stop_on_signal()
    with suppress(Stopped), showing_progress():
        from corpusmill.flows.environment import silence_console

        silence_console()
        from corpusmill.flows.deployment import cron_schedule

        schedule = cron_schedule(arguments.cron, arguments.timezone)
        from corpusmill.flows.served import Served
        from corpusmill.flows.serving import serve

        serve(Served.from_config(settings, arguments.config), schedule, arguments.port, stop)
    say("Stopped.")
    return 0


def _stop_on_signal() -> threading.Event:
    """A flag, since libraries can swallow an exception. A second signal ends the process and its server."""
    stop = threading.Event()

    def handle(_number: int, _frame: FrameType | None) -> None:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        stop.set()

    for number in _SIGNALS:
        signal.signal(number, handle)
    return stop
