"""What can become of a record, and the filters that decide it from its row."""

from enum import IntEnum, auto

import numpy as np
from numpy.typing import NDArray

from corpusmill.readers.types import Status
from corpusmill.settings.model import FilterOptions
from corpusmill.store.parts import Rows, is_chat

Verdicts = NDArray[np.uint8]  # A `Verdict` for each record.


class Verdict(IntEnum):
    """A record is kept, or dropped for the first of these reasons that applies."""

    kept = 0
    empty = auto()
    malformed = auto()
    where = auto()
    no_answer = auto()
    template = auto()
    too_long = auto()
    script = auto()
    too_short = auto()
    repetitive = auto()
    contaminated = auto()
    in_validation = auto()
    duplicate = auto()
    near_duplicate = auto()


# What each reason means, and the option behind it.
REASONS = {
    "empty": ("The record has no text.", "no text in the field read; see --text-column"),
    "malformed": (
        "The record cannot be parsed, or its text is of the wrong type.",
        "see --text-column and --encoding",
    ),
    "where": ("The condition of --where is not true of it.", "--where"),
    "no_answer": ("The conversation has no answer.", "no assistant message has text; see --chat-field"),
    "template": ("The chat template rejects the conversation.", "see --chat-template"),
    "too_long": ("Not even its first answer fits the limit on tokens.", "--max-doc-tokens, or --seq-len"),
    "script": ("It has too little of the scripts in --keep-script.", "--keep-script"),
    "too_short": ("It has fewer tokens than --min-doc-tokens.", "--min-doc-tokens"),
    "repetitive": ("It repeats more of itself than --max-repetition.", "--max-repetition"),
    "contaminated": ("It holds an item of a benchmark.", "--decontaminate"),
    "in_validation": ("A validation document of this output has the same text.", "see --split"),
    "duplicate": ("A document that stays has the same text.", "--dedup"),
    "near_duplicate": ("A document that stays has nearly the same text.", "--near-dedup"),
}


def judge(rows: Rows, filters: FilterOptions) -> Verdicts:
    """Each record's verdict, as far as it does not depend on other records."""
    fails = {
        Verdict.empty: rows["status"] == Status.EMPTY,
        Verdict.malformed: rows["status"] == Status.MALFORMED,
        Verdict.where: (rows["status"] == Status.UNWANTED) | (rows["status"] == Status.UNWANTED_GARBLED),
        Verdict.too_short: rows["length"] < filters.min_doc_tokens,
    }
    if is_chat(rows):
        for verdict in (Verdict.no_answer, Verdict.template, Verdict.too_long):
            fails[verdict] = rows["status"] == Status[verdict.name.upper()]
    if filters.keep_script:
        wanted = [share for _, share in sorted(filters.keep_script.items())]
        fails[Verdict.script] = ~(script_shares(rows) >= wanted).any(axis=1)
    if filters.max_repetition is not None:
        fails[Verdict.repetitive] = rows["repetition"] > filters.max_repetition
    if filters.decontaminate and filters.drop_contaminated:
        fails[Verdict.contaminated] = rows["benchmark_string"] >= 0
    verdicts = np.zeros(len(rows), np.uint8)
    for verdict in sorted(fails, reverse=True):
        verdicts[fails[verdict]] = verdict
    return verdicts


def script_shares(rows: Rows) -> NDArray[np.float64]:
    """A column for each script of --keep-script, in the order of their names."""
    return np.asarray(rows["scripts"] / np.maximum(rows["characters"], 1)[:, None])


def count_reasons(verdicts: Verdicts, weights: NDArray[np.number] | None = None) -> dict[str, int]:
    """The dropped records by reason, or the sum of their weights."""
    sums = np.bincount(verdicts, weights, len(Verdict)).round().astype(int).tolist()
    return {verdict.name: sums[verdict] for verdict in Verdict if verdict != Verdict.kept and sums[verdict]}
