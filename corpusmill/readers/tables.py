"""Parquet and Arrow files."""

import errno
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import islice, pairwise
from typing import Any, BinaryIO, ClassVar, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from corpusmill.arrow import cut_points, sizes_of, string_buffers
from corpusmill.errors import DataError
from corpusmill.readers.chat_fields import as_json, probe_conversations
from corpusmill.readers.columns import WHOLE_RECORD, FieldPath, Values, as_strings, find_name
from corpusmill.readers.fields import MOST_PARTS, Fields, Kind, Record, count_joined, pick_columns
from corpusmill.readers.reader import (
    MB,
    Excerpt,
    Extent,
    Head,
    Layout,
    Probe,
    Reader,
    Records,
    Sampled,
    Window,
)
from corpusmill.settings.model import ReadOptions
from corpusmill.sources.compression import damaged, unpacked

_Unit = tuple[int, int, int]  # A row group or record batch: its start, its stop and its bytes of text.
_END_MARKER = b"\xff\xff\xff\xff\0\0\0\0"
_RECORD_BATCH = 3
_SAMPLE_ROWS = 64
# Rows of Parquet to decode at a time. Nothing tells the size of the next rows, so this alone bounds the
# memory where long rows follow short ones. Very many short rows get more, or reading them takes 60% longer.
_PARQUET_ROWS, _SHORT_PARQUET_ROWS = 256, 2048
_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)
_INDEX_BYTES = 4  # At most, for a value that Parquet keeps in a dictionary.
_AS_BINARY = {
    pa.string(): pa.binary(),
    pa.large_string(): pa.large_binary(),
    pa.string_view(): pa.binary_view(),
}
# Polars writes strings as views, from which Arrow cannot pick rows.
_WITHOUT_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
_ROWS = 1 << 16  # Converted at a time.


class TableReader(Reader):
    formats = ("parquet", "arrow")
    magic: ClassVar = {b"PAR1\x15": "parquet", b"ARROW1\0\0": "arrow", b"\xff\xff\xff\xff": "arrow"}
    is_text = False

    def probe(self, head: Head, layout: Layout, options: ReadOptions) -> Probe:
        if not head.find_text:
            return Probe(layout)
        place = head.place
        with _opened(head.stream, layout, place) as table:
            size = table.seek(0, 2)
            schema, units = _schema_and_units(table, size, layout, options, is_remote=head.is_remote)
            kinds = _field_kinds(schema)
            if options.chat:
                probe = probe_conversations(kinds, layout, options.chat_field, place)
            else:
                fields, example = pick_columns(kinds, options, place, _first_rows(table, layout))
                probe = Probe(layout._replace(fields=fields), fields.names, example=example)
                may_join = any(kinds[name] == Kind.LIST or "." in name for name in fields.names)
                if may_join and not options.format:
                    _refuse_one_long_row(table, probe.layout, place)
        if units is None or layout.compression:
            return probe
        return probe._replace(extents=_extents(units, size, int(options.chunk_mb * MB)))

    def read(
        self, stream: BinaryIO, layout: Layout, extent: Extent | None, size: int, place: str
    ) -> Iterator[Excerpt]:
        with _opened(stream, layout, place) as table:
            for batch in _batches(table, layout, extent, size):
                yield from _excerpts(batch, layout, size, place)

    def field_names(self, stream: BinaryIO, layout: Layout, place: str) -> Iterable[str]:
        with _opened(stream, layout, place) as table:
            is_parquet = layout.format == "parquet"
            return _field_kinds(pq.read_schema(table) if is_parquet else _arrow_reader(table).schema)

    def is_packed(self, layout: Layout) -> bool:
        return layout.format == "parquet" or super().is_packed(layout)

    def can_seek(self, layout: Layout) -> bool:
        return layout.format == "parquet" and not layout.compression

    def read_window(self, stream: BinaryIO, layout: Layout, window: Window, place: str) -> Sampled:
        """From the start of the window's row group. The footer gives the rows and the text's size."""
        file, extent = pq.ParquetFile(stream), window.extent
        numbers = range(extent.start, extent.stop) if extent else range(file.num_row_groups)
        names = _column_names(file.schema_arrow, layout.fields)
        rows, sizes, is_coded = [], [], False
        for group in map(file.metadata.row_group, numbers):
            columns = [
                column
                for column in map(group.column, range(group.num_columns))
                if any(f"{column.path_in_schema}.".startswith(f"{name}.") for name in names)
            ]
            rows.append(group.num_rows)
            sizes.append(sum(column.total_uncompressed_size for column in columns))
            is_coded |= any(map(_is_mostly_dictionary, columns))
        if not sum(rows):
            return [], 1, 1
        chosen = slice(0, len(numbers))
        if window.at:
            index = int(np.cumsum(sizes).searchsorted(window.at * sum(sizes)))
            chosen = slice(index, index + 1)
        extent = Extent(numbers[chosen].start, numbers[chosen].stop, 0)
        excerpts, ended = window.take(self.read(stream, layout, extent, window.excerpt_size, place))
        share = sum(sizes[chosen]) / sum(sizes)
        if ended:
            return excerpts, share, share
        records = sum(cast(Records, excerpt.content).rows for excerpt in excerpts)
        by_rows = share * records / sum(rows[chosen])
        # The first rows may be much longer or shorter than the others, so the size is the better guide to text.
        by_size = (sum(excerpt.size for excerpt in excerpts) + 4 * records) / sum(sizes)
        return excerpts, by_rows, by_rows if is_coded or by_size >= share else by_size


def _schema_and_units(
    table: BinaryIO, size: int, layout: Layout, options: ReadOptions, *, is_remote: bool
) -> tuple[pa.Schema, list[_Unit] | None]:
    """A remote Arrow stream has no units, since finding them takes a request for each."""
    if layout.format == "parquet":
        file = pq.ParquetFile(table)
        return file.schema_arrow, _row_groups(file.metadata)
    if isinstance(reader := _arrow_reader(table), pa.ipc.RecordBatchFileReader):
        count = reader.num_record_batches
        return reader.schema, [(index, index + 1, size // count) for index in range(count)]
    units = None if is_remote else _stream_batches(table, size)
    table.seek(size - len(_END_MARKER))
    if table.read() != _END_MARKER:
        _refuse_open_stream(reader.schema, options)
    return reader.schema, units


def _refuse_open_stream(schema: pa.Schema, options: ReadOptions) -> None:
    """A stream that is cut between two batches is still valid. Only its missing end marker tells."""
    if b"huggingface" in (schema.metadata or {}):  # The datasets library always closes its streams.
        raise EOFError("it has no end marker")
    if options.format != "arrow":
        raise EOFError("it has no end marker; if its writer never puts one, --format arrow reads it as it is")


def _refuse_one_long_row(table: BinaryIO, layout: Layout, place: str) -> None:
    if layout.format == "parquet" and pq.read_metadata(table).num_rows != 1:
        return
    first = list(islice(filter(len, _batches(table, layout, None, MB)), 2))
    for row in _python_rows(first[0]) if sum(map(len, first)) == 1 else []:
        if (count := max(count_joined(row, path) for path in layout.fields.names)) > MOST_PARTS:
            raise DataError(
                f"{place}: all {count:,} texts of its only row would be joined into one document. If they are "
                f"one, pass --format {layout.format}. Otherwise write the file with a row for each."
            )


def _first_rows(table: BinaryIO, layout: Layout) -> Iterator[Record]:
    if layout.format == "parquet":
        batches = _parquet_file(table).iter_batches(_SAMPLE_ROWS, use_threads=False)
    else:
        batches = _arrow_batches(table, None)
    for batch in islice(filter(len, batches), 1):
        yield from _python_rows(batch.slice(0, _SAMPLE_ROWS))


@contextmanager
def _opened(stream: BinaryIO, layout: Layout, place: str) -> Iterator[BinaryIO]:
    """The table's bytes, seekable. Arrow reports corruption as an `OSError` without a number."""
    with ExitStack() as stack:
        if layout.compression:
            stream = stack.enter_context(unpacked(stream, layout.compression, place))
        try:
            yield stream
        except (pa.ArrowException, OSError, EOFError, struct.error, UnicodeDecodeError) as error:
            if getattr(error, "errno", None) not in (None, errno.EINVAL):
                raise
            raise damaged(place, layout.format.title(), error) from None


def _extents(units: Iterable[_Unit], size: int, chunk_bytes: int) -> list[Extent]:
    """Join neighbouring units into extents of about a chunk. One of several chunks stays by itself."""
    runs: list[_Unit] = []
    for start, stop, text in units:
        if runs and runs[-1][2] + text <= chunk_bytes * 1.25:
            runs[-1] = runs[-1][0], stop, runs[-1][2] + text
        else:
            runs.append((start, stop, text))
    total, passed, extents = sum(run[2] + 1 for run in runs), 0, []
    for start, stop, text in runs:
        share = size * (passed + text + 1) // total - size * passed // total
        extents.append(Extent(start, stop, share, sequential=text > 2 * chunk_bytes))
        passed += text + 1
    return extents or [Extent(0, 0, size)]


def _row_groups(metadata: pq.FileMetaData) -> list[_Unit]:
    """All columns are counted: asking a corrupt footer about one of them makes Arrow abort the process."""
    sizes = (metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
    return [(index, index + 1, max(size, 0)) for index, size in enumerate(sizes)]


def _is_mostly_dictionary(column: Any) -> bool:
    """Whether repeated values are stored once, so that the column's size says little about its text."""
    if not column.has_dictionary_page:
        return False
    dictionary = column.data_page_offset - column.dictionary_page_offset
    return bool(column.total_compressed_size - dictionary <= _INDEX_BYTES * column.num_values)


def _batches(table: BinaryIO, layout: Layout, extent: Extent | None, size: int) -> Iterator[pa.RecordBatch]:
    if layout.format == "parquet":
        return _parquet_batches(table, layout, extent, size)
    return _arrow_batches(table, extent)


def _parquet_file(table: BinaryIO) -> pq.ParquetFile:
    # With a buffer, pages are read as they are needed and not a row group at a time.
    return pq.ParquetFile(table, buffer_size=MB, pre_buffer=False, page_checksum_verification=True)


def _parquet_batches(
    table: BinaryIO, layout: Layout, extent: Extent | None, size: int
) -> Iterator[pa.RecordBatch]:
    file = _parquet_file(table)
    groups = range(extent.start, extent.stop) if extent else range(file.num_row_groups)
    missing = sum(file.metadata.row_group(index).num_rows for index in groups)
    stored = sum(file.metadata.row_group(index).total_byte_size for index in groups)
    most = _SHORT_PARQUET_ROWS if missing > 50_000 and stored < 512 * missing else _PARQUET_ROWS
    if missing:
        schema = file.schema_arrow
        held: list[pa.RecordBatch] = []
        held_bytes = 0
        # Batches of short rows are joined, unless each has a dictionary of its own.
        enough = 0 if "dictionary<" in str(schema.types) else min(size // 2, MB)
        for batch in file.iter_batches(4, list(groups), _parquet_columns(schema, layout), use_threads=False):
            rows, batch_bytes = len(batch), batch.get_total_buffer_size()
            file.reader.set_batch_size(max(1, min(size * rows // (batch_bytes + 1), rows * 8, most)))
            if held and held_bytes + batch_bytes > enough:
                yield pa.concat_batches(held) if len(held) > 1 else held[0]
                held, held_bytes = [], 0
            if batch_bytes >= enough:
                yield batch
            else:
                held.append(batch)
                held_bytes += batch_bytes
            missing -= rows
        if held:
            yield pa.concat_batches(held)
    if missing:
        raise EOFError("its pages do not hold the number of rows that its footer states")


def _arrow_reader(table: BinaryIO) -> pa.ipc.RecordBatchFileReader | pa.ipc.RecordBatchStreamReader:
    table.seek(0)
    if table.read(6) == b"ARROW1":
        return pa.ipc.open_file(table, options=_ONE_THREAD)
    table.seek(0)
    return pa.ipc.open_stream(table, options=_ONE_THREAD)


def _arrow_batches(table: BinaryIO, extent: Extent | None) -> Iterator[pa.RecordBatch]:
    reader = _arrow_reader(table)
    if isinstance(reader, pa.ipc.RecordBatchFileReader):
        numbers = range(extent.start, extent.stop) if extent else range(reader.num_record_batches)
        yield from map(reader.get_batch, numbers)
    elif extent:
        table.seek(extent.start)
        while table.tell() < extent.stop:
            yield reader.read_next_batch()
    else:
        yield from reader
        if table.read(1):
            raise EOFError("more data follows its end marker")


def _stream_batches(table: BinaryIO, size: int) -> list[_Unit] | None:
    """The byte ranges of a stream's batches, from their headers; None if they share dictionaries."""
    units, at = [], table.tell()
    while (prefix := table.read(8)) not in (_END_MARKER, b""):
        marker, length = struct.unpack("<ii", prefix)
        if marker != -1 or not 0 < length < size:
            raise EOFError(f"no record batch starts at byte {at}")
        kind, body = _message(table.read(length))
        if kind != _RECORD_BATCH:
            return None
        if not 0 <= body <= size - table.tell():
            raise EOFError(f"the record batch at byte {at} does not end within the file")
        units.append((at, at := table.seek(body, 1), body))
    if at + len(prefix) != size:
        raise EOFError("more data follows its end marker")
    return units


def _message(header: bytes) -> tuple[int, int]:
    """The kind and body length of a message, which are fields 1 and 3 of a FlatBuffers table."""
    (root,) = struct.unpack_from("<I", header)
    slots = root - struct.unpack_from("<i", header, root)[0]
    slots_size, _, _, kind, _, body = struct.unpack_from("<6H", header, slots)
    length = struct.unpack_from("<q", header, root + body)[0] if slots_size >= 12 and body else 0
    return struct.unpack_from("<B", header, root + kind)[0], length


def _field_kinds(schema: Iterable[pa.Field], prefix: str = "") -> dict[str, Kind]:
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
            seen.update(_field_kinds(kind, f"{prefix}{field.name}."))
    return seen


def _column_names(schema: pa.Schema, fields: Fields) -> list[str]:
    """The outermost columns that hold the fields."""
    return list(
        dict.fromkeys(path if path in schema.names else path.partition(".")[0] for path in fields.names)
    )


def _parquet_columns(schema: pa.Schema, layout: Layout) -> list[str] | None:
    """The columns to decode, or None for all."""
    if WHOLE_RECORD in layout.columns:
        return None
    found = (find_name(path[0], schema.names) for path in layout.wanted_columns)
    wanted = [schema.names[at] for at in found if at is not None]
    return list(dict.fromkeys(_column_names(schema, layout.fields) + wanted))


def _excerpts(batch: pa.RecordBatch, layout: Layout, size: int, place: str) -> Iterator[Excerpt]:
    """A record batch in excerpts of about `size` bytes."""
    names = _column_names(batch.schema, layout.fields)
    columns = {name: _column(batch, name) for name in names}
    row_bytes = batch.get_total_buffer_size() // (len(batch) + 1) + sum(map(_swelling, columns.values()))
    rows = min(_ROWS, 1 + size // (row_bytes + 1))
    fields = {path: found for path in layout.wanted_columns if (found := field_at(batch, path))}
    for done in range(0, len(batch), rows):
        if names:
            texts = _texts(
                {name: column.slice(done, rows) for name, column in columns.items()}, layout.fields
            )
        else:
            texts = pa.array([b""] * min(rows, len(batch) - done), pa.large_binary())
        bounds = string_buffers(texts)[1]
        if np.diff(bounds).max() > layout.max_record:
            raise layout.too_large(place)
        for start, stop in pairwise(cut_points(texts, size)):
            count, row = stop - start, np.arange(stop - start)
            its_columns = {
                path: [Values(row, array.slice(done + start, count), keys_left=keys_left)]
                for path, (array, keys_left) in fields.items()
            }
            records = Records(texts[start:stop], np.zeros(count, np.uint8), row, count, its_columns)
            yield Excerpt(records, int(bounds[stop] - bounds[start]) + count, layout, place)


def _swelling(column: pa.Array) -> int:
    """The most that a row can grow by when a dictionary's values are put in its place."""
    if pa.types.is_dictionary(column.type) and column.type.value_type in _AS_BINARY.values():
        return int(sizes_of(column.dictionary.cast(pa.large_binary())).max(initial=0))
    if pa.types.is_struct(column.type):
        return sum(map(_swelling, column.flatten()))
    return _swelling(column.values) if hasattr(column.type, "value_field") else 0


def _python_rows(batch: pa.RecordBatch) -> list[Record]:
    """The batch's rows, with only the columns that hold text at some depth, and that as bytes."""
    names = [field.name for field in batch.schema if max(_field_kinds([field]).values()) > Kind.NULL]
    rows: list[Record] = pa.table({name: _column(batch, name) for name in names}).to_pylist()
    return rows


def _column(batch: pa.RecordBatch, name: str) -> pa.Array:
    return _as_bytes(batch.column(batch.schema.get_all_field_indices(name)[-1]))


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


def field_at(batch: pa.RecordBatch, path: FieldPath) -> tuple[pa.Array, int] | None:
    """The array that a path leads to, and how many of its keys lie within a map or a JSON column there."""
    if path == WHOLE_RECORD:
        distinct = pa.record_batch(dict(zip(batch.schema.names, batch.columns, strict=True)))
        return _checked(distinct.to_struct_array()), 0
    if (number := find_name(path[0], batch.schema.names)) is None:
        return None
    array, depth = batch.column(number), 1
    while depth < len(path) and pa.types.is_struct(array.type):
        if (child := find_name(path[depth], array.type.names)) is None:
            return None
        array, depth = array.flatten()[child], depth + 1
    return _checked(array), len(path) - depth


def _checked(array: pa.Array) -> pa.Array:
    """DuckDB trusts what it is given, so offsets must be in bounds and strings valid."""
    if array.type in _AS_BINARY:
        return as_strings(_as_bytes(array).cast(pa.large_binary()))
    array.validate(full=True)
    return array.cast(_replaced(array.type, _WITHOUT_VIEWS)) if "_view" in str(array.type) else array


def _as_bytes(column: pa.Array) -> pa.Array:
    """The column with its strings seen as bytes, which may be invalid UTF-8, and its offsets checked."""
    column.validate()
    column = column.view(_replaced(column.type, _AS_BINARY))
    column.validate(full=True)
    return column


def _replaced(kind: pa.DataType, types: Mapping[pa.DataType, pa.DataType]) -> pa.DataType:
    """The type with some of those within it replaced."""
    if isinstance(kind, pa.BaseExtensionType):
        return _replaced(kind.storage_type, types)
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _replaced(kind.value_type, types))
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_replaced(field.type, types)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return (pa.list_ if pa.types.is_list(kind) else pa.large_list)(_replaced(kind.value_type, types))
    return types.get(kind, kind)


def _item_type(kind: pa.DataType) -> tuple[pa.DataType, bool]:
    """The type inside any lists, dictionaries and extensions, and whether there was a list."""
    in_list = False
    while hasattr(kind, "value_type") or hasattr(kind, "storage_type"):
        in_list |= hasattr(kind, "value_field")
        kind = kind.value_type if hasattr(kind, "value_type") else kind.storage_type
    return kind, in_list
