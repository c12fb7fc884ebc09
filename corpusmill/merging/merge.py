"""Joining token files into one, with its index, manifest and exports."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from numpy.typing import NDArray

from corpusmill.arrow import distinct
from corpusmill.errors import OutputError, SettingsError
from corpusmill.exports import check_exports, check_masked_exports, export_bytes, write_exports
from corpusmill.merging.checks import (
    check_compatible,
    check_destination,
    input_warnings,
    overlap_warnings,
)
from corpusmill.settings.model import Export
from corpusmill.store.checksums import RANGE_BYTES, checksum, read_array
from corpusmill.store.destinations import open_destination
from corpusmill.store.lock import locked
from corpusmill.store.manifest import MERGED, SUFFIX, Accounts, Findings, InputRecord, Manifest
from corpusmill.store.opening import StoredFile, describe, document_ends, mismatch
from corpusmill.store.publish import STATE_FOLDER, finish_publishing, publish, staging
from corpusmill.store.space import BYTES_PER_SEGMENT, require_space
from corpusmill.store.stale import version_of
from corpusmill.store.tables import INDEX_SCHEMA, PADDING
from corpusmill.store.tokenizers import copy_tokenizer, find_copy
from corpusmill.store.writer import ArrayWriter, TokenFileWriter

_HASHED_AT_ONCE = 1 << 16


def merge(
    files: Sequence[Path],
    output: Path,
    *,
    dtype: str | None = None,
    eos_id: int | None = None,
    export: Sequence[Export] = (),
) -> Manifest:
    """Write `files` end to end to `output`, checking them as they are copied, and publish the set.

    Bare files from other tools need `dtype`. They are split into documents at `eos_id`, or at the
    other inputs' EOS. Warnings are in the manifest's `findings`.
    """
    if not files:
        raise SettingsError("There is nothing to merge. Name the token files, such as out/*_train.bin.")
    if output.suffix != ".bin" or output.name.startswith(".") or output.is_dir():
        raise SettingsError(f"--output {output}: name a .bin file, such as out/all_train.bin.")
    inputs = [describe(path, dtype, eos_id, merging=True) for path in files]
    check_compatible(inputs)
    folder, draft = output.parent, _draft(inputs, output)
    inputs = [replace(file, eos_id=draft.eos_id if eos_id is None else eos_id) for file in inputs]
    check_exports(export, dtype=draft.dtype, pack=draft.pack)
    if any(file.has_mask for file in inputs):
        check_masked_exports(export)
    check_destination(output, [output.name, draft.name + SUFFIX], inputs)
    with locked(folder / STATE_FOLDER, draft.name), staging(folder, draft.name) as staged:
        finish_publishing(folder, draft.name)
        size = sum(record.size for record in draft.inputs)
        segments = sum(file.side.segments for file in inputs if file.side)
        extra = segments * BYTES_PER_SEGMENT + export_bytes(export, token_bytes=size, segments=segments)
        extra += size // inputs[0].dtype.itemsize * any(file.has_mask for file in inputs)
        require_space(folder, size + extra)
        manifest = _write(inputs, staged / output.name, draft)
        records = manifest.files | write_exports(staged, manifest, export)
        manifest = manifest.model_copy(update={"files": records, "exports": sorted(set(export))})
        check_destination(output, [*records, draft.name + SUFFIX], inputs)
        publish(staged, folder, manifest)
    for file in inputs:
        if draft.tokenizer and (copy := find_copy(file.path, draft.tokenizer)):
            copy_tokenizer(copy, draft.tokenizer.fingerprint, open_destination(folder))
    return manifest


def _draft(inputs: Sequence[StoredFile], output: Path) -> Manifest:
    """The merged manifest, as far as it is known before the copy."""
    ours = sorted(
        (file.manifest for file in inputs if file.manifest), key=lambda m: (m.has_mask, m.tokenizer is None)
    )
    layout: dict[str, object] = {"dtype": inputs[0].dtype.name, "eos_id": inputs[0].eos_id, "tokenizer": None}
    if ours:
        layout = ours[0].model_dump(include={*layout, "bos_id", "pad_id", "pack", "seq_len"})
        layout["tokenizer"] = next((manifest.tokenizer for manifest in ours if manifest.tokenizer), None)
    name, records = output.stem, [_input_record(file, output.parent) for file in inputs]
    settings = {MERGED: [file.path.name for file in inputs]}
    return Manifest.model_validate(
        {"name": name, "source": name, "settings": settings, "inputs": records, "sides": {}, "files": {}}
        | layout
        | {"partial": any(manifest.partial for manifest in ours)}
    )


def _input_record(file: StoredFile, folder: Path) -> InputRecord:
    """With a path from the merged file's folder, so that `verify` can tell when the input has changed."""
    stat, path = file.path.stat(), os.path.relpath(file.path.resolve(), folder.resolve())
    version = version_of(file.manifest, file.side) if file.manifest and file.side else stat.st_mtime_ns
    return InputRecord(path=path, size=stat.st_size, version=str(version), format="tokens")


def _write(inputs: Sequence[StoredFile], path: Path, draft: Manifest) -> Manifest:
    warnings, hashes, documents = input_warnings(inputs), [], 0
    # A bare file has no hashes of its text, so with one among the inputs all are compared by their ids.
    by_ids = not all(file.manifest for file in inputs)
    masked = any(file.has_mask for file in inputs)
    with TokenFileWriter(path, inputs[0].dtype, draft.seq_len, masked=masked) as writer:
        for file, record in zip(inputs, draft.inputs, strict=True):
            if not file.manifest:
                warnings += _check_delimiters(file, draft)
            _copy_tokens(file, record.size, writer, draft)
            if writer.mask:
                _copy_mask(file, record.size // file.dtype.itemsize, writer.mask, writer.tokens)
            seen, count = [np.empty(0, np.uint64)], 0
            for table in _stored_index(file) if file.manifest else _bare_index(file):
                docs = table["doc"].to_numpy()
                real = docs != PADDING
                writer.add_segments(table.set_column(1, "doc", [np.where(real, docs + documents, PADDING)]))
                seen.append(table["hash"].to_numpy()[real])
                count = max(count, int(docs.max(initial=PADDING)) + 1)
            documents += count
            hashes.append(distinct(np.concatenate(_stored_id_hashes(file) if by_ids and file.side else seen)))
        side, files = writer.finish()
    side = side.model_copy(update={"documents_cut": sum(f.side.documents_cut for f in inputs if f.side)})
    draft = draft.with_mask() if masked else draft
    delimiters = side.documents * ((draft.bos_id is not None) + (draft.eos_id is not None))
    counts = Accounts(
        records=documents, documents=documents, text_tokens=side.tokens - side.padding - delimiters
    )
    findings = Findings(warnings=warnings + overlap_warnings([file.path for file in inputs], hashes))
    role = "val" if all(f.manifest and f.side == f.manifest.sides.get("val") for f in inputs) else "train"
    return draft.model_copy(
        update={"sides": {role: side}, "files": files, "counts": counts, "findings": findings}
    )


def _copy_tokens(file: StoredFile, size: int, writer: TokenFileWriter, draft: Manifest) -> None:
    position = writer.tokens
    for data in _checked_ranges(file, file.path.name) if file.manifest else _bare_ranges(file.path, size):
        ids = data.view(file.dtype)
        if draft.tokenizer and (highest := int(ids.max(initial=0))) >= draft.tokenizer.vocab_size:
            raise OutputError(
                f"{file.path}: id {highest} is not among the {draft.tokenizer.vocab_size:,} of "
                f"{draft.tokenizer.name}. The file comes from another tokenizer, or the dtype is wrong."
            )
        writer.write_final(position, ids)
        position += len(ids)


def _copy_mask(file: StoredFile, tokens: int, writer: ArrayWriter, position: int) -> None:
    for data in (
        _checked_ranges(file, file.side.mask_file)
        if file.side and file.has_mask
        else _whole_mask(file, tokens)
    ):
        writer.write_final(position, data)
        position += len(data)


def _whole_mask(file: StoredFile, tokens: int) -> Iterator[NDArray[np.uint8]]:
    """Text is trained on whole, but for its padding."""
    seq_len = file.manifest.seq_len if file.manifest else None
    if not (seq_len and file.side):
        yield from (np.ones(min(RANGE_BYTES, tokens - at), np.uint8) for at in range(0, tokens, RANGE_BYTES))
        return
    fill, step = file.map(file.side.fill_file, "<u4"), max(RANGE_BYTES // seq_len, 1)
    for at in range(0, len(fill), step):
        yield (np.arange(seq_len) < fill[at : at + step, None]).view(np.uint8).ravel()


def _checked_ranges(file: StoredFile, name: str) -> Iterator[NDArray[np.uint8]]:
    path = file.path.with_name(name)
    file.map(name, np.uint8)  # Refuses a missing file, a wrong size and a set that is being replaced.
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
    name = file.side.index_file if file.side else ""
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
