"""The commands that work on finished datasets: `verify`, `mix`, `merge` and `clean`."""

import argparse
import sys
from collections import Counter
from contextlib import suppress

from corpusmill.assemble.merge import merge as merge_files
from corpusmill.assemble.mix import finished_datasets, prepare_mix, published_mixes
from corpusmill.cli.commands import settings_from
from corpusmill.cli.display import print_outcome, print_plan
from corpusmill.cli.exits import print_lines, say, stop_on_signals
from corpusmill.curation.leaks import leaking_datasets
from corpusmill.errors import OutputError, SettingsError, explain
from corpusmill.exports import trainer_lines
from corpusmill.process import keep_pandas_out
from corpusmill.report.cards import write_cards
from corpusmill.settings import Settings
from corpusmill.settings.values import resembles_url
from corpusmill.sources.locations import absolute
from corpusmill.store.cache import cached_names, remove_parts
from corpusmill.store.destinations import Destination, open_destination
from corpusmill.store.mixes import MIXES_FOLDER, MixSummary
from corpusmill.store.publish import STATE_FOLDER, remove_abandoned_staging
from corpusmill.store.status import StalenessReview
from corpusmill.store.tokenizers import tokenizers_of, warn_of_several
from corpusmill.text import format_bytes
from corpusmill.workers.threads import ThreadPool, Workers


def verify(arguments: argparse.Namespace) -> int:
    output = open_destination(arguments.output)
    output.require_readable()
    verdicts, review = [], StalenessReview(output)
    with ThreadPool() as pool, Workers(pool) as workers:
        leaks = _leaks(output, workers)
        for prefix, folder in (("", output), (f"{MIXES_FOLDER}/", output.below(MIXES_FOLDER))):
            for name, faults in folder.verify(workers.map):
                manifest = folder.published(name)
                if manifest and not manifest.stale and bool(manifest.mix) == bool(prefix):
                    why = review.why_stale(manifest) if manifest.is_derived else leaks.get(name)
                    faults += [why] if why else []
                verdicts.append(not faults)
                passed = "ok, but partial" if manifest and manifest.partial else "ok"
                lines = [f"FAILED: {fault}" for fault in faults] or [passed]
                print_lines(*(f"{prefix}{name}: {line}" for line in lines))
    for warning in warn_of_several(tokenizers_of(output.manifests())):
        say(f"warning: {warning}")
    if not verdicts:
        raise OutputError(f"{output} holds no manifest, so nothing was checked. Run a build first.")
    return 0 if all(verdicts) else 1


def _leaks(output: Destination, workers: Workers) -> dict[str, str]:
    """By name, the datasets that train on validation. Several builds of one source are alternatives, and left out."""
    current = [its for its in output.manifests() if not its.stale]
    builds = Counter(its.location for its in current)
    with suppress(OutputError):  # An index is damaged, which the check of its files will tell.
        found = leaking_datasets([(output, its) for its in current if builds[its.location] == 1], workers.map)
        return {its.name: f"{leak} Build it again, which drops that text." for its, leak in found}
    return {}


def mix(arguments: argparse.Namespace) -> int:
    # A run's config serves here too. No text is read, so its input and tokenizer are never used.
    arguments.input = arguments.tokenizer = "none"
    # The datasets say whether they hold conversations, for which --seq-len alone is enough.
    arguments.chat = True
    settings = settings_from(arguments)
    if arguments.export and settings._text_format:
        raise SettingsError(
            f"--export {settings._text_format}: a mix has only tokens. Pass that to corpusmill run."
        )
    if not settings._each_mix:
        raise SettingsError("There is nothing to mix. Name the sources, as in --mix web=70 --mix code=30.")
    output = open_destination(
        absolute(str(settings.output)), settings.cache_dir and settings.cache_dir.expanduser()
    )
    for its in [settings] if arguments.mix else settings._each_mix:
        _make_mix(output, its, arguments)
    return 0


def _make_mix(output: Destination, settings: Settings, arguments: argparse.Namespace) -> None:
    prepared = prepare_mix(output, finished_datasets(output), settings)
    if arguments.seq_len and not prepared.draft.seq_len:
        raise SettingsError("--seq-len has no effect on a stream: pass --pack blocks or --pack best-fit.")
    if not arguments.json:
        print_plan(prepared.plan)
    if arguments.dry_run:
        draft = prepared.draft
        outcome = MixSummary(
            **dict(prepared.plan), status="planned", partial=draft.partial, warnings=draft.findings.warnings
        )
    else:
        keep_pandas_out()
        with ThreadPool(settings.workers) as pool, Workers(pool) as workers:
            stop_on_signals(pool.stop.set)
            try:
                outcome = prepared.make(workers, before_writing=lambda: prepared.check_leaks(workers))
                outcome = outcome.model_copy(
                    update={"warnings": outcome.warnings + StalenessReview(output).mark()}
                )
                write_cards(output, output.manifests(), published_mixes(output))
            except (OSError, MemoryError) as error:
                raise OutputError(explain(error, prepared.mixes)) from error
    if arguments.json:
        print(outcome.model_dump_json(indent=1, ensure_ascii=True))
    elif arguments.dry_run:
        print("Nothing was written.")
    else:
        print_outcome(outcome)
    sys.stdout.flush()
    for warning in outcome.warnings:
        say(f"warning: {warning}")


def merge(arguments: argparse.Namespace) -> int:
    if resembles_url(arguments.output):
        raise SettingsError(
            "--output: merge cannot write to a URL. Give a local file, and upload the dataset afterwards."
        )
    manifest = merge_files(
        arguments.files,
        arguments.output,
        dtype=arguments.dtype,
        eos_id=arguments.eos_id,
        export=arguments.export,
    )
    (merged,) = manifest.sides.values()
    headline = (
        f"{arguments.output}: {manifest.dtype}; tokens: {merged.tokens:,}; documents: {merged.documents:,}"
    )
    print_lines(headline, *trainer_lines(arguments.output.absolute().parent, [manifest]))
    for warning in manifest.findings.warnings:
        say(f"warning: {warning}")
    return 0


def clean(arguments: argparse.Namespace) -> int:
    output = open_destination(arguments.output, arguments.cache_dir)
    for folder in (output.folder, arguments.cache_dir):
        if folder is not None and not folder.is_dir():
            raise SettingsError(f"{folder} is not a folder. Give the --output or --cache-dir of a run.")
    cache = arguments.cache_dir or output.folder / STATE_FOLDER
    freed, status = 0, 0
    for name in cached_names(cache):
        try:
            freed += remove_parts(cache, name)
        except OutputError as error:
            say(f"error: {error}")
            status = 1
    remove_abandoned_staging(output.folder)
    remove_abandoned_staging(output.below(MIXES_FOLDER).folder)
    print_lines(f"Removed {format_bytes(freed)} of parts from {cache}")
    return status
