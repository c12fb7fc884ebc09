"""Pack: put each side's documents in their final order, and into blocks if there are to be any."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from corpusmill.packing.order import count_cut, in_best_fit_blocks, in_shuffled_order, last_padding
from corpusmill.packing.segments import SEGMENT, Sides, Stretch
from corpusmill.settings.model import Packing


class Packed(NamedTuple):
    """In reading order, each list of stretches comes from one page, or is padding. Otherwise there is one list."""

    stretches: Iterator[list[Stretch]]
    in_reading_order: bool


def pack(pages: Iterator[Sides], packing: Packing, shuffle_seed: int | None) -> Packed:
    if shuffle_seed is not None or packing.pack == "best-fit":
        return Packed(_in_new_order(pages, packing, shuffle_seed), in_reading_order=False)
    return Packed(_in_reading_order(pages, packing.seq_len), in_reading_order=True)


def _in_reading_order(pages: Iterator[Sides], seq_len: int | None) -> Iterator[list[Stretch]]:
    """Page by page, so that nothing is held for all documents."""
    documents, tokens = Counter[str](), Counter[str]()
    for sides in pages:
        stretches = []
        for side, segments in sides.items():
            if len(segments):
                segments["doc"] = documents[side] + np.arange(len(segments))
                stretches.append(
                    Stretch(side, segments, count_cut(segments["length"], tokens[side], seq_len))
                )
                documents[side] += len(segments)
                tokens[side] += int(segments["length"].sum())
        yield stretches
    for side, count in tokens.items():
        if len(padding := last_padding(count, seq_len)):
            yield [Stretch(side, padding)]


def _in_new_order(pages: Iterator[Sides], packing: Packing, seed: int | None) -> Iterator[list[Stretch]]:
    """A whole side at a time."""
    gathered = defaultdict[str, bytearray](bytearray)  # These grow in place, unlike arrays.
    for sides in pages:
        for side, segments in sides.items():
            gathered[side] += segments.view(np.uint8).data
    yield [_lay_out(side, gathered.pop(side), packing, seed) for side in list(gathered)]


def _lay_out(side: str, gathered: bytearray, packing: Packing, seed: int | None) -> Stretch:
    documents, seq_len = np.frombuffer(gathered, SEGMENT), packing.seq_len
    if packing.pack == "best-fit" and seq_len:
        cut = int(np.count_nonzero(documents["length"] > seq_len))
        return Stretch(side, in_best_fit_blocks(documents, seq_len, seed), cut)
    segments = in_shuffled_order(documents, seq_len, seed or 0)
    return Stretch(side, segments, count_cut(segments["length"][: len(documents)], 0, seq_len))
