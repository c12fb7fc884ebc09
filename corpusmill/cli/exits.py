"""What every command needs, with no slow import: printing lines, its exit status, and stopping on a signal."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

from corpusmill.errors import CorpusmillError, SettingsError, Stopped
from corpusmill.text import printable

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_GRACE_S = 1.2
_said_stopped = threading.Event()


def print_lines(*lines: str) -> None:
    for line in lines:
        print(printable(line), flush=True)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def _say_stopped() -> None:
    _said_stopped.set()
    say(str(Stopped()))


def _end(number: int) -> None:
    try:
        if not _said_stopped.is_set():
            _say_stopped()
    finally:
        os._exit(128 + number)


def exit_status(command: Callable[[], int]) -> int:
    """0 or 1 as the command says; 1 for a fault; 2 for bad settings; 128 plus the number of a signal."""
    try:
        return command()
    except (KeyboardInterrupt, Stopped) as stop:
        _say_stopped()
        return 128 + (stop.args[0] if stop.args else signal.SIGINT)
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (CorpusmillError, OSError) as error:
        say(f"error: {error}")
        return 2 if isinstance(error, SettingsError) else 1


def stop_on_signals(stop: Callable[[], None]) -> None:
    """On Ctrl-C or SIGTERM, call `stop` and unwind.

    A thread can be deep in a library for longer than anyone should wait, so after a short grace the
    process just ends. What it leaves on disk is as safe as after a kill.
    """

    def handle(number: int, _: FrameType | None) -> None:
        stop()
        atexit.register(os._exit, 128 + number)  # The timer cannot cut the interpreter's teardown short.
        last_resort = threading.Timer(_GRACE_S, _end, [number])
        last_resort.daemon = True
        last_resort.start()
        raise KeyboardInterrupt(number)

    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            signal.signal(number, handle)


def flag_on_signals() -> threading.Event:
    """A flag, since libraries can swallow an exception. A second signal ends the process and its server."""
    stop = threading.Event()

    def handle(_number: int, _frame: FrameType | None) -> None:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        stop.set()

    for number in _SIGNALS:
        signal.signal(number, handle)
    return stop
