"""A run's artifacts, in which users' text stays text.

Both of Prefect's UIs read descriptions as Markdown. The older one also reads each cell that is a string so.
"""

import re
from collections.abc import Callable
from typing import Any

from prefect.artifacts import create_table_artifact

from corpusmill.assemble.mixing.describe import cells, remarks
from corpusmill.store.mixes import MixSummary
from corpusmill.store.summary import SourceSummary, Summary
from corpusmill.text import printable

_MOST_ERRORS = 5  # Above the table, which has them all.
# Words that are joined by single marks mean nothing to Markdown, unless they make a web address.
_PLAIN = re.compile(r"(?!.*www\.)[^\W_]+([ ._-][^\W_]+)*", re.IGNORECASE)


def literal(name: str) -> str:
    """A name in Markdown, as a code span that it cannot end."""
    fence = "`" * (name.count("`") + 1)
    return f"{fence} {printable(name)} {fence}"


def _name_cell(name: str) -> str | list[str]:
    """The newer UI shows a list of one name as that name, and the older one as JSON."""
    return name if _PLAIN.fullmatch(name) else [printable(name)]


def whereabouts(summary: Summary, quote: Callable[[str], str]) -> str:
    """Where the run's files are, unless it could not write them."""
    return "" if summary.error else f"The token files and report.html are in {quote(summary.output)}"


def headline(summary: Summary) -> str:
    """Free of names, so safe as Markdown."""
    statuses = [source.status for source in summary.sources]
    counts = [f"{statuses.count(s)} {s}" for s in ("built", "cached", "failed") if s in statuses]
    train = sum(source.train_tokens for source in summary.sources)
    val = sum(source.val_tokens for source in summary.sources)
    mix = f" Mix: {summary.mix.status}." if summary.mix else ""
    partial = " The output is partial." * summary.partial
    return f"Sources: {', '.join(counts)}. Tokens: {train:,} train, {val:,} validation.{mix}{partial}"


def publish_summary(summary: Summary) -> None:
    rows = [_row(source) for source in summary.sources]
    errors = [source.error or "" for source in summary.sources]
    if any(errors):
        for row, error in zip(rows, errors, strict=True):
            row["error"] = error and literal(error)
    # The table's last column is off the screen, and the description is not.
    failures = [
        f"{literal(source.source)} failed: {literal(source.cause)}"
        for source in summary.sources
        if source.error
    ]
    if more := len(failures[_MOST_ERRORS:]):
        failures[_MOST_ERRORS:] = [f"The table's last column has {more:,} more."]
    files = whereabouts(summary, literal) or literal(str(summary.error))
    losses = [f"{literal(name)}: {literal(loss)}" for name, loss in summary.main_losses[:_MOST_ERRORS]]
    description = "\n\n".join([*losses, headline(summary), files, *failures])
    create_table_artifact(rows, key="corpusmill-summary", description=description)
    if summary.mix:
        _publish_mix(summary.mix)


def _publish_mix(mix: MixSummary) -> None:
    rows = [{**cells(row), "source": _name_cell(row.source)} for row in mix.sources]
    lines = [mix.error] if mix.error else [*remarks(mix), *mix.warnings]
    description = "\n\n".join([f"The mix {literal(mix.name)}: {mix.status}.", *map(literal, lines)])
    create_table_artifact(rows, key="corpusmill-mix", description=description)


def _row(source: SourceSummary) -> dict[str, Any]:
    return {
        "source": _name_cell(source.source),
        "status": source.status,
        "documents": source.documents,
        "dropped": ", ".join(f"{count:,} {reason}" for reason, count in source.dropped.items()) or "none",
        "train_tokens": source.train_tokens,
        "val_tokens": source.val_tokens,
        "unknown_tokens": source.unknown_tokens,
        "seconds": round(source.elapsed_s, 1),
    }
