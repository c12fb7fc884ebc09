"""`python -m benchmarks [SUITE ...]` prints a Markdown table a suite. Status 1 means a missed target."""

import argparse
import json
import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.chart import draw
from benchmarks.harness import Bench, Figure

SUITES = (
    "default_command",
    "encoding",
    "formats",
    "raw_inputs",
    "memory",
    "bpe",
    "split_rules",
    "scaling",
    "cleaning",
    "web_cleaning",
    "near_copies",
    "large",
    "serial",
    "starting",
    "training",
    "exporting",
    "mixing",
    "chat",
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"Of {', '.join(SUITES)}. By default, all."
    )
    parser.add_argument(
        "--shared", type=Path, default=Path("../shared"), help="Holds corpus/, tokenizers/, reference/."
    )
    parser.add_argument("--scratch", type=Path, help="Keep the inputs here (about 20 GB) for the next run.")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="Draw the latest ratios in --scratch to this SVG file.")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {min(unknown)}")
    if not (arguments.shared / "corpus").is_dir():
        parser.error(f"{arguments.shared} holds no corpus/; pass --shared")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each timed command would compile its imports.
    figures = []
    with tempfile.TemporaryDirectory() as temporary:
        bench = Bench(
            arguments.shared.resolve(), (arguments.scratch or Path(temporary)).resolve(), arguments.runs
        )
        bench.scratch.mkdir(parents=True, exist_ok=True)
        for suite in arguments.suites or SUITES:
            print(f"\n### {suite}\n\n| work | figure | target | detail |\n|---|---:|---:|---|")
            first = len(figures)
            for figure in import_module(f"benchmarks.{suite}").figures(bench):
                figures.append(figure)
                print(_row(figure), flush=True)
            (bench.scratch / f"{suite}.json").write_text(json.dumps(figures[first:]))
        if arguments.chart:
            kept = (path for suite in SUITES if (path := bench.scratch / f"{suite}.json").exists())
            arguments.chart.write_text(
                draw([Figure(*row) for path in kept for row in json.loads(path.read_text())])
            )
    return 0 if all(figure.met for figure in figures) else 1


def _row(figure: Figure) -> str:
    target = (
        f"≥ {figure.at_least:g}" if figure.at_least else f"≤ {figure.at_most:g}" if figure.at_most else ""
    )
    missed = "" if figure.met else " (missed)"
    return f"| {figure.work} | {float(f'{figure.value:.3g}'):g} {figure.unit} | {target}{missed} | {figure.detail} |"


if __name__ == "__main__":
    sys.exit(main())
