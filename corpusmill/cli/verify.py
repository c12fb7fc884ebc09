"""`corpusmill verify`."""

import argparse
from pathlib import Path

from corpusmill.errors import OutputError, SettingsError
from corpusmill.store.manifest import manifest_path, read_manifest
from corpusmill.store.mixes import MIXES_FOLDER
from corpusmill.store.verify import verify_folder
from corpusmill.text import printable
from corpusmill.workers.threads import ThreadPool, Workers


def main(arguments: argparse.Namespace) -> int:
    if not arguments.output.is_dir():
        raise SettingsError(f"{arguments.output} is not a folder. Give the --output folder of a run.")
    verdicts = []
    with ThreadPool() as pool, Workers(pool) as workers:
        for folder in (Path(), Path(MIXES_FOLDER)):
            for name, faults in verify_folder(arguments.output / folder, map=workers.map):
                verdicts.append(not faults)
                is_partial = (
                    not faults and read_manifest(manifest_path(arguments.output / folder, name)).partial
                )
                for line in [f"FAILED: {fault}" for fault in faults] or ["ok" + ", but partial" * is_partial]:
                    print(printable(f"{folder / name}: {line}"), flush=True)
    if not verdicts:
        raise OutputError(f"{arguments.output} holds no manifest, so nothing was checked. Run a build first.")
    return 0 if all(verdicts) else 1
