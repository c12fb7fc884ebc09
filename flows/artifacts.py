"""The summary artifact. Prefect shows table cells as they are, and reads descriptions as Markdown."""

from typing import Any

from prefect.artifacts import create_table_artifact

from corpusmill.store.summary import SourceSummary, Summary
from corpusmill.text import printable


def literal(name: str) -> str:
    """A name in Markdown, as a code span that it cannot end."""
    fence = "`" * (name.count("`") + 1)
    return f"{fence} {printable(name)} {fence}"


def headline(summary: Summary) -> str:
    """Free of names, so safe as Markdown."""
    statuses = [source.status for source in summary.sources]
    counts = [f"{statuses.count(s)} {s}" for s in ("built", "cached", "failed") if s in statuses]
    train = sum(source.train_tokens for source in summary.sources)
    val = sum(source.val_tokens for source in summary.sources)
    partial = " The output is partial." * summary.partial
    return f"Sources: {', '.join(counts)}. Tokens: {train:,} train, {val:,} validation.{partial}"


def publish_summary(summary: Summary) -> None:
    rows = [_row(source) for source in summary.sources]
    if any(source.error for source in summary.sources):
        for row, source in zip(rows, summary.sources, strict=True):
            row["error"] = printable(source.error or "")
    create_table_artifact(rows, key="corpusmill-summary", description=headline(summary))


def _row(source: SourceSummary) -> dict[str, Any]:
    return {
        "source": printable(source.source),
        "status": source.status,
        "documents": source.documents,
        "dropped": ", ".join(f"{count:,} {reason}" for reason, count in source.dropped.items()) or "none",
        "train_tokens": source.train_tokens,
        "val_tokens": source.val_tokens,
        "unknown_tokens": source.unknown_tokens,
        "seconds": round(source.elapsed_s, 1),
    }
