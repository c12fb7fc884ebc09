"""The files that other trainers read: mostly a small index, and a hard link to the same tokens."""

from collections.abc import Callable, Sequence
from pathlib import Path

from corpusmill.errors import SettingsError
from corpusmill.exports.trainers import trainer_lines
from corpusmill.settings.model import Export, Pack
from corpusmill.store.manifest import FileRecord, Manifest

__all__ = ["add_exports", "check_exports", "export_bytes", "trainer_lines"]

# The formats whose readers can be kept from the padding that ends `--pack blocks`.
_SKIP_PADDING = ("megatron", "llmc")
_INDEX_BYTES_PER_SEGMENT = {"megatron": 20, "datatrove": 8, "nanotron": 8, "olmo": 24}


def check_exports(
    formats: Sequence[Export], *, dtype: str, pack: Pack, masked: bool = False, train_file: str | None = None
) -> None:
    """Refuse what a format cannot express. `dtype` is "uint16" or "uint32"."""
    for name in formats:
        if pack == "best-fit":
            raise SettingsError(
                f"--export {name} cannot express --pack best-fit: the format has no place for padded blocks. "
                "Use --pack stream, or drop the export and read the blocks with corpusmill's TokenLoader."
            )
        if pack == "blocks" and name not in _SKIP_PADDING:
            raise SettingsError(
                f"--export {name} cannot express --pack blocks: its reader would train on the padding. "
                "Use --pack stream, which gives the same tokens without it."
            )
    if "nanogpt" in formats and dtype != "uint16":
        raise SettingsError(
            f"--export nanogpt: nanoGPT reads uint16 only, and these ids need {dtype}. "
            "Use a tokenizer of at most 65,536 ids, or another export."
        )
    if "megatron" in formats and train_file and Path(train_file).suffix == ".idx":
        raise SettingsError(
            f"--export megatron writes its index to {train_file}. End the token file's name in .bin."
        )
    if masked and (lossy := [name for name in formats if name != "olmo"]):
        raise SettingsError(
            f"--export {lossy[0]} cannot carry a loss mask, so its reader would train on the prompts. "
            "Use --export olmo, or drop the export and read the files with corpusmill's loaders."
        )


def export_bytes(formats: Sequence[Export], *, token_bytes: int, segments: int) -> int:
    """Roughly the disk that the exports add, on a file system with hard links."""
    indexes = segments * sum(_INDEX_BYTES_PER_SEGMENT.get(name, 0) for name in set(formats))
    olmo_is_cut = "olmo" in formats and token_bytes >= 2 * 2**32  # As if the ids were uint16.
    return indexes + token_bytes * (("llmc" in formats) + olmo_is_cut)


def add_exports(
    folder: Path,
    manifest: Manifest,
    formats: Sequence[Export],
    check_stop: Callable[[], object] = lambda: None,
) -> Manifest:
    """Add synced export files to a staged dataset, and return its manifest with their records.

    `check_stop` is called between steps of a fraction of a second, and may raise.
    """
    if not formats:
        return manifest
    from corpusmill.exports.formats import WRITERS, Exporter

    records: dict[str, FileRecord] = {}
    for name in sorted(set(formats)):
        for split_name in manifest.sides:
            WRITERS[name](Exporter(folder, manifest, split_name, records, check_stop))
    return manifest.model_copy(update={"files": manifest.files | records})
