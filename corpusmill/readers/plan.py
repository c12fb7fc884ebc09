"""From a source's listing to the spans that workers read, and what must be asked about before that."""

import builtins
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain

from xxhash import xxh3_64_intdigest

from corpusmill.errors import DataError, Diagnostic
from corpusmill.readers.columns import WHOLE_RECORD, FieldPath
from corpusmill.readers.fields import MOST_PARTS
from corpusmill.readers.formats import READERS, probe_file, probe_files
from corpusmill.readers.reader import MB, Layout, Probe
from corpusmill.readers.spans import Span
from corpusmill.readers.text import choose_unit, needs_unit, with_unit
from corpusmill.readers.types import ReadPlan
from corpusmill.settings.model import FilterOptions, ReadOptions, TextUnit
from corpusmill.sources import names
from corpusmill.sources.locations import Storage
from corpusmill.sources.names import NO_TEXT_FIELD, exclusion, split_total, suffix, warn_of_left_out
from corpusmill.sources.types import InputFile, Listing
from corpusmill.sources.unread import real_part

Probed = tuple[InputFile, Probe]
_SMALL = 1 / 64  # Files up to this share of a chunk are bundled,
_LIGHTEST = 1 / 4096  # and each counts as at least this share, for the cost of opening it.
_MOST_TOLD = 10
_FEW_FILES, _LONGEST_LIST = 4, 1000
_LABEL = re.compile(r"(?=.*[\d/_])[!-~]+")  # A URL, a path or an id.
_SWELLING = 4  # What compressed text is taken to grow by.
_SAMPLE_BYTES = 64 << 10  # Of each file that may repeat another.
_NUMBER = re.compile(r"(?:[._-](?:part|shard|chunk))?[._-]\d+$")
_COPY = re.compile(r" ?\(\d+\)$|[ _-]+copy( \d+)?$")  # As browsers and file managers name one.


def plan_reading(
    listing: Listing,
    options: ReadOptions,
    columns: tuple[FieldPath, ...] = (),
    *,
    map: Callable[..., Iterable[list[Probe]]] = builtins.map,
) -> ReadPlan:
    """Probe every file and split the source into spans, whose batches will have these columns.

    `map` must keep the order of its items.
    """
    storage = Storage.of(listing)
    step = min(1 + len(listing.files) // 256, 256)
    groups = [listing.files[start : start + step] for start in range(0, len(listing.files), step)]
    probes = chain.from_iterable(map(partial(probe_files, storage, options), groups))
    probed = list(zip(listing.files, probes, strict=True))
    return plan_probed(storage, listing, probed, options, options.text_unit, columns)


def plan_probed(
    storage: Storage,
    listing: Listing,
    probed: list[Probed],
    options: ReadOptions,
    unit: TextUnit | None,
    columns: tuple[FieldPath, ...],
) -> ReadPlan:
    """Cut these files of the listing into spans. Without a `unit` for text files, a sample decides."""
    data = [(file, probe) for file, probe in probed if not probe.no_data]
    if not data:
        raise DataError(probed[0][1].no_data if probed else _nothing_to_read(storage, listing))
    left_out = [(file.path, NO_TEXT_FIELD) for file, probe in probed if probe.no_data]
    if left_out:
        _refuse_unread(storage, listing, probed)
    _refuse_label_as_text(storage, listing, data)
    _refuse_joined(storage, listing, data)

    notes = []
    if texts := [(file, probe) for file, probe in data if needs_unit(probe.layout)]:
        unit = unit or choose_unit(storage, [(file, probe.layout) for file, probe in texts])
        if not options.text_unit:
            _refuse_tables(storage, listing, texts, unit)
        how = "" if options.text_unit else " (judged from a sample; --text-unit changes it)"
        notes.append(f"Text files give a document for each {unit}{how}.")
        settled = {
            layout: Probe(with_unit(layout, unit, options)) for layout in {its.layout for _, its in texts}
        }
        data = [(file, settled.get(probe.layout, probe)) for file, probe in data]
    if listing.is_complete and not (isinstance(options, FilterOptions) and options.dedup):
        _refuse_duplicate_files(storage, listing, {file: probe.layout for file, probe in data})
    if columns:
        asking = {layout: layout._replace(columns=columns) for layout in {probe.layout for _, probe in data}}
        data = [(file, probe._replace(layout=asking[probe.layout])) for file, probe in data]
    return ReadPlan(
        spans=list(_spans(storage, data, max(1, int(options.chunk_mb * MB)))),
        formats={file.path: probe.layout.format for file, probe in data},
        text_fields=list(dict.fromkeys(name for _, probe in data for name in probe.text_fields)),
        left_out=sorted(listing.left_out + left_out),
        text_unit=unit if texts else None,
        pairs_file=next((file.path for file, probe in data if probe.layout.fields.are_pairs), None),
        notes=notes + list(_notes(data, options)),
        warnings=warn_of_left_out(left_out) + _warnings(probed),
    )


def plan_whole_records(listing: Listing, options: ReadOptions) -> Iterator[Span]:
    """A span for each file, with all the fields of its records. No text field is needed, and nothing is asked about."""
    storage = Storage.of(listing)
    probes = ((file, probe_file(storage, file, options, find_text=False)) for file in listing.files)
    layouts = [(file, probe.layout) for file, probe in probes if not probe.no_data]
    texts = [(file, layout) for file, layout in layouts if needs_unit(layout)]
    unit = options.text_unit or (choose_unit(storage, texts) if texts else "line")
    for file, layout in layouts:
        layout = with_unit(layout, unit, options)._replace(columns=(WHOLE_RECORD,))
        yield Span(storage, (file,), (layout,))


def _spans(storage: Storage, data: Iterable[Probed], chunk_bytes: int) -> Iterator[Span]:
    """Small files are bundled. Each decides by itself whether a bundle ends with it, so that a new file
    changes no bundle but its own: it does with a chance of its share of a chunk, drawn from its path."""
    bundle: list[Probed] = []
    for file, probe in data:
        is_packed = READERS[probe.layout.format].is_packed(probe.layout)
        share = file.size * (_SWELLING if is_packed else 1) / chunk_bytes
        is_small = share <= _SMALL and not (probe.extents and any(e.sequential for e in probe.extents))
        if is_small:
            bundle.append((file, probe))
        draw = xxh3_64_intdigest(os.fsencode(file.path)) / 2**64
        if bundle and (not is_small or draw < max(share, _LIGHTEST)):
            yield _bundle_span(storage, bundle)
            bundle = []
        if not is_small:
            yield from _file_spans(storage, file, probe, chunk_bytes)
    if bundle:
        yield _bundle_span(storage, bundle)


def _bundle_span(storage: Storage, bundle: Sequence[Probed]) -> Span:
    return Span(storage, tuple(file for file, _ in bundle), tuple(probe.layout for _, probe in bundle))


def _file_spans(storage: Storage, file: InputFile, probe: Probe, chunk_bytes: int) -> list[Span]:
    layout = probe.layout
    extents = READERS[layout.format].split(probe, file.size, chunk_bytes, storage.place(file.path))
    span = partial(Span, storage, (file,), (layout,))
    if extents is not None:
        return [span(extent, chunk_bytes if extent.sequential else None) for extent in extents]
    is_one_chunk = layout.unit == "file" or (file.size <= chunk_bytes and not layout.compression)
    return [span(None, None if is_one_chunk else chunk_bytes)]


def _notes(data: Sequence[Probed], options: ReadOptions) -> Iterator[str]:
    """The choices that were made for single files, each told once."""
    guessed = {
        probe.text_fields[0]: probe.example for _, probe in reversed(data) if probe.example is not None
    }
    for name, example in sorted(guessed.items())[:_MOST_TOLD]:
        yield f"The text is taken from the field {name!r}, which starts {example!r} (--text-column changes it)."
    paths: dict[Layout, list[str]] = {}
    for file, probe in data:
        paths.setdefault(probe.layout, []).append(file.path)
    told: dict[str, list[str]] = {}
    for layout, alike in paths.items():
        for note in READERS[layout.format].notes(layout, options):
            told.setdefault(note, []).extend(alike)
    for note, alike in told.items():
        yield note.format(_first_of(alike))


def _warnings(probed: Sequence[Probed]) -> list[str]:
    paths: dict[str, list[str]] = {}
    for file, probe in probed:
        if probe.warning:
            paths.setdefault(probe.warning, []).append(file.path)
    told: list[str] = [
        Diagnostic(warning, f"{_first_of(alike)}: {warning}") for warning, alike in paths.items()
    ]
    if len(told) > _MOST_TOLD:
        told[_MOST_TOLD:] = [f"more warnings like these: {len(told) - _MOST_TOLD:,}."]
    return told


def _first_of(paths: Sequence[str]) -> str:
    return paths[0] + (f" and {len(paths) - 1:,} more" if len(paths) > 1 else "")


def _nothing_to_read(storage: Storage, listing: Listing) -> str:
    examples = {why: path for path, why in reversed(listing.left_out)}
    reasons = Counter(why for _, why in listing.left_out).most_common(4)
    left_out = "; ".join(f"{count} like {examples[why]} ({why})" for why, count in reasons)
    return (
        f"{storage.place()}: there are no data files{f'. Left out: {left_out}' if left_out else ''}. "
        "Add Parquet, Arrow, JSON, CSV or text files, or name others with --include."
    )


def _refuse_unread(storage: Storage, listing: Listing, probed: Sequence[Probed]) -> None:
    """Fail if the files in which no text field was found are a real part of the source."""
    unread = {file.path: probe for file, probe in probed if probe.no_data}
    sizes = {file.path: file.size for file in listing.files}
    lost = real_part(
        {path: sizes[path] for path in unread},
        {path: size for path, size in sizes.items() if path not in unread},
        lambda path: not unread[path].holds_list,
    )
    if lost:
        raise DataError(
            f"{unread[lost[0]].no_data} Such flags apply to a whole source, so move files like it to a source of "
            f"their own. To go without them, pass {exclusion(storage.root, lost, sizes)}"
        )


def _refuse_joined(storage: Storage, listing: Listing, data: Sequence[Probed]) -> None:
    """A file's list is the parts of one document if the source has many such documents, and most are short."""
    lists = [(file, probe) for file, probe in data if probe.holds_list and listing.is_complete]
    long = [(file, probe) for file, probe in lists if probe.parts > MOST_PARTS]
    are_mostly_long = 2 * len(long) > sum(probe.parts > 0 for _, probe in data)
    alike = Counter(suffix(file.path) for file in listing.files if lists)
    for file, probe in lists:
        is_doubtful = are_mostly_long if probe.parts > MOST_PARTS else alike[suffix(file.path)] <= _FEW_FILES
        if is_doubtful or probe.parts > _LONGEST_LIST:
            raise DataError(f"{storage.place(file.path)}: {probe.warning}")


def _refuse_tables(storage: Storage, listing: Listing, texts: Sequence[Probed], unit: TextUnit) -> None:
    """Among thousands of documents, a few have the same number of commas in each line by chance."""
    tables = [(file, probe) for file, probe in texts if probe.warning and listing.is_complete]
    size = sum(file.size for file, _ in tables)
    if tables and (unit != "file" or size * 100 > sum(file.size for file in listing.files)):
        raise DataError(f"{storage.place(tables[0][0].path)}: {tables[0][1].warning}")


def _refuse_label_as_text(storage: Storage, listing: Listing, data: Sequence[Probed]) -> None:
    """A file whose only strings are URLs or ids is no text, where others have theirs in another field."""
    labels = {file.path: probe for file, probe in data if probe.example and _LABEL.fullmatch(probe.example)}
    fields = {probe.text_fields for probe in labels.values()}
    if labels and any(probe.text_fields not in fields for _, probe in data):
        path, probe = next(iter(labels.items()))
        raise DataError(
            f"{storage.place(path)}: its only string field, {probe.text_fields[0]!r}, starts {probe.example!r} and "
            "does not look like text. If it is, rename it to `text`. Otherwise pass "
            f"{exclusion(storage.root, labels, (file.path for file in listing.files))}"
        )


def _refuse_duplicate_files(storage: Storage, listing: Listing, layouts: Mapping[InputFile, Layout]) -> None:
    """Fail on a file that the source holds twice: in two formats, also compressed, also in shards, or by a link.

    Names and inodes only raise the suspicion. The text at the start of the files decides.
    """
    originals: dict[str, str] = {}
    for group in _suspects(list(layouts)):
        originals |= _duplicates(group, storage, layouts)
    if not originals:
        return
    paths, series = [file.path for file in listing.files], set(map(split_total, originals))
    parts = {
        numbered
        for duplicate, original in originals.items()
        if (numbered := _numbered(duplicate)) and _name(numbered[0]) == _name(original)
    }
    unwanted = [path for path in paths if split_total(path) in series or _numbered(path) in parts]
    duplicate, original = next(iter(originals.items()))
    more = f", and {len(originals) - 1:,} more repeat others" if len(originals) > 1 else ""
    raise DataError(
        f"{storage.place()}: {duplicate} starts with the same text as {original}{more}, so it would be read twice. "
        "If they differ further on, --dedup reads both and drops the duplicates. Otherwise pass "
        f"{exclusion(storage.root, unwanted, paths)}"
    )


def _name(path: str) -> str:
    """What a file's forms and copies share: `a` for `a.jsonl.gz`, `a.jsonl.parquet` and `a (1).jsonl`."""
    name = names.stem(path.rpartition("/")[2]).lower()
    return _COPY.sub("", names.stem(name) if "." in name else name)


def _folder(path: str) -> tuple[str, ...]:
    """The steps to a file's folder, which are the same within `a.zip`, `a.tar` and `a (1).zip`."""
    return tuple(_name(step) if names.is_archive(step) else step for step in path.split("/")[:-1])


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
    yield from (group for group in groups.values() if len(group) > 1 and _may_hold_duplicates(group))


def _may_hold_duplicates(group: list[InputFile]) -> bool:
    """Not if they only share a name across folders, or are named like copies but differ in size."""
    stamps = {file.stamp for file in group}
    copies = {(_folder(file.path), file.size) for file in group}
    wholes = {names.stem((_numbered(file.path) or split_total(file.path))[0]) for file in group}
    endings = {names.ending(file.path) for file in group}
    return len(endings) > 1 or min(len(stamps), len(copies), len(wholes)) < len(group)


def _duplicates(
    group: list[InputFile], storage: Storage, layouts: Mapping[InputFile, Layout]
) -> Iterator[tuple[str, str]]:
    """Each file that repeats an earlier one, and that one. Formats part documents differently, so lines count."""
    first_in: dict[str, InputFile] = {}
    sizes: dict[InputFile, int] = {}
    for file in group:
        batch = next(Span(storage, (file,), (layouts[file],)).batches(_SAMPLE_BYTES))
        lines = set(map(str.strip, "\n".join(batch.texts.to_pylist())[:_SAMPLE_BYTES].splitlines()))
        sizes[file], shared = sum(map(len, lines)), Counter[InputFile]()
        for line in lines:
            shared[first_in.setdefault(line, file)] += len(line)
        del shared[file]
        for other, size in shared.most_common(1):
            is_same = size * 2 > min(sizes[file], sizes[other]) and _may_hold_duplicates([file, other])
            if is_same and not _share_a_blob(file, other, storage):
                yield file.path, other.path


def _share_a_blob(one: InputFile, other: InputFile, storage: Storage) -> bool:
    """In the Hugging Face cache, separate files with equal content are links to one blob."""
    real = storage.real_path(one.path)
    return one.stamp == other.stamp and real is not None and "blobs" in real.parts
