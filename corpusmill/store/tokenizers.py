"""The tokenizers of an output: a copy of each, by which its tokens can be read anywhere."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from corpusmill.encoders.base import Encoder, LibraryEncoder
from corpusmill.encoders.files import (
    CONFIG_FILES,
    RULE_SEPARATOR,
    TEMPLATE_FILE,
    TOOL_TEMPLATE_FILE,
    file_of,
    is_json,
    read_tokenizer_file,
)
from corpusmill.errors import SettingsError, explain
from corpusmill.sources.names import some_of
from corpusmill.sources.walk import tokenizer_folder
from corpusmill.store.destinations import Destination
from corpusmill.store.manifest import Manifest, TokenizerRecord
from corpusmill.store.mixes import MIXES_FOLDER

_JSON, _MODEL = "tokenizer.json", "tokenizer.model"
_NAMED_TEMPLATE = "additional_chat_templates/{}.jinja"  # transformers takes the name as `chat_template`.


def keep_copy(output: Destination, encoder: Encoder) -> list[str]:
    """Copy the encoder's files to the output, unless they are there. Returns a warning if that fails."""
    if not isinstance(encoder, LibraryEncoder):  # The others were not loaded from a file.
        return []
    return copy_tokenizer(encoder.info.name, encoder.info.fingerprint, output)


def copy_tokenizer(name: str, fingerprint: str, output: Destination) -> list[str]:
    """As `keep_copy`, for what `load_encoder` finds under this name."""
    folder = tokenizer_folder(fingerprint)
    try:
        if not any(output.size(f"{folder}/{file}") for file in (_MODEL, _JSON)):
            path = file_of(name)
            content = read_tokenizer_file(path)
            beside = (
                CONFIG_FILES if is_json(content) else CONFIG_FILES[:1]
            )  # The first can hold a chat template.
            for file in (*beside, TEMPLATE_FILE, TOOL_TEMPLATE_FILE):
                if (path.parent / file).is_file():
                    output.write(f"{folder}/{file}", (path.parent / file).read_bytes())
            # This goes last, since it marks the copy as whole.
            output.write(f"{folder}/{_JSON if is_json(content) else _MODEL}", content)
    except (SettingsError, OSError) as error:
        return [
            f"The output has no copy of the tokenizer, so show may need --tokenizer. {explain(error, output)}"
        ]
    return []


def keep_templates(
    output: Destination, encoder: Encoder, used: dict[str, tuple[str, str | None]]
) -> list[str]:
    """Give the copy the chat templates that made these datasets, by name: the default, and any for tools.

    Inference can then match training. Returns a warning if the folder's datasets do not share one template.
    """
    if not used or not isinstance(encoder, LibraryEncoder):
        return []
    folder = tokenizer_folder(encoder.info.fingerprint)
    template, for_tools = next(iter(used.values()))

    def stored(file: str) -> str | None:
        return output.read(f"{folder}/{file}").decode() if output.size(f"{folder}/{file}") else None

    def store(file: str, content: str) -> None:
        if stored(file) != content:
            output.write(f"{folder}/{file}", content)

    # A dataset that has no template under its own name was made with the default one.
    previous, templates = stored(TEMPLATE_FILE), {name: value[0] for name, value in used.items()}
    for name in sorted({*output.names()} - used.keys()):
        other = output.published(name)
        made_with = other.tokenizer if other and other.settings.get("chat") else None
        if made_with and made_with.fingerprint == encoder.info.fingerprint:
            templates[name] = stored(_NAMED_TEMPLATE.format(name)) or previous or template
    for name, value in templates.items():
        if value != template or stored(_NAMED_TEMPLATE.format(name)):
            store(_NAMED_TEMPLATE.format(name), value)
    store(TEMPLATE_FILE, template)
    if for_tools or stored(TOOL_TEMPLATE_FILE):
        store(TOOL_TEMPLATE_FILE, for_tools or template)
    if not (others := [name for name, value in templates.items() if value != template]):
        return []
    return [
        f"The datasets in this folder were made with several chat templates. {folder} has that of {next(iter(used))} "
        f"as its default, and those of {some_of(others)} under their datasets' names."
    ]


def find_copy(token_file: Path, tokenizer: TokenizerRecord) -> str | None:
    """What `load_encoder` takes for the copy that goes with this file, if there is one."""
    beside = token_file.absolute().parent
    for output in (beside, beside.parent) if beside.name == MIXES_FOLDER else (beside,):
        for file in (_MODEL, _JSON):
            if (path := output / tokenizer_folder(tokenizer.fingerprint) / file).is_file():
                return "".join([str(path), *tokenizer.name.partition(RULE_SEPARATOR)[1:]])
    return None


def tokenizers_of(manifests: Iterable[Manifest | None]) -> dict[str, TokenizerRecord]:
    """By the name of the dataset."""
    return {value.name: value.tokenizer for value in manifests if value and value.tokenizer}


def warn_of_several(by_dataset: dict[str, TokenizerRecord]) -> list[str]:
    """A warning if these datasets of one folder were not all made with the same tokenizer."""
    groups = defaultdict[str, list[str]](list)
    for name, tokenizer in sorted(by_dataset.items()):
        groups[tokenizer.fingerprint].append(name)
    if len(groups) < 2:
        return []
    descriptions = (
        f"{some_of(names)} by {by_dataset[names[0]].name} ({digest[:12]})" for digest, names in groups.items()
    )
    return [
        f"The datasets in this folder were made by {len(groups)} tokenizers, so no model can train on them all: "
        f"{'; '.join(descriptions)}. Build them all with one, or give each tokenizer its own --output."
    ]
