"""Rendering the report: one file, with no script and nothing to fetch."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from corpusmill import __version__
from corpusmill.curation.rules import REASONS
from corpusmill.errors import Diagnostic
from corpusmill.report import figures
from corpusmill.report.wording import Alert, describe_drops, list_errors, list_warnings, main_losses
from corpusmill.store.manifest import Manifest
from corpusmill.store.summary import SourceSummary, Summary
from corpusmill.text import format_bytes, printable

if TYPE_CHECKING:
    from jinja2 import Environment

_EXAMPLES = 8  # Of the files that were left out for one reason.


class Totals(NamedTuple):
    """Of one source, or of all."""

    records: int
    documents: int
    dropped: Counter[str]
    dropped_tokens: Counter[str]
    train: int
    val: int
    padding: int
    cut: int
    text_bytes: int
    text_tokens: int
    unknown: int
    lengths: list[figures.Bin]

    @property
    def tokens(self) -> int:
        return self.train + self.val


class Section(NamedTuple):
    anchor: str
    source: SourceSummary
    manifest: Manifest | None  # None if it failed, or if another run has taken it over.
    totals: Totals
    left_out: list[figures.LeftOut]


def render_report(summary: Summary, manifests: dict[str, Manifest], others: Sequence[Manifest] = ()) -> str:
    """The page. `manifests` are the run's, by output name, and `others` are the other datasets in its folder."""
    ours = {source.name for source in summary.sources}
    others = [its for its in others if its.name not in ours]  # A source that failed is shown as failed.
    sources = summary.sources + [
        SourceSummary.of(its).model_copy(update={"status": "stale" if its.stale else "earlier"})
        for its in others
        if its.key
    ]
    manifests = manifests | {its.name: its for its in others if its.key}
    sections = [
        Section(
            f"source-{number}",
            source,
            manifest := manifests.get(source.name),
            _totals([source], [manifest] if manifest else []),
            figures.group_left_out(manifest.findings.left_out if manifest else [], _EXAMPLES),
        )
        for number, source in enumerate(sources)
    ]
    page = templates(_legible).get_template("page.html")
    return page.render(
        summary=summary,
        sections=sections,
        losses=main_losses(summary),
        errors=_by_kind(list_errors(summary)),
        warnings=_by_kind(list_warnings(summary.model_copy(update={"sources": sources}))),
        totals=_totals(sources, list(manifests.values())),
        benchmarks=figures.join_benchmarks(
            field for m in manifests.values() for field in m.findings.benchmarks
        ),
        merged=[its for its in others if not its.key],
        tokenizers={its.tokenizer.fingerprint: its for its in manifests.values() if its.tokenizer}.values(),
        first=next(iter(manifests.values()), None),
    )


def _by_kind(alerts: Iterable[Alert]) -> list[list[Alert]]:
    """The largest group first."""
    groups: dict[str, list[Alert]] = {}
    for alert in alerts:
        groups.setdefault(alert.code, []).append(alert)
    return sorted(groups.values(), key=len, reverse=True)


def _totals(sources: list[SourceSummary], manifests: list[Manifest]) -> Totals:
    dropped: Counter[str] = Counter()
    for source in sources:
        dropped.update(source.dropped)
    return Totals(
        records=sum(source.records for source in sources),
        documents=sum(source.documents for source in sources),
        dropped=dropped,
        dropped_tokens=sum((Counter(manifest.counts.dropped_tokens) for manifest in manifests), Counter()),
        train=sum(source.train_tokens for source in sources),
        val=sum(source.val_tokens for source in sources),
        padding=sum(source.padding_tokens for source in sources),
        cut=sum(source.documents_cut for source in sources),
        text_bytes=sum(manifest.counts.text_bytes for manifest in manifests),
        text_tokens=sum(manifest.counts.text_tokens for manifest in manifests),
        unknown=sum(manifest.counts.unknown_tokens for manifest in manifests),
        lengths=figures.length_bins(manifest.findings.lengths for manifest in manifests),
    )


def _legible(value: Any) -> Any:
    """Escaping stops markup. This stops what a browser hides or obeys, such as a change of direction."""
    return printable(value) if type(value) in (str, Diagnostic) and not value.isprintable() else value


@cache
def templates(as_text: Callable[[Any], Any]) -> "Environment":
    """Every value passes through `as_text`, and is then escaped if the template is HTML."""
    from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

    environment = Environment(
        loader=PackageLoader("corpusmill.report", "."),
        autoescape=select_autoescape(),
        finalize=as_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # It is rendered once, so compiling is most of the cost.
    )
    environment.globals.update(
        version=__version__, drops={reason: meaning for reason, (meaning, _) in REASONS.items()}
    )
    environment.filters.update(
        n="{:,}".format,
        bytes=format_bytes,
        character=figures.describe_character,
        counted=figures.counted,
        drops=describe_drops,
        of=figures.format_share,
        growth=figures.format_growth,
        column=figures.name_column,
        scale_bins=figures.scale_bins,
        seconds=figures.format_seconds,
        short=figures.format_count,
        per=lambda part, whole: f"{part / whole:.2f}" if whole else "–",
        percent=lambda part, whole: round(100 * part / whole, 2) if whole else 0,
    )
    return environment
