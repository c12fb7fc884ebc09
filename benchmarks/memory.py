"""Peak memory of the main process, with Prefect, as the corpus grows."""

from collections.abc import Iterator
from functools import partial

from benchmarks import corpora
from benchmarks.harness import Bench, Figure, peak


def figures(bench: Bench) -> Iterator[Figure]:
    def mill(copies: int) -> object:
        command = bench.mill(
            corpora.copies(bench, copies), bench.korean, "--preset", "korean-extra", "--workers", 2
        )
        return bench.fresh(*command, env={"PREFECT_HOME": str(bench.scratch / "prefect")})

    at_one, at_ten = map(
        peak, bench.alternate({str(n): partial(mill, n) for n in (1, corpora.COPIES)}).values()
    )
    yield Figure("Peak memory, ten copies", at_ten, "MB", at_most=1000)
    yield Figure(
        "Peak memory, ten copies against one",
        at_ten / at_one,
        "times",
        f"{at_one:.0f} MB at one",
        at_most=1.2,
    )
