"""The whole command on downloads as they come: a WARC file against resiliparse alone, and a ZIP against its folder."""

import gzip
import json
import os
import re
import shutil
import sys
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import corpora
from benchmarks.harness import PEERS, Bench, Figure, Usage, ratio, run, seconds

COPIES = 500  # Of the sample's 16 pages.
SMALL_FILES = 100_000


def figures(bench: Bench) -> Iterator[Figure]:
    def command(folder: Path) -> list[object]:
        return bench.mill(folder, bench.korean, "--single", "--workers", 2, "--no-prefect")

    def mill(folder: Path) -> Usage:
        return bench.fresh(*command(folder))

    sample = bench.shared / "web/pages.warc"
    mill(sample)  # Compiles the kernels.
    crawl = corpora.made(bench, "raw-warc", partial(_warc, sample.read_bytes()))
    alone = partial(run, sys.executable, PEERS / "resiliparse_alone.py", crawl / "crawl.warc.gz")
    runs = bench.alternate({"ours": partial(mill, crawl), "alone": alone})
    size, ours = sample.stat().st_size * COPIES, seconds(runs["ours"])
    yield ratio(
        "One WARC file, against resiliparse alone on one core", size, ours, seconds(runs["alone"]), 0.8
    )
    cores = sum(usage.cpu for usage in runs["ours"]) / sum(usage.seconds for usage in runs["ours"])
    yield Figure("One WARC file, cores in use", cores, "cores", "of two", at_least=1.5)

    lines = enumerate(corpora.lines(bench)[:SMALL_FILES])
    files = {
        f"{n // 1000:03}/{n:06}.json": json.dumps({"text": text}, ensure_ascii=False) for n, text in lines
    }
    forms = {"zip": _zip, "folder": _folder}
    folders = {name: corpora.made(bench, f"raw-{name}", partial(fill, files)) for name, fill in forms.items()}
    mill(folders["folder"] / "000")  # Compiles the kernels.
    runs = bench.alternate({name: partial(mill, folder) for name, folder in folders.items()})
    size, work = sum(len(text.encode()) for text in files.values()), f"A ZIP of {len(files):,} JSON files"
    yield ratio(f"{work}, against their folder", size, seconds(runs["zip"]), seconds(runs["folder"]), 1)

    def from_disk(folder: Path) -> Usage:
        shutil.rmtree(bench.out)
        os.sync()
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return run(*command(folder))

    runs = bench.alternate({name: partial(from_disk, folder) for name, folder in folders.items()})
    yield ratio("The same, with both read from disk", size, seconds(runs["zip"]), seconds(runs["folder"]), 1)


def _warc(sample: bytes, folder: Path) -> None:
    """Each record is compressed by itself, as Common Crawl's are."""
    records = re.split(rb"(?m)^(?=WARC/1\.0\r$)", sample)[1:]
    (folder / "crawl.warc.gz").write_bytes(b"".join(map(gzip.compress, records)) * COPIES)


def _zip(files: dict[str, str], folder: Path) -> None:
    with zipfile.ZipFile(folder / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path, content in files.items():
            archive.writestr(path, content)


def _folder(files: dict[str, str], folder: Path) -> None:
    for path, content in files.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(content, encoding="utf-8")
