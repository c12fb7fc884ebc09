"""Finding single records again, in the input or the benchmarks that a manifest names."""

from collections.abc import Collection
from dataclasses import replace
from itertools import islice

from corpusmill.curation.benchmarks import Benchmarks, is_within, list_benchmarks, read_items, strings_of
from corpusmill.errors import DataError
from corpusmill.readers.columns import WHOLE_RECORD
from corpusmill.readers.plan import plan_reading
from corpusmill.readers.spans import single_files, single_records
from corpusmill.settings.model import ReadOptions
from corpusmill.sources.locations import Storage
from corpusmill.sources.types import InputFile, Listing, Source
from corpusmill.store.manifest import Manifest

Place = tuple[str, int]  # A file and a row.


def read_records(manifest: Manifest, places: Collection[Place]) -> dict[Place, str]:
    """Each record's text, or else its lines as they are. Raises `DataError` if its file has changed."""
    paths = {path for path, _ in places}
    inputs = [file for file in manifest.inputs if file.path in paths]
    if any(file.format == "text" for file in inputs):  # All of them decide together what a document is.
        inputs = [file for file in manifest.inputs if file.path in paths or file.format == "text"]
    listing = _listing(manifest.location, [InputFile(file.path, file.size, file.version) for file in inputs])
    options = ReadOptions(
        **{key: manifest.settings[key] for key in ReadOptions.model_fields.keys() & manifest.settings}
    )
    spans = {span.files[0].path: span for span in single_files(plan_reading(listing, options).spans)}
    found = {}
    for path in paths & spans.keys():
        span, rows = spans[path], {row for file, row in places if file == path}
        layout = span.layouts[0]._replace(columns=(WHOLE_RECORD,) if span.reader.is_text else ())
        whole_file = replace(span, layouts=(layout,), extent=None)
        for record in islice(single_records(whole_file, rows), len(rows)):
            found[path, record.row] = record.text or (record.whole or b"").decode(errors="replace").rstrip()
    return found


def list_used_benchmarks(manifest: Manifest) -> Benchmarks:
    """Raises `DataError` if they are no longer those of the build."""
    settings = manifest.settings
    benchmarks = list_benchmarks(tuple(settings["decontaminate"]), settings["overlap"], settings["encoding"])
    if benchmarks.key != settings["benchmarks_key"]:
        raise DataError(f"{manifest.name}: the benchmarks have changed since the build. Run the build again.")
    return benchmarks


def describe_items(benchmark: str, manifest: Manifest, places: Collection[Place]) -> dict[Place, str]:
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
        for file, row, record in read_items(listing, ReadOptions(encoding=benchmarks.encoding))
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
