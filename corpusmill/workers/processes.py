"""Child processes for work that holds the GIL, such as rendering conversations.

`multiprocessing` would import the user's script again, and its children outlive a killed parent.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import TypeVar, cast

from corpusmill.process import keep_pandas_out, take_over

R = TypeVar("R")
_POLL_S = 0.1


class Child:
    """It makes one call at a time, and ends when its connection closes."""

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

    def call(self, function: Callable[[], R], check_stop: Callable[[], None]) -> R:
        try:
            self._connection.send(function)
            while not self._connection.poll(_POLL_S):
                check_stop()
            result, error = self._connection.recv()
        except (EOFError, ConnectionError):
            raise ChildProcessError(
                f"a worker's process ended with status {self._process.wait()}. If memory ran out, lower --workers"
            ) from None
        if error:
            raise error
        return cast(R, result)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()


class Children:
    """Those of a thread pool. One thread at a time needs none, since this process has a GIL too."""

    def __init__(self) -> None:
        self._own_gil, self._idle = threading.Lock(), list[Child]()

    @contextmanager
    def borrow(self, *, may_start: bool) -> Iterator[Child | None]:
        """None tells the caller to do the work itself."""
        if self._own_gil.acquire(blocking=False):
            try:
                yield None
            finally:
                self._own_gil.release()
            return
        child = None
        with suppress(IndexError):
            child = self._idle.pop()
        if not (child or may_start):
            yield None
            return
        child = child or Child()
        try:
            yield child
        except BaseException:
            child.close()  # It may still be at work.
            raise
        self._idle.append(child)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


def _serve(connection: Connection) -> None:
    take_over()
    keep_pandas_out()
    with suppress(EOFError, ConnectionError):
        while True:
            function = connection.recv()
            try:
                outcome = function(), None
            except Exception as error:
                outcome = None, error
            connection.send(outcome)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
