"""Folders that programs lay out: saved datasets, and corpusmill's own output."""

import json
import re
from collections.abc import Collection
from typing import Any

from corpusmill.errors import DataError
from corpusmill.sources.locations import Storage

_OUR_SUFFIXES = (".manifest.json", ".index.parquet", ".dropped.parquet")
_TOKENIZER_FOLDER = re.compile(r"tokenizer-[0-9a-f]{12}")


def tokenizer_folder(fingerprint: str) -> str:
    """Where in an output the copy of a tokenizer lies."""
    return f"tokenizer-{fingerprint[:12]}"


def within(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def saved_shards(storage: Storage, folder: str, names: Collection[str]) -> list[str] | None:
    """The files of the dataset saved in this folder, in order, or None if it holds none."""
    if "state.json" not in names:
        return None
    path = within(folder, "state.json")
    try:
        return [str(shard["filename"]) for shard in read_json(storage, path)["_data_files"]]
    except (KeyError, TypeError):
        if any(name.endswith(".arrow") for name in names):
            raise DataError(
                f"{storage.place(path)}: it is damaged and does not list the dataset's files. "
                "Save or download the dataset again."
            ) from None
        return None


def saved_splits(storage: Storage, folder: str, names: Collection[str]) -> list[str]:
    """The splits of the `DatasetDict` saved in this folder, if it holds one."""
    if "dataset_dict.json" not in names:
        return []
    return [str(name) for name in read_json(storage, within(folder, "dataset_dict.json")).get("splits", [])]


def our_outputs(storage: Storage, folder: str, names: Collection[str], *, is_output: bool) -> set[str]:
    """The names in this folder that corpusmill wrote."""
    ours: set[str] = set()
    for name in names:
        if name.endswith(".manifest.json"):
            manifest = read_json(storage, within(folder, name))
            if "format_version" in manifest and isinstance(manifest.get("files"), dict):
                ours.update([name], (path.partition("/")[0] for path in manifest["files"]))
    if ours or is_output:
        ours.update(["summary.json", "report.html"], (name for name in names if name.endswith(_OUR_SUFFIXES)))
        ours.update(filter(_TOKENIZER_FOLDER.fullmatch, names))
    return ours


def read_json(storage: Storage, path: str) -> dict[str, Any]:
    """A small file's JSON object, or an empty one if it holds none."""
    try:
        content = json.loads(storage.read(path))
    except (ValueError, FileNotFoundError, IsADirectoryError):
        return {}
    return content if isinstance(content, dict) else {}
