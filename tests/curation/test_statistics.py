"""The text statistics, on texts that can be counted by eye, and against a plain Python count of n-grams."""

from collections import Counter

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corpusmill.arrow import string_buffers
from corpusmill.curation.statistics import measure_statistics


def measured(text):
    columns = measure_statistics(*string_buffers(pa.array(["before", text, "after"], pa.large_string())))
    return {name: column[1].item() for name, column in columns.items()}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {"words": 0, "lines": 0, "top_2gram": 0}),
        (
            "The mill, and the river. It's 3.5 km!",
            {"words": 9, "sentences": 2, "stop_words": 2, "letter_words": 8 / 12},
        ),
        ("well-known https://a.b/c-d 강물이", {"words": 4, "mean_word_length": (4 + 5 + 15 + 3) / 4}),
        (
            "- a\n • b...\nc.\n\nd # e…",
            {"lines": 4, "bullet_lines": 0.5, "ellipsis_lines": 0.5, "hash_marks": 1 / 11},
        ),
        ("Yes.\n" + "x" * 31, {"punctuated_lines": 0.5, "short_lines": 0.5, "line_breaks": 1 / 3}),
        (
            "ab\ncde\nab\nab",
            {"repeated_lines": 0.5, "repeated_line_characters": 4 / 9, "repeated_paragraphs": 0},
        ),
        ("a\nb\n\nc\n\n\na\nb", {"repeated_paragraphs": 1 / 3, "repeated_paragraph_characters": 3 / 12}),
    ],
)
def test_by_eye(text, expected):
    assert {name: measured(text)[name] for name in expected} == pytest.approx(expected)


@given(st.lists(st.sampled_from(["a", "강물", "mill"]), min_size=1, max_size=300))
def test_the_shares_in_repeated_grams(words):
    text, found = " ".join(words), measured(" ".join(words))
    for n in range(2, 11):
        grams = [tuple(words[at : at + n]) for at in range(len(words) - n + 1)]
        if n < 5:
            held = sum(len(" ".join(gram)) * count for gram, count in Counter(grams).most_common(1))
        else:
            seen, held, at = set(), 0, 0
            while at < len(grams):
                held += len("".join(grams[at])) * (is_repeat := grams[at] in seen)
                seen.add(grams[at])
                at += n if is_repeat else 1
        assert found[f"top_{n}gram" if n < 5 else f"repeated_{n}grams"] == pytest.approx(held / len(text))
