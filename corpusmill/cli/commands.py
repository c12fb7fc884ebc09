"""The commands and their arguments. Each runs as `main(arguments)` of the module named after it."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import get_args

from corpusmill import __version__
from corpusmill.cli.exits import exit_status
from corpusmill.cli.flags import Parser, add_settings_flags
from corpusmill.process import take_over
from corpusmill.settings.model import Export, MixOptions, Trait, options_with


def main(argv: Sequence[str] | None = None) -> int:
    def dispatch() -> int:
        parser = _parser()
        arguments = parser.parse_args(argv)
        if arguments.command is None:
            parser.print_help(sys.stderr)
            return 2
        status: int = import_module(f"corpusmill.cli.{arguments.command}").main(arguments)
        return status

    if argv is None:
        take_over()
    return exit_status(dispatch)


def _parser() -> argparse.ArgumentParser:
    parser = Parser(prog="corpusmill", description="Turn folders of text into memory-mappable token files.")
    parser.add_argument("--version", action="version", version=f"corpusmill {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, purpose: str, usage: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose, usage=usage, allow_abbrev=False)

    run = command("run", "Build token files.", "%(prog)s INPUT --tokenizer T --output OUT [options]")
    run.add_argument("--dry-run", action="store_true", help="Show sources and estimates, and write nothing.")
    run.add_argument(
        "--no-prefect", action="store_true", help="Run in this process, with no server or history."
    )
    run.add_argument("--json", action="store_true", help="Print the summary alone on standard output.")
    add_settings_flags(run)

    serve = command(
        "serve",
        "Start Prefect's server and UI, and run on demand or by cron.",
        "%(prog)s --config FILE [options]",
    )
    serve.add_argument("--cron", metavar="'0 3 * * *'", help="When to run. By default, only on demand.")
    serve.add_argument(
        "--timezone", metavar="ZONE", help="Of --cron, such as Asia/Seoul. By default, this machine's."
    )
    serve.add_argument(
        "--port", type=int, default=4200, metavar="N", help="On 127.0.0.1. Default: %(default)s."
    )
    add_settings_flags(serve)

    verify = command("verify", "Check token files against their manifests.")
    verify.add_argument("output", metavar="OUT", help="A folder or a URL.")

    show = command(
        "show", "Print a document with the file and row that it came from, or some dropped records."
    )
    show.add_argument("file", type=Path, metavar="FILE", help="A token file, or NAME.dropped.parquet.")
    where = show.add_mutually_exclusive_group()
    where.add_argument("--doc", type=int, metavar="N", help="The document's number, from 0. Default: 0.")
    where.add_argument("--token", type=int, metavar="N", help="A position in the file, from 0.")
    show.add_argument("--tokenizer", metavar="T", help="The tokenizer, if the output has no copy of it.")
    show.add_argument("--dtype", choices=["uint16", "uint32"], help="Of a file that has no manifest.")
    show.add_argument("--eos-id", type=int, metavar="N", help="Ends its documents. Default: the tokenizer's.")
    show.add_argument("--reason", metavar="R", help="Only the records that were dropped for this reason.")
    show.add_argument(
        "--count", type=int, default=5, metavar="N", help="Dropped records for each reason. Default: 5."
    )

    mix = command("mix", "Mix finished token files by weights.", "%(prog)s OUT --mix NAME=WEIGHT [options]")
    mix.add_argument("output", metavar="OUT", help="The --output of a run. A URL needs --cache-dir.")
    mix.add_argument("--dry-run", action="store_true", help="Show the plan, and write nothing.")
    mix.add_argument("--json", action="store_true", help="Print the outcome alone on standard output.")
    add_settings_flags(mix, only={*MixOptions.model_fields, *options_with(Trait.OF_MIX)})

    merge = command("merge", "Join token files into one, with an index and a manifest.")
    merge.add_argument("files", type=Path, nargs="+", metavar="FILE.bin")
    merge.add_argument("--output", type=Path, required=True, metavar="FILE.bin")
    merge.add_argument("--dtype", choices=["uint16", "uint32"], help="Of files that have no manifest.")
    merge.add_argument(
        "--eos-id", type=int, metavar="N", help="Ends documents in files that have no manifest."
    )
    merge.add_argument("--export", action="append", default=[], choices=get_args(Export), help="Repeatable.")

    clean = command("clean", "Remove the cache of encoded parts.")
    clean.add_argument("output", metavar="OUT", help="A folder, or a URL with --cache-dir.")
    clean.add_argument("--cache-dir", type=Path, metavar="DIR", help="If the runs were given one.")
    return parser
