"""Arrow columns of any type to records."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from corpusmill.arrow import cut_points, string_buffers
from corpusmill.readers.conversations import as_json
from corpusmill.readers.fields import Fields, Kind, Record
from corpusmill.readers.layout import Excerpt, Layout, Records

_AS_BINARY = {
    pa.string(): pa.binary(),
    pa.large_string(): pa.large_binary(),
    pa.string_view(): pa.binary_view(),
}
_ROWS = 1 << 16  # Converted at a time.


def field_kinds(schema: Iterable[pa.Field], prefix: str = "") -> dict[str, Kind]:
    """What each field holds, nested ones by their path."""
    seen = {}
    for field in schema:
        kind, in_list = _item_type(field.type)
        if kind in _AS_BINARY or kind in _AS_BINARY.values():
            seen[prefix + field.name] = (
                Kind.LIST if in_list else Kind.STRING if kind in _AS_BINARY else Kind.BINARY
            )
        else:
            seen[prefix + field.name] = Kind.NULL if pa.types.is_null(kind) else Kind.OTHER
        if pa.types.is_struct(kind):
            seen.update(field_kinds(kind, f"{prefix}{field.name}."))
    return seen


def column_names(schema: pa.Schema, fields: Fields) -> list[str]:
    """The outermost columns that hold the fields."""
    return list(
        dict.fromkeys(path if path in schema.names else path.partition(".")[0] for path in fields.names)
    )


def column_excerpts(batch: pa.RecordBatch, layout: Layout, size: int, place: str) -> Iterator[Excerpt]:
    """A record batch's texts, in excerpts of about `size` bytes."""
    names = column_names(batch.schema, layout.fields)
    columns = {name: _column(batch, name) for name in names}
    row_bytes = batch.get_total_buffer_size() // (len(batch) + 1) + sum(map(_swelling, columns.values()))
    rows = min(_ROWS, 1 + size // (row_bytes + 1))
    for done in range(0, len(batch), rows):
        texts = _texts({name: column.slice(done, rows) for name, column in columns.items()}, layout.fields)
        bounds = string_buffers(texts)[1]
        if np.diff(bounds).max() > layout.max_record:
            raise layout.too_large(place)
        for start, stop in pairwise(cut_points(texts, size)):
            count = stop - start
            records = Records(texts[start:stop], np.zeros(count, np.bool_), np.arange(count), count)
            yield Excerpt(records, int(bounds[stop] - bounds[start]) + count, layout, place)


def _swelling(column: pa.Array) -> int:
    """The most that a row can grow by when a dictionary's values are put in its place."""
    if pa.types.is_dictionary(column.type) and column.type.value_type in _AS_BINARY.values():
        return int(np.diff(string_buffers(column.dictionary.cast(pa.large_binary()))[1]).max(initial=0))
    if pa.types.is_struct(column.type):
        return sum(map(_swelling, column.flatten()))
    return _swelling(column.values) if hasattr(column.type, "value_field") else 0


def python_rows(batch: pa.RecordBatch) -> list[Record]:
    """The batch's rows, with only the columns that hold text at some depth, and that as bytes."""
    names = [field.name for field in batch.schema if max(field_kinds([field]).values()) > Kind.NULL]
    rows: list[Record] = pa.table({name: _column(batch, name) for name in names}).to_pylist()
    return rows


def _column(batch: pa.RecordBatch, name: str) -> pa.Array:
    return as_bytes(batch.column(batch.schema.get_all_field_indices(name)[-1]))


def _texts(columns: dict[str, pa.Array], fields: Fields) -> pa.Array:
    if fields.chat is not None:
        return pa.array(map(as_json, pa.table(columns).to_pylist()), pa.large_binary())
    if len(fields.names) == 1:
        ((name, column),) = columns.items()
        path = fields.names[0].removeprefix(name)[1:]
        while (
            pa.types.is_struct(column.type)
            and (index := column.type.get_field_index(path.partition(".")[0])) >= 0
        ):
            column, path = column.flatten()[index], path.partition(".")[2]
        if pa.types.is_dictionary(column.type):
            column = column.dictionary.cast(pa.large_binary()).take(column.indices)
        if column.type in _AS_BINARY.values() or pa.types.is_null(column.type):
            column = column.cast(pa.large_binary())
            return column.fill_null(b"") if column.null_count else column
    return pa.array([fields.text_of(row) or b"" for row in pa.table(columns).to_pylist()], pa.large_binary())


def as_bytes(column: pa.Array) -> pa.Array:
    """The column with its strings seen as bytes, which may be invalid UTF-8, and its offsets checked."""
    column.validate()
    column = column.view(_binary_type(column.type))
    column.validate(full=True)
    return column


def _binary_type(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return _binary_type(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _binary_type(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_binary_type(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_binary_type(kind.value_type))
    if pa.types.is_large_list(kind):
        return pa.large_list(_binary_type(kind.value_type))
    return _AS_BINARY.get(kind, kind)


def _item_type(kind: pa.DataType) -> tuple[pa.DataType, bool]:
    """The type inside any lists, dictionaries and extensions, and whether there was a list."""
    in_list = False
    while hasattr(kind, "value_type") or hasattr(kind, "storage_type"):
        in_list |= hasattr(kind, "value_field")
        kind = kind.value_type if hasattr(kind, "value_type") else kind.storage_type
    return kind, in_list
