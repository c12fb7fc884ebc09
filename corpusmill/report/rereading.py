"""Reading single records again from the input that a manifest names."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice
from typing import cast

import numpy as np

from corpusmill.curation.benchmarks import Benchmarks, is_within, list_benchmarks, strings_of
from corpusmill.errors import DataError
from corpusmill.readers.plan import plan_reading
from corpusmill.readers.spans import FileSpan
from corpusmill.readers.text.lines import text_pieces, whole_records
from corpusmill.readers.types import Span, Status
from corpusmill.readers.whole_records import read_whole_records
from corpusmill.settings.model import ReadOptions
from corpusmill.sources.locations import Storage
from corpusmill.sources.types import InputFile, Listing, Source
from corpusmill.store.manifest import Manifest

Place = tuple[str, int]  # A file and a row.


def read_records(manifest: Manifest, places: Collection[Place]) -> dict[Place, str]:
    """Each record's text, or its line if it has none. Raises `DataError` if its file has changed."""
    paths = {path for path, _ in places}
    inputs = [file for file in manifest.inputs if file.path in paths]
    if any(file.format == "text" for file in inputs):  # All of them decide together what a document is.
        inputs = [file for file in manifest.inputs if file.path in paths or file.format == "text"]
    listing = _listing(manifest.location, [InputFile(file.path, file.size, file.version) for file in inputs])
    options = ReadOptions(
        **{key: manifest.settings[key] for key in ReadOptions.model_fields.keys() & manifest.settings}
    )
    spans, found = plan_reading(listing, options).spans, dict[Place, str]()
    for path in paths:
        rows = {row for file, row in places if file == path}
        its_spans = [span for span in spans if any(file.path == path for file in span.files)]
        found |= {(path, row): text for row, text in islice(_read_rows(its_spans, path, rows), len(rows))}
    return found


def list_used_benchmarks(manifest: Manifest) -> Benchmarks:
    """Raises `DataError` if they are no longer those of the build."""
    settings = manifest.settings
    benchmarks = list_benchmarks(tuple(settings["decontaminate"]), settings["overlap"], settings["encoding"])
    if benchmarks.key != settings["benchmarks_key"]:
        raise DataError(f"{manifest.name}: the benchmarks have changed since the build. Run the build again.")
    return benchmarks


def read_items(benchmark: str, manifest: Manifest, places: Collection[Place]) -> dict[Place, str]:
    """The strings of a benchmark's items, a line for each field that was searched for."""
    benchmarks = list_used_benchmarks(manifest)
    named = [each for each in benchmarks.listed if each.name == benchmark]
    fields, listing = [each.only_field for each in named], named[0].listing
    listing = replace(listing, files=[file for file in listing.files if file.path in dict(places)])
    return {
        (file, row): "\n".join(
            f"{path}: {string}"
            for path, string in strings_of(record)
            if any(is_within(path, field) for field in fields)
        )
        for file, row, record in read_whole_records(listing, ReadOptions(encoding=benchmarks.encoding))
        if (file, row) in places
    }


def _listing(location: str, files: list[InputFile]) -> Listing:
    storage = Storage(location)
    if (root := storage.entry()) is None:
        raise DataError(
            f"{location}: the source is no longer there. Put it back, or run the build where it is now."
        )
    storage = Storage(location, is_file=root.kind == "file")
    for file in files:
        if (now := storage.entry(file.path)) is None or (now.size, now.version) != (file.size, file.version):
            raise DataError(
                f"{storage.place(file.path)}: the file has changed since the build. Run the build again."
            )
    return Listing(Source("", location), files, [], is_file=root.kind == "file")


def _read_rows(spans: list[Span], path: str, wanted: set[int]) -> Iterator[tuple[int, str]]:
    passed = 0
    for span in cast(list[FileSpan], spans):
        number = [file.path for file in span.files].index(path)
        for chunk in span.chunks():
            for batch in chunk.batches():
                rows = batch.row + passed
                for at in np.flatnonzero((batch.file == number) & np.isin(rows, list(wanted))).tolist():
                    has_text = batch.status[at] not in (Status.EMPTY, Status.MALFORMED)
                    yield (
                        int(rows[at]),
                        batch.texts[at].as_py() if has_text else _line(span, number, int(rows[at])),
                    )
            passed += batch.next_row


def _line(span: FileSpan, number: int, row: int) -> str:
    """A line as it stands in its file. Tables and JSON arrays have none."""
    file, layout = span.files[number], span.layouts[number]
    if layout.format not in ("jsonl", "csv"):
        return ""
    with span.storage.open(file) as stream:
        pieces = whole_records(text_pieces(stream, layout, 1 << 20, file.path), layout, file.path)
        lines = (line for piece in pieces for line in piece.tobytes().split(b"\n")[:-1])
        return next(islice(lines, row, None), b"").decode(errors="replace")
