"""The command that trains a quality classifier on examples of good and bad text."""

import argparse
from pathlib import Path

from corpusmill.cli.commands import settings_from
from corpusmill.cli.exits import print_lines
from corpusmill.cli.run import showing_progress
from corpusmill.curation.fasttext.model import MAGIC
from corpusmill.errors import OutputError, SettingsError, explain
from corpusmill.settings.values import resembles_url
from corpusmill.sources.find import find_sources
from corpusmill.sources.locations import absolute
from corpusmill.store.publish import write_atomically
from corpusmill.training.classifier import train
from corpusmill.training.sample import sample_texts


def train_classifier(arguments: argparse.Namespace) -> int:
    output = Path(absolute(arguments.output))
    if resembles_url(arguments.output) or output.is_dir() or (output.exists() and not _is_model(output)):
        raise SettingsError("--output: name a local file that is new or a model, such as quality.bin.")
    arguments.input = arguments.tokenizer = "none"  # Only the reading options are used.
    settings = settings_from(arguments)

    def sample(location: str) -> list[str]:
        (source,) = find_sources(absolute(location), single=True, ignore=[output])
        budget = int(arguments.sample_mb * 1e6 / 2)
        return sample_texts(source, settings._options_for(None), budget, settings.seed, ignore=[output])

    with showing_progress():
        trained = train(sample(arguments.good), sample(arguments.bad), settings.seed)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(output, trained.model)
    except OSError as error:
        raise OutputError(explain(error, output)) from error
    print_lines(
        f"Sampled {trained.documents:,} documents of each side. "
        f"Accuracy on the {2 * trained.held_out:,} that were held out: {trained.accuracy:.1%}.",
        f"Use it as --score quality={output}::__label__good",
    )
    return 0


def _is_model(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC
