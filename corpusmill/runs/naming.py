"""What a source's output is called."""

import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from corpusmill.errors import SettingsError
from corpusmill.settings.model import Settings, SplitOptions
from corpusmill.text import storable


def composed(name: str) -> str:
    """macOS stores Hangul names decomposed, and keyboards type them composed."""
    return unicodedata.normalize("NFC", name)


def output_name(source: str, settings: Settings) -> str:
    if settings.train_file:
        return Path(settings.train_file).stem.removesuffix("_train")
    return settings.name.replace("{source}", re.sub(r"^\.|[\s/\\\x00-\x1f\x7f-\x9f]", "_", storable(source)))


def refuse_shared_names(sources: Iterable[str], settings: Settings) -> None:
    """Names that differ only in case are the same on the file systems that outputs get copied to."""
    taken: dict[str, str] = {}
    for source in sorted(sources):
        name = output_name(source, settings)
        if (other := taken.setdefault(composed(name).casefold(), source)) != source:
            raise SettingsError(
                f"The sources {other!r} and {source!r} would both be written as {name!r}. "
                "Rename or skip one, or keep {source} in --name."
            )


def token_files(name: str, settings: Settings, options: SplitOptions) -> dict[str, str]:
    train, val = f"{name}_train.bin", f"{name}_val.bin"
    if settings.train_file:
        train, path = settings.train_file, Path(settings.train_file)
        val = train.replace("train", "val") if "train" in path.stem else f"{path.stem}_val{path.suffix}"
    return (
        {"train": train, "val": val} if options.val_fraction or options.split == "given" else {"train": train}
    )
