"""Tokenize: turn each chunk into a cached part. Text is read here, and nowhere later but for a sample."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import astuple, dataclass
from functools import cache, partial
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from corpusmill.arrow import string_buffers
from corpusmill.chat.options import Chat
from corpusmill.curation.cleaning import Cleaning
from corpusmill.curation.duplicates import EXAMPLES
from corpusmill.curation.excerpts import Excerpt, Witness, show_edit
from corpusmill.curation.signals import EncodedBatch, Signal, measure
from corpusmill.curation.sql import Condition
from corpusmill.encoders.base import Encoded, Encoder
from corpusmill.encoders.unknown import UnknownCharacters
from corpusmill.native.slices import hash_slices
from corpusmill.readers import types as readers
from corpusmill.readers.columns import FieldColumns, Values, is_text
from corpusmill.readers.spans import Chunk, Span
from corpusmill.readers.types import TextBatch
from corpusmill.runs.trust import EngineTrust, SpotCheck, TokenizerMismatch
from corpusmill.sources.locations import is_url
from corpusmill.store import parts
from corpusmill.store.cache import PartCache, read_chunk_list, write_chunk_list
from corpusmill.store.checksums import fingerprint
from corpusmill.store.parts import Columns, Part, PartWriter, open_part, restamp
from corpusmill.tasks.text_records import TextExport
from corpusmill.tasks.where import apply_where
from corpusmill.workers.threads import Advance, Workers, completed

Encode = Callable[[Encoder, pa.Array], Encoded]


@dataclass(frozen=True)
class Recipe:
    """How a source's parts are made, and where they go. It travels to a cluster's workers."""

    cache: PartCache
    signals: list[Signal]
    trust: EngineTrust
    force: bool  # Use no cached part.
    chat: Chat | None
    where: Condition | None
    cleaning: Cleaning
    export: TextExport | None

    def key(self, span: Span, encoder: Encoder) -> str:
        """A digest of the settings and of the files' names, sizes and times. The text is checked separately."""
        tokenizer = encoder.info.fingerprint, encoder.info.versions, self.trust.key
        signals = [(signal.name, signal.key) for signal in self.signals]
        chat, where = self.chat and astuple(self.chat), self.where and self.where.identity
        versions = parts.PART_VERSION, readers.READER_VERSION
        return fingerprint(
            versions, span.identity, tokenizer, signals, chat, where, self.cleaning.part_key, self.export
        )

    def prepare(self, batch: TextBatch, witness: Witness = lambda *_: None) -> tuple[TextBatch, Columns]:
        """The stages between reading and encoding. Also gives the columns that they add."""
        batch = apply_where(batch, self.where, self.chat)
        if not self.cleaning.edits:
            return batch, {}
        from corpusmill.tasks.edit import apply_edits

        return apply_edits(batch, self.cleaning.edits, self.chat, witness)

    def exported(self, batch: TextBatch) -> tuple[FieldColumns, Columns]:
        """What the text export needs stored, and the columns that it adds."""
        exported, columns = self.export.records(batch, self.chat) if self.export else ({}, {})
        return {(name,): [Values(np.arange(len(its)), its)] for name, its in exported.items()}, columns

    def stored_fields(self, batch: TextBatch) -> FieldColumns:
        own = [Values(np.arange(len(batch.texts)), batch.texts)]
        return {
            path: own if is_text(path) else batch.columns.get(path, []) for path in self.cleaning.stored_paths
        }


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
            is_same = _read_digest(chunk, recipe, encoder, workers) == part.text_digest
            part = restamp(part, stamp) if is_same else None
        if not part:
            work = partial(_encode_checked, chunk, folder / f"{key}.{name}.part", stamp, recipe)
            part = workers.hold_gil(work, encoder, chunk.size) if recipe.chat else work(encoder, workers)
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


def _encode_checked(
    chunk: Chunk, path: Path, stamp: str, recipe: Recipe, encoder: Encoder, workers: Workers
) -> Part:
    return encode_chunk(chunk, path, stamp, recipe, encoder, _checked(recipe.trust), workers)


def encode_chunk(
    chunk: Chunk, path: Path, stamp: str, recipe: Recipe, encoder: Encoder, encode: Encode, workers: Workers
) -> Part:
    """Read, encode, measure and store each batch. Signals come last, since some are of the ids or of a chat's text."""
    digest, unknowns, causes, next_row = xxhash.xxh3_128(), UnknownCharacters(encoder), dict[str, str](), 0
    edits, passed = defaultdict[str, dict[int, tuple[Excerpt, Excerpt]]](dict), 0

    def keep_example(edit: str, record: int, *texts: str) -> None:
        if len(edits[edit]) < EXAMPLES:
            edits[edit][passed + record] = show_edit(*texts)

    with PartWriter(path) as writer:
        for batch, columns in read_chunk(chunk, recipe, encoder, digest, workers, keep_example):
            next_row, passed = batch.next_row, passed + len(batch.texts)
            if len(batch.texts):
                encoded = _encode_batch(batch, columns, recipe, encoder, encode)
                columns = measure(encoded, recipe.signals)
                exported, more = recipe.exported(batch)
                fields = {"fields": recipe.stored_fields(encoded.read), "export": exported}
                writer.add(columns | more, encoded.arrays, fields)
                unknowns.add(encoded.texts, columns["unknown"])
                causes = encoded.causes | causes
                del encoded  # Its folded text is as large as the batch.
        return writer.commit(
            next_row=next_row,
            details={"unknown_characters": unknowns.counts(), "edits": edits},
            text_digest=digest.hexdigest(),
            stamp=stamp,
            causes=causes,
        )


def read_chunk(
    chunk: Chunk,
    recipe: Recipe,
    encoder: Encoder,
    digest: xxhash.xxh3_128,
    workers: Workers,
    witness: Witness = lambda *_: None,
) -> Iterator[tuple[TextBatch, Columns]]:
    """Each batch, with the columns that identify its records. Those are added to the digest."""
    # A large vocabulary takes up to 300 MB in the reference library. Smaller batches make up for that.
    for batch in chunk.batches(readers.BATCH_BYTES // min(max(round(encoder.info.vocab_size / 2**16), 1), 4)):
        workers.raise_if_stopped()
        batch, edited = recipe.prepare(batch, witness)
        hashes = hash_slices(*string_buffers(batch.texts))
        columns: Columns = {"status": batch.status, "file": batch.file, "row": batch.row, "hash": hashes}
        # Record by record, so that it does not depend on where batches end.
        digest.update(
            np.stack(list(columns.values()), axis=1, dtype=np.uint64, casting="unsafe").ravel().data
        )
        if recipe.cleaning.stored_paths or recipe.export:  # What is stored of the fields counts too.
            for values in chain.from_iterable(batch.columns.values()):
                digest.update(pa.record_batch([values.records, values.array], ["", ""]).serialize())
        yield batch, columns | edited


def _read_digest(chunk: Chunk, recipe: Recipe, encoder: Encoder, workers: Workers) -> str:
    digest = xxhash.xxh3_128()
    for _ in read_chunk(chunk, recipe, encoder, digest, workers):
        pass
    return digest.hexdigest()


def _encode_batch(
    batch: TextBatch, columns: Columns, recipe: Recipe, encoder: Encoder, encode: Encode
) -> EncodedBatch:
    if recipe.chat:
        from corpusmill.chat.encoder import chat_encoder

        wanted = [signal.name for signal in recipe.signals]
        return chat_encoder(recipe.chat, encoder).encode(batch, columns, encode, wanted)
    ids, offsets = encode(encoder, batch.texts)
    return EncodedBatch(
        batch, columns | {"length": np.diff(offsets)}, {"ids": ids}, offsets, encoder.info.unk_id
    )


def _checked(trust: EngineTrust) -> Encode:
    """For one chunk. It raises `TokenizerMismatch` if the reference gives other ids for a sample."""
    if trust.needs_reference:
        return lambda encoder, texts: encoder.encode_reference(texts)
    spot_checks = cache(SpotCheck)

    def encode(encoder: Encoder, texts: pa.Array) -> Encoded:
        if not spot_checks(encoder).passes(texts, string_buffers(texts)[1], encoded := encoder.encode(texts)):
            raise TokenizerMismatch
        return encoded

    return encode
