"""Conversations, against datasets.map with apply_chat_template. Both are whole commands on two cores."""

import json
import random
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks import corpora
from benchmarks.harness import PEERS, Bench, Figure, ratio, seconds

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FILES, _SIZE = 8, 200_000_000
_FLAGS = ["--chat", "--pack", "stream", "--single", "--no-prefect", "--json"]
# The most exchanges in a conversation, and the most characters in a question and in an answer.
_KINDS = {"Conversations of up to three exchanges": (3, 400, 2000), "Short pairs": (1, 150, 500)}


def figures(bench: Bench) -> Iterator[Figure]:
    for kind in _KINDS:
        folder, tokenizer = _inputs(bench, kind)
        ours = bench.mill(folder, tokenizer, *_FLAGS, "--workers", 2)
        theirs = [sys.executable, PEERS / "with_chat_template.py", folder, tokenizer, bench.out]
        bench.fresh(*ours, "--limit", 1000)  # Compiles the kernels.
        runs = bench.alternate({"ours": partial(bench.fresh, *ours), "theirs": partial(bench.fresh, *theirs)})
        (source,) = json.loads(runs["ours"][0].output)["sources"]
        tokens, expected = source["train_tokens"] + source["val_tokens"], int(runs["theirs"][0].output)
        if tokens != expected:
            raise SystemExit(f"{kind}: {tokens:,} tokens, but transformers gives {expected:,}.")
        work = f"{kind}, against datasets.map with apply_chat_template"
        yield ratio(work, source["text_bytes"], seconds(runs["ours"]), seconds(runs["theirs"]), 5)


def two_workers(bench: Bench) -> Figure:
    """On a gigabyte, since a smaller run is largely start-up, which workers do not share."""
    command = bench.mill(*_inputs(bench, kind := next(iter(_KINDS)), 5 * _SIZE), *_FLAGS)
    bench.fresh(*command, "--limit", 1000)  # Compiles the kernels.
    one, two = bench.alternate({n: partial(bench.fresh, *command, "--workers", n) for n in "12"}).values()
    (source,) = json.loads(one[0].output)["sources"]
    return ratio(f"{kind}, two workers against one", source["text_bytes"], seconds(two), seconds(one), 1.6)


def _inputs(bench: Bench, kind: str, size: int = _SIZE) -> tuple[Path, Path]:
    """The conversations and the tokenizer."""
    shape = _KINDS[kind]
    folder = corpora.made(bench, f"chat-{shape[0]}-{size}", partial(_conversations, bench, size, *shape))
    # Saved by transformers, whose class splits digits otherwise than the file does. Both then give the same ids.
    return folder, corpora.made(bench, "smollm2", AutoTokenizer.from_pretrained(_TOKENIZER).save_pretrained)


def _conversations(bench: Bench, size: int, exchanges: int, question: int, answer: int, folder: Path) -> None:
    """Each message is a passage of English Wikipedia, from a random place."""
    text, rng = "\n".join(corpora.texts(bench)["en_wikipedia"]), random.Random(0)

    def message(role: str, longest: int) -> dict[str, str]:
        start = rng.randrange(len(text) - longest)
        return {"role": role, "content": text[start : start + rng.randint(40, longest)]}

    for number in range(_FILES):
        with (folder / f"{number}.jsonl").open("wb") as file:
            while file.tell() < size // _FILES:
                turns = [("user", question), ("assistant", answer)] * rng.randint(1, exchanges)
                record = {"messages": [message(*turn) for turn in turns]}
                file.write(json.dumps(record, ensure_ascii=False).encode() + b"\n")
