"""The Parquet tables beside a token file: its index, and the records that were dropped."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

PADDING = -1  # The `doc` and `row` of a padding segment. Its `source` and `file` are null, its `hash` 0.

INDEX_SCHEMA = pa.schema(
    {
        "length": pa.int64(),
        "doc": pa.int64(),
        "source": pa.string(),
        "file": pa.string(),
        "row": pa.int64(),
        "hash": pa.uint64(),
        "text_bytes": pa.int64(),  # On a document's first segment, and 0 on others. Null if it is not known.
    }
)
DROPPED_SUFFIX = ".dropped.parquet"
DROPPED_SCHEMA = pa.schema(
    {
        "reason": pa.string(),
        "file": pa.string(),
        "row": pa.int64(),
        "match_source": pa.string(),
        "match_file": pa.string(),
        "match_row": pa.int64(),
        "similarity": pa.float32(),
    }
)

_GROUP_ROWS = 1 << 17
_DELTA_COLUMNS = ("length", "doc", "row", "text_bytes")
_LINE_FORMATS = {"jsonl", "csv", "text", "code"}


def describe_place(file: str, file_format: str, row: int) -> str:
    """A stored row as people count it: lines from 1 as in an editor, table rows from 0 as in code."""
    return f"{file} line {row + 1}" if file_format in _LINE_FORMATS else f"{file} row {row}"


def read_index(
    index: Path, columns: list[str], map: Callable[..., Iterable[Any]]
) -> Iterable[list[NDArray[Any]]]:
    """These columns, a row group at a time."""
    metadata = pq.read_metadata(index)

    def read(group: int) -> list[NDArray[Any]]:
        with pq.ParquetFile(index, metadata=metadata) as file:
            table = file.read_row_group(group, columns, use_threads=False)
        return [table[name].to_numpy() for name in columns]

    return map(read, range(metadata.num_row_groups))


class TableWriter:
    """Writes row groups of a fixed size, so that the bytes do not depend on how the rows arrive."""

    def __init__(self, path: Path, schema: pa.Schema) -> None:
        strings = [field.name for field in schema if field.type == pa.string()]
        deltas = {name: "DELTA_BINARY_PACKED" for name in _DELTA_COLUMNS if name in schema.names}
        self._writer = pq.ParquetWriter(
            path,
            schema,
            compression="none",
            use_dictionary=strings,
            column_encoding=deltas,
            write_statistics=["doc"],
        )
        self._waiting: list[pa.Table] = []
        self._rows = 0

    def write(self, table: pa.Table) -> None:
        while len(table):
            head, table = table.slice(0, _GROUP_ROWS - self._rows), table.slice(_GROUP_ROWS - self._rows)
            self._waiting.append(
                head if head.schema == self._writer.schema else head.cast(self._writer.schema)
            )
            self._rows += len(head)
            if self._rows == _GROUP_ROWS:
                self._flush()

    def _flush(self) -> None:
        if self._waiting:
            self._writer.write_table(pa.concat_tables(self._waiting).combine_chunks())
        self._waiting, self._rows = [], 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            with self._writer:
                self._flush()
        else:
            with suppress(OSError):  # The first fault is the one to report.
                self._writer.close()
