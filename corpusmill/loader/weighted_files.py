"""Opening the files of a mix, and checking that they belong together."""

import math
import os
import warnings
from collections.abc import Iterable, Mapping
from fractions import Fraction
from numbers import Real
from typing import NamedTuple, TypeAlias

from numpy.typing import DTypeLike

from corpusmill.errors import OutputError, SettingsError
from corpusmill.loader.token_file import PathLike, TokenFile, Tokenizer, tokenizer_fingerprint
from corpusmill.loader.windows import count_windows

File: TypeAlias = PathLike | TokenFile
Files: TypeAlias = File | Iterable[File] | Mapping[File, float]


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
    _check_together([each.file for each in opened])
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


def _check_together(files: list[TokenFile]) -> None:
    seen, by_tokenizer = set(), {}
    for file in files:
        if (place := file.path.resolve()) in seen:
            raise SettingsError(f"{file.path} is listed twice. List it once, with a weight.")
        seen.add(place)
        if file.manifest and file.manifest.tokenizer:
            by_tokenizer[file.manifest.tokenizer.fingerprint] = (
                f"{file.path} ({file.manifest.tokenizer.name})"
            )
    if len(by_tokenizer) > 1:
        names = " and ".join(by_tokenizer.values())
        raise OutputError(f"{names} were made with different tokenizers. Build them with the same one.")
