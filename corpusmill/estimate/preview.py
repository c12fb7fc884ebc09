"""What a sample shows of how the tokenizer suits a source: some documents, their lengths, and what is unknown."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from corpusmill.encoders.base import Encoded, Encoder, Ids
from corpusmill.store.parts import Rows
from corpusmill.text import storable

_EXAMPLES = 3
_TOKENS, _CHARACTERS = 100, 60  # Of a document's opening, at most.
PERCENTILES = (10, 50, 90, 99)


class SampleDocument(BaseModel, frozen=True):
    file: str
    tokens: int  # Of the whole document, before truncation, BOS and EOS.
    opening: list[str]  # The text of its first tokens. Of those that share a character, the last has it.


class Opening(NamedTuple):
    """A document that may be shown. Those with the lowest hashes are, so every tokenizer shows the same."""

    text_hash: int
    span: int
    tokens: int
    ids: Ids


def openings(rows: Rows, kept: NDArray[np.bool_], encoded: Encoded) -> list[Opening]:
    """Those of a batch's kept documents that may be shown."""
    (ids, offsets), numbers = encoded, np.flatnonzero(kept)
    lowest = numbers[np.unique(rows["hash"][numbers], return_index=True)[1][:_EXAMPLES]]
    return [
        Opening(text_hash, span, length, ids[offsets[at] : offsets[at + 1]][:_TOKENS].copy())
        for at, (text_hash, span, length) in zip(
            lowest, rows[lowest][["hash", "file", "length"]].tolist(), strict=True
        )
    ]


def sample_documents(found: Iterable[Opening], paths: list[str], encoder: Encoder) -> list[SampleDocument]:
    distinct = {opening.text_hash: opening for opening in found}
    return [
        SampleDocument(file=paths[span], tokens=tokens, opening=list(_token_texts(ids, encoder)))
        for _, span, tokens, ids in sorted(distinct.values())[:_EXAMPLES]
    ]


def _token_texts(ids: Ids, encoder: Encoder) -> Iterator[str]:
    """A token's text depends on its neighbours, so it is taken to be what it adds to the text before it."""
    text, start = encoder.decode(ids), 0
    for count in range(1, len(ids) + 1):
        shared = os.path.commonprefix([encoder.decode(ids[:count]), text])  # noqa: RUF071 - they are texts
        yield storable(shared[start:])
        if (start := max(start, len(shared))) >= _CHARACTERS:
            return


def length_percentiles(lengths: NDArray[Any], weights: NDArray[np.float64]) -> dict[str, int]:
    found = np.percentile(lengths, PERCENTILES, weights=weights, method="inverted_cdf")
    return {f"p{percent}": int(length) for percent, length in zip(PERCENTILES, found, strict=True)}
