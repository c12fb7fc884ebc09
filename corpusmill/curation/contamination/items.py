"""Deciding which strings of a benchmark are searched for, and what the short ones count for together.

A long string matches alone, unless it is boilerplate. Short strings that stand together in a document
match if they have the question and `overlap` letters between them, or if they are the whole item. The
question is needed because a few of an item's choices, such as diseases, are also listed in ordinary text.

Each string has a role, which the name of its field and its text tell. Records that differ only in their
answers and metadata pose the same problem, and count once when strings are shared.
"""

import re
from collections import Counter, defaultdict
from enum import Enum, auto
from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill.arrow import Positions

TEMPLATE_ITEMS = 10  # A run that more problems than this share is their template.
NEIGHBOURS = 31  # The strings on each side of an anchor that can count with it. Each takes a bit of a word.
_MOST_QUESTIONS = 100  # On one passage. What more problems share is an instruction.
_MOST_SHARERS = 256  # Of an anchor, each of which is checked wherever it occurs.


class Lengths(NamedTuple):
    overlap: int
    shortest: int  # The least that an item needs in order to match whole, and the widest gap in a match.
    opening: int  # The least that an anchor needs.
    seed: int
    stride: int


def choose_lengths(overlap: int) -> Lengths:
    seed = -(-2 * overlap // 5)
    return Lengths(overlap, -(-2 * overlap // 3), min(-(-overlap // 3), 8), seed, overlap - seed + 1)


class String(NamedTuple):
    number: int
    benchmark: int
    item: int
    field: str
    text: str
    letters: bytes


class _Role(Enum):
    QUESTION = auto()
    PASSAGE = auto()
    CHOICE = auto()
    ANSWER = auto()
    METADATA = auto()  # What a leaked page lacks.
    NOTICE = auto()  # A field of metadata that may be long.
    OTHER = auto()


_NAMES = {
    _Role.QUESTION: "question q problem query stem ctx",
    _Role.PASSAGE: "passage context paragraph article story",
    _Role.CHOICE: "choice option ending distractor",
    _Role.ANSWER: "answer aliase solution target output response completion generation prediction sample reply",
    _Role.METADATA: "id idx index uid uuid qid key label subject category subcategory topic domain task type "
    "split subset dataset level difficulty grade language lang url tag role model",
    _Role.NOTICE: "license licence copyright canary",
}


@cache
def _named_role(field: str) -> _Role:
    """The last word decides, as in `question_id`, `answerKey` and `answers.text`."""
    words = [word.lower().removesuffix("s") for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", field)]
    if words[:1] in (["meta"], ["metadata"]):
        return _Role.METADATA
    if len(field) == 1 and field in "ABCDE":
        return _Role.CHOICE
    last = next((word for word in reversed(words) if word not in ("text", "value", "content")), "")
    return next((role for role, names in _NAMES.items() if last in names.split()), _Role.OTHER)


def _split_questions(record: list[String]) -> list[list[String]]:
    """A record with a list of questions, as in SQuAD, is an item for each. Their answers may precede them."""
    question = next((string.field for string in record if _named_role(string.field) is _Role.QUESTION), None)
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


def _role(string: String, lengths: Lengths, *, is_first: bool) -> _Role:
    role, size = _named_role(string.field), len(string.letters)
    is_option_letter = role is _Role.ANSWER and size == 1
    is_row_number = role is _Role.OTHER and is_first and string.text.isdecimal()
    if not size or role is _Role.NOTICE or is_option_letter or is_row_number:
        return _Role.METADATA
    if role is _Role.METADATA and size >= lengths.shortest and not re.fullmatch(r"[!-~]+", string.text):
        return _Role.OTHER  # Prose, whatever its field is called.
    return role


def _assign_roles(item: list[String], lengths: Lengths) -> list[_Role]:
    """Where no field is named as the question, it is the only input, or the one that ends in a question mark."""
    roles = [_role(string, lengths, is_first=string is item[0] and len(item) > 1) for string in item]
    if all(role is _Role.METADATA for role in roles):
        roles = [_Role.OTHER if string.letters else _Role.METADATA for string in item]
    if _Role.QUESTION not in roles:
        inputs = [at for at, role in enumerate(roles) if role is _Role.OTHER]
        asking = [
            at for at in inputs if len(inputs) == 1 or item[at].text.rstrip().endswith(("?", "？", "؟"))
        ]
        if asking:
            roles[asking[0]] = _Role.QUESTION
    return roles


class Evidence(NamedTuple):
    """What each short string counts for. The arrays have a row for every string."""

    item: Positions  # The number of its item's first string.
    letters: Positions  # Towards `overlap`.
    points: Positions  # Towards the whole item: two for the question, so that it is never the one to lack.
    needed: Positions  # The points that make its item whole, or 0 if it cannot match so.


class Plan(NamedTuple):
    listed: NDArray[np.bool_]  # The long strings that are searched for, and the anchors.
    owners: Positions  # The number of each string's problem.
    original: Positions
    evidence: Evidence


class _Item(NamedTuple):
    content: list[tuple[String, _Role]]  # Without metadata.
    problem: int


class _Group(NamedTuple):
    """The short strings of an item."""

    numbers: dict[bytes, int]  # By their letters.
    question: bytes | None
    has_long: bool
    answers: set[bytes]  # Of a question without choices.


def plan_search(strings: list[String], lengths: Lengths) -> Plan:
    count = len(strings)
    evidence = Evidence(*np.zeros((len(Evidence._fields), count), np.int64))
    plan = Plan(np.zeros(count, np.bool_), np.zeros(count, np.int64), np.arange(count), evidence)
    problems: dict[frozenset[bytes], int] = {}
    for _, its_strings in groupby(strings, lambda string: string.benchmark):
        records = groupby(its_strings, lambda string: string.item)
        items = [item for _, record in records for item in _split_questions(list(record))]
        for item in items:
            evidence.item[item[0].number : item[-1].number + 1] = item[0].number
        _plan_benchmark([_describe(item, problems, lengths) for item in items], plan, lengths)
    return plan


def _describe(item: list[String], problems: dict[frozenset[bytes], int], lengths: Lengths) -> _Item:
    roles = _assign_roles(item, lengths)
    content = [pair for pair in zip(item, roles, strict=True) if pair[1] != _Role.METADATA]
    inputs = frozenset(string.letters for string, role in content if role is not _Role.ANSWER)
    posed = inputs or frozenset(string.letters for string, _ in content)
    return _Item(content, problems.setdefault(posed, len(problems)))


def _plan_benchmark(items: list[_Item], plan: Plan, lengths: Lengths) -> None:
    shared = {(string.letters, item.problem) for item in items for string, _ in item.content}
    sharers, categorical = Counter(letters for letters, _ in shared), _categorical_fields(items)
    most = min(max(len({item.problem for item in items}) // 10, TEMPLATE_ITEMS), _MOST_QUESTIONS)
    originals: dict[bytes, int] = {}
    groups: dict[tuple[bool, frozenset[bytes]], _Group] = {}
    for item in items:
        short: dict[bytes, int] = {}
        question, has_long = None, False
        has_choices = any(role is _Role.CHOICE for _, role in item.content)
        for string, role in item.content:
            letters, is_posed = string.letters, role in (_Role.QUESTION, _Role.PASSAGE)
            is_long, is_common = len(letters) >= lengths.overlap, sharers[letters] > most
            is_stem = role is _Role.QUESTION and has_choices and is_common  # Counts as a short string.
            if is_stem or (not is_long and (is_posed or string.field not in categorical)):
                short.setdefault(letters, string.number)
                question = question or (letters if role is _Role.QUESTION else None)
            elif is_long and (is_posed or not is_common):
                original = plan.original[string.number] = originals.setdefault(letters, string.number)
                plan.owners[string.number] = item.problem
                plan.listed[original] = has_long = True
        answers = {
            string.letters for string, role in item.content if role is _Role.ANSWER and not has_choices
        }
        group = groups.setdefault((has_long, frozenset(short)), _Group(short, question, has_long, answers))
        for letters, number in short.items():
            plan.original[number] = group.numbers[letters]
    uses = Counter(letters for group in groups.values() for letters in group.numbers)
    for group in groups.values():
        if anchors := _possible_anchors(group, uses, lengths):
            _plan_overlap(group, anchors, sharers, plan, lengths)
            if not _plan_any_answer(group, anchors[0], plan, lengths):
                _plan_whole(group, anchors[0], plan, lengths)


def _categorical_fields(items: list[_Item]) -> set[str]:
    """Fields with one string an item and few values, such as a subject or an answer's letter. No choices."""
    values, problems, lists = defaultdict(set), defaultdict(set), set()
    for item in items:
        seen = set()
        for string, role in item.content:
            values[string.field].add(string.letters)
            problems[string.field].add(item.problem)
            if string.field in seen or role is _Role.CHOICE:
                lists.add(string.field)
            seen.add(string.field)
    counts = {field: len(problems[field]) for field in values.keys() - lists}
    return {
        field for field, count in counts.items() if count > 1 and len(values[field]) <= max(count // 4, 1)
    }


def _possible_anchors(group: _Group, uses: Counter[bytes], lengths: Lengths) -> list[bytes]:
    """The question if it will do, and else all strings that will, the rare and long ones first."""
    sizes = range(lengths.opening, lengths.overlap)
    able = [each for each in group.numbers if len(each) in sizes and uses[each] <= _MOST_SHARERS]
    if group.question in able:
        return [group.question]
    return sorted(able, key=lambda letters: (uses[letters] > TEMPLATE_ITEMS, -len(letters)))


def _plan_overlap(
    group: _Group, anchors: list[bytes], sharers: Counter[bytes], plan: Plan, lengths: Lengths
) -> None:
    """List anchors until the other strings are too short to match without one. Stock choices do not count."""
    if group.has_long and not group.question:
        return
    own = {each for each in group.numbers if each == group.question or sharers[each] <= TEMPLATE_ITEMS}
    for letters in own:
        plan.evidence.letters[group.numbers[letters]] = len(letters)
    left = sum(map(len, own))
    for letters in anchors:
        if left >= lengths.overlap and letters in own:
            plan.listed[group.numbers[letters]] = True
            left -= len(letters)


def _plan_any_answer(group: _Group, anchor: bytes, plan: Plan, lengths: Lengths) -> bool:
    """Several answers are alternatives, as in Natural Questions, so the question is whole with one of them."""
    short, question = group.answers & group.numbers.keys() - {anchor}, group.numbers[anchor]
    answers = [group.numbers[each] for each in short if len(anchor) + len(each) >= lengths.shortest]
    are_far = all(abs(each - question) > NEIGHBOURS for each in answers)
    if anchor != group.question or len(short) < 2 or are_far:
        return False
    plan.listed[question] = True
    plan.evidence.points[answers] = 1
    plan.evidence.points[question], plan.evidence.needed[question] = 2, 3
    return True


def _plan_whole(group: _Group, anchor: bytes, plan: Plan, lengths: Lengths) -> None:
    numbers, question = list(group.numbers.values()), group.question or next(iter(group.numbers))
    others = [len(letters) for letters in group.numbers if letters != question]
    if (group.has_long and not others) or numbers[-1] - numbers[0] > NEIGHBOURS:
        return
    if group.has_long:
        least = lengths.shortest if group.question else lengths.overlap
    else:  # A question and its choices hardly meet by chance, however short they are.
        least = lengths.shortest // 2 if len(others) >= 2 else lengths.shortest
    if (spare := len(question) + sum(others) - least) < 0:
        return
    # A page may lack one of many strings, which may be metadata, or an answer of a word or so.
    has_brief_answer = len(others) == 1 and others[0] < lengths.opening and not group.has_long
    is_quiz = len(others) >= 4 and bool(group.question or not group.has_long)
    may_lack_one = (is_quiz or has_brief_answer) and min(others) <= spare
    plan.listed[group.numbers[anchor]] = True
    for letters, number in group.numbers.items():
        plan.evidence.points[number] = 1 + (letters == question)
        plan.evidence.needed[number] = len(numbers) + 1 - may_lack_one
