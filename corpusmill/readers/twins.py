"""One file that a source holds twice: in two formats, also compressed, also in shards, or through a link.

Names and inodes only raise the suspicion. The text at the start of the files decides.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from corpusmill.errors import DataError
from corpusmill.readers.layout import Layout
from corpusmill.readers.spans import FileSpan
from corpusmill.sources import names
from corpusmill.sources.locations import Storage
from corpusmill.sources.shards import split_total
from corpusmill.sources.types import InputFile, Listing

_SAMPLE_BYTES = 64 << 10
_NUMBER = re.compile(r"(?:[._-](?:part|shard|chunk))?[._-]\d+$")
_COPY = re.compile(r" ?\(\d+\)$|[ _-]+copy( \d+)?$")  # As browsers and file managers name one.


def refuse_twins(storage: Storage, listing: Listing, layouts: Mapping[InputFile, Layout]) -> None:
    originals: dict[str, str] = {}
    for group in _suspects(list(layouts)):
        originals |= _twins(group, storage, layouts)
    if not originals:
        return
    paths, series = [file.path for file in listing.files], set(map(split_total, originals))
    parts = {
        numbered
        for twin, original in originals.items()
        if (numbered := _numbered(twin)) and _name(numbered[0]) == _name(original)
    }
    unwanted = [path for path in paths if split_total(path) in series or _numbered(path) in parts]
    twin, original = next(iter(originals.items()))
    more = f", and {len(originals) - 1:,} more repeat others" if len(originals) > 1 else ""
    raise DataError(
        f"{storage.place()}: {twin} starts with the same text as {original}{more}, so it would be read twice. "
        "If they differ further on, --dedup reads both and drops the duplicates. Otherwise pass "
        f"{names.exclusion(storage.place(), unwanted, paths)}"
    )


def _name(path: str) -> str:
    """What a file's forms and copies share: `a` for `a.jsonl.gz`, `a.jsonl.parquet` and `a (1).jsonl`."""
    name = names.stem(path.rpartition("/")[2]).lower()
    return _COPY.sub("", names.stem(name) if "." in name else name)


def _numbered(path: str) -> tuple[str, str] | None:
    """The series of a shard that names no total, such as `a_07.jsonl`: its path up to the number, and its ending."""
    found = "-of-" not in path and _NUMBER.search(names.stem(path))
    return (path[: found.start()], path[found.end() :]) if found else None


def _suspects(files: list[InputFile]) -> Iterator[list[InputFile]]:
    """Links to one file, and files of one name in several forms. Its first shard stands for a series."""
    series: dict[tuple[str, int], list[InputFile]] = defaultdict(list)
    for file in files:
        series[split_total(file.path)].append(file)
    groups: dict[object, list[InputFile]] = defaultdict(list)
    first_shards: dict[tuple[str, str], InputFile] = {}
    # A complete series comes first, and so is the one that stays.
    for (path, _), (file, *_) in sorted(series.items(), key=lambda item: len(item[1]) < item[0][1]):
        groups[file.stamp, file.size].append(file)
        groups[_name(path)].append(file)
        if numbered := _numbered(path):
            first_shards.setdefault(numbered, file)
    for (path, _), file in first_shards.items():
        if wholes := groups.get(_name(path)):
            yield [wholes[0], file]
    yield from (group for group in groups.values() if len(group) > 1 and _may_hold_twins(group))


def _may_hold_twins(group: list[InputFile]) -> bool:
    """Not if they only share a name across folders, or are named like copies but differ in size."""
    stamps = {file.stamp for file in group}
    copies = {(file.path.rpartition("/")[0], file.size) for file in group}
    wholes = {names.stem((_numbered(file.path) or split_total(file.path))[0]) for file in group}
    endings = {names.ending(file.path) for file in group}
    return len(endings) > 1 or min(len(stamps), len(copies), len(wholes)) < len(group)


def _twins(
    group: list[InputFile], storage: Storage, layouts: Mapping[InputFile, Layout]
) -> Iterator[tuple[str, str]]:
    """Each file that repeats an earlier one, and that one. Formats part documents differently, so lines count."""
    first_in: dict[str, InputFile] = {}
    sizes: dict[InputFile, int] = {}
    for file in group:
        batch = next(FileSpan(storage, (file,), (layouts[file],)).batches(_SAMPLE_BYTES))
        lines = set(map(str.strip, "\n".join(batch.texts.to_pylist())[:_SAMPLE_BYTES].splitlines()))
        sizes[file], shared = sum(map(len, lines)), Counter[InputFile]()
        for line in lines:
            shared[first_in.setdefault(line, file)] += len(line)
        del shared[file]
        for other, size in shared.most_common(1):
            is_same = size * 2 > min(sizes[file], sizes[other]) and _may_hold_twins([file, other])
            if is_same and not _share_a_blob(file, other, storage):
                yield file.path, other.path


def _share_a_blob(one: InputFile, other: InputFile, storage: Storage) -> bool:
    """In the Hugging Face cache, separate files with equal content are links to one blob."""
    real = storage.real_path(one.path)
    return one.stamp == other.stamp and real is not None and "blobs" in real.parts
