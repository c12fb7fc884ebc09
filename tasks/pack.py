"""Pack: put each split's documents in their final order, and into blocks if there are to be any."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from corpusmill.assemble.order import Order, shuffled
from corpusmill.assemble.packing import end_to_end, lay_out
from corpusmill.assemble.parts import DOCUMENT, Parts
from corpusmill.assemble.write import Batch, Reordered
from corpusmill.settings.model import Packing
from corpusmill.tasks.split import SplitPage


def pack(
    pages: Iterator[SplitPage], parts: Parts, packing: Packing, shuffle_seed: int | None
) -> Iterator[Batch] | Reordered:
    if shuffle_seed is not None or packing.pack == "best-fit":
        return _in_new_order(pages, parts, packing, shuffle_seed)
    return _in_reading_order(pages, parts, packing.seq_len)


def _in_reading_order(pages: Iterator[SplitPage], parts: Parts, seq_len: int | None) -> Iterator[Batch]:
    """Page by page, so that nothing is held for all documents."""
    tokens = Counter[str]()
    for documents, splits in pages:
        layouts = {}
        for split, is_member in splits.items():
            order = Order.of(np.flatnonzero(is_member), documents["length"])
            layouts[split] = end_to_end(order, tokens[split], seq_len)
            tokens[split] += int(order.lengths.sum())
        yield Batch.of(replace(parts, documents=documents), layouts)


def _in_new_order(pages: Iterator[SplitPage], parts: Parts, packing: Packing, seed: int | None) -> Reordered:
    rows, members = bytearray(), defaultdict[str, bytearray](bytearray)  # These grow in place, unlike arrays.
    for page in pages:
        rows += page.documents.view(np.uint8).data
        for split, is_member in page.splits.items():
            members[split] += is_member.data
    documents, layouts = np.frombuffer(rows, DOCUMENT), {}
    for split in list(members):
        order = Order.of(np.flatnonzero(np.frombuffer(members.pop(split), np.bool_)), documents["length"])
        if seed is not None and packing.pack != "best-fit":  # Best fit shuffles for itself.
            order = order.take(shuffled(len(order.documents), seed))
        layouts[split] = lay_out(order, packing, seed)
    return Reordered(replace(parts, documents=documents), layouts)
