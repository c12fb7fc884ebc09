"""The windows of a weighted mix of token files, and the batches that are made of them.

A NumPy call costs about as much as copying a window, so everything but the copies is prepared
for thousands of windows at once.
"""

import math
import os
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from fractions import Fraction
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from corpusmill.errors import OutputError, SettingsError
from corpusmill.loader.token_file import PathLike, TokenFile, Tokenizer, tokenizer_fingerprint

File: TypeAlias = PathLike | TokenFile
Files: TypeAlias = File | Iterable[File] | Mapping[File, float]
IGNORED = -100  # The target that PyTorch's cross entropy leaves out.
FILLER = -1  # In place of a file's index: a row that only fills a batch.
EXTRAS = ("file", "cu_seqlens", "source")
Arrays = dict[str, NDArray[Any]]


class WeightedFile(NamedTuple):
    file: TokenFile
    windows: int
    weight: Fraction


def open_files(
    files: Files, seq_len: int, *, dtype: DTypeLike | None, tokenizer: "Tokenizer | None"
) -> list[WeightedFile]:
    """The files that have both a weight and a window. Without weights, every window counts the same.

    They are sorted by content, so that ranks agree however each one listed or named them.
    """
    entries = [files] if isinstance(files, str | os.PathLike | TokenFile) else list(files)
    expected = None if tokenizer is None else tokenizer_fingerprint(tokenizer)
    opened = []
    for entry in entries:
        file = entry if isinstance(entry, TokenFile) else TokenFile(entry, dtype)
        if expected is not None:
            file.expect_tokenizer(expected)
        windows = count_windows(file, seq_len)
        weight = _weight(file, files[entry]) if isinstance(files, Mapping) else Fraction(windows or 1)
        opened.append(WeightedFile(file, windows, weight))
    _check_compatible([each.file for each in opened])
    if not (opened := [each for each in opened if each.weight]):
        raise SettingsError("There is no file to read. Give at least one, with a weight above 0.")
    for each in opened:
        if not each.windows:
            warnings.warn(f"{each.file.path} has no tokens to predict, and is left out.", stacklevel=3)
    return sorted(
        (each for each in opened if each.windows),
        key=lambda each: (each.file.identity[0], each.weight),
    )


def _weight(file: TokenFile, weight: object) -> Fraction:
    if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
        raise SettingsError(f"{file.path}: its weight is {weight!r}. Give a number of 0 or more.")
    return Fraction(str(float(weight)))  # As it was written: 0.7 is 7/10.


def _check_compatible(files: list[TokenFile]) -> None:
    seen, by_tokenizer = set(), {}
    for file in files:
        if (place := file.path.resolve()) in seen:
            raise SettingsError(f"{file.path} is listed twice. List it once, with a weight.")
        seen.add(place)
        if made_with := file.manifest and file.manifest.tokenizer:
            by_tokenizer[made_with.fingerprint] = f"{file.path} ({made_with.name})"
    if len(by_tokenizer) > 1:
        names = " and ".join(by_tokenizer.values())
        raise OutputError(f"{names} were made with different tokenizers. Build them with the same one.")


def count_windows(file: TokenFile, seq_len: int) -> int:
    """A window for each block; in a stream, enough that every token but the first is a target."""
    if file.seq_len is None:
        return -(-max(len(file) - 1, 0) // seq_len)
    if seq_len not in (file.seq_len, file.seq_len - 1):
        raise SettingsError(
            f"{file.path} is packed in blocks of {file.seq_len} tokens, which seq_len={seq_len} would cut. "
            f"Use seq_len={file.seq_len}, or build it with --seq-len {seq_len}."
        )
    return len(file) // file.seq_len


def window_stride(file: TokenFile, seq_len: int) -> int:
    """The tokens from the start of one window to the start of the next."""
    return file.seq_len or seq_len


class BatchRows:
    """The rows of consecutive batches. Row `i` is window `windows[i]` of `files[choices[i]]`, or filler."""

    def __init__(
        self,
        files: Sequence[TokenFile],
        choices: NDArray[np.int64],
        windows: NDArray[np.int64],
        shape: tuple[int, int],
    ) -> None:
        self._size, self._seq_len = size, seq_len = shape
        self._dtype = np.result_type(*{file.dtype for file in files})
        self._choices, self._files = choices, files
        self._ramp = np.arange(seq_len)
        starts, lengths = np.zeros_like(windows), np.zeros_like(windows)
        # Places where positions restart, counted through all rows: at each row, document and padding.
        restarts = [np.arange(len(windows) + 1) * seq_len]
        for choice in np.unique(choices[choices != FILLER]).tolist():
            file, rows = files[choice], np.flatnonzero(choices == choice)
            starts[rows] = windows[rows] * window_stride(file, seq_len)
            if file.fill is None:
                lengths[rows] = np.minimum(len(file) - starts[rows], seq_len + 1)
            else:
                lengths[rows] = file.fill[windows[rows]]
            row, column = np.divmod(file.segment_starts(starts[rows], seq_len), seq_len)
            restarts.append(rows[row] * seq_len + column)
        short = np.flatnonzero(lengths < seq_len)
        # A stable sort merges runs that are already in order.
        places = np.sort(np.concatenate([*restarts, short * seq_len + lengths[short]]), kind="stable")
        self._run_columns, self._run_lengths = places % seq_len, np.diff(places)
        self._first_runs = places.searchsorted(restarts[0][::size]).tolist()
        self._masks = [file.mask for file in files]
        self._has_masks = any(mask is not None for mask in self._masks)
        contents = [(file.tokens, _pad_id(file)) for file in files]
        self._rows = [
            (*contents[choice], start, length)
            for choice, start, length in zip(choices.tolist(), starts.tolist(), lengths.tolist(), strict=True)
        ]

    def batch(
        self, number: int, extra: Collection[str] = (), sources: Sequence[NDArray[np.int64]] = ()
    ) -> Arrays:
        """New, contiguous arrays that the caller may keep or change. `sources` numbers those of each file."""
        size, seq_len = self._size, self._seq_len
        ids = np.empty((size, seq_len + 1), self._dtype)
        short = []
        for row, (tokens, pad_id, start, length) in enumerate(
            self._rows[number * size : (number + 1) * size]
        ):
            if length > seq_len:
                ids[row] = tokens[start : start + length]
            else:
                ids[row, :length] = tokens[start : start + length]
                ids[row, length:] = pad_id
                short.append((row, max(length - 1, 0)))
        input_ids, targets = ids[:, :-1].astype(np.int64), ids[:, 1:].astype(np.int64)
        for row, column in short:
            targets[row, column:] = IGNORED
        if self._has_masks:
            self._apply_masks(targets, number * size)
        runs = slice(self._first_runs[number], self._first_runs[number + 1])
        positions = self._run_columns[runs].repeat(self._run_lengths[runs]).reshape(size, seq_len)
        np.subtract(self._ramp, positions, out=positions)
        batch: Arrays = {"input_ids": input_ids, "targets": targets, "position_ids": positions}
        if "file" in extra:
            batch["file"] = self._choices[number * size : (number + 1) * size].copy()
        if "cu_seqlens" in extra:
            lengths = self._run_lengths[runs]
            batch["cu_seqlens"] = np.append(0, lengths[lengths > 0].cumsum()).astype(np.int32)
        if "source" in extra:
            batch["source"] = np.full((size, seq_len), -1)
            for at, its in enumerate(batch["source"], number * size):
                if length := min(self._rows[at][3], seq_len):
                    choice, start = self._choices[at], self._rows[at][2]
                    its[:length] = sources[choice][
                        self._files[choice]._sources_between(start, start + length)
                    ]
        return batch

    def _apply_masks(self, targets: NDArray[np.int64], first: int) -> None:
        """A target is ignored where the mask of its token is 0. Text has no mask, and is trained on whole."""
        for number, row in enumerate(targets, first):
            _, _, start, length = self._rows[number]
            if length and (mask := self._masks[self._choices[number]]) is not None:
                row[: length - 1][mask[start + 1 : start + length] == 0] = IGNORED


def _pad_id(file: TokenFile) -> int:
    return (file.eos_id or 0) if file.pad_id is None else file.pad_id
