"""Looking into a text file: what parts its documents, and whether it is something else in disguise."""

import csv
import re

from corpusmill.readers.encoding import to_text
from corpusmill.readers.fields import USUAL
from corpusmill.readers.json import values
from corpusmill.readers.json.probe import json_format
from corpusmill.readers.text.records import ARTICLE_TAGS, END_OF_TEXT, separator_pattern
from corpusmill.settings.model import ReadOptions

_MARKER = END_OF_TEXT.encode()
_MARKER_LINE = re.compile(rb"^[ \t]*%s[ \t\r]*$" % re.escape(_MARKER), re.MULTILINE)
_ARTICLE = re.compile(rb'\s*<doc id="[^\n]*>\r?\n')
# The start of an object, of an array of objects or strings, or of a string with an escape, as no quotation has.
_OBJECT = re.compile(rb'\s*+(?:[\[{]\s*+){1,2}"|"[^\n"\\]*+\\[n"u]')
_OBJECT_SOON = re.compile(rb"(?:[^\n]*+\n)??(?:%s)" % _OBJECT.pattern)  # The first line may be a broken one.
_COLUMN_NAME = re.compile(r"[\w .#()/-]{0,40}")
_LABEL = re.compile(r"[\w-]+", re.ASCII)  # An id or a class, at one end of a row.
_LIST_MARK = re.compile(r"[^\w\s]|\(?\w{1,3}[.)]|\D{1,30}:")  # A bullet, a number or a speaker, before a tab.
_MAY_BE_HEADER = re.compile(rb"[^\n\t]*+\t|[^\n,;|]*+[,;|](?! )|[a-z_]++(?:[,;] [a-z_]++)++\r?\n")
_LINES, _TABLE_BYTES = 10, 64 << 10  # What is looked at, for JSON lines and for a table.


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


def true_format(head: bytes, options: ReadOptions, *, is_whole: bool) -> tuple[str, str | None]:
    """The format of a file that is named as text, and a doubt about it if that is `text`.

    JSON, and a table with a usual text column, are read as such unless the user says what a text's documents are.
    """
    if options.text_unit and _ARTICLE.match(head):
        return "text", "its <doc> tags are read as text. Pass --format wikiextractor, or --format text."
    is_text = bool(options.text_unit or options.separator)
    if _is_json(head, is_whole):
        if is_text and not (options.text_column or options.records or options.chat):
            return (
                "text",
                "it looks like JSON but is read as plain text. Pass --format jsonl, or --format text.",
            )
        return json_format(head, "jsonl"), None
    if not _MAY_BE_HEADER.match(head) and not options.text_column:
        return "text", None
    lines = [to_text(line) for line in head[:_TABLE_BYTES].splitlines() if line.strip()]
    for delimiter in "\t,;|":
        if not lines or delimiter not in lines[0]:
            continue
        cells = [cell.strip().strip('"') for cell in lines[0].split(delimiter)]
        if not set(cells).isdisjoint(options.text_column):
            return "csv", None
        is_tight = f"{delimiter} " not in lines[0]
        has_header = all(map(_COLUMN_NAME.fullmatch, cells)) and (
            is_tight or all(map(str.isidentifier, cells))
        )
        is_named = has_header and not {cell.lower() for cell in cells}.isdisjoint(USUAL)
        has_label = cells[0].isdigit() or (is_tight and any(map(_LABEL.fullmatch, (cells[0], cells[-1]))))
        is_list = len(cells) == 2 and _LIST_MARK.fullmatch(cells[0])
        if is_list or not (has_header or has_label or delimiter == "\t"):
            continue
        rows, share = _fitting_rows(lines, delimiter)
        if is_named and share >= 0.9 and not is_text:
            return "csv", None
        if (is_named and share >= 0.5) or (rows > 1 and share >= 0.9):
            return "text", (
                f"it looks like a table, whose first row is {lines[0][:80]!r}. Name its text column with "
                "--text-column; without a header, first add a line that names the columns. If it is plain text, "
                f"pass {'--format text' if is_text else '--text-unit line, paragraph or file'}."
            )
    return "text", None


def _is_json(head: bytes, is_whole: bool) -> bool:
    """Whether most of the first lines are JSON objects, or the file is one value that starts with an object."""
    if not _OBJECT_SOON.match(head):
        return False
    lines = [line for line in head.split(b"\n", _LINES)[:_LINES] if line.strip()]
    objects = sum(bool(_OBJECT.match(line)) and values.parse(line) is not values.NOT_JSON for line in lines)
    if objects * 2 > len(lines):
        return True
    if is_whole:
        return bool(_OBJECT.match(head)) and values.parse(head) is not values.NOT_JSON
    return all(map(_OBJECT.match, lines)) or (bool(_OBJECT.match(head)) and json_format(head, None) == "json")


def _fitting_rows(lines: list[str], delimiter: str) -> tuple[int, float]:
    """How many rows below the first have as many cells as it has, and their share. An indent is no cell."""
    fits = []
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
        first, *rows = csv.reader(lines, delimiter=delimiter, quoting=quoting)
        count = sum(len(row) == len(first) and sum(map(bool, row)) > 1 for row in rows)
        fits.append((count, count / max(len(rows), 1)))
    return max(fits, key=lambda fit: fit[::-1])
