"""Blocks of JSON lines or plain text to records, with no Python object for a clean record."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import pyarrow as pa

from corpusmill.arrow import Bytes, Positions
from corpusmill.readers import json_records
from corpusmill.readers.fields import Fields
from corpusmill.readers.layout import Block, Records
from corpusmill.readers.streams import to_utf8

_PADDING = np.zeros(128, np.uint8)  # Kernels read and write whole vectors.


def parse_lines(blocks: Sequence[Block]) -> tuple[Records, list[int]]:
    """Parse blocks of one layout together. Also gives the line at which each block ends."""
    from corpusmill.readers.text_kernels import mark_blank

    layout = blocks[0].layout
    data = np.concatenate([*(cast(Bytes, block.content) for block in blocks), _PADDING])
    ends = _line_ends(data)
    starts = np.concatenate([[0], ends + 1])[:-1]
    block_ends = np.searchsorted(ends, np.cumsum([block.size for block in blocks]))

    if layout.unit == "file":
        first, last = np.concatenate([[0], block_ends[:-1]]), block_ends - 1
    elif layout.format == "text" and layout.unit == "line":
        first = last = np.flatnonzero(ends > starts + (data[starts] == ord("\r")))
    else:
        mark_blank(data, starts, ends, blank := np.empty(len(starts), np.bool_))
        first = last = np.flatnonzero(~blank)
        if layout.unit == "paragraph":
            parted = np.ones(len(starts) + 1, np.bool_)  # Whether a line is parted from the one before.
            parted[1:-1] = blank[1:] | blank[:-1]
            parted[block_ends] = True
            first, last = first[parted[first]], last[parted[last + 1]]

    lines, starts, ends = len(ends), starts[first], ends[last]
    if len(large := np.flatnonzero(ends - starts > layout.max_record)):
        raise layout.too_large(blocks[np.searchsorted(block_ends, first[large[0]], "right")].place)
    if layout.format == "text":
        records = Records(_plain_texts(data, starts, ends), np.zeros(len(first), np.bool_), first, lines)
    else:
        records = _json_records(data, starts, ends, layout.fields, first, lines)
    return records, block_ends.tolist()


def _line_ends(data: Bytes) -> Positions:
    from corpusmill.readers.text_kernels import find_line_feeds

    ends = np.empty(len(data) // 32, np.int64)  # Lines are seldom shorter.
    while (count := find_line_feeds(data, len(data) - len(_PADDING), ends)) > len(ends):
        ends = np.empty(count, np.int64)
    return ends[:count]


def _plain_texts(data: Bytes, starts: Positions, ends: Positions) -> pa.Array:
    from corpusmill.readers.text_kernels import copy_texts

    out, bounds = np.empty_like(data), np.zeros(len(starts) + 1, np.int64)
    copy_texts(data, starts, ends, out, bounds)
    return _binary_array(out, bounds)


def _json_records(
    data: Bytes, starts: Positions, ends: Positions, fields: Fields, row: Positions, lines: int
) -> Records:
    from corpusmill.readers.json_kernels import extract_texts

    out, bounds = np.empty_like(data), np.zeros(len(starts) + 1, np.int64)
    if not fields.joined or len(fields.names) == 1:
        names = [to_utf8(name) for name in fields.names]
        name_bounds = np.cumsum([0, *map(len, names)], dtype=np.int64)
        spelled = np.frombuffer(b"".join(names), np.uint8)
        extract_texts(data, starts, spelled, name_bounds, out, bounds, np.empty_like(data))
    texts, malformed = _binary_array(out, bounds), np.zeros(len(starts), np.bool_)
    unsure = np.flatnonzero(bounds[1:] == bounds[:-1])
    if not len(unsure):
        return Records(texts, malformed, row, lines)

    found, is_record = [], np.ones(len(starts), np.bool_)
    for index in unsure.tolist():
        value = json_records.parse(data[starts[index] : ends[index]].tobytes())
        text = json_records.text_of(value, fields)
        found.append(text or b"")
        malformed[index], is_record[index] = text is None, value is not json_records.BLANK
    order = np.arange(len(starts))
    order[unsure] = len(starts) + np.arange(len(unsure))
    texts = pa.concat_arrays([texts, pa.array(found, pa.large_binary())]).take(order[is_record])
    return Records(texts, malformed[is_record], row[is_record], lines)


def _binary_array(data: Bytes, bounds: Positions) -> pa.Array:
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)
