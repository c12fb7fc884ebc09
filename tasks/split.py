"""Split: send whole documents to training or validation. The rule is in `packing.sides`."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from numpy.typing import NDArray

from corpusmill.packing.segments import Sides
from corpusmill.packing.sides import Draws, Splitting
from corpusmill.store.records import SourcePage
from corpusmill.tasks.select import Selection
from corpusmill.workers.threads import Workers


def split(selection: Selection, splitting: Splitting, workers: Workers) -> Iterator[Sides]:
    """The documents of each side, a page at a time."""
    is_given = splitting.are_given([file.path for file in selection.records.inputs])

    def divide(numbered: tuple[SourcePage, int]) -> Sides:
        page, first_document = numbered
        documents = selection.documents(page)
        if splitting.is_drawn:
            to_val = (
                splitting.draw(selection.split_hashes(page, documents), first_document)
                < splitting.options.val_fraction
            )
        elif splitting.listing.validation:
            to_val = is_given[documents["file"]]
        else:
            return {"train": documents}
        return {"train": documents.compress(~to_val), "val": documents.compress(to_val)}

    return workers.map(divide, _pages(selection))


def advise_fraction(selection: Selection, tokens: dict[str, int], splitting: Splitting) -> list[str]:
    """A warning if a side, of so many tokens, cannot fill one window."""

    def drawn() -> Iterator[tuple[Draws, NDArray[Any]]]:
        for page, first_document in _pages(selection):
            documents = selection.documents(page)
            yield splitting.draw(selection.split_hashes(page, documents), first_document), documents["length"]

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
