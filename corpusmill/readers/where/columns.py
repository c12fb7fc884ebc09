"""The named fields of Parquet, Arrow and CSV files."""

from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.arrow import Positions
from corpusmill.readers.fields import Fields
from corpusmill.readers.layout import Excerpt, Records
from corpusmill.readers.tables.columns import as_bytes
from corpusmill.readers.where.spelled import Values, as_strings, group_alike, type_cells
from corpusmill.readers.where.types import TEXT, FieldPath, Group, Where, find_name, is_text


def named_columns(names: Sequence[str], fields: Fields, where: Where | None) -> dict[FieldPath, int]:
    """For each of the condition's fields that a file has, its column. The text is not read twice."""
    paths = [path for path in where.paths if not (fields.names == TEXT and is_text(path))] if where else []
    return {path: column for path in paths if (column := find_name(path[0], names)) is not None}


def with_table_groups(
    excerpts: Iterable[Excerpt], batch: pa.RecordBatch, fields: Fields, where: Where
) -> Iterator[Excerpt]:
    """A record batch's excerpts, each as one group: a table's own types hold for all of its rows."""
    values, start = _table_values(batch, fields, where), 0
    for excerpt in excerpts:
        records = cast(Records, excerpt.content)
        group = Group(records.row, {path: array.slice(start, records.rows) for path, array in values.items()})
        yield excerpt._replace(content=records._replace(groups=[group]))
        start += records.rows


def _table_values(batch: pa.RecordBatch, fields: Fields, where: Where) -> dict[FieldPath, pa.Array]:
    values = {}
    for path, number in named_columns(batch.schema.names, fields, where).items():
        array, depth = batch.column(number), 1
        while depth < len(path) and pa.types.is_struct(array.type):
            if (child := find_name(path[depth], array.type.names)) is None:
                break
            array, depth = array.flatten()[child], depth + 1
        else:  # In a map or a JSON column, the condition follows the rest of the path itself.
            values[path[:depth]] = _checked(array)
    return values


def _checked(array: pa.Array) -> pa.Array:
    """DuckDB trusts what it is given, so offsets must be in bounds and strings valid."""
    if array.type in (pa.string(), pa.large_string(), pa.string_view()):
        return as_strings(as_bytes(array).cast(pa.large_binary()))
    array.validate(full=True)
    return array.cast(_without_views(array.type)) if "_view" in str(array.type) else array


def _without_views(kind: pa.DataType) -> pa.DataType:
    """Polars writes strings as views, from which Arrow cannot pick rows."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_views(field.type)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.large_list(_without_views(kind.value_type))
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_views(kind.value_type))
    return (
        pa.large_string()
        if kind == pa.string_view()
        else pa.large_binary()
        if kind == pa.binary_view()
        else kind
    )


def csv_groups(
    is_record: NDArray[np.bool_], cells: Iterable[tuple[FieldPath, Positions, pa.Array]], where: Where
) -> list[Group]:
    """`cells` gives some rows of a column at a time. Not every row is a record."""
    numbers, typed = np.cumsum(is_record) - 1, dict[FieldPath, list[Values]]()
    for path, rows, array in cells:
        values = Values(numbers[rows], array).only(is_record[rows])
        typed.setdefault(path, []).extend(type_cells(values, where.uses[path]))
    return group_alike(int(is_record.sum()), typed)
