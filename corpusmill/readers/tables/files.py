"""Parquet and Arrow files: their text field, their extents and their excerpts."""

import errno
import struct
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from corpusmill.errors import DataError
from corpusmill.readers import streams
from corpusmill.readers.conversations import probe_conversations
from corpusmill.readers.fields import MOST_PARTS, Kind, Record, count_joined, pick_columns
from corpusmill.readers.layout import MB, Excerpt, Extent, Layout, Probe
from corpusmill.readers.tables.columns import column_excerpts, column_names, field_kinds, python_rows
from corpusmill.readers.where.columns import named_columns, with_table_groups
from corpusmill.settings.model import ReadOptions

Unit = tuple[int, int, int]  # A row group or record batch: its start, its stop and its bytes of text.
_END_MARKER = b"\xff\xff\xff\xff\0\0\0\0"
_RECORD_BATCH = 3
_SAMPLE_ROWS = 64
# Rows of Parquet to decode at a time. Nothing tells the size of the next rows, so this alone bounds the
# memory where long rows follow short ones. Very many short rows get more, or reading them takes 60% longer.
_PARQUET_ROWS, _SHORT_PARQUET_ROWS = 256, 2048
_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)


def probe_table(stream: BinaryIO, layout: Layout, options: ReadOptions, place: str, *, split: bool) -> Probe:
    """Choose the text field, and find the file's extents. Those of an Arrow stream only with `split`."""
    units: list[Unit] | None = None
    with _opened(stream, layout, place) as table:
        size = table.seek(0, 2)
        if layout.format == "parquet":
            file = pq.ParquetFile(table)
            schema, units = file.schema_arrow, _row_groups(file.metadata)
        elif isinstance(reader := _arrow_reader(table), pa.ipc.RecordBatchFileReader):
            schema, count = reader.schema, reader.num_record_batches
            units = [(index, index + 1, size // count) for index in range(count)]
        else:
            schema, units = reader.schema, _stream_batches(table, size) if split else None
            table.seek(size - len(_END_MARKER))
            if table.read() != _END_MARKER:
                _refuse_open_stream(schema, options, place)
        if options.chat:
            probe = probe_conversations(field_kinds(schema), layout, options.chat_field, place)
        else:
            kinds = field_kinds(schema)
            fields, example = pick_columns(kinds, options, place, _first_rows(table, layout))
            if not options.format and any(kinds[name] == Kind.LIST or "." in name for name in fields.names):
                _refuse_one_long_row(table, layout._replace(fields=fields), place)
            probe = Probe(layout._replace(fields=fields), fields.names, example=example)
    extents = (
        None if units is None or layout.compression else _extents(units, size, int(options.chunk_mb * MB))
    )
    return probe._replace(extents=extents)


def _refuse_open_stream(schema: pa.Schema, options: ReadOptions, place: str) -> None:
    """A stream that is cut between two batches is still valid. Only its missing end marker tells."""
    if b"huggingface" in (schema.metadata or {}):  # The datasets library always closes its streams.
        raise EOFError("it has no end marker")
    if options.format != "arrow":
        raise EOFError("it has no end marker; if its writer never puts one, --format arrow reads it as it is")


def _refuse_one_long_row(table: BinaryIO, layout: Layout, place: str) -> None:
    is_parquet = layout.format == "parquet"
    if is_parquet and pq.read_metadata(table).num_rows != 1:
        return
    batches = _parquet_batches(table, layout, None, MB) if is_parquet else _arrow_batches(table, None)
    first = list(islice(filter(len, batches), 2))
    for row in python_rows(first[0]) if sum(map(len, first)) == 1 else []:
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
        yield from python_rows(batch.slice(0, _SAMPLE_ROWS))


def read_table(
    stream: BinaryIO, layout: Layout, extent: Extent | None, size: int, place: str
) -> Iterator[Excerpt]:
    with _opened(stream, layout, place) as table:
        is_parquet = layout.format == "parquet"
        for batch in (
            _parquet_batches(table, layout, extent, size) if is_parquet else _arrow_batches(table, extent)
        ):
            excerpts = column_excerpts(batch, layout, size, place)
            yield from (
                with_table_groups(excerpts, batch, layout.fields, layout.where) if layout.where else excerpts
            )


def table_fields(stream: BinaryIO, layout: Layout, place: str) -> list[str]:
    """The paths of a table's fields."""
    with _opened(stream, layout, place) as table:
        is_parquet = layout.format == "parquet"
        return list(field_kinds(pq.read_schema(table) if is_parquet else _arrow_reader(table).schema))


def whole_rows(stream: BinaryIO, layout: Layout, place: str) -> Iterator[Record]:
    """Every row, with all of its columns."""
    with _opened(stream, layout, place) as table:
        is_parquet = layout.format == "parquet"
        for batch in (
            _parquet_file(table).read(use_threads=False).to_batches()
            if is_parquet
            else _arrow_batches(table, None)
        ):
            batch.validate(full=True)
            yield from batch.to_pylist()


@contextmanager
def _opened(stream: BinaryIO, layout: Layout, place: str) -> Iterator[BinaryIO]:
    """The table's bytes, seekable. Arrow reports corruption as an `OSError` without a number."""
    with ExitStack() as stack:
        if layout.compression:
            plain = stack.enter_context(tempfile.TemporaryFile())
            plain.writelines(streams.decompressed(stream, layout.compression, MB, place))
            stream = plain
        try:
            yield stream
        except (pa.ArrowException, OSError, EOFError, struct.error, UnicodeDecodeError) as error:
            if getattr(error, "errno", None) not in (None, errno.EINVAL):
                raise
            raise streams.damaged(place, layout.format.title(), error) from None


def _extents(units: Iterable[Unit], size: int, chunk_bytes: int) -> list[Extent]:
    """Join neighbouring units into extents of about a chunk. One of several chunks stays by itself."""
    runs: list[Unit] = []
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


def _row_groups(metadata: pq.FileMetaData) -> list[Unit]:
    """All columns are counted: asking a corrupt footer about one of them makes Arrow abort the process."""
    sizes = (metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
    return [(index, index + 1, max(size, 0)) for index, size in enumerate(sizes)]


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
        named = named_columns(schema.names, layout.fields, layout.where).values()
        names = list(dict.fromkeys(column_names(schema, layout.fields) + [schema.names[at] for at in named]))
        held: list[pa.RecordBatch] = []
        held_bytes = 0
        # Batches of short rows are joined, unless each has a dictionary of its own.
        enough = 0 if "dictionary<" in str(schema.types) else min(size // 2, MB)
        for batch in file.iter_batches(4, list(groups), names, use_threads=False):
            rows, batch_bytes = len(batch), batch.get_total_buffer_size()
            file.reader.set_batch_size(max(1, min(size * rows // (batch_bytes + 1), rows * 8, most)))
            if held and held_bytes + batch_bytes > enough:
                yield pa.concat_batches(held)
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
        yield from map(
            reader.get_batch, range(extent.start, extent.stop) if extent else range(reader.num_record_batches)
        )
    elif extent:
        table.seek(extent.start)
        while table.tell() < extent.stop:
            yield reader.read_next_batch()
    else:
        yield from reader
        if table.read(1):
            raise EOFError("more data follows its end marker")


def _stream_batches(table: BinaryIO, size: int) -> list[Unit] | None:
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
