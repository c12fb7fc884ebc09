"""Training a fastText classifier that tells good documents from bad ones.

With two labels, fastText's model is a logistic regression on the mean of a text's words and word pairs. So that
is trained directly, by AdaGrad on one thread, and stored as a model of one dimension.
"""

import io
import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from corpusmill.arrow import Positions, bounds_of, string_buffers
from corpusmill.curation.fasttext.model import read_model, write_binary_model
from corpusmill.curation.fasttext.scoring import END_OF_LINE, GRAM_FACTOR, LABEL, hash_words
from corpusmill.errors import DataError
from corpusmill.native.jit import kernel

Weights = NDArray[np.float32]
_BUCKETS, _EPOCHS, _RATE = 2_000_000, 8, 2.0
_HELD_OUT = 10  # One document in so many.


class Trained(NamedTuple):
    model: bytes
    documents: int  # Of each class, with those that are held out.
    held_out: int
    accuracy: float


def train(good: list[str], bad: list[str], seed: int) -> Trained:
    """Both classes come shuffled, and give the same number of documents. One that is in both is left out."""
    common = {*good} & {*bad}
    classes = [[text for text in texts if text not in common] for texts in (good, bad)]
    if (count := min(map(len, classes))) < _HELD_OUT:
        raise DataError(
            f"--good has {len(classes[0])} documents of its own and --bad {len(classes[1])}. "
            f"Give each at least {_HELD_OUT}, and better thousands."
        )
    held_out = count // _HELD_OUT
    words, rows, bounds = _features([text for texts in classes for text in texts[held_out:count]])
    is_good = np.arange(len(bounds) - 1) < count - held_out
    random = np.random.default_rng(seed)
    order = np.concatenate([random.permutation(len(is_good)) for _ in range(_EPOCHS)])
    weights, squares = np.zeros((2, len(words) + _BUCKETS), np.float32)
    _descend(rows, bounds, is_good, order, weights, squares)

    stored = io.BytesIO()
    write_binary_model(stored, words, [f"{LABEL}{name}".encode() for name in ("good", "bad")], weights)
    model = read_model(io.BytesIO(stored.getvalue()), stored.tell())
    tests = (string_buffers(pa.array(texts[:held_out], pa.large_string())) for texts in classes)
    right = sum(np.count_nonzero(model.predict(*its, None)[0] == label) for label, its in enumerate(tests))
    return Trained(stored.getvalue(), count, held_out, int(right) / (2 * held_out))


def _features(texts: list[str]) -> tuple[list[bytes], NDArray[np.int32], Positions]:
    """The vocabulary; and each text's rows, end to end, with their bounds."""
    lines = pa.array([f"{text.replace(END_OF_LINE, ' ')} {END_OF_LINE}" for text in texts], pa.large_string())
    split = pc.ascii_split_whitespace(pc.replace_substring(lines, "\0", " "))
    tokens = split.flatten()
    is_word = pc.and_not(pc.not_equal(tokens, ""), pc.starts_with(tokens, LABEL))
    owners = np.asarray(split.value_parent_indices().filter(is_word))
    encoded = tokens.filter(is_word).dictionary_encode()
    numbers, (data, ends) = np.asarray(encoded.indices), string_buffers(encoded.dictionary)
    hashes = hash_words(data, ends[:-1].copy(), ends[1:].copy())[1][numbers]

    is_known = np.bincount(numbers) > 1  # Other words count only in their pairs.
    pairs = np.count_nonzero(is_known) + (np.roll(hashes, 1) * GRAM_FACTOR + hashes) % _BUCKETS
    rows = np.stack([(is_known.cumsum() - 1)[numbers], pairs], axis=1, dtype=np.int32, casting="unsafe")
    is_used = np.stack([is_known[numbers], np.diff(owners, prepend=-1) == 0], axis=1)
    counts = np.bincount(owners, is_used.sum(axis=1)).astype(np.int64)
    words = encoded.dictionary.filter(is_known).cast(pa.large_binary()).to_pylist()
    return words, rows[is_used], bounds_of(counts)


@kernel
def _descend(
    rows: NDArray[np.int32],
    bounds: Positions,
    is_good: NDArray[np.bool_],
    order: Positions,
    weights: Weights,
    squares: Weights,
) -> None:
    for text in order:
        its, total = rows[bounds[text] : bounds[text + 1]], 0.0
        for row in its:
            total += weights[row]
        error = (is_good[text] - 1 / (1 + math.exp(-total / len(its)))) / len(its)
        for row in its:
            squares[row] += error * error
            weights[row] += _RATE * error / math.sqrt(squares[row] + 1e-9)
