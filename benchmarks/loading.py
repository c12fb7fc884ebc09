"""TokenLoader against nanoGPT's way of making a batch: slices of a memory map at random offsets.

The baseline opens its map once and gives inputs and targets as int64. TokenLoader also shuffles
without repeats and makes position ids.
"""

import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from corpusmill.loader import TokenFile, TokenLoader

TOKENS_A_RUN = 200_000_000


def memmap_batches(file: TokenFile, seq_len: int, batch_size: int) -> Iterator[object]:
    data, rng = np.memmap(file.path, file.dtype, "r"), np.random.default_rng(0)
    while True:
        starts = rng.integers(len(data) - seq_len, size=batch_size).tolist()
        x = np.stack([data[i : i + seq_len].astype(np.int64) for i in starts])
        y = np.stack([data[i + 1 : i + 1 + seq_len].astype(np.int64) for i in starts])
        yield x, y


def measure(
    token_file: Path, runs: int = 3, *, seq_len: int = 2048, batch_size: int = 8, tokens: int = TOKENS_A_RUN
) -> dict[str, list[float]]:
    """Tokens a second for each run, the two in alternation, after one run of each to warm the pages."""
    file, batches = TokenFile(token_file), max(tokens // (seq_len * batch_size), 1)
    streams = {
        "corpusmill": iter(TokenLoader(file, seq_len, batch_size)),
        "memmap": memmap_batches(file, seq_len, batch_size),
    }
    rates: dict[str, list[float]] = {name: [] for name in streams}
    for _ in range(runs + 1):
        for name, stream in streams.items():
            start = time.perf_counter()
            done = sum(1 for _ in islice(stream, batches))
            rates[name].append(done * batch_size * seq_len / (time.perf_counter() - start))
    return {name: values[1:] for name, values in rates.items()}
