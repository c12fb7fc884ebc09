"""Growing a match into its passage: as far as a long string agrees, or over the short strings around an anchor."""

from corpusmill.curation.contamination.items import NEIGHBOURS, Evidence
from corpusmill.curation.contamination.runs import Lengths, Runs, same_run
from corpusmill.curation.letters import POINT, Words
from corpusmill.native.intrinsics import trailing_zeros
from corpusmill.native.jit import inline, step

_ZERO, _NINE = b"09"


@inline
def extend_run(words: Words, doc: int, at: int, runs: Runs, string: int, position: int) -> tuple[int, int]:
    """The bounds of the letters around `at` that equal those around a position in a string."""
    shift, start, end = position - at, at, at
    low = max(words.bounds[doc], runs.bounds[string] - shift)
    high = min(words.bounds[doc + 1], runs.bounds[string + 1] - shift)
    while start > low and words.data[start - 1] == runs.letters[start - 1 + shift]:
        start -= 1
    while end < high and words.data[end] == runs.letters[end + shift]:
        end += 1
    return start, end


@inline
def _is_within_number(words: Words, at: int) -> bool:
    """As after the 7 of 7.5 or 7,000."""
    if words.breaks[at] != POINT:
        return False
    return bool(_ZERO <= words.data[at - 1] <= _NINE and _ZERO <= words.data[at] <= _NINE)


@inline
def _counts(evidence: Evidence, string: int) -> bool:
    """Metadata does not, though it may equal a choice, as the number of the right answer can."""
    return bool(evidence.letters[string] or evidence.points[string])


@inline
def _longest_at(
    words: Words, doc: int, edge: int, way: int, runs: Runs, evidence: Evidence, first: int, unused: int
) -> tuple[int, int]:
    """The longest unused string, and its size, that reaches from this word break to another."""
    best, best_size = -1, 0
    while unused:
        string = first + trailing_zeros(unused)
        unused &= unused - 1
        size = runs.bounds[string + 1] - runs.bounds[string]
        other = edge + way * size
        if (
            (size > best_size or (size == best_size and _counts(evidence, string)))
            and words.bounds[doc] <= other <= words.bounds[doc + 1]
            and words.breaks[other]
            and same_run(words.data, min(edge, other), runs.letters, runs.bounds[string], size)
        ):
            best, best_size = string, size
    return best, best_size


@step
def gather_item(
    words: Words, doc: int, at: int, anchor: int, runs: Runs, lengths: Lengths, evidence: Evidence
) -> tuple[int, int]:
    """The bounds of the passage in which an anchor's item stands, or twice the same place if it does not.

    The item's other strings may follow or precede in any order, with labels between them. Each counts
    once. Metadata counts for nothing, but bridges a gap.
    """
    first, unused = max(anchor - NEIGHBOURS, evidence.item[anchor]), 0
    for string in range(first, min(anchor + NEIGHBOURS + 1, len(evidence.item))):
        unused |= (evidence.item[string] == evidence.item[anchor] and string != anchor) << (string - first)
    start = at
    end = anchor_end = at + runs.bounds[anchor + 1] - runs.bounds[anchor]
    letters, points = evidence.letters[anchor], evidence.points[anchor]
    for way in (1, -1):
        edge, gap = end if way > 0 else start, 0
        while unused and gap <= lengths.shortest and words.bounds[doc] <= edge <= words.bounds[doc + 1]:
            string, size = _longest_at(
                words, doc, edge, way, runs, evidence, first, unused if words.breaks[edge] else 0
            )
            if not size:
                edge, gap = edge + way, gap + 1
                continue
            edge, gap, unused = edge + way * size, 0, unused ^ 1 << (string - first)
            if _counts(evidence, string):
                letters, points = letters + evidence.letters[string], points + evidence.points[string]
                start, end = min(start, edge), max(end, edge)
    if end == anchor_end and _is_within_number(words, end):  # In a CSV line, the next string would follow.
        return at, at
    return (start, end) if letters >= lengths.overlap or 0 < evidence.needed[anchor] <= points else (at, at)
