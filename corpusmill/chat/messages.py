"""OpenAI's messages, and the many spellings of them that datasets use."""

import ast
import re
from typing import Any, NamedTuple

import orjson

from corpusmill.readers.chat_fields import CONTENT_KEYS, REASONING, ROLE_KEYS, without_nulls
from corpusmill.readers.fields import flat

Message = dict[str, Any]
ROLES = {
    name: role
    for role, others in {
        "system": (),
        "developer": (),
        "user": ("human", "prompter"),
        "assistant": ("gpt", "chatgpt", "model", "bot", "ai", "bing", "bard"),
        "tool": ("function", "observation", "function_response", "tool_response", "environment"),
        "ipython": (),  # Llama 3's name for a tool.
    }.items()
    for name in (role, *others)
}
# A preference pair passes through the stages as one conversation: its prompt, and then both sides.
SIDES = ("chosen", "rejected")
PAIRS_ROLE = "pairs=chosen"  # Among the roles of `Shapes`, it makes every record a pair.
_SIDE = "\0side"  # The key by which a message belongs to one.
_TRAINING_FLAGS = ("weight", "loss", "train", "training", "loss_mask", "step_loss_mask")
_IDENTIFYING = ("role", "name", "content", "reasoning_content", "tool_calls", "weight")
_STRING = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
_ARRAY = re.compile(rf"({_STRING})|array\(|,\s+dtype=object\)")  # What NumPy writes around an inner list.
# A string or a closing bracket of Python's, and the white space by which NumPy parts it from the next item.
_ITEM_END = re.compile(rf"""({_STRING}|[}}\]])(\s+(?=['"{{\[]))?""")


class Malformed(Exception):
    """The record is no conversation of a known shape. The message says why."""


class Ambiguous(Exception):
    """Any reading of the record could lose or mistrain something. The message says why, and what to pass."""


class Conversation(NamedTuple):
    """As in OpenAI's fine-tuning files: an answer with `weight: 0` is context, and is not trained on.

    No value of a message is None. Only an answer with `tool_calls` can lack a `content`, which is a string.
    """

    messages: list[Message]
    tools: Any = None
    variables: Message | None = None  # For the template: the record's `chat_template_kwargs`.

    @property
    def text(self) -> str:
        """What filters see: the messages joined, with reasoning and tool calls."""
        return "\n".join(
            [m["content"] if len(m) == 2 and "content" in m else _all_of(m) for m in self.messages]
        )

    @property
    def question(self) -> str:
        """The first user message, which decides the split."""
        for message in self.messages:
            if message["role"] == "user":
                return str(message["content"])
        return self.text

    @property
    def has_answer(self) -> bool:
        for message in reversed(self.messages):
            if is_trained(message) and ("tool_calls" in message or message["content"].strip()):
                return True
        return False

    @property
    def masked_answers(self) -> int:
        return sum("weight" in message for message in self.messages)

    def with_system(self, system: str | None) -> "Conversation":
        """With this system message, if it has none."""
        if system is None or not self.messages or self.messages[0]["role"] in ("system", "developer"):
            return self
        return self._replace(messages=[{"role": "system", "content": system}, *self.messages])

    def identity(self, *, folded: bool = False) -> bytes:
        """What duplicates share. It leaves out a message's other keys, such as the time it was sent."""
        messages = [m if len(m) == 2 else {k: m[k] for k in _IDENTIFYING if k in m} for m in self.messages]
        if folded:
            messages = [{key: _folded(value) for key, value in m.items()} for m in messages]
        return orjson.dumps([messages, self.tools, self.variables], option=orjson.OPT_SORT_KEYS)


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and "weight" not in message


def untrained(message: Message) -> Message:
    return message | {"weight": 0} if message["role"] == "assistant" else message


def is_false(value: Any) -> bool:
    """A CSV file spells it."""
    return str(value).lower() in ("false", "0", "0.0")


def _folded(value: Any) -> Any:
    return " ".join(value.casefold().split()) if isinstance(value, str) else value


def _all_of(message: Message) -> str:
    values = filter(None, map(message.get, ("reasoning_content", "content", "tool_calls")))
    return "\n".join(value if isinstance(value, str) else orjson.dumps(value).decode() for value in values)


def read_message(given: Message) -> Message:
    """Null values are left out, as in transformers. Keys that are not known here go to the template."""
    message = {key: value for key, value in given.items() if value is not None}
    name = str(message.pop(next(key for key in ROLE_KEYS if key in message))).strip()
    is_call = name.lower() in ("function_call", "tool_call")
    if not (role := "assistant" if is_call else ROLES.get(name.lower())):
        raise Malformed(f"the role {name[:40]!r} is none of system, user, assistant and tool")
    message["role"] = role
    replies = list(flat([message.get("replies"), message.get("children")]))
    if len(replies) > 1 or any(isinstance(reply, dict) for reply in replies):
        raise rival_replies("a message lists its replies")
    content = next((message.pop(key) for key in CONTENT_KEYS if key in message), None)
    calls = message.pop("function_call", None)
    if is_call and content:
        calls, content = content, None
    if (calls or "tool_calls" in message) and (
        calls := _objects(message.pop("tool_calls", None)) or _as_tool_calls(calls)
    ):
        message["tool_calls"] = calls
    if isinstance(content, list) and (thoughts := list(filter(_is_thought, content))):
        message["reasoning_content"] = "".join(_text_of(part, REASONING) for part in thoughts)
        content = [part for part in content if not _is_thought(part)]
    if content is not None:
        message["content"] = read_content(content)
    elif role != "assistant" or not calls:
        raise Malformed(f"a message of the {role} has no content")
    if reasoning := [message[key] for key in REASONING if key in message]:
        message["reasoning_content"] = next(filter(None, reasoning), reasoning[0])
    flags = [message.pop(key) for key in _TRAINING_FLAGS if key in message]
    return untrained(message) if any(map(is_false, flags)) or message.get("masked") is True else message


def rival_replies(cause: str) -> Ambiguous:
    return Ambiguous(
        f"{cause}, so these are rival replies and not one conversation. "
        "Write each thread that you want as a record with a list of messages."
    )


def _as_tool_calls(value: Any) -> list[Message]:
    """From ShareGPT's turn, or the key that OpenAI used before `tool_calls`."""
    functions = _objects(value)
    if not all("name" in function for function in functions):
        raise Malformed("a function call has no name")
    return [{"type": "function", "function": function} for function in functions]


def _objects(value: Any) -> list[Message]:
    calls = list(flat(parsed(value or None, "a tool call")))
    if not all(isinstance(call, dict) for call in calls):
        raise Malformed("a tool call is not an object")
    return calls


def read_content(value: Any) -> str:
    if isinstance(value, str):
        return value
    if type(value) in (int, float):  # The answer to a sum.
        return str(value)
    if isinstance(value, list) and (len(value) == 1 or not any(isinstance(part, str) for part in value)):
        return "".join(part if isinstance(part, str) else _text_of(part) for part in value)
    raise Malformed(f"the content {str(value)[:40]} is not text")


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and (part.get("type") in REASONING or part.get("thought") is True)


def _text_of(part: Any, other_kinds: tuple[str, ...] = ()) -> str:
    if isinstance(part, dict):
        kind = str(part.get("type") or "text")
        for key in ("text", "value", *other_kinds):
            if isinstance(text := part.get(key), str) and (kind.endswith("text") or kind in other_kinds):
                return text
    raise Malformed(f"the part {str(part)[:40]} of a content is not text")


def parsed(value: Any, what: str) -> Any:
    """Tables often hold a list as its JSON, or as pandas prints it."""
    if not isinstance(value, str):
        return value
    try:
        return orjson.loads(value)
    except orjson.JSONDecodeError:
        literal = _ITEM_END.sub(lambda end: end[1] + "," * bool(end[2]), _ARRAY.sub(r"\1", value.strip()))
    try:
        return orjson.loads(orjson.dumps(without_nulls(ast.literal_eval(literal))))
    except (SyntaxError, ValueError, TypeError, MemoryError):
        raise Malformed(f"{what} is text that is not JSON: {value[:40]!r}") from None


def join_pair(chosen: Conversation, rejected: Conversation) -> Conversation:
    """Each comes with the prompt, which is the messages that they share. Each side keeps at least one."""
    sides = [[_without(message, "weight") for message in its.messages] for its in (chosen, rejected)]
    shared = 0
    while shared < min(map(len, sides)) - 1 and sides[0][shared] == sides[1][shared]:
        shared += 1
    own = [
        message | {_SIDE: name} for name, side in zip(SIDES, sides, strict=True) for message in side[shared:]
    ]
    return chosen._replace(messages=sides[0][:shared] + own)


def split_pair(messages: list[Message]) -> dict[str, list[Message]]:
    """By the columns that TRL takes."""
    return {
        name: [_without(message, _SIDE) for message in messages if message.get(_SIDE, "prompt") == name]
        for name in ("prompt", *SIDES)
    }


def _without(message: Message, unwanted: str) -> Message:
    return {key: value for key, value in message.items() if key != unwanted}
