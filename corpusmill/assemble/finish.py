"""What surrounds the writing of every dataset: the room that it needs, its exports, and its validation."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill.errors import OutputError
from corpusmill.exports import export_bytes
from corpusmill.settings.model import Export
from corpusmill.store.checksums import read_array
from corpusmill.store.manifest import Manifest, TokenSet
from corpusmill.store.verify import find_faults
from corpusmill.store.writer import Array
from corpusmill.workers.threads import Workers

_BYTES_PER_SEGMENT = 24  # In the offsets and the index, roughly.


def dataset_bytes(tokens: int, segments: int, width: int, exports: Sequence[Export], *, masked: bool) -> int:
    """Roughly the disk that a dataset takes, with its mask, index and exports. An id has `width` bytes."""
    exported = export_bytes(exports, token_bytes=tokens * width, segments=segments)
    return tokens * (width + masked) + segments * _BYTES_PER_SEGMENT + exported


def validate_staged(staged: Path, manifest: Manifest, sample_faults: Iterable[str], workers: Workers) -> None:
    """Read a staged dataset back, and raise `OutputError` unless it is fit to be published.

    `sample_faults` compares some documents with their source. It is run only if all else is right.
    """
    faults = chain(_count_faults(manifest), find_faults(staged, manifest, map=workers.map), sample_faults)
    if fault := next(faults, None):
        raise OutputError(
            f"validation failed, so nothing was published: {fault} "
            "Try --force; if that fails too, check the disk and report a bug.",
            source=manifest.source,
        )


def _count_faults(manifest: Manifest) -> Iterator[str]:
    counts, sides = manifest.counts, manifest.sides.values()
    documents = sum(side.documents for side in sides)
    if counts.records != documents + sum(counts.dropped.values()):
        yield f"{counts.records:,} records were read, but {documents:,} written and {counts.dropped} dropped."
    expected = counts.text_tokens - counts.truncated_tokens + documents * manifest.specials.per_document
    if expected != (written := sum(side.tokens - side.padding for side in sides)):
        yield f"{expected:,} tokens were kept, but {written:,} written."


def read_segment(
    folder: Path, manifest: Manifest, side: TokenSet, segment: int, array: Array
) -> NDArray[Any]:
    path, dtype = locate_array(folder, manifest, side, array)
    start, end = read_array(folder / side.offsets_file, "<u8", segment * 8, 2).tolist()
    return read_array(path, dtype, start * dtype.itemsize, end - start)


def locate_array(
    folder: Path, manifest: Manifest, side: TokenSet, array: Array
) -> tuple[Path, np.dtype[Any]]:
    if array == "mask":
        return folder / side.mask_file, np.dtype("u1")
    return folder / side.file, np.dtype(manifest.dtype)
