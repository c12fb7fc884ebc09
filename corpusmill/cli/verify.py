"""`corpusmill verify`."""

import argparse

from corpusmill.cli.exits import say
from corpusmill.errors import OutputError
from corpusmill.merging.checks import MERGED
from corpusmill.mixing.stale import CopyReview
from corpusmill.store.destinations import open_destination
from corpusmill.store.mixes import MIXES_FOLDER
from corpusmill.store.tokenizers import tokenizers_of, warn_of_several
from corpusmill.text import printable
from corpusmill.workers.threads import ThreadPool, Workers


def main(arguments: argparse.Namespace) -> int:
    output = open_destination(arguments.output)
    output.require_readable()
    verdicts, manifests, review = [], [], CopyReview(output)
    with ThreadPool() as pool, Workers(pool) as workers:
        for prefix, sets in (("", output), (f"{MIXES_FOLDER}/", output.below(MIXES_FOLDER))):
            for name, faults in sets.verify(workers.map):
                manifest = sets.published(name)
                is_copy = manifest and (MERGED in manifest.settings if sets is output else manifest.mix)
                if manifest and is_copy and not manifest.stale and (why := review.why_stale(manifest)):
                    faults.append(why)
                verdicts.append(not faults)
                manifests += [manifest] if sets is output else []
                passed = "ok, but partial" if manifest and manifest.partial else "ok"
                for line in [f"FAILED: {fault}" for fault in faults] or [passed]:
                    print(printable(f"{prefix}{name}: {line}"), flush=True)
    for warning in warn_of_several(tokenizers_of(manifests)):
        say(f"warning: {warning}")
    if not verdicts:
        raise OutputError(f"{output} holds no manifest, so nothing was checked. Run a build first.")
    return 0 if all(verdicts) else 1
