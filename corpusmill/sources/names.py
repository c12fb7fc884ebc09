"""What a file's name says about it."""

import fnmatch
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

FORMATS = {
    "parquet": "parquet", "pq": "parquet", "parq": "parquet",
    "arrow": "arrow", "arrows": "arrow", "feather": "arrow", "ipc": "arrow",
    "jsonl": "jsonl", "ndjson": "jsonl", "jsonlines": "jsonl", "json": "json",
    "csv": "csv", "tsv": "csv",
    "txt": "text", "text": "text", "md": "text",
}  # fmt: skip
_COMPRESSED = {"gz", "gzip", "zst", "zstd", "bz2", "bzip2", "xz"}
ARCHIVE = "an archive; unpack it to have it read"
UNKNOWN_FORMAT = "not a known data format; --include reads it"
NO_SUFFIX = "it has no suffix; --include reads it"
NO_TEXT_FIELD = "it holds no text field"
BESIDE_SOURCES = "it lies beside the sources; move it into one to have it read"
_DOUBTFUL = {ARCHIVE, UNKNOWN_FORMAT, NO_SUFFIX, NO_TEXT_FIELD, BESIDE_SOURCES}
_ARCHIVES = {"zip", "tar", "tgz", "7z", "rar"}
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
_TRAIN = re.compile(r"(?<![a-z])train(ing)?(set)?(?![a-z])")
_HELD_OUT = re.compile(r"(?<![a-z])(test(ing)?|val(id(ation)?)?|dev|eval(uation)?)(set)?(?![a-z])")


def is_compressed(name: str) -> bool:
    return name.rpartition(".")[2].lower() in _COMPRESSED and "." in name


def suffix(path: str) -> str:
    """The suffix that tells the format, in lower case: `jsonl` for `A.JSONL.gz`, empty if there is none."""
    name = path.rpartition("/")[2]
    if is_compressed(name):
        name = name.rpartition(".")[0]
    stem, _, last = name.rpartition(".")
    return last.lower() if stem else ""


def stem(name: str) -> str:
    """The name without the suffixes of its format and compression."""
    if is_compressed(name):
        name = name.rpartition(".")[0]
    return name.rpartition(".")[0] if suffix(name) in FORMATS else name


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


def warn_of_left_out(left_out: Iterable[Sequence[str]]) -> list[str]:
    """A warning if files were left out that may well hold text, as descriptions and tools' files do not."""
    doubtful = [(path, why) for path, why in left_out if why in _DOUBTFUL and not _is_routine(path, why)]
    if not doubtful:
        return []
    examples = ", ".join(f"{path} ({why})" for path, why in doubtful[:3])
    return [
        f"files not read: {len(doubtful):,}, such as {examples}. --exclude leaves them out without this warning."
    ]


def _is_routine(path: str, why: str) -> bool:
    return why == NO_TEXT_FIELD and may_be_metadata(path)


def why_not_data(name: str) -> str | None:
    """Why a file of this name is left out. One without a suffix is not: its neighbours decide."""
    if is_hidden(name):
        return "a hidden or tool file"
    if _DESCRIPTION.fullmatch(name.lower()):
        return "a description, not data"
    if name.startswith("cache-") and name.endswith(".arrow"):
        return "a cache file of the datasets library"
    kind = suffix(name)
    if kind in _ARCHIVES:
        return ARCHIVE
    return UNKNOWN_FORMAT if kind and kind not in FORMATS else None


def split_of(path: str) -> Literal["train", "held out"] | None:
    """The split that the outermost telling name in a path stands for."""
    for name in path.lower().split("/"):
        train, held_out = _TRAIN.search(name), _HELD_OUT.search(name)
        if bool(train) != bool(held_out):
            return "train" if train else "held out"
    return None


def matcher(globs: Sequence[str]) -> Callable[[str], bool]:
    """A test for whether any glob matches a path, a folder above it or a name in it, in any case."""
    plain = {_folded(glob).removeprefix("./").rstrip("/") for glob in globs}
    plain |= {glob.replace("**/", "") for glob in plain}
    pattern = re.compile("|".join(map(fnmatch.translate, plain)))

    def matches(path: str) -> bool:
        names = _folded(path).split("/")
        forms = names + ["/".join(names[: n + 1]) for n in range(1, len(names))]
        return any(form in plain or pattern.match(form) for form in forms)

    return matches if globs else lambda path: False


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).lower()
