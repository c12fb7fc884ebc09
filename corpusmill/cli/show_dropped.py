"""`corpusmill show NAME.dropped.parquet`: a few dropped records, each beside what it matched."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
import pyarrow.parquet as pq

from corpusmill.chat.shapes import Shapes
from corpusmill.curation.benchmarks import strings_of
from corpusmill.errors import CorpusmillError, OutputError, SettingsError, explain
from corpusmill.report.rereading import Place, describe_items, list_used_benchmarks, read_records
from corpusmill.store.destinations import open_destination
from corpusmill.store.manifest import Manifest
from corpusmill.store.tables import DROPPED_SUFFIX, describe_place
from corpusmill.text import legible, printable, storable

_CHARACTERS = 1000  # Of each text.
_CONTEXT = 200  # On each side of a passage that matches a benchmark.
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
    texts = read_records(manifest, {(drop["file"], drop["row"]) for drop in drops})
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
                drops += batch.filter(pc.equal(batch["reason"], reason))[
                    : wanted[reason] - len(drops)
                ].to_pylist()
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
                texts = describe_items(name, manifest, places)
            elif its:
                texts = read_records(its, places)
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
        passage = find_passage(list_used_benchmarks(manifest).load().index, text)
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
