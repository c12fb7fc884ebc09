"""Which of a record's other fields hold content, as opposed to ids, tags and repetitions.

A name decides where it is a usual one. Otherwise a value of a few words counts as content.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from corpusmill.readers.fields import flat
from corpusmill.readers.messages import Conversation, Message

_CONTENT = re.compile(
    r"(^|_)(context|passage|paragraph|document|article|choice|option|candidate|alternative|ending|distractor"
    r"|hint|input|instruction|explanation|rationale|solution|support|evidence)s?(_(text|value|content|.))?$"
)
_OPTION = re.compile(r"^[a-e]$|(^|[._])(op|opt|option|choice|ans|answer|sol|ending)s?[ ._]?[a-j\d]$", re.I)
_TAG_OR_TEXT = ("source", "task")  # Mostly a tag, but also what is to be translated or done.
_LABEL = re.compile(r"\(?[A-Ja-j][).]?")  # An answer that picks an option.
_OTHER_VERSION = re.compile(
    r"chosen|rejected|similar|^orig(inal)?_(question|instruction|prompt|answer|response|output)$"
)
_METADATA = re.compile(
    r"(id|uid|uuid|guid|idx|index|hash|url|uri|link|path|file|filename|name|source|origin|dataset|subset"
    r"|split|category|subcategory|tag|keyword|label|topic|subject|domain|task|type|kind|level|difficulty"
    r"|lang|language|model|generator|author|license|date|time|timestamp|at|version|score|count|length"
    r"|role|from|token|meta|metadata)s?|categories"
)
_WORDS, _SENTENCE = 4, 60  # The latter in characters.
_WORD = re.compile(
    r"[\u0e00-\u0eff\u3040-\u9fff]{1,2}|[^\s\u0e00-\u0eff\u3040-\u9fff]+"
)  # Some have no spaces.


@lru_cache(1024)
def words_for_content(name: str) -> int | None:
    """How many words make a field of this name content. None if no number does."""
    words = re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    spelled = "_".join(words)
    if name in _TAG_OR_TEXT:
        return _WORDS
    if (words and _METADATA.fullmatch(words[-1])) or _OTHER_VERSION.search(spelled):
        return None
    if words and words[0] in ("n", "num", "has", "is", "correct"):
        return _WORDS
    return 0 if _CONTENT.search(spelled) or _OPTION.search(name) else _WORDS


def is_tag(name: str, value: Any) -> bool:
    if name in _TAG_OR_TEXT:
        return len(str(value)) < _SENTENCE
    return words_for_content(name) is None


def unread_content(fields: dict[str, Any], messages: list[Message]) -> list[str]:
    """The paths of the content that the messages lack."""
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
    if any(map(_OPTION.search, unread)):  # The advice names all, in order, though the question may spell one.
        unread.update(filter(_OPTION.search, found))
    return [path for path in found if path in unread]


def _leaves(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, tuple[int, list[Any]]]]:
    """Each path that may be content, with the words that would make it so, and its texts and numbers."""
    for name, value in fields.items():
        if is_tag(name, value) or (needed := words_for_content(prefix + name)) is None:
            continue
        items = list(flat(value))
        if objects := [item for item in items if isinstance(item, dict)]:
            keys = dict.fromkeys(key for item in objects for key in item)
            yield from _leaves({key: [item.get(key) for item in objects] for key in keys}, f"{prefix}{name}.")
        if items := [item for item in items if type(item) in (str, int, float) and item != ""]:
            yield prefix + name, (needed, items)
