"""Signals: what is measured on a record while its text is in memory, and stored as columns of its part.

Rules later look only at those columns. A new signal is a function of a batch, and a line in `choose_signals`.
The modules of optional signals are imported on first use, since each loads its kernels.
"""

import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.arrow import sizes_of, string_buffers
from corpusmill.curation.benchmarks import Benchmarks
from corpusmill.curation.cleaning import Cleaning, with_own_columns
from corpusmill.curation.derived import signal_column
from corpusmill.curation.rules import rule_column, script_column, script_ranges
from corpusmill.curation.scores import ModelScore
from corpusmill.curation.signal_names import STATISTICS, column_of
from corpusmill.curation.sql import Condition
from corpusmill.encoders.base import Ids
from corpusmill.native.characters import count_characters
from corpusmill.native.slices import count_in_slices, hash_slices
from corpusmill.readers.types import TextBatch
from corpusmill.settings.model import SourceOptions
from corpusmill.store.parts import Columns
from corpusmill.text import Ranges

if TYPE_CHECKING:
    from corpusmill.curation.letters import Letters


@dataclass
class EncodedBatch:
    """Consecutive records on their way into a part."""

    read: TextBatch  # After edits. A conversation's text is its messages joined.
    columns: Columns  # What is known of each record so far.
    arrays: dict[str, Ids]  # With a value for each token: "ids", and any "mask".
    offsets: NDArray[np.int64]  # Of each record in those.
    unknown_id: int | None
    causes: dict[str, str] = field(default_factory=dict)  # As in a `Part`.
    _letters: "Letters | None" = None

    @property
    def texts(self) -> pa.Array:
        return self.read.texts

    def letters(self) -> "Letters":
        """The folded text, which signals share. Up to Python 3.11, a `cached_property` would lock all threads."""
        from corpusmill.curation.letters import fold_letters

        self._letters = self._letters or fold_letters(*string_buffers(self.texts))
        return self._letters


class Signal(NamedTuple):
    """It is pickled for a cluster's workers, so `measure` is a module's function, or a `partial` of one."""

    name: str
    measure: Callable[[EncodedBatch], Columns]
    key: Any = None  # What else decides its values, for the part's key. A rule's threshold does not.


def choose_signals(
    options: SourceOptions, cleaning: Cleaning, benchmarks: Benchmarks | None, *, sketches: bool
) -> list[Signal]:
    """Those that every run needs, and those that the options ask for."""
    signals = [Signal("bytes", _bytes), Signal("ids_hash", _ids_hash), Signal("unknown", _unknown)]
    if scripts := {script_column(name): script_ranges(name) for name in sorted(options.keep_script)}:
        signals.append(Signal("scripts", partial(_script_shares, scripts), scripts))
    if options.max_repetition is not None or "repetition" in cleaning.signals:
        signals.append(Signal("repetition", _repetition))
    if not set(STATISTICS).isdisjoint(cleaning.signals):
        signals.append(Signal("statistics", _statistics, unicodedata.unidata_version))
    if "masked_answers" in cleaning.signals:
        signals.append(Signal(column_of("masked_answers"), _no_masked_answers))
    for model in cleaning.models:
        signals.append(
            Signal(f"score {model.name}", partial(_model_score, model), [model.file.key, model.label])
        )
    for name, rule in cleaning.text_rules.items():  # These may name the signals above.
        signals.append(Signal(rule_column(name), partial(_verdicts, name, rule), rule.identity))
    if sketches:
        signals.append(Signal("sketches", _sketches))
    if benchmarks:
        fingerprint = benchmarks.load().index.fingerprint
        signals.append(Signal("benchmark_strings", partial(_benchmark_strings, benchmarks), fingerprint))
    return signals


def measure(batch: EncodedBatch, signals: Iterable[Signal]) -> Columns:
    """All of a batch's columns. A signal that it already has a column for, as conversations do, is skipped."""
    for signal in signals:
        if signal.name not in batch.columns:
            batch.columns = batch.columns | signal.measure(batch)
    return batch.columns


def _bytes(batch: EncodedBatch) -> Columns:
    return {"bytes": sizes_of(batch.texts).astype(np.uint32)}


def _ids_hash(batch: EncodedBatch) -> Columns:
    """With the text's hash, this makes the 128 bits by which duplicates are known."""
    return {"ids_hash": hash_slices(batch.arrays["ids"], batch.offsets)}


def _unknown(batch: EncodedBatch) -> Columns:
    """The unknown tokens of each document."""
    if batch.unknown_id is None:
        return {"unknown": np.zeros(len(batch.texts), np.uint32)}
    return {"unknown": count_in_slices(batch.arrays["ids"], batch.offsets, batch.unknown_id)}


def _script_shares(scripts: dict[str, Ranges], batch: EncodedBatch) -> Columns:
    characters, *counts = count_characters(*string_buffers(batch.texts), list(scripts.values())).T
    return {column: count / np.maximum(characters, 1) for column, count in zip(scripts, counts, strict=True)}


def _repetition(batch: EncodedBatch) -> Columns:
    from corpusmill.curation.repetition import measure_repetition

    return {"repetition": measure_repetition(batch.letters())}


def _statistics(batch: EncodedBatch) -> Columns:
    from corpusmill.curation.statistics import measure_statistics

    return {column_of(name): its for name, its in measure_statistics(*string_buffers(batch.texts)).items()}


def _no_masked_answers(batch: EncodedBatch) -> Columns:
    return {column_of("masked_answers"): np.zeros(len(batch.texts), np.int32)}


def _model_score(model: ModelScore, batch: EncodedBatch) -> Columns:
    return {column_of(name): its for name, its in model.measure(batch.texts).items()}


def _verdicts(name: str, rule: Condition, batch: EncodedBatch) -> Columns:
    given = with_own_columns(batch.read, rule, partial(signal_column, batch.columns))
    return {rule_column(name): rule.holds(given, batch.columns["bytes"] > 0)}


def _sketches(batch: EncodedBatch) -> Columns:
    from corpusmill.curation.minhash import sketch

    return {"sketches": sketch(batch.letters())}


def _benchmark_strings(benchmarks: Benchmarks, batch: EncodedBatch) -> Columns:
    """The numbers of all the benchmarks' strings that a document holds, and that of the first, or -1."""
    from corpusmill.curation.contamination import find_matches
    from corpusmill.curation.letters import fold_words

    found = find_matches(benchmarks.load().index, fold_words(*string_buffers(batch.texts)))
    bounds = found.documents.searchsorted(np.arange(len(batch.texts) + 1)).astype(np.int32)
    return {
        "benchmark_string": found.first.astype(np.int32),
        "benchmark_strings": pa.ListArray.from_arrays(bounds, found.strings.astype(np.int32)),
    }
