"""Training documents whose text is in validation. Texts are compared by their 64-bit hash."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from corpusmill.curation.verdicts import Verdict, Verdicts

PLACE = ["source", "file", "row"]
_NAME = pa.dictionary(pa.int32(), pa.string())
_DOCUMENTS = pa.schema({"hash": pa.uint64(), "source": _NAME, "file": _NAME, "row": pa.int64()})


class Validation:
    """The validation documents of some sources. It takes about 40 bytes for each."""

    def __init__(self, documents: Sequence[pa.Table]) -> None:
        """Each table has the columns `hash` and `PLACE`. Of equal texts, the first is the one that is named."""
        self._documents = pa.concat_tables(
            table.select(_DOCUMENTS.names).cast(_DOCUMENTS)
            for table in (_DOCUMENTS.empty_table(), *documents)
        )
        self._hashes, self._first = np.unique(self._documents["hash"].to_numpy(), return_index=True)

    def holds(self, hashes: NDArray[np.uint64]) -> NDArray[np.bool_]:
        if not len(self._hashes):
            return np.zeros(len(hashes), np.bool_)
        return np.asarray(self._hashes.take(self._hashes.searchsorted(hashes), mode="clip") == hashes)

    def places(self, hashes: NDArray[np.uint64]) -> pa.Table:
        """Where these texts, which it holds, lie."""
        return self._documents.select(PLACE).take(self._first[self._hashes.searchsorted(hashes)])


@dataclass(frozen=True)
class Leaks:
    """The records of one source that would go to training although their text is in validation."""

    records: NDArray[np.int64]  # Ascending.
    places: pa.Table  # For each, the validation document.

    def add_to(self, filtered: Verdicts) -> Verdicts:
        verdicts = filtered.copy()
        verdicts[self.records] = Verdict.in_validation
        return verdicts

    def matches(self, records: NDArray[np.int64]) -> list[pa.Array]:
        """The source, file and row of what these records match."""
        places = self.places.take(self.records.searchsorted(records)).combine_chunks()
        return [
            column.chunk(0).cast(kind)
            for column, kind in zip(places.columns, (pa.string(), pa.string(), pa.int64()), strict=True)
        ]

    @property
    def by_source(self) -> dict[str, int]:
        """How many are in each source's validation."""
        return dict(sorted(Counter(self.places["source"].to_pylist()).items()))

    @property
    def digest(self) -> str:
        state = xxhash.xxh3_128(self.records.data)
        for batch in self.places.to_batches(1 << 16):
            for place in zip(*batch.to_pydict().values(), strict=True):
                state.update(repr(place).encode())
        return state.hexdigest()
