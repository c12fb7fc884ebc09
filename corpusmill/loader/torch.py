"""PyTorch datasets over a token file or a folder of text. `TokenLoader` itself goes into a DataLoader as it is."""

import hashlib
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from corpusmill.errors import DataError, SettingsError, require
from corpusmill.folders import is_writable, private_temp_folder
from corpusmill.loader.token_file import PathLike, TokenFile
from corpusmill.loader.token_loader import (
    DEFAULT_RANK,
    DEFAULT_WORLD_SIZE,
    lacks_rank,
    refuse_if_distributed,
    whole_number,
)

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", extra="torch", purpose="corpusmill.loader.torch")

__all__ = ["PackedDataset", "TextDataset", "create_train_dataloader", "pack_documents"]

_NO_TARGET = -1

Pair = tuple[torch.Tensor, torch.Tensor]


class _Windows(torch.utils.data.Dataset[Pair]):
    def __init__(self, path: PathLike, seq_len: int, *, dtype: DTypeLike | None = None) -> None:
        self.seq_len, self.file = whole_number("seq_len", seq_len, 1), TokenFile(path, dtype)

    def _pair(self, start: int, targets: int) -> Pair:
        """The window at `start`. Its first `targets` tokens predict the next, except around padding."""
        ids = self.file.tokens[start : start + targets + 1]
        target = np.full(self.seq_len, _NO_TARGET, np.int64)
        target[:targets] = ids[1:]
        if self.file.fill is not None and self.file.seq_len:
            block, column = np.divmod(np.arange(start, start + targets + 1), self.file.seq_len)
            padding = column >= self.file.fill[block]
            target[:targets][padding[:-1] | padding[1:]] = _NO_TARGET
        if self.file.mask is not None:
            target[:targets][self.file.mask[start + 1 : start + targets + 1] == 0] = _NO_TARGET
        return torch.from_numpy(ids[: self.seq_len].astype(np.int64)), torch.from_numpy(target)


class PackedDataset(_Windows):
    """Windows that do not overlap, as `(input, target)`. A last window that is not full is left out.

    The target is the input shifted by one; its last entry, any padding, and what a mask leaves out are -1.
    """

    def __len__(self) -> int:
        return len(self.file) // self.seq_len

    def __getitem__(self, index: int) -> Pair:
        return self._pair(range(len(self))[index] * self.seq_len, self.seq_len - 1)


class TextDataset(_Windows):
    """A window at every position, as `(input, target)`. The target is one further on; what is not trained on is -1."""

    def __len__(self) -> int:
        return max(len(self.file) - self.seq_len, 0)

    def __getitem__(self, index: int) -> Pair:
        return self._pair(range(len(self))[index], self.seq_len)


def pack_documents(
    examples: Mapping[str, Sequence[Sequence[int]]], max_length: int, eos_token_id: int | None = None
) -> dict[str, list[list[int]]]:
    """Join `examples["input_ids"]` with EOS between them, and cut blocks of `max_length`.

    Only a last block that is not full is left out.
    """
    whole_number("max_length", max_length, 1)
    stream: list[int] = []
    for number, document in enumerate(examples["input_ids"]):
        if number and eos_token_id is not None:
            stream.append(eos_token_id)
        stream.extend(document)
    ends = range(max_length, len(stream) + 1, max_length)
    return {"input_ids": [stream[end - max_length : end] for end in ends]}


def create_train_dataloader(
    folder_path: PathLike,
    tokenizer: Any,
    batch_size: int = 4,
    max_length: int = 512,
    drop_last: bool = True,
    num_workers: int = 5,
    *,
    cache_dir: PathLike | None = None,
    rank: int = DEFAULT_RANK,
    world_size: int = DEFAULT_WORLD_SIZE,
) -> "torch.utils.data.DataLoader[dict[str, torch.Tensor]]":
    """Batches `{"input_ids": (batch_size, max_length)}` of the folder's lines, in order.

    Each line that is not empty has the ids that `tokenizer(line)` gives, with EOS between lines. Only
    a last block that is not full is left out. The tokens are kept in `cache_dir`, by default
    `~/.cache/corpusmill/text`, and made again only for files that have changed.

    In a distributed job, give `rank` and `world_size`, or let accelerate or Lightning divide the loader.
    """
    whole_number("max_length", max_length, 1)
    whole_number("rank", rank, 0, whole_number("world_size", world_size, 1) - 1)
    file = _build(Path(folder_path).expanduser().resolve(), tokenizer, _cache(cache_dir))
    tokens = len(file) - (tokenizer.eos_token_id is not None)  # The last line has no EOS after it.
    blocks = _Blocks(file, max_length, tokens // max_length)
    sampler: torch.utils.data.Sampler[int] | None = None
    if not lacks_rank(rank, world_size):
        sampler = torch.utils.data.DistributedSampler(
            blocks, world_size, rank, shuffle=False, drop_last=drop_last
        )
    loader = _BlockLoader(blocks, batch_size, sampler=sampler, drop_last=drop_last, num_workers=num_workers)
    if len(loader) == 0:
        warnings.warn(
            f"{folder_path}: its {tokens:,} tokens fill no batch. Lower max_length or batch_size.",
            stacklevel=2,
        )
    return loader


class _BlockLoader(torch.utils.data.DataLoader[dict[str, torch.Tensor]]):
    def __iter__(self) -> Any:
        # Not sooner, since a library that divides the loader makes a new one, with a sampler of its own.
        if isinstance(self.sampler, torch.utils.data.SequentialSampler):
            refuse_if_distributed("create_train_dataloader")
        return super().__iter__()


class _Blocks(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    def __init__(self, file: TokenFile, length: int, count: int) -> None:
        self.file, self._length, self._count = file, length, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        start = range(self._count)[index] * self._length
        return {"input_ids": torch.from_numpy(self.file[start : start + self._length].astype(np.int64))}


def _build(folder: Path, tokenizer: Any, cache: Path) -> TokenFile:
    from filelock import FileLock

    from corpusmill.encoders.transformers import TransformersEncoder
    from corpusmill.settings import Settings
    from corpusmill.tasks.corpus import build_with

    if not folder.exists():
        raise SettingsError(f"{folder}: no such folder. Pass the path of a folder of text files.")
    encoder = TransformersEncoder(tokenizer)
    key = os.fsencode(f"{folder} {encoder.info.fingerprint} {encoder.info.eos_id}")
    output = cache / hashlib.sha256(key).hexdigest()[:16]
    settings = Settings(
        input=str(folder),
        tokenizer=encoder.info.name,
        output=output,
        single=True,
        name="text",
        text_unit="line",
        eos=encoder.info.eos_id is not None,
        val_fraction=0,
    )
    with ExitStack() as stack:
        # The ranks of a training job all call at once: one builds, and the others wait for it.
        with suppress(OSError):  # Some network file systems have no locks.
            stack.enter_context(FileLock(output / ".turn", fallback_to_soft=False))
        [source] = build_with(settings, encoder).sources
        if source.status == "failed":
            raise DataError(f"{folder}: {source.error}")
        if malformed := source.dropped.get("malformed"):
            warnings.warn(
                f"{folder}: malformed records were left out: {malformed:,}. See {output / 'report.html'}.",
                stacklevel=3,
            )
        return TokenFile(output / "text_train.bin")


def _cache(given: PathLike | None) -> Path:
    if given is not None:
        return Path(given).expanduser().absolute()
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "corpusmill", "text")
    return default if is_writable(default) else private_temp_folder("text")
