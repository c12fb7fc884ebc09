"""PyTorch datasets over a token file. `TokenLoader` itself goes into a DataLoader as it is."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from corpusmill.errors import SettingsError, require
from corpusmill.loader.text_folder import create_train_dataloader, pack_documents
from corpusmill.loader.token_file import PathLike, TokenFile

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", extra="torch", purpose="corpusmill.loader.torch")

__all__ = ["PackedDataset", "TextDataset", "create_train_dataloader", "pack_documents"]

_NO_TARGET = -1

Pair = tuple[torch.Tensor, torch.Tensor]


class _Windows(torch.utils.data.Dataset[Pair]):
    def __init__(self, path: PathLike, seq_len: int, *, dtype: DTypeLike | None = None) -> None:
        if seq_len < 1:
            raise SettingsError(f"seq_len is {seq_len}. Give a whole number of at least 1.")
        self.file, self.seq_len = TokenFile(path, dtype), seq_len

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
