"""From the settings and the tokenizer's files to all that decides a conversation's ids."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from corpusmill.chat.messages import PAIRS_ROLE
from corpusmill.encoders.base import NO_TOKENIZER, Encoder
from corpusmill.encoders.files import TEMPLATE_FILE, TOOL_TEMPLATE_FILE, file_of, tokenizer_config
from corpusmill.errors import SettingsError
from corpusmill.settings.model import Settings, SourceOptions, TrainOn

CHAT_VERSION = 2  # In the key of chat parts and datasets. Raise it when ids or masks would change.
_BUNDLED = ("chatml", "plain")
_JOINING = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
WAY_OUT = "Pass --chat-template with a Jinja file, or with chatml or plain."


@dataclass(frozen=True)
class Chat:
    """How one source's conversations are rendered. It travels to a cluster's workers."""

    template: str  # The Jinja source.
    tool_template: str | None  # For records with tools, if the tokenizer has a template for those.
    variables: str  # What the template is given besides the conversation, as JSON.
    fields: tuple[str, ...]  # As --chat-field.
    system: str | None
    train_on: TrainOn
    check: bool
    limit: int | None  # The most tokens in a conversation.
    legacy: bool  # transformers' switch: a .model adds its leading space after special tokens too.
    version: int = CHAT_VERSION

    @property
    def reads_pairs(self) -> bool:
        return PAIRS_ROLE in self.fields

    @classmethod
    def for_text(cls, options: SourceOptions, *, pairs: bool) -> "Chat":
        """For a source that is written as text alone. Its ids, of its messages joined, serve only the filters."""
        fields = (*options.chat_field, *[PAIRS_ROLE] * pairs)
        return cls(
            _JOINING, None, "{}", fields, options.chat_system, "all", check=False, limit=None, legacy=False
        )


def resolve_chat(options: SourceOptions, settings: Settings, encoder: Encoder) -> Chat:
    """Raises `SettingsError` if there is no template, or if it is not valid Jinja."""
    from corpusmill.chat.template import Template

    if (name := encoder.info.name) == NO_TOKENIZER:
        if options.chat_template or options.chat_arg:
            raise SettingsError(
                "--chat-template and --chat-arg have no effect on text alone: pass --tokenizer."
            )
        return Chat.for_text(options, pairs=False)
    folder = None if name == "binaryllm" else file_of(name).parent
    config = tokenizer_config(folder) if folder else {}
    templates = _given(options.chat_template) if options.chat_template else _own(folder, config)
    if "default" not in templates:
        raise SettingsError(f"{name} has no chat template. {WAY_OUT} plain suits a base tokenizer.")
    for source in templates.values():
        Template(source, options.chat_template or f"the chat template of {name}")
    pack, seq_len = settings._packing(conversations=True)
    limits = [options.max_doc_tokens, seq_len if pack == "best-fit" else None]
    return Chat(
        template=templates["default"],
        tool_template=templates.get("tool_use"),
        variables=json.dumps(_named_tokens(config, settings, encoder) | options.chat_arg),
        fields=tuple(options.chat_field),
        system=options.chat_system,
        train_on=options.train_on,
        check=options.chat_check,
        limit=min(filter(None, limits), default=None),
        legacy=bool(config.get("legacy")),
    )


def _given(name: str) -> dict[str, str]:
    path = Path(__file__).with_name(f"{name}.jinja") if name in _BUNDLED else Path(name)
    return {"default": _read(path)}


def _own(folder: Path | None, config: dict[str, Any]) -> dict[str, str]:
    """The tokenizer's templates by name. As in transformers, files outrank tokenizer_config.json."""
    if folder and (folder / TEMPLATE_FILE).exists():
        paths = {"default": TEMPLATE_FILE, "tool_use": TOOL_TEMPLATE_FILE}
        return {name: _read(folder / path) for name, path in paths.items() if (folder / path).exists()}
    found = config.get("chat_template")
    if isinstance(found, list):
        return {each["name"]: each["template"] for each in found if each["name"] in ("default", "tool_use")}
    return {"default": found} if found else {}


def _read(path: Path) -> str:
    try:
        return path.expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError, RuntimeError) as error:
        cause = getattr(error, "strerror", error)
        raise SettingsError(f"{str(path)[:200]}: the template cannot be read ({cause}). {WAY_OUT}") from error


def _named_tokens(config: dict[str, Any], settings: Settings, encoder: Encoder) -> dict[str, Any]:
    """`bos_token`, `eos_token` and the like."""
    info = encoder.info
    ids = {"bos": info.bos_id, "eos": info.eos_id, "pad": info.pad_id}
    named = {f"{role}_token": encoder.decode(np.array([id_])) for role, id_ in ids.items() if id_ is not None}
    given = config | settings.model_dump(include={"bos_token", "eos_token"}, exclude_none=True)
    for key, token in given.items():
        spelling = token.get("content") if isinstance(token, dict) else token
        if key.endswith("_token") and isinstance(spelling, str):
            named[key] = spelling
    return named
