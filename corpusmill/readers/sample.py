"""Reading a little of a source, spread over all of it, and knowing how much each reading stands for."""

import io
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np
import pyarrow.parquet as pq

from corpusmill.readers.batches import assemble
from corpusmill.readers.layout import Excerpt, Extent, Layout, Records
from corpusmill.readers.spans import FileSpan, read_excerpts
from corpusmill.readers.tables.columns import column_names
from corpusmill.readers.types import BATCH_BYTES, Span, TextBatch
from corpusmill.sources.types import InputFile

SPOT_BYTES = 256 << 10  # Of text at a spot, unless files are smaller: less would not be worth the seek.
_FEWEST_SPOTS, _MOST_SPOTS = 2, 512
_SWELLING = 8  # A source that is stored within the budget is read whole, unless it grows by more than this.
_READS = 64  # Reads per spot. More reads give a better estimate of the compression ratio.
_INDEX_BYTES = 4  # At most, for a value that Parquet keeps in a dictionary.


@dataclass(frozen=True)
class Spot:
    """A place to read at."""

    span: FileSpan  # Of one file.
    at: float  # From 0 to 1 within the span, where its format lets reading start anywhere.
    limit: int  # The bytes of text after which to stop.
    weight: float  # The stored bytes of the source that it stands for.


class Reading(NamedTuple):
    """What was read at a spot, and the factors by which it grows to what the spot stands for."""

    excerpts: list[Excerpt]
    per_record: float
    per_byte: float
    seconds: float  # To read all that the spot stands for.

    @property
    def size(self) -> int:
        return sum(excerpt.size for excerpt in self.excerpts)


@dataclass(frozen=True)
class Sample:
    """What was read at several spots, as one chunk. In its batches, `file` is the index of a record's spot."""

    readings: list[Reading]
    size: int  # Of the records that were read.
    digest = ""

    def batches(self, batch_bytes: int = BATCH_BYTES) -> Iterator[TextBatch]:
        numbered = enumerate(self.readings)
        return assemble((e._replace(file=n) for n, its in numbered for e in its.excerpts), batch_bytes)


def read_spots(spots: Iterable[Spot]) -> Sample:
    readings = list(map(read_spot, spots))
    return Sample(readings, sum(reading.size for reading in readings))


def choose_files(files: Sequence[InputFile], count: int) -> dict[InputFile, float]:
    """The large files and `count` evenly spaced small ones, each with how many files it stands for."""
    if len(files) <= count:
        return dict.fromkeys(files, 1.0)
    threshold = sum(file.size for file in files) / count
    small = [file for file in files if file.size <= threshold]
    chosen = {small[index * len(small) // count] for index in range(count)}
    factor = sum(file.size for file in small) / max(sum(file.size for file in chosen), 1)
    return {
        file: factor if file in chosen else 1.0 for file in files if file.size > threshold or file in chosen
    }


def choose_spots(spans: Sequence[Span], factors: Mapping[InputFile, float], budget: int) -> list[Spot]:
    """Spots evenly spaced in the stored bytes, for about `budget` bytes of text. A small source is whole.

    Only the files in `factors` count.
    """
    units = [
        replace(span, files=(file,), layouts=(layout,))
        for span in cast(Sequence[FileSpan], spans)
        for file, layout in zip(span.files, span.layouts, strict=True)
        if file in factors
    ]
    weights = np.array([unit.size * factors[unit.files[0]] for unit in units])
    if (stored := sum(unit.size for unit in units)) <= budget:
        return [
            Spot(unit, 0, max(_SWELLING * unit.size, _SWELLING * budget // len(units)), weight)
            for unit, weight in zip(units, weights.tolist(), strict=True)
        ]
    count = min(max(budget * len(units) // stored, budget // SPOT_BYTES, _FEWEST_SPOTS), _MOST_SPOTS)
    ends = np.cumsum(weights)
    points = (np.arange(count) + 0.5) * ends[-1] / count
    hits: Counter[tuple[int, float]] = Counter()
    for point, index in zip(points.tolist(), ends.searchsorted(points).tolist(), strict=True):
        layout = units[index].layouts[0]
        can_seek = layout.splits_by_bytes or (layout.format == "parquet" and not layout.compression)
        is_large = units[index].size > budget // count
        hits[index, 1 - (ends[index] - point) / weights[index] if can_seek and is_large else 0] += 1
    return [
        Spot(units[index], at, budget * times // count, float(ends[-1]) * times / count)
        for (index, at), times in hits.items()
    ]


class _Counting(io.RawIOBase):
    """A stream that counts the bytes read from it."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.count = stream, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._stream.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        data = self._stream.read(size)
        self.count += len(data)
        return data


def read_spot(spot: Spot) -> Reading:
    """Read whole records at a spot. Both factors are exactly 1 if they are all that it stands for."""
    span, started = spot.span, time.perf_counter()
    layout, place = span.layouts[0], span.storage.place(span.files[0].path)
    with span.storage.open(span.files[0]) as stream:
        if layout.splits_by_bytes:
            read = _read_range
        else:
            read = _read_row_groups if layout.format == "parquet" and not layout.compression else _read_start
        counted = _Counting(stream)
        excerpts, records_share, bytes_share = read(cast(BinaryIO, counted), spot, layout, place)
    factor = spot.weight / span.size if span.size else 1
    # A few records can cost a whole page, so time goes by what was fetched if that is more.
    fetched = min(counted.count / max(span.size, 1), 1)
    seconds = (time.perf_counter() - started) * factor / max(bytes_share, fetched)
    return Reading(excerpts, factor / records_share, factor / bytes_share, seconds)


Taken = tuple[list[Excerpt], float, float]  # And their share of the span's records, and of its bytes.


def _excerpt_size(spot: Spot) -> int:
    return min(max(spot.limit // _READS, 1024), 64 << 10)


def _take(excerpts: Iterable[Excerpt], limit: int) -> tuple[list[Excerpt], bool]:
    """The first excerpts, up to the limit, and whether there were no more."""
    taken: list[Excerpt] = []
    size = 0
    for excerpt in excerpts:
        if size >= limit:
            return taken, False
        taken.append(excerpt)
        size += excerpt.size
    return taken, True


def _read_range(stream: BinaryIO, spot: Spot, layout: Layout, place: str) -> Taken:
    """Plain lines, from the first record that begins after the spot; from the file's start if none does."""
    span, end = spot.span, spot.span.files[0].size
    start = (span.extent.start if span.extent else 0) + int(spot.at * span.size)
    for first in (start, 0):
        extent = Extent(first, end, end - first)
        excerpts, ended = _take(read_excerpts(stream, layout, extent, _excerpt_size(spot), place), spot.limit)
        if excerpts:
            break
    stored = end if ended and not first else sum(excerpt.size for excerpt in excerpts)
    share = stored / span.size if span.size else 1
    return excerpts, share, share


def _read_row_groups(stream: BinaryIO, spot: Spot, layout: Layout, place: str) -> Taken:
    """Parquet, from the start of the row group at the spot. The footer gives the rows and the text's size."""
    file, extent = pq.ParquetFile(stream), spot.span.extent
    numbers = range(extent.start, extent.stop) if extent else range(file.num_row_groups)
    names = column_names(file.schema_arrow, layout.fields)
    rows, sizes, is_coded = [], [], False
    for group in map(file.metadata.row_group, numbers):
        columns = [
            column
            for column in map(group.column, range(group.num_columns))
            if any(f"{column.path_in_schema}.".startswith(f"{name}.") for name in names)
        ]
        rows.append(group.num_rows)
        sizes.append(sum(column.total_uncompressed_size for column in columns))
        is_coded |= any(map(_is_mostly_dictionary, columns))
    if not sum(rows):
        return [], 1, 1
    chosen = slice(0, len(numbers))
    if spot.at:
        index = int(np.cumsum(sizes).searchsorted(spot.at * sum(sizes)))
        chosen = slice(index, index + 1)
    extent = Extent(numbers[chosen].start, numbers[chosen].stop, 0)
    excerpts, ended = _take(read_excerpts(stream, layout, extent, _excerpt_size(spot), place), spot.limit)
    share = sum(sizes[chosen]) / sum(sizes)
    if ended:
        return excerpts, share, share
    records = sum(cast(Records, excerpt.content).rows for excerpt in excerpts)
    by_rows = share * records / sum(rows[chosen])
    # The first rows may be much longer or shorter than the others, so the size is the better guide to text.
    by_size = (sum(excerpt.size for excerpt in excerpts) + 4 * records) / sum(sizes)
    return excerpts, by_rows, by_rows if is_coded or by_size >= share else by_size


def _is_mostly_dictionary(column: Any) -> bool:
    """Whether repeated values are stored once, so that the column's size says little about its text."""
    if not column.has_dictionary_page:
        return False
    dictionary = column.data_page_offset - column.dictionary_page_offset
    return bool(column.total_compressed_size - dictionary <= _INDEX_BYTES * column.num_values)


def _read_start(stream: BinaryIO, spot: Spot, layout: Layout, place: str) -> Taken:
    """Anything else, from its start. Stopping just as more input is needed gives the true expansion."""
    counted = cast(_Counting, stream)
    excerpts: list[Excerpt] = []
    size = stored = 0
    for excerpt in read_excerpts(stream, layout, spot.span.extent, _excerpt_size(spot), place):
        if size >= spot.limit and counted.count > stored:
            share = stored / spot.span.size
            return excerpts, share, share
        excerpts.append(excerpt)
        size, stored = size + excerpt.size, counted.count
    return excerpts, 1, 1
