"""Select: join the filters' verdicts and the duplicates into one verdict a record, for every later stage."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.arrow import bounds_of
from corpusmill.assemble.parts import DOCUMENT, Documents, Parts
from corpusmill.assemble.splits import split_hashes
from corpusmill.curation.benchmarks import Benchmarks, LoadedBenchmarks
from corpusmill.curation.derived import Derived
from corpusmill.curation.duplicates import Duplicates
from corpusmill.curation.leaks import Leaks
from corpusmill.curation.rules import Verdicts
from corpusmill.settings.model import SourceOptions
from corpusmill.store.manifest import SpecialIds
from corpusmill.store.parts import SourcePage, SourceRecords
from corpusmill.tasks.filter import Filtered


@dataclass(frozen=True)
class Selection:
    """A source's final verdicts, what they rest on, and the documents that they keep."""

    records: SourceRecords
    verdicts: Verdicts
    options: SourceOptions
    derived: Derived
    fails_several: NDArray[np.bool_]  # As in a `Filtered`.
    specials: SpecialIds
    duplicates: Duplicates | None
    leaks: Leaks | None
    benchmarks: LoadedBenchmarks | None

    def count(self, page: SourcePage) -> int:
        return int(np.count_nonzero(self.verdicts[page.records].kept))

    def parts(self) -> Parts:
        """The kept documents, as the writer reads them."""
        pages, files = self.records.pages, pa.array([file.path for file in self.records.inputs], pa.string())
        return Parts(
            [page.stored for page in pages],
            bounds_of(np.array(list(map(self.count, pages)), np.int64)),
            lambda page: self.documents(pages[page])[0],
            self.specials,
            pa.repeat(self.records.source, len(files)),
            files,
        )

    def documents(self, page: SourcePage) -> tuple[Documents, NDArray[np.uint64]]:
        """The page's documents in reading order, and the hash that decides the split of each."""
        rows, kept = page.read_rows(), np.flatnonzero(self.verdicts[page.records].kept)
        limit = self.options.max_doc_tokens
        lengths, documents = rows["length"][kept], np.zeros(len(kept), DOCUMENT)
        documents["start"] = np.cumsum(rows["length"])[kept] - lengths
        documents["length"] = lengths.clip(max=limit or np.iinfo(np.int64).max) + self.specials.per_document
        for column in ("file", "row", "hash"):
            documents[column] = rows[column][kept]
        documents["text_bytes"] = rows["bytes"][kept]
        if limit:  # How much of a truncated document's text is left is not known.
            documents["text_bytes"][lengths > limit] = -1
        if "cut_tokens" in rows:
            documents["text_bytes"][rows["cut_tokens"][kept] > 0] = -1
        return documents, split_hashes(rows)[kept]


def select(
    filtered: Filtered,
    duplicates: Duplicates | None,
    leaks: Leaks | None,
    benchmarks: Benchmarks | None,
    specials: SpecialIds,
) -> Selection:
    """The verdicts in `filtered` already drop the leaks, since those are found before the duplicates."""
    filtered = filtered._replace(verdicts=duplicates.add_to(filtered.verdicts)) if duplicates else filtered
    return Selection(*filtered, specials, duplicates, leaks, benchmarks.load() if benchmarks else None)
