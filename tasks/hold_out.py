"""Hold out: keep the text of an output's validation out of its training files.

This comes before deduplication, which would otherwise keep the training copy and drop the one in validation.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from corpusmill.curation.copied_share import read_index
from corpusmill.curation.leaks import PLACE, Leaks, Validation
from corpusmill.curation.verdicts import Verdict
from corpusmill.errors import OutputError
from corpusmill.packing.sides import Splitting
from corpusmill.runs.plan import RunPlan
from corpusmill.store.destinations import Destination
from corpusmill.store.manifest import Manifest
from corpusmill.store.records import SourcePage
from corpusmill.store.tables import PADDING
from corpusmill.tasks.filter import Filtered
from corpusmill.workers.threads import Workers


def upcoming_validation(source: Filtered, splitting: Splitting, workers: Workers) -> pa.Table:
    """The documents that passed a source's filters and go to validation."""
    paths = [file.path for file in source.records.inputs]
    is_given = splitting.are_given(paths)

    def held_out(page: SourcePage) -> NDArray[np.void]:
        rows = page.read_rows()
        is_kept = source.verdicts[page.records] == Verdict.kept
        return rows.compress(is_kept & splitting.holds_out(rows, is_given))

    rows = np.concatenate(workers.gather(held_out, source.records.pages))
    names = pa.DictionaryArray.from_arrays(np.zeros(len(rows), np.int32), [source.records.source])
    files = pa.DictionaryArray.from_arrays(rows["file"].astype(np.int32), paths)
    return pa.table({"hash": rows["hash"], "source": names, "file": files, "row": rows["row"]})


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


def find_leaks(
    source: Filtered, splitting: Splitting, validation: Validation, workers: Workers
) -> Leaks | None:
    is_given = splitting.are_given([file.path for file in source.records.inputs])

    def search(page: SourcePage) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
        rows = page.read_rows()
        is_trained = (source.verdicts[page.records] == Verdict.kept) & ~splitting.holds_out(rows, is_given)
        found = np.flatnonzero(is_trained & validation.holds(rows["hash"]))
        return page.records.start + found, rows["hash"][found]

    records, hashes = map(np.concatenate, zip(*workers.gather(search, source.records.pages), strict=True))
    return Leaks(records, validation.places(hashes)) if len(records) else None


def mark_leaking_sets(
    plan: RunPlan, exposed: Sequence[Manifest], held_out: Sequence[Manifest], workers: Workers
) -> list[str]:
    """Mark as stale each exposed set that trains on the others' validation. Returns warnings."""
    validation, warnings = Validation([published_validation(plan.output, its) for its in held_out]), []
    for manifest in exposed:
        index, sources = manifest.sides["train"].index_file, set[str]()
        with (
            suppress(FileNotFoundError, pa.ArrowInvalid),  # That is for `verify` to name.
            plan.output.on_disk(
                {index: manifest.files[index]}, f"leaks-{plan.jobs[0].name}", workers.map
            ) as folder,
        ):
            for hashes, docs in read_index(folder / index, ["hash", "doc"], workers):
                found = hashes[(docs != PADDING) & validation.holds(hashes)]
                sources.update(validation.places(found)["source"].unique().to_pylist())
        if sources:
            warnings.append(
                f"The training file of {manifest.source} holds text that is in the validation of "
                f"{', '.join(sorted(sources))}. Build {manifest.source} again, which drops that text."
            )
            plan.output.mark_stale(manifest, warnings[-1])
    return warnings
