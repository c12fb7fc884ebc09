"""How far a source has come. Workers write it; a progress bar or Prefect's UI polls it."""

import threading
from dataclasses import dataclass, field


@dataclass
class Progress:
    stage: str = "waiting"  # Then detect, tokenize, pack, write (with split), validate, and done or failed.
    total: int = 0  # Stored bytes of input,
    done: int = 0  # and those that are encoded.
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    def advance(self, size: int) -> None:
        with self._lock:
            self.done = min(self.done + size, self.total)
