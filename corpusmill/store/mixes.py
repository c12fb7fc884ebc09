"""What a manifest and a summary say of a mix. See docs/reference/formats.md."""

from typing import Literal, Self

from pydantic import BaseModel

from corpusmill.text import format_bytes, quoted

MIXES_FOLDER = "mixes"  # In the output, so that OUT/*_train.bin never counts a document twice.


class MixShare(BaseModel, frozen=True, defer_build=True):
    """A row of the plan. Tokens are those of the training split, with delimiters and without padding."""

    source: str
    name: str  # Of its dataset.
    available: int
    taken: int
    share: float
    epochs: float  # With what earlier phases took.
    too_long: int = 0  # Conversations of both splits that are left out, since they are longer than a block.

    @property
    def cells(self) -> dict[str, str]:
        """By the title of each column."""
        return {
            "source": self.source,
            "available": f"{self.available:,}",
            "taken": f"{self.taken:,}",
            "share": f"{self.share * 100:.4g}%",
            "epochs": f"{self.epochs:.3g}" if self.epochs < 100 else f"{self.epochs:,.0f}",
        }


class MixPosition(BaseModel, frozen=True, defer_build=True):
    """How much of a source has been drawn, over all epochs. A cut document counts whole."""

    documents: int = 0
    tokens: int = 0
    digest: str = ""  # Of the source's index, which has its documents' hashes and lengths in their order.


class MixRecord(BaseModel, frozen=True, defer_build=True):
    """The plan of a mix, and once it is written, where it stopped."""

    name: str
    tokens: int = 0
    seed: int = 0
    max_epochs: float = 0
    after: str | None = None
    sources: list[MixShare] = []
    left_out: list[str] = []  # The sources that no weight names.
    limited_by: str | None = None  # The source that is the first to reach `max_epochs`.
    largest_budget: int = 0  # At which it does.
    used_up: str | None = None  # If no budget was given: the source that set it, by ending its first epoch.
    bytes_needed: int = 0
    positions: dict[str, MixPosition] = {}  # By source, also for those that only earlier phases took from.

    @property
    def remarks(self) -> list[str]:
        """The sentences below the plan's table."""
        after = (
            f" after {MIXES_FOLDER}/{self.after}, whose documents count in the epochs" if self.after else ""
        )
        disk = format_bytes(self.bytes_needed)
        return [
            f"{self.tokens:,} tokens{after}. With validation and the index, about {disk} of disk.",
            self._limit,
            *([f"Not in the mix: {quoted(self.left_out)}."] if self.left_out else []),
        ]

    @property
    def _limit(self) -> str:
        reaches = f"the source {self.limited_by!r} reaches --max-epochs {self.max_epochs:g}"
        if self.used_up:
            return (
                f"The source {self.used_up!r} limits the budget, since without --mix-tokens nothing is repeated. "
                f"With it, {self.largest_budget:,} tokens fit."
            )
        if self.tokens >= self.largest_budget:
            return f"That is the largest budget that fits: {reaches}."
        return f"The budget could rise to {self.largest_budget:,} tokens, where {reaches}."

    @property
    def planned_ends(self) -> dict[str, MixPosition]:
        """About where a plan would stop. Its documents are not drawn yet."""
        ends = {row.source: MixPosition(tokens=round(row.epochs * row.available)) for row in self.sources}
        return self.positions | ends

    def with_taken(self, taken: list[int]) -> Self:
        """With what each source really gave. Conversations are never cut, so they can fall short."""
        rows = [
            row.model_copy(
                update={"taken": tokens, "epochs": row.epochs - (row.taken - tokens) / max(row.available, 1)}
            )
            for row, tokens in zip(self.sources, taken, strict=True)
        ]
        return self.model_copy(update={"sources": rows, "tokens": sum(taken)})


class MixSummary(MixRecord, frozen=True):
    status: Literal["built", "cached", "failed", "planned", "earlier", "stale"]
    error: str | None = None
    reason: str | None = None  # Why the earlier mix was replaced.
    partial: bool = False  # Some source was built with --limit.
    file: str | None = None  # The training file.
    val_tokens: int = 0
    padding_tokens: int = 0
    trained_tokens: int | None = None  # Of both splits, if it has a mask.
    warnings: list[str] = []
    trainer_lines: list[str] = []

    @property
    def is_of_run(self) -> bool:
        """Otherwise it only lies in the output."""
        return self.status not in ("earlier", "stale")
