"""The check that a template kept all of a conversation, and ended its answers.

Most texts are simply found in the rendering, in order. But a template may escape or move a text, so any other
conversation is rendered again with a number after each text. The numbers that are missing show what is lost.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from corpusmill.chat.forms import with_functions
from corpusmill.chat.messages import Conversation, Message, is_trained
from corpusmill.chat.turns import Renderer, Stretches
from corpusmill.readers.chat_fields import REASONING, VARIABLES

Visit = Callable[[str, str], str]  # Takes what a text is, and the text. Gives what to put in its place.
_TAG = "7305918264"  # Digits pass through any escaping and any change of case.
_TAGGED = re.compile(_TAG + r"(\d{9})")
_ANYWAY = "--no-chat-check builds anyway."
_TOOLS, _CALL, _VARIABLE = "the tools", "a tool call", f"the text of {VARIABLES}"
_IGNORING = {_TOOLS: "tools", _VARIABLE: VARIABLES}


def find_loss(renderer: Renderer, conversation: Conversation, stretches: Stretches) -> str:
    """What is wrong with the rendering and the way out, or nothing."""
    if not _is_verbatim(conversation, "".join(stretches), renderer.trial_text):
        for lost in _lost(conversation, renderer):
            or_else = f", or --chat-field ignore={_IGNORING[lost]}" if lost in _IGNORING else ""
            return f"the chat template leaves out {lost}. Pass another --chat-template{or_else}. {_ANYWAY}"
    if not renderer.ends_answers(stretches, conversation.messages):
        return (
            "no trained stop token ends an answer, so a model would not learn to stop. Pass a --chat-template "
            f"that writes one after each answer, inside any generation tags. {_ANYWAY}"
        )
    return ""


def is_switch(value: Any) -> bool:
    """Whether a template's variable chooses among its ways, as opposed to holding text for it to write."""
    return isinstance(value, int | float) or (isinstance(value, str) and value.isidentifier())


def _is_verbatim(conversation: Conversation, written: str, boilerplate: str) -> bool:
    passed = 0

    def find(what: str, text: str) -> str:
        nonlocal passed
        wanted = text.strip()
        if passed >= 0 and wanted not in boilerplate and (at := written.find(wanted, passed)) >= 0:
            passed = at + len(wanted)
        else:
            passed = -1
        return text

    if conversation.tools or any("tool_calls" in message for message in conversation.messages):
        return False  # A function's name is in both the tools and the calls.
    _visited(conversation, find)
    return passed >= 0


def _lost(conversation: Conversation, renderer: Renderer) -> list[str]:
    names: list[str] = []

    def tag(what: str, text: str) -> str:
        names.append(what)
        end = len(text.rstrip())
        return f"{text[:end]}{_TAG}{len(names):09}{text[end:]}"

    if not (written := renderer.text(_visited(conversation, tag))):
        return []  # The template insists on the very words, so it does read them.
    found = set(map(int, _TAGGED.findall(written)))
    return [what for number, what in enumerate(names, 1) if number not in found]


def _visited(conversation: Conversation, visit: Visit) -> Conversation:
    """Visit every text that must be written. Of reasoning, that is only the last answer's, if no question follows."""
    messages = list(conversation.messages)
    system = messages[0]["content"] if messages[0]["role"] == "system" else ""
    variables = {
        key: value if is_switch(value) else _visited_extra(value, _VARIABLE, system, visit)
        for key, value in (conversation.variables or {}).items()
    }
    last = max(at for at, message in enumerate(messages) if message["role"] in ("user", "assistant"))
    for at, given in enumerate(messages):
        message, role = dict(given), given["role"]
        must_reason = at == last and is_trained(given)
        thought, end, content = "", "", given.get("content", "")
        if must_reason and isinstance(text := given.get(REASONING[0]), str) and text.strip():
            text = visit("the last answer's reasoning", text)
            message |= {key: text for key in REASONING if key in given}
        if role == "assistant":
            thought, end, content = content.rpartition("</think>")
        if must_reason and thought.replace("<think>", "").strip():
            thought = visit("the last answer's reasoning", thought)
        if content.strip():
            what = "the words beside a tool call" if "tool_calls" in given else f"the {role} message"
            content = visit(f"{what} (message {at + 1})", content)
        if "content" in given:
            message["content"] = thought + end + content
        messages[at] = with_functions(message, lambda function: _visited_call(function, visit))
    return Conversation(messages, _visited_extra(conversation.tools, _TOOLS, system, visit), variables)


def _visited_call(function: Message, visit: Visit) -> Message:
    """It is known by its arguments, or by its name if it has none."""
    arguments = function.get("arguments")
    if arguments and arguments != "{}" and isinstance(arguments, dict | str):
        tagged = {"tag": visit(_CALL, "")}
        return function | {"arguments": tagged if isinstance(arguments, dict) else json.dumps(tagged)}
    return function | {"name": visit(_CALL, str(function.get("name", "")))}


def _visited_extra(value: Any, what: str, system: str, visit: Visit) -> Any:
    """Tools or a variable, unless the system message spells them out too, as Hermes's data do."""
    if isinstance(value, list):
        return [_visited_extra(item, what, system, visit) for item in value]
    if isinstance(value, str):
        return value if value.strip() in system else visit(what, value)
    if isinstance(value, dict) and isinstance(name := value.get("name"), str):
        return (
            value if f'"{name}"' in system or f"'{name}'" in system else value | {"name": visit(what, name)}
        )
    for key in ("function", "text") if isinstance(value, dict) else ():  # A tool's envelope, or a document.
        if key in value:
            return value | {key: _visited_extra(value[key], what, system, visit)}
    return value
