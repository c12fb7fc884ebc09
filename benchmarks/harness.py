"""Timing things in alternation, and stating the result."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

T = TypeVar("T")
Watch = Callable[[int], None]  # Called with the id of a running process, again and again.
PEERS = Path(__file__).parent / "peers"


@dataclass(frozen=True)
class Bench:
    shared: Path  # Holds corpus/, tokenizers/ and reference/.
    scratch: Path
    runs: int

    @property
    def korean(self) -> Path:
        return self.shared / "tokenizers/korean_64k.model"

    @property
    def out(self) -> Path:
        return self.scratch / "out"

    def alternate(self, contenders: Mapping[str, Callable[[], T]]) -> dict[str, list[T]]:
        """Run the contenders in turn, so that a machine's drift falls on all alike."""
        results: dict[str, list[T]] = {name: [] for name in contenders}
        for _ in range(self.runs):
            for name, contender in contenders.items():
                results[name].append(contender())
        return results

    def fresh(
        self, *argv: object, env: Mapping[str, str] | None = None, watch: Watch | None = None
    ) -> "Usage":
        """Run a command that writes to `out`, with nothing there, nothing to flush, and its input in memory."""
        shutil.rmtree(self.out, ignore_errors=True)
        os.sync()
        folders = [path for path in argv if isinstance(path, Path) and path.parent == self.scratch]
        for file in (file for folder in folders for file in folder.rglob("*") if file.is_file()):
            with file.open("rb") as stream:
                while stream.read(1 << 24):
                    pass
        return run(*argv, env=env, watch=watch)

    def mill(self, source: Path, tokenizer: object, *flags: object) -> list[object]:
        return [*CORPUSMILL, "run", source, "--tokenizer", tokenizer, "--output", self.out, *flags]


CORPUSMILL = [sys.executable, "-m", "corpusmill"]


class Usage(NamedTuple):
    seconds: float
    cpu: float
    peak_mb: float  # Of the main process.
    output: str


class Figure(NamedTuple):
    work: str
    value: float
    unit: str
    detail: str = ""
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool:
        return (self.at_least or 0) <= self.value <= (self.at_most or float("inf"))


def run(*argv: object, env: Mapping[str, str] | None = None, watch: Watch | None = None) -> Usage:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started, peak = time.perf_counter(), 0.0
        process = subprocess.Popen(
            list(map(str, argv)), stdout=output, stderr=errors, env={**os.environ, **(env or {})}
        )
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            peak = max(peak, _peak_mb(process.pid))
            if watch:
                watch(process.pid)
            time.sleep(0.01)
        seconds, process.returncode = time.perf_counter() - started, os.waitstatus_to_exitcode(ended[1])
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise SystemExit(f"{argv} failed:\n{errors.read()[-3000:]}")
        return Usage(seconds, ended[2].ru_utime + ended[2].ru_stime, peak, output.read())


def _peak_mb(pid: int) -> float:
    """The high-water mark from /proc. That of `wait4` would include the benchmark's own and any child's."""
    for line in Path(f"/proc/{pid}/status").read_text().splitlines():
        if line.startswith("VmHWM"):
            return int(line.split()[1]) * 1024 / 1e6
    return 0


def seconds(usages: list[Usage]) -> float:
    return statistics.median(usage.seconds for usage in usages)


def peak(usages: list[Usage]) -> float:
    return statistics.median(usage.peak_mb for usage in usages)


def ratio(work: str, size: int, ours: float, theirs: float, at_least: float) -> Figure:
    """From the median seconds of each on `size` bytes of text."""
    detail = f"{size / ours / 1e6:.0f} against {size / theirs / 1e6:.3g} MB/s"
    return Figure(work, theirs / ours, "times", detail, at_least)
