"""Rules: the reasons for which a record is dropped, and the conditions on its columns that decide them.

A new filter is an entry in `rules_for`. Its counts, its rows in the dropped list, its examples and its
histogram follow from that.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.errors import SettingsError
from corpusmill.readers.types import Status
from corpusmill.settings.model import FilterOptions
from corpusmill.store.parts import Rows
from corpusmill.text import Ranges

_OWN: dict[str, Ranges] = {"hangul": ((0xAC00, 0xD7A3),), "ascii": ((0x41, 0x5A), (0x61, 0x7A))}
_PLANES = 4 << 16  # No script lies beyond the fourth plane.


class Test(NamedTuple):
    fails: Callable[[Rows], NDArray[np.bool_]]
    shares: Sequence[str] = ()  # The columns, from 0 to 1, that it has a threshold on. Each gets a histogram.


class Rule(NamedTuple):
    reason: str
    meaning: str
    option: str  # What to change, if it drops too much.
    test: Test | None = None  # None if it is off, or if comparing with other records decides it.


def rules_for(options: FilterOptions) -> list[Rule]:
    """A record is dropped for the first of these that it fails."""
    scripts = {script_column(name): share for name, share in sorted(options.keep_script.items())}
    drops_contaminated = options.decontaminate and options.drop_contaminated
    return [
        Rule(
            "empty",
            "The record has no text.",
            "no text in the field read; see --text-column",
            _has_status(Status.EMPTY),
        ),
        Rule(
            "malformed",
            "The record cannot be parsed, or its text is of the wrong type.",
            "see --text-column and --encoding",
            _has_status(Status.MALFORMED),
        ),
        Rule(
            "not_html",
            "The response is no HTML, or its status is not 200.",
            "only HTML pages are read from a WARC file",
            _has_status(Status.NOT_HTML),
        ),
        Rule(
            "where",
            "The condition of --where is not true of it.",
            "--where",
            _has_status(Status.UNWANTED, Status.UNWANTED_GARBLED),
        ),
        Rule(
            "no_answer",
            "The conversation has no answer.",
            "no assistant message has text; see --chat-field",
            _has_status(Status.NO_ANSWER),
        ),
        Rule(
            "template",
            "The chat template rejects the conversation.",
            "see --chat-template",
            _has_status(Status.TEMPLATE),
        ),
        Rule(
            "too_long",
            "Not even its first answer fits the limit on tokens.",
            "--max-doc-tokens, or --seq-len",
            _has_status(Status.TOO_LONG),
        ),
        Rule(
            "script",
            "It has too little of the scripts in --keep-script.",
            "--keep-script",
            _all_below(scripts),
        ),
        Rule(
            "too_short",
            "It has fewer tokens than --min-doc-tokens.",
            "--min-doc-tokens",
            Test(lambda rows: rows["length"] < options.min_doc_tokens),
        ),
        Rule(
            "repetitive",
            "It repeats more of itself than --max-repetition.",
            "--max-repetition",
            _above("repetition", options.max_repetition),
        ),
        Rule(
            "contaminated",
            "It holds an item of a benchmark.",
            "--decontaminate",
            Test(lambda rows: rows["benchmark_string"] >= 0) if drops_contaminated else None,
        ),
        Rule("in_validation", "A validation document of this output has the same text.", "see --split"),
        Rule("duplicate", "A document that stays has the same text.", "--dedup"),
        Rule("near_duplicate", "A document that stays has nearly the same text.", "--near-dedup"),
    ]


def _has_status(*statuses: Status) -> Test:
    return Test(lambda rows: np.logical_or.reduce([rows["status"] == status.value for status in statuses]))


def _above(share: str, threshold: float | None) -> Test | None:
    return None if threshold is None else Test(lambda rows: rows[share] > threshold, [share])


def _all_below(thresholds: Mapping[str, float]) -> Test | None:
    def fails(rows: Rows) -> NDArray[np.bool_]:
        return np.asarray(np.all([rows[share] < least for share, least in thresholds.items()], axis=0))

    return Test(fails, list(thresholds)) if thresholds else None


# What each reason means, and the option behind it.
REASONS = {rule.reason: (rule.meaning, rule.option) for rule in rules_for(FilterOptions.model_construct())}


@dataclass(frozen=True)
class Verdicts:
    """What becomes of each record."""

    reasons: Sequence[str]  # "kept", and then those of its source's rules.
    codes: NDArray[np.uint8]  # Indices into them.

    @classmethod
    def keeping_all(cls, records: int, rules: Sequence[Rule]) -> "Verdicts":
        return cls(["kept", *(rule.reason for rule in rules)], np.zeros(records, np.uint8))

    def __getitem__(self, records: slice | NDArray[np.intp]) -> "Verdicts":
        return Verdicts(self.reasons, self.codes[records])

    @property
    def kept(self) -> NDArray[np.bool_]:
        return self.are("kept")

    def are(self, reason: str) -> NDArray[np.bool_]:
        return np.asarray(self.codes == self.reasons.index(reason))

    def reached(self, reason: str) -> NDArray[np.bool_]:
        """The records that no earlier rule drops."""
        return self.kept | (self.codes >= self.reasons.index(reason))

    def count(self, weights: NDArray[Any] | None = None) -> dict[str, int]:
        """The dropped records by reason, or the sum of their weights."""
        sums = np.bincount(self.codes, weights, len(self.reasons)).round().astype(int).tolist()
        return {reason: total for reason, total in zip(self.reasons[1:], sums[1:], strict=True) if total}

    def dropping(self, records: NDArray[Any], reason: str) -> "Verdicts":
        codes = self.codes.copy()
        codes[records] = self.reasons.index(reason)
        return replace(self, codes=codes)


def judge(rows: Rows, rules: Sequence[Rule]) -> Verdicts:
    """Each record's verdict, as far as it does not depend on other records."""
    verdicts = Verdicts.keeping_all(len(rows), rules)
    for code, rule in reversed(list(enumerate(rules, 1))):
        if rule.test:
            verdicts.codes[rule.test.fails(rows)] = code
    return verdicts


def script_column(name: str) -> str:
    """The column with the share of a document's characters that are of this script."""
    return f"script {name}"


@cache
def script_ranges(name: str) -> Ranges:
    """Hangul syllables, ASCII letters, or a Unicode script as Arrow's regular expressions know it."""
    if name in _OWN:
        return _OWN[name]
    import pyarrow.compute as pc

    unknown = SettingsError(
        f"--keep-script {name}: there is no such script. Use hangul, ascii, "
        "or a Unicode script such as latin, han, hiragana, cyrillic or arabic."
    )
    if len(name) < 2 or not name.replace("_", "").isalpha():
        raise unknown
    characters = pa.array([chr(point) if point >> 11 != 0x1B else "" for point in range(_PLANES)])
    try:
        member = pc.match_substring_regex(characters, rf"\p{{{name.title()}}}").to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        raise unknown from None
    edges = np.flatnonzero(np.diff(member, prepend=False, append=False)).tolist()
    return tuple((first, stop - 1) for first, stop in zip(edges[::2], edges[1::2], strict=True))
