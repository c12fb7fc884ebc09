"""The shapes of conversations: any record, given as JSON, as OpenAI's messages."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import orjson

from corpusmill.chat.messages import (
    PAIRS_ROLE,
    ROLES,
    SIDES,
    Ambiguous,
    Conversation,
    Malformed,
    Message,
    is_false,
    join_pair,
    parsed,
    read_content,
    read_message,
    rival_replies,
    untrained,
)
from corpusmill.readers.chat_fields import (
    ANSWER_KEYS,
    CHAT_PAIRS,
    EXTRA_KEYS,
    LABEL_KEYS,
    OPTION_NAME,
    PROMPT_KEYS,
    REASONING,
    ROLE_KEYS,
    SYSTEM_KEYS,
    TAG_OR_TEXT,
    TOOL_KEYS,
    VARIABLES,
    fields_by_role,
    words_for_content,
)
from corpusmill.readers.encoding import repair, to_utf8
from corpusmill.readers.fields import LISTS, flat, list_fields, values_at

NOT_PARSED = "it cannot be parsed"
AS_READ = "\0conversation"  # The one key of a record that an edit has rewritten. It holds a `Conversation`.
_OBJECTS = re.compile(r"\[\s*\{")  # How a list of them begins, also where a table holds it as text.
_LIST = re.compile(r"""\[\s*([][{'"]|array\()""")
_LABEL = re.compile(r"\(?[A-Ja-j][).]?")  # An answer that picks an option.
_SENTENCE = 60  # Characters.
# Some scripts have no spaces.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{1,2}|[^\s\u0e00-\u0eff\u3040-\u9fff]+")


def parse_record(record: bytes) -> tuple[Any, bool]:
    """Its value, and whether a lone surrogate was repaired. It takes what the readers of text take."""
    try:
        return orjson.loads(record), False
    except orjson.JSONDecodeError:
        pass
    try:
        value = json.loads(record.decode().lstrip("\ufeff"), strict=False, parse_constant=lambda _: None)
        mended, status = repair(to_utf8(json.dumps(value, ensure_ascii=False)))
        return json.loads(mended), bool(status)
    except (ValueError, RecursionError):
        raise Malformed(NOT_PARSED) from None


class Shapes:
    """Makes any record a `Conversation`. Its keys tell its shape, unless --chat-field names the fields."""

    def __init__(self, roles: Sequence[str]) -> None:
        self._fields, self._exchanges = fields_by_role(roles), _exchanges(roles)
        self._taken = {pair.partition("=")[2] for pair in roles}
        others = [pair for pair in roles if pair != PAIRS_ROLE]
        self._sides = [Shapes([*others, f"messages={side}"]) for side in SIDES if PAIRS_ROLE in roles]

    def conversation(self, record: Any) -> Conversation:
        """Raises `Malformed`, or `Ambiguous` if the user must decide."""
        if (is_object := type(record) is dict) and AS_READ in record:
            return Conversation(*record[AS_READ])
        if is_object and not self._taken and EXTRA_KEYS.keys().isdisjoint(record):
            # The usual case, in few steps.
            for key in LISTS:
                if (listed := record.get(key)) is not None:
                    return Conversation(self._listed(listed))
            return Conversation(self._pair(self._usable(record), ""))
        conversation = self._read(record)
        for key in LABEL_KEYS:
            if is_object and key in record and key not in self._taken and _is_bad(record, key, conversation):
                test = key if str(record[key]).isalpha() else f"'{key} > 0'"
                raise Ambiguous(
                    f"its {key!r} is false, which marks a bad answer. Pass --where {test} to keep the good "
                    f"answers, or --chat-field ignore={key} to train on all."
                )
        return conversation

    def or_empty(self, record: bytes) -> Conversation:
        """A record that is dropped, or that stops the run, gives one without messages."""
        with suppress(Malformed, Ambiguous, RecursionError):
            return self.conversation(parse_record(record)[0])
        return Conversation([])

    def text(self, record: str) -> str | None:
        """For --where, which may yet drop a record that is in doubt. None if it is malformed."""
        try:
            return self._read(parse_record(record.encode())[0]).text
        except Ambiguous:
            return record
        except (Malformed, RecursionError, orjson.JSONEncodeError):
            return None

    def fault(self, record: str) -> str | None:
        """Why the record is malformed, if it is."""
        try:
            self._read(parse_record(record.encode())[0])
        except (Malformed, Ambiguous, RecursionError, orjson.JSONEncodeError) as error:
            return str(error)
        return None

    def _read(self, record: Any) -> Conversation:
        if isinstance(record, list):
            return Conversation(self._listed(record))
        if not isinstance(record, dict):
            raise Malformed("it is neither an object nor a list")
        if self._sides:
            if missing := [side for side in SIDES if record.get(side) is None]:
                raise Malformed(f"it has no {missing[0]!r}, though its source holds preference pairs")
            return join_pair(*(shapes._read(record) for shapes in self._sides))
        rest = self._usable(record)
        keys = TOOL_KEYS if _OBJECTS.match(str(rest.get("functions"))) else TOOL_KEYS[:1]
        tools = parsed(_take(rest, keys) or None, "'tools'") or None
        if not isinstance(variables := parsed(rest.pop(VARIABLES, None) or {}, repr(VARIABLES)), dict):
            raise Malformed(f"{VARIABLES!r} is not an object")
        variables = {key: value for key, value in variables.items() if value is not None}
        tools = parsed(variables.pop("tools", None) or None, "'tools'") or tools
        return Conversation(self._messages(record, rest), tools, variables or None)

    def _messages(self, record: Message, rest: Message) -> list[Message]:
        system = self._joined(record, self._fields["system"]) if "system" in self._fields else ""
        (side,) = self._fields.get("messages", [""])
        if side in ANSWER_KEYS and (asking := next((key for key in PROMPT_KEYS if key in rest), None)):
            value = _prompt(rest.pop(asking), asking, rest)
            prompt = self._listed(value) if asking in LISTS else self._turn("user", value)
            is_listed = _holds_messages(answer := record.get(side))
            messages = self._continued(prompt, parsed(answer, side) if is_listed else answer)
            if is_listed:  # As beside any list, but the prompt may lie in several fields.
                rest = {
                    key: its for key, its in rest.items() if key in EXTRA_KEYS or words_for_content(key) == 0
                }
            return self._completed(messages, rest, system, None)
        if "user" in self._fields:
            messages = [turn for fields in self._exchanges for turn in self._exchange(record, fields)]
            joining = self._fields if len(messages) == 2 and _are_texts(record, self._taken) else None
            return self._completed(messages, rest, system, joining)
        if side:
            messages = self._listed(next(values_at(record, side), None))
        elif (listed := _take(rest, LISTS)) is not None:
            messages = self._listed(listed)
        else:
            return self._pair(rest, system)
        messages = _with_reasoning(messages, rest, REASONING[:1])
        return _with_system(messages, system or _take(rest, SYSTEM_KEYS))

    def _usable(self, record: Message) -> Message:
        """The fields that are still to be read, without ids and tags."""
        return {
            key: value
            for key, value in record.items()
            if value is not None and key not in self._taken and not _is_tag(key, value)
        }

    def _listed(self, value: Any) -> list[Message]:
        if not isinstance(items := parsed(value, "the list of messages"), list):
            raise Malformed("its messages are not a list")
        try:
            role, content = ("role", "content") if "role" in items[0] else ("from", "value")
            plain = [
                {"role": ROLES[m[role]], "content": m[content]}
                for m in items
                if len(m) == 2 and type(m[content]) is str
            ]
            if len(plain) == len(items):
                return plain
        except (LookupError, TypeError):
            pass
        parents = [str(m["parent_id"]) for m in items if isinstance(m, dict) and m.get("parent_id")]
        if len(set(parents)) < len(parents):
            raise rival_replies("several messages have the same 'parent_id'")
        if all(isinstance(item, str) for item in items):
            return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(items)]
        return [message for item in items for message in self._item(item)]

    def _item(self, item: Any) -> list[Message]:
        """A message, or a question with its answer."""
        if isinstance(item, list) and len(item) == 2:
            return self._turn("user", item[0]) + self._turn("assistant", item[1])
        if not isinstance(item, dict):
            raise Malformed(f"{str(item)[:40]!r} in its list is no message")
        if any(item.get(key) is not None for key in ROLE_KEYS):
            return [read_message(item)]
        return self._pair(self._usable(item), "")

    def _turn(self, role: str, value: Any) -> list[Message]:
        """One side of a pair, which is a content, a message or a list of messages."""
        if type(value) is str and value[:1] != "[":
            return [{"role": role, "content": value}]
        if _holds_messages(value):
            return self._listed([value] if isinstance(value, dict) else value)
        return [{"role": role, "content": read_content(value)}]

    def _continued(self, prompt: list[Message], answer: Any) -> list[Message]:
        """The prompt, whose own answers are context, and then the answer's messages, which may repeat it."""
        reply = self._turn("assistant", answer)
        if len(reply) > len(prompt) and reply[: len(prompt)] == prompt:
            reply = reply[len(prompt) :]
        elif len(prompt) == 1 < len(reply) and reply[0]["role"] != "assistant":
            asked, whole = prompt[0].get("content", "").strip(), Conversation(reply)
            if asked in whole.text or (isinstance(answer, list) and asked.endswith(whole.question.strip())):
                return reply
            if isinstance(answer, str):  # The task was to write a conversation.
                reply = [{"role": "assistant", "content": answer}]
        return [*map(untrained, prompt), *reply]

    def _pair(self, rest: Message, system: str) -> list[Message]:
        for asking, answering in CHAT_PAIRS:
            if asking in rest and answering in rest:
                break
        else:
            raise Malformed(f"it has no messages, and no question with an answer, among {list_fields(rest)}")
        asked = [asking, "input"] if asking == "instruction" and "input" in rest else [asking]
        given = dict(rest)
        prompt = self._turn("user", _prompt(rest.pop(asking), asking, rest))
        messages = self._continued(prompt, rest.pop(answering))
        if not rest and not system:
            return messages
        joining = (
            {"user": asked, "assistant": [answering]} if _are_texts(given, [asking, answering]) else None
        )
        return self._completed(messages, rest, system, joining)

    def _completed(
        self, messages: list[Message], rest: Message, system: str, joining: dict[str, list[str]] | None
    ) -> list[Message]:
        """With what lies beside a pair. `joining` is the pair's fields, if more could be joined to them."""
        messages = self._with_history(_with_reasoning(messages, rest, REASONING), rest)
        messages = _with_system(messages, system or _take(rest, SYSTEM_KEYS))
        if paths := [path for path in _unread_content(rest, messages) if path not in self._taken]:
            raise _unread(paths, joining and self._fields | joining)
        return messages

    def _with_history(self, messages: list[Message], rest: Message) -> list[Message]:
        """One that is prose, such as a patient's, stays in `rest`."""
        if not _LIST.match(str(rest.get("history"))):
            return messages
        opening = int(messages[0]["role"] == "system")
        return messages[:opening] + self._listed(rest.pop("history")) + messages[opening:]

    def _joined(self, record: Message, fields: list[str]) -> str:
        return _paragraphs("\n".join(_texts(record, field)) for field in fields)

    def _exchange(self, record: Message, fields: dict[str, list[str]]) -> list[Message]:
        """One question and its answer; or one of each for every element, where the fields are lists."""
        asking, answering = fields["user"], fields["assistant"]
        sides = [record.get(field) for field in asking + answering]
        if len(sides) == 2 and any(map(_holds_messages, sides)):
            return self._continued(self._turn("user", sides[0]), sides[1])
        questions, answers = ([_texts(record, field) for field in its] for its in (asking, answering))
        asks, count = max(map(len, questions)), max(map(len, answers))
        if not asks and not count and fields is not self._exchanges[0]:
            return []
        if not asks or not count:
            raise Malformed(f"it has no {(answering if asks else asking)[0]!r}")
        if count > asks or len({*map(_number, answering)} - {""}) > 1:
            raise rival_replies(f"{list_fields(answering)} give more answers than there are questions")
        if count == 1 and (asks == 1 or any(len(texts) == 1 for texts in questions)):
            # A list beside a question is its choices.
            questions = [["\n".join(texts)] for texts in questions]
        elif any(len(texts) not in (0, 1, count) for texts in questions + answers):
            raise Ambiguous(
                f"{list_fields(asking)} give {asks} questions and {list_fields(answering)} {count} answers, so "
                "they cannot be paired. Write the turns as a list of messages."
            )
        return [
            {"role": role, "content": _paragraphs(texts[at] for texts in columns if at < len(texts))}
            for at in range(count)
            for role, columns in (("user", questions), ("assistant", answers))
        ]


def _exchanges(roles: Sequence[str]) -> list[dict[str, list[str]]]:
    """The fields of each exchange. Their numbers part them, or else a question that is named after an answer."""
    pairs = [pair for pair in roles if pair.startswith(("user=", "assistant="))]
    numbered: dict[str, list[str]] = {}
    in_order: list[list[str]] = []
    for before, pair in zip(["", *pairs], pairs, strict=False):
        numbered.setdefault(_number(pair), []).append(pair)
        if not before or (before.startswith("assistant=") and pair.startswith("user=")):
            in_order.append([])
        in_order[-1].append(pair)
    groupings = (list(map(fields_by_role, groups)) for groups in (numbered.values(), in_order))
    whole = (groups for groups in groupings if all(len(group) == 2 for group in groups))
    return max(whole, key=len, default=[fields_by_role(pairs)])


def _number(field: str) -> str:
    return re.sub(r"\D", "", field)


def _are_texts(record: Message, fields: Iterable[str]) -> bool:
    return not any(_holds_messages(record.get(field)) for field in fields)


def _is_bad(record: Message, key: str, conversation: Conversation) -> bool:
    """A label that the answer spells is a class. So is a 0, except in the shapes of KTO's data."""
    label = str(record[key]).lower()
    if not is_false(label) or conversation.text.lower().endswith(f"\n{label}"):
        return False
    return label == "false" or key == "kto_tag" or "completion" in record


def _take(rest: Message, keys: Iterable[str]) -> Any:
    """Remove the first of these fields that is there, and give its value."""
    return next((rest.pop(key) for key in keys if key in rest), None)


def _paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _texts(record: Message, field: str) -> list[str]:
    """One for each element of the lists on its path. A list of parts is one text."""
    texts: list[str] = []
    for value in values_at(record, field):
        items = list(flat(value))
        texts += [read_content(value)] if items and isinstance(items[0], dict) else map(read_content, items)
    return texts


def _holds_messages(value: Any) -> bool:
    """As text, they must begin with a known role and a content, since an answer may be any JSON."""
    if isinstance(value, str):
        with suppress(Malformed, LookupError, AttributeError):
            first = parsed(value, "")[0] if _OBJECTS.match(value) else {}
            return any(first.get(key) for key in ROLE_KEYS) and bool(read_message(first))
        return False
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(key in first for key in ROLE_KEYS)


def _prompt(value: Any, key: str, rest: Message) -> Any:
    """With Alpaca's input after a blank line."""
    if key == "instruction" and (more := rest.pop("input", "")) not in ("", []):
        return f"{read_content(value)}\n\n{read_content(more)}"
    return value


def _with_system(messages: list[Message], value: Any) -> list[Message]:
    if isinstance(value, dict):
        value = read_message(value | {"role": "system"})["content"]
    if not value or not (system := read_content(value)):
        return messages
    if not messages or messages[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": system}, *messages]
    own = messages[0]["content"]
    return [messages[0] | {"content": own if system in own else _paragraphs([system, own])}, *messages[1:]]


def _with_reasoning(messages: list[Message], rest: Message, keys: Iterable[str]) -> list[Message]:
    """A record's reasoning is its last answer's. Under the other names, a word such as "on" is a tag."""
    for key in keys:
        if isinstance(text := rest.get(key), str) and (
            key == REASONING[0] or not re.fullmatch(r"[A-Za-z]*", text)
        ):
            for at in reversed(range(len(messages))):
                if (answer := messages[at])["role"] == "assistant":
                    if text.strip() not in answer.get("content", ""):
                        messages[at] = {REASONING[0]: text} | answer
                    return messages
    return messages


def _unread(paths: list[str], joining: dict[str, list[str]] | None) -> Ambiguous:
    def flags(role: str, fields: list[str]) -> str:
        return " ".join(f"--chat-field {shlex.quote(f'{role}={field}')}" for field in fields)

    way_in = "Move it into the messages."
    if joining:
        joined = joining | {"user": joining["user"] + paths}
        named = " ".join(flags(role, fields) for role, fields in joined.items())
        way_in = (
            f"To join it to the question, name the fields so: {named}. Under assistant=, it joins the answer."
        )
    return Ambiguous(
        f"the text in {list_fields(paths)} would be lost. {way_in} To leave it out, add {flags('ignore', paths)}."
    )


def _is_tag(name: str, value: Any) -> bool:
    if name in TAG_OR_TEXT:
        return len(str(value)) < _SENTENCE
    return words_for_content(name) is None


def _unread_content(fields: dict[str, Any], messages: list[Message]) -> list[str]:
    """The paths of the content that the messages lack, as opposed to ids, tags and repetitions.

    A name decides where it is a usual one. Otherwise a value of a few words counts as content.
    """
    if not (found := dict(_leaves(fields))):
        return []
    asked = next((m["content"] for m in reversed(messages) if m["role"] == "user"), "")
    question, read = asked.strip().partition("\n\n")[0], Conversation(messages).text
    is_choice = _LABEL.fullmatch(read[-9:].rpartition("\n")[2])
    unread = set[str]()
    for path, (needed, items) in found.items():
        if all(str(item).strip() in read for item in items):
            continue
        whole = " ".join(item for item in items if isinstance(item, str))
        is_text = len(_WORD.findall(whole[:400])) >= needed
        is_list = len(items) > 1 or re.match(r"\[[^]]", whole)
        # Alpaca's `text` is the question in a prompt of its own.
        if not needed or (is_choice and is_list) or (is_text and not (question and question in whole)):
            unread.add(path)
    # The advice names all options, in order, though the question may spell one.
    if any(map(OPTION_NAME.search, unread)):
        unread.update(filter(OPTION_NAME.search, found))
    return [path for path in found if path in unread]


def _leaves(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, tuple[int, list[Any]]]]:
    """Each path that may be content, with the words that would make it so, and its texts and numbers."""
    for name, value in fields.items():
        if _is_tag(name, value) or (needed := words_for_content(prefix + name)) is None:
            continue
        items = list(flat(value))
        if objects := [item for item in items if isinstance(item, dict)]:
            keys = dict.fromkeys(key for item in objects for key in item)
            yield from _leaves({key: [item.get(key) for item in objects] for key in keys}, f"{prefix}{name}.")
        if items := [item for item in items if type(item) in (str, int, float) and item != ""]:
            yield prefix + name, (needed, items)
