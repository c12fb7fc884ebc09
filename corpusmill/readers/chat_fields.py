"""Which of a file's fields hold its conversations. With --chat, a record's text is those fields as JSON."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

import orjson

from corpusmill.readers.encoding import to_text, to_utf8
from corpusmill.readers.fields import LISTS, PAIRS, Fields, Kind, NoTextField, list_fields
from corpusmill.readers.reader import Layout, Probe

ROLE_KEYS, CONTENT_KEYS = ("role", "from"), ("content", "value", "text", "parts")
REASONING = ("reasoning_content", "thinking", "reasoning")  # In transformers' order of precedence.
VARIABLES = "chat_template_kwargs"  # As TRL names them.
CHAT_PAIRS = (*PAIRS, ("input", "output"), ("human", "assistant"), ("user", "assistant"))
SYSTEM_KEYS = ("system", "system_prompt", "system_message", "system_instruction")
TOOL_KEYS, LABEL_KEYS = ("tools", "functions"), ("label", "kto_tag")
# These are read beside a shape's own fields.
EXTRA_KEYS = dict.fromkeys([*SYSTEM_KEYS, *TOOL_KEYS, *LABEL_KEYS, "history", *REASONING, VARIABLES])
# Under messages=, these continue one of the `PROMPT_KEYS`.
ANSWER_KEYS = ("chosen", "rejected", "completion")
PROMPT_KEYS = ("prompt", "question", "instruction", *LISTS, "input")

_CONTENT = re.compile(
    r"(^|_)(context|passage|paragraph|document|article|choice|option|candidate|alternative|ending|distractor"
    r"|hint|input|instruction|explanation|rationale|solution|support|evidence)s?(_(text|value|content|.))?$"
)
OPTION_NAME = re.compile(
    r"^[a-e]$|(^|[._])(op|opt|option|choice|ans|answer|sol|ending)s?[ ._]?[a-j\d]$", re.I
)
TAG_OR_TEXT = ("source", "task")  # Mostly a tag, but also what is to be translated or done.
_OTHER_VERSION = re.compile(
    r"chosen|rejected|similar|^orig(inal)?_(question|instruction|prompt|answer|response|output)$"
)
_METADATA = re.compile(
    r"(id|uid|uuid|guid|idx|index|hash|url|uri|link|path|file|filename|name|source|origin|dataset|subset"
    r"|split|category|subcategory|tag|keyword|label|topic|subject|domain|task|type|kind|level|difficulty"
    r"|lang|language|model|generator|author|license|date|time|timestamp|at|version|score|count|length"
    r"|role|from|token|meta|metadata)s?|categories"
)
_WORDS = 4  # They make content of a field whose name does not tell.


def probe_conversations(seen: Collection[str], layout: Layout, roles: Sequence[str], place: str) -> Probe:
    """Choose the fields that a table must give. `roles` is --chat-field."""
    by_role = fields_by_role(roles)
    ignored = by_role.pop("ignore", [])
    named = [field for fields in by_role.values() for field in fields]
    if missing := [name for name in named if name not in seen]:
        raise NoTextField(
            f"{place}: there is no field {missing[0]!r}. Its fields are: {list_fields(seen)}. Change --chat-field."
        )
    usable = [name for name in seen if name not in ignored]
    beside = [name for name in usable if _may_hold_content(name, seen)]
    if any(name in ANSWER_KEYS for name in by_role.get("messages", ())):
        named += [*PROMPT_KEYS, *beside]
    elif "user" in by_role:
        named += beside
    elif "messages" not in by_role:
        if "chosen" in usable and "rejected" in usable:
            is_transcript = isinstance(seen, Mapping) and seen["chosen"] == Kind.STRING
            if is_transcript and not any(key in usable for key in PROMPT_KEYS):
                raise NoTextField(
                    f"{place}: these are preference pairs (chosen, rejected) without a prompt. "
                    "Each is one text, so write the side that you want as a list of messages."
                )
            wanted = dict.fromkeys(["chosen", "rejected", *PROMPT_KEYS, *named, *beside, *EXTRA_KEYS])
            names = tuple(name for name in wanted if name in usable)
            return Probe(layout._replace(fields=Fields(names, chat=tuple(roles), are_pairs=True)))
        lists = [key for key in LISTS if key in usable]
        pairs = [key for pair in CHAT_PAIRS if pair[0] in usable and pair[1] in usable for key in pair]
        if layout.format == "json" and layout.records is None and _are_keys_of_messages(seen):
            layout = layout._replace(records="")  # The file's list is one conversation.
        elif not lists and not pairs:
            raise NoTextField(
                f"{place}: no known shape of conversation has these fields: {list_fields(seen)}. Name them with "
                "--chat-field user=FIELD --chat-field assistant=FIELD, or leave out --chat for this source."
            )
        named += lists + pairs + (beside if pairs else [])
    names = tuple(name for name in dict.fromkeys([*named, *EXTRA_KEYS]) if name in usable)
    return Probe(layout._replace(fields=Fields(names, chat=tuple(roles))))


def _are_keys_of_messages(seen: Collection[str]) -> bool:
    """Without any, such as an id, by which the messages could belong to several conversations."""
    known = {*ROLE_KEYS, *CONTENT_KEYS, *REASONING, "name", "weight", "loss", "tool_calls", "tool_call_id"}
    return any(key in seen for key in ROLE_KEYS) and {name.partition(".")[0] for name in seen} <= known


def _may_hold_content(name: str, seen: Collection[str]) -> bool:
    """Columns of numbers, images and the like are not read."""
    kind = seen[name] if isinstance(seen, Mapping) else Kind.STRING
    words = words_for_content(name)
    return words == 0 or (words is not None and kind in (Kind.STRING, Kind.LIST))


@lru_cache(1024)
def words_for_content(name: str) -> int | None:
    """How many words make a field of this name content. None if no number does."""
    words = re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    spelled = "_".join(words)
    if name in TAG_OR_TEXT:
        return _WORDS
    if (words and _METADATA.fullmatch(words[-1])) or _OTHER_VERSION.search(spelled):
        return None
    if words and words[0] in ("n", "num", "has", "is", "correct"):
        return _WORDS
    return 0 if _CONTENT.search(spelled) or OPTION_NAME.search(name) else _WORDS


def fields_by_role(roles: Sequence[str]) -> dict[str, list[str]]:
    fields: dict[str, list[str]] = {}
    for role, _, field in (pair.partition("=") for pair in roles):
        fields.setdefault(role, []).append(field)
    return fields


def as_json(row: Mapping[str, Any]) -> bytes:
    """A table's row, whose strings are bytes. Those that are not UTF-8 stay so, to be repaired and counted."""
    try:
        return orjson.dumps(without_nulls(row), default=bytes.decode)
    except orjson.JSONEncodeError:
        text = json.dumps(
            without_nulls(row),
            ensure_ascii=False,
            default=lambda v: to_text(v) if type(v) is bytes else str(v),
        )
        return to_utf8(text)


def without_nulls(value: Any) -> Any:
    """A table gives every object the keys of all the others, as nulls."""
    if isinstance(value, list):
        return list(map(without_nulls, value))
    if isinstance(value, dict):
        return {k: v if type(v) is bytes else without_nulls(v) for k, v in value.items() if v is not None}
    return value
