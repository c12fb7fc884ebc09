"""Handing messages to a template in the form that it needs. A trial shows which that is for tool calls."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from corpusmill.chat.messages import Conversation, Message
from corpusmill.chat.template import Rejected

_ARGUMENTS = {"KEY": "VALUE"}
_PARAMETERS = {"type": "object", "properties": {"KEY": {"type": "string", "description": ""}}}
TRIAL_TOOLS = [
    {"type": "function", "function": {"name": "CALLED", "description": "", "parameters": _PARAMETERS}}
]


def trial_calls(arguments: Any) -> list[Message]:
    call: Message = {
        "id": "123456789",
        "type": "function",
        "function": {"name": "CALLED", "arguments": arguments},
    }
    return [
        {"role": "user", "content": "QUESTION1"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "RESULT", "tool_call_id": call["id"]},
        {"role": "assistant", "content": "ANSWER1"},
    ]


def with_functions(message: Message, change: Callable[[Message], Message]) -> Message:
    """With the function of each tool call changed. Some calls are a bare function."""
    if "tool_calls" not in message:
        return message
    calls = [
        call | {"function": change(call["function"])}
        if isinstance(call.get("function"), dict)
        else change(call)
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


class Forms:
    def __init__(self, render: Callable[[Conversation], str]) -> None:
        self._render = render
        as_object, as_string = map(self._trial, (_ARGUMENTS, json.dumps(_ARGUMENTS)))
        self._convert: Callable[[Message], Message] | None = None
        if "VALUE" not in as_object:
            self._convert = _with_string if "VALUE" in as_string else None
        elif as_object != as_string and str(_ARGUMENTS) not in as_object:
            self._convert = _with_object

    def render(self, conversation: Conversation) -> str:
        """First as transformers would. If the template rejects that, with what the record leaves implicit."""
        messages = [m if len(m) == 2 and "content" in m else self._adapted(m) for m in conversation.messages]
        try:
            return self._render(Conversation(messages, conversation.tools, conversation.variables))
        except Rejected:
            if not conversation.tools and not any("tool_calls" in message for message in messages):
                raise
        messages = list(map(_spelled_out, messages))
        return self._render(Conversation(messages, _wrapped(conversation.tools), conversation.variables))

    def _trial(self, arguments: Any) -> str:
        with suppress(Rejected):
            return self._render(Conversation(trial_calls(arguments), TRIAL_TOOLS))
        return ""

    def _adapted(self, message: Message) -> Message:
        if "reasoning_content" in message:  # gpt-oss reads it by this name.
            message = {"thinking": message["reasoning_content"]} | message
        return with_functions(message, self._convert) if self._convert else message


def _with_object(function: Message) -> Message:
    if not isinstance(arguments := function.get("arguments"), str):
        return function
    try:
        return function | {"arguments": json.loads(arguments.strip() or "{}", strict=False)}
    except (ValueError, RecursionError):
        raise Rejected(f"it needs a tool call's arguments as JSON, which {arguments[:40]!r} is not") from None


def _with_string(function: Message) -> Message:
    if isinstance(arguments := function.get("arguments", {}), str):
        return function
    return function | {"arguments": json.dumps(arguments, ensure_ascii=False)}


def _spelled_out(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    return {"content": ""} | message | {"tool_calls": _wrapped(message["tool_calls"])}


def _wrapped(items: Any) -> Any:
    """Tools or calls in OpenAI's envelope."""
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        return items
    return [{"type": "function"} | item | {"function": item.get("function", item)} for item in items]
