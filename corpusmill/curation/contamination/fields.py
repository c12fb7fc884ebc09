"""The role of each string in a benchmark's item, judged by the name of its field and by its text."""

import re
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from corpusmill.curation.contamination.runs import Lengths


class String(NamedTuple):
    number: int
    benchmark: int
    item: int
    field: str
    text: str
    letters: bytes


class Role(Enum):
    QUESTION = auto()
    PASSAGE = auto()
    CHOICE = auto()
    ANSWER = auto()
    METADATA = auto()  # What a leaked page lacks.
    NOTICE = auto()  # A field of metadata that may be long.
    OTHER = auto()


_NAMES = {
    Role.QUESTION: "question q problem query stem ctx",
    Role.PASSAGE: "passage context paragraph article story",
    Role.CHOICE: "choice option ending distractor",
    Role.ANSWER: "answer aliase solution target output response completion generation prediction sample reply",
    Role.METADATA: "id idx index uid uuid qid key label subject category subcategory topic domain task type "
    "split subset dataset level difficulty grade language lang url tag role model",
    Role.NOTICE: "license licence copyright canary",
}


@cache
def _named_role(field: str) -> Role:
    """The last word decides, as in `question_id`, `answerKey` and `answers.text`."""
    words = [word.lower().removesuffix("s") for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", field)]
    if words[:1] in (["meta"], ["metadata"]):
        return Role.METADATA
    if len(field) == 1 and field in "ABCDE":
        return Role.CHOICE
    last = next((word for word in reversed(words) if word not in ("text", "value", "content")), "")
    return next((role for role, names in _NAMES.items() if last in names.split()), Role.OTHER)


def split_questions(record: list[String]) -> list[list[String]]:
    """A record with a list of questions, as in SQuAD, is an item for each. Their answers may precede them."""
    question = next((string.field for string in record if _named_role(string.field) is Role.QUESTION), None)
    if question is None:
        return [record]
    element = f"{question.rpartition('.')[0] or question}."
    opener = next(string.field for string in record if f"{string.field}.".startswith(element))
    items: list[list[String]] = [[]]
    has_question = False
    for string in record:
        if has_question and string.field in (opener, question):
            items.append([])
            has_question = False
        items[-1].append(string)
        has_question |= string.field == question
    return items


def _role(string: String, lengths: Lengths, *, is_first: bool) -> Role:
    role, size = _named_role(string.field), len(string.letters)
    is_option_letter = role is Role.ANSWER and size == 1
    is_row_number = role is Role.OTHER and is_first and string.text.isdecimal()
    if not size or role is Role.NOTICE or is_option_letter or is_row_number:
        return Role.METADATA
    if role is Role.METADATA and size >= lengths.shortest and not re.fullmatch(r"[!-~]+", string.text):
        return Role.OTHER  # Prose, whatever its field is called.
    return role


def assign_roles(item: list[String], lengths: Lengths) -> list[Role]:
    """Where no field is named as the question, it is the only input, or the one that ends in a question mark."""
    roles = [_role(string, lengths, is_first=string is item[0] and len(item) > 1) for string in item]
    if all(role is Role.METADATA for role in roles):
        roles = [Role.OTHER if string.letters else Role.METADATA for string in item]
    if Role.QUESTION not in roles:
        inputs = [at for at, role in enumerate(roles) if role is Role.OTHER]
        asking = [
            at for at in inputs if len(inputs) == 1 or item[at].text.rstrip().endswith(("?", "？", "؟"))
        ]
        if asking:
            roles[asking[0]] = Role.QUESTION
    return roles
