"""Excerpts of any format to checked batches of about the size asked for."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from typing import cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.arrow import Bytes, Positions, cut_points, string_buffers
from corpusmill.readers.encoding import is_all_utf8, repair
from corpusmill.readers.json.records import json_records
from corpusmill.readers.layout import Excerpt, Records
from corpusmill.readers.text.records import split_lines, text_records
from corpusmill.readers.types import Status, TextBatch
from corpusmill.readers.where.json_values import json_groups
from corpusmill.readers.where.judge import apply_condition
from corpusmill.readers.where.types import Group


def assemble(excerpts: Iterable[Excerpt], batch_bytes: int) -> Iterator[TextBatch]:
    """One chunk's batches: at least one, and each across as many files as it takes to fill it."""
    file = passed = 0
    for group in _groups(excerpts, batch_bytes):
        records, counts, rows = _parse(group)
        files, first_rows = [excerpt.file for excerpt in group], []
        where = group[0].layout.where if group else None
        chat = group[0].layout.fields.chat if group else None
        places = {excerpt.file: excerpt.place for excerpt in group} if where else {}
        group.clear()  # Frees the unparsed lines, which are as large as their texts.
        for number, count in zip(files, rows, strict=True):
            if number != file:
                file, passed = number, 0
            first_rows.append(passed)
            passed += count
        texts, status = _checked(records)
        row = records.row + np.repeat(np.array(first_rows, np.int64), counts)
        batch = TextBatch(texts, status, np.repeat(np.array(files, np.int32), counts), row, passed)
        if where:
            batch = apply_condition(batch, records.groups, where, places, chat)
        del records, texts  # They still hold what the condition has dropped.
        yield from _slices(batch, batch_bytes)


def parse_lines(excerpts: Sequence[Excerpt]) -> tuple[Records, list[int], list[int]]:
    """Parse excerpts of one layout together. Also gives each one's count of records, and of rows."""
    lines, layout = split_lines(excerpts), excerpts[0].layout
    records = text_records(lines) if layout.format == "text" else json_records(lines, layout.fields)
    if layout.where and layout.format != "text":
        starts = lines.starts[lines.row.searchsorted(records.row)]
        records = records._replace(groups=json_groups(lines.data, starts, layout.fields, layout.where))
    counts = np.diff(np.searchsorted(records.row, lines.excerpt_bounds))
    records = records._replace(row=records.row - np.repeat(lines.excerpt_bounds[:-1], counts))
    return records, counts.tolist(), np.diff(lines.excerpt_bounds).tolist()


def _groups(excerpts: Iterable[Excerpt], batch_bytes: int) -> Iterator[list[Excerpt]]:
    group: list[Excerpt] = []
    size, any_given = 0, False
    for excerpt in excerpts:
        group.append(excerpt)
        size += excerpt.held_bytes
        if size >= batch_bytes * 0.75:  # An excerpt cut to `batch_bytes` falls a little short of it.
            yield group
            group, size, any_given = [], 0, True
    if group or not any_given:
        yield group


def _parse(group: Sequence[Excerpt]) -> tuple[Records, list[int], list[int]]:
    """As `parse_lines`, for excerpts of any kind. Rows are counted from the start of each excerpt."""
    parsed = []
    for _, run in groupby(group, key=lambda excerpt: excerpt.layout):
        alike = list(run)
        if isinstance(alike[0].content, Records):
            contents = (cast(Records, excerpt.content) for excerpt in alike)
            parsed += [(records, [len(records.row)], [records.rows]) for records in contents]
        else:
            parsed.append(parse_lines(alike))
    if len(parsed) == 1:
        return parsed[0]
    rows = [count for _, _, counts in parsed for count in counts]
    firsts = accumulate((len(records.row) for records, _, _ in parsed), initial=0)
    whole = Records(
        pa.concat_arrays([records.texts for records, _, _ in parsed] or [pa.nulls(0, pa.large_binary())]),
        np.concatenate([np.zeros(0, np.bool_), *(records.malformed for records, _, _ in parsed)]),
        np.concatenate([np.zeros(0, np.int64), *(records.row for records, _, _ in parsed)]),
        sum(rows),
        [
            Group(group.records + first, group.values)
            for first, (records, _, _) in zip(firsts, parsed, strict=False)
            for group in records.groups
        ],
    )
    return whole, [count for _, counts, _ in parsed for count in counts], rows


def _checked(records: Records) -> tuple[pa.Array, NDArray[np.uint8]]:
    """The texts as valid UTF-8, with U+FFFD for what was not, and each record's status."""
    data, bounds = string_buffers(records.texts)
    status = np.zeros(len(records.texts), np.uint8)
    status[bounds[1:] == bounds[:-1]] = Status.EMPTY
    status[records.malformed] = Status.MALFORMED
    if is_all_utf8(data, bounds):
        return records.texts.view(pa.large_string()), status
    values = records.texts.to_pylist()
    for index in _invalid_records(data, bounds, 0, len(values)):
        values[index], status[index] = repair(values[index])
    return pa.array(values, pa.large_binary()).view(pa.large_string()), status


def _invalid_records(data: Bytes, bounds: Positions, start: int, stop: int) -> Iterator[int]:
    """The records that may not be UTF-8, found by halving so that a few cost little."""
    if stop - start <= 16:
        yield from (index for index in range(start, stop) if bounds[index] < bounds[index + 1])
        return
    for low, high in pairwise([start, (start + stop) // 2, stop]):
        if not is_all_utf8(data[bounds[low] : bounds[high]], bounds[low : high + 1] - bounds[low]):
            yield from _invalid_records(data, bounds, low, high)


def _slices(batch: TextBatch, batch_bytes: int) -> Iterator[TextBatch]:
    for start, stop in pairwise(cut_points(batch.texts, batch_bytes)):
        next_row = batch.next_row if stop == len(batch.texts) else int(batch.row[stop - 1]) + 1
        cut = slice(start, stop)
        yield TextBatch(batch.texts[cut], batch.status[cut], batch.file[cut], batch.row[cut], next_row)
