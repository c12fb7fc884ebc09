"""One writer for each trainer's format; docs/exports.md gives the layouts. Each streams its input."""

import errno
import gzip
import os
import pickle
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from numpy.typing import NDArray

from corpusmill.errors import OutputError
from corpusmill.exports.trainers import nanogpt_folder, pretrained_name
from corpusmill.settings.model import Export
from corpusmill.store.checksums import RANGE_BYTES, read_array, record_file
from corpusmill.store.manifest import FileRecord, Manifest, TokenSet
from corpusmill.store.tables import PADDING

LLMC_SHARD_TOKENS = 100_000_000
_LLMC_MAGIC_AND_VERSION = {"uint16": (20240520, 1), "uint32": (20240801, 7)}
_MEGATRON_DTYPE_CODE = {"uint16": 8, "uint32": 4}  # It has no uint32; ids are far below int32's limit.
_NO_HARD_LINKS = {errno.EPERM, errno.EACCES, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV, errno.EMLINK}


@dataclass(frozen=True)
class Exporter:
    """Reads one staged token file for a format's writer, and records the files that the writer makes."""

    folder: Path
    manifest: Manifest
    role: str  # "train" or "val"
    records: dict[str, FileRecord]
    check_stop: Callable[[], object]

    @property
    def side(self) -> TokenSet:
        return self.manifest.sides[self.role]

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.manifest.dtype).newbyteorder("<")

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            yield file
        self.records[name] = record_file(path)

    def link_tokens(self, name: str) -> None:
        self.link(self.side.file, name)

    def link(self, original: str, name: str) -> None:
        """Give a file of the set another name, or copy it where the file system cannot."""
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(self.folder / original, self.folder / name)
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            ranges = self.manifest.files[original].ranges()
            with self.create(name) as file:
                for start, size, _ in ranges:
                    self.check_stop()
                    file.write(read_array(self.folder / original, "u1", start, size).data)
        self.records[name] = self.manifest.files[original]

    def tokens(self, start: int, end: int) -> Iterator[NDArray[Any]]:
        path, step = self.folder / self.side.file, RANGE_BYTES // self.dtype.itemsize
        for first in range(start, end, step):
            self.check_stop()
            yield read_array(path, self.dtype, first * self.dtype.itemsize, min(step, end - first))

    def segments(self, *columns: str) -> Iterator[pa.RecordBatch]:
        """The index without its padding, in batches, with each segment's `start` and `end` added."""
        position = 0
        with pq.ParquetFile(self.folder / self.side.index_file, pre_buffer=False) as index:
            for batch in index.iter_batches(columns=["length", "doc", *columns], use_threads=False):
                self.check_stop()
                lengths = batch["length"].to_numpy()
                ends = position + np.cumsum(lengths)
                position += int(lengths.sum())
                batch = batch.append_column("start", pa.array(ends - lengths))
                yield batch.append_column("end", pa.array(ends)).filter(pc.not_equal(batch["doc"], PADDING))


def _megatron(exporter: Exporter) -> None:
    side, count = exporter.side, exporter.side.documents  # Without best-fit, a document is one sequence.
    if side.file != f"{side.stem}.bin":
        exporter.link_tokens(f"{side.stem}.bin")
    with exporter.create(f"{side.stem}.idx") as file:
        code = _MEGATRON_DTYPE_CODE[exporter.manifest.dtype]
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, count, count + 1))
        for batch in exporter.segments():
            lengths = batch["length"].to_numpy()
            if lengths.max(initial=0) >= 2**31:
                raise OutputError(
                    f"{side.file}: a document of {lengths.max():,} tokens is too long for Megatron's index. "
                    "Cut it with --max-doc-tokens, or give merge the id that ends documents."
                )
            file.write(lengths.astype("<i4").data)
        for batch in exporter.segments():
            file.write((batch["start"].to_numpy() * exporter.dtype.itemsize).astype("<i8").data)
        for first in range(0, count + 1, 1 << 20):
            file.write(np.arange(first, min(first + (1 << 20), count + 1), dtype="<i8").data)


def _datatrove(exporter: Exporter) -> None:
    tokenizer = exporter.manifest.tokenizer
    name = tokenizer.name.replace("|", "_") if tokenizer else "unknown"  # Its readers split the line at "|".
    _write_ds(exporter, "datatrove", f"{name}|{exporter.dtype.itemsize}")


def _nanotron(exporter: Exporter) -> None:
    """nanotron trains on every file in a folder, and loads the tokenizer that the metadata names.

    If the metadata's first line has no "|", it takes the tokenizer from its own config.
    """
    if exporter.side.tokens:
        name = pretrained_name(exporter.manifest.tokenizer)
        first_line = (
            f"{name}|{exporter.dtype.itemsize}" if name else f"{exporter.dtype.itemsize} bytes a token"
        )
        _write_ds(exporter, f"nanotron/{exporter.role}", first_line)


def _write_ds(exporter: Exporter, folder: str, first_line: str) -> None:
    side = exporter.side
    name = f"{folder}/{side.stem}.ds"
    exporter.link_tokens(name)
    with exporter.create(f"{name}.index") as file:
        file.writelines(batch["end"].to_numpy().astype("<u8").data for batch in exporter.segments())
    with exporter.create(f"{name}.metadata") as file:
        file.write(f"{first_line}\n{side.tokens}\n{_in_words(side.tokens)}".encode(errors="backslashreplace"))


def _in_words(tokens: int) -> str:
    """Three digits and a metric prefix, with T for tokens: 27.6 MT."""
    rounded = int(float(f"{tokens:.3g}"))
    thousands, spare_digits = divmod(len(str(rounded)) - 1, 3)
    return f"{rounded / 1000**thousands:.{2 - spare_digits}f} {' kMGTP'[thousands].strip()}T"


def _olmo(exporter: Exporter) -> None:
    exporter.link_tokens(f"olmo/{exporter.side.stem}.npy")
    if exporter.manifest.has_mask:
        exporter.link(exporter.side.mask_file, f"olmo/{exporter.side.mask_file}")
    with (
        exporter.create(f"olmo/{exporter.side.stem}.csv.gz") as file,
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as table,
    ):
        for batch in exporter.segments("source", "file", "row"):
            columns = {
                "start": batch["start"],
                "end": batch["end"],
                "id": pc.binary_join_element_wise(exporter.side.stem, batch["doc"].cast(pa.string()), "-"),
                "path": pc.binary_join_element_wise(batch["source"], batch["file"], "/"),
                "line": pc.add(batch["row"], 1),
            }
            text = pa.BufferOutputStream()
            pyarrow.csv.write_csv(pa.table(columns), text, pyarrow.csv.WriteOptions(include_header=False))
            table.write(text.getvalue())


def _nanogpt(exporter: Exporter) -> None:
    folder = nanogpt_folder(exporter.manifest)
    exporter.link_tokens(f"{folder}/{exporter.role}.bin")
    if exporter.role == "train":
        if exporter.manifest.tokenizer:
            vocab_size = exporter.manifest.tokenizer.vocab_size
        else:
            vocab_size = 1 + max(
                (int(ids.max()) for ids in exporter.tokens(0, exporter.side.tokens)), default=0
            )
        with exporter.create(f"{folder}/meta.pkl") as file:
            pickle.dump({"vocab_size": vocab_size}, file, protocol=4)


def _llmc(exporter: Exporter) -> None:
    # Shards are of even size, because llm.c stops at one that is shorter than a batch.
    total = exporter.side.tokens - exporter.side.padding
    shards = -(-total // LLMC_SHARD_TOKENS)
    ranges = (ids for start, end in _unpadded_ranges(exporter) for ids in exporter.tokens(start, end))
    ids = np.empty(0, exporter.dtype)
    for shard in range(shards):
        wanted = total * (shard + 1) // shards - total * shard // shards
        with exporter.create(f"llmc/{exporter.side.stem}_{shard:06}.bin") as file:
            file.write(struct.pack("<3i1012x", *_LLMC_MAGIC_AND_VERSION[exporter.manifest.dtype], wanted))
            while wanted:
                ids = ids if len(ids) else next(ranges)
                head, ids = ids[:wanted], ids[wanted:]
                file.write(head.data)
                wanted -= len(head)


def _unpadded_ranges(exporter: Exporter) -> Iterator[tuple[int, int]]:
    if not exporter.side.padding:
        yield 0, exporter.side.tokens
        return
    for batch in exporter.segments():
        starts, ends = batch["start"].to_numpy(), batch["end"].to_numpy()
        gaps = starts[1:] != ends[:-1]
        if len(batch):
            yield from zip(starts[np.r_[True, gaps]].tolist(), ends[np.r_[gaps, True]].tolist(), strict=True)


WRITERS: dict[Export, Callable[[Exporter], None]] = {
    "megatron": _megatron,
    "datatrove": _datatrove,
    "olmo": _olmo,
    "nanogpt": _nanogpt,
    "llmc": _llmc,
    "nanotron": _nanotron,
}
