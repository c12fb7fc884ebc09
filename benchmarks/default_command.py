"""The command that users type, against the last release and tokenize_extra.py, and what keeps it from scaling.

RELEASE_DIR names a folder with the last release's source. Without it, that row is left out.
"""

import hashlib
import os
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from distributed import Client, LocalCluster

from benchmarks import chat, corpora, scaling, serial
from benchmarks.harness import CORPUSMILL, PEERS, Bench, Figure, Usage, peak, ratio, run, seconds

_FLAGS = ["--preset", "korean-extra", "--workers", 2]
_DOCUMENTS = 10_000_000


def figures(bench: Bench) -> Iterator[Figure]:
    yield from _whole_command(bench)
    yield _share_of_the_driver(bench)
    yield serial.figure(bench, "Unigram", bench.korean, at_most=2.5)
    yield chat.two_workers(bench)
    lines = scaling.one_line_documents(bench, _DOCUMENTS)
    plain = bench.fresh(*bench.mill(lines, bench.korean, "--no-prefect"))
    yield from scaling.plans(bench, lines, _DOCUMENTS, peak([plain]))


def _whole_command(bench: Bench) -> Iterator[Figure]:
    home = {"PREFECT_HOME": str(bench.scratch / "prefect")}
    commands = {"default": (CORPUSMILL, home), "plain": (CORPUSMILL, home)}
    if release := os.environ.get("RELEASE_DIR"):
        commands["release"] = [sys.executable, "-P", "-m", "corpusmill"], home | {"PYTHONPATH": release}
    digests = set()

    def mill(name: str, copies: int) -> Usage:
        program, variables = commands[name]
        arguments = bench.mill(corpora.copies(bench, copies), bench.korean, *_FLAGS)[len(CORPUSMILL) :]
        usage = bench.fresh(*program, *arguments, *["--no-prefect"] * (name == "plain"), env=variables)
        digests.add((copies, _digest(bench.out)))
        return usage

    for name in commands.keys() - {"plain"}:  # Kernels and Prefect's database then exist.
        mill(name, 1)
    theirs = _reference_seconds(bench)
    digests.add((1, _digest(bench.out)))
    copies = corpora.copies(bench)
    floors = {
        "bare": partial(bench.fresh, sys.executable, PEERS / "encoding_alone.py", copies, bench.korean),
        "empty": partial(run, sys.executable, PEERS / "prefect_alone.py", len([*copies.iterdir()]), env=home),
    }
    runs = bench.alternate({name: partial(mill, name, corpora.COPIES) for name in commands} | floors)
    if len(digests) != 2:
        raise SystemExit("the token files differ between runs")
    size, default = corpora.text_bytes(bench) * corpora.COPIES, seconds(runs["default"])
    if release:
        yield ratio(
            "The default command, against the release's", size, default, seconds(runs["release"]), 1.4
        )
    yield ratio("The default command, against tokenize_extra.py", size, default, theirs, 12)
    yield ratio("With --no-prefect, against tokenize_extra.py", size, seconds(runs["plain"]), theirs, 15)
    yield Figure("The processor time that Prefect adds", runs["default"][0].cpu - runs["plain"][0].cpu, "s")
    yield ratio(
        "Only reading and encoding, against tokenize_extra.py", size, seconds(runs["bare"]), theirs, 0
    )
    yield Figure("Prefect alone: processor time for as many empty tasks", runs["empty"][0].cpu, "s")


def _reference_seconds(bench: Bench) -> float:
    """For ten copies. It is timed on one, and all but its imports is counted ten times."""
    program = [sys.executable, bench.shared / "reference/tokenize_extra.py"]
    flags = ["--input_dir", corpora.copies(bench, 1), "--auto_scan", "--output_dir", bench.out]
    whole = bench.fresh(*program, *flags, "--tokenizer", bench.korean, "--num_proc", 2).seconds
    start = run(sys.executable, "-c", "import datasets, sentencepiece, tqdm").seconds
    return start + (whole - start) * corpora.COPIES


def _digest(folder: Path) -> tuple[bytes, ...]:
    return tuple(hashlib.sha256(file.read_bytes()).digest() for file in sorted(folder.glob("*.bin")))


def _share_of_the_driver(bench: Bench) -> Figure:
    """Without Prefect. Neither the scheduler's time nor that of starting the cluster is counted."""
    flags = ["--no-prefect", "--near-dedup", "--shuffle", "--mix", "*=1"]
    bench.fresh(*bench.mill(corpora.copies(bench, 1), bench.korean, *flags))  # Compiles the kernels.
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, processes=True, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
    ):
        before = sum(client.run(time.process_time).values())
        flags += ["--dask", cluster.scheduler_address]
        driver = bench.fresh(*bench.mill(corpora.copies(bench), bench.korean, *flags)).cpu
        workers = sum(client.run(time.process_time).values()) - before
    work = "On Dask, with near deduplication, shuffling and a mix: processor time in the driver"
    detail = f"{driver:.1f} core-seconds, and {workers:.1f} on the workers"
    return Figure(work, 100 * driver / (driver + workers), "%", detail, at_most=10)
