"""What makes a document in a source's text files, when the user has not said."""

import re
from collections.abc import Sequence
from statistics import median

from corpusmill.errors import DataError
from corpusmill.readers import streams
from corpusmill.readers.layout import MB, Layout
from corpusmill.readers.text.lines import text_pieces
from corpusmill.settings.model import TextUnit
from corpusmill.sources import names
from corpusmill.sources.locations import Storage
from corpusmill.sources.types import InputFile

_FILES, _BYTES = 16, 256 << 10  # The sample.
_LONGEST_BOOK = 8 * MB
_LONGEST_ARTICLE = 50  # Lines, where no blank ones part them.
_SHARD = re.compile(
    r"(?<![a-z])(part|shard|chunk|split|dump|corpus|data|train|lines|wiki(?=_\d\d$))(?![a-z])"
)


def choose_unit(storage: Storage, files: Sequence[tuple[InputFile, Layout]], *, among: int = 0) -> TextUnit:
    """A file for a folder of books or articles, a paragraph where blank lines part documents, else a line.

    If these are only some of the source's text files, `among` says how many it has.
    """
    total = among or len(files)
    sample = (
        [files[index * len(files) // _FILES] for index in range(_FILES)] if len(files) > _FILES else files
    )
    counts = [_count_lines(storage, file, layout) for file, layout in sample]
    lines, gaps = (sum(column) for column in zip(*counts, strict=True))
    has_paragraphs = gaps * 100 >= lines and (gaps > 1 or 0 < lines <= 20 * gaps)

    shards = sum(bool(_SHARD.search(names.stem(file.path.rpartition("/")[2]).lower())) for file, _ in sample)
    size = median(file.size * (4 if layout.compression else 1) for file, layout in sample)
    if total > 1 and shards * 2 <= len(sample) and size <= _LONGEST_BOOK:
        are_articles = total > 2 and median(count[0] for count in counts) <= _LONGEST_ARTICLE
        if has_paragraphs or are_articles:
            return "file"
    return "paragraph" if has_paragraphs else "line"


def refuse_other_guess(source: str, now: TextUnit | None, before: TextUnit | None) -> None:
    """Fail if the guessed unit is not that of the output which would be replaced."""
    if now and before and now != before:
        raise DataError(
            f"its output has a document for each {before}, but its text files now look as if they had "
            f"one for each {now}. Pass --text-unit {before} to keep that, or --text-unit {now} to change it.",
            source=source,
        )


def _count_lines(storage: Storage, file: InputFile, layout: Layout) -> tuple[int, int]:
    """The lines with text at the start of a file, and the blank gaps between them."""
    with storage.open(file) as stream:
        head = streams.first_bytes(text_pieces(stream, layout, _BYTES, storage.place(file.path)), _BYTES)
    marks = "".join("x" if line.strip() else " " for line in head.split(b"\n"))
    return marks.count("x"), marks.strip().count(" x")
