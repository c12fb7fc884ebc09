"""The cards of an output: DATACARD.md for people, and text/README.md for the datasets library."""

import glob
import re
from pathlib import PurePosixPath

import yaml

from corpusmill.report import figures
from corpusmill.report.page import templates
from corpusmill.sources.cards import TEXT_EXPORT_TAG
from corpusmill.store.destinations import Destination
from corpusmill.store.manifest import TEXT_FOLDER, TEXT_SPLITS, Manifest
from corpusmill.store.summary import SourceSummary
from corpusmill.text import printable

_TEXT_CARD = f"{TEXT_FOLDER}/README.md"
_MARKUP = re.compile(r"[\\`*_\[\]<>|#&~$]|(?<=\w)(?=://|@)|(?<=www)(?=\.)")  # The last two would make links.


def write_cards(output: Destination, datasets: list[Manifest], mixes: list[Manifest]) -> None:
    """Of the sources among the output's datasets, and of its mixes."""
    sources = sorted((its for its in datasets if not its.is_derived), key=lambda its: its.name)
    exported = [its for its in sources if its.exported_text]
    if exported or output.size(_TEXT_CARD):
        output.write(_TEXT_CARD, _text_card(exported))
    card = templates(_as_markdown).get_template("card.md.jinja")
    tokenizers = {its.tokenizer.fingerprint: its.tokenizer for its in sources if its.tokenizer}
    output.write(
        "DATACARD.md",
        card.render(
            sources=[(its, SourceSummary.of(its)) for its in sources],
            benchmarks=figures.join_benchmarks(field for its in sources for field in its.findings.benchmarks),
            mixes=mixes,
            tokenizers=tokenizers.values(),
            last_part=_last_part,
        ),
    )


def _as_markdown(value: object) -> str:
    """Text that no renderer takes for markup, also in a table's cell."""
    return _MARKUP.sub(lambda found: f"\\{found[0]}", printable(str(value)))


def _last_part(name: str) -> str:
    """A path or a URL without its folders. A name on the Hugging Face hub stays whole."""
    return PurePosixPath(name).name if name.startswith("/") or "://" in name else name


def _text_card(exported: list[Manifest]) -> str:
    configs = [
        {
            "config_name": re.sub(r"[<>:|?*]", "_", its.name),  # The library refuses these.
            "data_files": [
                {"split": TEXT_SPLITS[split], "path": f"{glob.escape(its.name)}/{TEXT_SPLITS[split]}-*"}
                for split in its.exported_text
            ],
        }
        for its in exported
    ]
    header = yaml.safe_dump(
        {"tags": [TEXT_EXPORT_TAG], "configs": configs}, allow_unicode=True, sort_keys=False
    )
    return f"---\n{header}---\n\nCleaned text, with a config for each source. ../DATACARD.md describes it.\n"
