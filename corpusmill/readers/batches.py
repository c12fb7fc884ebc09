"""Blocks of any format to checked batches of about the size asked for."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.arrow import string_buffers
from corpusmill.readers.encoding import is_garbled
from corpusmill.readers.layout import Block, Records
from corpusmill.readers.parsing import parse_lines
from corpusmill.readers.types import Status, TextBatch


def assemble(blocks: Iterable[Block], batch_bytes: int) -> Iterator[TextBatch]:
    """One chunk's batches: at least one, and each across as many files as it takes to fill it."""
    file = passed = 0
    for group in _groups(blocks, batch_bytes):
        records, ends = _parse(group)
        # Rows were counted through the whole group. Count them from each file's start instead.
        shifts = []
        for block, (start, end) in zip(group, pairwise([0, *ends]), strict=True):
            if block.file != file:
                file, passed = block.file, 0
            shifts.append(passed - start)
            passed += end - start
        counts = np.diff(np.searchsorted(records.row, ends), prepend=0)
        files = np.repeat(np.array([block.file for block in group], np.int32), counts)
        rows = records.row + np.repeat(np.array(shifts, np.int64), counts)
        texts, status = checked(records)
        yield from _slices(TextBatch(texts, status, files, rows, passed), batch_bytes)


def checked(records: Records) -> tuple[pa.Array, NDArray[np.uint8]]:
    """The texts as valid UTF-8, with U+FFFD for what was not, and each record's status."""
    data, bounds = string_buffers(records.texts)
    status = np.zeros(len(records.texts), np.uint8)
    status[bounds[1:] == bounds[:-1]] = Status.EMPTY
    status[records.malformed] = Status.MALFORMED
    if _is_utf8(data, bounds):
        return records.texts.view(pa.large_string()), status
    values = records.texts.to_pylist()
    for index, value in enumerate(values):
        if (mended := value.decode(errors="replace").encode()) != value:
            values[index], status[index] = mended, Status.GARBLED if is_garbled(value) else Status.REPAIRED
    return pa.array(values, pa.large_binary()).view(pa.large_string()), status


def _is_utf8(data: NDArray[np.uint8], bounds: NDArray[np.int64]) -> bool:
    from corpusmill.readers.text_kernels import is_utf8

    first_bytes = data[bounds[: np.searchsorted(bounds, len(data))]]
    return is_utf8(data) and not np.any(first_bytes & 0xC0 == 0x80)  # No text may start inside a character.


def _groups(blocks: Iterable[Block], batch_bytes: int) -> Iterator[list[Block]]:
    group: list[Block] = []
    size, any_given = 0, False
    for block in blocks:
        group.append(block)
        size += block.size
        if size >= batch_bytes * 0.75:  # A block cut to `batch_bytes` falls a little short of it.
            yield group
            group, size, any_given = [], 0, True
    if group or not any_given:
        yield group


def _parse(group: Sequence[Block]) -> tuple[Records, list[int]]:
    """The blocks' records as one run of rows, and the row at which each block ends."""
    parts: list[Records] = []
    ends: list[int] = []
    for _, alike in groupby(group, key=lambda block: block.layout):
        blocks = list(alike)
        if isinstance(blocks[0].content, Records):
            parsed = [(part := cast(Records, block.content), [part.rows]) for block in blocks]
        else:
            parsed = [parse_lines(blocks)]
        for part, part_ends in parsed:
            before = ends[-1] if ends else 0
            parts.append(part._replace(row=part.row + before))
            ends += [before + end for end in part_ends]
    if len(parts) == 1:
        return parts[0], ends
    return Records(
        pa.concat_arrays([part.texts for part in parts] or [pa.nulls(0, pa.large_binary())]),
        np.concatenate([np.zeros(0, np.bool_), *(part.malformed for part in parts)]),
        np.concatenate([np.zeros(0, np.int64), *(part.row for part in parts)]),
        ends[-1] if ends else 0,
    ), ends


def cut_points(texts: pa.Array, size: int) -> list[int]:
    """Where to cut an array of texts so that no slice is much over `size` bytes; 0 and its end included."""
    bounds = string_buffers(texts)[1]
    if bounds[-1] <= 2 * size:
        return [0, len(texts)]
    return [0, *(np.flatnonzero(np.diff(bounds[:-1] // size)) + 1).tolist(), len(texts)]


def _slices(batch: TextBatch, batch_bytes: int) -> Iterator[TextBatch]:
    for start, stop in pairwise(cut_points(batch.texts, batch_bytes)):
        next_row = batch.next_row if stop == len(batch.texts) else int(batch.row[stop - 1]) + 1
        cut = slice(start, stop)
        yield TextBatch(batch.texts[cut], batch.status[cut], batch.file[cut], batch.row[cut], next_row)
