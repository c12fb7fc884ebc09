"""One token file, by memory map."""

import os
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from corpusmill.errors import OutputError
from corpusmill.store.checksums import checksum
from corpusmill.store.opening import describe, document_ends

if TYPE_CHECKING:
    from corpusmill.encoders import Encoder

PathLike: TypeAlias = str | os.PathLike[str]
Tokenizer: TypeAlias = "PathLike | Encoder"

_SAMPLES, _SAMPLE_TOKENS = 64, 1 << 16


class TokenFile:
    """The tokens and documents of a `.bin` file. Opening takes the same time at any size.

    A file that does not match its manifest is refused, as is one that `tokenizer` did not make:
    that is an encoder, what `--tokenizer` takes, or a manifest's fingerprint. A bare file from
    another tool needs `dtype`, and `eos_id` to have more than one document.

    Pickling keeps the path, not the tokens.
    """

    def __init__(
        self,
        path: PathLike,
        dtype: DTypeLike | None = None,
        *,
        eos_id: int | None = None,
        tokenizer: "Tokenizer | None" = None,
    ) -> None:
        self._stored = stored = describe(Path(path), dtype, eos_id)
        self.path, self.dtype, self.eos_id = stored.path, stored.dtype, stored.eos_id
        self.manifest = manifest = stored.manifest
        self.bos_id = manifest.bos_id if manifest else None
        self.pad_id = manifest.pad_id if manifest else None
        self.seq_len = manifest.seq_len if manifest else None  # The length of a packed file's blocks.
        if tokenizer is not None:
            self.expect_tokenizer(tokenizer)
        # All are mapped now, so that they stay consistent when a later run replaces the files.
        self.tokens = stored.map(self.path.name, self.dtype)
        self.fill: NDArray[np.uint32] | None = None  # For each block, the tokens before its padding.
        self.mask: NDArray[np.uint8] | None = None  # For conversations, 1 for each token that is predicted.
        if stored.split:
            self._offsets = stored.map(stored.split.offsets_file, "<i8")
            self.fill = stored.map(stored.split.fill_file, "<u4") if self.seq_len else None
            self.mask = stored.map(stored.split.mask_file, np.uint8) if stored.has_mask else None
            with suppress(OutputError):  # Training needs no index, so a fault is raised only on its use.
                self._index  # noqa: B018
        if manifest and manifest.stale:
            warnings.warn(f"{path} is out of date: {manifest.stale}", stacklevel=2)

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, where: int | slice) -> Any:
        return self.tokens[where]

    def __repr__(self) -> str:
        return f"<TokenFile {self.path}: {len(self):,} tokens of {self.dtype.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(TokenFile, eos_id=self.eos_id), (self.path, self.dtype), self.identity

    def __setstate__(self, identity: list[str]) -> None:
        if not same_content(identity, self.identity):
            raise OutputError(f"{self.path} has changed since it was opened. Restore it, or start again.")

    @cached_property
    def identity(self) -> list[str]:
        """Digests of the content, wherever it lies, for `same_content`.

        The first is of the layout and of samples of the tokens. With a manifest, two more each cover
        the whole file, but may differ for equal tokens: the tokens' checksums follow the chunks of
        the build, and those of the index, which has a hash of every text, follow the input's names.
        """
        starts = range(0, len(self), max(len(self) // _SAMPLES, _SAMPLE_TOKENS))
        samples = [checksum(self.tokens[at:][:_SAMPLE_TOKENS]) for at in (*starts, -_SAMPLE_TOKENS)]
        facts: list[list[object]] = [[len(self), self.dtype.name, self.eos_id, self.seq_len, samples]]
        if self.manifest and (split := self._stored.split):
            files, tokenizer = self.manifest.files, self.manifest.tokenizer
            facts[0].append(files[split.offsets_file].blocks)
            if self.mask is not None:
                facts[0].append(split.trained_tokens)
            facts += [
                [files[split.file].blocks],
                [files[split.index_file].blocks, tokenizer and tokenizer.fingerprint],
            ]
        return [checksum(repr(fact).encode()) for fact in facts]

    def expect_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Raise unless this tokenizer made the file."""
        if not (made_with := self.manifest and self.manifest.tokenizer):
            raise OutputError(f"{self.path}: it records no tokenizer to compare with. Leave `tokenizer` out.")
        if (expected := tokenizer_fingerprint(tokenizer)) != made_with.fingerprint:
            raise OutputError(
                f"{self.path} was made with the tokenizer {made_with.name} ({made_with.fingerprint}), "
                f"not the expected one ({expected}). Use that tokenizer, or build the file again."
            )

    @property
    def num_documents(self) -> int:
        return self._stored.split.documents if self._stored.split else len(self._offsets) - 1

    def document(self, number: int) -> NDArray[Any]:
        """A document's ids with its BOS and EOS, joined again if best-fit cut it."""
        pieces = [self.tokens[start:stop] for start, stop in self._document_bounds(number)]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def document_at(self, position: int) -> int | None:
        """The number of the document that holds this token, or None if it is padding."""
        position = self._checked_index(position, len(self), "token")
        return self._documents.document_of(int(self._offsets.searchsorted(position, "right")) - 1)

    def origin(self, number: int) -> tuple[str, str, int]:
        """The source, the file within it and the row (from 0) that a document came from."""
        segment = self._segments(number)[0]
        return _read_origin(self._index, segment)

    @cached_property
    def sources(self) -> list[str]:
        """The names of the sources that its documents came from. A bare file is one, named after itself."""
        if self.manifest and not self.manifest.is_derived:
            return [self.manifest.source]
        return self._segment_sources[0] if self.manifest else [self.path.stem]

    def _sources_between(self, start: int, stop: int) -> NDArray[np.int32]:
        """For each of these tokens that is no padding, its source's index in `sources`."""
        if len(self.sources) == 1:
            return np.zeros(stop - start, np.int32)
        first, last = self._offsets.searchsorted([start + 1, stop]).tolist()
        lengths = np.diff(self._offsets[first - 1 : last + 1].clip(start, stop))
        return self._segment_sources[1][first - 1 : last].repeat(lengths)

    @cached_property
    def _segment_sources(self) -> tuple[list[str], NDArray[Any]]:
        """The names, and each segment's index among them. It takes a byte a segment, for up to 127 sources."""
        names: dict[str, int] = {}
        pieces = [np.empty(0, np.int8)]
        for batch in _parquet(self._index).iter_batches(columns=["source"]):
            numbers = [names.setdefault(name, len(names)) for name in batch["source"].dictionary.to_pylist()]
            lookup = np.array([*numbers, 0], np.min_scalar_type(-len(names) - 1))
            pieces.append(lookup[batch["source"].indices.fill_null(len(numbers))])
        return list(names), np.concatenate(pieces)

    def segment_starts(self, windows: NDArray[np.int64], length: int) -> NDArray[np.int64]:
        """Where a new document, piece or padding begins inside the windows that start at `windows`.

        Each place is given as `window's index * length + distance from its start`.
        """
        if not self._stored.split:
            if self.eos_id is None:
                return np.empty(0, np.int64)
            follows_eos = np.zeros((len(windows), length), np.bool_)
            for row, start in zip(follows_eos, windows.tolist(), strict=True):
                ids = self.tokens[start : start + length - 1]
                np.equal(ids, self.eos_id, out=row[1 : len(ids) + 1])
            return np.flatnonzero(follows_eos)
        first = self._offsets.searchsorted(windows, "right")
        counts = self._offsets.searchsorted(windows + length) - first
        segments = np.arange(counts.sum()) + np.repeat(first - (np.cumsum(counts) - counts), counts)
        shifts = np.repeat(np.arange(len(windows)) * length - windows, counts)
        return np.asarray(self._offsets[segments] + shifts)

    @cached_property
    def _offsets(self) -> NDArray[np.int64]:
        """The bounds of the segments. Ours are mapped at the start; a bare file is read through once."""
        return np.concatenate([np.zeros(1, np.int64), *document_ends(self.tokens, self.eos_id)])

    @cached_property
    def _index(self) -> NDArray[np.uint8]:
        if not (split := self._stored.split):
            raise OutputError(f"{self.path}: a bare file does not record where its documents came from.")
        return self._stored.map(split.index_file, np.uint8)

    @cached_property
    def _documents(self) -> "_DocumentMap":
        split = self._stored.split
        if split is None or split.segments == split.documents:
            return _DocumentMap(None)
        return _DocumentMap(self._index)

    def _document_bounds(self, number: int) -> list[tuple[int, int]]:
        """The start and stop of each piece of a document, in its order. For use within corpusmill."""
        return [(int(self._offsets[at]), int(self._offsets[at + 1])) for at in self._segments(number)]

    def _documents_between(self, start: int, stop: int) -> list[int]:
        """The documents that have a token in this range, in order. For use within corpusmill."""
        first = int(self._offsets.searchsorted(start, "right")) - 1
        segments = range(first, int(self._offsets.searchsorted(min(stop, len(self)))))
        numbers = dict.fromkeys(map(self._documents.document_of, segments))
        return [number for number in numbers if number is not None]

    def _segments(self, number: int) -> list[int]:
        return self._documents.segments_of(self._checked_index(number, self.num_documents, "document"))

    def _checked_index(self, index: int, count: int, unit: str) -> int:
        if not -count <= index < count:
            raise IndexError(
                f"{self.path} has {count:,} {unit}s, counted from 0; there is no {unit} {index}."
            )
        return int(index) % count


def same_content(one: Sequence[str], other: Sequence[str]) -> bool:
    """Whether two `TokenFile.identity` values stand for the same tokens and documents."""
    return one[0] == other[0] and (len(one) == 1 or not set(one[1:]).isdisjoint(other[1:]))


def tokenizer_fingerprint(tokenizer: Tokenizer) -> str:
    if not isinstance(tokenizer, str | os.PathLike):
        return tokenizer.info.fingerprint
    name = os.fspath(tokenizer)
    if re.fullmatch("[0-9a-f]{16,}", name) and not Path(name).exists():
        return name
    from corpusmill.encoders import load_encoder

    return load_encoder(name).info.fingerprint


class _DocumentMap:
    """Maps between document numbers and segment numbers.

    Documents are numbered as they first appear, so only the other segments need to be kept:
    padding, and the later pieces of a long document. Without an index there are none.
    """

    def __init__(self, index: NDArray[np.uint8] | None) -> None:
        segments, docs = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        seen, highest = 0, -1
        for batch in () if index is None else _parquet(index).iter_batches(columns=["doc"]):
            doc = batch["doc"].to_numpy()
            highest_before = np.maximum.accumulate(np.r_[highest, doc])
            later = np.flatnonzero(doc <= highest_before[:-1])
            segments.append(seen + later)
            docs.append(doc[later])
            seen, highest = seen + len(doc), highest_before[-1]
        self._segments, self._docs = np.concatenate(segments), np.concatenate(docs)
        self._documents_before = self._segments - np.arange(len(self._segments))
        self._by_doc = np.argsort(self._docs, kind="stable")

    def segments_of(self, document: int) -> list[int]:
        first = document + int(self._documents_before.searchsorted(document, "right"))
        low, high = self._docs.searchsorted([document, document + 1], sorter=self._by_doc)
        return [first, *self._segments[self._by_doc[low:high]].tolist()]

    def document_of(self, segment: int) -> int | None:
        at = int(self._segments.searchsorted(segment))
        if at == len(self._segments) or self._segments[at] != segment:
            return segment - at
        return None if self._docs[at] < 0 else int(self._docs[at])


def _read_origin(index: NDArray[np.uint8], segment: int) -> tuple[str, str, int]:
    """A segment's source, file and row. Reads one row group."""
    table, group = _parquet(index), 0
    while segment >= (rows := table.metadata.row_group(group).num_rows):
        segment, group = segment - rows, group + 1
    found = table.read_row_group(group, columns=["source", "file", "row"]).slice(segment, 1).to_pylist()[0]
    return found["source"], found["file"], found["row"]


def _parquet(data: NDArray[np.uint8]) -> Any:
    import pyarrow as pa  # Training needs no index, so this is imported only here.
    import pyarrow.parquet as pq

    return pq.ParquetFile(pa.BufferReader(pa.py_buffer(data)), read_dictionary=["source", "file"])
