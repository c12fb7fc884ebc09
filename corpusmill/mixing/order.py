"""Which documents a mix draws, and where each goes.

Each source is an endless stream: its documents in a seeded order, then again in another, and so on.
A document is due at the budget whose share would first hold one of its tokens, and documents are written
as they fall due. Neither depends on the budget, which is why a larger mix continues a smaller one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from corpusmill.packing.order import best_fit_pieces, count_cut, last_padding, scramble
from corpusmill.packing.segments import Numbers, bounds_of
from corpusmill.settings.model import Pack
from corpusmill.store.tables import PADDING


class Drawn(NamedTuple):
    """Documents in order. All arrays but `starts` are as narrow as their values allow."""

    documents: NDArray[Any]
    starts: Numbers
    lengths: NDArray[Any]  # After any cut.
    is_cut: NDArray[np.bool_]  # Its last token is to be replaced by EOS.


class Layout(NamedTuple):
    """The segments of one token file of a mix."""

    segments: Drawn
    numbers: NDArray[Any]  # Of each one's document in the new file, or PADDING.
    documents_cut: int  # Those that lie in more than one block.


def epoch_order(count: int, source: str, seed: int, epoch: int) -> Numbers:
    """A permutation. `--mix-after` rests on it, so it can never change.

    Each number rides in the low bits of its random key, since sorting is several times faster than argsort.
    """
    numbers, low_bits = np.arange(count, dtype=np.uint64), np.uint64((1 << count.bit_length()) - 1)
    keys = scramble(numbers, xxhash.xxh64_intdigest(f"{seed} {epoch} {source}".encode()))
    keys &= ~low_bits
    keys |= numbers
    keys.sort()
    keys &= low_bits
    return keys.view(np.int64)


def draw(bounds: Numbers, tokens: int, *, source: str, seed: int, after: int, delimiters: int) -> Drawn:
    """Exactly so many tokens of a source's stream, past its first `after` documents."""
    count, left, epochs = len(bounds) - 1, tokens, [np.empty(0, np.int32)]
    whole, cut = _narrow(np.diff(bounds)), [np.empty(0, np.int32)]
    while left > 0:
        epoch, skip = divmod(after, count)
        order = epoch_order(count, source, seed, epoch)[skip:]
        lengths = whole[order]
        ends = bounds_of(lengths)
        taken = min(int(ends.searchsorted(left)), len(order))
        epochs.append(_narrow(order[:taken]))
        cut.append(lengths[:taken])
        left, after = left - int(ends[taken]), after + taken
    documents, lengths = np.concatenate(epochs), np.concatenate(cut)
    is_cut = np.zeros(len(lengths), np.bool_)
    if left:
        lengths[-1] += left
        is_cut[-1] = True
        if lengths[-1] < delimiters:  # One token cannot hold BOS and EOS, so the document before gives one.
            lengths[-2:] += (-1, 1)
            is_cut[-2] = True
    return Drawn(documents, bounds[documents], lengths, is_cut)


def take_all(bounds: Numbers) -> Drawn:
    count = len(bounds) - 1
    return Drawn(_narrow(np.arange(count)), bounds[:-1], _narrow(np.diff(bounds)), np.zeros(count, np.bool_))


def interleave(lengths: Sequence[NDArray[Any]], shares: Sequence[float]) -> Numbers:
    """The order in which the documents of all sources, numbered through, fall due."""
    due = np.concatenate(
        [(bounds_of(its)[:-1] + 1) / share for its, share in zip(lengths, shares, strict=True)]
    )
    return np.argsort(due, kind="stable")


def join(
    drawn: list[Drawn], first_documents: Numbers, first_positions: Numbers, order: Numbers | slice
) -> Drawn:
    """All sources' documents in this order, numbered through. Empties `drawn`, to hold one column twice at most."""
    columns = [list(column) for column in zip(*drawn, strict=True)]
    drawn.clear()
    for at in range(len(columns[0])):
        columns[0][at] = _narrow(columns[0][at] + first_documents[at])
        columns[1][at] = columns[1][at] + first_positions[at]
    return Drawn(*(np.concatenate(columns.pop(0))[order] for _ in Drawn._fields))


def lay_out(drawn: Drawn, pack: Pack, seq_len: int | None, seed: int | None) -> Layout:
    """Best fit needs the seed: left in order, its blocks of short documents would come first."""
    if pack == "best-fit" and seq_len:
        pieces = best_fit_pieces(drawn.lengths.astype(np.int64), seq_len, seed)
        documents, starts, whole, is_cut = (column[pieces.arrival] for column in drawn)
        is_cut &= pieces.skipped + pieces.length == whole
        segments = Drawn(documents, starts + pieces.skipped, _narrow(pieces.length), is_cut)
        return Layout(segments, _narrow(pieces.doc), int(np.count_nonzero(drawn.lengths > seq_len)))
    numbers, cut = _narrow(np.arange(len(drawn.lengths))), count_cut(drawn.lengths, 0, seq_len)
    for length in last_padding(int(drawn.lengths.sum()), seq_len)["length"]:
        columns = zip((numbers, *drawn), (PADDING, 0, 0, length, False), strict=True)
        numbers, *padded = (np.append(column, column.dtype.type(value)) for column, value in columns)
        drawn = Drawn(*padded)
    return Layout(drawn, numbers, cut)


def _narrow(numbers: NDArray[Any]) -> NDArray[Any]:
    return numbers.astype(np.int32 if numbers.max(initial=0) < 2**31 else np.int64)
