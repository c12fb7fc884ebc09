"""The documents of a build, read from the pages of its cached parts and given their BOS and EOS."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.arrow import bounds_of
from corpusmill.assemble.order import ORIGIN, Layout, Numbers, Origins
from corpusmill.assemble.reorder import bucket_tokens, divide
from corpusmill.native.slices import copy_runs
from corpusmill.store.manifest import Array, SpecialIds
from corpusmill.store.parts import Page, SourceRecords

Documents = NDArray[np.void]
DOCUMENT = np.dtype(
    [
        ("start", "<i8"),  # Where its ids begin within its page.
        ("length", "<i8"),  # With BOS and EOS.
        *ORIGIN.descr,
        ("page", "<i4"),
    ]
)


@dataclass(frozen=True)
class Parts:
    """A `Source` of the documents that it is given."""

    pages: list[Page]
    specials: SpecialIds
    sources: pa.Array  # The same name for each input file.
    files: pa.Array
    documents: Documents  # In reading order.

    @classmethod
    def of(cls, records: SourceRecords, specials: SpecialIds) -> "Parts":
        """Without documents as yet."""
        files = pa.array([file.path for file in records.inputs], pa.string())
        pages = [page.stored for page in records.pages]
        return cls(pages, specials, pa.repeat(records.source, len(files)), files, np.empty(0, DOCUMENT))

    def origins(self) -> Origins:
        return Origins(self.documents, self.sources, self.files)

    def group(self, layouts: Sequence[Layout]) -> tuple[int, list[NDArray[Any]]]:
        """A group is a run of whole pages, since a page is read and checked as one."""
        page_starts = _starts(self.pages)
        size = bucket_tokens(int(page_starts[-1]))
        counts = np.diff(divide(page_starts, size))
        of_page = np.repeat(np.arange(1, len(counts) + 1, dtype=np.min_scalar_type(len(counts))), counts)
        of_document = of_page[self.documents["page"]]
        return size, [of_document[layout.documents] for layout in layouts]

    def read(self, layouts: Sequence[Layout], array: Array) -> list[NDArray[Any]]:
        chosen = [np.take(self.documents, layout.documents) for layout in layouts]
        numbers = np.concatenate([documents["page"] for documents in chosen])
        first = numbers.min()
        pages = self.pages[first : numbers.max() + 1]
        stored = [page.read(array) for page in pages]
        values, page_starts = stored[0] if len(stored) == 1 else np.concatenate(stored), _starts(pages)
        del stored
        return [
            frame(
                values, its["start"] + page_starts[its["page"] - first], its["length"], layout, self.specials
            )
            for its, layout in zip(chosen, layouts, strict=True)
        ]


def frame(
    values: NDArray[Any], starts: Numbers, whole_lengths: Numbers, segments: Layout, specials: SpecialIds
) -> NDArray[Any]:
    """The segments end to end, with BOS and EOS. The bare ids of their documents begin at `starts`.

    A mask can take this way too, since conversations get neither.
    """
    lengths, skipped, has_bos = segments.lengths.astype(np.int64), segments.skipped, specials.bos is not None
    bos = (skipped == 0) & has_bos
    eos = (skipped + lengths == whole_lengths) & (specials.eos is not None)
    bounds = bounds_of(lengths)
    tokens = np.empty(bounds[-1], values.dtype)
    copy_runs(tokens, bounds[:-1] + bos, values, starts + skipped + bos - has_bos, lengths - bos - eos)
    if specials.bos is not None:
        tokens[bounds[:-1][bos]] = specials.bos
    if specials.eos is not None:
        tokens[bounds[1:][eos] - 1] = specials.eos
    return tokens


def _starts(pages: list[Page]) -> Numbers:
    return bounds_of(np.array([page.tokens for page in pages], np.int64))
