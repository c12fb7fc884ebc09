"""Pack: put each split's documents in their final order, and into blocks if there are to be any."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from corpusmill.assemble.order import Order, downcast, shuffled
from corpusmill.assemble.packing import end_to_end, lay_out
from corpusmill.assemble.parts import Parts
from corpusmill.assemble.write import Batch, Reordered
from corpusmill.process import return_freed_memory
from corpusmill.settings.model import Packing
from corpusmill.tasks.split import SplitPage
from corpusmill.workers.threads import Workers


def pack(
    pages: Iterator[SplitPage], parts: Parts, packing: Packing, shuffle_seed: int | None, workers: Workers
) -> Iterator[Batch] | Reordered:
    if shuffle_seed is not None or packing.pack == "best-fit":
        return _in_new_order(pages, parts, packing, shuffle_seed)
    return _in_reading_order(pages, parts, packing.seq_len, workers)


def _in_reading_order(
    pages: Iterator[SplitPage], parts: Parts, seq_len: int | None, workers: Workers
) -> Iterator[Batch]:
    """Page by page, so that nothing is held for all documents."""

    def placed() -> Iterator[tuple[SplitPage, Counter[str]]]:
        """Each page, with the tokens that come before it in each split."""
        tokens = Counter[str]()
        for page in pages:
            yield page, tokens.copy()
            for split, is_member in page.splits.items():
                tokens[split] += int(page.documents["length"].sum(where=is_member))

    def batch(page_and_positions: tuple[SplitPage, Counter[str]]) -> Batch:
        (number, documents, splits), positions = page_and_positions
        layouts = {}
        for split, is_member in splits.items():
            order = Order.of(np.flatnonzero(is_member), documents["length"])
            layouts[split] = end_to_end(order, positions[split], seq_len)
        return Batch.of(parts.of_page(number, documents), layouts)

    return workers.map(batch, placed())


def _in_new_order(pages: Iterator[SplitPage], parts: Parts, packing: Packing, seed: int | None) -> Reordered:
    pieces = defaultdict[str, list[Order]](list)
    for number, documents, splits in pages:
        for split, is_member in splits.items():
            order = Order.of(np.flatnonzero(is_member), documents["length"])
            numbers = downcast(order.documents + parts.first_documents[number : number + 1])
            pieces[split].append(order._replace(documents=numbers))
    layouts = {}
    for split in list(pieces):
        order = Order(*map(np.concatenate, zip(*pieces.pop(split), strict=True)))
        return_freed_memory()
        if seed is not None and packing.pack != "best-fit":  # Best fit shuffles for itself.
            order = order.take(shuffled(len(order.documents), seed))
        layouts[split] = lay_out(order, packing, seed)
    return Reordered(parts, layouts)
