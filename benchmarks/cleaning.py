"""What deduplication and the filters add to a run, and near deduplication against datatrove's."""

import json
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import corpora, scaling
from benchmarks.harness import PEERS, Bench, Figure, Usage, peak, ratio, seconds

_ACROSS = ["--dedup-scope", "corpus"]
_DOCUMENTS = 10_000_000


def figures(bench: Bench) -> Iterator[Figure]:
    yield from _added_time(bench)
    yield from _growth(bench)
    yield _one_page(bench)
    if peer := os.environ.get("MINHASH_PYTHON"):
        yield _against_datatrove(bench, peer)


def _mill(bench: Bench, folder: Path, *flags: object) -> Usage:
    return bench.fresh(*bench.mill(folder, bench.korean, "--no-prefect", "--workers", 2, "--json", *flags))


def _added_time(bench: Bench) -> Iterator[Figure]:
    folder = corpora.made(bench, "marked-copies", partial(_marked_copies, bench))
    filters = ["--near-dedup", *_ACROSS, "--max-repetition", 0.5]
    filters += ["--decontaminate", corpora.made(bench, "benchmark", partial(_benchmark, bench))]
    filters += ["--where", "int_score >= 1 and not contains(url, 'casino')"]
    flags = {"none": [], "exact": ["--dedup", *_ACROSS], "all": filters}
    _mill(bench, folder, *filters)  # Compiles the kernels.
    runs = bench.alternate({name: partial(_mill, bench, folder, *its) for name, its in flags.items()})
    for name, work, most in (
        ("exact", "Exact deduplication across sources", 1.15),
        ("all", "All four filters", 1.6),
    ):
        sources = json.loads(runs[name][0].output)["sources"]
        kept = sum(source["documents"] for source in sources) / sum(source["records"] for source in sources)
        detail = (
            f"{seconds(runs[name]):.1f} against {seconds(runs['none']):.1f} s; {kept:.1%} of records stay"
        )
        yield Figure(
            f"{work}: time against none",
            seconds(runs[name]) / seconds(runs["none"]),
            "times",
            detail,
            at_most=most,
        )


def _growth(bench: Bench) -> Iterator[Figure]:
    """One run each, since memory hardly varies."""
    tenth, whole = (scaling.one_line_documents(bench, count) for count in (_DOCUMENTS // 10, _DOCUMENTS))
    plain = _mill(bench, whole)
    for flag, most in (("--dedup", 24), ("--near-dedup", 32)):
        usage = _mill(bench, whole, flag, *_ACROSS)
        more = (peak([usage]) - peak([plain])) * 1e6 / _DOCUMENTS
        detail = f"{usage.peak_mb:.0f} against {plain.peak_mb:.0f} MB, in {usage.seconds:.1f} s"
        yield Figure(
            f"Ten million documents, {flag}: more memory", more, "bytes a document", detail, at_most=most
        )
    small = _mill(bench, tenth, "--near-dedup", *_ACROSS)
    detail = f"{usage.seconds:.1f} against {small.seconds:.1f} s"
    yield Figure(
        "The same: time against one million", usage.seconds / small.seconds, "times", detail, at_most=12
    )


def _one_page(bench: Bench) -> Figure:
    folders = {
        kind: corpora.made(bench, f"million-{kind}", partial(_million, bench, kind))
        for kind in ("copies", "distinct")
    }
    runs = bench.alternate(
        {kind: partial(_mill, bench, folder, "--near-dedup") for kind, folder in folders.items()}
    )
    copies, distinct = seconds(runs["copies"]), seconds(runs["distinct"])
    dropped = json.loads(runs["copies"][0].output)["sources"][0]["dropped"]["near_duplicate"]
    detail = f"{copies:.1f} against {distinct:.1f} s; {dropped:,} dropped"
    return Figure(
        "A million near copies of one page: time against distinct ones",
        copies / distinct,
        "times",
        detail,
        at_most=1,
    )


def _against_datatrove(bench: Bench, python: str) -> Figure:
    """Our whole command, which also tokenizes, against its four stages. It takes minutes, so it runs once."""
    folder = corpora.as_jsonl(bench)
    (ours,) = bench.alternate({"ours": partial(_mill, bench, folder, "--near-dedup")}).values()
    theirs = bench.fresh(python, PEERS / "with_datatrove_minhash.py", folder, bench.out)
    work = "A whole run with --near-dedup, against datatrove's MinHash"
    return ratio(work, corpora.text_bytes(bench), seconds(ours), theirs.seconds, 75)


def _marked_copies(bench: Bench, folder: Path) -> None:
    """Each copy has a mark and its words in another order, so that none is even a near copy of another."""
    for name, texts in corpora.texts(bench).items():
        for copy, varied in zip(range(corpora.COPIES), corpora.variants(texts), strict=False):
            documents, step = [text.split(" ") for text in varied], copy + 1
            columns = {
                "text": [
                    " ".join([f"[{copy}]", *(" ".join(words[k::step]) for k in range(min(step, len(words))))])
                    for words in documents
                ],
                "int_score": [(number + 1) % 100 for number in range(len(texts))],
                "url": [f"https://example.org/{name}/{number}" for number in range(len(texts))],
            }
            (source := folder / f"{copy:02}_{name}").mkdir()
            if "wikipedia" in name:
                pq.write_table(
                    pa.table(columns), source / "a.parquet", compression="zstd", row_group_size=2000
                )
            else:
                lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in pa.table(columns).to_pylist())
                (source / "a.jsonl").write_text("".join(lines), encoding="utf-8")


def _benchmark(bench: Bench, folder: Path) -> None:
    """Ten thousand items of the corpus's own words. One in a hundred is really in it."""
    lines = [line[:200] for line in corpora.lines(bench) if len(line) > 150][::5][:10_000]
    items = [line if number % 100 == 0 else " ".join(line.split()[::-1]) for number, line in enumerate(lines)]
    (folder / "test.jsonl").write_bytes(corpora.jsonl(items))


def _million(bench: Bench, kind: str, folder: Path) -> None:
    """Documents of sixty words. Copies come after 20,000 others, since the earliest are a quicker case."""
    words = " ".join(corpora.texts(bench)["en_wikipedia"][:300]).split()
    picks = np.random.default_rng(0).integers(0, len(words) - 3, (1_000_000, 20), np.int32)
    if kind == "copies":
        picks[20_000:] = picks[20_000]
    triples = [" ".join(words[at : at + 3]) for at in range(len(words))]
    texts = [
        f"{' '.join(map(triples.__getitem__, row.tolist()))} {number}" for number, row in enumerate(picks)
    ]
    (folder / "all.jsonl").write_bytes(corpora.jsonl(texts))
