"""How far a source has come. Workers write it; a progress bar or Prefect's UI polls it."""

import logging
import threading
from dataclasses import dataclass, field
from typing import Any

# The terminal shows these lines as its bar and its table, so they go only to Prefect's log.
stage_log = logging.getLogger(__name__)


@dataclass
class Progress:
    source: str
    stage: str = "waiting"  # Then the name of a stage, and at last "done" or "failed".
    total_bytes: int = 0  # Of the input, as it is stored.
    done_bytes: int = 0
    counts: dict[str, Any] = field(default_factory=dict)  # Of its summary, as far as they are known.
    _tasks_left: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    @property
    def has_ended(self) -> bool:
        return self.stage in ("done", "failed")

    def enter(self, stage: str, detail: str) -> None:
        self.stage = stage
        stage_log.info("%s: %s: %s", self.source, stage, detail)

    def advance(self, size: int) -> None:
        with self._lock:
            self.done_bytes = min(self.done_bytes + size, self.total_bytes)

    def expect(self, tasks: int, size: int) -> None:
        self._tasks_left, self.done_bytes = tasks, 0
        self.stage, self.total_bytes = ("waiting", size) if tasks else ("done", 0)

    def end_task(self, *, failed: bool) -> None:
        with self._lock:
            self._tasks_left -= 1
            if failed:
                self.stage, self.total_bytes = "failed", self.done_bytes
            else:
                self.stage, self.done_bytes = "waiting" if self._tasks_left else "done", self.total_bytes
