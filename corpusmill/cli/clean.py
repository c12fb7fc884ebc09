"""`corpusmill clean`."""

import argparse

from corpusmill.cli.exits import say
from corpusmill.errors import OutputError, SettingsError
from corpusmill.store.cache import cached_names, remove_parts
from corpusmill.store.destinations import open_destination
from corpusmill.store.mixes import MIXES_FOLDER
from corpusmill.store.publish import STATE_FOLDER, remove_abandoned_staging
from corpusmill.text import format_bytes, printable


def main(arguments: argparse.Namespace) -> int:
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
    print(printable(f"Removed {format_bytes(freed)} of parts from {cache}"))
    return status
