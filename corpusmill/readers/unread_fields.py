"""Which of a record's other fields hold content, as opposed to ids, tags and repetitions.

A name decides where it is a usual one. Otherwise a value of a few words counts as content.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from corpusmill.readers.fields import flat

_CONTENT = re.compile(
    r"(context|passage|paragraph|document|article|choice|option|candidate|alternative|ending|distractor"
    r"|hint|input|instruction|explanation|rationale|solution|support|evidence)s?|op[a-e]"
)
_METADATA = re.compile(
    r"(id|uid|uuid|guid|idx|index|hash|url|uri|link|path|file|filename|name|source|origin|dataset|subset"
    r"|split|category|subcategory|tag|keyword|label|topic|subject|domain|task|type|kind|level|difficulty"
    r"|lang|language|model|generator|author|license|date|time|timestamp|at|version|score|count|length"
    r"|token|meta|metadata)s?|categories"
)
_WORDS = 4
_WORD = re.compile(
    r"[\u0e00-\u0eff\u3040-\u9fff]{1,2}|[^\s\u0e00-\u0eff\u3040-\u9fff]+"
)  # Some have no spaces.


@lru_cache(1024)
def holds_content(name: str) -> bool | None:
    """By its name alone. None if that does not tell."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    if words and _METADATA.fullmatch(words[-1]):
        return False
    if words and words[0] in ("n", "num", "has", "is", "correct"):
        return None
    return True if any(map(_CONTENT.fullmatch, words)) or re.fullmatch("[A-E]", name) else None


def unread_content(fields: dict[str, Any], question: str, read: str) -> Iterator[str]:
    """The paths of the content that `read`, the conversation's text, lacks."""
    for name, value in fields.items():
        if (by_name := holds_content(name)) is False:
            continue
        items = list(flat(value))
        objects = [item for item in items if isinstance(item, dict)]
        for key in dict.fromkeys(key for item in objects for key in item if holds_content(key) is not False):
            inner = {f"{name}.{key}": [item.get(key) for item in objects]}
            yield from unread_content(inner, question, read)
        texts = [str(item).strip() for item in items if type(item) in (str, int, float)]
        if all(text in read for text in texts):
            continue
        if by_name is None:  # Alpaca's `text` is the question in a prompt of its own.
            whole = " ".join(item for item in items if isinstance(item, str))
            by_name = len(_WORD.findall(whole[:400])) >= _WORDS and not (question and question in whole)
        if by_name:
            yield name
