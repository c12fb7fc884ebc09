"""Whole runs with each family of tokenizer: against datatrove, the fastest exact library, and korean_64k."""

import os
import statistics
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import corpora
from benchmarks.harness import PEERS, Bench, Figure, peak, ratio, run, seconds
from corpusmill.encoders import load_encoder

_FLAGS = ["--workers", 2, "--no-prefect", "--json"]
_BASELINE = "korean_64k"


def figures(bench: Bench) -> Iterator[Figure]:
    yield from _against_datatrove(bench)
    tokenizers = {  # Each with the libraries that give its ids.
        "Mistral": (bench.shared / "tokenizers/mistral_v1.model", ["gigatoken", "sentencepiece"]),
        "GPT-2": (corpora.gpt2(), ["gigatoken", "tokenizers"]),
        "SmolLM2": (_from_hub("HuggingFaceTB/SmolLM2-135M-Instruct"), ["tokenizers"]),
        "Pythia": (_from_hub("EleutherAI/pythia-70m"), ["tokenizers"]),
        "XLM-R": (_from_hub("FacebookAI/xlm-roberta-base"), ["tokenizers"]),
        _BASELINE: (bench.korean, ["sentencepiece"]),
    }
    for path, _ in tokenizers.values():
        load_encoder(path).encode(["The kernels are compiled before any run is timed."])
    whole = bench.alternate(
        {
            name: partial(bench.fresh, *bench.mill(corpora.copies(bench), path, *_FLAGS))
            for name, (path, _) in tokenizers.items()
        }
    )
    size = corpora.text_bytes(bench) * corpora.COPIES
    for name, (path, libraries) in tokenizers.items():
        ours = seconds(whole[name])
        speeds = bench.alternate(
            {library: partial(_speed_alone, bench, library, path) for library in libraries}
        )
        speed, library = max((statistics.median(each), library) for library, each in speeds.items())
        yield ratio(f"{name}, ten copies, against {library} alone", size, ours, size / speed, 1)
        if name != _BASELINE:
            baseline = seconds(whole[_BASELINE])
            detail = f"{ours:.1f} against {baseline:.1f} s"
            yield Figure(
                f"{name}, ten copies: time against {_BASELINE}", ours / baseline, "times", detail, at_most=2
            )
        yield Figure(f"{name}, ten copies: peak memory", peak(whole[name]), "MB", at_most=1000)


def _from_hub(repository: str) -> Path:
    for name in ("config.json", "tokenizer_config.json"):  # They name the EOS.
        corpora.hub_file(repository, name)
    return corpora.hub_file(repository, "tokenizer.json")


def _speed_alone(bench: Bench, library: str, tokenizer: Path) -> float:
    """Bytes a second on at most one copy, with loading left out, which is how it would do on ten different ones."""
    python = os.environ["TOKENIZERS_1_PYTHON"] if library == "tokenizers" else sys.executable
    return float(run(python, PEERS / "library_alone.py", library, tokenizer, corpora.as_jsonl(bench)).output)


def _against_datatrove(bench: Bench) -> Iterator[Figure]:
    """The default command, with Prefect. datatrove gets one copy, and its rate stands for ten."""
    folder, tokenizer, sizes = corpora.as_jsonl(bench), corpora.gpt2(), set()
    home = {"PREFECT_HOME": str(bench.scratch / "prefect")}
    bench.fresh(*bench.mill(folder, tokenizer), env=home)  # Kernels and Prefect's database then exist.

    def counted(pattern: str, *argv: object) -> float:
        usage = bench.fresh(*argv, env=home)
        sizes.add(sum(file.stat().st_size for file in bench.out.rglob(pattern)))
        return usage.seconds

    datatrove = [os.environ["PEERS_PYTHON"], PEERS / "with_datatrove.py", folder, tokenizer, bench.out]
    times = replace(bench, runs=1).alternate(  # datatrove needs minutes for one run.
        {
            "ours": partial(counted, "*.bin", *bench.mill(folder, tokenizer)),
            "theirs": partial(counted, "*.ds", *datatrove),
        }
    )
    if len(sizes) != 1:
        raise SystemExit(f"datatrove and corpusmill wrote different numbers of bytes: {sizes}")
    ours, theirs = (statistics.median(times[name]) for name in ("ours", "theirs"))
    size, ten = (
        corpora.text_bytes(bench),
        bench.fresh(*bench.mill(corpora.copies(bench), tokenizer), env=home),
    )
    work = "The default command with GPT-2, {}, against datatrove".format
    yield ratio(work("ten copies"), size * corpora.COPIES, ten.seconds, theirs * corpora.COPIES, 8)
    yield ratio(work("one copy"), size, ours, theirs, 8)
