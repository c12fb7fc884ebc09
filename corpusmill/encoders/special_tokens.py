"""Which tokens are BOS, EOS and padding. A tokenizer.json does not say; the files beside it do."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from corpusmill.errors import SettingsError

SIDE_FILES = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
TEMPLATE_FILE, TOOL_TEMPLATE_FILE = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"
_ROLES = ("bos", "eos", "pad")


def tokenizer_config(folder: Path) -> dict[str, Any]:
    return _read(folder / SIDE_FILES[0])


def declared_tokens(folder: Path) -> list[dict[str, Any]]:
    """The entries of `added_tokens_decoder`, in the order in which transformers adds those that are new."""
    entries = tokenizer_config(folder).get("added_tokens_decoder")
    if not isinstance(entries, dict):
        return []
    tokens = [entries[key] for key in sorted(filter(str.isdecimal, entries), key=int)]
    return [t for t in tokens if isinstance(t, dict) and isinstance(t.get("content"), str) and t["content"]]


def find_roles(folder: Path, vocab: Mapping[str, int], special: Collection[int]) -> dict[str, int | None]:
    """The id for each role, or None where the files leave it open. The first file to speak decides."""
    config, tokens_map, model_config = (_read(folder / name) for name in SIDE_FILES)
    named = tokens_map | config
    roles: dict[str, int | None] = {}
    for role in _ROLES:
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


def _read(path: Path) -> dict[str, Any]:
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
