"""The compiled encoders against their peers, on one core and text in memory."""

import time
from collections.abc import Callable, Iterator
from itertools import pairwise, product
from pathlib import Path

import awkward as ak
import gigatoken
import numpy as np
import pyarrow as pa
import sentencepiece

from benchmarks import corpora
from benchmarks.harness import Bench, Figure, ratio
from corpusmill.arrow import string_buffers
from corpusmill.encoders import load_encoder
from corpusmill.readers.types import BATCH_BYTES

# Takes a batch, and gives the call to time. That gives the ids, in any number of arrays.
Peer = Callable[[pa.Array], Callable[[], list[np.ndarray]]]
_KOREAN, _ENGLISH = "ko_wikipedia", "en_wikipedia"


def figures(bench: Bench) -> Iterator[Figure]:
    sources, both = corpora.texts(bench), {_KOREAN: 3, _ENGLISH: 3}
    xlm_roberta = corpora.hub_file("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model")
    for name, model, peer, targets in (
        ("korean_64k", bench.korean, _sentencepiece, dict.fromkeys(sources, 3) | {_KOREAN: 7, _ENGLISH: 6}),
        ("xlm-roberta-base", xlm_roberta, _sentencepiece, both),
        ("t5-small", corpora.hub_file("google-t5/t5-small", "spiece.model"), _sentencepiece, both),
        ("GPT-2", corpora.gpt2(), _gigatoken, {_KOREAN: 2.5, _ENGLISH: 1}),
    ):
        for source, target in targets.items():
            work = f"{name} on {source}, against {peer.__name__.lstrip('_')}"
            yield ratio(work, *_race(bench, model, peer, sources[source]), target)


def _sentencepiece(model: Path) -> Peer:
    library = sentencepiece.SentencePieceProcessor(str(model), num_threads=1)

    def prepare(batch: pa.Array) -> Callable[[], list[np.ndarray]]:
        documents = batch.view(pa.large_binary()).to_pylist()
        return lambda: library.encode_as_numpy(documents)

    return prepare


def _gigatoken(model: Path) -> Peer:
    """It is called in its fastest way, on flat buffers, and keeps its cache of words for a whole source."""
    library = gigatoken.Tokenizer(str(model))

    def prepare(batch: pa.Array) -> Callable[[], list[np.ndarray]]:
        text, bounds = string_buffers(batch)
        documents = ak.Array(
            ak.contents.ListOffsetArray(ak.index.Index64(bounds), ak.contents.NumpyArray(text))
        )
        return lambda: [library.encode_batch(documents, parallel=False).layout.content.data]

    return prepare


def _race(
    bench: Bench, model: Path, load_peer: Callable[[Path], Peer], documents: list[str]
) -> tuple[int, float, float]:
    """The text's size, and the median CPU seconds of corpusmill and of the peer, which alternate batch by batch."""
    texts = pa.array(documents, pa.large_string())
    ends = string_buffers(texts)[1][1:]
    cuts = [0, *np.flatnonzero(np.diff(ends // BATCH_BYTES)) + 1, len(texts)]
    batches = [texts[start:stop] for start, stop in pairwise(cuts)]
    times = np.zeros((bench.runs, 2))
    for run, (number, batch) in product(range(bench.runs), enumerate(batches)):
        if number == 0:
            # Both are loaded anew for each run, so that their caches have not met the text.
            encoder, peer = load_encoder(model), load_peer(model)
            encoder.encode(["warm"])
            peer(pa.array(["warm"], pa.large_string()))()
        theirs, started = peer(batch), time.process_time()
        ids, between = encoder.encode(batch)[0], time.process_time()
        expected = theirs()
        times[run] += between - started, time.process_time() - between
        if not np.array_equal(ids, np.concatenate(expected)):
            raise SystemExit(f"{model}: the ids differ")
    return int(ends[-1]), *np.median(times, axis=0).tolist()
