"""Reading only the first records of a source, for `--limit`. Files are opened in turn, until they hold enough."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from corpusmill.errors import DataError
from corpusmill.readers.layout import MB
from corpusmill.readers.plan import Probed, needs_unit, plan_probed
from corpusmill.readers.probe import probe_file
from corpusmill.readers.spans import FileSpan
from corpusmill.readers.text.units import choose_unit
from corpusmill.readers.types import BATCH_BYTES, Chunk, ReadPlan, Span, TextBatch
from corpusmill.readers.where.missing import find_missing_field
from corpusmill.readers.where.types import Where
from corpusmill.settings.model import ReadOptions
from corpusmill.sources import names
from corpusmill.sources.locations import Storage
from corpusmill.sources.types import InputFile, Listing


def plan_first_records(
    listing: Listing,
    options: ReadOptions,
    where: Where | None,
    limit: int,
    visit: Callable[[FileSpan, TextBatch], object],
) -> ReadPlan:
    """As `plan_reading`. The records are read to count them, and `visit` is shown each batch with its file."""
    storage = Storage.of(listing)
    probed: list[Probed] = []
    counts, wanted, unit = Counter[InputFile](), limit, options.text_unit
    for file in listing.files:
        probed.append((file, probe := probe_file(storage, file, options)))
        if probe.no_data:
            continue
        if needs_unit(layout := probe.layout):
            unit = unit or choose_unit(storage, [(file, layout)], among=_count_text_files(listing, file))
            layout = layout._replace(unit=unit, unit_is_guessed=not options.text_unit)
        whole = FileSpan(storage, (file,), (layout._replace(where=where),))
        is_counted = file.path not in listing.validation  # A given validation split is read whole.
        for batch in (_ChunkStart(whole, wanted) if is_counted else whole).batches(MB):
            visit(whole, batch)
            counts[file] += len(batch.texts)
        if is_counted and not (wanted := wanted - counts[file]):
            break
    plan = plan_probed(storage, listing, probed, options, unit, where)
    spans = plan.spans if wanted else list(_cut(plan.spans, counts, probed[-1][0]))
    if where and (missing := find_missing_field(plan.spans[: len(spans)], where)):
        raise DataError(f"{storage.place()}: {'' if wanted else 'in what --limit reads, '}{missing}")
    return replace(plan, spans=spans)


def _count_text_files(listing: Listing, first: InputFile) -> int:
    return sum(names.suffix(file.path) == names.suffix(first.path) for file in listing.files)


def _cut(spans: list[Span], counts: Counter[InputFile], last: InputFile) -> Iterator[Span]:
    """The spans up to the last wanted record. All but the last are a whole run's too, which reuses their parts."""
    tail = [span for span in spans if span.files[-1] == last]
    yield from spans[: -len(tail)]
    wanted = sum(counts[file] for file in tail[0].files)
    for span in tail:
        for number, chunk in enumerate(span.chunks()):
            found = sum(len(batch.texts) for batch in _ChunkStart(chunk, wanted).batches(MB))
            if not (wanted := wanted - found):
                yield _SpanStart(span, number, found)
                return
        yield span


@dataclass(frozen=True)
class _ChunkStart:
    """At most so many of a chunk's records."""

    chunk: Chunk
    records: int

    @property
    def size(self) -> int:
        return self.chunk.size

    @property
    def digest(self) -> str:
        return self.chunk.digest

    def batches(self, batch_bytes: int = BATCH_BYTES) -> Iterator[TextBatch]:
        wanted = self.records
        for batch in self.chunk.batches(batch_bytes):
            if len(batch.texts) >= wanted:
                cut, next_row = slice(wanted), int(batch.row[wanted - 1]) + 1
                yield TextBatch(
                    batch.texts[cut], batch.status[cut], batch.file[cut], batch.row[cut], next_row
                )
                return
            wanted -= len(batch.texts)
            yield batch


@dataclass(frozen=True)
class _SpanStart:
    """A span's first whole chunks, and so many records of the next."""

    span: Span
    whole_chunks: int
    records: int

    @property
    def files(self) -> tuple[InputFile, ...]:
        return self.span.files

    @property
    def size(self) -> int:
        return self.span.size

    @property
    def identity(self) -> str:
        return f"{self.span.identity} {self.whole_chunks} {self.records}"

    @property
    def sequential(self) -> bool:
        return self.span.sequential

    def count_invalid_bytes(self, path: str) -> int:
        return self.span.count_invalid_bytes(path)

    def chunks(self) -> Iterator[Chunk]:
        for number, chunk in enumerate(islice(self.span.chunks(), self.whole_chunks + 1)):
            yield chunk if number < self.whole_chunks else _ChunkStart(chunk, self.records)
