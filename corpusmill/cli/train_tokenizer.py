"""The command that trains a tokenizer on a sample of the input."""

import argparse
import signal
from pathlib import Path

from corpusmill.cli.commands import settings_from
from corpusmill.cli.display import print_table
from corpusmill.cli.exits import print_lines, say
from corpusmill.cli.run import showing_progress
from corpusmill.encoders import load_encoder
from corpusmill.errors import SettingsError
from corpusmill.settings.values import resembles_url
from corpusmill.text import format_bytes
from corpusmill.training.tokenizer import (
    MODEL_FILE,
    check_folder,
    sample_sources,
    save,
    text_bytes,
    train_bpe,
)


def train_tokenizer(arguments: argparse.Namespace) -> int:
    if not 260 < arguments.vocab_size < 2**31:
        raise SettingsError("--vocab-size: bytes and special tokens take 260 ids. Pass a size such as 32000.")
    if resembles_url(arguments.output):
        raise SettingsError("--output: a tokenizer is written to a local folder. Name one, and upload it.")
    arguments.tokenizer = "none"  # A run's config serves here too, but its tokenizer is never used.
    settings, folder = settings_from(arguments), Path(arguments.output).expanduser().absolute()
    check_folder(folder)

    with showing_progress():
        samples = sample_sources(settings, folder, int(arguments.sample_mb * 1e6))
    texts = [text for sample in samples.values() for text in sample]
    say(f"Training on {format_bytes(text_bytes(texts))} of text.")
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own would wait for the trainer to end.
    try:
        model = train_bpe(texts, arguments.vocab_size)
    finally:
        signal.signal(signal.SIGINT, handler)
    verb = "Replaced" if (folder / MODEL_FILE).exists() else "Wrote"
    save(model, folder)

    encoder, rows = load_encoder(folder), []
    for name, sample in samples.items():
        size, tokens = text_bytes(sample), len(encoder.encode(sample)[0])
        rows.append(
            {"source": name, "sample": format_bytes(size), "bytes/token": f"{size / max(tokens, 1):.2f}"}
        )
    print_table(rows)
    print_lines(f"{verb} the tokenizer in {folder}. Pass that folder as --tokenizer.")
    return 0
