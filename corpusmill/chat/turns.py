"""Which part of an answer's turn is trained on: what follows its header, up to the token that ends it.

A trial conversation shows how the template writes these. The header is what it would give a model as the
prompt to answer, so reasoning and tool calls, which come after that, are trained on.
"""

import os
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from corpusmill.chat.blanks import BLANK, Inspected, as_format, blank
from corpusmill.chat.options import WAY_OUT
from corpusmill.chat.template import ANSWER, MARK, Rejected, Template
from corpusmill.errors import DataError
from corpusmill.readers.conversations import Conversation, Message
from corpusmill.settings.model import TrainOn

Stretches = list[str]  # A rendered conversation, cut so that every second stretch is trained on.
_QUESTIONS, _ANSWERS = ("QUESTION1", "QUESTION2"), ("ANSWER1", "ANSWER2")


def turns_not_found(cause: str) -> DataError:
    return DataError(
        f"The answers cannot be found in what the chat template writes: {cause}. Put {{% generation %}} "
        f"and {{% endgeneration %}} around them in a copy of it, or choose another. {WAY_OUT}"
    )


class Renderer:
    """Raises `DataError` if the template's answers cannot be told from the rest."""

    def __init__(
        self, source: str, variables: dict[str, Any], train_on: TrainOn, special: re.Pattern[str]
    ) -> None:
        self._template, self._train_on, self._special = Template(source), train_on, special
        self._for_blanks = None if self._template.reads_own_output else Template(source, for_blanks=True)
        self._formats = lru_cache(1024)(self._find_formats)
        self._variables = self._template.globals | {"tools": None, "documents": None} | variables
        self._headers: list[str] = []  # The longest first. The last answer's can differ from the others'.
        self._after_end = ""  # What a turn holds after the token that ends it.
        self._ends_itself = True  # Otherwise the special token after a turn ends it.
        self.trial_text = self.ending = ""  # The trial conversation, and what follows its first answer.
        self.writes_calls, self._trains_results = self._try_tools()
        try:
            self._learn()
        except Rejected as error:
            if train_on != "all":
                raise turns_not_found(f"it rejects a plain conversation ({error})") from None
        except DataError:
            if train_on != "all":
                raise

    def render(self, conversation: Conversation) -> Stretches:
        """Raises `Rejected`, also if the template leaves out every answer."""
        self._refuse_trained_results(conversation.messages)
        return self._stretches(self._marked(conversation.messages, conversation.tools))

    def render_plain(self, conversation: Conversation) -> Stretches:
        """The same, sooner, for one that has no tools and whose messages have only a role and a content."""
        messages = conversation.messages
        if not (formats := self._formats(tuple([message["role"] for message in messages]))):
            return self.render(conversation)
        contents: list[str] = []
        for message in messages:
            contents += message["content"], message["content"].strip()
        return [each.format(*contents) for each in formats]

    def _find_formats(self, roles: tuple[str, ...]) -> Stretches | None:
        """The stretches of any conversation with these roles, for `str.format`. None if contents matter."""
        messages = [{"role": role, "content": blank(2 * at)} for at, role in enumerate(roles)]
        if self._for_blanks:
            with suppress(Inspected, Rejected):
                self._refuse_trained_results(messages)
                marked = self._for_blanks.render(self._given(messages))
                if all(map(self._has_fixed_borders, _turns(marked))):
                    return list(map(as_format, self._stretches(marked)))
        return None

    def _has_fixed_borders(self, turn: str) -> bool:
        """Whether no content of its blanks could move the places where `_cut` cuts this turn."""
        before, after = turn.partition(BLANK)[0], turn.rpartition(BLANK)[2]
        may_lengthen = any(header.startswith(before) and header != before for header in self._headers)
        return (
            self._ends_itself
            and bool(after.strip())
            and len(after) >= len(self._after_end)
            and not may_lengthen
        )

    def _refuse_trained_results(self, messages: list[Message]) -> None:
        if (
            self._trains_results
            and self._train_on != "all"
            and any(each["role"] == "tool" for each in messages)
        ):
            raise Rejected(
                "it writes a tool's result inside an answer, and needs {% generation %} tags to part them"
            )

    def _stretches(self, marked: str) -> Stretches:
        if self._train_on == "all":
            return ["", _unmarked(marked), ""]
        stretches = self._cut(marked)
        if len(stretches) == 1:
            raise Rejected("it writes none of the answers")
        return ["".join(stretches[:-2]), *stretches[-2:]] if self._train_on == "last" else stretches

    def _marked(self, messages: list[Message], tools: Any = None, *, asking: bool = False) -> str:
        return self._template.render(self._given(messages, tools, asking))

    def _given(self, messages: list[Message], tools: Any = None, asking: bool = False) -> dict[str, Any]:
        variables = self._variables.copy()
        variables["messages"] = messages
        variables["add_generation_prompt"] = asking
        if tools:
            variables["tools"] = tools
        return variables

    def _cut(self, marked: str) -> Stretches:
        first, *answers = marked.split(MARK + ANSWER)
        stretches = [first.replace(MARK, "")]
        for text in answers:
            turn, _, rest = text.partition(MARK)
            rest = rest.replace(MARK, "")
            if not turn or turn.isspace():  # From a loop that only looks at the messages.
                stretches[-1] += turn + rest
            elif self._template.has_generation_tags:
                stretches += turn, rest
            else:
                text = turn + rest
                start, end = self._start(turn), self._end(turn, text)
                stretches[-1] += text[:start]
                stretches += text[start:end], text[end:]
        return stretches

    def _start(self, turn: str) -> int:
        for header in self._headers:
            if turn.startswith(header):
                return len(header)
        return len(_shared_start(turn, self._headers[-1]))  # A tool call can have a header of its own.

    def _end(self, turn: str, text: str) -> int:
        """`text` is the turn and what follows it."""
        if not self._ends_itself:
            following = self._special.match(text, len(text) - len(text[len(turn) :].lstrip()))
            return following.end() if following else len(turn)
        if self._after_end and turn.endswith(self._after_end):
            return len(turn) - len(self._after_end)
        return len(turn.rstrip())

    def _learn(self) -> None:
        messages = [
            {"role": role, "content": content}
            for pair in zip(_QUESTIONS, _ANSWERS, strict=True)
            for role, content in zip(("user", "assistant"), pair, strict=True)
        ]
        try:
            marked = self._marked(messages)
        except Rejected:  # Some templates insist on a system message.
            marked = self._marked(messages := [{"role": "system", "content": "SYSTEM"}, *messages])
        self.trial_text = _unmarked(marked)
        turns = _turns(marked)
        if len(turns) != 2 or any(answer not in turn for answer, turn in zip(_ANSWERS, turns, strict=True)):
            raise turns_not_found("it does not write each answer in its own pass of a loop over the messages")
        if not self._template.has_generation_tags:
            if any(question in turn for question in _QUESTIONS for turn in turns):
                raise turns_not_found("it writes a question and its answer in one pass of its loop")
            self._learn_borders(turns, self._generation_prompt(messages[:-1]))
        self.ending = self._cut(marked)[1].partition(_ANSWERS[0])[2].strip()

    def _try_tools(self) -> tuple[bool, bool]:
        """Whether the template writes tool calls, and whether a result would be taken for part of an answer."""
        function = {"name": "FUNCTION", "description": "", "parameters": {"type": "object", "properties": {}}}
        call = {"id": "123456789", "type": "function", "function": {"name": "CALLED", "arguments": {}}}
        messages: list[Message] = [
            {"role": "user", "content": _QUESTIONS[0]},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "RESULT", "tool_call_id": call["id"]},
            {"role": "assistant", "content": _ANSWERS[0]},
        ]
        try:
            marked = self._marked(messages, [{"type": "function", "function": function}])
        except Rejected:
            return True, False
        is_mixed = any("RESULT" in turn for turn in _turns(marked))
        return "CALLED" in marked, is_mixed and not self._template.has_generation_tags

    def _learn_borders(self, turns: list[str], prompt: str) -> None:
        headers = set()
        for turn, answer in zip(turns, _ANSWERS, strict=True):
            before = turn.partition(answer)[0]
            header = _shared_start(before, prompt)
            # A space before an answer belongs to its first word.
            headers.add((header if header.strip() else before).rstrip(" "))
        self._headers = sorted(headers, key=len, reverse=True)
        after = turns[0].partition(_ANSWERS[0])[2]
        self._ends_itself = bool(after.strip())
        if not self._special.sub("", after.rstrip()):
            return  # Tokens with nothing between them end it together.
        if end := self._special.search(after):
            self._after_end = after[end.end() :]

    def _generation_prompt(self, messages: list[Message]) -> str:
        """What the template adds to ask for an answer."""
        with suppress(Rejected):
            without, asking = (_unmarked(self._marked(messages, asking=on)) for on in (False, True))
            return asking[len(without) :] if asking.startswith(without) else ""
        return ""


def _turns(marked: str) -> list[str]:
    """Those of the answers."""
    turns = (text.partition(MARK)[0] for text in marked.split(MARK + ANSWER)[1:])
    return [turn for turn in turns if turn.strip()]


def _unmarked(text: str) -> str:
    return text.replace(MARK, "").replace(ANSWER, "")


def _shared_start(left: str, right: str) -> str:
    """Without half a marker, as <think> and </think> would share."""
    shared = os.path.commonprefix([left, right])  # noqa: RUF071 - they are texts, not paths
    return shared if shared == right else re.sub(r"<[^<>\s]*\Z", "", shared)
