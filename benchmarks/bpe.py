"""Whole runs with BPE tokenizers, against datatrove and against the fastest exact library by itself."""

import json
import os
import statistics
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import corpora
from benchmarks.harness import PEERS, Bench, Figure, peak, ratio, run, seconds
from corpusmill.encoders.gigatoken import IDS_PER_INSTANCE

_FLAGS = ["--workers", 2, "--no-prefect", "--json"]


def figures(bench: Bench) -> Iterator[Figure]:
    yield _against_datatrove(bench)
    yield from _against_libraries(bench, "GPT-2", corpora.gpt2(), "tokenizers")
    yield from _against_libraries(
        bench, "Mistral", bench.shared / "tokenizers/mistral_v1.model", "sentencepiece"
    )


def _against_datatrove(bench: Bench) -> Figure:
    folder, tokenizer, sizes = corpora.as_jsonl(bench), corpora.gpt2(), set()

    def counted(pattern: str, *argv: object) -> float:
        usage = bench.fresh(*argv)
        sizes.add(sum(file.stat().st_size for file in bench.out.rglob(pattern)))
        return usage.seconds

    datatrove = [os.environ["PEERS_PYTHON"], PEERS / "with_datatrove.py", folder, tokenizer, bench.out]
    times = bench.alternate(
        {
            "ours": partial(counted, "*.bin", *bench.mill(folder, tokenizer, *_FLAGS)),
            "theirs": partial(counted, "*.ds", *datatrove),
        }
    )
    if len(sizes) != 1:
        raise SystemExit(f"datatrove and corpusmill wrote different numbers of bytes: {sizes}")
    ours, theirs = (statistics.median(times[name]) for name in ("ours", "theirs"))
    return ratio("GPT-2 on JSONL, against datatrove", corpora.text_bytes(bench), ours, theirs, 8)


def _against_libraries(bench: Bench, name: str, tokenizer: Path, reference: str) -> Iterator[Figure]:
    """A library is timed on one copy with its loading left out, which is how it would do on ten different ones."""

    def alone(library: str) -> float:
        python = os.environ["TOKENIZERS_1_PYTHON"] if library == "tokenizers" else sys.executable
        return float(
            run(python, PEERS / "library_alone.py", library, tokenizer, corpora.as_jsonl(bench)).output
        )

    usages = []

    def ours() -> float:
        usages.append(bench.fresh(*bench.mill(corpora.copies(bench), tokenizer, *_FLAGS)))
        return usages[-1].seconds

    times = bench.alternate(
        {"ours": ours} | {library: partial(alone, library) for library in ("gigatoken", reference)}
    )
    tokens = sum(source["train_tokens"] for source in json.loads(usages[0].output)["sources"])
    if name == "GPT-2" and tokens / corpora.COPIES < 2 * IDS_PER_INSTANCE:
        raise SystemExit("gigatoken's caches would live long enough to meet a second copy")
    best, library = min((statistics.median(times[library]), library) for library in ("gigatoken", reference))
    size = corpora.text_bytes(bench) * corpora.COPIES
    yield ratio(
        f"{name}, ten copies, against {library} alone", size, seconds(usages), best * corpora.COPIES, 0.7
    )
    yield Figure(f"{name}, ten copies: peak memory", peak(usages), "MB")
