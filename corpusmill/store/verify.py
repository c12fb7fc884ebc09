"""Checking a set of files against its manifest."""

import builtins
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from corpusmill.store.checksums import RANGE_BYTES, checksum, fingerprint, read_array
from corpusmill.store.manifest import FileRecord, Manifest, TokenSet
from corpusmill.store.publish import STATE_FOLDER, write_atomically

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
_MASK_SEGMENTS = 1 << 20  # Checked at a time.
REBUILD = "Run the build again to replace it."


def find_faults(folder: Path, manifest: Manifest, *, map: Map = builtins.map) -> list[str]:
    """What is wrong with a set: sizes, checksums, the range of ids and the documents' delimiters."""
    faults: list[str] = []
    token_files = {side.file: side for side in manifest.sides.values()}
    checked: set[tuple[int, int]] = set()
    # Token files come last, since reading them relies on their offsets.
    for name, record in sorted(manifest.files.items(), key=lambda item: item[0] in token_files):
        path = folder / name
        if fault := size_fault(path, path.stat().st_size if path.is_file() else None, record):
            faults.append(fault)
        elif name in token_files and not faults:
            faults += _token_faults(folder, manifest, token_files[name], map)
        elif (
            identity := (path.stat().st_ino, hash(tuple(record.blocks)))
        ) not in checked or name in token_files:
            checked.add(identity)  # Exports are often links to the same tokens.
            faults += [fault for fault in map(partial(_range_fault, path), record.ranges()) if fault][:1]
    masked = manifest.sides.values() if manifest.has_mask and not faults else ()
    return faults + [fault for side in masked if (fault := _mask_fault(folder, manifest, side))]


def _mask_fault(folder: Path, manifest: Manifest, side: TokenSet) -> str | None:
    """Every conversation has a trained token, as has every piece of a text, and no padding has one."""
    path, trained, covered = folder / side.mask_file, 0, 0
    for first in range(0, side.segments, _MASK_SEGMENTS):
        bounds = read_array(folder / side.offsets_file, "<i8", first * 8, _MASK_SEGMENTS + 1)
        starts, any_trained = bounds[:-1], np.zeros(len(bounds) - 1, np.bool_)
        for at in range(bounds[0], bounds[-1], RANGE_BYTES):
            mask = read_array(path, "u1", at, min(RANGE_BYTES, bounds[-1] - at))
            low, high = starts.searchsorted(at, "right") - 1, starts.searchsorted(at + len(mask))
            any_trained[low:high] |= np.maximum.reduceat(mask, (starts[low:high] - at).clip(min=0)) > 0
            trained += int(np.count_nonzero(mask == 1))
        is_real = np.ones_like(any_trained)
        if manifest.seq_len:
            fill = np.memmap(folder / side.fill_file, "<u4", "r")
            is_real = starts % manifest.seq_len < fill[starts // manifest.seq_len]
        covered += int(np.count_nonzero(any_trained == is_real))
    if covered < side.segments:
        return f"{path}: {side.segments - covered:,} conversations have no trained token, or padding has. {REBUILD}"
    if trained != side.trained_tokens:
        return f"{path}: {trained:,} tokens are trained on, but the manifest says {side.trained_tokens}. {REBUILD}"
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


def _token_faults(folder: Path, manifest: Manifest, side: TokenSet, map: Map) -> list[str]:
    path, width = folder / side.file, np.dtype(manifest.dtype).itemsize

    def check(byte_range: tuple[int, int, str]) -> str | tuple[int, int]:
        ids = read_array(path, manifest.dtype, byte_range[0], byte_range[1] // width)
        if fault := checksum_fault(path, byte_range, ids):
            return fault
        if manifest.tokenizer and ids.max(initial=0) >= manifest.tokenizer.vocab_size:
            return f"{path}: id {ids.max()} is outside the vocabulary. {REBUILD}"
        return _count_delimiters(folder, manifest, side, ids, byte_range[0] // width)

    begun = ended = 0
    for result in map(check, manifest.files[side.file].ranges()):
        if isinstance(result, str):
            return [result]
        begun, ended = begun + result[0], ended + result[1]
    # Only a build, which has a key, vouches for delimiters: bare files that were merged may lack some.
    for label, token, count in (("BOS", manifest.bos_id, begun), ("EOS", manifest.eos_id, ended)):
        if manifest.key and token is not None and count < side.documents:
            return [f"{path}: {side.documents - count:,} documents lack their {label}. {REBUILD}"]
    return []


def _count_delimiters(
    folder: Path, manifest: Manifest, side: TokenSet, ids: Any, first: int
) -> tuple[int, int]:
    """How many segments begin with BOS, and end with EOS, within these ids. Padding does not count."""
    stop = first + len(ids)
    bounds = np.memmap(folder / side.offsets_file, "<u8", "r")
    low, high = np.searchsorted(bounds, np.array([first, stop], "<u8"), side="right")
    near = np.array(bounds[low - 1 : high + 1], np.int64)
    starts, lasts = near[:-1], near[1:] - 1
    if manifest.seq_len:
        fill = np.memmap(folder / side.fill_file, "<u4", "r")
        real = starts % manifest.seq_len < fill[starts // manifest.seq_len]
        starts, lasts = starts[real], lasts[real]

    def count(positions: Any, token: int | None) -> int:
        if token is None:
            return 0
        return int(
            np.count_nonzero(ids[positions[(positions >= first) & (positions < stop)] - first] == token)
        )

    return count(starts, manifest.bos_id), count(lasts, manifest.eos_id)


def is_intact(output: Path, manifest: Manifest, *, map: Map = builtins.map) -> bool:
    """Whether a set matches its manifest. Files untouched since `note_intact` are not read again."""
    with suppress(FileNotFoundError):
        if _stamp_path(output, manifest).read_bytes() == _stamp(output, manifest).encode():
            return True
    if find_faults(output, manifest, map=map):
        return False
    note_intact(output, manifest)
    return True


def note_intact(output: Path, manifest: Manifest) -> None:
    with suppress(OSError):  # Without the stamp, the next run reads the files.
        _stamp_path(output, manifest).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(_stamp_path(output, manifest), _stamp(output, manifest))


def _stamp_path(output: Path, manifest: Manifest) -> Path:
    return output / STATE_FOLDER / "intact" / manifest.name


def _stamp(output: Path, manifest: Manifest) -> str:
    found = [((output / name).stat(), record.blocks) for name, record in manifest.files.items()]
    return fingerprint([(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns, blocks) for s, blocks in found])
