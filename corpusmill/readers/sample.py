"""Reading a part of a source: spots spread over all of it for an estimate, or its first records for --limit."""

import io
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO, NamedTuple, cast

import numpy as np

from corpusmill.readers.columns import FieldPath
from corpusmill.readers.formats import probe_file
from corpusmill.readers.plan import Probed, plan_probed
from corpusmill.readers.reader import MB, Excerpt, Sampled, Window
from corpusmill.readers.spans import Chunk, Span, single_files
from corpusmill.readers.text import choose_unit, needs_unit, with_unit
from corpusmill.readers.types import ReadPlan
from corpusmill.settings.model import ReadOptions
from corpusmill.sources import names
from corpusmill.sources.locations import Storage
from corpusmill.sources.types import InputFile, Listing

SPOT_BYTES = 256 << 10  # Of text at a spot, unless files are smaller: less would not be worth the seek.
_FEWEST_SPOTS, _MOST_SPOTS = 2, 512
_SWELLING = 8  # A source that is stored within the budget is read whole, unless it grows by more than this.


@dataclass(frozen=True)
class Spot:
    """A place to read at."""

    span: Span  # Of one file.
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
    units = [unit for unit in single_files(spans) if unit.files[0] in factors]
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
        can_seek = units[index].reader.can_seek(units[index].layouts[0])
        is_large = units[index].size > budget // count
        hits[index, 1 - (ends[index] - point) / weights[index] if can_seek and is_large else 0] += 1
    return [
        Spot(units[index], at, budget * times // count, float(ends[-1]) * times / count)
        for (index, at), times in hits.items()
    ]


def as_chunk(readings: Sequence[Reading]) -> Chunk:
    """In its batches, `file` is the index of a record's reading."""
    excerpts = [each._replace(file=number) for number, its in enumerate(readings) for each in its.excerpts]
    return Chunk(excerpts, sum(its.size for its in readings))


def read_spot(spot: Spot) -> Reading:
    """Read whole records at a spot. Both factors are exactly 1 if they are all that it stands for."""
    span, started = spot.span, time.perf_counter()
    (file,), (layout,) = span.files, span.layouts
    window = Window(span.extent, span.size, file.size, spot.at, spot.limit)
    place = span.storage.place(file.path)
    with span.storage.open(file) as opened:
        counted = _Counting(opened)
        stream = cast(BinaryIO, counted)
        if span.reader.can_seek(layout):
            excerpts, records_share, bytes_share = span.reader.read_window(stream, layout, window, place)
        else:
            everything = span.reader.read(stream, layout, span.extent, window.excerpt_size, place)
            excerpts, records_share, bytes_share = _take_start(everything, counted, window)
    factor = spot.weight / span.size if span.size else 1
    # A few records can cost a whole page, so time goes by what was fetched if that is more.
    fetched = min(counted.count / max(span.size, 1), 1)
    seconds = (time.perf_counter() - started) * factor / max(bytes_share, fetched)
    return Reading(excerpts, factor / records_share, factor / bytes_share, seconds)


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


def _take_start(everything: Iterable[Excerpt], counted: _Counting, window: Window) -> Sampled:
    """Stopping just as more input is needed gives the true compression ratio."""
    excerpts: list[Excerpt] = []
    size = stored = 0
    for excerpt in everything:
        if size >= window.limit and counted.count > stored:
            return excerpts, stored / window.span_size, stored / window.span_size
        excerpts.append(excerpt)
        size, stored = size + excerpt.size, counted.count
    return excerpts, 1, 1


def plan_first_records(
    listing: Listing,
    options: ReadOptions,
    columns: tuple[FieldPath, ...],
    limit: int,
    check_stop: Callable[[], None],
) -> tuple[ReadPlan, bool]:
    """As `plan_reading`, and whether the limit was reached. Files are opened in turn, until they hold enough."""

    def count(chunk: Chunk, most: int | None) -> int:
        found = 0
        for batch in replace(chunk, limit=most).batches(MB):
            check_stop()
            found += len(batch.texts)
        return found

    storage = Storage.of(listing)
    probed: list[Probed] = []
    counts, wanted, unit = Counter[InputFile](), limit, options.text_unit
    for file in listing.files:
        probed.append((file, probe := probe_file(storage, file, options)))
        if probe.no_data:
            continue
        if needs_unit(layout := probe.layout):
            alike = (other for other in listing.files if names.suffix(other.path) == names.suffix(file.path))
            unit = unit or choose_unit(storage, [(file, layout)], among=sum(1 for _ in alike))
            layout = with_unit(layout, unit, options)
        is_counted = file.path not in listing.validation  # A given validation split is read whole.
        whole = Chunk(Span(storage, (file,), (layout,)), file.size)
        counts[file] = count(whole, wanted if is_counted else None)
        if is_counted and not (wanted := wanted - counts[file]):
            break
    plan = plan_probed(storage, listing, probed, options, unit, columns)
    if wanted:
        return plan, False

    # All spans but the last are a whole run's too, which reuses their parts.
    tail = [span for span in plan.spans if span.files[-1] == probed[-1][0]]
    spans, wanted = plan.spans[: -len(tail)], sum(counts[file] for file in tail[0].files)
    for span in tail:
        for number, chunk in enumerate(span.chunks()):
            if not (wanted := wanted - (found := count(chunk, wanted))):
                return replace(plan, spans=[*spans, replace(span, limit=(number, found))]), True
        spans.append(span)
    return plan, True
