"""How time and memory grow: with workers, documents, files and sources."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from benchmarks import corpora
from benchmarks.harness import Bench, Figure, peak, ratio, seconds

_LINEAR = 1.1  # Ten times the input may take this much more than ten times as long.


def figures(bench: Bench) -> Iterator[Figure]:
    def mill(folder: Path, *flags: object) -> Callable[[], object]:
        return partial(bench.fresh, *bench.mill(folder, bench.korean, "--no-prefect", *flags))

    runs = bench.alternate({workers: mill(corpora.one_file(bench), "--workers", workers) for workers in "12"})
    size = corpora.text_bytes(bench) * corpora.COPIES
    yield ratio(
        "One large JSONL file, two workers against one", size, seconds(runs["2"]), seconds(runs["1"]), 1.8
    )

    for what, count, fill in (
        ("one-line documents", 10_000_000, _documents),
        ("small files", 100_000, _files),
        ("sources", 300, _sources),
    ):
        folders = {
            n: corpora.made(bench, f"{fill.__name__}-{n}", partial(fill, bench, n))
            for n in (count // 10, count)
        }
        small, large = bench.alternate({str(n): mill(folder) for n, folder in folders.items()}).values()
        detail = f"{seconds(large):.1f} against {seconds(small):.1f} s"
        yield Figure(
            f"{count:,} {what}: time against a tenth",
            seconds(large) / seconds(small),
            "times",
            detail,
            at_most=10 * _LINEAR,
        )
        yield Figure(
            f"{count:,} {what}: peak memory", peak(large), "MB", f"{peak(small):.0f} at a tenth", at_most=1000
        )
        if fill is _files:
            yield Figure(f"{count:,} {what} of 20 records: time", seconds(large), "s", at_most=10)
        if fill is _documents:
            yield from plans(bench, folders[count], count, peak(large))


def one_line_documents(bench: Bench, count: int) -> Path:
    return corpora.made(bench, f"_documents-{count}", partial(_documents, bench, count))


def plans(bench: Bench, folder: Path, count: int, base_mb: float) -> Iterator[Figure]:
    for flags in ("--shuffle", "--pack best-fit --seq-len 2048"):
        command = bench.mill(folder, bench.korean, "--no-prefect", *flags.split())
        runs = [bench.fresh(*command)]  # Memory hardly varies.
        detail = f"{peak(runs):.0f} MB and {seconds(runs):.1f} s in all"
        yield Figure(
            f"{count:,} one-line documents with {flags}: more memory",
            max(peak(runs) - base_mb, 0) * 1e6 / count,
            "bytes a document",
            detail,
            at_most=48,
        )


def _short_lines(bench: Bench) -> Iterator[str]:
    return (f"{number} {line[:40]}" for number, line in enumerate(cycle(corpora.lines(bench))))


def _documents(bench: Bench, count: int, folder: Path) -> None:
    lines = _short_lines(bench)
    with (folder / "all.jsonl").open("wb") as file:
        file.writelines(corpora.jsonl(list(islice(lines, 100_000))) for _ in range(count // 100_000))


def _files(bench: Bench, count: int, folder: Path) -> None:
    lines = _short_lines(bench)
    for number in range(count):
        (folder / f"{number:06}.jsonl").write_bytes(corpora.jsonl(list(islice(lines, 20))))


def _sources(bench: Bench, count: int, folder: Path) -> None:
    lines = _short_lines(bench)
    for number in range(count):
        (folder / f"{number:03}").mkdir()
        (folder / f"{number:03}/a.jsonl").write_bytes(corpora.jsonl(list(islice(lines, 10_000))))
