"""Rules: the reasons for which a record is dropped, and the conditions on its columns that decide them.

Each built-in filter and each named rule is an entry in `rules_for`. Its counts, its rows in the dropped list,
its examples and its histograms follow from that.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.curation.signal_names import COUNTS, column_of
from corpusmill.curation.sql import Condition, checked_condition
from corpusmill.errors import SettingsError
from corpusmill.readers.columns import FieldPath
from corpusmill.readers.types import Status
from corpusmill.settings.model import FilterOptions
from corpusmill.sources.locations import location_parts
from corpusmill.store.manifest import Scale
from corpusmill.store.parts import Rows
from corpusmill.text import Ranges

SIGNALS = "signals"
_OWN: dict[str, Ranges] = {"hangul": ((0xAC00, 0xD7A3),), "ascii": ((0x41, 0x5A), (0x61, 0x7A))}
_PLANES = 4 << 16  # No script lies beyond the fourth plane.


class Test(NamedTuple):
    fails: Callable[[Rows], NDArray[np.bool_]]
    condition: str = ""  # What a document must meet, if the user has set that.
    scales: Mapping[
        str, Scale
    ] = {}  # The numbers that it has a threshold on, by the names of their histograms.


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
            _has_status(Status.UNWANTED, Status.UNWANTED_GARBLED)._replace(condition=options.where or ""),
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
            "equal_sides",
            "The preference pair's two sides are the same.",
            "see its chosen and rejected",
            Test(
                lambda rows: rows["equal_sides"] if "equal_sides" in rows else np.zeros(len(rows), np.bool_)
            ),
        ),
        Rule("blocked", "One of its fields is on a blocklist.", "--blocklist", _listed(options.blocklist)),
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
            _shorter(options.min_doc_tokens),
        ),
        Rule(
            "repetitive",
            "It repeats more of itself than --max-repetition.",
            "--max-repetition",
            _repeating_more(options.max_repetition),
        ),
        *(_named(name, sql) for name, sql in options.rules.items()),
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


def _listed(blocklist: Mapping[str, list[str]]) -> Test | None:
    each = (
        f"{field} is not in {location_parts(path)[-1]}" for field in blocklist for path in blocklist[field]
    )
    return Test(lambda rows: rows["blocked"], " and ".join(each)) if blocklist else None


def _shorter(least: int) -> Test:
    test = Test(lambda rows: rows["length"] < least)
    scale = Scale(reason="too_short", column="length", thresholds=[least], high=2 * least)
    return test._replace(condition=f"tokens >= {least}", scales={"tokens": scale}) if least > 1 else test


def _repeating_more(most: float | None) -> Test | None:
    if most is None:
        return None
    scale = Scale(reason="repetitive", column="repetition", thresholds=[most])
    return Test(lambda rows: rows["repetition"] > most, f"repetition <= {most:g}", {"repetition": scale})


@cache
def _named(name: str, sql: str) -> Rule:
    thresholds: dict[str, list[float]] = {}
    for path, value in named_rule(name, sql).comparisons:
        if isinstance(value, float) and math.isfinite(2 * value):
            column = column_of(signal_of(path)) if is_signal(path) else field_column(path)
            thresholds.setdefault(column, []).append(value)
    scales = {f"{name}: {column}": _scale(name, column, its) for column, its in thresholds.items()}
    test = Test(lambda rows: ~rows[rule_column(name)], " ".join(sql.split()), scales)
    return Rule(name, "It fails this rule.", f"--rule {name}", test)


def _scale(reason: str, column: str, thresholds: list[float]) -> Scale:
    """Up to twice the highest threshold. One between 0 and 1 is taken to be on a share."""
    low, high = min(2 * min(thresholds), 0), max(2 * max(thresholds), 0) or 1
    is_share = 0 < max(thresholds) < 1 and column not in map(column_of, COUNTS)
    return Scale(
        reason=reason, column=column, thresholds=thresholds, low=low, high=min(high, 1) if is_share else high
    )


def named_rule(name: str, sql: str) -> Condition:
    return checked_condition(sql, f"--rule {name}")


def is_signal(path: FieldPath) -> bool:
    return path[0].lower() == SIGNALS


def signal_of(path: FieldPath) -> str:
    return ".".join(path[1:]).lower()


def rule_column(name: str) -> str:
    """The column that says whether a record meets this rule."""
    return f"rule {name}"


def edit_column(name: str) -> str:
    return f"edit {name}"


def field_column(path: FieldPath) -> str:
    return f"field {'.'.join(path)}"


def _all_below(thresholds: Mapping[str, float]) -> Test | None:
    def fails(rows: Rows) -> NDArray[np.bool_]:
        return np.asarray(np.all([rows[share] < least for share, least in thresholds.items()], axis=0))

    condition = " or ".join(f"{share} >= {least:g}" for share, least in thresholds.items())
    scales = {
        share: Scale(reason="script", column=share, thresholds=[least]) for share, least in thresholds.items()
    }
    return Test(fails, condition, scales) if thresholds else None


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


def judge(rows: Rows, rules: Sequence[Rule]) -> tuple[Verdicts, NDArray[np.bool_]]:
    """Each record's verdict, as far as it does not depend on other records, and whether it fails several rules."""
    verdicts, failures = Verdicts.keeping_all(len(rows), rules), np.zeros(len(rows), np.uint8)
    for code, rule in reversed(list(enumerate(rules, 1))):
        if rule.test:
            verdicts.codes[fails := rule.test.fails(rows)] = code
            failures += fails
    return verdicts, (failures > 1) & (rows["length"] > 0)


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
