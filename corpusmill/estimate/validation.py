"""How large a source's validation would be, and which fraction would give it enough."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill.assemble.splits import FRACTIONS, Splitting


class Documents(NamedTuple):
    """The kept documents of a sample, in reading order."""

    hashes: NDArray[np.uint64]
    is_given: NDArray[np.bool_]  # It lies in the source's own validation split.
    lengths: NDArray[np.int64]  # As written: after truncation, and with BOS and EOS.
    # What each stands for in the whole source.
    documents: NDArray[np.float64]
    tokens: NDArray[np.float64]


class Validation(NamedTuple):
    documents: int
    tokens: int
    warnings: list[str]
    is_in_doubt: bool = False  # Only the whole source can tell whether it is enough.


def estimate_validation(sample: Documents, splitting: Splitting, *, exact: bool) -> Validation:
    """An exact sample is split as the run would split it. Otherwise the draws are not known, only their odds."""
    draws, fraction = splitting.draw(sample.hashes, 0), splitting.options.val_fraction
    shares = sample.is_given.astype(np.float64)
    if splitting.is_drawn:
        shares[:] = draws < fraction if exact else fraction
    documents, tokens = round(float(shares @ sample.documents)), round(float(shares @ sample.tokens))
    if splitting.is_drawn and not exact:
        doubts = _advise_by_odds(sample, splitting)
        return Validation(documents, tokens if documents else 0, doubts, is_in_doubt=bool(doubts))
    warnings = splitting.advise(tokens, round(sample.tokens.sum()), [(draws, sample.lengths)])
    return Validation(documents, tokens, warnings)


def _advise_by_odds(sample: Documents, splitting: Splitting) -> list[str]:
    """The number of documents that are drawn is about Poisson. If `needed` fill a window, then a mean of
    `needed + 3 * sqrt(needed) + 1` falls short of that less than once in a hundred."""
    # A document longer than a window fills just the one.
    typical = np.average(sample.lengths.clip(max=splitting.window), weights=sample.documents)
    needed, count = np.ceil(splitting.window / typical), sample.documents.sum()
    safe = (needed + 3 * np.sqrt(needed) + 1) / count
    if splitting.options.val_fraction >= safe:
        return []
    cause = f"validation may get too few tokens for one window of {splitting.window - 1:,}."
    if not len(works := FRACTIONS[safe <= FRACTIONS]):
        return [f"{cause} A sample of so few documents cannot tell which fraction works, but the run will."]
    return [f"{cause} {splitting.way_out(works, 'very likely gives enough')}"]
