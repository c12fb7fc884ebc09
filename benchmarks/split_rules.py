"""Encoding under the newer pre-tokenizer rules, against Llama 3's: on one thread, in processor time."""

import json
import time
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks import corpora
from benchmarks.harness import Bench, Figure
from corpusmill.encoders import load_encoder
from corpusmill.encoders.bpe.rules import RULES

_BATCHES = 32


def figures(bench: Bench) -> Iterator[Figure]:
    tokenizers = {
        "Llama 3": _llama3_vocabulary(bench, "llama3"),
        "Qwen 3.5's rule and NFC, on Llama 3's vocabulary": _llama3_vocabulary(bench, "qwen3.5", nfc=True),
        "Kimi K2's rule, on Llama 3's vocabulary": _llama3_vocabulary(bench, "kimi"),
        "Tekken's rule, on Llama 3's vocabulary": _llama3_vocabulary(bench, "tekken"),
        "Mistral's tekken.json": Path(str(files("mistral_common") / "data/tekken_240718.json")),
    }
    documents = [text for source in corpora.texts(bench).values() for text in source]
    batches = [pa.array(documents[first::_BATCHES], pa.large_string()) for first in range(_BATCHES)]
    openings = [text[:2000] for text in documents[::200]]
    times = np.zeros((bench.runs, len(tokenizers)))
    for run in range(bench.runs):
        # They are loaded anew for each run, so that their caches have not met the text.
        encoders = list(map(load_encoder, tokenizers.values()))
        for encoder in encoders:
            if not np.array_equal(encoder.encode(openings)[0], encoder.encode_reference(openings)[0]):
                raise SystemExit(f"{encoder.info.name}: the ids differ")
        for batch in batches:
            for number, encoder in enumerate(encoders):
                started = time.process_time()
                encoder.encode(batch)
                times[run, number] += time.process_time() - started
    (_, baseline), *others = zip(tokenizers, np.median(times, axis=0).tolist(), strict=True)
    megabytes = corpora.text_bytes(bench) / 1e6
    for name, seconds in others:
        detail = f"{megabytes / seconds:.0f} against {megabytes / baseline:.0f} MB/s"
        yield Figure(f"{name}: time against Llama 3", seconds / baseline, "times", detail, at_most=1.2)


def _llama3_vocabulary(bench: Bench, rule: str, *, nfc: bool = False) -> Path:
    config = json.loads(corpora.hub_file("HuggingFaceTB/SmolLM3-3B", "tokenizer.json").read_bytes())
    (config["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"],) = RULES[rule].patterns
    path = bench.scratch / f"{rule}-tokenizer.json"
    path.write_text(json.dumps(config | {"normalizer": {"type": "NFC"} if nfc else None}))
    return path
