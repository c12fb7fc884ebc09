"""Which datasets can be joined, by a mix or a merge; and what else a merge refuses or warns of."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from corpusmill.curation.leaks import leaking_sets
from corpusmill.errors import OutputError, SettingsError
from corpusmill.store.destinations import open_destination
from corpusmill.store.manifest import MERGED, Manifest, manifest_paths, read_manifest
from corpusmill.store.opening import StoredFile
from corpusmill.store.stale import CopyReview

_PAIRS_NAMED = 10
_MUST_AGREE: dict[str, Callable[[Manifest], str | None]] = {
    "tokenizers": lambda m: m.tokenizer.fingerprint if m.tokenizer else None,
    "dtypes": lambda m: m.dtype,
    "packing": lambda m: f"{m.pack} of {m.seq_len}" if m.seq_len else m.pack,
    "special ids": lambda m: None if m.has_mask else f"BOS {m.bos_id}, EOS {m.eos_id}",
    "special ids for padding": lambda m: f"pad {m.pad_id}" if m.seq_len else None,
}


def check_alike(sets: Sequence[tuple[Path | str, Manifest]], aspects: Iterable[str] = _MUST_AGREE) -> None:
    for what in aspects:
        paths = {value: path for path, manifest in sets if (value := _MUST_AGREE[what](manifest))}
        if len(paths) > 1:
            names = " and ".join(f"{path} ({value})" for value, path in paths.items())
            same = "--pack and --seq-len" if what == "packing" else "settings"
            raise SettingsError(f"{names} have different {what}. Build them with the same {same}.")


def check_compatible(inputs: Sequence[StoredFile]) -> None:
    ours = [(file.path, file.manifest) for file in inputs if file.manifest]
    check_alike(ours)
    for path, manifest in ours:
        review = CopyReview.of(open_destination(path.parent), manifest)
        if why := manifest.stale or (manifest.is_copy and review.why_stale(manifest)):
            raise SettingsError(f"{path} cannot be merged, since it is stale. {why}")
    roles = {
        role: file.path
        for file in inputs
        for role, side in (file.manifest.sides.items() if file.manifest else ())
        if side == file.side
    }
    if len(roles) > 1:
        raise SettingsError(
            f"{roles['val']} is validation, and would be trained on with {roles['train']}. Merge the *_train.bin "
            "and the *_val.bin files separately. To train on everything, build with --val-fraction 0."
        )
    sets = [(open_destination(path.parent), manifest) for path, manifest in ours if "train" in roles]
    for _, leak in leaking_sets(sets):
        raise SettingsError(f"{leak} Build these sources into one --output, which drops that text.")
    if ours and ours[0][1].seq_len and len(ours) < len(inputs):
        bare = next(file.path for file in inputs if not file.manifest)
        raise SettingsError(
            f"{bare} has no blocks, unlike the packing of {ours[0][0]}. Build that with --pack stream."
        )


def check_destination(output: Path, names: Iterable[str], inputs: Sequence[StoredFile]) -> None:
    """Refuse to replace an input, or anything of another set. An earlier merge to `output` may go."""
    folder, names = output.parent, set(names)
    for path in manifest_paths(folder):
        try:
            other = read_manifest(path)
        except OutputError:
            if path.name in names:
                raise
            continue  # Another set's damage must not block this one.
        if path.name in names and MERGED in other.settings:
            if not other.partial and any(file.manifest and file.manifest.partial for file in inputs):
                raise SettingsError(
                    f"{output} is a whole merge, which a merge of partial sets would replace. Choose another --output."
                )
            names |= other.files.keys()  # Publishing removes these.
        elif taken := names & {path.name, *other.files}:
            raise SettingsError(
                f"{folder / min(taken)} belongs to the set {other.name}, and merging to {output.name} "
                "would replace it. Choose another --output."
            )
    replaced = {(folder / name).parent.resolve() / Path(name).name for name in names}
    for file in inputs:
        if replaced & {file.path.resolve(), file.path.parent.resolve() / file.path.name}:
            raise SettingsError(
                f"Merging to {output} would replace the input {file.path}. Choose another --output."
            )


def input_warnings(inputs: Sequence[StoredFile]) -> list[str]:
    found = [
        f"{f.path} is partial: it was built with --limit."
        for f in inputs
        if f.manifest and f.manifest.partial
    ]
    held_out = [str(f.path) for f in inputs if f.manifest and f.side == f.manifest.sides.get("val")]
    if 0 < len(held_out) < len(inputs):
        found.append(f"Validation files were merged with files that have no manifest: {', '.join(held_out)}.")
    unknown = [str(f.path) for f in inputs if not (f.manifest and f.manifest.tokenizer)]
    if unknown and len(inputs) > 1:
        found.append(f"No tokenizer is recorded for {', '.join(unknown)}, so it could not be compared.")
    return found


def overlap_warnings(paths: Sequence[Path], hashes: Sequence[NDArray[np.uint64]]) -> list[str]:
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
