"""The work that more cores would not speed up, on the worst case: one source, one file, one worker.

The worker's time under the GIL is sampled by py-spy. The other threads' time comes from the kernel's
accounts, since py-spy counts a thread that waits for a core as running.
"""

import statistics
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from benchmarks import corpora
from benchmarks.harness import Bench, Figure

_RATE = 200
_START_UP = ("importlib._bootstrap", "once.<locals>.get", "load_encoder (", "numba/core")


def figures(bench: Bench) -> Iterator[Figure]:
    for family, tokenizer in (("Unigram", bench.korean), ("BPE", corpora.gpt2())):
        yield figure(bench, family, tokenizer, at_most=2)


def figure(bench: Bench, family: str, tokenizer: Path, *, at_most: float) -> Figure:
    command = bench.mill(corpora.one_file(bench), tokenizer, "--no-prefect", "--workers", 1)

    def measure() -> tuple[float, float, float]:
        return _worker_under_gil(bench, command), *_thread_seconds(bench, command)

    (runs,) = bench.alternate({"serial": measure}).values()
    under_gil, others, total = (statistics.median(column) for column in zip(*runs, strict=True))
    detail = f"{under_gil:.2f} under the GIL and {others:.2f} on other threads, of {total:.1f} core-seconds"
    share = 100 * (under_gil + others) / total
    return Figure(
        f"{family}: under the GIL or on one thread, after start-up", share, "%", detail, at_most=at_most
    )


def _worker_under_gil(bench: Bench, command: list[object]) -> float:
    profile = bench.scratch / "profile.txt"
    spy = [Path(sys.executable).with_name("py-spy"), "record", "--format", "raw", "--rate", _RATE]
    bench.fresh(*spy, "--nonblocking", "--gil", "--output", profile, "--", *command)
    rows = (line.rpartition(" ") for line in profile.read_text().splitlines())
    return sum(
        int(count) / _RATE
        for stack, _, count in rows
        if "Workers.submit.<locals>.run" in stack and not any(mark in stack for mark in _START_UP)
    )


def _thread_seconds(bench: Bench, command: list[object]) -> tuple[float, float]:
    """The processor time of all threads but the worker, and of all, after the worker's first second."""
    history: list[dict[str, float]] = [{}]

    def watch(pid: int) -> None:
        with suppress(OSError):  # A thread has just ended.
            threads = Path(f"/proc/{pid}/task").iterdir()
            now = {path.name: int((path / "schedstat").read_text().split()[0]) / 1e9 for path in threads}
            history.append(history[-1] | now)

    bench.fresh(*command, watch=watch)
    last = history[-1]
    worker = max(last, key=last.__getitem__)
    first = next(seconds for seconds in history if seconds.get(worker, 0) > 1)
    total = sum(last.values()) - sum(first.values())
    return total - (last[worker] - first[worker]), total
