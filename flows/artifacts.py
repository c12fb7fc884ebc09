"""A run's artifacts. Prefect shows table cells as they are, and reads descriptions as Markdown."""

from typing import Any

from prefect.artifacts import create_table_artifact

from corpusmill.mixing.describe import cells, remarks
from corpusmill.store.mixes import MixSummary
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
    mix = f" Mix: {summary.mix.status}." if summary.mix else ""
    partial = " The output is partial." * summary.partial
    return f"Sources: {', '.join(counts)}. Tokens: {train:,} train, {val:,} validation.{mix}{partial}"


def publish_summary(summary: Summary) -> None:
    rows = [_row(source) for source in summary.sources]
    if any(source.error for source in summary.sources):
        for row, source in zip(rows, summary.sources, strict=True):
            row["error"] = printable(source.error or "")
    create_table_artifact(rows, key="corpusmill-summary", description=headline(summary))
    if summary.mix:
        _publish_mix(summary.mix)


def _publish_mix(mix: MixSummary) -> None:
    rows = [{title: printable(cell) for title, cell in cells(row).items()} for row in mix.sources]
    lines = [mix.error] if mix.error else [*remarks(mix), *mix.warnings]
    description = "\n\n".join([f"The mix {literal(mix.name)}: {mix.status}.", *map(literal, lines)])
    create_table_artifact(rows, key="corpusmill-mix", description=description)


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
