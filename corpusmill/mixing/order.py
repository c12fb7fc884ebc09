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

from corpusmill.arrow import bounds_of
from corpusmill.native.jit import kernel
from corpusmill.packing.order import best_fit_pieces, count_cut, last_padding
from corpusmill.packing.segments import Numbers
from corpusmill.settings.model import Pack
from corpusmill.store.tables import PADDING

Narrow = NDArray[np.signedinteger[Any]]  # Of 32 bits, where its values allow.


class Drawn(NamedTuple):
    """Documents, in order."""

    documents: Narrow
    lengths: Narrow  # After any cut.
    is_cut: NDArray[np.bool_]  # Its last token is to be replaced by EOS.


class MixOrder(NamedTuple):
    """The segments of one token file of a mix."""

    segments: Drawn
    numbers: Narrow  # Of each one's document in the new file, or PADDING.
    skipped: Narrow | None  # Under best fit, the tokens of its document that come before it.
    documents_cut: int  # Those that lie in more than one block.


def draw(bounds: Numbers, tokens: int, *, source: str, seed: int, after: int, delimiters: int) -> Drawn:
    """Exactly so many tokens of a source's stream, past its first `after` documents."""
    count, whole, left = len(bounds) - 1, _narrow(np.diff(bounds)), tokens
    epochs = [_count_up(0)]
    while left > 0:
        (epoch, first), order = divmod(after, count), _count_up(count)
        key = np.uint64(xxhash.xxh64_intdigest(f"{seed} {epoch} {source}".encode()))
        stop, left = _shuffle_until(order, key, whole, first, left)
        epochs.append(order[first:stop])
        after += stop - first
    documents = np.concatenate(epochs)
    lengths, is_cut = whole[documents], np.zeros(len(documents), np.bool_)
    if left:
        lengths[-1] += left
        is_cut[-1] = True
        if lengths[-1] < delimiters:  # One token cannot hold BOS and EOS, so the document before gives one.
            lengths[-2:] += (-1, 1)
            is_cut[-2] = True
    return Drawn(documents, lengths, is_cut)


@kernel
def _shuffle_until(order: Narrow, key: np.uint64, lengths: Narrow, first: int, left: int) -> tuple[int, int]:
    """Fisher and Yates's shuffle, until the documents from `first` on hold the tokens that are left.

    Returns where it stopped, and what is left then. The random numbers are SplitMix64's. `--mix-after`
    rests on this order, so it can never change.
    """
    for at in range(len(order)):
        z = key + np.uint64(at) * np.uint64(0x9E3779B97F4A7C15)
        z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        other = at + np.int64((z ^ (z >> np.uint64(31))) % np.uint64(len(order) - at))
        order[at], order[other] = order[other], order[at]
        if at >= first:
            left -= lengths[order[at]]
            if left <= 0:
                return at + 1, left
    return len(order), left


def draw_whole(
    bounds: Numbers, tokens: int, *, source: str, seed: int, after: int, longest: int | None
) -> tuple[Drawn, int]:
    """As `draw` for conversations, which are never cut: at most so many tokens.

    Those over `longest` are passed over. Also gives how many documents of the stream are now behind.
    """
    lengths = np.diff(bounds)
    usable = bounds_of(lengths * (lengths <= (longest or lengths)))
    drawn = draw(usable, tokens, source=source, seed=seed, after=after, delimiters=0)
    return _only(drawn, ~drawn.is_cut & (drawn.lengths > 0)), int(np.count_nonzero(~drawn.is_cut))


def take_all(bounds: Numbers, longest: int | None = None) -> Drawn:
    count = len(bounds) - 1
    drawn = Drawn(_count_up(count), _narrow(np.diff(bounds)), np.zeros(count, np.bool_))
    return _only(drawn, drawn.lengths <= longest) if longest else drawn


def _only(drawn: Drawn, chosen: NDArray[np.bool_]) -> Drawn:
    return Drawn(drawn.documents[chosen], drawn.lengths[chosen], drawn.is_cut[chosen])


def join(drawn: list[Drawn], first_documents: Numbers, shares: Sequence[float] | None) -> Drawn:
    """All sources' documents, numbered through: interleaved by these shares, or else source by source.

    Empties `drawn`, so that no more than one column is held twice.
    """
    bounds = bounds_of(np.array([len(its.documents) for its in drawn], np.int64))
    columns = [np.concatenate(column) for column in zip(*drawn, strict=True)]
    drawn.clear()
    columns[0] = columns[0].astype(_type_for(int(first_documents[-1])), copy=False)
    for source, first in enumerate(first_documents[:-1].tolist()):
        columns[0][bounds[source] : bounds[source + 1]] += first
    if shares is not None:
        order = _interleaved(columns[1], bounds, np.array(shares))
        for at in range(len(columns)):
            columns[at] = columns[at][order]
    return Drawn(*columns)


def _interleaved(lengths: Narrow, bounds: Numbers, shares: NDArray[np.float64]) -> Narrow:
    """The order in which the documents fall due. Those of each source lie between two of the bounds."""
    leaves = 1 << (len(shares) - 1).bit_length()
    due, has_documents = np.full(leaves, np.inf), np.flatnonzero(np.diff(bounds))
    due[has_documents] = 1 / shares[has_documents]
    earliest = np.arange(-leaves, leaves)
    for node in range(leaves - 1, 0, -1):
        earliest[node] = min(earliest[2 * node : 2 * node + 2], key=lambda source: due[source])
    order, given = np.empty(len(lengths), _type_for(len(lengths))), np.zeros(len(shares), np.int64)
    _merge(lengths, bounds[:-1].copy(), bounds[1:].copy(), shares, given, due, earliest, order)
    return order


@kernel
def _merge(
    lengths: Narrow,
    upcoming: Numbers,
    stops: Numbers,
    shares: NDArray[np.float64],
    given: Numbers,
    due: NDArray[np.float64],
    earliest: Numbers,
    order: Narrow,
) -> None:
    """`earliest` is a tournament tree of the sources: node n has the winner of nodes 2n and 2n + 1."""
    for at in range(len(order)):
        source = earliest[1]
        order[at] = upcoming[source]
        given[source] += lengths[upcoming[source]]
        upcoming[source] += 1
        due[source] = (given[source] + 1) / shares[source] if upcoming[source] < stops[source] else np.inf
        node = (len(due) + source) >> 1
        while node:
            left, right = earliest[2 * node], earliest[2 * node + 1]
            earliest[node] = right if due[right] < due[left] else left
            node >>= 1


def lay_out(drawn: Drawn, pack: Pack, seq_len: int | None, seed: int | None) -> MixOrder:
    """Best fit needs the seed: left in order, its blocks of short documents would come first."""
    if pack == "best-fit" and seq_len:
        pieces = best_fit_pieces(drawn.lengths.astype(np.int64), seq_len, seed)
        is_last = pieces.skipped + pieces.length == drawn.lengths[pieces.arrival]
        is_cut = drawn.is_cut[pieces.arrival] & is_last
        segments = Drawn(drawn.documents[pieces.arrival], _narrow(pieces.length), is_cut)
        too_long = int(np.count_nonzero(drawn.lengths > seq_len))
        return MixOrder(segments, _narrow(pieces.doc), _narrow(pieces.skipped), too_long)
    numbers, cut = _count_up(len(drawn.lengths)), count_cut(drawn.lengths, 0, seq_len)
    for length in last_padding(int(drawn.lengths.sum()), seq_len)["length"]:
        columns = zip((numbers, *drawn), (PADDING, 0, length, False), strict=True)
        numbers, *padded = (np.append(column, column.dtype.type(value)) for column, value in columns)
        drawn = Drawn(*padded)
    return MixOrder(drawn, numbers, None, cut)


def _type_for(highest: int) -> type[np.signedinteger[Any]]:
    return np.int32 if highest < 2**31 else np.int64


def _narrow(numbers: Numbers) -> Narrow:
    return numbers.astype(_type_for(int(numbers.max(initial=0))))


def _count_up(count: int) -> Narrow:
    return np.arange(count, dtype=_type_for(count))
