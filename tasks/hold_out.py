"""Hold out: keep the text of an output's validation out of its training files.

This comes before deduplication, which would otherwise keep the training copy and drop the one in validation.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.curation.leaks import Leaks, Validation
from corpusmill.curation.verdicts import Verdict
from corpusmill.store.records import SourcePage
from corpusmill.tasks.source import EncodedSource
from corpusmill.workers.threads import Workers


def upcoming_validation(encoded: EncodedSource, workers: Workers) -> pa.Table:
    """The documents that passed a source's filters and go to validation."""
    source, splitting, is_given = encoded.filtered, encoded.splitting, encoded.given_files

    def held_out(page: SourcePage) -> NDArray[np.void]:
        rows = page.read_rows()
        is_kept = source.verdicts[page.records] == Verdict.kept
        return rows.compress(is_kept & splitting.holds_out(rows, is_given))

    rows = np.concatenate(workers.gather(held_out, source.records.pages))
    paths = [file.path for file in source.records.inputs]
    names = pa.DictionaryArray.from_arrays(np.zeros(len(rows), np.int32), [source.records.source])
    files = pa.DictionaryArray.from_arrays(rows["file"].astype(np.int32), paths)
    return pa.table({"hash": rows["hash"], "source": names, "file": files, "row": rows["row"]})


def find_leaks(encoded: EncodedSource, validation: Validation, workers: Workers) -> Leaks | None:
    source, splitting, is_given = encoded.filtered, encoded.splitting, encoded.given_files

    def search(page: SourcePage) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
        rows = page.read_rows()
        is_trained = (source.verdicts[page.records] == Verdict.kept) & ~splitting.holds_out(rows, is_given)
        found = np.flatnonzero(is_trained & validation.holds(rows["hash"]))
        return page.records.start + found, rows["hash"][found]

    records, hashes = map(np.concatenate, zip(*workers.gather(search, source.records.pages), strict=True))
    return Leaks(records, validation.places(hashes)) if len(records) else None
