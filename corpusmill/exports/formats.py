"""A writer for each trainer's format. Each streams its input. docs/reference/exports.md gives the layouts."""

import errno
import gzip
import os
import pickle
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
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
from corpusmill.store.manifest import FileRecord, Manifest, SplitRecord
from corpusmill.store.tables import PADDING

_NO_HARD_LINKS = {errno.EPERM, errno.EACCES, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV, errno.EMLINK}
# OLMo-core's padded and mixture datasets hold the start and the end of a document as uint32.
OLMO_FILE_TOKENS = 2**32 - 1
LLMC_SHARD_TOKENS = 100_000_000
_LLMC_MAGIC_AND_VERSION = {"uint16": (20240520, 1), "uint32": (20240801, 7)}
_MEGATRON_DTYPE_CODE = {"uint16": 8, "uint32": 4}  # It has no uint32; ids are far below int32's limit.


@dataclass(frozen=True)
class Exporter:
    """Reads one staged token file for a format's writer, and records the files that the writer makes."""

    folder: Path
    manifest: Manifest
    split_name: str  # "train" or "val"
    records: dict[str, FileRecord]
    check_stop: Callable[[], object]

    @property
    def split(self) -> SplitRecord:
        return self.manifest.sides[self.split_name]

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

    def link(self, original: str, name: str) -> None:
        """Give a file of the dataset another name, or copy it where the file system cannot."""
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(self.folder / original, self.folder / name)
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            self.copy(original, name, 0, self.manifest.files[original].size)
        self.records[name] = self.manifest.files[original]

    def copy(self, original: str, name: str, start: int, end: int) -> None:
        """Make a file of these bytes of another."""
        with self.create(name) as file:
            for first in range(start, end, RANGE_BYTES):
                self.check_stop()
                file.write(
                    read_array(self.folder / original, "u1", first, min(RANGE_BYTES, end - first)).data
                )

    def tokens(self, start: int, end: int) -> Iterator[NDArray[Any]]:
        path, step = self.folder / self.split.file, RANGE_BYTES // self.dtype.itemsize
        for first in range(start, end, step):
            self.check_stop()
            yield read_array(path, self.dtype, first * self.dtype.itemsize, min(step, end - first))

    def segments(self, *columns: str) -> Iterator[pa.RecordBatch]:
        """The index without its padding, in batches, with each segment's `start` and `end` added."""
        position = 0
        with pq.ParquetFile(self.folder / self.split.index_file, pre_buffer=False) as index:
            for batch in index.iter_batches(columns=["length", "doc", *columns], use_threads=False):
                self.check_stop()
                lengths = batch["length"].to_numpy()
                ends = position + np.cumsum(lengths)
                position += int(lengths.sum())
                batch = batch.append_column("start", pa.array(ends - lengths))
                yield batch.append_column("end", pa.array(ends)).filter(pc.not_equal(batch["doc"], PADDING))


def _olmo(exporter: Exporter) -> None:
    """Bare tokens, any mask, and a table of the documents."""
    split, suffixes = exporter.split, {"ids": "npy", "mask": "mask"}
    arrays = exporter.manifest.arrays(split)
    if "mask" in arrays and split.tokens:
        _check_olmo_eos(exporter)
    documents = exporter.segments("source", "file", "row")
    if split.tokens <= OLMO_FILE_TOKENS:
        for array, (file, _) in arrays.items():
            exporter.link(file, f"olmo/{split.stem}.{suffixes[array]}")
        _write_olmo_table(exporter, f"olmo/{split.stem}", documents, 0)
        return
    bounds = _part_bounds(exporter)
    for part, pieces in groupby(_by_part(documents, bounds), itemgetter(0)):
        # The number comes first, so that a pattern such as *_train.npy still finds the tokens.
        name, (start, end) = f"olmo/part-{part:05}-{split.stem}", bounds[part : part + 2]
        for array, (file, dtype) in arrays.items():
            width = np.dtype(dtype).itemsize
            exporter.copy(file, f"{name}.{suffixes[array]}", start * width, end * width)
        _write_olmo_table(exporter, name, (batch for _, batch in pieces), start)


def _olmo_offsets(exporter: Exporter) -> NDArray[np.int64]:
    """The bounds of the documents. This format takes only `--pack stream`, where each is one segment."""
    return np.memmap(exporter.folder / exporter.split.offsets_file, "<i8", "r")


def _check_olmo_eos(exporter: Exporter) -> None:
    """Refuse conversations unless one id ends each of them and stands nowhere else."""
    ends = _olmo_offsets(exporter)[1:]
    eos, start = next(exporter.tokens(int(ends[0]) - 1, int(ends[0])))[0], 0
    for ids in exporter.tokens(0, exporter.split.tokens):
        first, last = ends.searchsorted([start, start + len(ids)], "right")
        if len(wrong := np.setxor1d(np.flatnonzero(ids == eos) + start + 1, ends[first:last])):
            raise OutputError(
                f"{exporter.split.file}: --export olmo needs one id that ends every document and stands nowhere "
                f"else, since OLMo-core splits a file at EOS. The first document ends with {eos}, and document "
                f"{ends.searchsorted(wrong[0])} has that id inside or ends with another. Build the conversations "
                "with an --eos-token that ends no turn, and a --chat-template that writes it only at its end: "
                "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}. Give OLMo-core that token as "
                "its EOS. Or drop the export, and read the files with corpusmill's loaders."
            )
        start += len(ids)


def _part_bounds(exporter: Exporter) -> list[int]:
    """Where to cut the tokens, between documents, into the fewest files that OLMo-core can address."""
    offsets, bounds = _olmo_offsets(exporter), [0]
    while bounds[-1] < exporter.split.tokens:
        end = int(offsets[offsets.searchsorted(bounds[-1] + OLMO_FILE_TOKENS, "right") - 1])
        if end == bounds[-1]:
            raise OutputError(
                f"{exporter.split.file}: a document of over {OLMO_FILE_TOKENS:,} tokens is too long for OLMo-core. "
                "Cut it with --max-doc-tokens, or give merge the id that ends documents."
            )
        bounds.append(end)
    return bounds


def _by_part(documents: Iterable[pa.RecordBatch], bounds: list[int]) -> Iterator[tuple[int, pa.RecordBatch]]:
    for batch in documents:
        parts = np.searchsorted(bounds[:-1], batch["start"].to_numpy(), "right") - 1
        for part in np.unique(parts).tolist():
            yield part, batch.filter(parts == part)


def _write_olmo_table(exporter: Exporter, name: str, documents: Iterable[pa.RecordBatch], start: int) -> None:
    with (
        exporter.create(f"{name}.csv.gz") as file,
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as table,
    ):
        for batch in documents:
            columns = {
                "start": pc.subtract(batch["start"], start),
                "end": pc.subtract(batch["end"], start),
                "id": pc.binary_join_element_wise(exporter.split.stem, batch["doc"].cast(pa.string()), "-"),
                "path": pc.binary_join_element_wise(batch["source"], batch["file"], "/"),
                "line": pc.add(batch["row"], 1),
            }
            text = pa.BufferOutputStream()
            pyarrow.csv.write_csv(pa.table(columns), text, pyarrow.csv.WriteOptions(include_header=False))
            table.write(text.getvalue())


def _megatron(exporter: Exporter) -> None:
    split, count = exporter.split, exporter.split.documents  # Without best-fit, a document is one sequence.
    if split.file != f"{split.stem}.bin":
        exporter.link(exporter.split.file, f"{split.stem}.bin")
    with exporter.create(f"{split.stem}.idx") as file:
        code = _MEGATRON_DTYPE_CODE[exporter.manifest.dtype]
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, count, count + 1))
        for batch in exporter.segments():
            lengths = batch["length"].to_numpy()
            if lengths.max(initial=0) >= 2**31:
                raise OutputError(
                    f"{split.file}: a document of {lengths.max():,} tokens is too long for Megatron's index. "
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
    if exporter.split.tokens:
        name = pretrained_name(exporter.manifest.tokenizer)
        first_line = (
            f"{name}|{exporter.dtype.itemsize}" if name else f"{exporter.dtype.itemsize} bytes a token"
        )
        _write_ds(exporter, f"nanotron/{exporter.split_name}", first_line)


def _write_ds(exporter: Exporter, folder: str, first_line: str) -> None:
    split = exporter.split
    name = f"{folder}/{split.stem}.ds"
    exporter.link(exporter.split.file, name)
    with exporter.create(f"{name}.index") as file:
        file.writelines(batch["end"].to_numpy().astype("<u8").data for batch in exporter.segments())
    with exporter.create(f"{name}.metadata") as file:
        file.write(
            f"{first_line}\n{split.tokens}\n{_metric_count(split.tokens)}".encode(errors="backslashreplace")
        )


def _metric_count(tokens: int) -> str:
    """Three digits and a metric prefix, with T for tokens: 27.6 MT."""
    rounded = int(float(f"{tokens:.3g}"))
    thousands, spare_digits = divmod(len(str(rounded)) - 1, 3)
    return f"{rounded / 1000**thousands:.{2 - spare_digits}f} {' kMGTP'[thousands].strip()}T"


def _nanogpt(exporter: Exporter) -> None:
    folder = nanogpt_folder(exporter.manifest)
    exporter.link(exporter.split.file, f"{folder}/{exporter.split_name}.bin")
    if exporter.split_name == "train":
        if exporter.manifest.tokenizer:
            vocab_size = exporter.manifest.tokenizer.vocab_size
        else:
            highest = (int(ids.max()) for ids in exporter.tokens(0, exporter.split.tokens))
            vocab_size = 1 + max(highest, default=0)
        with exporter.create(f"{folder}/meta.pkl") as file:
            pickle.dump({"vocab_size": vocab_size}, file, protocol=4)


def _llmc(exporter: Exporter) -> None:
    # Shards are of even size, because llm.c stops at one that is shorter than a batch.
    total = exporter.split.tokens - exporter.split.padding
    shards = -(-total // LLMC_SHARD_TOKENS)
    ranges = (ids for start, end in _unpadded_ranges(exporter) for ids in exporter.tokens(start, end))
    ids = np.empty(0, exporter.dtype)
    for shard in range(shards):
        wanted = total * (shard + 1) // shards - total * shard // shards
        with exporter.create(f"llmc/{exporter.split.stem}_{shard:06}.bin") as file:
            file.write(struct.pack("<3i1012x", *_LLMC_MAGIC_AND_VERSION[exporter.manifest.dtype], wanted))
            while wanted:
                ids = ids if len(ids) else next(ranges)
                head, ids = ids[:wanted], ids[wanted:]
                file.write(head.data)
                wanted -= len(head)


def _unpadded_ranges(exporter: Exporter) -> Iterator[tuple[int, int]]:
    if not exporter.split.padding:
        yield 0, exporter.split.tokens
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
