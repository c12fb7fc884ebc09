"""The benchmarks that `--decontaminate` names: their files, their items, and the strings of those."""

import re
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple

from corpusmill.errors import CorpusmillError, DataError, SettingsError, explain
from corpusmill.readers.encoding import repair
from corpusmill.readers.fields import Record, flat, text_sizes
from corpusmill.readers.types import Status
from corpusmill.settings.model import ReadOptions
from corpusmill.sources import names
from corpusmill.sources.find import find_sources
from corpusmill.sources.listing import list_files
from corpusmill.sources.locations import absolute, location_parts, public_location
from corpusmill.sources.names import some_of, warn_of_left_out
from corpusmill.sources.types import Listing
from corpusmill.store.checksums import fingerprint
from corpusmill.text import storable

if TYPE_CHECKING:
    from corpusmill.curation.contamination import BenchmarkIndex
    from corpusmill.readers.spans import Span

_SHOWN = 400  # The characters of each string that are kept for the report.
_SURROGATE = re.compile("[\ud800-\udfff]")
_LIST_SHARE = 0.9  # An object only wraps its lists if they hold this much of its text.
_LONGEST_TITLE = 100  # Characters. A longer string beside an inner list is a passage that belongs to it.
_loading = threading.Lock()
Item = tuple[str, int]  # Its file and its row.


class Benchmark(NamedTuple):
    name: str  # The last part of its path, unless another benchmark has the same.
    location: str  # Without credentials.
    only_field: str | None
    listing: Listing


@dataclass(frozen=True)
class LoadedBenchmarks:
    index: "BenchmarkIndex"
    names: list[str]
    items: list[list[Item]]  # Of each benchmark.
    openings: list[str]  # Of each string.
    warnings: list[str]

    def locate(self, string: int) -> tuple[str, str, int]:
        """The benchmark, file and row of a string's item."""
        benchmark = self.index.benchmark[string]
        return self.names[benchmark], *self.items[benchmark][self.index.item[string]]


@dataclass(frozen=True)
class Benchmarks:
    """Small enough to travel to a cluster's workers. Each process reads the files once, when it needs them."""

    listed: tuple[Benchmark, ...] = field(compare=False, repr=False)
    overlap: int
    encoding: str | None
    key: str  # Of their names, and of their files' names, sizes and times.
    stamp: str  # Tells their files from others that look the same.

    @property
    def locations(self) -> list[str]:
        """As `--decontaminate` takes them, in full and without credentials."""
        return ["::".join(filter(None, (each.location, each.only_field))) for each in self.listed]

    @property
    def warnings(self) -> list[str]:
        return [
            storable(f"--decontaminate {each.location}: {warning}")
            for each in self.listed
            for warning in warn_of_left_out(each.listing.left_out)
        ]

    def load(self) -> LoadedBenchmarks:
        with _loading:
            return _load(self)


def split_field(given: str) -> tuple[str, str | None]:
    """`PATH::FIELD` as the two. fsspec chains URLs with the same sign, but a field has no slash."""
    found = re.fullmatch(r"(.+)::([^/]+)", given)
    return (absolute(found[1]), found[2]) if found else (absolute(given), None)


def list_benchmarks(given: tuple[str, ...], overlap: int, encoding: str | None) -> Benchmarks:
    """Raises `SettingsError` for one that is not there."""
    listed, wanted = [], list(dict.fromkeys(map(split_field, given)))
    last_parts = Counter(location_parts(location)[-1] for location in dict(wanted))
    for location, only_field in wanted:
        name, last_part = storable(public_location(location)), location_parts(location)[-1]
        try:
            (source,) = find_sources(location, single=True, ignore=())
            listing = list_files(source, ReadOptions(), ignore=(), every_split=True)
        except (CorpusmillError, OSError) as error:
            raise SettingsError(f"--decontaminate: {explain(error, name)}") from None
        if not listing.files:
            raise SettingsError(
                f"--decontaminate {name}: there are no data files here. Give the benchmark's files."
            )
        label = name if last_parts[last_part] > 1 else storable(last_part)
        listed.append(Benchmark(label, name, only_field, listing))
    files = [[(file.path, file.size, file.version) for file in each.listing.files] for each in listed]
    key = fingerprint([(each.name, each.only_field) for each in listed], files, overlap, encoding)
    stamp = fingerprint([file.stamp for each in listed for file in each.listing.files])
    return Benchmarks(tuple(listed), overlap, encoding, key, stamp)


@lru_cache(8)
def _load(benchmarks: Benchmarks) -> LoadedBenchmarks:
    from corpusmill.curation.contamination import build_index

    items: list[list[Item]] = [[] for _ in benchmarks.listed]
    strings = [
        (number, item, path, string)
        for number, benchmark in enumerate(benchmarks.listed)
        for item, path, string in _read_strings(benchmark, benchmarks.encoding, items[number])
    ]
    index = build_index(strings, benchmarks.overlap)
    openings = [storable(string[:_SHOWN]) for *_, string in strings]
    warnings = []
    for each, its in zip(benchmarks.listed, items, strict=True):
        if unused := {storable(file.path) for file in each.listing.files} - {file for file, _ in its}:
            cause = f"nothing is searched for from {some_of(sorted(unused))}. Check their fields."
            warnings.append(storable(f"--decontaminate {each.location}: {cause}"))
    return LoadedBenchmarks(index, [each.name for each in benchmarks.listed], items, openings, warnings)


def _read_strings(
    benchmark: Benchmark, encoding: str | None, items: list[Item]
) -> Iterator[tuple[int, str, str]]:
    """Each string that is to be searched for, with its item's number and its field. Fills `items`."""
    fields: dict[str, None] = {}
    try:
        for file, row, record in read_items(benchmark.listing, ReadOptions(encoding=encoding)):
            strings = list(strings_of(record))
            fields |= dict.fromkeys(path for path, _ in strings)
            if wanted := [pair for pair in strings if is_within(pair[0], benchmark.only_field)]:
                yield from ((len(items), path, string) for path, string in wanted)
                items.append((storable(file), row))
    except (DataError, OSError) as error:
        raise SettingsError(f"--decontaminate: {explain(error, benchmark.location)}") from None
    if not items:
        lacks = f"the field {benchmark.only_field!r}" if benchmark.only_field else "any text"
        raise SettingsError(
            f"--decontaminate {benchmark.location}: no item has {lacks}. "
            f"The fields with text are: {', '.join(map(repr, list(fields)[:40])) or 'none'}."
        )


def is_within(path: str, only_field: str | None) -> bool:
    return only_field is None or f"{path}.".startswith(f"{only_field}.")


def strings_of(record: Any) -> Iterator[tuple[str, str]]:
    """Every string of a record, at any depth, with the path of its field."""
    pending = [("", record)]
    while pending:
        path, value = pending.pop()
        if isinstance(value, str):
            yield storable(path) or "text", value
        elif isinstance(value, dict):
            pending += [
                (f"{path}.{key}" if path else str(key), item) for key, item in reversed(value.items())
            ]
        elif isinstance(value, list | tuple):
            pending += [(path, item) for item in reversed(value)]


def read_items(listing: Listing, options: ReadOptions) -> Iterator[tuple[str, int, Any]]:
    """Each item's file, row and value. A benchmark must be read whole, so a faulty record is an error."""
    from corpusmill.readers.plan import plan_whole_records

    for span in plan_whole_records(listing, options):
        (file,), (layout,) = span.files, span.layouts
        records = _values(span)
        first = list(islice(records, 2))
        is_lines = layout.format != "json" and names.FORMATS.get(names.suffix(file.path)) == "jsonl"
        may_wrap = span.reader.is_ragged and not options.records and not is_lines
        if may_wrap and len(first) == 1 and isinstance(first[0][1], dict):
            first = list(enumerate(_unwrapped([first[0][1]], is_outermost=True)))
        yield from ((file.path, row, value) for row, value in chain(first, records))


def _values(span: "Span") -> Iterator[tuple[int, Any]]:
    from corpusmill.readers.spans import single_records

    place, layout = span.storage.place(span.files[0].path), span.layouts[0]
    for row, status, text, value in single_records(span):
        is_malformed = status == Status.MALFORMED
        if is_encoded := isinstance(value, bytes):
            value, status = repair(value)
        if status == Status.GARBLED:
            raise DataError(f"{place}: line {row + 1} is not valid UTF-8. Convert the file to UTF-8.")
        try:
            if is_encoded:
                value = span.reader.decode(value, layout, is_malformed=is_malformed)
            yield row, _plain(value) if span.reader.has_fields else text
        except (ValueError, RecursionError) as error:
            cause = "is nested too deeply" if isinstance(error, RecursionError) else error
            noun = "line" if layout.format in ("jsonl", "csv") else "record"
            raise DataError(
                f"{place}: {noun} {row + 1} {cause}. Mend it, or download the file again."
            ) from None


def _unwrapped(objects: list[Record], *, is_outermost: bool) -> list[Record]:
    """The elements of the innermost lists that can be taken out of the objects with no passage lost, as in SQuAD."""
    inner: list[Record] = []
    beside: list[str] = []
    pending: list[Any] = list(reversed(objects))
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            pending += reversed(value.values())
        elif isinstance(value, list) and all(isinstance(item, dict) for item in flat(value)):
            inner += flat(value)
        else:
            beside += [item for item in flat(value) if isinstance(item, str)]
    inside, outside = text_sizes(inner).total(), text_sizes(objects).total()
    has_passage = not is_outermost and any(len(text) > _LONGEST_TITLE for text in beside)
    if not inside or inside < _LIST_SHARE * outside or has_passage:
        return objects
    return _unwrapped(inner, is_outermost=False)


def _plain(value: Any) -> Any:
    """The value with lists for tuples, and with valid text for strings and for bytes that are text."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes) and b"\0" not in value:  # Images and sound have NULs.
        return value.decode(errors="replace")
    return _SURROGATE.sub("\ufffd", value) if isinstance(value, str) else value
