"""Whether the files that a source leaves out, such as archives and unknown formats, hold much of its data."""

import lzma
import re
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from corpusmill.errors import DataError
from corpusmill.sources import names
from corpusmill.sources.locations import Storage
from corpusmill.sources.splits import find_splits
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
_ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar|tgz|7z|rar)(\.\w+)?(?=/|$)", re.IGNORECASE)
_FEW_DOCUMENTS, _LONG_DOCUMENT, _SIGNIFICANT_BYTES = 3, 100 << 10, 10 << 20
_TAR_BYTES = 16 << 20  # A tar file has no table of contents, and this much of it is looked through.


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
    neighbours = _Neighbours([*found, *(_in_folders(walk) if walk.loose else ())])
    sizes, holders = dict[str, int](), dict[str, Candidate]()
    for item in suspects:
        sizes |= (unread := _unread_in(item, storage, neighbours))
        holders |= dict.fromkeys(unread, item)
    lost: dict[str | None, set[str]] = defaultdict(set)
    for path in real_part(
        sizes,
        neighbours.read,
        is_document,
        with_validation=walk.with_validation,
        every_split=walk.every_split,
    ):
        lost[holders[path].excluded_because].add(holders[path].path)
    if not lost:
        return
    listed = "; ".join(f"{names.some_of(paths)} ({why})" for why, paths in lost.items())
    if walk.every_split:
        raise UnreadFiles(
            f"{storage.place()}: items may lie in {names.some_of(set().union(*lost.values()))}, which are not read. "
            "Unpack or convert them, move them away, or give the files to search for one by one."
        )
    hint = "move the folder away, or set skip = true in its table of the config."
    if neighbours.read:
        unwanted = set().union(*lost.values())
        hint = f"pass {names.exclusion(storage.place(), unwanted, (item.path for item in found))}"
    raise UnreadFiles(
        f"{storage.place()}: a real part of the data may lie in files that are not read: {listed}. "
        f"With --include, name all the files to read. To go without these, {hint}"
    )


def _in_folders(walk: Walk) -> Iterator[Candidate]:
    """What lies in the folders beside loose files. A fault there is its own source's."""
    ancestors = [real] if (real := walk.storage.real_path()) else []
    with suppress(DataError, OSError):
        yield from (
            item
            for item in replace(walk, loose=False, enter_all=False).folder("", ancestors)
            if "/" in item.path
        )


class _Neighbours:
    """The other files of the source, with which the unread ones are compared."""

    def __init__(self, found: Sequence[Candidate]) -> None:
        self.read = {item.path: item.entry.size for item in found if item.excluded_because is None}
        self.size = sum(self.read.values())
        self.stems = {names.stem(step) for path in self.read for step in (path, *names.folders_above(path))}
        self.identities = {
            _identity(item.path, item.entry.size)
            for item in found
            if item.excluded_because != names.NOT_IN_CARD
        }


def _unread_in(item: Candidate, storage: Storage, neighbours: _Neighbours) -> dict[str, int]:
    """A file's size by its path; for an archive, those of its members that are not unpacked."""
    if item.entry.kind != "file":  # Its size is unknown.
        is_data = item.entry.kind == "broken link" or names.suffix(item.path) in names.FORMATS
        return {item.path: _SIGNIFICANT_BYTES} if is_data else {}
    if item.excluded_because != names.ARCHIVE:
        return {item.path: item.entry.size}
    members, are_all = _members(storage, item)
    texts = {path: size for path, size in members.items() if _is_data_member(path)}
    unread = {
        f"{item.path}/{path}": size
        for path, size in texts.items()
        if _identity(path, size) not in neighbours.identities
    }
    if are_all and not unread:
        item.excluded_because = names.UNPACKED
    if are_all or (members and not texts):
        return unread
    # Its unseen members count as unpacked if its start or its name lies beside it, and there is enough data.
    has_begun = bool(members) or names.stem(item.path).rpartition(".")[0] in neighbours.stems
    return (
        unread if has_begun and neighbours.size >= item.entry.size else {f"{item.path}/data": item.entry.size}
    )


def real_part(
    unread: Mapping[str, int],
    read: Mapping[str, int],
    is_document: Callable[[str], bool],
    *,
    with_validation: bool = False,
    every_split: bool = False,
) -> list[str]:
    """The unread files that hold a significant share of the data. Both kinds are given as sizes by path.

    With `every_split`, as for a benchmark, a test split counts, and so does data of any size.
    """
    stems = {*read, *map(names.stem, read)}
    plain = {path: _ARCHIVE_SUFFIX.sub("", path) for path in unread}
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


def is_document(path: str) -> bool:
    why = names.why_not_data(path.rpartition("/")[2])
    return names.suffix(path) in _DOCUMENTS or why in (names.DESCRIPTION, names.LIKE_A_DESCRIPTION)


def _is_companion(path: str, stems: set[str]) -> bool:
    return names.suffix(path) in _COMPANIONS | _UNFINISHED and path.rpartition(".")[0] in stems


def _is_data_member(path: str) -> bool:
    *folders, name = path.split("/")
    is_hidden = any(names.is_hidden(step) for step in (*folders, name) if step != ".")
    return not is_hidden and names.why_not_data(name) != names.DESCRIPTION and _may_hold_text(path)


def _identity(path: str, size: int) -> tuple[bytes, int]:
    """What a member keeps wherever it is unpacked. Archives spell names beyond ASCII in any encoding."""
    return path.rpartition("/")[2].encode("ascii", "ignore"), size


def _members(storage: Storage, archive: Candidate) -> tuple[dict[str, int], bool]:
    """The sizes of an archive's first files, and whether those are all. None are known of 7-Zip and RAR."""
    members: dict[str, int] = {}
    with storage.open(archive.file) as stream:
        try:
            if names.suffix(archive.path) == "zip":
                infos = zipfile.ZipFile(stream).infolist()
                return {info.filename: info.file_size for info in infos if not info.is_dir()}, True
            with tarfile.open(fileobj=stream) as tar:
                for member in tar:
                    if member.isfile():
                        members[member.name] = member.size
                    if member.offset_data + member.size > _TAR_BYTES:
                        return members, False
        except (zipfile.BadZipFile, tarfile.TarError, EOFError, ValueError, zlib.error, lzma.LZMAError):
            return {}, False
    return members, True
