"""What is measured on a record's text while it is in memory. Filters later look only at these rows."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from corpusmill.arrow import Bytes, string_buffers
from corpusmill.curation.benchmarks import Benchmarks
from corpusmill.curation.scripts import script_ranges
from corpusmill.encoders.base import Encoded
from corpusmill.native.characters import count_characters
from corpusmill.native.slices import hash_slices
from corpusmill.readers.types import TextBatch
from corpusmill.settings.model import SourceOptions
from corpusmill.store.parts import CHAT_COLUMNS, Rows, row_dtype
from corpusmill.text import Ranges

_NO_SKETCHES = np.zeros(0, np.uint8)


@dataclass(frozen=True)
class Measures:
    """The measures that the filters ask for. They are in each part's key; the filters' thresholds are not."""

    scripts: tuple[Ranges, ...]
    repetition: bool
    benchmarks: Benchmarks | None
    sketches: bool
    chat: bool

    @classmethod
    def for_filters(
        cls, filters: SourceOptions, benchmarks: Benchmarks | None, *, sketches: bool
    ) -> "Measures":
        scripts = tuple(script_ranges(name) for name in sorted(filters.keep_script))
        return cls(scripts, filters.max_repetition is not None, benchmarks, sketches, filters.chat)

    @property
    def columns(self) -> tuple[str, ...]:
        """The optional ones of the rows."""
        filters = ("repetition",) * self.repetition + ("benchmark_string",) * bool(self.benchmarks)
        return filters + tuple(CHAT_COLUMNS) * self.chat

    @property
    def key(self) -> list[Any]:
        return [
            self.scripts,
            self.repetition,
            self.sketches,
            self.benchmarks and self.benchmarks.load().index.fingerprint,
        ]


class BatchMeasures(NamedTuple):
    """What is measured on a batch and does not fit into its rows."""

    sketches: Bytes
    benchmark_strings: list[int]  # All that any of its documents holds.


def identify_records(batch: TextBatch, measures: Measures) -> Rows:
    """A row for each record, with only its place, its status and the hash of its text."""
    rows = np.zeros(len(batch.texts), row_dtype(len(measures.scripts), measures.columns))
    rows["status"], rows["file"], rows["row"] = batch.status, batch.file, batch.row
    rows["hash"] = hash_slices(*string_buffers(batch.texts))
    return rows


def measure_records(
    rows: Rows, batch: TextBatch, encoded: Encoded, unk_id: int | None, measures: Measures
) -> BatchMeasures:
    """Fill in the rest of the rows: all that the later stages need to know of the text."""
    (text, bounds), (ids, offsets) = string_buffers(batch.texts), encoded
    rows["length"], rows["bytes"] = offsets[1:] - offsets[:-1], bounds[1:] - bounds[:-1]
    rows["ids_hash"] = hash_slices(ids, offsets)
    if unk_id is not None:
        before = np.flatnonzero(ids == unk_id).searchsorted(offsets)
        rows["unknown"] = before[1:] - before[:-1]
    if measures.scripts:
        counts = count_characters(text, bounds, measures.scripts)
        rows["characters"], rows["scripts"] = counts[:, 0], counts[:, 1:]
    if measures.repetition or measures.benchmarks or measures.sketches:
        return _measure_letters(rows, batch, measures)
    return BatchMeasures(_NO_SKETCHES, [])


def _measure_letters(rows: Rows, batch: TextBatch, measures: Measures) -> BatchMeasures:
    from corpusmill.curation.contamination import find_matches
    from corpusmill.curation.letters import fold_letters, fold_words
    from corpusmill.curation.near import sketch
    from corpusmill.curation.repetition import measure_repetition

    texts, sketches, strings = string_buffers(batch.texts), _NO_SKETCHES, []
    if measures.repetition or measures.sketches:
        letters = fold_letters(*texts)
        if measures.repetition:
            rows["repetition"] = measure_repetition(letters)
        if measures.sketches:
            sketches = sketch(letters)
    if measures.benchmarks:
        matches = find_matches(measures.benchmarks.load().index, fold_words(*texts))
        rows["benchmark_string"], strings = matches.first, np.unique(matches.strings).tolist()
    return BatchMeasures(sketches, strings)
