"""What a manifest and a summary say of a mix. See docs/mixing.md."""

from typing import Literal

from pydantic import BaseModel

MIXES_FOLDER = "mixes"  # In the output, so that OUT/*_train.bin never counts a document twice.


class MixShare(BaseModel, frozen=True, defer_build=True):
    """A row of the plan. Tokens are those of the training side, with delimiters and without padding."""

    source: str
    name: str  # Of its set.
    available: int
    taken: int
    share: float
    epochs: float  # With what earlier phases took.


class MixPosition(BaseModel, frozen=True, defer_build=True):
    """How much of a source has been drawn, over all epochs. A cut document counts whole."""

    documents: int = 0
    tokens: int = 0
    digest: str = ""  # Of the lengths of the source's documents, in their order.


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
    bytes_needed: int = 0
    positions: dict[str, MixPosition] = {}  # By source, also for those that only earlier phases took from.


class MixSummary(MixRecord, frozen=True):
    status: Literal["built", "cached", "failed", "planned"]
    error: str | None = None
    partial: bool = False  # Some source was built with --limit.
    file: str | None = None  # The training file.
    val_tokens: int = 0
    padding_tokens: int = 0
    warnings: list[str] = []
    trainer_lines: list[str] = []
