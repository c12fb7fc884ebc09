"""The search for near copies as documents grow in number, on made-up sketches and two threads.

Each search runs in a process of its own, `python -m benchmarks.near_copies SKETCHES`, which prints
its seconds and the documents that it dropped.
"""

import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, Figure, Usage, peak, run
from corpusmill.curation.minhash import SKETCH_BYTES, SketchPage
from corpusmill.curation.near_duplicates import find_near_duplicates

MILLION = 1_000_000
_PAGE = 20_000


def figures(bench: Bench) -> Iterator[Figure]:
    cases = {
        "few": ("distinct", _PAGE),
        "distinct": ("distinct", MILLION),
        "ten million": ("distinct", 10 * MILLION),
        "copies": ("copies", MILLION),
        "boilerplate": ("boilerplate", MILLION),
        "late copies": ("late-copies", MILLION),
    }
    usages = bench.alternate({name: partial(_search, bench, *case) for name, case in cases.items()})
    seconds = {name: statistics.median(float(u.output.split()[0]) for u in usages[name]) for name in cases}

    def against_distinct(work: str, name: str, at_most: float | None) -> Figure:
        dropped = int(usages[name][0].output.split()[1])
        detail = f"{seconds[name]:.2f} against {seconds['distinct']:.2f} s; {dropped:,} dropped"
        return Figure(work, seconds[name] / seconds["distinct"], "times", detail, at_most=at_most)

    more_mb = peak(usages["ten million"]) - peak(usages["few"])
    detail = f"{more_mb:.0f} MB more than for {_PAGE:,}"
    yield Figure("Memory a document, at ten million", more_mb / 10, "bytes", detail, at_most=32)
    yield against_distinct("Time for ten million documents against one million", "ten million", 12)
    yield against_distinct("A million near copies of one page, against distinct ones", "copies", 1)
    yield against_distinct("A million documents that share a band, against distinct ones", "boilerplate", 1)
    yield against_distinct("The near copies again, of a page that is not ranked early", "late copies", None)


def _search(bench: Bench, kind: str, count: int) -> Usage:
    path = bench.scratch / f"sketches-{kind}-{count}"
    if not path.exists() or path.stat().st_size != count * SKETCH_BYTES:
        write_sketches(path, kind, count)
    return run(sys.executable, "-m", "benchmarks.near_copies", path)


def write_sketches(path: Path, kind: str, count: int) -> None:
    """Sketches of unrelated documents are random bytes. Copies have nine bins in ten of the page's."""
    random = np.random.default_rng(0)
    page = random.integers(0, 256, SKETCH_BYTES, np.uint8)
    first_copy = {"copies": 0, "late-copies": _PAGE}.get(kind, count)
    with path.open("wb") as file:
        for start in range(0, count, _PAGE):
            sketches = random.integers(0, 256, (_PAGE, SKETCH_BYTES), np.uint8)
            if kind == "boilerplate":
                sketches[:, :8] = page[:8]
            if start >= first_copy:
                sketches = np.where(random.random(sketches.shape, np.float32) < 0.9, page, sketches)
            if start == first_copy:
                sketches[0] = page
            file.write(sketches.data)


def _main(path: Path) -> None:
    offsets = range(0, path.stat().st_size, _PAGE * SKETCH_BYTES)
    pages = [SketchPage(path, offset, _PAGE, partial(np.ones, _PAGE, np.bool_)) for offset in offsets]
    with path.open("rb") as file:  # Into the system's cache.
        while file.read(1 << 20):
            pass
    with ThreadPoolExecutor(2) as pool:
        find_near_duplicates([pages[0]] * 2, 0.8, path.parent, pool.map)  # Loads every kernel.
        started = time.perf_counter()
        copies = find_near_duplicates(pages, 0.8, path.parent, pool.map)
    print(time.perf_counter() - started, len(copies.dropped))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
