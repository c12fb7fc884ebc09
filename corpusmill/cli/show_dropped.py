"""`corpusmill show NAME.dropped.parquet`: a few dropped records, each beside what it matched."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
import pyarrow.parquet as pq

from corpusmill.chat.shapes import Shapes
from corpusmill.curation.benchmarks import Benchmarks, is_within, list_benchmarks, read_items, strings_of
from corpusmill.errors import CorpusmillError, DataError, OutputError, SettingsError, explain
from corpusmill.readers.columns import WHOLE_RECORD
from corpusmill.readers.plan import plan_reading
from corpusmill.readers.spans import single_files, single_records
from corpusmill.settings.model import ReadOptions
from corpusmill.sources.locations import Storage
from corpusmill.sources.types import InputFile, Listing, Source
from corpusmill.store.destinations import open_destination
from corpusmill.store.manifest import Manifest
from corpusmill.store.tables import DROPPED_SUFFIX, describe_place
from corpusmill.text import legible, printable, storable

_CHARACTERS = 1000  # Of each text.
_CONTEXT = 200  # On each side of a passage that matches a benchmark.
Place = tuple[str, int]  # A file and a row.
Drop = dict[str, Any]  # A row of the list.


def show_dropped(path: Path, reason: str | None, count: int) -> Iterator[str]:
    manifest = open_destination(path.parent).published(path.name.removesuffix(DROPPED_SUFFIX))
    if manifest is None or path.name not in manifest.files or not path.is_file():
        raise OutputError(
            f"{path}: no finished dataset beside it lists this file. Only a source that dropped records has one."
        )
    totals = manifest.counts.dropped
    if reason is not None and reason not in totals:
        raise SettingsError(
            f"--reason {reason}: no record was dropped for that. Use one of: {', '.join(totals)}."
        )
    if count < 1:
        raise SettingsError(f"--count {count}: give a number of at least 1.")
    drops = _first_drops(
        path, {why: min(count, total) for why, total in totals.items() if reason in (None, why)}
    )
    texts = _read_records(manifest, {(drop["file"], drop["row"]) for drop in drops})
    matches = _read_matches(path.parent, manifest, drops)
    for drop in drops:
        place = _describe(manifest, (drop["file"], drop["row"]))
        yield printable(f"{drop['reason']} (one of {totals[drop['reason']]:,}): {place}")
        text = texts.get((drop["file"], drop["row"]), "")
        yield _indented(_marked(text, manifest) if drop["reason"] == "contaminated" else _opening(text))
        if drop["reason"] == "malformed" and manifest.settings.get("chat"):
            yield printable(f"because {Shapes(manifest.settings['chat_field']).fault(text)}")
        if drop.get("match_source") is not None:
            place, text = matches[_whose(drop)][drop["match_file"], drop["match_row"]]
            similarity = f", similarity {drop['similarity']:.2f}" if drop["similarity"] else ""
            yield printable(f"matches {drop['match_source']}, {place}{similarity}")
            yield _indented(_opening(text))
        yield ""


def _first_drops(path: Path, wanted: dict[str, int]) -> list[Drop]:
    found: dict[str, list[Drop]] = {reason: [] for reason in wanted}
    with pq.ParquetFile(path) as file:
        for batch in file.iter_batches():
            for reason, drops in found.items():
                matching = batch.filter(pc.equal(batch["reason"], reason))
                drops += matching[: wanted[reason] - len(drops)].to_pylist()
            if sum(map(len, found.values())) == sum(wanted.values()):
                break
    return [drop for drops in found.values() for drop in drops]


def _whose(drop: Drop) -> tuple[str, bool]:
    """The source or benchmark of its match, and whether that is a benchmark."""
    return drop["match_source"], drop["reason"] == "contaminated"


def _read_matches(
    folder: Path, manifest: Manifest, drops: list[Drop]
) -> dict[tuple[str, bool], dict[Place, tuple[str, str]]]:
    """Where each match is, and its text, or else why that cannot be read."""
    wanted = defaultdict(set)
    for drop in drops:
        if drop.get("match_source") is not None:
            wanted[_whose(drop)].add((drop["match_file"], drop["match_row"]))
    by_source = {its.source: its for its in (*open_destination(folder).manifests(), manifest) if its.key}
    found = {}
    for (name, is_benchmark), places in wanted.items():
        its = None if is_benchmark else by_source.get(name)
        try:
            if is_benchmark:
                texts = _describe_items(name, manifest, places)
            elif its:
                texts = _read_records(its, places)
            else:
                raise OutputError(
                    f"The source {name!r} has no dataset in this folder, so its place is not known."
                )
        except (CorpusmillError, OSError) as error:
            texts = dict.fromkeys(places, f"[{explain(error, name)}]")
        found[name, is_benchmark] = {place: (_describe(its, place), texts.get(place, "")) for place in places}
    return found


def _describe(manifest: Manifest | None, place: Place) -> str:
    formats = (file.format for file in (manifest.inputs if manifest else []) if file.path == place[0])
    return describe_place(place[0], next(formats, ""), place[1])


def _marked(text: str, manifest: Manifest) -> str:
    """The passage that matches a benchmark, in its context. Without the benchmark, the text's opening."""
    from corpusmill.curation.contamination import find_passage

    if manifest.settings.get("chat"):  # A conversation is read as its JSON, in which text is escaped.
        with suppress(ValueError):
            text = storable("\n".join(string for _, string in strings_of(json.loads(text))))
    passage = None
    with suppress(CorpusmillError, OSError):  # Its item is shown next, with the reason.
        passage = find_passage(_list_used_benchmarks(manifest).load().index, text)
    if not passage:
        return _opening(text)
    start, end = passage
    skipped = max(start - _CONTEXT, 0)
    earlier = f"[{skipped:,} earlier characters] …" if skipped else ""
    return f"{earlier}{text[skipped:start]}⟦{_opening(text[start:end])}⟧{_opening(text[end:], _CONTEXT)}"


def _opening(text: str, size: int = _CHARACTERS) -> str:
    return text[:size] + (f"… [{len(text) - size:,} more characters]" if len(text) > size else "")


def _indented(text: str) -> str:
    return "    " + legible(text or "[no text]").replace("\n", "\n    ")


def _read_records(manifest: Manifest, places: Collection[Place]) -> dict[Place, str]:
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


def _list_used_benchmarks(manifest: Manifest) -> Benchmarks:
    """Raises `DataError` if they are no longer those of the build."""
    settings = manifest.settings
    benchmarks = list_benchmarks(tuple(settings["decontaminate"]), settings["overlap"], settings["encoding"])
    if benchmarks.key != settings["benchmarks_key"]:
        raise DataError(f"{manifest.name}: the benchmarks have changed since the build. Run the build again.")
    return benchmarks


def _describe_items(benchmark: str, manifest: Manifest, places: Collection[Place]) -> dict[Place, str]:
    """The strings of a benchmark's items, a line for each field that was searched for."""
    benchmarks = _list_used_benchmarks(manifest)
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
