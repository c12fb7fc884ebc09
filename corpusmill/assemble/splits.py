"""Which split a document goes to, and whether validation then has enough.

Each document gets a draw in [0, 1), and goes to validation if that is below the fraction.
Under `--split given`, a source that has validation files of its own draws nothing.
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill.errors import Diagnostic
from corpusmill.settings.model import LayoutOptions, SplitOptions
from corpusmill.sources.types import Listing
from corpusmill.store.checksums import splitmix64
from corpusmill.store.parts import Rows
from corpusmill.text import storable

FRACTIONS = np.array([0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5])
_WINDOW = 2048  # A usual training window, for streams.

Draws = NDArray[np.float64]


def split_hashes(rows: Rows) -> NDArray[np.uint64]:
    """What decides each record's split: its text, or a conversation's first user message."""
    return rows["question_hash" if "question_hash" in rows else "hash"]


@dataclass(frozen=True)
class Splitting:
    """How one source is split."""

    listing: Listing
    options: SplitOptions
    layout: LayoutOptions

    @property
    def is_drawn(self) -> bool:
        return bool(self.options.val_fraction) and not self.listing.validation

    @property
    def window(self) -> int:
        """The tokens that a split needs for one window and its targets."""
        return (self.layout.seq_len or _WINDOW) + 1

    def are_given(self, paths: Sequence[str]) -> NDArray[np.bool_]:
        """Which of these files are the source's own validation split."""
        given = set(map(storable, self.listing.validation))
        return np.array([storable(path) in given for path in paths], np.bool_)

    def holds_out(self, rows: Rows, is_given: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Which of these records would go to validation. Under the random split, that is not known yet."""
        if self.listing.validation:
            return np.asarray(is_given[rows["file"]])
        return self.draw(split_hashes(rows), 0) < self.options.val_fraction

    def draw(self, hashes: NDArray[np.uint64], first_document: int) -> Draws:
        """The draws of consecutive kept documents.

        Under the hash split they depend on content alone, so duplicates of a document land in the same split
        and new files never move old documents across.
        """
        if self.options.split != "random":
            return (splitmix64(hashes, self.layout.seed) >> np.uint64(11)) * 2.0**-53
        generator = np.random.Generator(np.random.PCG64(self.layout.seed).advance(first_document))
        return generator.random(len(hashes))

    def advise(self, val_tokens: int, total: int, drawn: Iterable[tuple[Draws, NDArray[Any]]]) -> list[str]:
        """A warning if a split cannot fill one window, with a fraction at which both can.

        `drawn` has the draws and lengths of all documents. It is read only if there is a warning.
        """
        is_wanted = self.is_drawn or self.listing.validation
        if not is_wanted or not total or self.window <= val_tokens < total:
            return []
        cause = (
            "every document went to validation"
            if val_tokens == total
            else f"validation has {val_tokens:,} tokens, too few for one window of {self.window - 1:,}"
        )
        if not self.is_drawn:
            return [
                Diagnostic("small_split", f"{cause}. --split hash draws it from the training files instead.")
            ]
        by_fraction = np.zeros(len(FRACTIONS) + 1)  # The validation tokens that each would give.
        for draws, lengths in drawn:
            steps = FRACTIONS.searchsorted(draws, side="right")
            by_fraction += np.bincount(steps, lengths, len(by_fraction)).cumsum()
        works = FRACTIONS[(by_fraction[:-1] >= self.window) & (total - by_fraction[:-1] >= self.window)]
        return [Diagnostic("small_split", f"{cause}. {self.way_out(works, 'gives enough')}")]

    def way_out(self, works: NDArray[np.float64], promise: str) -> str:
        """Names the least of the fractions that work, as a flag and as a key for this source alone."""
        name, fraction = storable(self.listing.source.name), works[0] if len(works) else 0
        key = name if re.fullmatch(r"[\w-]+", name, re.ASCII) else json.dumps(name, ensure_ascii=False)
        advice = f"--val-fraction {fraction:g} {promise}."
        if not fraction:
            advice = "The source is too small to split: pass --val-fraction 0."
        return f"{advice} For this source alone, set val_fraction = {fraction:g} under [sources.{key}]."
