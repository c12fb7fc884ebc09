"""The work that more cores would not speed up, sampled by py-spy on the worst case: one source, one file."""

import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import corpora
from benchmarks.harness import Bench, Figure

_RATE = 200


def figures(bench: Bench) -> Iterator[Figure]:
    # One worker leaves a core free: py-spy counts a thread that waits for a core as running.
    command = bench.mill(corpora.one_file(bench), bench.korean, "--no-prefect", "--workers", 1)

    def sampled(*flags: str) -> list[tuple[str, float]]:
        """Each stack that was seen running, with its seconds."""
        profile = bench.scratch / "profile.txt"
        spy = [Path(sys.executable).with_name("py-spy"), "record", "--format", "raw", "--rate", _RATE]
        bench.fresh(*spy, "--nonblocking", *flags, "--output", profile, "--", *command)
        rows = (line.rpartition(" ") for line in profile.read_text().splitlines())
        return [(stack, int(count) / _RATE) for stack, _, count in rows]

    def measure() -> tuple[float, float, float]:
        running, under_gil = sampled(), sampled("--gil")
        start_up = sum(time for stack, time in running if _is_start_up(stack))
        serial = sum(time for stack, time in running if not _is_start_up(stack) and not _in_pool(stack))
        serial += sum(time for stack, time in under_gil if not _is_start_up(stack) and _in_pool(stack))
        return serial, start_up, sum(time for _, time in running)

    (runs,) = bench.alternate({"serial": measure}).values()
    serial, start_up, total = (statistics.median(column) for column in zip(*runs, strict=True))
    detail = f"{serial:.2f} of {total - start_up:.1f} core-seconds"
    yield Figure(
        "Under the GIL or on one thread, after start-up",
        100 * serial / (total - start_up),
        "%",
        detail,
        at_most=3,
    )
    yield Figure(
        "Start-up: imports, tables, loading kernels", start_up, "s", f"{start_up / total:.1%} of this run"
    )


def _in_pool(stack: str) -> bool:
    return "Team.submit.<locals>.run" in stack


def _is_start_up(stack: str) -> bool:
    """Done once a process, whatever the size of the corpus."""
    return any(
        mark in stack
        for mark in ("importlib._bootstrap", "encoders/once.py", "encoders/load.py", "numba/core")
    )
