"""The compiled Unigram encoder against SentencePiece's encode_as_numpy, on one core and text in memory."""

import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import sentencepiece

from benchmarks import corpora
from benchmarks.harness import Bench, Figure, ratio
from corpusmill.encoders import load_encoder
from corpusmill.readers.types import BATCH_BYTES
from corpusmill.settings.model import ReadOptions

_TARGETS = {("korean_64k", "ko_wikipedia"): 7, ("korean_64k", "en_wikipedia"): 6}
_BATCHES_A_CHUNK = round(ReadOptions().chunk_mb * 1e6 / BATCH_BYTES)


def figures(bench: Bench) -> Iterator[Figure]:
    sources, wikipedias = corpora.texts(bench), ["ko_wikipedia", "en_wikipedia"]
    for name, model, its_sources in (
        ("korean_64k", bench.korean, list(dict.fromkeys([*wikipedias, *sources]))),
        (
            "xlm-roberta-base",
            corpora.hub_file("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model"),
            wikipedias,
        ),
        ("t5-small", corpora.hub_file("google-t5/t5-small", "spiece.model"), wikipedias),
    ):
        for source in its_sources:
            size, ours, theirs = _race(bench, model, sources[source])
            yield ratio(
                f"{name} on {source}, against sentencepiece",
                size,
                ours,
                theirs,
                _TARGETS.get((name, source), 3),
            )


def _race(bench: Bench, model: Path, documents: list[str]) -> tuple[int, float, float]:
    raw = [text.encode() for text in documents]
    ends = np.cumsum([len(text) for text in raw])
    cuts = np.flatnonzero(np.diff(ends // BATCH_BYTES)) + 1
    batches = [raw[a:b] for a, b in zip([0, *cuts], [*cuts, len(raw)], strict=True)]
    arrays = [pa.array(batch, pa.large_string()) for batch in batches]
    encoder, library = load_encoder(model), sentencepiece.SentencePieceProcessor(str(model), num_threads=1)
    encoder.encode(["warm"])

    def ours(chunk: slice) -> list[np.ndarray]:
        encoder.forget()  # As the pipeline does.
        return [encoder.encode(array)[0] for array in arrays[chunk]]

    def theirs(chunk: slice) -> list[np.ndarray]:
        return [ids for batch in batches[chunk] for ids in library.encode_as_numpy(batch)]

    times = np.zeros((bench.runs, 2))
    for run, first in product(range(bench.runs), range(0, len(batches), _BATCHES_A_CHUNK)):
        ids = []
        for side, encode in enumerate((ours, theirs)):  # They alternate chunk by chunk.
            started = time.perf_counter()
            ids.append(encode(slice(first, first + _BATCHES_A_CHUNK)))
            times[run, side] += time.perf_counter() - started
        if not np.array_equal(*map(np.concatenate, ids)):
            raise SystemExit(f"{model}: the ids differ")
    return int(ends[-1]), *np.median(times, axis=0).tolist()
