"""`tokenize-extra`: the flags and file names of the script tokenize_extra.py, on corpusmill's flow."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from corpusmill.cli.commands import Parser
from corpusmill.cli.exits import exit_status
from corpusmill.errors import SettingsError
from corpusmill.process import take_over
from corpusmill.settings.layers import load_settings


def main(argv: Sequence[str] | None = None) -> int:
    def command() -> int:
        arguments = make_parser().parse_args(argv)
        # Variables meant for `corpusmill run` must not change what this script writes.
        settings = load_settings(_flags(arguments), preset="korean-extra", environ={})
        from corpusmill.cli.run import execute

        return execute(settings, prefect=not arguments.no_prefect)

    if argv is None:
        take_over()
    return exit_status(command)


def make_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="tokenize-extra", description="Tokenize Korean and English text into flat .bin files."
    )
    add = parser.add_argument
    add("--input_dir", required=True, help="One source, or with --auto_scan a folder of sources.")
    add("--auto_scan", action="store_true", help="Build each subdirectory, into --output_dir.")
    add("--text_col", default="text", help="The text field to prefer. Default: %(default)s.")
    outputs = parser.add_mutually_exclusive_group()
    outputs.add_argument(
        "--output", type=Path, help="The training file. By default, two folders above the input."
    )
    outputs.add_argument("--output_dir", type=Path, help="The folder for the files of --auto_scan.")
    add(
        "--tokenizer",
        default=os.environ.get("CORPUSMILL_TOKENIZER") or "tokenizer/korean_64k.model",
        help="A SentencePiece .model. Default: $CORPUSMILL_TOKENIZER, else tokenizer/korean_64k.model.",
    )
    add("--num_proc", type=int, default=8, help="Threads that encode. Default: %(default)s.")
    add("--batch_size", type=int, default=512, help="Accepted and unused: batches go by bytes.")
    add(
        "--val_split",
        type=float,
        default=0.002,
        help="The validation share; 0 for none. Default: %(default)s.",
    )
    add("--seed", type=int, default=42, help="The seed of the split. Default: %(default)s.")
    add("--no_eos", action="store_true", help="Put no EOS after documents.")
    add("--no-prefect", action="store_true", help="Run in this process, with no server or history.")
    return parser


def _flags(arguments: argparse.Namespace) -> dict[str, Any]:
    flags = {
        "input": arguments.input_dir,
        "tokenizer": arguments.tokenizer,
        "text_column": arguments.text_col,
        "workers": arguments.num_proc,
        "val_fraction": arguments.val_split,
        "seed": arguments.seed,
        "eos": not arguments.no_eos,
    }
    if arguments.auto_scan:
        if arguments.output_dir is None:
            raise SettingsError("--auto_scan writes a file for each subdirectory: pass --output_dir.")
        return flags | {"output": arguments.output_dir, "loose_files": False}
    source = Path(arguments.input_dir)
    folder = arguments.output_dir or source.parent.parent
    train = arguments.output or folder / f"korean_extra_{source.name}_train.bin"
    return flags | {"output": train.parent, "train_file": train.name, "single": True}


if __name__ == "__main__":
    sys.exit(main())
