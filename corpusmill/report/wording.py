"""The sentences about a run that the terminal, the page, Prefect and the notification share."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from corpusmill.errors import Diagnostic
from corpusmill.store.mixes import MixSummary
from corpusmill.store.summary import Summary


class _Source(Protocol):
    @property
    def source(self) -> str: ...
    @property
    def error(self) -> str | None: ...
    @property
    def warnings(self) -> Sequence[str]: ...


class Outcome(Protocol):
    """Of a run or of a dry run."""

    @property
    def sources(self) -> Sequence[_Source]: ...
    @property
    def mixes(self) -> Sequence[MixSummary]: ...
    @property
    def warnings(self) -> Sequence[str]: ...


class Alert(NamedTuple):
    """An error or a warning, with what it is about."""

    text: str
    subject: str = ""  # Leads the line, unless it is about the whole run.
    anchor: str = ""  # Of the subject's section on the page.

    def __str__(self) -> str:
        return f"{self.subject}: {self.text}" if self.subject else str(self.text)

    @property
    def code(self) -> str:
        return Diagnostic.of(self.text).code


def list_errors(outcome: Outcome, failed: str = "failed") -> list[Alert]:
    """Those of the sources, then of the mixes, then of the run as a whole."""
    errors = [
        Alert(Diagnostic.of(its.error).about(its.source), f"{its.source!r} {failed}", f"source-{number}")
        for number, its in enumerate(outcome.sources)
        if its.error
    ]
    errors += [
        Alert(mix.error, f"the mix {failed}", f"mix-{number}")
        for number, mix in enumerate(outcome.mixes)
        if mix.error
    ]
    if isinstance(outcome, Summary) and outcome.error:
        errors.append(Alert(outcome.error))
    return errors


def list_warnings(outcome: Outcome) -> list[Alert]:
    of_sources = (
        Alert(text, its.source, f"source-{number}")
        for number, its in enumerate(outcome.sources)
        for text in its.warnings
    )
    of_mixes = dict.fromkeys(text for mix in outcome.mixes if mix.is_of_run for text in mix.warnings)
    return [*of_sources, *map(Alert, [*outcome.warnings, *of_mixes])]


def main_losses(summary: Summary) -> list[Alert]:
    """The warnings that come before all else: of sources that lost most of their records for one reason."""
    return [warning for warning in list_warnings(summary) if warning.code == "main_loss"]


def headline(summary: Summary) -> str:
    """Free of names, so safe as Markdown."""
    statuses = Counter(source.status for source in summary.sources)
    counts = ", ".join(f"{count} {status}" for status, count in sorted(statuses.items()))
    train = sum(source.train_tokens for source in summary.sources)
    val = sum(source.val_tokens for source in summary.sources)
    mixes = [mix.status for mix in summary.mixes if mix.is_of_run]
    mix = f" {'Mixes' if mixes[1:] else 'Mix'}: {', '.join(mixes)}." if mixes else ""
    partial = " The output is partial." * summary.partial
    return f"Sources: {counts}. Tokens: {train:,} train, {val:,} validation.{mix}{partial}"


def describe_drops(*dropped: Mapping[str, int]) -> str:
    """The counts by reason, added up, the commonest first."""
    total = sum(map(Counter, dropped), Counter[str]())
    return ", ".join(f"{count:,} {reason}" for reason, count in total.most_common())
