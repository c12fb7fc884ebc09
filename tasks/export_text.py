"""Export text: write the documents that stay as Parquet or JSON lines, in reading order.

Files and row groups end at fixed numbers of bytes into a split, so they depend on neither chunks nor workers.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from corpusmill.curation.derived import signal_column
from corpusmill.errors import DataError, OutputError
from corpusmill.readers.chat_fields import VARIABLES
from corpusmill.store.checksums import record_file
from corpusmill.store.manifest import TEXT_FOLDER, TEXT_SPLITS, FileRecord
from corpusmill.store.parts import SourcePage
from corpusmill.store.publish import require_space
from corpusmill.tasks.select import Selection
from corpusmill.tasks.split import SplitPage
from corpusmill.workers.threads import Workers

GROUP_BYTES, GROUPS_A_FILE = 16 << 20, 32
_TURNS = ("messages", "prompt", "chosen", "rejected")
_PLAIN_TURNS = pa.list_(pa.struct({"role": pa.string(), "content": pa.string()}))


class _Piece(NamedTuple):
    """The documents of one page that lie in one row group."""

    group: int
    page: SourcePage
    records: NDArray[np.intp]


class _Shape(NamedTuple):
    """What all of a source's files must have room for."""

    is_plain: bool  # Its messages have only a role and a content. Otherwise they are of the type JSON.
    has_variables: bool


def export_text(
    selection: Selection, splits: Iterable[SplitPage], kind: str, name: str, staged: Path, workers: Workers
) -> tuple[dict[str, int], dict[str, FileRecord]]:
    """The documents of each split, and the synced files."""
    shape, size = _survey(selection, workers)
    require_space(staged, size if kind == "jsonl" else size // 2)
    (staged / TEXT_FOLDER / name).mkdir(parents=True)

    def write(file: tuple[str, list[_Piece]]) -> tuple[str, int, str, FileRecord]:
        split, pieces = file
        path = f"{TEXT_FOLDER}/{name}/{TEXT_SPLITS[split]}-{pieces[0].group // GROUPS_A_FILE:05}.{kind}"
        groups = (
            pa.concat_tables(_table(piece, selection, shape, workers) for piece in group)
            for _, group in groupby(pieces, itemgetter(0))
        )
        documents = (_write_jsonl if kind == "jsonl" else _write_parquet)(staged / path, groups, shape)
        return split, documents, path, record_file(staged / path)

    counts, files = Counter[str](), {}
    try:
        for split, documents, path, record in workers.map(write, _files(selection, splits)):
            counts[split] += documents
            files[path] = record
    finally:
        workers.cancel_and_wait()  # No thread may write into a folder that is being removed.
    if counts.total() != (kept := np.count_nonzero(selection.verdicts.kept)):
        raise OutputError(
            f"{kept:,} documents were kept, but {counts.total():,} exported. Please report this bug."
        )
    return dict(sorted(counts.items())), dict(sorted(files.items()))


def _survey(selection: Selection, workers: Workers) -> tuple[_Shape, int]:
    """Also gives the bytes to be written. Raises `DataError` if the export would lose a turn's weight."""

    def look(page: SourcePage) -> tuple[bool, bool, int]:
        rows = page.read_rows().take(np.flatnonzero(selection.verdicts[page.records].kept))
        if "masked" not in rows:
            return True, False, int(rows["exported_bytes"].sum())
        masked = np.flatnonzero(rows["masked"] & (selection.options.train_on != "all"))
        for place in selection.records.describe_places(rows, masked[:1]):
            raise DataError(
                f"{place} has an answer that is not trained on. TRL knows no weights on turns, so an export would "
                "train on it. Pass --rule unmasked='signals.masked_answers = 0' to drop such conversations, "
                "or --train-on all to train on every turn.",
                source=selection.records.source,
            )
        return (
            bool(rows["is_plain"].all()),
            bool(rows["has_variables"].any()),
            int(rows["exported_bytes"].sum()),
        )

    are_plain, have_variables, sizes = zip(*workers.map(look, selection.records.pages), strict=True)
    return _Shape(all(are_plain), any(have_variables)), sum(sizes)


def _files(selection: Selection, splits: Iterable[SplitPage]) -> Iterator[tuple[str, list[_Piece]]]:
    """Each file's split and pieces, as soon as they are known."""
    passed, waiting = Counter[str](), defaultdict[str, list[_Piece]](list)
    for number, _, members in splits:
        page = selection.records.pages[number]
        kept, sizes = (
            np.flatnonzero(selection.verdicts[page.records].kept),
            page.read_rows()["exported_bytes"],
        )
        for split, is_member in members.items():
            records = kept[is_member]
            groups = (passed[split] + np.cumsum(sizes[records]) - sizes[records]) // GROUP_BYTES
            passed[split] += int(sizes[records].sum())
            for group in np.unique(groups).tolist():
                if waiting[split] and group // GROUPS_A_FILE > waiting[split][0].group // GROUPS_A_FILE:
                    yield split, waiting.pop(split)
                waiting[split].append(_Piece(group, page, records[groups == group]))
    yield from ((split, pieces) for split, pieces in waiting.items() if pieces)


def _table(piece: _Piece, selection: Selection, shape: _Shape, workers: Workers) -> pa.Table:
    workers.raise_if_stopped()
    stored, rows = piece.page.stored.read_fields("export"), selection.derived.measured(piece.page)
    columns = {name: pa.chunked_array([its.array for its in column]) for (name,), column in stored.items()}
    columns = {name: its.take(piece.records) for name, its in columns.items()}
    if not shape.has_variables:
        columns.pop(VARIABLES, None)
    rows, metadata = rows.take(piece.records), columns.pop("metadata")
    digits = np.frombuffer(rows["hash"].astype(">u8").tobytes().hex().encode(), "S16")
    files, numbers = np.unique(rows["file"], return_inverse=True)
    columns |= {
        "hash": pa.array(digits).cast(pa.string()),
        "source": pa.repeat(selection.records.source, len(rows)),
        "file": pa.array([selection.records.inputs[file].path for file in files]).take(numbers),
        "row": rows["row"],
        "metadata": metadata,
    }
    if signals := {name: signal_column(rows.table, name) for name in selection.derived.cleaning.signals}:
        columns["signals"] = pa.StructArray.from_arrays(signals.values(), list(signals))
    return pa.table(columns)


def _write_parquet(path: Path, groups: Iterator[pa.Table], shape: _Shape) -> int:
    first = _typed(next(groups), shape)
    few = ["source", "file"]  # Small batches bound a page's size, however long the documents are.
    options = {"use_dictionary": few, "write_statistics": few, "write_batch_size": 64}
    with pq.ParquetWriter(path, first.schema, compression="zstd", **options) as writer:
        writer.write_table(first, len(first))
        del first
        for group in groups:
            writer.write_table(_typed(group, shape), len(group))
    return int(pq.read_metadata(path).num_rows)


def _typed(group: pa.Table, shape: _Shape) -> pa.Table:
    columns: dict[str, Any] = {}
    for name, column in zip(group.column_names, group.columns, strict=True):
        column = column.combine_chunks()
        column = column.cast(pa.string()) if column.type == pa.large_string() else column
        if name in _TURNS and shape.is_plain:
            column = pa.array(map(orjson.loads, column.to_pylist()), _PLAIN_TURNS)
        elif name in (*_TURNS, "tools", VARIABLES):
            column = pa.array([None if its == "null" else its for its in column.to_pylist()], pa.string())
            column = column if name == "tools" else pa.ExtensionArray.from_storage(pa.json_(), column)
        columns[name] = column
    return pa.table(columns)


def _write_jsonl(path: Path, groups: Iterator[pa.Table], shape: _Shape) -> int:
    """`tools` stays a string, also if it is "null", since readers take a column's type from its first lines."""
    documents = 0
    with path.open("wb") as file:
        for group in groups:
            nested = [name for name in (*_TURNS, VARIABLES) if name in group.column_names]
            for row in group.to_pylist():
                row |= {name: orjson.Fragment(row[name]) for name in nested}
                file.write(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE))
            documents += len(group)
    return documents
