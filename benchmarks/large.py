"""Building and loading one token file of more than 2^32 tokens. It needs 50 GB of disk."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import corpora
from benchmarks.harness import Bench, Figure
from corpusmill.encoders import load_encoder
from corpusmill.loader import TokenFile, TokenLoader

_COPIES = 35  # With binaryllm, which gives a token for two bytes.


def figures(bench: Bench) -> Iterator[Figure]:
    documents = [text for source in corpora.texts(bench).values() for text in source if text]

    def fill(folder: Path) -> None:
        content = corpora.jsonl(documents)
        for copy in range(_COPIES):  # Links to one file would be refused as duplicates.
            (folder / f"{copy:02}.jsonl").write_bytes(content)

    command = bench.mill(corpora.made(bench, "large", fill), "binaryllm", "--no-prefect", "--val-fraction", 0)
    usage, file = bench.fresh(*command), TokenFile(bench.out / "large_train.bin")
    last = file.document_at(len(file) - 1)
    is_right = file.origin(last)[1:] == (f"{_COPIES - 1}.jsonl", len(documents) - 1)
    is_right &= np.array_equal(file.document(last)[:-1], load_encoder("binaryllm").encode(documents[-1:])[0])
    loader = TokenLoader(file, seq_len=1024, batch_size=1024)
    starts, rows = [row.start for row in loader.locate(0)], next(iter(loader))["input_ids"]
    is_right &= all(
        np.array_equal(file.tokens[start : start + 1024], row)
        for start, row in zip(starts, rows, strict=True)
    )
    if not is_right or max(starts) < 2**32:
        raise SystemExit("the tokens past 2^32 are not the right ones, or were not reached")
    detail = f"{usage.seconds:.0f} s; its last document and a batch were checked"
    yield Figure(f"One file of {len(file):,} tokens: peak memory", usage.peak_mb, "MB", detail, at_most=1000)
    shutil.rmtree(bench.out)
