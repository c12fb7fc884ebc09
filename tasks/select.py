"""Select: join the filters' verdicts and the copies into one verdict a record, which every later stage reads."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from corpusmill.assemble.parts import DOCUMENT, Documents
from corpusmill.assemble.splits import split_hashes
from corpusmill.curation.copies import Copies
from corpusmill.curation.verdicts import Verdict, Verdicts
from corpusmill.store.manifest import SpecialIds
from corpusmill.store.parts import is_chat
from corpusmill.store.records import SourcePage, SourceRecords
from corpusmill.tasks.filter import Filtered


@dataclass(frozen=True)
class Selection:
    """A source's final verdicts, and the documents that they keep."""

    records: SourceRecords
    verdicts: Verdicts
    max_doc_tokens: int | None
    specials: SpecialIds

    def count(self, page: SourcePage) -> int:
        return int(np.count_nonzero(self.verdicts[page.records] == Verdict.kept))

    def documents(self, page: SourcePage) -> Documents:
        """The page's documents, in reading order."""
        rows, kept = page.read_rows(), np.flatnonzero(self.verdicts[page.records] == Verdict.kept)
        lengths, documents = rows["length"][kept], np.zeros(len(kept), DOCUMENT)
        documents["start"] = np.cumsum(rows["length"])[kept] - lengths
        documents["length"] = (
            lengths.clip(max=self.max_doc_tokens or np.iinfo(np.int64).max) + self.specials.per_document
        )
        documents["page"] = page.number
        for column in ("file", "row", "hash"):
            documents[column] = rows[column][kept]
        documents["text_bytes"] = rows["bytes"][kept]
        if self.max_doc_tokens:  # How much of a truncated document's text is left is not known.
            documents["text_bytes"][lengths > self.max_doc_tokens] = -1
        if is_chat(rows):
            documents["text_bytes"][rows["cut_tokens"][kept] > 0] = -1
        return documents

    def split_hashes(self, page: SourcePage, documents: Documents) -> NDArray[np.uint64]:
        if not page.stored.mask_checksum:  # This spares reading the rows again.
            return documents["hash"]
        return split_hashes(page.read_rows()).compress(self.verdicts[page.records] == Verdict.kept)


def select(filtered: Filtered, copies: Copies | None, specials: SpecialIds) -> Selection:
    verdicts = copies.add_to(filtered.verdicts) if copies else filtered.verdicts
    return Selection(filtered.records, verdicts, filtered.options.max_doc_tokens, specials)
