"""What is measured on a record's text while it is in memory. Filters later look only at these rows."""

from dataclasses import dataclass

import numpy as np

from corpusmill.arrow import string_buffers
from corpusmill.curation.scripts import script_ranges
from corpusmill.encoders.base import Encoded
from corpusmill.native.counting import count_characters
from corpusmill.native.xxh64 import hash_slices
from corpusmill.readers.types import TextBatch
from corpusmill.settings.model import FilterOptions
from corpusmill.store.parts import Rows, row_dtype
from corpusmill.text import Ranges


@dataclass(frozen=True)
class Measures:
    """The measures that the filters ask for. They are in each part's key; the filters' thresholds are not."""

    scripts: tuple[Ranges, ...] = ()

    @classmethod
    def for_filters(cls, filters: FilterOptions) -> "Measures":
        return cls(tuple(script_ranges(name) for name in sorted(filters.keep_script)))


def identify_records(batch: TextBatch, measures: Measures) -> Rows:
    """A row for each record, with only its place, its status and the hash of its text."""
    rows = np.zeros(len(batch.texts), row_dtype(len(measures.scripts)))
    rows["status"], rows["file"], rows["row"] = batch.status, batch.file, batch.row
    rows["hash"] = hash_slices(*string_buffers(batch.texts))
    return rows


def measure_records(
    rows: Rows, batch: TextBatch, encoded: Encoded, unk_id: int | None, measures: Measures
) -> None:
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
