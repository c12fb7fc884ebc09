"""The commands and their arguments. The flags of settings are made from the model's fields."""

import argparse
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NoReturn, get_args

from pydantic.fields import FieldInfo

from corpusmill import __version__
from corpusmill.cli.exits import exit_status
from corpusmill.errors import SettingsError, flag_of
from corpusmill.process import take_over
from corpusmill.settings import model
from corpusmill.settings.layers import load_settings
from corpusmill.settings.model import Export, Option, Settings, Trait, choices_of, options_with, takes_several

_GROUPS = (
    model.Locations,
    model.ReadOptions,
    model.ChatOptions,
    model.FilterOptions,
    model.CompareOptions,
    model.SplitOptions,
    model.LayoutOptions,
    model.MixOptions,
    model.RunOptions,
)
# The help of run and serve begins with these.
_COMMON = (
    *("input", "tokenizer", "output"),
    *("preset", "near_dedup", "decontaminate", "chat"),
    *("val_fraction", "seq_len", "mix", "mix_tokens", "export", "limit"),
)


class Parser(argparse.ArgumentParser):
    """Reports a bad command line in one line, like any other bad setting."""

    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message}. See {self.prog} --help.")


def main(argv: Sequence[str] | None = None) -> int:
    def dispatch() -> int:
        parser = make_parser()
        arguments = parser.parse_args(argv)
        if arguments.command is None:
            parser.print_help(sys.stderr)
            return 2
        status: int = resolve_name(arguments.function)(arguments)
        return status

    if argv is None:
        take_over()
    return exit_status(dispatch)


def make_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="corpusmill", description="Turn folders of text into memory-mappable token files.")
    parser.add_argument("--version", action="version", version=f"corpusmill {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(function: str, purpose: str, usage: str | None = None) -> argparse.ArgumentParser:
        name = function.partition(":")[2].replace("_", "-")
        added = commands.add_parser(name, help=purpose, description=purpose, usage=usage, allow_abbrev=False)
        added.set_defaults(function=f"corpusmill.cli.{function}")
        return added

    run = command("run:run", "Build token files.", "%(prog)s INPUT --tokenizer T --output OUT [options]")
    run.add_argument("--dry-run", action="store_true", help="Show sources and estimates, and write nothing.")
    run.add_argument(
        "--no-prefect", action="store_true", help="Run in this process, with no server or history."
    )
    run.add_argument("--json", action="store_true", help="Print the summary alone on standard output.")
    _add_settings_flags(run)

    serve = command(
        "run:serve",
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
    _add_settings_flags(serve)

    verify = command("datasets:verify", "Check token files against their manifests.")
    verify.add_argument("output", metavar="OUT", help="A folder or a URL.")

    show = command(
        "show:show", "Print a document with the file and row that it came from, or some dropped records."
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

    mix = command(
        "datasets:mix", "Mix finished token files by weights.", "%(prog)s OUT --mix NAME=WEIGHT [options]"
    )
    mix.add_argument("output", metavar="OUT", help="The --output of a run. A URL needs --cache-dir.")
    mix.add_argument("--dry-run", action="store_true", help="Show the plan, and write nothing.")
    mix.add_argument("--json", action="store_true", help="Print the outcome alone on standard output.")
    _add_settings_flags(mix, only={*model.MixOptions.model_fields, *options_with(Trait.OF_MIX)})

    merge = command("datasets:merge", "Join token files into one, with an index and a manifest.")
    merge.add_argument("files", type=Path, nargs="+", metavar="FILE.bin", help="The token files, in order.")
    merge.add_argument("--output", type=Path, required=True, metavar="FILE.bin", help="The merged file.")
    merge.add_argument("--dtype", choices=["uint16", "uint32"], help="Of files that have no manifest.")
    merge.add_argument(
        "--eos-id", type=int, metavar="N", help="Ends documents in files that have no manifest."
    )
    merge.add_argument("--export", action="append", default=[], choices=get_args(Export), help="Repeatable.")

    tokenizer = command(
        "train_tokenizer:train_tokenizer",
        "Train a BPE tokenizer on a sample of the input.",
        "%(prog)s INPUT --output FOLDER --vocab-size N [options]",
    )
    tokenizer.add_argument("--output", required=True, metavar="FOLDER", help="A new or empty folder.")
    tokenizer.add_argument("--vocab-size", type=int, required=True, metavar="N", help="Such as 32000.")
    reading = model.ReadOptions.model_fields.keys() - model.ChatOptions.model_fields.keys() - {"keep_field"}
    _add_settings_flags(tokenizer, only={"input", "single", "only", "loose_files", "mix", "seed", *reading})

    classifier = command(
        "train_classifier:train_classifier",
        "Train a fastText classifier that tells good text from bad.",
        "%(prog)s --good PATH --bad PATH --output FILE [options]",
    )
    classifier.add_argument("--good", required=True, metavar="PATH", help="Examples of the text to keep.")
    classifier.add_argument(
        "--bad", required=True, metavar="PATH", help="Such as a random part of the crawl."
    )
    classifier.add_argument("--output", required=True, metavar="FILE", help="Such as quality.bin.")
    _add_settings_flags(classifier, only={"seed", *reading})
    for trainer in (tokenizer, classifier):
        trainer.add_argument(
            "--sample-mb",
            type=_sample_size,
            default=100,
            metavar="N",
            help="The most text to train on. Default: 100.",
        )

    clean = command("datasets:clean", "Remove the cache of encoded parts.")
    clean.add_argument("output", metavar="OUT", help="A folder, or a URL with --cache-dir.")
    clean.add_argument("--cache-dir", type=Path, metavar="DIR", help="If the runs were given one.")
    return parser


def _sample_size(text: str) -> float:
    if not 0.001 <= (megabytes := float(text)) <= 1e6:
        raise argparse.ArgumentTypeError("this is no size for a sample. Pass one such as 100")
    return megabytes


def _add_settings_flags(parser: argparse.ArgumentParser, only: Collection[str] = ()) -> None:
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="A TOML file with keys as the flags. Flags beat CORPUSMILL_* variables, which beat this file.",
    )
    if only:
        parser.add_argument("--preset", action="append", metavar="NAME", help="As for run.")
    titles = dict.fromkeys(() if only else _COMMON, "What most runs set")
    for options in _GROUPS:
        for name in options.model_fields:
            is_of_chat = options is model.ReadOptions and name in model.ChatOptions.model_fields
            if (not only or name in only) and not is_of_chat:
                titles.setdefault(name, str(options.__doc__))
    groups = {title: parser.add_argument_group(title) for title in dict.fromkeys(titles.values())}
    for name, title in titles.items():
        field = Settings.model_fields[name]
        if name == "input":
            groups[title].add_argument(name, nargs="?", metavar="INPUT", help=field.description)
        else:
            groups[title].add_argument(flag_of(name), dest=name, **_flag_options(field))


def _flag_options(field: FieldInfo) -> dict[str, Any]:
    """What argparse needs for a field. Values stay text, for the model to check; None means not given."""
    text, option = field.description or "", Option.of(field)
    if field.annotation is bool:
        return {"action": argparse.BooleanOptionalAction, "help": text + (" On by default." * field.default)}
    repeatable = takes_several(field) or Trait.CUMULATIVE in option.traits
    if repeatable:
        text += " Repeatable."
    elif not field.is_required() and field.default is not None:
        text += f" Default: {field.default}."
    choices = choices_of(field.annotation)
    return {
        "action": "append" if repeatable else "store",
        "metavar": f"{{{','.join(choices)}}}" if choices else option.placeholder,
        "help": text.replace("%", "%%"),
    }


def settings_from(arguments: argparse.Namespace) -> Settings:
    given = {name: getattr(arguments, name, None) for name in Settings.model_fields}
    flags = {name: value for name, value in given.items() if value is not None}
    return load_settings(flags, config=arguments.config)
