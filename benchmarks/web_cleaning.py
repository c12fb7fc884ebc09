"""Edits, signals and rules on real web pages, on one core, against datatrove and the fastText library."""

import gzip
import json
import os
import statistics
import struct
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks import corpora
from benchmarks.harness import PEERS, Bench, Figure, ratio, run, seconds
from corpusmill import Settings
from corpusmill.curation.cleaning import parse_cleaning, with_own_columns
from corpusmill.curation.derived import signal_column
from corpusmill.curation.signals import EncodedBatch, choose_signals, measure
from corpusmill.readers.types import TextBatch
from corpusmill.tasks.edit import apply_edits

_DEBIAN_PYTHON = "/usr/bin/python3"  # With python3-fasttext.
_ONE_CORE = ["taskset", "-c", min(os.sched_getaffinity(0))]
_COPIES = 30
_PEERS_SHARE = 3  # datatrove gets every third page, since it takes minutes.
_MEMORY = """
import sys, corpusmill.curation.blocklist, corpusmill.curation.fasttext.model, json, psutil
from corpusmill.curation.cleaning import parse_cleaning
from corpusmill.process import return_freed_memory, take_over
from corpusmill.settings.model import FilterOptions
take_over()
for options in map(json.loads, sys.argv[1:]):
    parse_cleaning(FilterOptions(**options)).check()
    return_freed_memory()
    print(psutil.Process().memory_info().rss / 1e6)
"""


def figures(bench: Bench) -> Iterator[Figure]:
    pages, datatrove = _texts(bench, "en_pages"), os.environ.get("MINHASH_PYTHON")
    some = corpora.made(bench, "some-pages", partial(_write, [pages[::_PEERS_SHARE]]))
    languages, classifier = (
        bench.shared / "web/lid.176.ftz",
        corpora.made(bench, "classifier", partial(_train, bench)),
    )
    classifier /= "quality.bin"
    if datatrove:
        theirs = float(run(datatrove, PEERS / "with_datatrove_web.py", "rules", some).output)
        theirs *= _size(pages) / _size(pages[::_PEERS_SHARE][1:])
        yield ratio(
            "web-en, against datatrove", _size(pages), _timed(bench, pages, preset="web-en"), theirs, 200
        )
    mixed = pages + _texts(bench, "ko_excerpts") + _texts(bench, "many_languages")
    for work, model, texts, target in (
        ("A binary classifier", classifier, pages, 10),
        ("lid.176.ftz", languages, mixed, 6),
    ):
        (bench.scratch / "texts.json").write_text(json.dumps(texts))
        theirs = float(
            run(_DEBIAN_PYTHON, PEERS / "with_fasttext.py", model, bench.scratch / "texts.json").output
        )
        ours = _timed(bench, texts, scores={"a": model}, rules={"b": "signals.a_score > 0"})
        yield ratio(f"{work}, against fastText", _size(texts), ours, theirs, target)
    yield from _whole_runs(bench, pages, languages, classifier, some if datatrove else None)
    yield from _memory(bench, languages)


def _texts(bench: Bench, name: str) -> list[str]:
    with gzip.open(bench.shared / f"web/{name}.jsonl.gz") as file:
        return [json.loads(line)["text"] for line in file]


def _size(texts: list[str]) -> int:
    return sum(len(text.encode()) for text in texts)


def _write(files: list[list[str]], folder: Path) -> None:
    for number, texts in enumerate(files):
        (folder / f"{number:02}.jsonl").write_bytes(corpora.jsonl(texts))


def _train(bench: Bench, folder: Path) -> None:
    """By the library, with DCLM's options: 100 dimensions and word pairs."""
    sides = {"good": _texts(bench, "en_c4"), "bad": _texts(bench, "en_pages")[::2]}
    lines = [f"__label__{name} {' '.join(text.split())}\n" for name, texts in sides.items() for text in texts]
    (folder / "train.txt").write_text("".join(np.random.default_rng(0).permutation(np.array(lines, object))))
    run(
        "fasttext",
        "supervised",
        "-input",
        folder / "train.txt",
        "-output",
        folder / "quality",
        "-wordNgrams",
        2,
        "-thread",
        1,
    )


def _timed(bench: Bench, texts: list[str], **options: object) -> float:
    """The median processor time for the edits, signals and rules of one batch, as a run applies them."""
    resolved = Settings(input="in", tokenizer="none", output="out", **options)._options_for(None)
    cleaning, zeros = parse_cleaning(resolved), np.zeros(len(texts), np.uint8)
    signals = choose_signals(resolved, cleaning, None, sketches=False)
    read = TextBatch(pa.array(texts, pa.large_string()), zeros, zeros, zeros, 0, places={0: ""})

    def once() -> float:
        started = time.process_time()
        batch = apply_edits(read, cleaning.edits, None, lambda *_: None)[0]
        encoded = EncodedBatch(batch, {"ids_hash": zeros}, {}, zeros, None)
        columns = measure(encoded, signals)
        for rule in (rule for name, rule in cleaning.rules.items() if name not in cleaning.text_rules):
            rule.holds(with_own_columns(batch, rule, partial(signal_column, columns)), zeros == 0)
        return time.process_time() - started

    once()
    return statistics.median(once() for _ in range(max(bench.runs, 3)))


def _whole_runs(
    bench: Bench, pages: list[str], languages: Path, classifier: Path, some: Path | None
) -> Iterator[Figure]:
    folder = corpora.made(bench, "pages", partial(_write, list(islice(corpora.variants(pages), _COPIES))))
    plain = [*_ONE_CORE, *bench.mill(folder, corpora.gpt2(), "--no-prefect")]
    flags = ["--preset", "web-en", "--preset", "pii", "--near-dedup", "--score", f"lang={languages}"]
    flags += ["--score", f"quality={classifier}::__label__good", "--rule", "quality=signals.quality >= 0.01"]
    flags += ["--rule", "language=signals.lang = 'en' and signals.lang_score >= 0.65"]
    contenders: dict[str, Callable[[], object]] = {
        "plain": partial(bench.fresh, *plain),
        "clean": partial(bench.fresh, *plain, *flags),
        "threshold": partial(run, *plain, *flags, "--rule", "few_words=signals.words >= 80"),
    }
    times = {name: seconds(usages) for name, usages in bench.alternate(contenders).items()}
    for name, work, most in (
        ("clean", "The whole run with both presets, two models and --near-dedup", 5),
        ("threshold", "A new threshold", 0.5),
    ):
        detail = f"{times[name]:.1f} against {times['plain']:.1f} s"
        yield Figure(
            f"{work}: time against a plain run", times[name] / times["plain"], "times", detail, at_most=most
        )
    if some:
        peer = [os.environ["MINHASH_PYTHON"], PEERS / "with_datatrove_web.py", "whole", some, bench.out]
        theirs = bench.fresh(*_ONE_CORE, *peer, languages, classifier, corpora.gpt2()).seconds
        size = _COPIES * _size(pages)
        theirs *= size / _size(pages[::_PEERS_SHARE])
        yield ratio("The whole cleaning run, against datatrove's pipeline", size, times["clean"], theirs, 80)


def _memory(bench: Bench, languages: Path) -> Iterator[Figure]:
    folder = corpora.made(bench, "large-lists", _large_lists)
    (bench.scratch / "one.txt").write_text("example.org")
    small = {"scores": {"a": str(languages)}, "blocklist": {"url": f"{bench.scratch}/one.txt"}}
    for work, options in (
        ("A model of DCLM's size", {"scores": {"a": f"{folder}/model.bin"}}),
        ("A blocklist of five million hosts", {"blocklist": {"url": f"{folder}/hosts.txt"}}),
    ):
        usage = run(sys.executable, "-c", _MEMORY, json.dumps(small), json.dumps(options))
        before, after = map(float, usage.output.split())
        detail = f"{usage.peak_mb - before:.0f} MB more at the peak; the process took {usage.seconds:.1f} s"
        yield Figure(f"{work}: memory once loaded", after - before, "MB", detail, at_most=500)


def _large_lists(folder: Path) -> None:
    """The model has DCLM's shape: 3.7 million words, 2 million buckets and 100 dimensions. Its weights are zeros."""
    (folder / "hosts.txt").write_text("".join(f"site-{number}.example.com\n" for number in range(5_000_000)))
    words, buckets, dim = 3_700_000, 2_000_000, 100
    with (folder / "model.bin").open("wb") as file:
        file.write(struct.pack("<14id", 793712314, 12, dim, 5, 5, 1, 5, 2, 3, 3, buckets, 0, 0, 100, 1e-4))
        file.write(struct.pack("<3i2q", words + 2, words, 2, words, -1))
        file.writelines(b"word%d" % number + struct.pack("<xqb", 1, 0) for number in range(words))
        file.writelines(label + struct.pack("<xqb", 1, 1) for label in (b"__label__hq", b"__label__cc"))
        for rows in (words + buckets, 2):
            file.write(struct.pack("<?2q", False, rows, dim))
            file.truncate(file.seek(4 * rows * dim, 1))
