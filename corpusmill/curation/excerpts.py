"""The part of a text that an example should show: where it differs from another, or what it repeats."""

import difflib
import os
import re
from collections import Counter
from collections.abc import Callable

Excerpt = tuple[str, str, str]  # What comes before the marked passage, that, and what follows.
# Is given an edit's name and a record, and its text before that edit, after it, and after all.
Witness = Callable[[str, int, str, str, str], None]
_CONTEXT, _MARKED, _COMPARED = 100, 300, 2000  # Characters.
_WORD = re.compile(r"\s+|[A-Za-z0-9]+|[^\W\x00-\x7f]+|.", re.DOTALL)
_PERSONAL = re.compile(r"\S+@\S+|\d")


def first_difference(one: str, other: str) -> tuple[Excerpt, Excerpt]:
    """In whole words."""
    start = len(os.path.commonprefix([one, other]))  # noqa: RUF071 - they are texts
    start = max(start - _CONTEXT, one.rfind(" ", 0, start) + 1, one.rfind("\n", 0, start) + 1)
    words = [_WORD.findall(text[start : start + _COMPARED]) for text in (one, other)]
    changes = (
        its for its in difflib.SequenceMatcher(None, words[0], words[1]).get_opcodes() if its[0] != "equal"
    )
    _, *bounds = next(changes, ("", 0, 0, 0, 0))

    def excerpt(text: str, its_words: list[str], first: int, stop: int) -> Excerpt:
        return _around(text, *(start + sum(map(len, its_words[:count])) for count in (first, stop)))

    return excerpt(one, words[0], *bounds[:2]), excerpt(other, words[1], *bounds[2:])


def show_edit(before: str, after: str, final: str) -> tuple[Excerpt, Excerpt]:
    """What edits take out must not come back in a report. So words that the final text lacks are blanked, as
    are digits and addresses. Only lines that were removed whole can be read."""
    (_, old, _), (earlier, new, later) = first_difference(before, after)
    are_lines = not new.strip() and (earlier.rstrip(" ")[-1:] in "\n" or old[:1] == "\n")
    are_lines &= later.lstrip(" ")[:1] in "\n" or old.rstrip(" ")[-1:] in "\n…"

    def surviving(text: str) -> str:
        return _without_personal(
            _WORD.sub(lambda word: word[0] if word[0] in final else _blanked(word[0]), text)
        )

    earlier, later = surviving(earlier), surviving(later)
    old = _without_personal(old) if are_lines else _blanked(old)
    return (earlier, old, later), (earlier, surviving(new), later)


def repeated_passage(text: str) -> Excerpt | None:
    """The second occurrence of the line that repeats most text, or else of the commonest run of words."""
    lines = Counter(filter(str.strip, text.split("\n")))
    if (line := max(lines, key=lambda its: len(its) * (lines[its] - 1), default="")) and lines[line] > 1:
        second = [*re.finditer(f"(?m)^{re.escape(line)}$", text)][1]
        return _around(text, *second.span())
    found = list(re.finditer(r"\S+", text))
    words = [word[0] for word in found]
    for length in (20, 10, 5, 2, 1):
        runs = list(zip(*(words[skipped:] for skipped in range(length)), strict=False))
        for run, count in Counter(runs).most_common(1):
            if count > 1:
                at = runs.index(run, runs.index(run) + 1)
                return _around(text, found[at].start(), found[at + length - 1].end())
    return None


def _around(text: str, start: int, end: int) -> Excerpt:
    before = "…" * (start > _CONTEXT) + text[max(start - _CONTEXT, 0) : start]
    marked = text[start : min(end, start + _MARKED)] + "…" * (end > start + _MARKED)
    return before, marked, text[end : end + _CONTEXT] + "…" * (len(text) > end + _CONTEXT)


def _blanked(text: str) -> str:
    return re.sub(r"\w", "•", text)


def _without_personal(text: str) -> str:
    return _PERSONAL.sub(lambda found: _blanked(found[0]), text)
