"""One file that a source holds twice: in two formats, also compressed, also in shards, or through a link.

Names and inodes only raise the suspicion. The text at the start of the files decides.
"""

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


def refuse_twins(storage: Storage, listing: Listing, layouts: Mapping[InputFile, Layout]) -> None:
    originals: dict[str, str] = {}
    for group in _suspects(list(layouts)):
        originals |= _twins(group, storage, layouts)
    if not originals:
        return
    paths, series = [file.path for file in listing.files], set(map(split_total, originals))
    unwanted = [path for path in paths if split_total(path) in series]
    twin, original = next(iter(originals.items()))
    more = f", and {len(originals) - 1:,} more repeat others" if len(originals) > 1 else ""
    raise DataError(
        f"{storage.place()}: {twin} starts with the same text as {original}{more}, so it would be read twice. "
        "If they differ further on, --dedup reads both and drops the duplicates. Otherwise pass "
        f"{names.exclusion(storage.place(), unwanted, paths)}"
    )


def _suspects(files: list[InputFile]) -> Iterator[list[InputFile]]:
    """Links to one file, and files of one name in several forms. Its first shard stands for a series."""
    series: dict[tuple[str, int], list[InputFile]] = defaultdict(list)
    for file in files:
        series[split_total(file.path)].append(file)
    has_forms = len({names.ending(path) for path, _ in series}) > 1
    groups: dict[object, list[InputFile]] = defaultdict(list)
    # A complete series comes first, and so is the one that stays.
    for (path, _), (file, *_) in sorted(series.items(), key=lambda item: len(item[1]) < item[0][1]):
        groups[file.stamp, file.size].append(file)
        groups[names.stem(path.rpartition("/")[2]).lower() if has_forms else path].append(file)
    return (
        group
        for group in groups.values()
        if len(group) > 1 and any(_may_be_same(group[0], file) for file in group[1:])
    )


def _may_be_same(one: InputFile, other: InputFile) -> bool:
    return (
        one.stamp == other.stamp
        or names.ending(one.path) != names.ending(other.path)
        or split_total(one.path)[0] == split_total(other.path)[0]
    )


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
            is_same = size * 2 > min(sizes[file], sizes[other]) and _may_be_same(file, other)
            if is_same and not _share_a_blob(file, other, storage):
                yield file.path, other.path


def _share_a_blob(one: InputFile, other: InputFile, storage: Storage) -> bool:
    """In the Hugging Face cache, separate files with equal content are links to one blob."""
    real = storage.real_path(one.path)
    return one.stamp == other.stamp and real is not None and "blobs" in real.parts
