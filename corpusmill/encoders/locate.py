"""Finding and reading a tokenizer's file, given a path or a Hugging Face name."""

import codecs
import os
import re
from pathlib import Path

from corpusmill.encoders.special_tokens import SIDE_FILES, TEMPLATE_FILE, TOOL_TEMPLATE_FILE
from corpusmill.errors import SettingsError, require

# In order of preference. A tokenizer.json has the ids that transformers gives; the .model beside it
# may not (xlm-roberta's are off by one).
_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?", re.ASCII)
_MAX_BYTES = 256 << 20
_WAY_OUT = "Pass a .model, a tokenizer.json, a folder or Hugging Face name that holds one, or binaryllm."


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
    raise SettingsError(f"{os.fspath(spec)}: no such tokenizer file or folder. {_WAY_OUT}")


def read_tokenizer_file(path: Path) -> bytes:
    """The file's content, without a byte order mark."""
    try:
        if not path.is_file() or path.stat().st_size > _MAX_BYTES:
            raise SettingsError(f"{path}: too large for a tokenizer, or not a plain file. {_WAY_OUT}")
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
    raise SettingsError(f"{name}: holds no tokenizer.json and no .model. {_WAY_OUT}")


def _download(name: str) -> Path:
    """The folder of the repository's tokenizer files. Without a network, the cached copy serves."""
    hub = require(
        "huggingface_hub", extra="hf", purpose=f"{name} is not a path, and as a Hugging Face name it"
    )
    from huggingface_hub.utils.tqdm import disable_progress_bars

    repository, _, revision = name.partition("@")
    wanted = [*_FILES, *SIDE_FILES, TEMPLATE_FILE, TOOL_TEMPLATE_FILE]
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
