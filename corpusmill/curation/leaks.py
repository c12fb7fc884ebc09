"""Validation leaks: training documents whose text is in validation. Texts are compared by their 64-bit hash."""

import builtins
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from corpusmill.curation.duplicates import Matches
from corpusmill.curation.rules import Verdicts
from corpusmill.errors import OutputError
from corpusmill.store.destinations import Destination
from corpusmill.store.manifest import Manifest
from corpusmill.store.tables import PADDING, read_index
from corpusmill.store.verify import Map
from corpusmill.text import quoted

_PLACE = ["source", "file", "row"]
_NAME = pa.dictionary(pa.int32(), pa.string())
_DOCUMENTS = pa.schema({"hash": pa.uint64(), "source": _NAME, "file": _NAME, "row": pa.int64()})


class Leaks(Matches):
    """The records of one source that would go to training although their text is in validation."""

    def add_to(self, verdicts: Verdicts) -> Verdicts:
        return verdicts.dropping(self.records, "in_validation")


class Validation:
    """The validation documents of some sources. It takes about 40 bytes for each."""

    def __init__(self, documents: Sequence[pa.Table]) -> None:
        """Each table has the columns `hash`, `source`, `file` and `row`. Of equal texts, the first is named."""
        self._documents = pa.concat_tables(
            table.select(_DOCUMENTS.names).cast(_DOCUMENTS)
            for table in (_DOCUMENTS.empty_table(), *documents)
        )
        self._hashes, self._first = np.unique(self._documents["hash"].to_numpy(), return_index=True)

    def holds(self, hashes: NDArray[np.uint64]) -> NDArray[np.bool_]:
        if not len(self._hashes):
            return np.zeros(len(hashes), np.bool_)
        return np.asarray(self._hashes.take(self._hashes.searchsorted(hashes), mode="clip") == hashes)

    def places(self, hashes: NDArray[np.uint64]) -> pa.Table:
        """Where these texts, which it holds, lie."""
        return self._documents.select(_PLACE).take(self._first[self._hashes.searchsorted(hashes)])


def published_validation(output: Destination, manifest: Manifest) -> pa.Table:
    name = manifest.sides["val"].index_file
    try:
        with pq.ParquetFile(pa.BufferReader(output.read(name)), read_dictionary=_PLACE[:2]) as file:
            index = file.read(["hash", "doc", *_PLACE], use_threads=False)
    except (FileNotFoundError, pa.ArrowInvalid) as error:
        raise OutputError(
            f"{output.place(name)} is missing or damaged, so that validation cannot be kept out of training. "
            f"Build {manifest.source!r} again, or delete its manifest and the files that it lists."
        ) from error
    return index.filter(pc.not_equal(index["doc"], PADDING))


def leaking_datasets(
    datasets: Sequence[tuple[Destination, Manifest]], map: Map = builtins.map
) -> Iterator[tuple[Manifest, str]]:
    """Each dataset whose training file holds text of any one's validation, and a sentence that says so.

    Nothing is read if they were all split by one rule.
    """
    rules = {rule for _, its in datasets if (rule := its.split_rule)}
    pairs = [(one, other) for one in rules for other in rules if one.leaks_into(other)]
    if not pairs:
        return
    held_out, exposed = (set(column) for column in zip(*pairs, strict=True))
    validation = Validation(
        [published_validation(*each) for each in datasets if each[1].split_rule in held_out]
    )
    for output, manifest in datasets:
        if manifest.split_rule in exposed and (sources := _sources_leaked(output, manifest, validation, map)):
            whose = f"the validation of {quoted(sorted(sources))}"
            yield manifest, f"The training file of {manifest.source!r} holds text that is in {whose}."


def _sources_leaked(output: Destination, manifest: Manifest, validation: Validation, map: Map) -> set[str]:
    index, sources = manifest.sides["train"].index_file, set[str]()
    with (
        suppress(FileNotFoundError, pa.ArrowInvalid),  # Its checksum tells of that.
        output.on_disk({index: manifest.files[index]}, f"leaks-{os.getpid()}", map) as folder,
    ):
        for hashes, docs in read_index(folder / index, ["hash", "doc"], map):
            found = hashes[(docs != PADDING) & validation.holds(hashes)]
            sources.update(validation.places(found)["source"].unique().to_pylist())
    return sources
