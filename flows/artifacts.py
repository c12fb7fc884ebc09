"""A run's artifacts, in which users' text stays text.

Both of Prefect's UIs read descriptions as Markdown. The older one also reads each cell that is a string so.
"""

import re
from collections.abc import Callable
from typing import Any

from prefect.artifacts import create_table_artifact

from corpusmill.report.wording import Alert, describe_drops, headline, list_errors, main_losses
from corpusmill.store.mixes import MixSummary
from corpusmill.store.summary import SourceSummary, Summary
from corpusmill.text import printable

_MOST_ALERTS = 5  # Of each kind, above the table.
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


def publish_summary(summary: Summary) -> None:
    rows = [_row(source) for source in summary.sources]
    if any(source.error for source in summary.sources):
        for row, source in zip(rows, summary.sources, strict=True):
            row["error"] = literal(source.error) if source.error else ""
    # The table's last column is off the screen, and the description is not.
    losses = _first_few(main_losses(summary))
    errors = _first_few([error for error in list_errors(summary) if error.subject])
    files = whereabouts(summary, literal) or literal(str(summary.error))
    description = "\n\n".join([*losses, headline(summary), files, *errors])
    create_table_artifact(rows, key="corpusmill-summary", description=description)
    if summary.mixes:
        _publish_mixes(summary.mixes)


def _first_few(alerts: list[Alert]) -> list[str]:
    more = [f"And {len(alerts) - _MOST_ALERTS:,} more."] if alerts[_MOST_ALERTS:] else []
    return [literal(str(alert)) for alert in alerts[:_MOST_ALERTS]] + more


def _publish_mixes(mixes: list[MixSummary]) -> None:
    rows, lines = [], []
    for mix in mixes:
        rows += [
            {"mix": _name_cell(mix.name), **row.cells, "source": _name_cell(row.source)}
            for row in mix.sources
        ]
        lines.append(f"The mix {literal(mix.name)}: {mix.status}.")
        lines += map(literal, [mix.error] if mix.error else [*mix.remarks, *mix.warnings])
    create_table_artifact(rows, key="corpusmill-mix", description="\n\n".join(lines))


def _row(source: SourceSummary) -> dict[str, Any]:
    return {
        "source": _name_cell(source.source),
        "status": source.status,
        "documents": source.documents,
        "dropped": describe_drops(source.dropped) or "none",
        "train_tokens": source.train_tokens,
        "val_tokens": source.val_tokens,
        "unknown_tokens": source.unknown_tokens,
        "seconds": round(source.elapsed_s, 1),
    }
