"""Tokenize: turn each chunk into a cached part. Text is read here, and nowhere later but for a sample."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from corpusmill.arrow import string_buffers
from corpusmill.encoders.base import Encoded, Encoder
from corpusmill.native.counting import count_characters
from corpusmill.native.xxh64 import hash_slices
from corpusmill.readers.types import Chunk, Span, TextBatch
from corpusmill.store.checksums import fingerprint
from corpusmill.store.parts import PART_VERSION, Part, PartWriter, open_part, row_dtype
from corpusmill.tasks.pool import Team
from corpusmill.tasks.sampling import SpotCheck, UnknownCharacters
from corpusmill.text import Ranges


@dataclass(frozen=True)
class Recipe:
    """How a source's parts are made, and where they go. It travels to cluster workers."""

    folder: Path
    scripts: tuple[Ranges, ...]
    force: bool


def tokenize(
    spans: list[Span], recipe: Recipe, encoder: Encoder, team: Team, advance: Callable[[int], None]
) -> list[list[Part]]:
    """The parts of each span, from the cache where they are there."""
    started = team.gather(lambda span: _start_span(span, recipe, encoder, team, advance), spans)
    return [[part.result() for part in parts] for parts in started]


def _start_span(
    span: Span, recipe: Recipe, encoder: Encoder, team: Team, advance: Callable[[int], None]
) -> list[Future[Part]]:
    """Read a span's chunks in turn. Those of an unsplittable file go to any thread that is free."""
    info = encoder.info
    key = fingerprint(PART_VERSION, span.identity, info.fingerprint, info.versions, recipe.scripts)
    list_file = recipe.folder / f"{key}.list"  # Spares a finished file from being decompressed again.

    def cached(name: str) -> Part | None:
        team.check()
        return None if recipe.force else open_part(recipe.folder / f"{key}.{name}.part")

    def make(name: str, chunk: Chunk) -> Part:
        path = recipe.folder / f"{key}.{name}.part"
        part = cached(name) or _encode_chunk(chunk, path, recipe, encoder, team.check)
        advance(chunk.size)
        return part

    if not span.sequential:
        return [_finished(make("0", chunk)) for chunk in span.chunks()]
    if names := _read_list(list_file):
        parts = [part for name in names if (part := cached(name))]
        if len(parts) == len(names):
            advance(span.size)
            return [_finished(part) for part in parts]
    names, futures = [], []
    for number, chunk in enumerate(span.chunks()):
        names.append(f"{number}-{chunk.digest}")
        futures.append(team.offer(make, names[-1], chunk))
    list_file.write_text(" ".join([*names, fingerprint(names)]))
    return futures


def _read_list(path: Path) -> list[str]:
    try:
        *names, check = path.read_text().split()
    except (FileNotFoundError, ValueError):
        return []
    return names if check == fingerprint(names) else []


def _finished(part: Part) -> Future[Part]:
    future: Future[Part] = Future()
    future.set_result(part)
    return future


def _encode_chunk(
    chunk: Chunk,
    path: Path,
    recipe: Recipe,
    encoder: Encoder,
    check: Callable[[], None],
    *,
    redo: bool = False,
) -> Part:
    """Encode by the fast engine under a spot check, and on a difference once more by the reference."""
    encoder.forget()  # Speed then depends on a chunk's own text, not on what this thread met before.
    spot_check, unknowns, next_row = SpotCheck(encoder), UnknownCharacters(encoder), 0
    with PartWriter(path, encoder.info.dtype, len(recipe.scripts)) as writer:
        for batch in chunk.batches():
            check()
            next_row = batch.next_row
            if not len(batch.texts):
                continue
            text, bounds = string_buffers(batch.texts)
            encoded = encoder.encode_reference(batch.texts) if redo else encoder.encode(batch.texts)
            if not redo and not spot_check.passes(batch.texts, bounds, encoded):
                break
            rows = describe_records(batch, encoded, encoder.info.unk_id, recipe.scripts)
            if rows["unknown"].any():
                unknowns.sample(text)
            writer.add(encoded[0], rows)
        else:
            return writer.commit(next_row=next_row, unknown_characters=unknowns.commonest(), redone=redo)
    return _encode_chunk(chunk, path, recipe, encoder, check, redo=True)


def describe_records(
    batch: TextBatch, encoded: Encoded, unk_id: int | None, scripts: tuple[Ranges, ...]
) -> NDArray[np.void]:
    """A row for each record: all that the later stages need to know of its text."""
    (text, bounds), (ids, offsets) = string_buffers(batch.texts), encoded
    rows = np.zeros(len(batch.texts), row_dtype(len(scripts)))
    rows["status"], rows["file"], rows["row"] = batch.status, batch.file, batch.row
    rows["length"], rows["bytes"] = offsets[1:] - offsets[:-1], bounds[1:] - bounds[:-1]
    rows["hash"], rows["ids_hash"] = hash_slices(text, bounds), hash_slices(ids, offsets)
    if unk_id is not None:
        before = np.flatnonzero(ids == unk_id).searchsorted(offsets)
        rows["unknown"] = before[1:] - before[:-1]
    if scripts:
        counts = count_characters(text, bounds, scripts)
        rows["characters"], rows["scripts"] = counts[:, 0], counts[:, 1:]
    return rows
