"""Training a BPE of Llama's kind with sentencepiece, under which text decodes to itself."""

import io
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import sentencepiece

from corpusmill.assemble.mix_plan import match_sources
from corpusmill.encoders.files import read_tokenizer_file
from corpusmill.encoders.sentencepiece import parse_model
from corpusmill.errors import DataError, SettingsError
from corpusmill.folders import is_writable
from corpusmill.runs.choosing import choose_sources
from corpusmill.settings.model import ReadOptions, Settings, SourceOptions, SplitOptions
from corpusmill.sources.listing import list_files
from corpusmill.store.destinations import open_destination
from corpusmill.store.publish import write_atomically
from corpusmill.training.sample import first_bytes, log, sample_texts

MODEL_FILE, _CONFIG_FILE = "tokenizer.model", "tokenizer_config.json"
_SIGNATURE = "corpusmill"  # Stored in the model, so that a later run knows it for its own.
_UNAPPLIED = SourceOptions.model_fields.keys() - {*ReadOptions.model_fields, *SplitOptions.model_fields}
_TRAINER_OPTIONS = {
    "model_type": "bpe",
    "byte_fallback": True,
    "character_coverage": 0.9995,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "add_dummy_prefix": False,  # With it, transformers gives other ids for a text that starts with a space.
    "allow_whitespace_only_pieces": True,
    "split_digits": True,
    "pad_id": 3,
    "num_threads": 1,  # The model records this number.
    "minloglevel": 2,
}
_CONFIG = {
    "tokenizer_class": "LlamaTokenizer",
    "add_prefix_space": False,
    "legacy": False,
    "clean_up_tokenization_spaces": False,
    "unk_token": "<unk>",
    "bos_token": "<s>",
    "eos_token": "</s>",
    "pad_token": "<pad>",
}
_CONFIG_TEXT = json.dumps(_CONFIG, indent=2) + "\n"
# The trainer skips a sentence of over 4,192 bytes, or with U+2585. A text is cut before a space if it can be.
_SENTENCE = re.compile(r"[^\u2585]{1,1000}(?![^ \u2585])|[^\u2585]{1,1000}")


def sample_sources(settings: Settings, folder: Path, budget_bytes: int) -> dict[str, list[str]]:
    """Each source's part of the sample, which --mix sets, or else the size of its files."""
    choice = choose_sources(settings, open_destination(folder), (folder,))
    for warning in choice.warnings:
        log.warning(warning)
    sources = {name: source for name, source in choice.wanted.items() if name in choice.chosen}
    weights = settings.mix or {"": 1}
    groups = match_sources(settings.mix, {name: name for name in sources}) or {"": list(sources)}
    options = {
        name: settings._options_for(choice.tables.get(name)) for its in groups.values() for name in its
    }
    sizes = {}
    for name, its in options.items():
        if its.chat:
            raise SettingsError(f"{name}: conversations cannot be sampled. Name other sources with --only.")
        if any(map(its._is_changed, _UNAPPLIED)):
            log.warning(
                "%s: the sample is of the raw text. To train on clean text, use --export jsonl.", name
            )
        sizes[name] = sum(file.size for file in list_files(sources[name], its, ignore=[folder]).files) + 1

    samples: dict[str, list[str]] = {}
    shares = {group: budget_bytes * weight / sum(weights.values()) for group, weight in weights.items()}
    for group, names in groups.items():
        group_size = sum(sizes[name] for name in names)
        for name in names:
            size = max(int(shares[group] * sizes[name] / group_size), 4)  # Room for any character.
            samples[name] = sample_texts(sources[name], options[name], size, settings.seed, ignore=[folder])

    # Nothing is repeated, so the group that falls furthest short of its share holds the others back.
    filled = {
        group: sum(text_bytes(samples[name]) for name in groups[group]) / shares[group] for group in groups
    }
    return {
        name: first_bytes(
            samples[name], round(text_bytes(samples[name]) * min(filled.values()) / filled[group])
        )
        for group, names in groups.items()
        for name in names
    }


def text_bytes(texts: Iterable[str]) -> int:
    return sum(len(text.encode()) for text in texts)


def train_bpe(texts: Iterable[str], vocab_size: int) -> bytes:
    """The content of a `.model`."""
    model = io.BytesIO()
    sentences = (sentence for text in texts for sentence in _SENTENCE.findall(text))
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=sentences, model_writer=model, vocab_size=vocab_size, **_TRAINER_OPTIONS
        )
    except (RuntimeError, ValueError) as error:
        if most := re.search(r"value <= (\d+)", str(error)):
            cause = f"the sample is too small. Add text, or pass --vocab-size {most[1]} or less."
        elif least := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            cause = f"the sample's common characters do not fit. Pass --vocab-size {least[1]} or more."
        else:
            raise DataError(f"sentencepiece cannot train on the sample ({error}). Check its text.") from error
        raise SettingsError(f"--vocab-size {vocab_size}: {cause}") from error
    proto = parse_model(model.getvalue(), MODEL_FILE)
    proto.trainer_spec.model_prefix = _SIGNATURE
    return bytes(proto.SerializeToString())


def check_folder(folder: Path) -> None:
    """Refuse a folder with anything but an earlier result. Another tokenizer's files would outrank the new ones."""
    if not is_writable(next(path for path in (folder, *folder.parents) if path.exists())):
        raise SettingsError(f"{folder} is not a folder that can be written to. Choose another --output.")
    for path in sorted(folder.glob("*")):
        if not path.name.startswith(".") and not _is_ours(path):
            raise SettingsError(
                f"{path} was not written by train-tokenizer, or has been changed since. "
                "Move it away, or choose an empty --output."
            )


def _is_ours(path: Path) -> bool:
    with suppress(SettingsError):
        if path.name == MODEL_FILE:
            return bool(parse_model(read_tokenizer_file(path), "").trainer_spec.model_prefix == _SIGNATURE)
        return path.name == _CONFIG_FILE and read_tokenizer_file(path) == _CONFIG_TEXT.encode()
    return False


def save(model: bytes, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / _CONFIG_FILE, _CONFIG_TEXT)
    write_atomically(folder / MODEL_FILE, model)
