"""Split: send whole documents to training or validation. The rule is in `assemble.splits`."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill.assemble.parts import Documents
from corpusmill.assemble.splits import Draws, Splitting
from corpusmill.store.parts import SourcePage
from corpusmill.tasks.select import Selection
from corpusmill.workers.threads import Workers


class SplitPage(NamedTuple):
    number: int  # Of the page.
    documents: Documents
    splits: dict[str, NDArray[np.bool_]]  # Which of them go to "train", and which to any "val".


def split(selection: Selection, splitting: Splitting, workers: Workers) -> Iterator[SplitPage]:
    """The documents of each split, a page at a time."""
    is_given = splitting.are_given([file.path for file in selection.records.inputs])

    def divide(numbered: tuple[SourcePage, int]) -> SplitPage:
        page, first_document = numbered
        documents, hashes = selection.documents(page)
        if splitting.is_drawn:
            to_val = splitting.draw(hashes, first_document) < splitting.options.val_fraction
        elif splitting.listing.validation:
            to_val = is_given[documents["file"]]
        else:
            return SplitPage(page.number, documents, {"train": np.ones(len(documents), np.bool_)})
        return SplitPage(page.number, documents, {"train": ~to_val, "val": to_val})

    return workers.map(divide, _pages(selection))


def advise_fraction(selection: Selection, tokens: dict[str, int], splitting: Splitting) -> list[str]:
    """A warning if a split, of so many tokens, cannot fill one window."""

    def drawn() -> Iterator[tuple[Draws, NDArray[Any]]]:
        for page, first_document in _pages(selection):
            documents, hashes = selection.documents(page)
            yield splitting.draw(hashes, first_document), documents["length"]

    return splitting.advise(tokens.get("val", 0), sum(tokens.values()), drawn())


def _pages(selection: Selection) -> list[tuple[SourcePage, int]]:
    """The pages that hold documents, each with the number of documents before it."""
    pages = selection.records.pages
    counts = list(map(selection.count, pages))
    return [
        (page, end - count)
        for page, count, end in zip(pages, counts, accumulate(counts), strict=True)
        if count
    ]
