"""Child processes for work that holds the GIL: rendering conversations, and finding a web page's main content.

`multiprocessing` would import the user's script again, Dask's workers may not use it, and its children outlive a
killed parent.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar, cast

from corpusmill.process import take_over

R = TypeVar("R")
_POLL_S = 0.1


class Children:
    """Each makes one call at a time, and is kept for the next."""

    def __init__(self) -> None:
        self.idle = list[_Child]()

    def call(self, function: Callable[[], R], check_stop: Callable[[], None] = lambda: None) -> R:
        """The function must pickle. Raises `ChildProcessError` if the child dies."""
        try:
            child = self.idle.pop()
        except IndexError:
            child = _Child()
        try:
            result, error = child.call(function, check_stop)
        except BaseException:
            child.close()  # It may still be at work.
            raise
        self.idle.append(child)
        if error:
            raise error
        return cast(R, result)

    def close(self) -> None:
        while self.idle:
            self.idle.pop().close()


class _Child:
    """It ends when its connection closes."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the parent to handle.
            )

    def call(self, function: Callable[[], object], check_stop: Callable[[], None]) -> Any:
        try:
            self._connection.send(function)
            while not self._connection.poll(_POLL_S):
                check_stop()
            return self._connection.recv()
        except (EOFError, ConnectionError):
            raise ChildProcessError(
                f"a worker's process ended with status {self._process.wait()}. If memory ran out, lower --workers"
            ) from None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()


def _outcome(function: Callable[[], object]) -> tuple[object, Exception | None]:
    try:
        return function(), None
    except Exception as error:
        return None, error


if __name__ == "__main__":
    take_over()
    with suppress(EOFError, ConnectionError), Connection(int(sys.argv[1])) as parent:
        while True:
            parent.send(_outcome(parent.recv()))
