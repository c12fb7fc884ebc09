"""Finding and reading a tokenizer's files, given a path or a Hugging Face name.

A tokenizer.json does not say which tokens are BOS, EOS and padding. The config files beside it do.
"""

import codecs
import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from corpusmill.errors import SettingsError, require

# In order of preference. A tokenizer.json has the ids that transformers gives; the .model beside it
# may not (xlm-roberta's are off by one).
_FILES = (
    *("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model"),
    *("tiktoken.model", "tekken.json"),
)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?", re.ASCII)
_MAX_BYTES = 256 << 20
_HINT = "Pass a .model, a tokenizer.json, a folder or Hugging Face name that holds one, or binaryllm."
CONFIG_FILES = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
TEMPLATE_FILE, TOOL_TEMPLATE_FILE = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"
# Parts a rank file's path from its --tiktoken option in `TokenizerInfo.name`, so that the name alone loads it.
RULE_SEPARATOR = "#tiktoken="


def locate(spec: str | os.PathLike[str]) -> tuple[Path, str]:
    """The tokenizer's file, and the name by which to find it again from anywhere."""
    # Links stay unresolved: in a Hugging Face cache, a file's neighbours lie beside the link.
    path = Path(os.path.expanduser(spec)).absolute()  # noqa: PTH111 - Path's raises on an unknown user
    try:
        if path.exists():
            file = _choose(path, str(path)) if path.is_dir() else path
            return file, str(file)
    except OSError as error:
        raise _unreadable(path, error) from error
    if isinstance(spec, str) and _is_hub_name(spec):
        return _choose(_download(spec), spec), spec
    raise SettingsError(f"{os.fspath(spec)}: no such tokenizer file or folder. {_HINT}")


def file_of(name: str) -> Path:
    """The file of the tokenizer with this `TokenizerInfo.name`."""
    return locate(name.partition(RULE_SEPARATOR)[0])[0]


def read_tokenizer_file(path: Path) -> bytes:
    """The file's content, without a byte order mark."""
    try:
        if not path.is_file() or path.stat().st_size > _MAX_BYTES:
            raise SettingsError(f"{path}: too large for a tokenizer, or not a plain file. {_HINT}")
        content = path.read_bytes()
    except OSError as error:
        raise _unreadable(path, error) from error
    if content.startswith(b"version https://git-lfs"):
        raise SettingsError(f"{path}: a Git LFS pointer, not the tokenizer. Fetch it with: git lfs pull")
    return content.removeprefix(codecs.BOM_UTF8)


def is_json(content: bytes) -> bool:
    """Whether this starts like a JSON object. A .model can start with a line break and a brace too."""
    return re.match(rb'\s*\{\s*("|\}|$)', content) is not None


def _is_hub_name(spec: str) -> bool:
    if not _HUB_NAME.fullmatch(spec) or spec.lower().endswith((".model", ".json")):
        return False
    repository = spec.partition("@")[0]
    return "/" not in repository or not Path(repository).parent.is_dir()


def _choose(folder: Path, name: str) -> Path:
    for file in _FILES:
        if os.path.lexists(folder / file):
            return folder / file
    models = sorted(f for f in folder.iterdir() if f.suffix.lower() == ".model" and f.name[0] != ".")
    if len(models) == 1:
        return models[0]
    if models:
        names = ", ".join(model.name for model in models)
        raise SettingsError(f"{name}: holds several tokenizers ({names}). Pass the path of one.")
    raise SettingsError(f"{name}: holds no tokenizer.json and no .model. {_HINT}")


def _download(name: str) -> Path:
    """The folder of the repository's tokenizer files. Without a network, the cached copy serves."""
    hub = require(
        "huggingface_hub", extra="hf", purpose=f"{name} is not a path, and as a Hugging Face name it"
    )
    from huggingface_hub.utils.tqdm import disable_progress_bars

    repository, _, revision = name.partition("@")
    wanted = [*_FILES, *CONFIG_FILES, TEMPLATE_FILE, TOOL_TEMPLATE_FILE]
    at = {"repo_id": repository, "revision": revision or None}
    try:
        with disable_progress_bars():
            try:
                return Path(hub.snapshot_download(**at, allow_patterns=wanted))
            except hub.errors.LocalEntryNotFoundError:  # Some mirrors list a branch, but not its commit.
                for file in set(wanted).intersection(hub.list_repo_files(**at)):
                    hub.hf_hub_download(**at, filename=file)
                return Path(hub.snapshot_download(**at, allow_patterns=wanted, local_files_only=True))
    except Exception as error:  # The hub's client raises those of whichever HTTP library it uses.
        cause = str(error).strip().partition("\n")[0]
        raise SettingsError(
            f"{name}: not a path here, and Hugging Face did not give it ({cause}). "
            "Check the spelling and the network; for a gated model, run: hf auth login"
        ) from error


def _unreadable(path: Path, error: OSError) -> SettingsError:
    return SettingsError(f"{path}: cannot be read ({error.strerror}). Check the path and its permissions.")


def tokenizer_config(folder: Path) -> dict[str, Any]:
    return _read_json(folder / CONFIG_FILES[0])


def declared_tokens(folder: Path) -> dict[int, dict[str, Any]]:
    """The entries of `added_tokens_decoder` by id, in the order in which transformers adds those that are new."""
    entries = tokenizer_config(folder).get("added_tokens_decoder")
    if not isinstance(entries, dict):
        return {}
    return {
        int(key): token
        for key in sorted(filter(str.isdecimal, entries), key=int)
        if isinstance(token := entries[key], dict)
        and isinstance(token.get("content"), str)
        and token["content"]
    }


def special_token_ids(
    folder: Path, vocab: Mapping[str, int], special: Collection[int]
) -> dict[str, int | None]:
    """The ids of BOS, EOS and padding, from the first config file that names each."""
    config, tokens_map, model_config = (_read_json(folder / name) for name in CONFIG_FILES)
    named = tokens_map | config
    roles: dict[str, int | None] = {}
    for role in ("bos", "eos", "pad"):
        if f"{role}_token" in named:
            token = named[f"{role}_token"]
            token = token.get("content") if isinstance(token, dict) else token
            roles[role] = vocab.get(token) if isinstance(token, str) else None
        else:
            # A bare number may belong to another tokenizer, so it counts only if it is a special token.
            found = model_config.get(f"{role}_token_id")
            found = found[0] if isinstance(found, list) and len(found) == 1 else found
            roles[role] = found if isinstance(found, int) and found in special else None
    return roles


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # Unlike orjson, it takes a BOM, and Infinity.
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise SettingsError(
            f"{path}: cannot be read for the tokenizer's special tokens ({error}). "
            "Download it again, or move it away."
        ) from error
    return content if isinstance(content, dict) else {}
