"""`corpusmill merge`."""

import argparse

from corpusmill.assemble.merge import merge
from corpusmill.cli.exits import say
from corpusmill.errors import SettingsError
from corpusmill.exports import trainer_lines
from corpusmill.settings.values import resembles_url
from corpusmill.text import printable


def main(arguments: argparse.Namespace) -> int:
    if resembles_url(arguments.output):
        raise SettingsError(
            "--output: merge cannot write to a URL. Give a local file, and upload the set afterwards."
        )
    manifest = merge(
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
    for line in (headline, *trainer_lines(arguments.output.absolute().parent, [manifest])):
        print(printable(line))
    for warning in manifest.findings.warnings:
        say(f"warning: {warning}")
    return 0
