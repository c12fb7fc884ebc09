"""Which part of an answer's turn is trained on: what follows its header, up to the token that ends it.

A trial conversation shows how the template writes these. The header is what it would give a model as the
prompt to answer, so reasoning and tool calls, which come after that, are trained on.
"""

import os
import re
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import Any

from corpusmill.chat.blanks import BLANK, Inspected, as_format, blank
from corpusmill.chat.forms import TRIAL_TOOLS, Forms, trial_calls
from corpusmill.chat.messages import Conversation, Message, is_trained
from corpusmill.chat.options import WAY_OUT
from corpusmill.chat.template import ANSWER, CONTEXT, MARK, PASS, Rejected, Template
from corpusmill.errors import DataError
from corpusmill.settings.model import TrainOn

Stretches = list[str]  # A rendered conversation, cut so that every second stretch is trained on.
_QUESTIONS, _ANSWERS = ("QUESTION1", "QUESTION2"), ("ANSWER1", "ANSWER2")
_SYSTEM = {"role": "system", "content": "SYSTEM"}
_TRIAL = [
    {"role": role, "content": content}
    for pair in zip(_QUESTIONS, _ANSWERS, strict=True)
    for role, content in zip(("user", "assistant"), pair, strict=True)
]
_MARKS = re.compile(f"[{MARK}{ANSWER}{CONTEXT}{PASS}]")
_CONTEXT_TURN = re.compile(f"{CONTEXT}\\s*[^\\s{MARK}{PASS}]|{CONTEXT}\\s*{MARK}{ANSWER}")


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
        self._openings: list[str] = []  # Those of an answer that comes first, or after a tool's result.
        self._after_end = ""  # What a turn holds after the token that ends it.
        self._ends_itself = True  # Otherwise the special token after a turn ends it.
        self.trial_text = self.ending = ""  # The trial conversation, and what follows its first answer.
        self._call_ending = ""  # The token after a tool call, where the next turn's marker ends a turn.
        self._stops: tuple[str, ...] = ()
        self._forms = Forms(self._marked)
        self._with_tools = self._try(trial_calls({}), TRIAL_TOOLS)
        self._trains_results = not self._template.has_generation_tags and any(
            "RESULT" in turn for turn in _turns(self._with_tools)
        )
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
        return self._stretches(self._forms.render(conversation), conversation.messages)

    def render_plain(self, conversation: Conversation) -> Stretches | None:
        """The same, sooner, for one that has no tools and whose messages have only a role and a content.

        None unless the template copies every content and ends every answer, which spares the check too.
        """
        messages = conversation.messages
        if not (formats := self._formats(tuple([message["role"] for message in messages]))):
            return None
        contents: list[str] = []
        for message in messages:
            contents += message["content"], message["content"].strip()
        given = tuple(contents)  # A list would be copied for each call.
        return [each.format(*given) for each in formats]

    def text(self, conversation: Conversation) -> str:
        """What the template writes, or nothing if it rejects the conversation."""
        return _unmarked(self._try(*conversation))

    def ends_answers(self, stretches: Stretches, messages: list[Message]) -> bool:
        """Whether a trained stop token ends each trained answer. Answers in a row may share a turn."""
        if self._train_on == "all":
            return True
        stopped = [self._is_stopped(text) for text in stretches[1::2]]
        if all(stopped) or not self._template.has_generation_tags:
            return all(stopped)
        # Tags may cut an answer into several stretches.
        answers = sum(trained for trained, _ in groupby(map(is_trained, messages)))
        return stopped[-1] and sum(stopped) >= answers

    def _is_stopped(self, answer: str) -> bool:
        answer = answer.rstrip()
        return answer.endswith(self._stops) or self._special.sub(MARK, answer[-100:]).endswith(MARK)

    def _find_formats(self, roles: tuple[str, ...]) -> Stretches | None:
        """The stretches of any conversation with these roles, for `str.format`. None if contents matter."""
        messages = [{"role": role, "content": blank(2 * at)} for at, role in enumerate(roles)]
        if self._for_blanks:
            with suppress(Inspected, Rejected):
                self._refuse_trained_results(messages)
                marked = self._for_blanks.render(self._given(Conversation(messages)))
                written = {int(number) // 2 for number in marked.split(BLANK)[1::2]}
                if len(written) == len(roles) and all(map(self._has_fixed_borders, _turns(marked))):
                    stretches = self._stretches(marked, messages)
                    return list(map(as_format, stretches)) if self.ends_answers(stretches, messages) else None
        return None

    def _has_fixed_borders(self, turn: str) -> bool:
        """Whether no content of its blanks could move the places where `_cut` cuts this turn."""
        before, after = turn.partition(BLANK)[0], turn.rpartition(BLANK)[2]
        headers = self._openings + self._headers
        may_lengthen = any(header.startswith(before) and header != before for header in headers)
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

    def _stretches(self, marked: str, messages: list[Message]) -> Stretches:
        ending = self._call_ending if "tool_calls" in messages[-1] else self.ending
        if self._train_on == "all":
            return ["", "".join(self._cut(marked, ending)) if self._headers else _unmarked(marked), ""]
        untrained = sum("weight" in message for message in messages)
        if untrained and len(_CONTEXT_TURN.findall(marked)) < untrained:
            raise Rejected("it has no pass of a loop for each answer, so none can be left untrained")
        stretches = self._cut(marked, ending)
        if len(stretches) == 1:
            raise Rejected("it writes none of the answers")
        return ["".join(stretches[:-2]), *stretches[-2:]] if self._train_on == "last" else stretches

    def _marked(self, conversation: Conversation, *, asking: bool = False) -> str:
        return self._template.render(self._given(conversation, asking))

    def _try(self, messages: list[Message], tools: Any = None, variables: Message | None = None) -> str:
        with suppress(Rejected):
            return self._forms.render(Conversation(messages, tools, variables))
        return ""

    def _given(self, conversation: Conversation, asking: bool = False) -> dict[str, Any]:
        messages, tools, own = conversation
        variables = self._variables | (own or {})
        variables["messages"] = messages
        variables["add_generation_prompt"] = asking
        if tools:
            variables["tools"] = tools
        return variables

    def _cut(self, marked: str, ending: str = "") -> Stretches:
        """`ending` closes a last answer for which the template writes no stop token."""
        first, *answers = _trained_only(marked).split(MARK + ANSWER)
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
        is_open = not self._ends_itself and len(stretches) > 1 and not stretches[-1].strip()
        if is_open and ending and not stretches[-2].rstrip().endswith((ending, *self._stops)):
            stretches[-2] += ending
        return stretches

    def _start(self, turn: str) -> int:
        for header in self._openings + self._headers:
            if turn.startswith(header):
                return len(header)
        for header in self._headers:  # The template's preamble, in the first pass. No content holds a token.
            if self._special.search(header) and header in turn:
                return turn.index(header) + len(header)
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
        try:
            marked = self._marked(Conversation(messages := _TRIAL))
        except Rejected:  # Some templates insist on a system message.
            marked = self._marked(Conversation(messages := [_SYSTEM, *_TRIAL]))
        self.trial_text = _unmarked(marked)
        turns = _turns(marked)
        if len(turns) != 2 or any(answer not in turn for answer, turn in zip(_ANSWERS, turns, strict=True)):
            raise turns_not_found("it does not write each answer in its own pass of a loop over the messages")
        if not self._template.has_generation_tags:
            if any(question in turn for question in _QUESTIONS for turn in turns):
                raise turns_not_found("it writes a question and its answer in one pass of its loop")
            self._learn_borders(turns, self._generation_prompt(messages[:-1]))
            self._learn_openings(turns)
        trained = self._cut(marked)[1::2]
        endings = [text.partition(answer)[2].strip() for text, answer in zip(trained, _ANSWERS, strict=True)]
        self.ending = self._call_ending = endings[0]
        self._stops = tuple(filter(None, endings))
        if not self._ends_itself and len(called := self._cut(self._with_tools)) > 3:
            self._call_ending = [self.ending, *self._special.findall(called[1])][-1]

    def _learn_openings(self, usual: list[str]) -> None:
        """A default system prompt before a first answer, or the end of the tools' results, is header too."""
        befores = [turn.partition(answer)[0] for turn, answer in zip(usual, _ANSWERS, strict=True)]
        trained = [before[self._start(before) :] for before in befores]
        for marked in (self._try(_TRIAL[1:]), self._try([_SYSTEM, *_TRIAL[1:]]), self._with_tools):
            for before, found, _ in (turn.partition(_ANSWERS[0]) for turn in _turns(marked)):
                if (
                    found
                    and before not in befores
                    and not before.startswith(tuple(filter(None, self._headers)))
                ):
                    self._openings += filter(None, [min(map(before.removesuffix, trained), key=len)])
        self._openings.sort(key=len, reverse=True)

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
            without, asking = (
                _unmarked(self._marked(Conversation(messages), asking=on)) for on in (False, True)
            )
            return asking[len(without) :] if asking.startswith(without) else ""
        return ""


def _turns(marked: str) -> list[str]:
    """Those of the answers."""
    turns = (text.partition(MARK)[0] for text in _trained_only(marked).split(MARK + ANSWER)[1:])
    return [turn for turn in turns if turn.strip()]


def _unmarked(text: str) -> str:
    return _MARKS.sub("", text)


def _trained_only(marked: str) -> str:
    """With no marks but MARK, and ANSWER where training begins. Adjacent tags of one pass are joined."""
    first, *passes = marked.split(PASS)
    passes = [text.replace(ANSWER if text[:1] == CONTEXT else MARK + MARK + ANSWER, "") for text in passes]
    return "".join([first, *passes]).replace(CONTEXT, "")


def _shared_start(left: str, right: str) -> str:
    """Without half a marker, as <think> and </think> would share."""
    shared = os.path.commonprefix([left, right])  # noqa: RUF071 - they are texts, not paths
    return shared if shared == right else re.sub(r"<[^<>\s]*\Z", "", shared)
