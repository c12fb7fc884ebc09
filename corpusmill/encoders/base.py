"""The interface that all tokenizers share, and `Encoded`, the ragged array that they return."""

import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.arrow import bounds_of, string_buffers

Ids = NDArray[Any]  # uint16 or uint32
Encoded = tuple[Ids, NDArray[np.int64]]  # Flat ids, and the offsets of the rows in them.
Texts: TypeAlias = pa.Array | pa.ChunkedArray | Sequence[str]
T = TypeVar("T")
NO_TOKENIZER = "no tokenizer"


@dataclass(frozen=True, kw_only=True)
class TokenizerInfo:
    """What is known of a tokenizer without encoding anything."""

    name: str  # What `load_encoder` takes to load it again: an absolute path, a hub name or "binaryllm".
    fingerprint: str  # Of the tokenizer's content, so the same wherever it lies.
    versions: dict[str, str]  # The libraries that decide its ids.
    vocab_size: int  # The highest id plus one, added tokens included.
    bos_id: int | None = None
    eos_id: int | None = None
    pad_id: int | None = None
    unk_id: int | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("<u2" if self.vocab_size <= 1 << 16 else "<u4")


class SpecialToken(NamedTuple):
    id: int
    lstrip: bool = False  # A match includes the whitespace before it,
    rstrip: bool = False  # or after it.


class SpecialTokens(NamedTuple):
    """What it takes to encode text that holds special tokens, such as a rendered chat template."""

    by_text: dict[str, SpecialToken]  # `encode` never gives these, so the caller splits the text at them.
    continuation: "Encoder"  # For text after a special token, to which some tokenizers add no prefix space.
    # If the tokenizer matches its special tokens only after normalising: an encoder that does so.
    normalizing: "Encoder | None" = None


class Encoder(ABC):
    """Turns text into ids on the calling thread, outside the GIL. Threads may share one encoder.

    Making one is cheap: a fast engine is loaded on first use.
    """

    info: TokenizerInfo

    def encode(self, texts: Texts) -> Encoded:
        """Return `(ids, offsets)`: text `i` is `ids[offsets[i]:offsets[i + 1]]`, without BOS or EOS.

        A null counts as an empty text.
        """
        return self._encode(_large_strings(texts))

    def encode_reference(self, texts: Texts) -> Encoded:
        """As `encode`, by the library that defines this tokenizer's ids."""
        return self._encode_reference(_large_strings(texts))

    @property
    @abstractmethod
    def engine(self) -> str:
        """The name of what `encode` runs on, for the log."""

    @abstractmethod
    def decode(self, ids: Ids) -> str:
        """The text of these ids, with special tokens spelled out."""

    @abstractmethod
    def token_id(self, token: str) -> int | None:
        """The id of the token with this spelling, if there is one."""

    def special_tokens(self, *, legacy: bool = False) -> SpecialTokens:
        """`legacy` is transformers' switch by which a `.model` adds its prefix space after special tokens too."""
        ids = (token for token in (self.info.bos_id, self.info.eos_id, self.info.pad_id) if token is not None)
        return SpecialTokens({self.decode(np.array([token])): SpecialToken(token) for token in ids}, self)

    @property
    def fallback_warning(self) -> str | None:
        """Why the slower library encodes, if no compiled engine supports this tokenizer. Loads the engine."""
        return None

    def _encode(self, texts: pa.Array) -> Encoded:
        return self._encode_reference(texts)

    @abstractmethod
    def _encode_reference(self, texts: pa.Array) -> Encoded:
        """Encode a `large_string` array without nulls."""


class _OfBytes(TokenizerInfo):
    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("u1")


class Untokenized(Encoder):
    """The stand-in in a run that writes only text. Its ids are the bytes, and no file holds them."""

    info = _OfBytes(name=NO_TOKENIZER, fingerprint="", versions={}, vocab_size=256)
    engine = NO_TOKENIZER

    def decode(self, ids: Ids) -> str:
        return ids.astype(np.uint8).tobytes().decode(errors="replace")

    def token_id(self, token: str) -> int | None:
        return None

    def _encode_reference(self, texts: pa.Array) -> Encoded:
        return string_buffers(texts)


class UnsupportedError(Exception):
    """No compiled engine is known to give this tokenizer's ids. The message is a clause that says why."""


class Engine(Protocol):
    name: str

    def encode(self, texts: pa.Array) -> Encoded: ...


class LibraryEncoder(Encoder):
    """A tokenizer whose ids a reference library defines. A compiled engine is its fast path, if one supports it."""

    def __init__(self, library: str) -> None:
        self._library_name = library
        self._compiled = once(self._engine_or_reason)

    @property
    def engine(self) -> str:
        compiled = self._compiled()
        return self._library_name if isinstance(compiled, str) else compiled.name

    @property
    def fallback_warning(self) -> str | None:
        reason = self._compiled()
        if not isinstance(reason, str):
            return None
        return (
            f"{self.info.name} is encoded by the {self._library_name} library, which is many times slower "
            f"than the compiled encoders, because {reason}."
        )

    def _encode(self, texts: pa.Array) -> Encoded:
        compiled = self._compiled()
        return self._encode_reference(texts) if isinstance(compiled, str) else compiled.encode(texts)

    def _engine_or_reason(self) -> Engine | str:
        try:
            return self._compile()
        except UnsupportedError as reason:
            return str(reason)

    @abstractmethod
    def _compile(self) -> Engine:
        """Build the engine's tables, or raise `UnsupportedError`. Only this may load Numba."""


def _large_strings(texts: Texts) -> pa.Array:
    if isinstance(texts, str):
        raise TypeError("Each letter of a string would be a document. Pass a list of texts, as in [text].")
    if not isinstance(texts, pa.Array | pa.ChunkedArray):
        return pa.array([text or "" for text in texts], pa.large_string())
    array = texts if texts.type == pa.large_string() else texts.cast(pa.large_string())
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    return array.fill_null("") if array.null_count else array


def from_rows(rows: Sequence[Ids], dtype: np.dtype[Any]) -> Encoded:
    """Concatenate rows of ids. Every id must fit `dtype`."""
    ids = np.concatenate(rows, dtype=dtype, casting="unsafe") if rows else np.empty(0, dtype)
    return ids, bounds_of(np.fromiter(map(len, rows), np.int64, len(rows)))


def replace_rows(rows: Encoded, marked: NDArray[np.bool_], new: Encoded) -> Encoded:
    """Put the new rows in the places of the marked ones."""
    (ids, offsets), (new_ids, new_offsets) = rows, new
    runs, kept_from = [], 0
    for row, (start, stop) in zip(np.flatnonzero(marked), pairwise(new_offsets), strict=True):
        runs += [ids[kept_from : offsets[row]], new_ids[start:stop]]
        kept_from = offsets[row + 1]
    lengths = np.diff(offsets, prepend=0)
    lengths[1:][marked] = np.diff(new_offsets)
    return np.concatenate([*runs, ids[kept_from:]]), np.cumsum(lengths)


def once(make: Callable[[], T]) -> Callable[[], T]:
    """A thread-safe lazy value: the first call runs `make`, and other threads wait for its result."""
    lock, cached = threading.Lock(), functools.cache(make)

    def get() -> T:
        with lock:
            return cached()

    return get
