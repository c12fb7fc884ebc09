"""Concatenating token files. For the writer it is the identity order: each file is a batch, copied as it is."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from numpy.typing import NDArray

from corpusmill.arrow import distinct
from corpusmill.assemble.write import Batch, Index, Target, check_alike, dataset_bytes, write
from corpusmill.curation.leaks import leaking_datasets
from corpusmill.errors import OutputError, SettingsError
from corpusmill.exports import add_exports, check_exports
from corpusmill.settings.model import Export
from corpusmill.store.checksums import RANGE_BYTES, checksum, read_array
from corpusmill.store.destinations import open_destination
from corpusmill.store.manifest import (
    MERGED,
    SUFFIX,
    Accounts,
    Array,
    Findings,
    InputRecord,
    Manifest,
    manifest_paths,
    read_manifest,
)
from corpusmill.store.opening import StoredFile, describe, document_ends, mismatch
from corpusmill.store.publish import require_space, staging
from corpusmill.store.status import StalenessReview, version_of
from corpusmill.store.tables import INDEX_SCHEMA, PADDING
from corpusmill.store.tokenizers import copy_tokenizer, find_copy
from corpusmill.workers.threads import ThreadPool, Workers

_HASHED_AT_ONCE = 1 << 16
_PAIRS_NAMED = 10


def merge(
    files: Sequence[Path],
    output: Path,
    *,
    dtype: str | None = None,
    eos_id: int | None = None,
    export: Sequence[Export] = (),
) -> Manifest:
    """Write `files` end to end to `output`, checking them as they are copied, and publish the dataset.

    Bare files from other tools need `dtype`. They are split into documents at `eos_id`, or at the
    other inputs' EOS. Warnings are in the manifest's `findings`.
    """
    if not files:
        raise SettingsError("There is nothing to merge. Name the token files, such as out/*_train.bin.")
    if output.suffix != ".bin" or output.name.startswith(".") or output.is_dir():
        raise SettingsError(f"--output {output}: name a .bin file, such as out/all_train.bin.")
    inputs = [describe(path, dtype, eos_id, merging=True) for path in files]
    _check_compatible(inputs)
    destination, draft = open_destination(output.parent), _draft(inputs, output, export)
    inputs = [replace(file, eos_id=draft.eos_id if eos_id is None else eos_id) for file in inputs]
    masked = any(file.has_mask for file in inputs)
    check_exports(export, dtype=draft.dtype, pack=draft.pack, masked=masked)
    _check_destination(output, [output.name, draft.name + SUFFIX], inputs)
    width = inputs[0].dtype.itemsize
    tokens = sum(record.size for record in draft.inputs) // width
    segments = sum(file.split.segments for file in inputs if file.split)
    with (
        destination.writing(draft.name),
        staging(output.parent, draft.name) as staged,
        ThreadPool(1) as pool,
        Workers(pool) as workers,
    ):
        require_space(output.parent, dataset_bytes(tokens, segments, width, export, masked=masked))
        manifest = _write(inputs, staged / output.name, draft, workers)
        manifest = add_exports(staged, manifest, export)
        _check_destination(output, [*manifest.files, draft.name + SUFFIX], inputs)
        destination.publish(staged, manifest, workers.raise_if_stopped, force=False)
    for file in inputs:
        if draft.tokenizer and (copy := find_copy(file.path, draft.tokenizer)):
            copy_tokenizer(copy, draft.tokenizer.fingerprint, destination)
    return manifest


def _draft(inputs: Sequence[StoredFile], output: Path, export: Sequence[Export]) -> Manifest:
    """The merged manifest, as far as it is known before the copy."""
    described = sorted(
        (file.manifest for file in inputs if file.manifest), key=lambda m: (m.has_mask, m.tokenizer is None)
    )
    layout: dict[str, object] = {"dtype": inputs[0].dtype.name, "eos_id": inputs[0].eos_id, "tokenizer": None}
    if described:
        layout = described[0].model_dump(include={*layout, "bos_id", "pad_id", "pack", "seq_len"})
        layout["tokenizer"] = next((manifest.tokenizer for manifest in described if manifest.tokenizer), None)
    name, records = output.stem, [_input_record(file, output.parent) for file in inputs]
    settings = {MERGED: [file.path.name for file in inputs]}
    return Manifest.model_validate(
        {"name": name, "source": name, "settings": settings, "inputs": records, "sides": {}, "files": {}}
        | layout
        | {"partial": any(manifest.partial for manifest in described), "exports": sorted(set(export))}
    )


def _input_record(file: StoredFile, folder: Path) -> InputRecord:
    """With a path from the merged file's folder, so that `verify` can tell when the input has changed."""
    stat, path = file.path.stat(), os.path.relpath(file.path.resolve(), folder.resolve())
    version = version_of(file.manifest, file.split) if file.manifest and file.split else stat.st_mtime_ns
    return InputRecord(path=path, size=stat.st_size, version=str(version), format="tokens")


def _write(inputs: Sequence[StoredFile], path: Path, draft: Manifest, workers: Workers) -> Manifest:
    warnings, hashes = _input_warnings(inputs), list[NDArray[np.uint64]]()
    warnings += [found for file in inputs if not file.manifest for found in _check_delimiters(file, draft)]
    draft = draft.with_mask() if any(file.has_mask for file in inputs) else draft
    # A bare file has no hashes of its text, so with one among the inputs all are compared by their ids.
    by_ids = not all(file.manifest for file in inputs)
    split_name = "val" if all(file.split_name == "val" for file in inputs) else "train"

    def index(file: StoredFile) -> Iterator[pa.Table]:
        """Notes the file's distinct hashes on the way."""
        seen = [np.empty(0, np.uint64)]
        for table in _stored_index(file) if file.manifest else _bare_index(file):
            seen.append(table["hash"].to_numpy()[table["doc"].to_numpy() != PADDING])
            yield table
        hashes.append(distinct(np.concatenate(_stored_id_hashes(file) if by_ids and file.split else seen)))

    def batch(file: StoredFile, record: InputRecord) -> Batch:
        rows = Index(index(file), file.split.documents_cut if file.split else 0)
        return Batch({split_name: rows}, lambda array: [_read(file, array, record.size, draft)])

    written = write(map(batch, inputs, draft.inputs), Target.of(draft, split_name, path), workers)
    documents = written.sides[split_name].documents
    text_tokens = written.tokens[split_name] - documents * draft.specials.per_document
    counts = Accounts(records=documents, documents=documents, text_tokens=text_tokens)
    findings = Findings(warnings=warnings + _overlap_warnings([file.path for file in inputs], hashes))
    return draft.model_copy(update=written._asdict() | {"counts": counts, "findings": findings})


def _read(file: StoredFile, array: Array, size: int, draft: Manifest) -> Iterator[NDArray[Any]]:
    """All of one array, in checked ranges. The token file should have `size` bytes."""
    if array == "ids":
        return _checked_ids(file, size, draft)
    if file.split and file.has_mask:
        return _checked_ranges(file, file.split.mask_file)
    return _mask_of_text(file, size // file.dtype.itemsize)


def _checked_ids(file: StoredFile, size: int, draft: Manifest) -> Iterator[NDArray[Any]]:
    for data in _checked_ranges(file, file.path.name) if file.manifest else _bare_ranges(file.path, size):
        ids = data.view(file.dtype)
        if draft.tokenizer and (highest := int(ids.max(initial=0))) >= draft.tokenizer.vocab_size:
            raise OutputError(
                f"{file.path}: id {highest} is not among the {draft.tokenizer.vocab_size:,} of "
                f"{draft.tokenizer.name}. The file comes from another tokenizer, or the dtype is wrong."
            )
        yield ids


def _mask_of_text(file: StoredFile, tokens: int) -> Iterator[NDArray[np.uint8]]:
    """Plain text is all trained on, except for its padding."""
    seq_len = file.manifest.seq_len if file.manifest else None
    if not (seq_len and file.split):
        yield from (np.ones(min(RANGE_BYTES, tokens - at), np.uint8) for at in range(0, tokens, RANGE_BYTES))
        return
    fill, step = file.map(file.split.fill_file, "<u4"), max(RANGE_BYTES // seq_len, 1)
    for at in range(0, len(fill), step):
        yield (np.arange(seq_len) < fill[at : at + step, None]).view(np.uint8).ravel()


def _checked_ranges(file: StoredFile, name: str) -> Iterator[NDArray[np.uint8]]:
    path = file.path.with_name(name)
    file.map(name, np.uint8)  # Refuses a missing file, a wrong size and a dataset that is being replaced.
    for start, size, digest in file.manifest.files[name].ranges() if file.manifest else ():
        data = read_array(path, "u1", start, size)
        if checksum(data) != digest:
            raise mismatch(path, f"the checksum of the range at byte {start:,} differs")
        yield data


def _bare_ranges(path: Path, size: int) -> Iterator[NDArray[np.uint8]]:
    for start in range(0, size, RANGE_BYTES):
        yield read_array(path, "u1", start, min(RANGE_BYTES, size - start))
    if path.stat().st_size != size:
        raise OutputError(f"{path} changed while it was read. Merge again when it is finished.")


def _stored_index(file: StoredFile) -> Iterator[pa.Table]:
    name = file.split.index_file if file.split else ""
    for _ in _checked_ranges(file, name):
        pass
    with pq.ParquetFile(file.path.with_name(name), pre_buffer=False) as index:
        file.map(name, np.uint8)  # Still the file that was checked.
        yield from (index.read_row_group(group) for group in range(index.num_row_groups))


def _bare_index(file: StoredFile) -> Iterator[pa.Table]:
    """A row for each document. Its `row` is its number in the file, and its `hash` that of its ids."""
    tokens, start, first = file.map(file.path.name, file.dtype), 0, 0
    for ends in filter(len, document_ends(tokens, file.eos_id)):
        bounds, numbers = np.r_[start, ends], first + np.arange(len(ends))
        names = [pa.repeat(name, len(ends)) for name in (file.path.stem, file.path.name)]
        columns = [np.diff(bounds), numbers, *names, numbers, _hash_ids(tokens, bounds)]
        yield pa.table([*columns, pa.nulls(len(ends), pa.int64())], schema=INDEX_SCHEMA)
        start, first = ends[-1], first + len(ends)


def _stored_id_hashes(file: StoredFile) -> list[NDArray[np.uint64]]:
    tokens, bounds = file.map(file.path.name, file.dtype), file.map(f"{file.path.stem}.offsets", "<i8")
    return [
        _hash_ids(tokens, bounds[at : at + _HASHED_AT_ONCE + 1])
        for at in range(0, len(bounds), _HASHED_AT_ONCE)
    ]


def _hash_ids(tokens: NDArray[np.generic], bounds: NDArray[np.int64]) -> NDArray[np.uint64]:
    view = tokens.data
    return np.array([xxhash.xxh64_intdigest(view[a:b]) for a, b in pairwise(bounds.tolist())], np.uint64)


def _check_delimiters(file: StoredFile, draft: Manifest) -> list[str]:
    tokens = file.map(file.path.name, file.dtype)
    if not len(tokens):
        return []
    if draft.bos_id is not None and tokens[0] != draft.bos_id:
        raise SettingsError(
            f"{file.path} does not start with BOS, as the other inputs do. Build them without --bos."
        )
    if file.eos_id is None:
        return [f"{file.path} counts as one document, since no EOS id is known."]
    if tokens[-1] != file.eos_id:
        return [f"{file.path} does not end with the EOS id {file.eos_id}, so its last document has none."]
    return []


def _check_compatible(inputs: Sequence[StoredFile]) -> None:
    described = [(file.path, file.manifest) for file in inputs if file.manifest]
    check_alike(described)
    for path, manifest in described:
        review = StalenessReview.of(open_destination(path.parent), manifest)
        if why := manifest.stale or (manifest.is_derived and review.why_stale(manifest)):
            raise SettingsError(f"{path} cannot be merged, since it is stale. {why}")
    by_split = {file.split_name: file.path for file in inputs if file.manifest}
    if len(by_split) > 1:
        raise SettingsError(
            f"{by_split['val']} is validation, and would be trained on with {by_split['train']}. Merge the *_train.bin "
            "and the *_val.bin files separately. To train on everything, build with --val-fraction 0."
        )
    datasets = [
        (open_destination(path.parent), manifest) for path, manifest in described if "train" in by_split
    ]
    for _, leak in leaking_datasets(datasets):
        raise SettingsError(f"{leak} Build these sources into one --output, which drops that text.")
    if described and described[0][1].seq_len and len(described) < len(inputs):
        bare = next(file.path for file in inputs if not file.manifest)
        raise SettingsError(
            f"{bare} has no blocks, unlike the packing of {described[0][0]}. Build that with --pack stream."
        )


def _check_destination(output: Path, names: Iterable[str], inputs: Sequence[StoredFile]) -> None:
    """Refuse to replace an input, or anything of another dataset. An earlier merge to `output` may go."""
    folder, names = output.parent, set(names)
    for path in manifest_paths(folder):
        try:
            other = read_manifest(path)
        except OutputError:
            if path.name in names:
                raise
            continue  # Another dataset's damage must not block this one.
        if path.name in names and MERGED in other.settings:
            if not other.partial and any(file.manifest and file.manifest.partial for file in inputs):
                raise SettingsError(
                    f"{output} is a whole merge, which a merge of partial datasets would replace. "
                    "Choose another --output."
                )
            names |= other.files.keys()  # Publishing removes these.
        elif taken := names & {path.name, *other.files}:
            raise SettingsError(
                f"{folder / min(taken)} belongs to the dataset {other.name}, and merging to {output.name} "
                "would replace it. Choose another --output."
            )
    replaced = {(folder / name).parent.resolve() / Path(name).name for name in names}
    for file in inputs:
        if replaced & {file.path.resolve(), file.path.parent.resolve() / file.path.name}:
            raise SettingsError(
                f"Merging to {output} would replace the input {file.path}. Choose another --output."
            )


def _input_warnings(inputs: Sequence[StoredFile]) -> list[str]:
    found = [
        f"{f.path} is partial: it was built with --limit."
        for f in inputs
        if f.manifest and f.manifest.partial
    ]
    held_out = [str(file.path) for file in inputs if file.split_name == "val"]
    if 0 < len(held_out) < len(inputs):
        found.append(f"Validation files were merged with files that have no manifest: {', '.join(held_out)}.")
    unknown = [str(f.path) for f in inputs if not (f.manifest and f.manifest.tokenizer)]
    if unknown and len(inputs) > 1:
        found.append(f"No tokenizer is recorded for {', '.join(unknown)}, so it could not be compared.")
    return found


def _overlap_warnings(paths: Sequence[Path], hashes: Sequence[NDArray[np.uint64]]) -> list[str]:
    """Name the inputs that share documents. `hashes` has each input's distinct ones."""
    joined, ends = np.concatenate(hashes), np.cumsum([len(each) for each in hashes])
    order = np.argsort(joined, kind="stable")
    joined.sort(kind="stable")
    repeats = np.flatnonzero(joined[1:] == joined[:-1])
    earlier, later = (ends.searchsorted(order[repeats + step], "right") for step in (0, 1))
    pairs, counts = np.unique(earlier * len(paths) + later, return_counts=True)
    shared = Counter(dict(zip(pairs.tolist(), counts.tolist(), strict=True)))
    found = [
        f"{paths[pair // len(paths)]} and {paths[pair % len(paths)]} share {count:,} "
        f"document{'s' * (count > 1)}; the merged file repeats {'them' if count > 1 else 'it'}."
        for pair, count in shared.most_common(_PAIRS_NAMED)
    ]
    if len(shared) > _PAIRS_NAMED:
        found.append(f"{len(shared) - _PAIRS_NAMED:,} more pairs of inputs share documents.")
    return found
