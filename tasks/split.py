"""Split: send whole documents to training or validation.

Each document gets a draw in [0, 1), and goes to validation if that is below the fraction.
"""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from corpusmill.packing.order import scramble
from corpusmill.packing.segments import Segments, Sides
from corpusmill.settings.model import LayoutOptions
from corpusmill.store.records import SourcePage
from corpusmill.tasks.select import Selection
from corpusmill.workers.threads import Workers

_FRACTIONS = np.array([0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5])
_WINDOW = 2048  # A usual training window, for streams.


def split(selection: Selection, layout: LayoutOptions, workers: Workers) -> Iterator[Sides]:
    """The documents of each side, a page at a time."""

    def divide(page: tuple[SourcePage, int]) -> Sides:
        documents, draws = _draw_page(selection, *page, layout)
        if not layout.val_fraction:
            return {"train": documents}
        to_val = draws < layout.val_fraction
        return {"train": documents.compress(~to_val), "val": documents.compress(to_val)}

    return workers.map(divide, _pages(selection))


def _pages(selection: Selection) -> list[tuple[SourcePage, int]]:
    """The pages that hold documents, each with the number of documents before it."""
    pages = selection.records.pages
    counts = list(map(selection.count, pages))
    return [
        (page, end - count)
        for page, count, end in zip(pages, counts, accumulate(counts), strict=True)
        if count
    ]


def _draw_page(
    selection: Selection, page: SourcePage, first_document: int, layout: LayoutOptions
) -> tuple[Segments, NDArray[np.float64]]:
    documents = selection.documents(page)
    return documents, draw(documents["hash"], first_document, layout)


def draw(hashes: NDArray[np.uint64], first_document: int, layout: LayoutOptions) -> NDArray[np.float64]:
    """The draws of consecutive kept documents.

    Under the hash split they depend on content alone, so copies of a document land on the same side
    and new files never move old documents across.
    """
    if layout.split == "hash":
        return (scramble(hashes, layout.seed) >> np.uint64(11)) * 2.0**-53
    return np.random.Generator(np.random.PCG64(layout.seed).advance(first_document)).random(len(hashes))


def advise_fraction(selection: Selection, tokens: dict[str, int], layout: LayoutOptions) -> list[str]:
    """A warning if a side, of so many tokens, cannot fill one window; with a fraction at which both can."""
    window, val_tokens, total = (layout.seq_len or _WINDOW) + 1, tokens.get("val", 0), sum(tokens.values())
    if not layout.val_fraction or not total or window <= val_tokens < total:
        return []
    by_fraction = np.zeros(len(_FRACTIONS) + 1)  # The validation tokens that each would give.
    for page in _pages(selection):
        documents, draws = _draw_page(selection, *page, layout)
        steps = _FRACTIONS.searchsorted(draws, side="right")
        by_fraction += np.bincount(steps, documents["length"], len(by_fraction)).cumsum()
    works = _FRACTIONS[(by_fraction[:-1] >= window) & (total - by_fraction[:-1] >= window)]
    cause = (
        "every document went to validation"
        if val_tokens == total
        else f"validation has {val_tokens:,} tokens, too few for one window of {window - 1:,}"
    )
    if len(works):
        return [f"{cause}. --val-fraction {works[0]:g} gives enough."]
    return [f"{cause}. The source is too small to split: pass --val-fraction 0."]
