"""Finding, by their indexes, published sets that train on each other's validation."""

import builtins
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from corpusmill.curation.copied_share import read_index
from corpusmill.curation.leaks import PLACE, Validation
from corpusmill.errors import OutputError
from corpusmill.store.destinations import Destination
from corpusmill.store.manifest import Manifest
from corpusmill.store.tables import PADDING
from corpusmill.store.verify import Map


def published_validation(output: Destination, manifest: Manifest) -> pa.Table:
    name = manifest.sides["val"].index_file
    try:
        with pq.ParquetFile(pa.BufferReader(output.read(name)), read_dictionary=PLACE[:2]) as file:
            index = file.read(["hash", "doc", *PLACE], use_threads=False)
    except (FileNotFoundError, pa.ArrowInvalid) as error:
        raise OutputError(
            f"{output.place(name)} is missing or damaged, so that validation cannot be kept out of training. "
            f"Build {manifest.source} again, or delete its manifest and the files that it lists."
        ) from error
    return index.filter(pc.not_equal(index["doc"], PADDING))


def leaking_sets(
    sets: Sequence[tuple[Destination, Manifest]], map: Map = builtins.map
) -> Iterator[tuple[Manifest, str]]:
    """Each set whose training file holds text of the sets' validation, and a sentence that says so.

    Nothing is read if they were all split by one rule.
    """
    rules = {rule for _, its in sets if (rule := its.split_rule)}
    pairs = [(one, other) for one in rules for other in rules if one.leaks_into(other)]
    if not pairs:
        return
    held_out, exposed = (set(side) for side in zip(*pairs, strict=True))
    validation = Validation([published_validation(*each) for each in sets if each[1].split_rule in held_out])
    for output, manifest in sets:
        if manifest.split_rule in exposed and (sources := _sources_leaked(output, manifest, validation, map)):
            whose = ", ".join(sorted(sources))
            yield (
                manifest,
                f"The training file of {manifest.source} holds text that is in the validation of {whose}.",
            )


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
