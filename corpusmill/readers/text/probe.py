"""Looking into a text file: what parts its documents, and whether it is something else in disguise."""

import re

from corpusmill.readers.encoding import to_text
from corpusmill.readers.fields import USUAL, Kind, note_fields
from corpusmill.readers.json import values
from corpusmill.readers.text.records import ARTICLE_TAGS, END_OF_TEXT, separator_pattern
from corpusmill.settings.model import ReadOptions

_MARKER = END_OF_TEXT.encode()
_MARKER_LINE = re.compile(rb"^[ \t]*%s[ \t\r]*$" % re.escape(_MARKER), re.MULTILINE)
_ARTICLE = re.compile(rb'\s*<doc id="[^\n]*>\r?\n')
_OBJECT = re.compile(rb'\s*(\{\s*"[^\n]*)')
_COLUMN_NAME = re.compile(r"[\w .#()/-]{0,40}")
_MAY_BE_HEADER = re.compile(rb"[^\n\t]*+\t|[^\n,;|]*+[,;|](?! )")
_LINES = 10


def choose_separator(sample: bytes, options: ReadOptions) -> str | None:
    """The pattern of what stands between a file's documents, or None if the text unit decides."""
    if options.format == "wikiextractor":
        return ARTICLE_TAGS
    if options.separator:
        return separator_pattern(options.separator)
    if options.text_unit:
        return None
    if not options.format and _ARTICLE.match(sample):
        return ARTICLE_TAGS
    return (
        separator_pattern(END_OF_TEXT) if sample.find(_MARKER) >= 0 and _MARKER_LINE.search(sample) else None
    )


def true_format(head: bytes, options: ReadOptions) -> tuple[str | None, str | None]:
    """For a file that is named as text: the format that the options show it to have, or else a warning."""
    wanted = options.text_column
    if options.text_unit and _ARTICLE.match(head):
        return None, "its <doc> tags are read as text. Pass --format wikiextractor, or --format text."
    if (found := _OBJECT.match(head)) and isinstance(record := values.parse(found[1]), dict):
        seen: dict[str, Kind] = {}
        note_fields(record, seen, 1 + max((name.count(".") for name in wanted), default=0))
        if options.records or not seen.keys().isdisjoint(wanted):
            return "jsonl", None
        return (
            None,
            "it looks like JSON lines but is read as plain text. Pass --format jsonl, or --format text.",
        )
    if not _MAY_BE_HEADER.match(head) and not wanted:
        return None, None
    first, *rest = head.split(b"\n", _LINES)[:_LINES]
    for delimiter in (b"\t", b",", b";", b"|"):
        if delimiter not in first:
            continue
        cells = [cell.strip().strip('"') for cell in to_text(first).split(delimiter.decode())]
        if not set(cells).isdisjoint(wanted):
            return "csv", None
        counts = {line.count(delimiter) for line in rest if line.strip()}
        has_header = all(map(_COLUMN_NAME.fullmatch, cells)) and delimiter + b" " not in first
        is_named = has_header and not {cell.lower() for cell in cells}.isdisjoint(USUAL)
        if is_named or (
            counts == {len(cells) - 1} and (has_header or delimiter == b"\t") and any(cells[:-1])
        ):
            return None, (
                "it looks like a table but is read as plain text. Name its text column with --text-column, "
                "or pass --format text."
            )
    return None, None
