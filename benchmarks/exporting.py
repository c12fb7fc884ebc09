"""What a text export adds to a run."""

from collections.abc import Iterator
from functools import partial

from benchmarks import corpora
from benchmarks.harness import Bench, Figure, peak, seconds


def figures(bench: Bench) -> Iterator[Figure]:
    plain = bench.mill(corpora.copies(bench), bench.korean, "--no-prefect")
    flags = {"plain": [], "export": ["--export", "parquet"]}
    runs = bench.alternate({name: partial(bench.fresh, *plain, *its) for name, its in flags.items()})
    without, with_export = seconds(runs["plain"]), seconds(runs["export"])
    detail = f"{with_export:.1f} against {without:.1f} s"
    yield Figure("A Parquet export: time against none", with_export / without, "times", detail, at_most=2)
    yield Figure("The same: peak memory", peak(runs["export"]), "MB", f"{peak(runs['plain']):.0f} MB without")
