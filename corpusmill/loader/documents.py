"""What the index says of documents. Training needs none of it, so pyarrow is imported on use."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


class DocumentMap:
    """Between document numbers and segment numbers.

    Documents are numbered as they first appear, so only the other segments need to be kept:
    padding, and the later pieces of a long document. Without an index there are none.
    """

    def __init__(self, index: NDArray[np.uint8] | None) -> None:
        segments, docs = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        seen, highest = 0, -1
        for batch in () if index is None else _parquet(index).iter_batches(columns=["doc"]):
            doc = batch["doc"].to_numpy()
            highest_before = np.maximum.accumulate(np.r_[highest, doc])
            later = np.flatnonzero(doc <= highest_before[:-1])
            segments.append(seen + later)
            docs.append(doc[later])
            seen, highest = seen + len(doc), highest_before[-1]
        self._segments, self._docs = np.concatenate(segments), np.concatenate(docs)
        self._documents_before = self._segments - np.arange(len(self._segments))
        self._by_doc = np.argsort(self._docs, kind="stable")

    def segments_of(self, document: int) -> list[int]:
        first = document + int(self._documents_before.searchsorted(document, "right"))
        low, high = self._docs.searchsorted([document, document + 1], sorter=self._by_doc)
        return [first, *self._segments[self._by_doc[low:high]].tolist()]

    def document_of(self, segment: int) -> int | None:
        at = int(self._segments.searchsorted(segment))
        if at == len(self._segments) or self._segments[at] != segment:
            return segment - at
        return None if self._docs[at] < 0 else int(self._docs[at])


def read_origin(index: NDArray[np.uint8], segment: int) -> tuple[str, str, int]:
    """A segment's source, file and row. Reads one row group."""
    table, group = _parquet(index), 0
    while segment >= (rows := table.metadata.row_group(group).num_rows):
        segment, group = segment - rows, group + 1
    found = table.read_row_group(group, columns=["source", "file", "row"]).slice(segment, 1).to_pylist()[0]
    return found["source"], found["file"], found["row"]


def _parquet(data: NDArray[np.uint8]) -> Any:
    import pyarrow as pa
    import pyarrow.parquet as pq

    return pq.ParquetFile(pa.BufferReader(pa.py_buffer(data)), read_dictionary=["source", "file"])
