"""Checking a dataset's files against its manifest."""

import builtins
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from corpusmill.store.checksums import RANGE_BYTES, checksum, read_array
from corpusmill.store.manifest import FileRecord, Findings, Manifest, SplitRecord

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
_SMALL_BYTES = 1 << 20  # A smaller file is checked sooner than it is handed to a worker.
_MASK_SEGMENTS = 1 << 20  # Checked at a time.
REBUILD = "Run the build again to replace it."


def find_faults(folder: Path, manifest: Manifest, *, map: Map = builtins.map) -> list[str]:
    """What is wrong with a dataset: sizes, checksums, the range of ids and the documents' delimiters."""
    faults: list[str] = []
    token_files = {split.file: split for split in manifest.sides.values()}
    checked: set[object] = set()
    # Token files come last, since reading them relies on their offsets.
    for name, record in sorted(manifest.files.items(), key=lambda item: item[0] in token_files):
        path, its_map = folder / name, map if record.size > _SMALL_BYTES else builtins.map
        if fault := size_fault(path, path.stat().st_size if path.is_file() else None, record):
            faults.append(fault)
        elif name in token_files and not faults:
            faults += _token_faults(folder, manifest, token_files[name], its_map)
        elif name in token_files or (path.stat().st_ino, *record.blocks) not in checked:
            checked.add((path.stat().st_ino, *record.blocks))  # Exports are often links to the same tokens.
            faults += [fault for fault in its_map(partial(_range_fault, path), record.ranges()) if fault][:1]
    masked = manifest.sides.values() if manifest.has_mask and not faults else ()
    return faults + [fault for split in masked if (fault := _mask_fault(folder, manifest, split))]


def _mask_fault(folder: Path, manifest: Manifest, split: SplitRecord) -> str | None:
    """Every conversation has a trained token, as has every piece of a text, and no padding has one."""
    path, trained, covered = folder / split.mask_file, 0, 0
    for first in range(0, split.segments, _MASK_SEGMENTS):
        bounds = read_array(folder / split.offsets_file, "<i8", first * 8, _MASK_SEGMENTS + 1)
        starts, any_trained = bounds[:-1], np.zeros(len(bounds) - 1, np.bool_)
        for at in range(bounds[0], bounds[-1], RANGE_BYTES):
            mask = read_array(path, "u1", at, min(RANGE_BYTES, bounds[-1] - at))
            low, high = starts.searchsorted(at, "right") - 1, starts.searchsorted(at + len(mask))
            any_trained[low:high] |= np.maximum.reduceat(mask, (starts[low:high] - at).clip(min=0)) > 0
            trained += int(np.count_nonzero(mask == 1))
        covered += int(np.count_nonzero(any_trained != _is_padding(folder, manifest, split, starts)))
    if covered < split.segments:
        return f"{path}: {split.segments - covered:,} conversations have no trained token, or padding has. {REBUILD}"
    if trained != split.trained_tokens:
        return f"{path}: {trained:,} tokens are trained on, but the manifest says {split.trained_tokens}. {REBUILD}"
    return None


def size_fault(place: Path | str, size: int | None, record: FileRecord) -> str | None:
    if size is None:
        return f"{place}: the file is missing. {REBUILD}"
    if size != record.size:
        return f"{place}: {size:,} bytes, but the manifest says {record.size:,}. {REBUILD}"
    return None


def checksum_fault(place: Path | str, its_range: tuple[int, int, str], data: Any) -> str | None:
    start, size, expected = its_range
    if checksum(data) == expected:
        return None
    return f"{place}: bytes {start:,} to {start + size:,} do not match their checksum. {REBUILD}"


def _range_fault(path: Path, its_range: tuple[int, int, str]) -> str | None:
    return checksum_fault(path, its_range, read_array(path, "u1", *its_range[:2]))


def _check_tokens(
    folder: Path, manifest: Manifest, split: SplitRecord, byte_range: tuple[int, int, str]
) -> str | tuple[int, int]:
    """A fault, or else the number of each delimiter."""
    path, width = folder / split.file, np.dtype(manifest.dtype).itemsize
    ids = read_array(path, manifest.dtype, byte_range[0], byte_range[1] // width)
    if fault := checksum_fault(path, byte_range, ids):
        return fault
    if manifest.tokenizer and ids.max(initial=0) >= manifest.tokenizer.vocab_size:
        return f"{path}: id {ids.max()} is outside the vocabulary. {REBUILD}"
    return _count_delimiters(folder, manifest, split, ids, byte_range[0] // width)


def _token_faults(folder: Path, manifest: Manifest, split: SplitRecord, map: Map) -> list[str]:
    brief = manifest.model_copy(update={"inputs": [], "files": {}, "findings": Findings()})  # It may travel.
    path, check = folder / split.file, partial(_check_tokens, folder, brief, split)
    begun = ended = 0
    for result in map(check, manifest.files[split.file].ranges()):
        if isinstance(result, str):
            return [result]
        begun, ended = begun + result[0], ended + result[1]
    # Only a build, which has a key, vouches for delimiters: bare files that were merged may lack some.
    for label, token, count in (("BOS", manifest.bos_id, begun), ("EOS", manifest.eos_id, ended)):
        if manifest.key and token is not None and count < split.documents:
            return [f"{path}: {split.documents - count:,} documents lack their {label}. {REBUILD}"]
    return []


def _count_delimiters(
    folder: Path, manifest: Manifest, split: SplitRecord, ids: Any, first: int
) -> tuple[int, int]:
    """How many segments begin with BOS, and end with EOS, within these ids. Padding does not count."""
    stop = first + len(ids)
    bounds = np.memmap(folder / split.offsets_file, "<u8", "r")
    low, high = np.searchsorted(bounds, np.array([first, stop], "<u8"), side="right")
    near = np.array(bounds[low - 1 : high + 1], np.int64)
    is_real = ~_is_padding(folder, manifest, split, near[:-1])
    starts, lasts = near[:-1][is_real], near[1:][is_real] - 1

    def count(positions: Any, token: int | None) -> int:
        within = positions[(positions >= first) & (positions < stop)]
        return 0 if token is None else int(np.count_nonzero(ids[within - first] == token))

    return count(starts, manifest.bos_id), count(lasts, manifest.eos_id)


def _is_padding(folder: Path, manifest: Manifest, split: SplitRecord, positions: Any) -> Any:
    if not manifest.seq_len:
        return np.zeros(len(positions), np.bool_)
    fill = np.memmap(folder / split.fill_file, "<u4", "r")
    return positions % manifest.seq_len >= fill[positions // manifest.seq_len]
