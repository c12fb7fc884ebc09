"""The whole command against the program that it replaces, with the same filters and the same bytes out."""

import hashlib
import sys
from collections.abc import Iterator

from benchmarks import corpora
from benchmarks.harness import Bench, Figure, Usage, ratio, seconds


def figures(bench: Bench) -> Iterator[Figure]:
    ten, one, size = (
        corpora.copies(bench),
        corpora.copies(bench, 1),
        corpora.text_bytes(bench) * corpora.COPIES,
    )
    flags = ["--preset", "korean-extra", "--workers", 2]
    home = {"PREFECT_HOME": str(bench.scratch / "prefect")}
    reference = [
        sys.executable,
        bench.shared / "reference/tokenize_extra.py",
        "--input_dir",
        ten,
        "--auto_scan",
    ]
    reference += ["--output_dir", bench.out, "--tokenizer", bench.korean, "--num_proc", 2]
    digests = set()

    def checked(*argv: object) -> Usage:
        usage = bench.fresh(*argv, env=home)
        digests.add(
            tuple(hashlib.sha256(file.read_bytes()).digest() for file in sorted(bench.out.glob("*.bin")))
        )
        return usage

    bench.fresh(*bench.mill(one, bench.korean, *flags), env=home)  # Kernels and Prefect's database exist.
    runs = bench.alternate(
        {
            "reference": lambda: checked(*reference),
            "plain": lambda: checked(*bench.mill(ten, bench.korean, *flags, "--no-prefect")),
            "prefect": lambda: checked(*bench.mill(ten, bench.korean, *flags)),
        }
    )
    if len(digests) != 1:
        raise SystemExit("the token files differ between runs")
    theirs = seconds(runs["reference"])
    yield ratio(
        "Ten copies, --no-prefect, against tokenize_extra.py", size, seconds(runs["plain"]), theirs, 18
    )
    yield ratio(
        "Ten copies, with Prefect, against tokenize_extra.py", size, seconds(runs["prefect"]), theirs, 12
    )
