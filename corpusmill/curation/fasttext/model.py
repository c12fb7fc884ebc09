"""fastText's `.bin` and `.ftz` files. All that scoring will index is checked here.

A classifier averages rows of its input matrix, and multiplies the mean by its output matrix. With fewer outputs
than dimensions, each row is multiplied at load instead. A binary model then has one number a row, which takes
2.4 GB to 24 MB.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill.arrow import Bytes, Positions
from corpusmill.curation.fasttext.scoring import Features, Model, index_words
from corpusmill.native.jit import kernel

MAGIC = struct.pack("<i", 793712314)
_VERSION, _SUPERVISED = 12, 3
_LOSSES = {1: "hs", 2: "ova", 3: "softmax", 4: "ova"}  # Negative sampling predicts as one-vs-all does.
_CENTROIDS, _LONGEST_GRAM = 256, 64
_AFTER_WORD = 10  # Bytes: a NUL, its count and its type.
_BLOCK_VALUES = 1 << 16
Matrix = NDArray[np.floating]


class NotAModel(ValueError):
    """Says what is wrong with the file."""


class _Arguments(NamedTuple):
    dim: int
    window: int
    epochs: int
    min_count: int
    negatives: int
    word_grams: int
    loss: int
    kind: int
    buckets: int
    shortest: int
    longest: int
    update_rate: int
    sampling: float


class _File:
    def __init__(self, stream: BinaryIO, size: int) -> None:
        self.stream, self.size = stream, size

    @property
    def left(self) -> int:
        return self.size - self.stream.tell()

    def array(self, dtype: str, count: int) -> NDArray[Any]:
        _require(0 <= (size := count * np.dtype(dtype).itemsize) <= self.left, "it is cut short")
        return np.frombuffer(self.stream.read(size), dtype)

    def fields(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.array("u1", struct.calcsize(f"<{layout}")).tobytes())


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise NotAModel(otherwise)


def read_model(stream: BinaryIO, size: int) -> Model:
    """Raises `NotAModel`."""
    _require(stream.read(len(MAGIC)) == MAGIC, "it does not begin as one")
    file = _File(stream, size)
    (version,), given = file.fields("i"), _Arguments(*file.fields("12id"))
    _require(version in (_VERSION - 1, _VERSION), f"its format version is {version}")
    _require(given.kind == _SUPERVISED, "it holds word vectors, and no classifier")
    longest = max(given.longest, 0) if version == _VERSION else 0
    is_hashed = longest > 0 or given.word_grams > 1
    _require(given.loss in _LOSSES and 0 < given.dim <= size, "its header is damaged")
    _require(
        given.buckets >= is_hashed and max(longest, given.word_grams) <= _LONGEST_GRAM,
        "its header is damaged",
    )

    entries, words, labels, _, kept = file.fields("3i2q")
    _require(words >= 0 and labels > 0 and entries == words + labels, "its dictionary is damaged")
    dictionary, bounds = _read_dictionary(file, entries)
    stored = [dictionary[bounds[at] : bounds[at + 1]].tobytes() for at in range(words, entries)]
    names = [entry[:-_AFTER_WORD].decode(errors="replace") for entry in stored]
    counts = [int.from_bytes(entry[1 - _AFTER_WORD : -1], "little") for entry in stored]
    pruned = _read_pruning(file, kept, given.buckets, words)

    (is_quantized,) = file.fields("?")
    shape, start = (words + (given.buckets if kept < 0 else kept), given.dim), stream.tell()
    if is_quantized:
        list(_read_matrix(file, shape, is_quantized=True, only_skip=True))
    else:
        _require(16 + 4 * shape[0] * shape[1] <= file.left, "it is cut short")
        stream.seek(16 + 4 * shape[0] * shape[1], 1)
    is_output_quantized = file.fields("?")[0] and is_quantized
    output = np.concatenate(list(_read_matrix(file, (labels, given.dim), is_output_quantized)))
    _require(not file.left, "other bytes follow its end")

    loss = _LOSSES[given.loss]
    if loss != "ova":  # A tree has one node fewer than leaves, and a softmax needs only differences.
        output = output[:-1] - output[-1] * (loss == "softmax")
    stream.seek(start)
    is_projected = 0 < len(output) < given.dim
    rows, filled = np.empty((shape[0], len(output) if is_projected else given.dim), np.float32), 0
    for block in _read_matrix(file, shape, is_quantized):
        rows[filled : (filled := filled + len(block))] = block @ output.T if is_projected else block
    keys, numbers = index_words(dictionary, bounds[:-1], bounds[1:] - _AFTER_WORD)
    grams = given.word_grams, given.shortest, longest
    is_kept = np.packbits(pruned, bitorder="little")
    features = Features(keys, numbers, words, rows, given.buckets, pruned, is_kept, *grams)
    return Model(features, np.eye(len(output)) if is_projected else output, loss, names, counts)


def _read_dictionary(file: _File, entries: int) -> tuple[Bytes, Positions]:
    """Its bytes, and where each entry begins. Its size is not stored, so ever more is read."""
    start, left, wanted = file.stream.tell(), file.left, 24 * entries
    _require(_AFTER_WORD * entries <= left, "it is cut short")
    bounds = np.zeros(entries + 1, np.int64)
    while _find_entries(data := file.array("u1", min(wanted, left)), bounds) < entries:
        _require(wanted < left, "it is cut short")
        file.stream.seek(start)
        wanted *= 2
    file.stream.seek(start + int(bounds[-1]))
    return data, bounds


@kernel
def _find_entries(data: Bytes, bounds: Positions) -> int:
    for entry in range(len(bounds) - 1):
        at = bounds[entry]
        while at < len(data) and data[at]:
            at += 1
        if at + _AFTER_WORD > len(data):
            return entry
        bounds[entry + 1] = at + _AFTER_WORD
    return len(bounds) - 1


def _read_pruning(file: _File, kept: int, buckets: int, words: int) -> NDArray[np.int32]:
    """For each bucket, its row plus one, or 0 if it was pruned. Empty if the model has all its buckets."""
    if kept < 0:
        return np.zeros(0, np.int32)
    old, new = file.array("<i4", 2 * kept).reshape(-1, 2).T
    _require(np.all((old >= 0) & (old < buckets) & (new >= 0) & (new < kept)), "its pruning is damaged")
    rows = np.zeros(buckets, np.int32)
    rows[old] = words + new + 1
    return rows


def _read_matrix(
    file: _File, shape: tuple[int, int], is_quantized: bool, *, only_skip: bool = False
) -> Iterator[Matrix]:
    """Blocks of its rows, in double precision so that products do not depend on the machine's BLAS."""
    (count, dim), has_norms = shape, is_quantized and file.fields("?")[0]
    _require(file.fields("2q") == shape, "a matrix has the wrong shape")
    if is_quantized:
        quantized = _read_quantized(file, file.array("u1", file.fields("i")[0]), shape)
        norms = _read_quantized(file, file.array("u1", count), (count, 1)) if has_norms else None
    for start in range(0, 0 if only_skip else count, step := _BLOCK_VALUES // dim + 1):
        rows = slice(start, min(start + step, count))
        if is_quantized:
            block = quantized.decode(rows) * (norms.decode(rows) if norms else 1)
        else:
            block = _finite(file.array("<f4", (rows.stop - start) * dim)).reshape(-1, dim)
        yield block


class _Quantized(NamedTuple):
    codes: NDArray[np.uint8]  # For each row, a centroid of each group of dimensions.
    centroids: list[Matrix]

    def decode(self, rows: slice) -> Matrix:
        return np.hstack([its[codes] for its, codes in zip(self.centroids, self.codes[rows].T, strict=True)])


def _read_quantized(file: _File, codes: Bytes, shape: tuple[int, int]) -> _Quantized:
    dim, groups, width, last_width = file.fields("4i")
    is_whole = min(groups, width, last_width) > 0 and (groups - 1) * width + last_width == dim == shape[1]
    _require(is_whole and len(codes) == shape[0] * groups, "its quantizer is damaged")
    values = np.split(_finite(file.array("<f4", dim * _CENTROIDS)), np.arange(1, groups) * width * _CENTROIDS)
    return _Quantized(codes.reshape(-1, groups), [its.reshape(_CENTROIDS, -1) for its in values])


def _finite(values: Matrix) -> Matrix:
    _require(-1e9 < values.min() <= values.max() < 1e9, "its weights are damaged")
    return values.astype(np.float64)


def write_binary_model(
    stream: BinaryIO, words: Sequence[bytes], labels: Sequence[bytes], weights: NDArray[np.float32]
) -> None:
    """A model of one dimension. `weights` are those of the words and then of the buckets of word pairs.

    Their mean is the logit of the first label.
    """
    given = _Arguments(1, 5, 5, 1, 5, 2, 3, _SUPERVISED, len(weights) - len(words), 0, 0, 100, 1e-4)
    entries = len(words) + len(labels)
    stream.write(MAGIC + struct.pack("<13id3i2q", _VERSION, *given, entries, len(words), 2, entries, -1))
    for kind, names in enumerate((words, labels)):
        stream.writelines(name + struct.pack("<xqb", 1, kind) for name in names)
    for matrix in (weights, np.array([1, 0])):
        stream.write(struct.pack("<?2q", False, len(matrix), 1) + matrix.astype("<f4").tobytes())
