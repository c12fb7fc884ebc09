"""One writer for each trainer's format; docs/exports.md gives the layouts. Each streams its input."""

import pickle
import struct
from collections.abc import Callable, Iterator

import numpy as np

from corpusmill.errors import OutputError
from corpusmill.exports.exporter import Exporter
from corpusmill.exports.olmo import write_olmo
from corpusmill.exports.trainers import nanogpt_folder, pretrained_name
from corpusmill.settings.model import Export

LLMC_SHARD_TOKENS = 100_000_000
_LLMC_MAGIC_AND_VERSION = {"uint16": (20240520, 1), "uint32": (20240801, 7)}
_MEGATRON_DTYPE_CODE = {"uint16": 8, "uint32": 4}  # It has no uint32; ids are far below int32's limit.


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
    "olmo": write_olmo,
    "nanogpt": _nanogpt,
    "llmc": _llmc,
    "nanotron": _nanotron,
}
