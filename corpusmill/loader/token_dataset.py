"""Token files as a dataset for the `Trainer` of transformers. Its public name is in `corpusmill.hf`."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from corpusmill.errors import SettingsError, require
from corpusmill.loader.token_loader import whole_number
from corpusmill.loader.weighted_files import File, open_files
from corpusmill.loader.windows import IGNORED, BatchRows, window_stride

if TYPE_CHECKING:
    import torch


class TokenDataset:
    """Each window of the files once, as int64 tensors `input_ids`, `labels` and `position_ids`.

    The labels are not shifted, because the model shifts them. They are -100 on padding and outside a mask, and with
    `predict_across_documents=False` also on the first token of each document.

    A model keeps documents apart by their `position_ids`, but only with `use_cache=False` and
    without an `attention_mask`.
    """

    def __init__(
        self, files: File | Iterable[File], seq_len: int, *, predict_across_documents: bool = True
    ) -> None:
        require("torch", extra="torch", purpose="TokenDataset")
        if isinstance(files, Mapping):
            raise SettingsError(
                "TokenDataset has each window once, so it takes no weights. "
                "Give a list of files, or use TokenLoader."
            )
        self.seq_len = whole_number("seq_len", seq_len, 2)
        self._predict_across_documents = predict_across_documents
        opened = open_files(files, self.seq_len, dtype=None, tokenizer=None)
        self.files = [each.file for each in opened]
        for file in self.files:
            if file.seq_len not in (None, self.seq_len):
                raise SettingsError(
                    f"{file.path} is packed in blocks of {file.seq_len} tokens, and seq_len={seq_len} would "
                    f"lose the last of each. Use seq_len={file.seq_len}."
                )
        self._first_windows = np.cumsum([0, *(each.windows for each in opened)])

    def __len__(self) -> int:
        return int(self._first_windows[-1])

    def __getitem__(self, index: int) -> "dict[str, torch.Tensor]":
        import torch

        index = range(len(self))[index]
        choice = int(self._first_windows.searchsorted(index, "right")) - 1
        window = np.array([index - self._first_windows[choice]])
        row = BatchRows([self.files[choice]], np.zeros_like(window), window, (1, self.seq_len)).batch(0)
        input_ids, positions = row["input_ids"][0], row["position_ids"][0]
        labels = np.concatenate([input_ids[:1], row["targets"][0, :-1]])
        file = self.files[choice]
        if file.mask is not None and not file.mask[window[0] * window_stride(file, self.seq_len)]:
            labels[0] = IGNORED
        if not self._predict_across_documents:
            labels[positions == 0] = IGNORED
        item = {"input_ids": input_ids, "labels": labels, "position_ids": positions}
        return {key: torch.from_numpy(array) for key, array in item.items()}
