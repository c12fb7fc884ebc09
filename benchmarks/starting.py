"""What a command costs before it does anything."""

import sys
import tempfile
from collections.abc import Iterator

from benchmarks import corpora
from benchmarks.harness import CORPUSMILL, Bench, Figure, Usage, run, seconds


def figures(bench: Bench) -> Iterator[Figure]:
    def compiling() -> Usage:
        with tempfile.TemporaryDirectory() as empty:
            return run(sys.executable, "-m", "corpusmill.warm", env={"NUMBA_CACHE_DIR": empty})

    again = bench.mill(corpora.copies(bench, 1), bench.korean, "--no-prefect")
    bench.fresh(*again)
    runs = bench.alternate(
        {
            "help": lambda: run(*CORPUSMILL, "run", "--help"),
            "again": lambda: run(*again),
            "compile": compiling,
        }
    )
    yield Figure("--help", seconds(runs["help"]), "s", at_most=0.5)
    yield Figure("A run with nothing changed, --no-prefect", seconds(runs["again"]), "s", at_most=1.5)
    yield Figure("Compiling every kernel, once a machine", seconds(runs["compile"]), "s", at_most=15)
