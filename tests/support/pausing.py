"""Freezing a real `corpusmill` process at a chosen file operation, so that a test can interfere there."""

import itertools
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager


@contextmanager
def paused_at(pattern, *arguments, nth=1):
    """Yield the process, stopped just before the nth "EVENT PATH [PATH]" that matches."""
    argv = [sys.executable, "-P", __file__, pattern, str(nth), *map(str, arguments)]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            _, status = os.waitpid(process.pid, os.WUNTRACED)
            assert os.WIFSTOPPED(status), f"it never came to {pattern} #{nth}: {process.stderr.read()}"
            yield process
        finally:
            process.kill()


def resume(process):
    """Let it go on, and return its exit status and standard error."""
    process.send_signal(signal.SIGCONT)
    errors = process.communicate(timeout=100)[1]
    return process.returncode, errors


def _run(pattern, nth, *arguments):
    matches, wanted = itertools.count(1), re.compile(pattern)

    def watch(event, args):
        if event in ("open", "os.rename", "os.remove", "os.mkdir"):
            operation = " ".join(
                [event, *(str(arg) for arg in args[:2] if isinstance(arg, str | os.PathLike))]
            )
            if wanted.search(operation) and next(matches) == int(nth):
                signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)
                time.sleep(0.3)  # As if the work were large, so that it does not simply end first.

    from corpusmill.cli import main

    sys.addaudithook(watch)
    return main(arguments)


if __name__ == "__main__":
    sys.exit(_run(*sys.argv[1:]))
