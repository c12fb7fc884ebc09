"""Figures as the report and the dry run word them."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from itertools import dropwhile, zip_longest
from operator import or_
from typing import NamedTuple

from corpusmill.store.manifest import BenchmarkField, Scale
from corpusmill.text import format_bytes


class LeftOut(NamedTuple):
    why: str
    files: int
    examples: list[str]


def group_left_out(left_out: Iterable[tuple[str, str]], examples: int) -> list[LeftOut]:
    """The files by reason, the commonest reason first."""
    paths = defaultdict(list)
    for path, why in left_out:
        paths[why].append(path)
    groups = (LeftOut(why, len(its_paths), its_paths[:examples]) for why, its_paths in paths.items())
    return sorted(groups, key=lambda group: -group.files)


class Bin(NamedTuple):
    label: str  # Its least value. Lengths go by powers of two: 512, 1K, 2K.
    documents: int


def length_bins(sources: Iterable[Sequence[int]]) -> list[Bin]:
    """Several `Findings.lengths` added up, from the first bin that holds a document."""
    bins = (
        Bin(f"{2 ** (power % 10)}{['', 'K', 'M', 'G'][power // 10]}", sum(counts))
        for power, counts in enumerate(zip_longest(*sources, fillvalue=0))
    )
    return list(dropwhile(lambda found: not found.documents, bins))


def scale_bins(counts: Sequence[int], scale: Scale) -> list[Bin]:
    """One of `Findings.histograms`."""
    starts = (scale.low + (scale.high - scale.low) * number / len(counts) for number in range(len(counts)))
    labels = (
        format_count(start) if start >= 1000 else f"{start:.3g}".replace("0.", ".", 0 < start < 1)
        for start in starts
    )
    return list(map(Bin, labels, counts))


def name_column(column: str) -> str:
    """A part's column as a rule or an option names it."""
    name = "tokens" if column == "length" else column.removeprefix("signals.").removeprefix("field ")
    return name.replace("script ", "share of ")


def format_growth(size: int) -> str:
    return f"{format_bytes(abs(size))} {'added' if size > 0 else 'removed'}"


class BenchmarkRow(NamedTuple):
    field: BenchmarkField
    found_items: int


def join_benchmarks(fields: Iterable[BenchmarkField]) -> list[BenchmarkRow]:
    """Each benchmark's fields over all sources, the costliest first. An item that several sources hold counts once."""
    alike = defaultdict(list)
    for field in fields:
        alike[field.benchmark, field.field].append(field)
    rows = []
    for group in alike.values():
        sums = {
            "documents": sum(field.documents for field in group),
            "tokens": sum(field.tokens for field in group),
        }
        found = reduce(or_, (int(field.found, 16) for field in group))
        rows.append(BenchmarkRow(group[0].model_copy(update=sums), found.bit_count()))
    return sorted(rows, key=lambda row: (row.field.benchmark, -row.field.tokens))


class Character(NamedTuple):
    glyph: str  # Empty if there is nothing to see.
    code: str
    name: str


_UNNAMED = {"Cc": "control character", "Co": "private use"}
_CONTROLS = {"\0": "null", "\t": "tab", "\n": "line feed", "\f": "form feed", "\r": "carriage return"}
_BLANK_LETTERS = "\u115f\u1160\u2800\u3164\uffa0"


@lru_cache(4096)
def describe_character(character: str) -> Character:
    category = unicodedata.category(character)
    name = unicodedata.name(
        character, _CONTROLS.get(character) or _UNNAMED.get(category, "unassigned")
    ).lower()
    is_blank = category[0] in "CZ" or character in _BLANK_LETTERS or "variation selector" in name
    carrier = "◌" if category[0] == "M" else ""
    return Character("" if is_blank else carrier + character, f"U+{ord(character):04X}", name)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_count(count: float) -> str:
    """Three digits at most."""
    count = float(f"{count:.3g}")
    for unit, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= scale:
            return f"{count / scale:.3g}{unit}"
    return f"{count:.0f}"


def format_share(part: float, whole: float) -> str:
    """A percentage that is 0% only for nothing."""
    share = part / whole if whole else 0
    return "0%" if not share else "<0.01%" if share < 0.0001 else f"{share:.{2 if share < 0.1 else 1}%}"


def format_seconds(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
