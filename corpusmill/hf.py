"""For transformers: token files as a dataset for its `Trainer`, and the `binaryllm` tokenizer."""

import json
from collections.abc import Iterable, Mapping
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from corpusmill.encoders.binaryllm import (
    BOS_ID,
    EOS_ID,
    PAIRS,
    VOCAB_SIZE,
    decode_text,
    encode_text,
    pair_id,
    pair_token,
)
from corpusmill.errors import SettingsError, require
from corpusmill.loader.token_loader import whole_number
from corpusmill.loader.windows import IGNORED, BatchRows, File, open_files, window_stride

if TYPE_CHECKING:
    import torch

    transformers: Any
else:
    transformers = require("transformers", extra="transformers", purpose="corpusmill.hf")
__all__ = ["BinaryLLMTokenizer", "TokenDataset"]
# Saved with the tokenizer, so that AutoTokenizer finds the class in a process that has not imported it.
_LOADER_MODULE = "tokenization_binaryllm"
_LOADER_CODE = "from corpusmill.hf import BinaryLLMTokenizer  # noqa: F401\n"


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


class BinaryLLMTokenizer(transformers.PreTrainedTokenizer):  # type: ignore[misc]
    """An id is two bytes of UTF-8, big-endian; an odd last byte stands alone.

    One text becomes `BOS text EOS`, and a pair `BOS first EOS second EOS`. The unknown token and
    any padding token are other names for EOS. Text that spells one of these stays text.
    """

    model_input_names = ["input_ids", "attention_mask"]  # noqa: RUF012 - as the base class declares it
    vocab_size = VOCAB_SIZE
    _auto_map = {"AutoTokenizer": [f"{_LOADER_MODULE}.BinaryLLMTokenizer", None]}  # noqa: RUF012

    def __init__(
        self,
        bos_token: str = "<BOS>",
        eos_token: str = "<EOS>",
        unk_token: str = "<UNK>",
        pad_token: str | None = None,
        **kwargs: Any,
    ) -> None:
        self._names = {BOS_ID: str(bos_token), EOS_ID: str(eos_token)}
        added = kwargs.pop("added_tokens_decoder", {})
        super().__init__(
            bos_token=bos_token,
            eos_token=eos_token,
            unk_token=unk_token,
            pad_token=pad_token,
            added_tokens_decoder={index: token for index, token in added.items() if index >= VOCAB_SIZE},
            **kwargs,
        )
        self._update_trie()

    def get_vocab(self) -> dict[str, int]:
        pairs = {pair_token(pair): pair for pair in range(PAIRS)}
        return pairs | {name: index for index, name in self._names.items()} | dict(self.added_tokens_encoder)

    def tokenize(self, text: str, **kwargs: Any) -> list[str]:
        """The tokens of `text`. Only those from `add_tokens` are found by their spelling."""
        added = self.added_tokens_encoder
        if not added or not text:
            return self._tokenize(text)
        pieces = self.tokens_trie.split(text)
        return [token for piece in pieces for token in ([piece] if piece in added else self._tokenize(piece))]

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self._decode(self.convert_tokens_to_ids(tokens))

    def build_inputs_with_special_tokens(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None
    ) -> list[int]:
        second = [] if token_ids_1 is None else [*token_ids_1, EOS_ID]
        return [BOS_ID, *token_ids_0, EOS_ID, *second]

    def get_special_tokens_mask(
        self,
        token_ids_0: list[int],
        token_ids_1: list[int] | None = None,
        already_has_special_tokens: bool = False,
    ) -> list[int]:
        if already_has_special_tokens:
            special = set(self.all_special_ids)
            return [int(token in special) for token in token_ids_0]
        second = [] if token_ids_1 is None else [0] * len(token_ids_1) + [1]
        return [1] + [0] * len(token_ids_0) + [1] + second

    def create_token_type_ids_from_sequences(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None
    ) -> list[int]:
        return [0] * len(self.build_inputs_with_special_tokens(token_ids_0, token_ids_1))

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        description: dict[str, Any] = {"base_vocab_size": PAIRS, "vocab_size": VOCAB_SIZE}
        for role in ("bos", "eos", "unk", "pad"):
            for key in (f"{role}_token", f"{role}_token_id"):
                description[key] = getattr(self, key)
        description |= {"encoding": "utf-8", "packing": "base65536_big_endian_2bytes"}
        path = Path(
            save_directory, (f"{filename_prefix}-" if filename_prefix else "") + "binaryllm_vocab.json"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(description, ensure_ascii=False, indent=2), encoding="utf-8")
        return (str(path),)

    @classmethod
    def register_for_auto_class(cls, auto_class: str = "AutoTokenizer") -> None:
        """Do nothing: a saved tokenizer always names this class, and needs no copy of its source."""

    def _save_pretrained(self, save_directory: str, *args: Any, **kwargs: Any) -> tuple[str, ...]:
        loader = Path(save_directory, f"{_LOADER_MODULE}.py")
        loader.write_text(_LOADER_CODE, encoding="utf-8")
        return (*super()._save_pretrained(save_directory, *args, **kwargs), str(loader))

    def _add_tokens(self, new_tokens: list[Any] | None, special_tokens: bool = False) -> int:
        fixed = {*self._names.values(), self.unk_token, self.pad_token}
        tokens = [token for token in new_tokens or [] if str(token) not in fixed]
        return int(super()._add_tokens(tokens, special_tokens)) if tokens else 0

    def _tokenize(self, text: str, **kwargs: Any) -> list[str]:
        return [pair_token(pair) for pair in encode_text(text).tolist()]

    def _convert_token_to_id(self, token: str) -> int:
        pair = pair_id(token)
        if pair is not None:
            return pair
        return BOS_ID if token == self._names[BOS_ID] else EOS_ID

    def _convert_id_to_token(self, index: int) -> str:
        return pair_token(index) if 0 <= index < PAIRS else self._names.get(index, str(self.unk_token))

    def _decode(self, token_ids: int | list[int], skip_special_tokens: bool = False, **kwargs: Any) -> str:
        """BOS and EOS have no text, but they show where a text, and so an odd last byte, ends."""
        ids = [token_ids] if isinstance(token_ids, int) else map(int, token_ids)
        spelled = {
            index: token.content
            for index, token in self.added_tokens_decoder.items()
            if not (skip_special_tokens and token.special)
        }
        return "".join(
            decode_text(run) if pairs else "".join(spelled.get(index, "") for index in run)
            for pairs, run in groupby(ids, lambda index: 0 <= index < PAIRS)
        )


class _Config(transformers.PreTrainedConfig):  # type: ignore[misc]
    """AutoTokenizer registers a tokenizer only together with a model's configuration."""

    model_type = "corpusmill-binaryllm"


transformers.AutoTokenizer.register(_Config, BinaryLLMTokenizer, exist_ok=True)
