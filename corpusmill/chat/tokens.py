"""Rendered conversations -> ids and a mask, as arithmetic on the byte positions of a whole batch.

As in transformers, the text is split at its special tokens, and each piece between them is encoded alone.
An answer can begin inside a piece. Encoders give no offsets, so the piece's text up to there is encoded
too: the tokens that both encodings share lie before the answer, and the tokens' widths decide the few others.
"""

import re
from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.arrow import Bytes, Positions, binary_array, bounds_of
from corpusmill.chat.turns import Stretches
from corpusmill.encoders.base import Encoded, Encoder, Ids, SpecialTokens
from corpusmill.native.slices import gathered

Encode = Callable[[Encoder, pa.Array], Encoded]  # The caller chooses the engine, and may check it.
# A lone surrogate, which keeps the text around it from being taken for a special token, and is then removed.
BREAK = "\ud802"
_BREAK = BREAK.encode(errors="surrogatepass")
_SPACE = r"[^\S\x1c-\x1f]*"  # White space as the tokenizers library has it.


class Masked(NamedTuple):
    """Conversation `i` is `ids[offsets[i]:offsets[i + 1]]`, and likewise in the mask."""

    ids: Ids
    mask: Bytes
    offsets: Positions


class _Specials(NamedTuple):
    ids: Positions
    starts: Positions  # With the white space that they swallow.
    spelled_at: Positions
    stops: Positions


class _Runs(NamedTuple):
    """Rows of ids that lie in any order."""

    ids: Ids
    starts: Positions
    lengths: Positions


class Tokens:
    def __init__(self, encoder: Encoder, specials: SpecialTokens) -> None:
        self._opening, self._continuing, self._dtype = encoder, specials.continuation, encoder.info.dtype
        # It matches the longest special token at a place.
        self.pattern = "|".join(map(re.escape, sorted(specials.by_text, key=len, reverse=True))) or "(?!)"
        self._pattern = re.compile(f"({self.pattern})".encode())
        self._ids = {text.encode(): token.id for text, token in specials.by_text.items()}
        self._stripping = {t.id: t for t in specials.by_text.values() if t.lstrip or t.rstrip}
        self._widths: dict[int, int] = {}

    def encode(self, conversations: Sequence[Stretches], encode: Encode) -> Masked:
        counts = np.fromiter(map(len, conversations), np.int64, len(conversations))
        firsts = bounds_of(counts)  # Each conversation's first stretch.
        text, cuts, specials = self._lay_out(conversations, firsts)
        edges = np.sort(np.concatenate([cuts[firsts], specials.starts, specials.stops]), kind="stable")
        edges = edges[np.diff(edges, prepend=-1) > 0]  # `np.unique` hashes, which is ten times slower.
        special_pieces = edges.searchsorted(specials.starts)
        opens = np.zeros(len(edges), np.bool_)
        opens[edges.searchsorted(cuts[firsts])] = True

        sizes = np.diff(edges)
        sizes[special_pieces] = 0
        pieces = self._encode_ranges(text, edges[:-1], sizes, opens[:-1], encode)
        pieces.starts[special_pieces] = len(pieces.ids) + np.arange(len(special_pieces))
        pieces.lengths[special_pieces] = 1
        ids = np.concatenate([pieces.ids, specials.ids.astype(self._dtype)])
        ids, piece_starts = gathered(ids, pieces.starts, pieces.lengths), bounds_of(pieces.lengths)

        # From the byte at which each stretch begins to its first token.
        is_trained = (np.arange(firsts[-1]) - np.repeat(firsts[:-1], counts)) % 2 == 1
        piece = edges.searchsorted(cuts, "right") - 1
        tokens, spelled_at = piece_starts[piece], np.full(len(edges), -1)
        spelled_at[special_pieces] = specials.spelled_at
        in_special = spelled_at[piece] >= 0
        tokens += in_special & (cuts > spelled_at[piece])
        inside = np.flatnonzero(~in_special & (cuts > edges[piece]))
        piece = piece[inside]
        before = self._encode_ranges(text, edges[piece], cuts[inside] - edges[piece], opens[piece], encode)
        whole = _Runs(ids, piece_starts[piece], pieces.lengths[piece])
        tokens[inside] += self._count_before(whole, before, is_trained[inside])
        tokens = np.maximum.accumulate(tokens)
        return Masked(ids, np.repeat(is_trained.view(np.uint8), np.diff(tokens)), tokens[firsts])

    def _lay_out(
        self, conversations: Sequence[Stretches], firsts: Positions
    ) -> tuple[Bytes, Positions, _Specials]:
        """The text without its breaks, where each stretch begins in it, and its special tokens."""
        stretches = [
            stretch.encode("utf-8", "surrogatepass") for stretch in chain.from_iterable(conversations)
        ]
        for first in firsts[1:].tolist():
            stretches[first - 1] += _BREAK  # No special token may reach into the next conversation.
        text = b"".join(stretches)
        cuts, specials = _bounds_in(stretches), self._find_specials(text)
        unbroken = text.split(_BREAK)
        breaks = _bounds_in(unbroken)[1:-1] + np.arange(len(unbroken) - 1) * len(_BREAK)
        cuts, *places = (at - breaks.searchsorted(at) * len(_BREAK) for at in (cuts, *specials[1:]))
        return np.frombuffer(bytearray().join(unbroken), np.uint8), cuts, _Specials(specials.ids, *places)

    def _find_specials(self, text: bytes) -> _Specials:
        split = self._pattern.split(text)
        bounds = _bounds_in(split)
        ids = np.fromiter(map(self._ids.__getitem__, split[1::2]), np.int64, len(split) // 2)
        found = _Specials(ids, bounds[1:-1:2].copy(), bounds[1:-1:2], bounds[2::2].copy())
        for at in np.flatnonzero(np.isin(ids, list(self._stripping))).tolist():
            token = self._stripping[ids[at]]
            if token.lstrip:
                start = found.starts[at] - _leading_space(split[2 * at].decode(errors="replace")[::-1])
                found.starts[at] = max(start, found.stops[at - 1] if at else 0)
            if token.rstrip:
                found.stops[at] += _leading_space(split[2 * at + 2].decode(errors="replace"))
        return found

    def _encode_ranges(
        self, text: Bytes, starts: Positions, sizes: Positions, opens: NDArray[np.bool_], encode: Encode
    ) -> _Runs:
        opening, continuing = self._opening, self._continuing
        opens = opens & (opening is not continuing)
        runs = _Runs(np.zeros(0, self._dtype), np.zeros_like(starts), np.zeros_like(starts))
        for encoder, wanted in ((opening, opens), (continuing, ~opens)):
            if len(chosen := np.flatnonzero(wanted & (sizes > 0))):
                texts = binary_array(gathered(text, starts[chosen], sizes[chosen]), bounds_of(sizes[chosen]))
                ids, offsets = encode(encoder, texts.view(pa.large_string()))
                runs.starts[chosen], runs.lengths[chosen] = len(runs.ids) + offsets[:-1], np.diff(offsets)
                runs = runs._replace(ids=np.concatenate([runs.ids, ids]))
        return runs

    def _count_before(self, whole: _Runs, before: _Runs, begins_answer: NDArray[np.bool_]) -> Positions:
        """How many of each piece's tokens come before a cut. A token that straddles it is the answer's."""
        counts = np.minimum(whole.lengths, before.lengths)
        bounds = bounds_of(counts)
        differs = gathered(whole.ids, whole.starts, counts) != gathered(before.ids, before.starts, counts)
        places = np.append(np.flatnonzero(differs), bounds[-1])
        counts = np.minimum(counts, places[places.searchsorted(bounds[:-1])] - bounds[:-1])

        unsure = np.flatnonzero(counts < before.lengths)
        columns = (whole.starts + counts, whole.starts + whole.lengths, before.starts + counts)
        columns += (before.starts + before.lengths, begins_answer)  # type: ignore[assignment]
        ids, others, found = whole.ids.data, before.ids.data, []
        for at, stop, low, high, begins in zip(*(column[unsure].tolist() for column in columns), strict=True):
            room = sum(map(self._width, others[low:high]))
            while at < stop and room > 0:
                room -= self._width(ids[at])
                at += room >= 0 or not begins
            found.append(at)
        counts[unsure] = found - whole.starts[unsure]
        return counts

    def _width(self, token: int) -> int:
        """The characters that a token adds to a text. Alone, it could lose its leading space."""
        if token not in self._widths:
            once, twice = (self._opening.decode(np.full(n, token, self._dtype)) for n in (1, 2))
            self._widths[token] = len(twice) - len(once)
        return self._widths[token]


def _bounds_in(parts: list[bytes]) -> Positions:
    return bounds_of(np.fromiter(map(len, parts), np.int64, len(parts)))


def _leading_space(text: str) -> int:
    """Its size in bytes."""
    return len(re.findall(f"^{_SPACE}", text)[0].encode())
