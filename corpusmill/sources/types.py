"""A source, and the files that it holds."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class Source:
    """A body of text that becomes one dataset."""

    name: str
    location: str = field(repr=False)  # An absolute path or a URL, which may hold credentials.
    loose: bool = False  # Only the files directly in `location`; its folders are other sources.
    # Loose, and no file is plainly data. Only its archives are read, and its unread files are reported.
    stray: bool = False


class Entry(NamedTuple):
    """What lies under one name in a folder."""

    name: str
    kind: Literal["file", "folder", "broken link", "special file"]
    size: int = 0
    version: str = ""
    is_link: bool = False
    stamp: str = ""


class InputFile(NamedTuple):
    path: str  # Within the source, with forward slashes.
    size: int
    version: str  # Changes when the content does: the mtime in nanoseconds, or an object's ETag.
    # Tells it from another file of the same name, size and version. Moving its folder keeps it.
    stamp: str = ""


@dataclass(frozen=True)
class Listing:
    """What a source holds, found without opening its data files."""

    source: Source
    files: list[InputFile]  # In reading order.
    left_out: list[tuple[str, str]]  # (path, why)
    is_file: bool = False  # The source's location is its one file or archive, not a folder.
    notes: list[str] = field(default_factory=list)  # Choices to tell the user, such as a card's config.
    warnings: list[str] = field(default_factory=list)  # What may be wrong, such as files that are not read.
    validation: frozenset[str] = frozenset()  # Under --split given, the paths of its own validation files.
    is_complete: bool = False  # It is all of the source, and not some files that are looked up again.
    pinned: str | None = None  # For an hf:// source, its URL at the commit that was listed.
