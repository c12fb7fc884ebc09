"""Tokenize: turn each chunk into a cached part. Text is read here, and nowhere later but for a sample."""

from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import astuple, dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from corpusmill.arrow import string_buffers
from corpusmill.chat.options import Chat
from corpusmill.curation.measures import Measures, identify_records, measure_records
from corpusmill.encoders.base import Encoded, Encoder
from corpusmill.readers import types as readers
from corpusmill.readers.types import Chunk, Span, TextBatch
from corpusmill.report.unknown import UnknownCharacters
from corpusmill.runs.trust import EngineCaught, EngineTrust, SpotCheck
from corpusmill.sources.locations import is_url
from corpusmill.store import parts
from corpusmill.store.cache import PartCache, read_chunk_list, write_chunk_list
from corpusmill.store.checksums import fingerprint
from corpusmill.store.parts import Part, PartWriter, Rows, open_part, restamp
from corpusmill.workers.threads import Advance, Workers, completed


@dataclass(frozen=True)
class Recipe:
    """How a source's parts are made, and where they go. It travels to a cluster's workers."""

    cache: PartCache
    measures: Measures
    trust: EngineTrust
    force: bool  # Use no cached part.
    chat: Chat | None

    def key(self, span: Span, encoder: Encoder) -> str:
        """A digest of the settings and of the files' names, sizes and times. The text is checked separately."""
        tokenizer = encoder.info.fingerprint, encoder.info.versions, self.trust.key
        chat = [astuple(self.chat)] if self.chat else []
        return fingerprint(
            parts.PART_VERSION, readers.READER_VERSION, span.identity, tokenizer, self.measures.key, *chat
        )


def tokenize(
    spans: list[Span], location: str, recipe: Recipe, encoder: Encoder, workers: Workers, advance: Advance
) -> list[list[Part]]:
    """The parts of each span, from the cache where they are there."""
    recipe.cache.claim([recipe.key(span, encoder) for span in spans])
    shared = [recipe.cache.folder] if is_url(location) else [recipe.cache.folder, Path(location)]
    return workers.distribute(partial(_tokenize_here, recipe), spans, encoder, advance, shared=shared)


def _tokenize_here(
    recipe: Recipe, spans: list[Span], encoder: Encoder, workers: Workers, advance: Advance
) -> list[list[Part]]:
    started = workers.gather(lambda span: _start_span(span, recipe, encoder, workers, advance), spans)
    return [[part.result() for part in its_parts] for its_parts in started]


def _start_span(
    span: Span, recipe: Recipe, encoder: Encoder, workers: Workers, advance: Advance
) -> list[Future[Part]]:
    """Read a span's chunks in turn. Those of an unsplittable file go to any thread that is free."""
    key, stamp = recipe.key(span, encoder), fingerprint([file.stamp for file in span.files])
    folder = recipe.cache.folder

    def cached(name: str) -> Part | None:
        workers.raise_if_stopped()
        return None if recipe.force else open_part(folder / f"{key}.{name}.part")

    def make(name: str, chunk: Chunk) -> Part:
        part = cached(name)
        # Other files of the same names, sizes and times may have made it. Then only their text can tell.
        if part and part.stamp != stamp:
            part = (
                restamp(part, stamp)
                if _read_digest(chunk, recipe, encoder, workers) == part.text_digest
                else None
            )
        if not part:
            part = _encode_chunk(chunk, folder / f"{key}.{name}.part", stamp, recipe, encoder, workers)
        advance(chunk.size)
        return part

    if not span.sequential:
        return [completed(make("0", chunk)) for chunk in span.chunks()]
    if names := read_chunk_list(folder, key):  # It spares a finished file from being decompressed again.
        found = [part for name in names if (part := cached(name)) and part.stamp == stamp]
        if len(found) == len(names):
            advance(span.size)
            return list(map(completed, found))
    names, futures = [], []
    for number, chunk in enumerate(span.chunks()):
        names.append(f"{number}-{chunk.digest}")
        futures.append(workers.offer(make, names[-1], chunk))
    write_chunk_list(folder, key, names)
    return futures


def _encode_chunk(
    chunk: Chunk, path: Path, stamp: str, recipe: Recipe, encoder: Encoder, workers: Workers
) -> Part:
    """Raises `EngineCaught` if the reference gives other ids for a sample."""
    spot_checks, unknowns, causes = cache(SpotCheck), UnknownCharacters(encoder), dict[str, str]()

    def encode(by: Encoder, texts: pa.Array) -> Encoded:
        if recipe.trust.needs_reference:
            return by.encode_reference(texts)
        if not spot_checks(by).passes(texts, string_buffers(texts)[1], encoded := by.encode(texts)):
            raise EngineCaught
        return encoded

    digest, next_row, benchmark_strings = xxhash.xxh3_128(), 0, set[int]()
    with PartWriter(
        path, encoder.info.dtype, len(recipe.measures.scripts), recipe.measures.columns
    ) as writer:
        for batch, rows in _identified(chunk, recipe, encoder, digest, workers):
            next_row = batch.next_row
            if not len(rows):
                continue
            if recipe.chat:
                from corpusmill.chat.rows import measure_conversations

                chats, beside = measure_conversations(
                    rows, batch, recipe.chat, encoder, encode, recipe.measures
                )
                batch, (ids, mask, _), causes = chats.batch, chats.tokens, chats.causes | causes
            else:
                encoded = encode(encoder, batch.texts)
                ids, mask = encoded[0], None
                beside = measure_records(rows, batch, encoded, encoder.info.unk_id, recipe.measures)
            unknowns.add(batch.texts, rows)
            benchmark_strings.update(beside.benchmark_strings)
            writer.add(ids, rows, beside.sketches, mask)
        return writer.commit(
            next_row=next_row,
            unknown_characters=unknowns.counts(),
            benchmark_strings=sorted(benchmark_strings),
            text_digest=digest.hexdigest(),
            stamp=stamp,
            causes=causes,
        )


def _read_digest(chunk: Chunk, recipe: Recipe, encoder: Encoder, workers: Workers) -> str:
    digest = xxhash.xxh3_128()
    for _ in _identified(chunk, recipe, encoder, digest, workers):
        pass
    return digest.hexdigest()


def _batch_bytes(encoder: Encoder) -> int:
    """A large vocabulary takes up to 300 MB in the reference library. Smaller batches make up for that."""
    return readers.BATCH_BYTES // min(max(round(encoder.info.vocab_size / 2**16), 1), 4)


def _identified(
    chunk: Chunk, recipe: Recipe, encoder: Encoder, digest: xxhash.xxh3_128, workers: Workers
) -> Iterator[tuple[TextBatch, Rows]]:
    """Each batch with its rows, which are added to the digest."""
    for batch in chunk.batches(_batch_bytes(encoder)):
        workers.raise_if_stopped()
        rows = identify_records(batch, recipe.measures)
        digest.update(rows.view(np.uint8).data)
        yield batch, rows
