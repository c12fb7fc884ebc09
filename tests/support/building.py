"""Making small corpora, building them, and reading the result without corpusmill's own loader."""

import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from corpusmill import Settings, build
from corpusmill.store.destinations import open_destination

ROOT = Path(__file__).resolve().parents[2]
MODEL = ROOT / "examples/tokenizer.model"
BOS, EOS = 65536, 65537  # Of binaryllm.
_SENTENCE = "the river mill grinds grain 강물이 방아를 돌린다 slowly at night 밤에 12 3"


def write_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts), "utf-8")
    return path


def prose(count, seed=0, words=30):
    rng = random.Random(seed)
    return [
        f"{seed}.{n} " + " ".join(rng.choices(_SENTENCE.split(), k=rng.randint(1, words)))
        for n in range(count)
    ]


def pairs(text):
    """binaryllm's ids."""
    data = text.encode()
    return [int.from_bytes(data[at : at + 2], "big") for at in range(0, len(data), 2)]


def settings_in(folder, **options):
    places = {"input": folder / "in", "output": folder / "out", "tokenizer": "binaryllm"}
    return Settings(**places | {"val_fraction": 0, "retries": 0} | options)


def built(folder, **options):
    """Build `folder/in` into `folder/out`, and return the one source's outcome."""
    (outcome,) = build(settings_in(folder, **options)).sources
    assert outcome.error is None
    return outcome


def segments(file):
    """The rows of a token file's index, each with its `tokens`."""
    tokens = np.fromfile(file, manifest_of(file)["dtype"]).tolist()
    bounds = np.fromfile(file.with_suffix(".offsets"), "<u8").tolist()
    rows = pq.read_table(file.with_suffix(".index.parquet")).to_pylist()
    assert bounds == np.cumsum([0, *(row["length"] for row in rows)]).tolist()
    assert bounds[-1] == len(tokens)
    return [
        row | {"tokens": tokens[a:b], "start": a} for row, a, b in zip(rows, bounds, bounds[1:], strict=False)
    ]


def documents(file):
    return [segment["tokens"] for segment in segments(file)]


def manifest_of(file):
    return json.loads(
        file.with_name((file.stem.rpartition("_")[0] or file.stem) + ".manifest.json").read_text()
    )


def contents(folder):
    """The bytes of the files that must be the same on every run."""
    kinds = {".bin", ".offsets", ".parquet", ".fill", ".idx"}
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir()) if path.suffix in kinds}


def verify_folder(output):
    """Each set's name and its faults."""
    return open_destination(output).verify()


def command(*arguments):
    return [sys.executable, "-m", "corpusmill", *map(str, arguments)]


def corpusmill(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=200, **options)
