"""The documents of a build, read from the pages of its cached parts and given their BOS and EOS."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.arrow import bounds_of
from corpusmill.assemble.order import ORIGIN, Layout, Numbers, Origins, Read
from corpusmill.assemble.reorder import bucket_tokens, divide
from corpusmill.native.slices import copy_runs
from corpusmill.process import return_freed_memory
from corpusmill.store.manifest import Array, SpecialIds
from corpusmill.store.parts import Page

Documents = NDArray[np.void]
DOCUMENT = np.dtype(
    [
        ("start", "<i8"),  # Where its ids begin within its page.
        ("length", "<i8"),  # With BOS and EOS.
        *ORIGIN.descr,
    ]
)


@dataclass(frozen=True)
class Parts:
    """A `Source` that holds nothing for each document: it reads a page's again when it needs them."""

    pages: list[Page]
    first_documents: Numbers  # Of each page, and the end.
    read_documents: Callable[[int], Documents]  # Those of a page, in reading order.
    specials: SpecialIds
    sources: pa.Array  # The same name for each input file.
    files: pa.Array

    def of_page(self, page: int, documents: Documents) -> "Parts":
        """One page alone, whose documents are at hand."""
        bounds = np.array([0, len(documents)])
        return replace(
            self, pages=[self.pages[page]], first_documents=bounds, read_documents=lambda _: documents
        )

    def origins(self) -> Origins:
        if len(self.pages) == 1:
            return Origins(self.read_documents(0), self.sources, self.files)
        return_freed_memory()
        rows = np.empty(self.first_documents[-1], ORIGIN)
        for page, (first, stop) in enumerate(pairwise(self.first_documents)):
            rows[first:stop] = self.read_documents(page)[list(ORIGIN.names or ())]
        return Origins(rows, self.sources, self.files)

    def group(self, layouts: Sequence[Layout]) -> tuple[int, list[NDArray[Any]]]:
        """A group is a run of whole pages, since a page is read and checked as one."""
        page_starts = _starts(self.pages)
        size = bucket_tokens(int(page_starts[-1]))
        counts = np.diff(self.first_documents[divide(page_starts, size)])
        groups = np.repeat(np.arange(1, len(counts) + 1, dtype=np.min_scalar_type(len(counts))), counts)
        return size, [groups[layout.documents] for layout in layouts]

    def locate(self, layouts: Sequence[Layout]) -> Read:
        numbers = np.concatenate([layout.documents for layout in layouts])
        first, last = self.first_documents.searchsorted([numbers.min(), numbers.max()], "right") - 1
        pages, tables = self.pages[first : last + 1], list(map(self.read_documents, range(first, last + 1)))
        starts = np.concatenate([its["start"] + at for its, at in zip(tables, _starts(pages), strict=False)])
        lengths = np.concatenate([its["length"] for its in tables])
        chosen = [layout.documents - self.first_documents[first] for layout in layouts]
        runs = [(starts[its], lengths[its], layout) for its, layout in zip(chosen, layouts, strict=True)]
        return partial(_read, pages, runs, self.specials)


def _read(
    pages: list[Page], runs: list[tuple[Numbers, Numbers, Layout]], specials: SpecialIds, array: Array
) -> list[NDArray[Any]]:
    values = pages[0].read(array) if len(pages) == 1 else np.concatenate([page.read(array) for page in pages])
    return [frame(values, *its, specials) for its in runs]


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
