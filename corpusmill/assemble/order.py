"""What a token file will hold, before any token is copied: documents, by their numbers in a `Source`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.store.writer import Array

Numbers = NDArray[np.int64]
Narrow = NDArray[np.signedinteger[Any]]  # Of 32 bits, where its values allow.
ORIGIN = np.dtype([("row", "<i8"), ("hash", "<u8"), ("file", "<i4"), ("text_bytes", "<i4")])


class Order(NamedTuple):
    """Documents, as they follow each other before packing."""

    documents: Narrow
    lengths: Narrow  # With BOS and EOS, and after any truncation.
    is_truncated: NDArray[np.bool_]  # To meet a mix's budget. Its last token is to be replaced by EOS.

    @classmethod
    def of(cls, documents: Narrow, lengths: Narrow) -> "Order":
        """Whole documents. `lengths` has those of all the source's."""
        return cls(narrow(documents), narrow(lengths[documents]), np.zeros(len(documents), np.bool_))

    def take(self, chosen: NDArray[Any]) -> "Order":
        return Order(self.documents[chosen], self.lengths[chosen], self.is_truncated[chosen])


@dataclass(frozen=True)
class Layout:
    """Segments, as they follow each other in the file. Each is a document, a piece of one, or padding."""

    documents: Narrow  # Padding has the number of any.
    lengths: Narrow
    is_truncated: NDArray[np.bool_]  # Of a document's pieces, only the last can be.
    numbers: Narrow  # Of its document in the new file, or PADDING.
    skipped: Narrow  # The tokens of its document that come before it.
    documents_cut: int = 0  # Those that lie in more than one block.

    def take(self, chosen: Numbers | slice) -> "Layout":
        columns: list[Any] = [self.documents, self.lengths, self.is_truncated, self.numbers, self.skipped]
        return Layout(*(column[chosen] for column in columns))


class Origins(NamedTuple):
    """Where each document came from. Its `file` is a place in both arrays of names."""

    rows: NDArray[np.void]  # With the fields of ORIGIN. A negative `text_bytes` stands for null.
    sources: pa.Array
    files: pa.Array


class Source(Protocol):
    """Encoded documents, numbered from 0."""

    def origins(self) -> Origins: ...

    def group(self, layouts: Sequence[Layout]) -> tuple[int, list[NDArray[Any]]]:
        """Which segments are read together: roughly the tokens of a group, and each segment's group.

        Groups count from 1, and have a narrow type, which NumPy sorts by radix.
        """

    def read(self, layouts: Sequence[Layout], array: Array) -> list[NDArray[Any]]:
        """The values of each layout's segments, end to end. All are of one group, and none is padding."""


def scramble(values: NDArray[np.uint64], seed: int) -> NDArray[np.uint64]:
    """SplitMix64's output function of `value + (seed + 1) * 0x9E3779B97F4A7C15`.

    Stored splits and orders rest on this formula, so it can never change.
    """
    z: NDArray[np.uint64] = values + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    z ^= z >> np.uint64(31)
    return z


def shuffled(count: int, seed: int) -> NDArray[np.intp]:
    """A permutation that no release of NumPy can change."""
    return np.argsort(scramble(np.arange(count, dtype=np.uint64), seed))


def type_for(highest: int) -> type[np.signedinteger[Any]]:
    return np.int32 if highest < 2**31 else np.int64


def narrow(numbers: Narrow) -> Narrow:
    return numbers.astype(type_for(int(numbers.max(initial=0))), copy=False)


def count_up(count: int) -> Narrow:
    return np.arange(count, dtype=type_for(count))
