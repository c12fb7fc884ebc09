"""What a file's name says about it: its format, whether it is data, its shard number, and the globs that match it."""

import fnmatch
import glob
import re
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from corpusmill.errors import Diagnostic

FORMATS = {
    "parquet": "parquet", "pq": "parquet", "parq": "parquet",
    "arrow": "arrow", "arrows": "arrow", "feather": "arrow", "ipc": "arrow",
    "jsonl": "jsonl", "ndjson": "jsonl", "jsonlines": "jsonl", "json": "json",
    "csv": "csv", "tsv": "csv",
    "txt": "text", "text": "text", "md": "text",
    "warc": "warc", "wet": "wet", "html": "html", "htm": "html",
}  # fmt: skip
CODE = {
    "py", "pyi", "pyx", "js", "jsx", "mjs", "ts", "tsx", "vue", "css", "scss", "less", "c", "h", "cc", "cpp", "cxx",
    "hpp", "cu", "cs", "java", "kt", "scala", "go", "rs", "swift", "m", "dart", "zig", "php", "rb", "pl", "lua", "r",
    "jl", "hs", "ml", "ex", "erl", "clj", "lisp", "f90", "asm", "sh", "bash", "bat", "ps1", "cmake", "yaml", "yml",
    "toml",
}  # fmt: skip
_COMPRESSED = {"gz", "gzip", "zst", "zstd", "bz2", "bzip2", "xz"}

# Reasons for leaving a file out. Files left out for those in `_MAY_HOLD_TEXT` get a warning.
DESCRIPTION = "a description, not data"
ARCHIVE = "a 7-Zip or RAR archive; unpack it to have it read"
UNPACKED = "an archive whose text, if it has any, lies beside it"
UNPACKED_MEMBER = "it lies unpacked beside its archive"
NOT_INCLUDED = "not matched by --include"
UNKNOWN_FORMAT = "not a known data format; --include reads it"
NO_SUFFIX = "it has no suffix; --include reads it"
NO_TEXT_FIELD = "it holds no text field"
BESIDE_SOURCES = "it lies beside the sources; move it into one to have it read"
LIKE_A_DESCRIPTION = "named as a description is; --include reads it"
HIDDEN = "hidden; --include reads it"
MARKDOWN = "Markdown beside a larger amount of other data; --include reads it"
HTML = "HTML beside other data; --include reads it"
BESIDE_WARC = "a WET file beside its WARC file"
NOT_IN_CARD = "the dataset card does not name it; --include reads it"
NOT_TRAIN_IN_CARD = "the dataset card gives it to another config or split; --include reads it"
NOT_IN_STATE = "not listed in state.json"
OTHER_SAVED_SPLIT = "a split beside train; --include reads it"
PREPARED_BY_DATASETS = "what load_dataset has prepared; give this folder as the input to have it read"
BROKEN_LINK = "a link that is broken or makes a loop"
SPECIAL_FILE = "not a regular file"
DOUBLE_SLASH = "its key holds //; copy it to a key without that to have it read"
_MAY_HOLD_TEXT = {
    ARCHIVE, UNKNOWN_FORMAT, NO_SUFFIX, NO_TEXT_FIELD, BESIDE_SOURCES, LIKE_A_DESCRIPTION, HIDDEN, MARKDOWN,
    NOT_IN_CARD, NOT_TRAIN_IN_CARD, NOT_IN_STATE, OTHER_SAVED_SPLIT, PREPARED_BY_DATASETS, BROKEN_LINK,
    SPECIAL_FILE, DOUBLE_SLASH, HTML,
}  # fmt: skip

# What often lies beside data, and is not data even where --format is given.
NEVER_DATA = {
    "png", "jpg", "jpeg", "gif", "svg", "webp", "pdf", "mp3", "mp4", "wav", "flac", "py", "ipynb", "sh",
    "yaml", "yml", "toml", "lock", "idx", "md5", "sha256", "part", "crdownload", "incomplete", "tmp",
}  # fmt: skip
_ARCHIVES = {"zip", "tar", "tgz"}
_DATA_SUFFIXES = FORMATS.keys() | _ARCHIVES
_ARCHIVE_STEP = re.compile(rf"(?i)\.(?:zip|tgz|tar(?:\.(?:{'|'.join(sorted(_COMPRESSED))}))?)(?=/)")
_TOOL_NAMES = {"__macosx", "__pycache__", "lost+found", "_temporary", "_delta_log", "_spark_metadata"}
_TOOL_NAMES |= {"_success", "_metadata", "_common_metadata", "thumbs.db", "desktop.ini"}
_DESCRIPTION = re.compile(
    r"(read_?me([._-][\w-]{1,8})?|licen[cs]es?([._-](mit|apache|bsd|gpl|cc|data|code)[\w.-]*)?|copying"
    r"|notice|citation|changelog|contributing|code_of_conduct|authors|data(set)?_?card|requirements"
    r"|(md5|sha\d*|check)sums?)(\.(md|txt|text|rst|cff))?|dataset_(infos?|dict)\.json"
)
_METADATA = re.compile(
    r"(.*[._-])?(meta|metadata|info|config|stats|statistics|manifest|index|schema|state|summary|croissant)\.json"
)
# Unless they are in capitals, these names may as well be a document's title or a table's subject.
_PLAIN_WORD = re.compile(r"copying|notice|citation|changelog|contributing|authors|licen[cs]es")
_LARGEST_DESCRIPTION = 1 << 20
_MOST_GLOBS = 10
# Shards, as in train-00001-of-00042.parquet and part-7.jsonl. Hugging Face once added a hash.
_SHARD_OF_TOTAL = re.compile(r"[._-]?(\d{1,7})-of-(\d{1,7})(?:-[0-9a-f]{8,})?")
_NUMBERED_SHARD = re.compile(r"(?:part|shard|chunk)[._-]?(\d{1,6})(?!\d)")
_MOST_SHARD_WARNINGS = 10


def is_compressed(name: str) -> bool:
    return name.rpartition(".")[2].lower() in _COMPRESSED and "." in name


def is_archive(path: str) -> bool:
    """Whether the name is that of a ZIP or tar file."""
    return suffix(path) in _ARCHIVES


def archives_above(path: str) -> list[str]:
    """`a.zip` for `a.zip/b/c`, unless that is a folder: only the names are looked at."""
    return [path[: found.end()] for found in _ARCHIVE_STEP.finditer(path)]


def suffix(path: str) -> str:
    """The suffix that tells the format, in lower case: `jsonl` for `A.JSONL.gz`, empty if there is none."""
    stem, _, last = path.rpartition("/")[2].rpartition(".")
    if (last := last.lower()) in _COMPRESSED:
        stem, _, last = stem.lower().rpartition(".")
    return last if stem else ""


def stem(name: str) -> str:
    """The name without the suffixes of its format or archive, and its compression."""
    if is_compressed(name):
        name = name.rpartition(".")[0]
    return name.rpartition(".")[0] if suffix(name) in _DATA_SUFFIXES else name


def ending(path: str) -> str:
    """The suffixes of the format and the compression, such as `.jsonl.gz`."""
    return path[len(stem(path)) :]


def folders_above(path: str) -> list[str]:
    """`a` and `a/b` for `a/b/c`."""
    return [path[:at] for at, character in enumerate(path) if character == "/"]


def is_hidden(name: str) -> bool:
    lower = name.lower()
    return (
        lower.startswith((".", "~$", "_committed_", "_started_"))
        or lower.endswith(".crc")
        or lower in _TOOL_NAMES
    )


def may_be_metadata(path: str) -> bool:
    """Whether the name is one that descriptions have, though only the content can tell."""
    return _METADATA.fullmatch(path.rpartition("/")[2].lower()) is not None


def is_code(path: str) -> bool:
    return suffix(path) in CODE | {"sql"} or path.lower().endswith(("makefile", "dockerfile"))


def may_have_any_format(path: str) -> bool:
    """Whether a file of unknown suffix can be what --format says, as a picture or a script cannot."""
    return suffix(path) not in NEVER_DATA


def why_not_data(name: str, size: int = 0) -> str | None:
    """Why a file of this name is left out. One without a suffix is not: its neighbours decide."""
    kind = suffix(name)
    if is_hidden(name):
        is_users = name.startswith(".") and not name.startswith("._") and FORMATS.get(kind, "json") != "json"
        return HIDDEN if is_users else "a hidden or tool file"
    if _DESCRIPTION.fullmatch(name.lower()):
        is_plain_word = (
            kind in FORMATS and _PLAIN_WORD.fullmatch(stem(name).lower()) and not stem(name).isupper()
        )
        return LIKE_A_DESCRIPTION if is_plain_word or size > _LARGEST_DESCRIPTION else DESCRIPTION
    if name.startswith("cache-") and name.endswith(".arrow"):
        return "a cache file of the datasets library"
    if kind in ("7z", "rar"):
        return ARCHIVE
    if FORMATS.get(kind) == "html":
        return HTML
    return UNKNOWN_FORMAT if kind and kind not in _DATA_SUFFIXES else None


def warn_of_left_out(left_out: Iterable[Sequence[str]]) -> list[str]:
    """A warning if files were left out that may well hold text, as descriptions and tools' files do not."""
    by_reason = defaultdict(list)
    for path, why in left_out:
        if why in _MAY_HOLD_TEXT and not (why in (NO_TEXT_FIELD, NOT_IN_CARD) and may_be_metadata(path)):
            by_reason[why].append(path)
    if not by_reason:
        return []
    count = sum(map(len, by_reason.values()))
    examples = ", ".join(f"{some_of(paths)} ({why})" for why, paths in by_reason.items())
    warning = (
        f"files not read: {count:,}, such as {examples}. --exclude leaves them out without this warning."
    )
    return [Diagnostic("files_not_read", warning)]


def some_of(items: Iterable[str], limit: int = 3) -> str:
    """The first few, for a message: `a, b, c and 4 more`."""
    listed = sorted(items)
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit:,} more" if len(listed) > limit else "")


def matcher(globs: Sequence[str], root: str = "") -> Callable[[str], bool]:
    """A test for whether any glob matches a path, a folder above it or a name in it, in any case.

    A glob that starts with `root`, the source's location, matches only from there.
    """
    plain = {_casefolded(each).removeprefix("./").rstrip("/") for each in globs}
    plain |= {each.replace("**/", "") for each in plain}
    pattern = re.compile("|".join(map(fnmatch.translate, plain)))
    start = _casefolded(root).rstrip("/") + "/"
    rooted = [re.compile(fnmatch.translate(each[len(start) :])) for each in plain if each.startswith(start)]

    def matches(path: str) -> bool:
        names = _casefolded(path).split("/")
        above = ["/".join(names[: n + 1]) for n in range(len(names))]
        return any(form in plain or pattern.match(form) for form in names + above[1:]) or any(
            each.match(form) for each in rooted for form in above
        )

    return matches if globs else lambda path: False


def exclusion(root: str, unwanted: Collection[str], paths: Iterable[str]) -> str:
    """Flags that leave out just these of a source's files, and no other source's. Of very many, the first."""
    globs = sorted(map(glob.escape, unwanted))
    if len(globs) > 3:
        rest = set(paths).difference(unwanted)
        endings = {f"*{ending(path) or '.' + suffix(path)}" for path in unwanted}
        for wider in (endings, {glob.escape(path.partition("/")[0]) for path in unwanted}):
            if len(wider) >= min(len(globs), _MOST_GLOBS + 1):  # Each glob is tried on each path.
                continue
            matches = matcher([f"{root}/{each}" for each in wider], root)
            if all(map(matches, unwanted)) and not any(map(matches, rest)):
                globs = sorted(wider)
    flags = " ".join(shlex.join(["--exclude", f"{root.rstrip('/')}/{each}"]) for each in globs[:_MOST_GLOBS])
    more = len(globs) - _MOST_GLOBS
    return flags + (f" and the like for {more:,} more" if more > 0 else "")


def _casefolded(text: str) -> str:
    return unicodedata.normalize("NFC", text).lower()


def split_total(path: str) -> tuple[str, int]:
    """The path without its `-1-of-42`, and the 42. A file without one is a series of 1."""
    found = "-of-" in path and _SHARD_OF_TOTAL.search(path)
    return (path[: found.start()] + path[found.end() :], int(found[2])) if found else (path, 1)


def warn_of_missing_shards(read: Iterable[str], present: Iterable[str]) -> list[str]:
    """A warning for each series of shards that is read and has gaps.

    A shard that is present and left out is not missing.
    """
    series: dict[tuple[str, str, int], dict[int, str]] = defaultdict(dict)
    for path in present:
        if found := ("-of-" in path and _SHARD_OF_TOTAL.search(path)) or _NUMBERED_SHARD.search(
            path, path.rfind("/") + 1
        ):
            total = int(found[2]) if found.re is _SHARD_OF_TOTAL else 0
            series[path[: found.start()], stem("_" + path[found.end() :]), total][int(found[1])] = path
    is_read, warnings = set(read if series else ()), list[str]()
    for (_, _, total), shards in series.items():
        first = int(0 not in shards and total in shards) if total else min(shards)
        count = total or max(shards) - first + 1
        if len(shards) < count and not is_read.isdisjoint(shards.values()):
            missing = next(number for number in range(first, first + count) if number not in shards)
            warning = (
                f"shards missing: {count - len(shards):,} of the {count:,} like {shards[min(shards)]}, first "
                f"number {missing}. The download may be incomplete."
            )
            warnings.append(Diagnostic("shards_missing", warning))
    return warnings[:_MOST_SHARD_WARNINGS]
