"""What a command costs before it does anything."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import corpora
from benchmarks.harness import CORPUSMILL, Bench, Figure, Usage, run, seconds

_EXAMPLES = Path(__file__).parents[1] / "examples"


def figures(bench: Bench) -> Iterator[Figure]:
    def uncompiled(*argv: object) -> Usage:
        with tempfile.TemporaryDirectory() as empty:
            return bench.fresh(*argv, env={"NUMBA_CACHE_DIR": empty})

    again = bench.mill(corpora.copies(bench, 1), bench.korean, "--no-prefect")
    example = bench.mill(_EXAMPLES / "corpus", _EXAMPLES / "tokenizer.model", "--no-prefect")
    bench.fresh(*again)
    runs = bench.alternate({"help": lambda: run(*CORPUSMILL, "run", "--help"), "again": lambda: run(*again)})
    runs |= bench.alternate(
        {
            "compile": lambda: uncompiled(sys.executable, "-m", "corpusmill.warm"),
            "first": lambda: uncompiled(*example),
            "later": lambda: bench.fresh(*example),
        }
    )
    yield Figure("--help", seconds(runs["help"]), "s", at_most=0.5)
    yield Figure("A run with nothing changed, --no-prefect", seconds(runs["again"]), "s", at_most=1.5)
    yield Figure("Compiling every kernel ahead of time", seconds(runs["compile"]), "s", at_most=15)
    first, later = seconds(runs["first"]), seconds(runs["later"])
    detail = f"{first:.1f} against {later:.1f} s for the example"
    yield Figure("Compiling within a machine's first run", first - later, "s", detail, at_most=15)
