"""The whole command on the same text in other forms, against plain JSON lines."""

import csv
import hashlib
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks import corpora
from benchmarks.harness import Bench, Figure, Usage, ratio, seconds

SMALL_FILES = 100_000


def figures(bench: Bench) -> Iterator[Figure]:
    # CSV reads CRLF as LF, so the text has none, and every form must give the same tokens.
    documents = [text.replace("\r", "") for copy in corpora.copied_texts(bench) for text in copy]
    size = sum(len(text.encode()) for text in documents)
    nested = ["--text-column", "meta.body"]
    runs = _compare(
        bench,
        {
            "jsonl": (partial(_jsonl, documents, lambda text: {"text": text}), []),
            "csv": (partial(_csv, documents), []),
            "nested": (partial(_jsonl, documents, lambda text: {"meta": {"body": text}}), nested),
        },
    )
    yield ratio("One CSV file, against JSONL", size, runs["csv"], runs["jsonl"], 0.5)
    yield ratio("A nested JSON field, against a plain one", size, runs["nested"], runs["jsonl"], 0.8)

    lines = corpora.lines(bench)[:SMALL_FILES]
    runs = _compare(
        bench,
        {
            "lines": (partial(_jsonl, lines, lambda text: {"text": text}), []),
            "small-files": (partial(_small_files, lines), ["--single", "--text-unit", "file"]),
        },
    )
    detail = f"{runs['small-files']:.1f} against {runs['lines']:.1f} s as one JSONL file"
    yield Figure(f"{len(lines):,} small files", runs["small-files"], "s", detail, at_most=10)


def _compare(bench: Bench, forms: dict[str, tuple[Callable[[Path], None], list[str]]]) -> dict[str, float]:
    """The median seconds of a run on each form, which a function writes and some flags read."""
    digests = set()

    def checked(folder: Path, flags: list[str]) -> Usage:
        usage = bench.fresh(*bench.mill(folder, bench.korean, "--workers", 2, "--no-prefect", *flags))
        files = sorted(bench.out.glob("*.bin"))
        digests.add(tuple(hashlib.sha256(file.read_bytes()).digest() for file in files))
        return usage

    contenders = {
        name: partial(checked, corpora.made(bench, f"form-{name}", fill), flags)
        for name, (fill, flags) in forms.items()
    }
    for contender in contenders.values():
        contender()  # Compiles the kernels.
    runs = bench.alternate(contenders)
    if len(digests) != 1:
        raise SystemExit(f"the token files differ between {', '.join(forms)}")
    return {name: seconds(usages) for name, usages in runs.items()}


def _jsonl(documents: list[str], record: Callable[[str], object], folder: Path) -> None:
    with (folder / "all.jsonl").open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record(text), ensure_ascii=False) + "\n" for text in documents)


def _csv(documents: list[str], folder: Path) -> None:
    with (folder / "all.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(documents)])


def _small_files(documents: list[str], folder: Path) -> None:
    for number, text in enumerate(documents):
        (shelf := folder / f"{number // 1000:03}").mkdir(exist_ok=True)
        (shelf / f"{number:06}.txt").write_text(text, encoding="utf-8")
