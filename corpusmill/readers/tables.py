"""Parquet and Arrow files: their text field, their parts and their blocks."""

import errno
import struct
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from corpusmill.errors import DataError
from corpusmill.readers import streams
from corpusmill.readers.columns import column_blocks, column_names, field_kinds, rows_to_fill
from corpusmill.readers.encoding import invalid_share
from corpusmill.readers.fields import Kind, pick_columns
from corpusmill.readers.layout import MB, Block, Layout, Part, Records
from corpusmill.settings.model import ReadOptions

Unit = tuple[int, int, int]  # A row group or record batch: its start, its stop and its bytes of text.
_END_MARKER = b"\xff\xff\xff\xff\0\0\0\0"
_RECORD_BATCH = 3
_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)


def probe_table(
    stream: BinaryIO, layout: Layout, options: ReadOptions, place: str, *, split: bool
) -> tuple[Layout, list[Part] | None]:
    """The layout with its text field, and the file's parts if it can be split and `split` asks for it."""
    with _opened(stream, layout, place) as table:
        size = table.seek(0, 2)
        units: list[Unit] | None
        if layout.format == "parquet":
            file = pq.ParquetFile(table)
            schema = file.schema_arrow
        else:
            reader = _arrow_reader(table)
            schema = reader.schema
        seen = field_kinds(schema)
        layout = replace(layout, fields=pick_columns(seen, options, place))
        if layout.format == "parquet":
            units = _row_groups(file.metadata)
        elif isinstance(reader, pa.ipc.RecordBatchFileReader):
            count = reader.num_record_batches
            units = [(index, index + 1, size // count) for index in range(count)]
        else:
            units = _stream_batches(table, size) if split else None
    if any(seen[name] == Kind.BINARY for name in layout.fields.names):
        _check_binary_is_text(stream, layout, place)
    if units is None or layout.compression:
        return layout, None
    return layout, _parts(units, size, int(options.chunk_mb * MB))


def read_table(stream: BinaryIO, layout: Layout, part: Part | None, size: int, place: str) -> Iterator[Block]:
    with _opened(stream, layout, place) as table:
        is_parquet = layout.format == "parquet"
        for batch in (
            _parquet_batches(table, layout, part, size) if is_parquet else _arrow_batches(table, part)
        ):
            yield from column_blocks(batch, layout, size, place)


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


def _parts(units: Iterable[Unit], size: int, chunk_bytes: int) -> list[Part]:
    """Join neighbouring units into parts of about a chunk. One of several chunks stays by itself."""
    runs: list[Unit] = []
    for start, stop, text in units:
        if runs and runs[-1][2] + text <= chunk_bytes * 1.25:
            runs[-1] = runs[-1][0], stop, runs[-1][2] + text
        else:
            runs.append((start, stop, text))
    total, passed, parts = sum(run[2] + 1 for run in runs), 0, []
    for start, stop, text in runs:
        share = size * (passed + text + 1) // total - size * passed // total
        parts.append(Part(start, stop, share, sequential=text > 2 * chunk_bytes))
        passed += text + 1
    return parts or [Part(0, 0, size)]


def _row_groups(metadata: pq.FileMetaData) -> list[Unit]:
    """All columns are counted: asking a corrupt footer about one of them makes Arrow abort the process."""
    sizes = (metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
    return [(index, index + 1, max(size, 0)) for index, size in enumerate(sizes)]


def _parquet_batches(
    table: BinaryIO, layout: Layout, part: Part | None, size: int
) -> Iterator[pa.RecordBatch]:
    # With a buffer, pages are read as they are needed and not a row group at a time.
    file = pq.ParquetFile(table, buffer_size=MB, pre_buffer=False, page_checksum_verification=True)
    groups = range(part.start, part.stop) if part else range(file.num_row_groups)
    missing = sum(file.metadata.row_group(index).num_rows for index in groups)
    if missing:
        names = column_names(file.schema_arrow, layout.fields)
        for batch in file.iter_batches(4, list(groups), names, use_threads=False):
            missing -= len(batch)
            # The stored size says little: a dictionary page can stand for any amount of text.
            file.reader.set_batch_size(min(rows_to_fill(size, len(batch), batch.nbytes), 8192))
            yield batch
    if missing:
        raise EOFError("its pages do not hold the number of rows that its footer states")


def _arrow_reader(table: BinaryIO) -> pa.ipc.RecordBatchFileReader | pa.ipc.RecordBatchStreamReader:
    table.seek(0)
    if table.read(6) == b"ARROW1":
        return pa.ipc.open_file(table, options=_ONE_THREAD)
    table.seek(max(0, table.seek(0, 2) - len(_END_MARKER)))
    if table.read() != _END_MARKER:
        raise EOFError("its end marker is missing")
    table.seek(0)
    return pa.ipc.open_stream(table, options=_ONE_THREAD)


def _arrow_batches(table: BinaryIO, part: Part | None) -> Iterator[pa.RecordBatch]:
    reader = _arrow_reader(table)
    if isinstance(reader, pa.ipc.RecordBatchFileReader):
        yield from map(
            reader.get_batch, range(part.start, part.stop) if part else range(reader.num_record_batches)
        )
    elif part:
        table.seek(part.start)
        while table.tell() < part.stop:
            yield reader.read_next_batch()
    else:
        yield from reader
        if table.read(1):
            raise EOFError("more data follows its end marker")


def _stream_batches(table: BinaryIO, size: int) -> list[Unit] | None:
    """The byte ranges of a stream's batches, from their headers; None if they share dictionaries."""
    units, at = [], table.tell()
    while (prefix := table.read(8)) != _END_MARKER:
        marker, length = struct.unpack("<ii", prefix)
        if marker != -1 or not 0 < length < size:
            raise EOFError(f"no record batch starts at byte {at}")
        kind, body = _message(table.read(length))
        if kind != _RECORD_BATCH:
            return None
        if not 0 <= body < size:
            raise EOFError(f"the record batch at byte {at} has an impossible length")
        units.append((at, at := table.seek(body, 1), body))
    if at + len(_END_MARKER) != size:
        raise EOFError("more data follows its end marker")
    return units


def _message(header: bytes) -> tuple[int, int]:
    """The kind and body length of a message, which are fields 1 and 3 of a FlatBuffers table."""
    (root,) = struct.unpack_from("<I", header)
    slots = root - struct.unpack_from("<i", header, root)[0]
    slots_size, _, _, kind, _, body = struct.unpack_from("<6H", header, slots)
    length = struct.unpack_from("<q", header, root + body)[0] if slots_size >= 12 and body else 0
    return struct.unpack_from("<B", header, root + kind)[0], length


def _check_binary_is_text(stream: BinaryIO, layout: Layout, place: str) -> None:
    contents = (block.content for block in read_table(stream, layout, None, 64 << 10, place))
    texts = (
        text + b"\n" for part in contents if isinstance(part, Records) for text in part.texts.to_pylist()
    )
    if (share := invalid_share(streams.to_text(streams.first_bytes(texts, 64 << 10)))) is not None:
        raise DataError(
            f"{place}: {share:.0%} of the lines sampled from the binary column {layout.fields.names[0]!r} "
            "are not valid UTF-8. Name another with --text-column, or convert the file: --encoding does "
            "not apply to tables."
        )
