"""Packing, and the way from token files to batches."""

import json
import statistics
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import corpora, loading
from benchmarks.harness import PEERS, Bench, Figure, ratio
from corpusmill.assemble.order import Order
from corpusmill.assemble.packing import lay_out
from corpusmill.settings.model import Packing

_PLANNED = 10_000_000
_TEXT_BYTES = 100_000_000


def figures(bench: Bench) -> Iterator[Figure]:
    command = bench.mill(corpora.copies(bench, 1), bench.korean, "--no-prefect", "--json")
    for seq_len in (2048, 8192):
        sources = json.loads(bench.fresh(*command, "--pack", "best-fit", "--seq-len", seq_len).output)[
            "sources"
        ]
        padding, tokens, cut, documents = (
            sum(source[key] for source in sources for key in keys.split())
            for keys in ("padding_tokens", "train_tokens val_tokens", "documents_cut", "documents")
        )
        yield Figure(
            f"Best-fit padding at {seq_len:,}",
            100 * padding / tokens,
            "%",
            f"{cut:,} of {documents:,} documents cut",
        )

    bench.fresh(*command)
    files = sorted(bench.out.glob("*_train.offsets"))
    yield _planning(bench, np.concatenate([np.diff(np.fromfile(file, "<i8")) for file in files]))
    rates = loading.measure(bench.out / "00_ko_wikipedia_train.bin", bench.runs)
    ours, theirs = (statistics.median(rates[name]) / 1e6 for name in ("corpusmill", "memmap"))
    detail = f"{ours:.0f} against {theirs:.0f} million tokens/s"
    yield Figure("TokenLoader, against memmap slicing", ours / theirs, "times", detail, at_least=1)
    yield _dataloader(bench)


def _planning(bench: Bench, lengths: np.ndarray) -> Figure:
    order = Order.of(np.arange(_PLANNED), np.random.default_rng(0).choice(lengths, _PLANNED))

    def plan() -> float:
        started = time.perf_counter()
        lay_out(order, Packing("best-fit", 2048), None)
        return time.perf_counter() - started

    (times,) = bench.alternate({"plan": plan}).values()
    detail = "lengths drawn from the corpus"
    return Figure(
        f"Best-fit plan of {_PLANNED:,} documents", statistics.median(times), "s", detail, at_most=10
    )


def _dataloader(bench: Bench) -> Figure:
    def fill(folder: Path) -> None:
        lines = corpora.lines(bench)
        text = "\n".join(lines[i] for i in np.random.default_rng(0).permutation(len(lines))).encode()
        (folder / "train.txt").write_bytes(text[: text.index(b"\n", _TEXT_BYTES) + 1])

    def ready(module: str) -> float:
        script = [sys.executable, PEERS / "with_dataloader.py", bench.shared / "reference", module]
        return float(bench.fresh(*script, corpora.made(bench, "text", fill), bench.out).output.split()[-1])

    times = bench.alternate(
        {module: partial(ready, module) for module in ("corpusmill.loader.torch", "packed_dataloader")}
    )
    ours, theirs = map(statistics.median, times.values())
    return ratio(
        "create_train_dataloader on 100 MB, against packed_dataloader.py", _TEXT_BYTES, ours, theirs, 5
    )
