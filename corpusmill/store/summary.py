"""The outcome of a run, as returned to Python and written to summary.json."""

from typing import Literal, Self

from corpusmill.errors import Diagnostic
from corpusmill.store.manifest import Manifest, Message, Record
from corpusmill.store.mixes import MixSummary


def main_loss(records: int, dropped: dict[str, int]) -> list[str]:
    """A source's first warning, if one reason drops more than half of it."""
    return [
        Diagnostic("main_loss", f"most of its records are dropped as {reason}: {count:,} of {records:,}.")
        for reason, count in dropped.items()
        if 2 * count > records
    ]


class SourceSummary(Record):
    source: str
    name: str  # Of its output: NAME.manifest.json.
    status: Literal["built", "cached", "failed"]
    error: Message | None = None
    reason: str | None = None  # Why its earlier output was replaced.
    partial: bool = False  # Its dataset was made with --limit.
    format: str | None = None  # Several are joined by "+".
    records: int = 0
    documents: int = 0
    dropped: dict[str, int] = {}
    repaired: int = 0
    truncated: int = 0
    text_bytes: int = 0
    train_tokens: int = 0
    val_tokens: int = 0
    trained_tokens: int | None = None  # Of both splits, by their masks. None for text, which has no mask.
    unknown_tokens: int = 0
    padding_tokens: int = 0
    documents_cut: int = 0
    copied_share: float | None = None  # Of its tokens, what --dedup --dedup-scope corpus would still drop.
    chunks: int = 0
    chunks_reused: int = 0
    elapsed_s: float = 0
    conversation: list[str] = []  # An example, cut so that every second span is trained on.
    notes: list[str] = []
    warnings: list[Message] = []

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        """The outcome for a source whose output is current."""
        counts, sides = manifest.counts, manifest.sides
        return cls(
            source=manifest.source,
            name=manifest.name,
            status="cached",
            partial=manifest.partial,
            format="+".join(sorted({file.format for file in manifest.inputs})),
            **counts.model_dump(include=set(cls.model_fields)),
            train_tokens=sides["train"].tokens if "train" in sides else 0,
            val_tokens=sides["val"].tokens if "val" in sides else 0,
            trained_tokens=manifest.trained_tokens,
            conversation=manifest.findings.conversation,
            padding_tokens=sum(split.padding for split in sides.values()),
            documents_cut=sum(split.documents_cut for split in sides.values()),
            chunks=manifest.chunks,
            chunks_reused=manifest.chunks,
            notes=manifest.findings.notes,
            warnings=main_loss(counts.records, counts.dropped) + manifest.findings.warnings,
        )


class Summary(Record):
    output: str
    finished: str  # ISO 8601.
    elapsed_s: float = 0
    partial: bool = False  # It was a run with --limit.
    sources: list[SourceSummary] = []
    mix: MixSummary | None = None  # That of --mix.
    mixes: list[MixSummary] = []  # The run's in their order, and then the others in the output.
    error: str | None = None  # Why the run as a whole could not start or finish.
    warnings: list[str] = []
    delimiters: str = ""  # As in a manifest.
    trainer_lines: list[str] = []  # What to give each trainer that was exported to.

    @property
    def ok(self) -> bool:
        outcomes: list[SourceSummary | MixSummary] = [*self.sources, *self.mixes]
        return self.error is None and all(its.status != "failed" for its in outcomes)
