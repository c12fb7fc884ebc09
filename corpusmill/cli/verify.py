"""`corpusmill verify`."""

import argparse
from collections import Counter
from contextlib import suppress

from corpusmill.cli.exits import say
from corpusmill.curation.leaks import leaking_sets
from corpusmill.errors import OutputError
from corpusmill.store.destinations import Destination, open_destination
from corpusmill.store.mixes import MIXES_FOLDER
from corpusmill.store.stale import CopyReview
from corpusmill.store.tokenizers import tokenizers_of, warn_of_several
from corpusmill.text import printable
from corpusmill.workers.threads import ThreadPool, Workers


def main(arguments: argparse.Namespace) -> int:
    output = open_destination(arguments.output)
    output.require_readable()
    verdicts, review = [], CopyReview(output)
    with ThreadPool() as pool, Workers(pool) as workers:
        leaks = _leaks(output, workers)
        for prefix, sets in (("", output), (f"{MIXES_FOLDER}/", output.below(MIXES_FOLDER))):
            for name, faults in sets.verify(workers.map):
                manifest = sets.published(name)
                if manifest and not manifest.stale and bool(manifest.mix) == bool(prefix):
                    why = review.why_stale(manifest) if manifest.is_copy else leaks.get(name)
                    faults += [why] if why else []
                verdicts.append(not faults)
                passed = "ok, but partial" if manifest and manifest.partial else "ok"
                for line in [f"FAILED: {fault}" for fault in faults] or [passed]:
                    print(printable(f"{prefix}{name}: {line}"), flush=True)
    for warning in warn_of_several(tokenizers_of(output.manifests())):
        say(f"warning: {warning}")
    if not verdicts:
        raise OutputError(f"{output} holds no manifest, so nothing was checked. Run a build first.")
    return 0 if all(verdicts) else 1


def _leaks(output: Destination, workers: Workers) -> dict[str, str]:
    """By name, the sets that train on validation. Several builds of one source are alternatives, and left out."""
    sets = [its for its in output.manifests() if not its.stale]
    builds = Counter(its.location for its in sets)
    with suppress(OutputError):  # An index is damaged, which the check of its files will tell.
        found = leaking_sets([(output, its) for its in sets if builds[its.location] == 1], workers.map)
        return {its.name: f"{leak} Build it again, which drops that text." for its, leak in found}
    return {}
