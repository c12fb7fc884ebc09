"""Delta Lake and Iceberg tables, whose folders keep the files of deleted and replaced rows.

A table is read as plain Parquet only if its log shows that every file in its folder is live and whole.
"""

import json
import re
from collections.abc import Collection
from contextlib import suppress

from corpusmill.errors import DataError
from corpusmill.sources import names
from corpusmill.sources.conventions import read_json, within
from corpusmill.sources.locations import Storage, location_parts, parent

_DELTA_COMMIT = re.compile(r"\d{20}\.json")
_ICEBERG_VERSION = re.compile(r"(?:v(\d+)|(\d+)-[\w-]+)(?:\.gz)?\.metadata\.json(?:\.gz)?")


def log_folder(storage: Storage, folder: str, present: Collection[str]) -> str | None:
    """The name of the folder that holds the log, if this folder is a table."""
    if "_delta_log" in present:
        return "_delta_log"
    return "metadata" if "metadata" in present and _newest_iceberg_version(storage, folder) else None


def refuse_deleted_rows(storage: Storage, folder: str, log: str) -> None:
    if log == "_delta_log":
        kind, live = "a Delta Lake", _live_delta_files(storage, within(folder, log))
        reader = "deltalake's DeltaTable(path).to_pyarrow_dataset()"
    else:
        kind, live = "an Iceberg", _live_iceberg_files(storage, folder)
        reader = "pyiceberg's table.scan().to_arrow_batch_reader()"
    if live is None or live != _count_parquet_files(storage, folder):
        raise DataError(
            f"{storage.place(folder)}: this is {kind} table, and its files may hold rows that were deleted or "
            f"replaced. Write its current rows to another folder as Parquet, from {reader} or Spark, and read that."
        )


def refuse_part_of_table(location: str) -> None:
    """Refuse a partition (`year=2020`) or the `data` folder of a table that would be refused whole."""
    while any(name == "data" or "=" in name for name in location_parts(location)[-1:]):
        location = parent(location)
        storage = Storage(location)
        with suppress(OSError):  # The user may have no access above the source.
            present = [name for name in ("_delta_log", "metadata") if storage.entry(name)]
            if log := log_folder(storage, "", present):
                refuse_deleted_rows(storage, "", log)


def _live_delta_files(storage: Storage, log: str) -> int | None:
    """How many files were added, or None unless the log is complete and removes nothing."""
    commits = [entry.name for entry in storage.entries(log) if _DELTA_COMMIT.fullmatch(entry.name)]
    if commits != [f"{version:020}.json" for version in range(len(commits))]:
        return None
    added = 0
    for commit in commits:
        try:
            actions = [json.loads(line) for line in storage.read(within(log, commit)).splitlines() if line]
            if any("remove" in action or action.get("add", {}).get("deletionVector") for action in actions):
                return None
        except (ValueError, TypeError, AttributeError):
            return None
        added += sum("add" in action for action in actions)
    return added


def _live_iceberg_files(storage: Storage, folder: str) -> int | None:
    """How many data files the current snapshot has, or None unless it is known to have no delete files."""
    table = read_json(storage, within(folder, f"metadata/{_newest_iceberg_version(storage, folder)}"))
    with suppress(KeyError, TypeError, ValueError):
        summaries = {snapshot["snapshot-id"]: snapshot["summary"] for snapshot in table["snapshots"]}
        summary = summaries[table["current-snapshot-id"]]
        return None if int(summary["total-delete-files"]) else int(summary["total-data-files"])
    return None


def _newest_iceberg_version(storage: Storage, folder: str) -> str | None:
    path = within(folder, "metadata")
    if (entry := storage.entry(path)) is None or entry.kind != "folder":
        return None
    found = (_ICEBERG_VERSION.fullmatch(entry.name) for entry in storage.entries(path))
    return max(((int(match[1] or match[2]), match[0]) for match in found if match), default=(0, None))[1]


def _count_parquet_files(storage: Storage, folder: str) -> int:
    return sum(
        _count_parquet_files(storage, within(folder, entry.name))
        if entry.kind == "folder" and not entry.is_link
        else names.suffix(entry.name) == "parquet"
        for entry in storage.entries(folder)
        if not names.is_hidden(entry.name)
    )
