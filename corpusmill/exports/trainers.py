"""What to give each trainer, so that it reads its export."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from corpusmill.settings.model import Export
from corpusmill.sources.locations import absolute
from corpusmill.store.manifest import Manifest, SplitRecord, TokenizerRecord

_SPLITS = ("train", "val")


def trainer_lines(place: Path | str, manifests: Sequence[Manifest]) -> list[str]:
    """What to give each trainer that the manifests were exported for. Empty token files are left out."""
    output = absolute(str(place)).rstrip("/")

    def paths(name: Export, split_name: str, pattern: str) -> str:
        splits = (_exported_split(manifest, name, split_name) for manifest in manifests)
        return shlex.join(f"{output}/{pattern.format(split.stem)}" for split in splits if split)

    lines = []
    if train := paths("megatron", "train", "{}"):
        lines.append(f"Megatron: --data-path {train}")
        if val := paths("megatron", "val", "{}"):
            lines.append(f"Megatron, with this split: --train-data-path {train} --valid-data-path {val}")
    elif val := paths("megatron", "val", "{}"):
        lines.append(f"Megatron: --valid-data-path {val}")
    if train := paths("datatrove", "train", "datatrove/{}.ds"):
        lines.append(f"datatrove: {train}")
    if train := _olmo_paths(output, (its for its in manifests if not its.has_mask), ".npy"):
        lines.append(f"OLMo: {train}")
    masked = [its for its in manifests if its.has_mask]
    if train := _olmo_paths(output, masked, ".npy"):
        masks = _olmo_paths(output, masked, ".mask")
        lines.append(f"OLMo-core, conversations: {train} with label_mask_paths {masks}")
    for lines_of in (_nanogpt, _llmc, _nanotron, _nanogpt_sampling):
        lines += (line for manifest in manifests for line in lines_of(output, manifest))
    return list(dict.fromkeys(lines))  # Sources share nanotron's folders, and a tokenizer.


def nanogpt_folder(manifest: Manifest) -> str:
    """Merged files have a manifest each, and all_train.bin and all_val.bin share a folder."""
    return "nanogpt/" + (manifest.name if manifest.key else re.sub("_(train|val)$", "", manifest.name))


def pretrained_name(tokenizer: TokenizerRecord | None) -> str | None:
    """The name by which `AutoTokenizer.from_pretrained` alone finds the tokenizer, if there is one.

    It takes a folder or a Hugging Face name, but neither a file nor our `name@revision`.
    """
    if tokenizer is None or tokenizer.name == "binaryllm" or "|" in tokenizer.name:
        return None
    path = PurePosixPath(tokenizer.name)
    if not path.is_absolute():
        # A tokenizer that was built in memory is named after its class.
        is_class_name = re.fullmatch(r"\w*Tokenizer\w*", tokenizer.name)
        return None if "@" in tokenizer.name or is_class_name else tokenizer.name
    if "transformers" in tokenizer.versions:
        return tokenizer.name
    return str(path.parent) if path.name in ("tokenizer.json", "tokenizer.model") else None


def _exported_split(manifest: Manifest, name: Export, split_name: str) -> SplitRecord | None:
    split = manifest.sides.get(split_name)
    return split if name in manifest.exports and split and split.tokens else None


def _olmo_paths(output: str, manifests: Iterable[Manifest], suffix: str) -> str:
    return shlex.join(
        f"{output}/{file}"
        for manifest in manifests
        if (split := _exported_split(manifest, "olmo", "train"))
        for file in sorted(manifest.files)
        if re.fullmatch(rf"olmo/(part-\d+-)?{re.escape(split.stem + suffix)}", file)
    )


def _nanogpt(output: str, manifest: Manifest) -> Iterator[str]:
    if _exported_split(manifest, "nanogpt", "train"):
        has_val = _exported_split(manifest, "nanogpt", "val")
        note = "" if has_val else " (it also needs a val.bin with tokens there)"
        yield f"nanoGPT: --dataset={shlex.quote(f'{output}/{nanogpt_folder(manifest)}')}{note}"


def _nanogpt_sampling(_: str, manifest: Manifest) -> Iterator[str]:
    """Given a meta.pkl, sample.py maps single characters to ids, which cannot express a subword tokenizer."""
    if not _exported_split(manifest, "nanogpt", "train"):
        return
    code = _sampling_code(manifest.tokenizer) if manifest.tokenizer else "your tokenizer's encode and decode"
    yield f"nanoGPT, in sample.py replace the three lines that name stoi or itos with: {code}"


def _sampling_code(tokenizer: TokenizerRecord) -> str:
    return (
        f"import numpy, corpusmill.encoders; tok = corpusmill.encoders.load_encoder({tokenizer.name!r}); "
        "encode = lambda s: tok.encode_reference([s])[0].tolist(); decode = lambda ids: tok.decode(numpy.array(ids))"
    )


def _llmc(output: str, manifest: Manifest) -> Iterator[str]:
    if manifest.dtype == "uint16":
        program, names = "llm.c", ("-i", "-j")
    else:
        program = "llm.c's train_llama3.py (its C trainers read uint16 only)"
        names = ("--input_bin", "--input_val_bin")
    flags = [
        f"{flag} {shlex.quote(f'{output}/llmc/{split.stem}_??????.bin')}"
        for flag, split_name in zip(names, _SPLITS, strict=True)
        if (split := _exported_split(manifest, "llmc", split_name))
    ]
    if flags:
        yield f"{program}: {' '.join(flags)}"


def _nanotron(output: str, manifest: Manifest) -> Iterator[str]:
    split_names = [split_name for split_name in _SPLITS if _exported_split(manifest, "nanotron", split_name)]
    for split_name in split_names:
        purpose = ", for validation" if split_name == "val" else ""
        yield f"nanotron{purpose}: dataset_folder: {output}/nanotron/{split_name}"
    if split_names and not pretrained_name(manifest.tokenizer):
        vocab_size = manifest.tokenizer.vocab_size if manifest.tokenizer else "N"
        yield (
            f"nanotron, beside dataset_folder: token_size_in_bytes: {2 if manifest.dtype == 'uint16' else 4}, "
            f"vocab_size: {vocab_size}, tokenizer_name: a folder from which AutoTokenizer loads your tokenizer"
        )
