"""`corpusmill run --dry-run`."""

import sys
from collections.abc import Iterator
from functools import partial

from corpusmill.cli.display import print_plan, print_table, say_problems
from corpusmill.cli.exits import print_lines
from corpusmill.estimate.dry_run import Estimate, SourceEstimate, estimate
from corpusmill.estimate.sample import PERCENTILES
from corpusmill.report.figures import (
    counted,
    describe_character,
    format_count,
    format_growth,
    format_seconds,
    format_share,
    group_left_out,
)
from corpusmill.report.wording import list_errors
from corpusmill.settings import Settings
from corpusmill.text import format_bytes

_REASONS, _EXAMPLES, _CHARACTERS = 8, 3, 8


def dry_run(settings: Settings, *, as_json: bool) -> int:
    found = estimate(settings)
    if as_json:
        print(found.model_dump_json(indent=1, ensure_ascii=True))
    else:
        rows = [
            {"source": its.source, "status": its.status, "format": its.format or ""} | _sizes([its])
            for its in found.sources
        ]
        print_table(rows, {"source": "total"} | _sizes(found.sources), labels=3)
        if usable := [source for source in found.sources if source.tokens]:
            print()
            print_table(list(map(_fit, usable)), collapse_padding=True)
        details = (line for source in found.sources for line in _details(source))
        print_lines("", *details, "")
        for mix in (mix for mix in found.mixes if mix.sources):
            print_plan(mix, is_estimate=any(source.status != "current" for source in found.sources))
            print_lines(*([f"not current: {mix.reason}"] if mix.reason else []), "")
        print_lines(*_totals(found))
    sys.stdout.flush()
    say_problems(found, "would fail")
    return 1 if list_errors(found) else 0


def _count(count: int, *, exact: bool) -> str:
    return f"{count:,}" if exact else f"~{format_count(count)}"


def _sizes(sources: list[SourceEstimate]) -> dict[str, str]:
    known = [source for source in sources if not source.error]
    exact = all(source.exact for source in known)
    return {
        "input": format_bytes(sum(source.input_bytes for source in sources)),
        "documents": _count(sum(source.documents for source in known), exact=exact) if known else "",
        "tokens": _count(sum(source.tokens for source in known), exact=exact) if known else "",
    }


def _fit(source: SourceEstimate) -> dict[str, str]:
    """How the tokenizer and the split suit a source."""
    about, names = "" if source.exact else "~", [f"p{percent}" for percent in PERCENTILES]
    lengths = [format_count(source.lengths[name]) if source.lengths else "" for name in names]
    return {
        "source": source.source,
        "bytes/\ntoken": f"{about}{source.bytes_per_token:.2f}",
        "unknown": about + format_share(source.unknown_rate, 1),
        **dict(zip([f"length\n{names[0]}", *names[1:]], lengths, strict=True)),
        "val\ndocs": _count(source.val_documents, exact=source.exact),
        "val\ntokens": _count(source.val_tokens, exact=source.exact),
    }


def _details(source: SourceEstimate) -> Iterator[str]:
    fields = f", text from {', '.join(map(repr, source.text_fields))}" if source.text_fields else ""
    yield f"{source.source}: {counted(source.files, 'file')}{fields}"
    if source.reason:
        yield f"  not current: {source.reason}"
    if source.dropped:
        drops = (f"{_count(count, exact=source.exact)} {why}" for why, count in source.dropped.items())
        yield f"  dropped: {', '.join(drops)}"
    count_of, unit = partial(_count, exact=source.exact), "tokens" if source.tokens else "bytes"
    for why, alone in source.dropped_alone.items():
        yield f"  {why}: {count_of(source.dropped_tokens[why])} {unit}; it alone drops {count_of(alone)} documents"
    for name, count in source.edited.items():
        yield f"  edit {name}: {count_of(count)} documents, {format_growth(source.edited_bytes[name])}"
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
    for sample in source.samples if source.tokens else ():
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
    elif not found.mixes:
        yield "There is nothing to build."
    sampled = not all(source.exact for source in building)
    yield "Nothing was written." + (" Figures with ~ are estimated from a sample." if sampled else "")
