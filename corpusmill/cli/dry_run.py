"""`corpusmill run --dry-run`."""

import sys
from collections.abc import Callable, Iterator

from rich import box
from rich.table import Table
from rich.text import Text

from corpusmill.cli.display import plain_console, say_problems
from corpusmill.cli.mix import print_plan
from corpusmill.estimate.dry_run import Estimate, SourceEstimate, estimate
from corpusmill.estimate.sample import PERCENTILES
from corpusmill.report.figures import (
    counted,
    describe_character,
    format_count,
    format_seconds,
    format_share,
    group_left_out,
)
from corpusmill.settings import Settings
from corpusmill.text import format_bytes, printable

_REASONS, _EXAMPLES, _CHARACTERS = 8, 3, 8


def dry_run(settings: Settings, *, as_json: bool) -> int:
    found = estimate(settings)
    if as_json:
        print(found.model_dump_json(indent=1, ensure_ascii=True))
    else:
        plain_console().print(_table(found.sources))
        if usable := [source for source in found.sources if not source.error]:
            plain_console().print("", _fit_table(usable))
        details = (line for source in found.sources for line in _details(source))
        print("\n".join(map(printable, ["", *details, ""])))
        if found.mix and found.mix.sources:
            print_plan(found.mix, is_estimate=any(source.status != "current" for source in found.sources))
            print()
        print("\n".join(map(printable, _totals(found))))
    sys.stdout.flush()
    say_problems(found, "would fail")
    return 1 if any(source.error for source in found.sources) or (found.mix and found.mix.error) else 0


def _count(count: int, *, exact: bool) -> str:
    return f"{count:,}" if exact else f"~{format_count(count)}"


def _table(sources: list[SourceEstimate]) -> Table:
    def total(figure: Callable[[SourceEstimate], int], some: list[SourceEstimate]) -> str:
        known = [source for source in some if not source.error]
        return _count(sum(map(figure, known)), exact=all(source.exact for source in known)) if known else ""

    columns: dict[str, Callable[[list[SourceEstimate]], str]] = {
        "input": lambda some: format_bytes(sum(source.input_bytes for source in some)),
        "documents": lambda some: total(lambda source: source.documents, some),
        "tokens": lambda some: total(lambda source: source.tokens, some),
    }
    table = Table(box=box.SIMPLE, show_footer=len(sources) > 1, show_edge=False, pad_edge=False)
    table.add_column("source", "total", overflow="fold")
    table.add_column("status", no_wrap=True)
    table.add_column("format", overflow="fold")
    for name, cell in columns.items():
        table.add_column(name, cell(sources), justify="right", no_wrap=True)
    for source in sources:
        status = Text(source.status, style="red" if source.error else "")
        cells = (cell([source]) for cell in columns.values())
        table.add_row(Text(printable(source.source)), status, source.format, *cells)
    return table


def _fit_table(sources: list[SourceEstimate]) -> Table:
    """How the tokenizer and the split suit each source."""
    table = Table(box=box.SIMPLE, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("source", overflow="fold")
    percentiles = [f"p{percent}" for percent in PERCENTILES]
    for name in (
        "bytes/token",
        "unknown",
        f"length {percentiles[0]}",
        *percentiles[1:],
        "val docs",
        "val tokens",
    ):
        table.add_column(name.replace(" ", "\n").replace("/", "/\n"), justify="right", no_wrap=True)
    for source in sources:
        about = "" if source.exact else "~"
        table.add_row(
            Text(printable(source.source)),
            f"{about}{source.bytes_per_token:.2f}",
            about + format_share(source.unknown_rate, 1),
            *(format_count(source.lengths[name]) if source.lengths else "" for name in percentiles),
            *(_count(count, exact=source.exact) for count in (source.val_documents, source.val_tokens)),
        )
    return table


def _details(source: SourceEstimate) -> Iterator[str]:
    fields = f", text from {', '.join(map(repr, source.text_fields))}" if source.text_fields else ""
    yield f"{source.source}: {counted(source.files, 'file')}{fields}"
    if source.reason:
        yield f"  not current: {source.reason}"
    if source.dropped:
        drops = (f"{_count(count, exact=source.exact)} {why}" for why, count in source.dropped.items())
        yield f"  dropped: {', '.join(drops)}"
    if source.unknown_characters:
        counts = (f"{_named(text)} {count:,}" for text, count in source.unknown_characters[:_CHARACTERS])
        yield f"  unknown{'' if source.exact else ', in the sample'}: {', '.join(counts)}"
    yield from (f"  {note}" for note in source.notes)
    groups = group_left_out(source.left_out, _EXAMPLES)
    for why, files, examples in groups[:_REASONS]:
        more = f" and {files - len(examples):,} more" if files > len(examples) else ""
        yield f"  left out: {', '.join(examples)}{more} ({why})"
    if rest := groups[_REASONS:]:
        yield f"  left out: {sum(group.files for group in rest):,} more for other reasons; --json lists all"
    for sample in source.samples:
        more = "…" if sample.tokens > len(sample.opening) else ""
        yield f"  > {'│'.join(sample.opening)}{more} ({counted(sample.tokens, 'token')})"


def _named(character: str) -> str:
    glyph, code, _ = describe_character(character)
    return glyph or code


def _totals(found: Estimate) -> Iterator[str]:
    yield found.delimiters
    building = [source for source in found.sources if source.status == "to build"]
    if building:
        output = format_bytes(sum(source.output_bytes for source in building))
        cache = format_bytes(sum(source.cache_bytes for source in building))
        free = ", ".join(f"{format_bytes(disk.free_bytes)} free for {disk.folder}" for disk in found.disks)
        yield f"Disk: about {output} of output and {cache} of cached parts; {free}"
        duration = "under a second" if found.seconds < 1 else f"about {format_seconds(found.seconds)}"
        yield f"Time: {duration} on {counted(found.workers, 'core')}, start-up aside"
    elif not found.mix:
        yield "There is nothing to build."
    sampled = not all(source.exact for source in building)
    yield "Nothing was written." + (" Figures with ~ are estimated from a sample." if sampled else "")
