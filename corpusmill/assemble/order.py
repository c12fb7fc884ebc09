"""What a token file will hold, before any token is copied: documents, by their numbers in a `Source`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.store.checksums import splitmix64
from corpusmill.store.manifest import Array

Numbers = NDArray[np.int64]
Integers = NDArray[np.signedinteger[Any]]  # Of 32 bits, where its values allow.
ORIGIN = np.dtype([("row", "<i8"), ("hash", "<u8"), ("file", "<i4"), ("text_bytes", "<i4")])
Read = Callable[[Array], list[NDArray[Any]]]  # Gives the values of some layouts, each one's end to end.
_KEYS_AT_ONCE = 1 << 16


class Order(NamedTuple):
    """Documents, as they follow each other before packing."""

    documents: Integers
    lengths: Integers  # With BOS and EOS, and after any truncation.
    is_truncated: NDArray[np.bool_]  # To meet a mix's budget. Its last token is to be replaced by EOS.

    @classmethod
    def of(cls, documents: Integers, lengths: Integers) -> "Order":
        """Whole documents. `lengths` has those of all the source's."""
        return cls(downcast(documents), downcast(lengths[documents]), np.zeros(len(documents), np.bool_))

    def take(self, chosen: NDArray[Any]) -> "Order":
        return Order(self.documents[chosen], self.lengths[chosen], self.is_truncated[chosen])


@dataclass(frozen=True)
class Layout:
    """Segments, as they follow each other in the file. Each is a document, a piece of one, or padding."""

    documents: Integers  # Padding has the number of any.
    lengths: Integers
    is_truncated: NDArray[np.bool_]  # Of a document's pieces, only the last can be.
    numbers: Integers  # Of its document in the new file, or PADDING.
    skipped: Integers  # The tokens of its document that come before it.
    documents_cut: int = 0  # Those that lie in more than one block.

    def take(self, chosen: Integers | slice) -> "Layout":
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

    def locate(self, layouts: Sequence[Layout]) -> Read:
        """How to read segments of one group, of which none is padding. It pickles, and knows of no others."""


def shuffled(count: int, seed: int) -> Integers:
    """A permutation that no release of NumPy can change."""
    keys = np.arange(count, dtype=np.uint64)
    for first in range(0, count, _KEYS_AT_ONCE):
        keys[first : first + _KEYS_AT_ONCE] = splitmix64(keys[first : first + _KEYS_AT_ONCE], seed)
    return downcast(np.argsort(keys))


def int_type_for(highest: int) -> type[np.signedinteger[Any]]:
    return np.int32 if highest < 2**31 else np.int64


def downcast(numbers: Integers) -> Integers:
    return numbers.astype(int_type_for(int(numbers.max(initial=0))), copy=False)


def compact_arange(count: int) -> Integers:
    return np.arange(count, dtype=int_type_for(count))
