"""The shapes of conversations: which fields of a file hold them, and a record's messages.

With --chat, readers pass each record on as JSON, in the place of its text.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import orjson

from corpusmill.readers.encoding import repair, to_text, to_utf8
from corpusmill.readers.fields import LISTS, PAIRS, Fields, NoTextField, list_fields, values_at
from corpusmill.readers.layout import Layout, Probe

Message = dict[str, Any]
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
    "ipython": "ipython",  # Llama 3's name for a tool.
}


_UNREAD = ("system", "system_prompt", "history")


class Malformed(Exception):
    """The record is no conversation of a known shape."""


class Conversation(NamedTuple):
    messages: list[Message]
    tools: Any

    @property
    def text(self) -> str:
        """What filters and deduplication see: the messages joined, with reasoning and tool calls."""
        return "\n".join(
            [m["content"] if len(m) == 2 and "content" in m else _all_of(m) for m in self.messages]
        )

    @property
    def question(self) -> str:
        """The first user message, which decides the side of the split."""
        for message in self.messages:
            if message["role"] == "user":
                return str(message["content"])
        return self.text

    @property
    def has_answer(self) -> bool:
        for message in reversed(self.messages):
            if message["role"] == "assistant" and (message.get("tool_calls") or message["content"].strip()):
                return True
        return False

    def shortened(self) -> "Conversation":
        """Without its last turns, so that it ends with an earlier answer. It has no messages if there is none."""
        answers = [at for at, message in enumerate(self.messages[:-1]) if message["role"] == "assistant"]
        return self._replace(messages=self.messages[: answers[-1] + 1] if answers else [])


def _all_of(message: Message) -> str:
    values = filter(None, map(message.get, ("reasoning_content", "content", "tool_calls")))
    return "\n".join(value if isinstance(value, str) else orjson.dumps(value).decode() for value in values)


def probe_conversations(seen: Collection[str], layout: Layout, roles: Sequence[str], place: str) -> Probe:
    """Choose among a file's fields. `roles` is --chat-field."""
    named = [pair.partition("=")[2] for pair in roles]
    if missing := [name for name in named if name not in seen]:
        raise NoTextField(
            f"{place}: there is no field {missing[0]!r}. Its fields are: {list_fields(seen)}. Change --chat-field."
        )
    if all(pair.startswith("system=") for pair in roles):
        if "chosen" in seen and "rejected" in seen:
            raise NoTextField(
                f"{place}: these are preference pairs (chosen, rejected), which a loss mask cannot express. To "
                "train on one side, name its fields with --chat-field, as in messages=chosen."
            )
        found = [key for key in LISTS if key in seen]
        found += [key for pair in PAIRS if pair[0] in seen and pair[1] in seen for key in pair]
        if not found:
            raise NoTextField(
                f"{place}: no known shape of conversation has these fields: {list_fields(seen)}. Name them with "
                "--chat-field user=FIELD --chat-field assistant=FIELD, or leave out --chat for this source."
            )
        named += found + ["input"] * ("instruction" in found and "input" in seen)
    names = tuple(dict.fromkeys(named + ["tools"] * ("tools" in seen)))
    warning = None
    if not roles and (unread := [key for key in _UNREAD if key in seen]):
        warning = f"the field {unread[0]!r} is not read. --chat-field system=FIELD names a system message."
    return Probe(layout._replace(fields=Fields(names, chat=tuple(roles))), warning=warning)


def as_json(row: Mapping[str, Any]) -> bytes:
    """A table's row, whose strings are bytes. Those that are not UTF-8 stay so, to be repaired and counted."""
    try:
        return orjson.dumps(_without_nulls(row), default=bytes.decode)
    except orjson.JSONEncodeError:
        text = json.dumps(
            _without_nulls(row),
            ensure_ascii=False,
            default=lambda v: to_text(v) if type(v) is bytes else str(v),
        )
        return to_utf8(text)


def _without_nulls(value: Any) -> Any:
    """A table gives every object the keys of all the others, as nulls."""
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    if isinstance(value, dict):
        return {k: v if type(v) is bytes else _without_nulls(v) for k, v in value.items() if v is not None}
    return value


def parse_record(record: bytes) -> tuple[Any, bool]:
    """Its value, and whether a lone surrogate was repaired. It takes what the readers of text take."""
    try:
        return orjson.loads(record), False
    except orjson.JSONDecodeError:
        return _parse_leniently(record)


def _parse_leniently(record: bytes) -> tuple[Any, bool]:
    try:
        value = json.loads(record.decode().lstrip("\ufeff"), strict=False, parse_constant=lambda _: None)
        mended, status = repair(to_utf8(json.dumps(value, ensure_ascii=False)))
        return json.loads(mended), bool(status)
    except (ValueError, RecursionError):
        raise Malformed from None


class Shapes:
    """Finds each record's shape by its keys, unless --chat-field names the fields."""

    def __init__(self, fields: Sequence[str]) -> None:
        self._fields: dict[str, list[str]] = {}
        for role, _, field in (pair.partition("=") for pair in fields):
            self._fields.setdefault(role, []).append(field)

    def conversation(self, record: Any) -> Conversation:
        if not isinstance(record, dict):
            raise Malformed
        if "messages" in self._fields:
            messages = _listed(next(values_at(record, self._fields["messages"][0]), None))
        elif "user" in self._fields:
            messages = self._named(record, "user") + self._named(record, "assistant")
        else:
            messages = _found(record)
        if "system" in self._fields and not (messages and messages[0]["role"] == "system"):
            messages = self._named(record, "system") + messages
        return Conversation(messages, _parsed(record.get("tools") or None) or None)

    def text(self, record: str) -> str | None:
        """None if the record is malformed."""
        try:
            return self.conversation(parse_record(record.encode())[0]).text
        except (Malformed, orjson.JSONEncodeError):
            return None

    def _named(self, record: Message, role: str) -> list[Message]:
        """One message from the role's fields, with a blank line between them."""
        values = [v for field in self._fields[role] for v in values_at(record, field) if v is not None]
        content = "\n\n".join(filter(None, map(_content, values)))
        if role == "system" and not content:
            return []
        return _turn(role, content if values else None)


def _found(record: Message) -> list[Message]:
    for key in LISTS:
        if (value := record.get(key)) is not None:
            return _listed(value)
    for question, answer in PAIRS:
        if record.get(question) is not None and record.get(answer) is not None:
            prompt = record[question]
            if question == "instruction" and record.get("input"):
                prompt = f"{_content(prompt)}\n\n{_content(record['input'])}"
            return _turn("user", prompt) + _turn("assistant", record[answer])
    raise Malformed


def _turn(role: str, value: Any) -> list[Message]:
    """One side of a pair, which is a content or a list of messages."""
    if isinstance(value, list) and value and isinstance(value[0], dict) and "type" not in value[0]:
        return _listed(value)
    return [{"role": role, "content": _content(value)}]


def _listed(value: Any) -> list[Message]:
    if not isinstance(messages := _parsed(value), list):
        raise Malformed
    try:
        return [
            {"role": _ROLES[m["role"]], "content": m["content"]}
            if len(m) == 2 and type(m.get("content")) is str and "role" in m
            else _message(m)
            for m in messages
        ]
    except (KeyError, TypeError, AttributeError):
        raise Malformed from None


def _message(given: Message) -> Message:
    """Null values are left out, since an export of a table gives every message the keys of all."""
    message = {key: value for key, value in given.items() if value is not None}
    message["role"] = _ROLES[message.pop("role" if "role" in message else "from")]
    if "content" in message or "value" in message:
        message["content"] = _content(message.pop("content" if "content" in message else "value"))
    elif message["role"] == "assistant" and message.get("tool_calls"):
        message |= {"content": None} if "content" in given else {}
    else:
        raise Malformed
    return message


def _content(value: Any) -> str:
    if isinstance(value, str):
        return value
    if type(value) in (int, float):  # The answer to a sum.
        return str(value)
    if isinstance(value, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in value
    ):
        return "".join(part["text"] for part in value)
    raise Malformed


def _parsed(value: Any) -> Any:
    """Tables often hold a list as its JSON."""
    try:
        return orjson.loads(value) if isinstance(value, str) else value
    except orjson.JSONDecodeError:
        raise Malformed from None
