"""Whether the files that a source leaves out, such as those of unknown formats, hold much of its data."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

from corpusmill.errors import DataError
from corpusmill.sources import names
from corpusmill.sources.splits import find_splits
from corpusmill.sources.types import Entry
from corpusmill.sources.walk import Candidate, Walk

# Left out for these reasons, a file is lost. For the others, the user, the data or a firm convention decided.
_UNDECIDED = {
    names.ARCHIVE, names.UNKNOWN_FORMAT, names.NO_SUFFIX, names.MARKDOWN, names.LIKE_A_DESCRIPTION,
    names.BESIDE_SOURCES, names.BROKEN_LINK, names.SPECIAL_FILE, names.DOUBLE_SLASH, names.HTML,
}  # fmt: skip
_UNFINISHED = {"part", "crdownload", "incomplete", "tmp"}
# A few of these describe a dataset. Many of them are one.
_DOCUMENTS = {
    "md", "mdx", "rst", "adoc", "tex", "html", "htm", "pdf", "doc", "docx", "hwp", "rtf", "odt", "epub",
}  # fmt: skip
# Named after a file that is read, these are its original or its annotations.
_COMPANIONS = _DOCUMENTS | {"xlsx", "xls", "ods", "json", "xml", "ann", "db", "sqlite", "pkl"}
_NO_TEXT = (names.NEVER_DATA - _DOCUMENTS) | names.CODE | {
    "bmp", "tif", "tiff", "ico", "heic", "avif", "eps", "ogg", "opus", "m4a", "aac", "avi", "mov", "mkv", "webm",
    "ttf", "otf", "woff", "woff2", "pyc",
    "slurm", "sbatch", "so", "exe", "cfg", "ini", "conf", "env", "jinja", "dvc", "bib", "cff",
    "dtd", "xsd", "log", "bak", "orig", "old", "swp", "sha", "sha1", "sha512", "sum", "checksum", "sig", "asc",
    "torrent", "url", "done", "npy", "npz", "pt", "pth", "ckpt", "safetensors", "gguf", "onnx", "model", "vocab",
    "tiktoken", "faiss", "index", "offsets", "bin", "jfif", "psd", "raf", "wmv", "m4v", "mpg", "flv", "wma", "eot",
    "wasm", "dll", "pid", "err", "stderr", "stdout",
}  # fmt: skip
_NO_TEXT_NAME = re.compile(
    r"(make|docker|snake|just|pip)file|version|todo|notes|install|changes|manifest(\.in)?|nohup\.out|.*~"
    r"|slurm-.*\.out|wget-log.*|.*\.log[.-][\d._-]+(gz)?|events\.out\.tfevents.*|sitemap.*\.xml(\.gz)?"
    r"|(.*[._-])?(vocab|tokenizer|tokens|labels?|classes|map|mapping|package)\.json"
)
_ARCHIVE_SUFFIX = re.compile(r"\.(7z|rar)$", re.IGNORECASE)
_FEW_DOCUMENTS, _LONG_DOCUMENT, _SIGNIFICANT_BYTES = 3, 100 << 10, 10 << 20
_COMPARED_BYTES = 16 << 10


class UnreadFiles(DataError):
    """A significant part of a source lies in files that are not read."""


def check_unread_files(walk: Walk, found: Sequence[Candidate], undeclared: Collection[str]) -> None:
    """Raises `UnreadFiles`. What a dataset card does not train on is `undeclared`, and no part of the source."""
    storage = walk.storage
    # Beside the sources, a broken link is a source itself.
    reasons = _UNDECIDED - {names.BROKEN_LINK} if walk.loose else _UNDECIDED
    suspects = [
        item
        for item in found
        if item.excluded_because in reasons and item.path not in undeclared and _may_hold_text(item.path)
    ]
    if not suspects:
        return
    around = [*found, *_in_folders(walk)]
    read = {item.path: item.entry.size for item in around if item.excluded_because is None}
    stems = {names.stem(step) for path in read for step in (path, *names.folders_above(path))}
    why_unread, total = {item.path: item.excluded_because for item in suspects}, sum(read.values())
    sizes = {item.path: size for item in suspects if (size := _unread_size(item, stems, total))}
    lost: dict[str | None, set[str]] = defaultdict(set)
    for path in real_part(sizes, read, with_validation=walk.with_validation, every_split=walk.every_split):
        lost[why_unread[path]].add(path)
    if not lost:
        return
    listed = "; ".join(f"{names.some_of(paths)} ({why})" for why, paths in lost.items())
    if walk.every_split:
        raise UnreadFiles(
            f"{storage.place()}: items may lie in {names.some_of(set().union(*lost.values()))}, which are not read. "
            "Unpack or convert them, move them away, or give the files to search for one by one."
        )
    hint = "move the folder away, or set skip = true in its table of the config."
    if read:
        unwanted = set().union(*lost.values())
        hint = f"pass {names.exclusion(storage.root, unwanted, (item.path for item in found))}"
    raise UnreadFiles(
        f"{storage.place()}: a real part of the data may lie in files that are not read: {listed}. "
        f"With --include, name all the files to read. To go without these, {hint}"
    )


def without_unpacked(walk: Walk, found: list[Candidate]) -> list[Candidate]:
    """Leave out the members that also lie unpacked. An archive that has no other text is listed as one file.

    Name and size decide. Among many files those also agree by chance, so where only some do, their starts must too.
    """
    archives: dict[str, list[Candidate]] = defaultdict(list)
    for item in found:
        if item.archive:
            archives[item.archive].append(item)
    if not archives:
        return found
    result = [item for item in found if not item.archive]
    unpacked: dict[tuple[bytes, int], list[Candidate]] = defaultdict(list)
    for item in (*result, *_in_folders(walk)):
        is_passed_over = item.excluded_because in (names.NOT_IN_CARD, names.NOT_INCLUDED)
        if item.entry.kind == "file" and not item.archive and not is_passed_over:
            unpacked[_identity(item)].append(item)
    starts = cache(lambda identity: {_start(walk, item) for item in unpacked[identity]})
    for path, members in archives.items():
        if all(_identity(item) in unpacked for item in members if _is_data(item, walk)):
            result.append(Candidate(path, Entry(path, "file"), names.UNPACKED, include_can_override=False))
            continue
        for item in members if unpacked else ():
            is_alike = item.entry.kind == "file" and _identity(item) in unpacked and _is_data(item, walk)
            if is_alike and _start(walk, item) in starts(_identity(item)):
                item.excluded_because = names.UNPACKED_MEMBER
        result += members
    return result


def _is_data(item: Candidate, walk: Walk) -> bool:
    if walk.enter_all and not item.excluded_because:  # --include names it.
        return True
    return (
        item.excluded_because != names.DESCRIPTION
        and _may_hold_text(item.path)
        and not any(map(names.is_hidden, item.path.split("/")))
    )


def _identity(item: Candidate) -> tuple[bytes, int]:
    """What a member keeps wherever it is unpacked. Programs unpack names beyond ASCII in any encoding."""
    return item.entry.name.encode("ascii", "ignore"), item.entry.size


def _start(walk: Walk, item: Candidate) -> int:
    with walk.storage.open(item.file) as stream:
        return hash(stream.read(_COMPARED_BYTES))


def _in_folders(walk: Walk) -> Iterator[Candidate]:
    """What lies in the folders beside loose files. A fault there is its own source's."""
    if not walk.loose:
        return
    ancestors = [real] if (real := walk.storage.real_path()) else []
    with suppress(DataError, OSError):
        yield from (
            item
            for item in replace(walk, loose=False, enter_all=False).folder("", ancestors)
            if "/" in (item.archive or item.path)
        )


def _unread_size(item: Candidate, stems: set[str], total: int) -> int:
    """A 7-Zip or RAR file counts as unpacked if its name lies beside it, and there is enough data."""
    if item.entry.kind != "file":  # Its size is unknown.
        is_data = item.entry.kind == "broken link" or names.suffix(item.path) in names.FORMATS
        return _SIGNIFICANT_BYTES if is_data else 0
    is_named = item.excluded_because == names.ARCHIVE and item.path.rpartition(".")[0] in stems
    return 0 if is_named and total >= item.entry.size else item.entry.size


def _is_document(path: str) -> bool:
    why = names.why_not_data(path.rpartition("/")[2])
    return names.suffix(path) in _DOCUMENTS or why in (names.DESCRIPTION, names.LIKE_A_DESCRIPTION)


def real_part(
    unread: Mapping[str, int],
    read: Mapping[str, int],
    is_document: Callable[[str], bool] = _is_document,
    *,
    with_validation: bool = False,
    every_split: bool = False,
) -> list[str]:
    """The unread files that hold a significant share of the data. Both kinds are given as sizes by path.

    With `every_split`, as for a benchmark, a test split counts, and so does data of any size.
    """
    stems = {*read, *map(names.stem, read)}
    plain = {path: _ARCHIVE_SUFFIX.sub("/data", path) for path in unread}
    splits = find_splits([] if every_split else [*read, *plain.values()])
    held_out = splits.held_out - splits.validation if with_validation else splits.held_out
    lost = [
        path
        for path in unread
        if _may_hold_text(path) and plain[path] not in held_out and not _is_companion(path, stems)
    ]
    documents, data = ([path for path in lost if is_document(path) == kind] for kind in (True, False))
    if len(documents) <= _FEW_DOCUMENTS:
        documents = [
            path for path in documents if unread[path] > _LONG_DOCUMENT and names.suffix(path) != "pdf"
        ]
    total = sum(read.values())
    size = sum(unread[path] for path in data)
    lost = data if every_split or size * 100 > total or size >= _SIGNIFICANT_BYTES else []
    return lost + documents if sum(unread[path] for path in documents) * 10 > total else lost


def _may_hold_text(path: str) -> bool:
    if names.suffix(path) in _UNFINISHED:
        return names.suffix(path.rpartition(".")[0]) in names.FORMATS
    is_auxiliary = names.suffix(path) in _NO_TEXT or _NO_TEXT_NAME.fullmatch(path.rpartition("/")[2].lower())
    return not is_auxiliary and not names.may_be_metadata(path)


def _is_companion(path: str, stems: set[str]) -> bool:
    return names.suffix(path) in _COMPANIONS | _UNFINISHED and path.rpartition(".")[0] in stems
