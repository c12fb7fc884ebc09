"""Validate: read the staged files back, and compare a sample with the source and the reference tokenizer."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from numpy.typing import NDArray

from corpusmill.assemble.write import read_segment, validate_staged
from corpusmill.encoders.base import Encoder, Ids
from corpusmill.runs.trust import TokenizerMismatch
from corpusmill.store.manifest import Manifest, SplitRecord
from corpusmill.store.parts import SourcePage
from corpusmill.store.tables import describe_place
from corpusmill.store.writer import Array
from corpusmill.tasks.select import Selection
from corpusmill.tasks.tokenize import Recipe
from corpusmill.workers.threads import Workers

# The sample is of at most four pages. Each gives its first 16 documents, or as many as fit in 16 kB.
_PAGES, _DOCUMENTS, _BYTES = 4, 16, 16 << 10


@dataclass(frozen=True)
class _Sample:
    file: int
    row: int
    text: bytes


def validate(
    folder: Path,
    manifest: Manifest,
    selection: Selection,
    encoder: Encoder,
    recipe: Recipe,
    workers: Workers,
) -> None:
    """Raises `OutputError` unless the staged dataset is fit to be published."""
    faults = _sample_faults(folder, manifest, selection, encoder, recipe, workers) if manifest.sides else ()
    validate_staged(folder, manifest, faults, workers)


def _sample_faults(
    folder: Path,
    manifest: Manifest,
    selection: Selection,
    encoder: Encoder,
    recipe: Recipe,
    workers: Workers,
) -> Iterator[str]:
    # A page that opens its span can be read again without reading anything before it.
    pages = list(filter(selection.count, selection.records.pages))
    pages.sort(key=lambda page: (page.chunk, page.first_in_chunk, page.stored.sections["rows"].checksum))
    reread = workers.map(
        lambda page: _read_again(page, selection, recipe), pages[: min(_PAGES, 1 + len(pages) // 16)]
    )
    samples = [sample for samples in reread for sample in samples]
    chats = None
    if recipe.chat:
        from corpusmill.chat.checks import is_written_rightly
        from corpusmill.chat.encoder import chat_encoder

        chats = chat_encoder(recipe.chat, encoder)
    texts = (chats.text_of(sample.text) if chats else sample.text for sample in samples)
    hashes = np.array([xxhash.xxh64_intdigest(text) for text in texts], np.uint64)
    found = defaultdict[tuple[str, int], list[tuple[SplitRecord, int]]](list)  # Each record's segments.
    for split in manifest.sides.values():
        for segment, path, row in _look_up(folder / split.index_file, hashes, workers):
            found[path, row].append((split, segment))

    def read(segments: list[tuple[SplitRecord, int]], array: Array) -> NDArray[Any]:
        return np.concatenate([read_segment(folder, manifest, *each, array) for each in segments])

    for sample in samples:
        file = manifest.inputs[sample.file]
        place, segments = describe_place(file.path, file.format, sample.row), found[file.path, sample.row]
        if not segments:
            is_right = False
        elif chats:
            is_right = is_written_rightly(
                chats, sample.text, read(segments, "ids"), read(segments, "mask"), place
            )
        else:
            is_right = _is_encoded(sample.text, read(segments, "ids"), selection, encoder)
        if not is_right:
            yield f"{place} is not as the reference encodes it."


def _is_encoded(text: bytes, tokens: Ids, selection: Selection, encoder: Encoder) -> bool:
    """The reference needs 30 times a document's size in memory, so a long one's opening is tried first.

    Text further on can change how an opening is split, so a difference there proves nothing.
    """
    ids = tokens[selection.specials.bos is not None : len(tokens) - (selection.specials.eos is not None)]
    if len(text) > _BYTES:
        opening = encoder.encode_reference([text[:_BYTES].decode(errors="ignore")])[0]
        shared = min(len(opening) // 2, len(ids))
        if shared and np.array_equal(opening[:shared], ids[:shared]):
            return True
    if np.array_equal(encoder.encode_reference([text.decode()])[0][: selection.options.max_doc_tokens], ids):
        return True
    if np.array_equal(encoder.encode([text.decode()])[0][: selection.options.max_doc_tokens], ids):
        raise TokenizerMismatch  # The ids were written as the engine gave them.
    return False


def _read_again(page: SourcePage, selection: Selection, recipe: Recipe) -> list[_Sample]:
    """A page's first documents, from the source."""
    rows = page.read_rows()
    kept = np.flatnonzero(selection.verdicts[page.records].kept)[:_DOCUMENTS]
    kept = kept[: max(1, np.cumsum(rows["bytes"][kept]).searchsorted(_BYTES))]
    wanted, texts, passed = (page.first_in_chunk + kept).tolist(), [], 0
    chunk = next(islice(page.span.chunks(), page.chunk, None))
    for batch in chunk.batches(max(4 * _BYTES, min(64 * wanted[0], 1 << 21))):
        here = [i - passed for i in wanted if passed <= i < passed + len(batch.texts)]
        batch = recipe.prepare(batch)[0] if here and recipe.cleaning.edits else batch
        texts += [batch.texts[i].as_buffer().to_pybytes() for i in here]
        if (passed := passed + len(batch.texts)) > wanted[-1]:
            break
    texts += [b""] * (len(kept) - len(texts))  # Records that have gone then fail the comparison.
    return list(map(_Sample, rows["file"][kept].tolist(), rows["row"][kept].tolist(), texts))


def _look_up(index: Path, hashes: NDArray[np.uint64], workers: Workers) -> Iterator[tuple[int, str, int]]:
    """The number, file and row of the segments with these hashes, in order."""
    metadata = pq.read_metadata(index)
    firsts = np.cumsum([0, *(metadata.row_group(i).num_rows for i in range(metadata.num_row_groups))])

    def search(group: int) -> list[tuple[int, str, int]]:
        with pq.ParquetFile(index, metadata=metadata) as file:
            column = file.read_row_group(group, ["hash"], use_threads=False)["hash"].to_numpy()
            # NumPy 2.0's lookup table overflows on uint64.
            hits = np.flatnonzero(np.isin(column, hashes, kind="sort"))
            if not len(hits):
                return []
            table = file.read_row_group(group, ["file", "row"], use_threads=False).take(pa.array(hits))
        return list(zip((firsts[group] + hits).tolist(), *table.to_pydict().values(), strict=True))

    for hits in workers.map(search, range(metadata.num_row_groups)):
        yield from hits
