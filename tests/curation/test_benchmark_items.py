"""Which pages hold an item, for records in the shapes that real benchmarks have."""

import pytest

from corpusmill.curation.benchmarks import strings_of
from corpusmill.curation.contamination import build_index, find_matches
from support.cleaning import ESSAYS, QUESTION

ASKED, CHOICES = "Which part turns?", ["the runner", "the bed", "the tun", "the shoe"]
STEM = "Which of these statements about it is not correct?"
DIVISION = "What is the remainder when the number 1234 is divided by 7"
RULE = "Read the text with care, think it over step by step, and then give only the best of the answers."
ILLS = ["attention deficit disorder", "borderline personality disorder", "seasonal affective disorder", "flu"]
FAR = f" {ESSAYS[0][:70]} "


def index_of(records):
    return build_index((0, item, *pair) for item, record in enumerate(records) for pair in strings_of(record))


@pytest.fixture
def held(words):
    return lambda records, *texts: (find_matches(index_of(records), words(*texts)).first >= 0).tolist()


def page(question, choices, labels="ABCD"):
    return question + "".join(f"\n{label}. {text}" for label, text in zip(labels, choices, strict=False))


@pytest.mark.parametrize(
    "record",
    [
        {"question": ASKED, "subject": "high_school_milling", "choices": CHOICES, "answer": 0},
        {
            "answerKey": "A",
            "choices": {"text": CHOICES, "label": list("ABCD")},
            "id": "M_7",
            "question": ASKED,
        },
        {"column1": "17", "Question": ASKED, **dict(zip("ABCD", CHOICES, strict=True)), "Answer": "A"},
        {f"column{n}": cell for n, cell in enumerate([ASKED, *CHOICES, "A"])},
        {"question": ASKED, "options": CHOICES, "exam": "Guild 1890", "license": RULE},
        {"question": ASKED, "options": CHOICES, "explanation": QUESTION},
    ],
)
def test_short_strings_count_together_in_any_order_and_without_metadata(held, record):
    leaks = [
        page(ASKED, CHOICES),
        page(ASKED, CHOICES[::-1], "1234"),
        " / ".join([*CHOICES, ASKED]),
        str(record),
    ]
    assert held([record], *(FAR + leak + FAR for leak in leaks)) == [True] * 4
    innocent = [
        ASKED,
        ASKED * 9,
        page("Parts:", CHOICES),
        page(ASKED, ["a", "b"]),
        FAR.join([ASKED, *CHOICES]),
        RULE,
    ]
    assert held([record], *innocent) == [False] * 6


def test_an_item_does_not_reach_across_documents(held):
    assert (
        held([{"question": ASKED, "choices": CHOICES}], page("", CHOICES), ASKED, page("", CHOICES))
        == [False] * 3
    )


@pytest.mark.parametrize(
    ("question", "choices"),
    [
        ("水磨的动力来自", ["河水", "风", "牲畜", "人力"]),
        ("물레방아를 돌리는 것은?", ["물", "바람", "소", "사람"]),
    ],
)
def test_chinese_and_korean_items_need_few_letters_and_no_spaces(held, question, choices):
    record = {"question": question, "choices": choices}
    circled = question + "".join(map("".join, zip("①②③④", choices, strict=True)))
    assert held([record], page(question, choices), circled, question + choices[0]) == [True, True, False]


def test_sixty_letters_with_the_question_are_enough_but_a_stem_or_some_choices_are_not(held):
    records = [{"question": STEM, "choices": ILLS}, {"question": QUESTION, "choices": ILLS[::-1]}]
    texts = [f"{STEM} Answer: {ILLS[1]}", STEM, STEM + FAR + ILLS[1], ", ".join(ILLS[:3])]
    assert held(records, *texts) == [True, False, False, False]
    assert held([{"question": STEM, "choices": [QUESTION, RULE], "answer": "A"}], f"{STEM} A") == [False]
    assert held([{"question": QUESTION, "choices": [STEM, "no"]}], STEM, f"{STEM} no") == [False, False]


@pytest.mark.parametrize("rest", [{}, {"answer": "2"}, {"answer": "two", "id": "q-1"}])
def test_a_short_string_ends_where_a_word_ends(held, rest):
    ends = ["?", ". Then", "", "3?", ".5?", ",000?", "th"]
    assert (
        held([{"question": DIVISION} | rest], *(DIVISION + end for end in ends)) == [True] * 3 + [False] * 4
    )


@pytest.mark.parametrize("stem", [STEM, RULE])
def test_a_stem_of_many_items_matches_only_with_the_choices_of_one(held, stem):
    records = [
        {"question": stem, "choices": [f"wheel no. {n}", "all of the above", "none of the above"]}
        for n in range(300)
    ]
    pages = [
        page(stem, [first, "all of the above", "none of the above"]) for first in ("wheel no. 77", "a sail")
    ]
    assert held(records, *pages, stem) == [True, False, False]


@pytest.mark.parametrize(
    "record",
    [
        lambda n: {"question": QUESTION, "id": f"q-{n}"},
        lambda n: {"question": QUESTION, "attempt": ESSAYS[n]},
        lambda n: {"prompt": QUESTION[:-1], "response": f"You ask: {QUESTION} {ESSAYS[n]}"},
        lambda n: {"context": QUESTION, "question": f"And mill {n}?"},
    ],
)
def test_a_question_or_passage_that_many_records_repeat_is_found(held, record):
    records = [record(n) for n in range(16)]
    assert held(records, QUESTION) == [True]
    assert index_of(records).count_unsearched_items() == {0: 0}


def test_a_short_item_that_many_records_repeat_is_found(held):
    records = [{"question": ASKED, "choices": CHOICES, "id": f"q-{n}"} for n in range(300)]
    assert held(records, page(ASKED, CHOICES)) == [True]
    assert index_of(records).count_unsearched_items() == {0: 0}


@pytest.mark.parametrize("field", ["instruction", "prompt", "terms"])
def test_what_every_record_shares_is_neither_a_match_nor_needed_for_one(held, field):
    records = [{field: RULE, "area": "mills and their parts", "input": f"{DIVISION}{n}?"} for n in range(12)]
    assert held(records, f"{RULE} mills and their parts", f"{DIVISION}3") == [False, True]


def test_a_context_that_two_fields_hold_counts_once(held):
    opening = "A man is sitting on the roof of an old mill."
    record = {
        "activity_label": "Roofing",
        "ctx_a": opening,
        "ctx": f"{opening} he",
        "endings": ILLS,
        "label": "1",
    }
    assert held([record], f"{opening} He waves.", f"{opening} He {ILLS[1]}") == [False, True]


def test_each_question_of_a_record_is_an_item_with_its_answers(held):
    qas = [{"answers": [ILLS[n]], "question": f"{DIVISION}{n}?", "id": f"q{n}"} for n in range(3)]
    texts = [f"{DIVISION}2? {ILLS[2]}", f"{DIVISION}1? {ILLS[2]}", f"{DIVISION}1?"]
    assert held([{"context": QUESTION, "qas": qas}], *texts) == [True, False, False]
    assert held([{"qas": [{"question": each["question"]} for each in qas]}], *texts) == [True] * 3


def test_the_number_of_the_answer_does_not_hide_a_choice(held):
    record = {
        "question": "맷돌은 몇 개의 돌로 만드는가?",
        "answer": "2",
        "A": "1",
        "B": "2",
        "C": "3",
        "D": "4",
    }
    assert held([record | {"Human Accuracy": "0.93"}], page(record["question"], "1234")) == [True]


def test_items_that_are_too_short_are_counted():
    records = [
        {"question": "2 + 2?", "choices": ["3", "4"], "subject": "elementary mathematics"},
        {"question": ASKED},
    ]
    assert index_of([*records, {"question": ASKED, "choices": CHOICES}]).count_unsearched_items() == {0: 2}


@pytest.mark.parametrize(
    "answer",
    [
        ["Austen", "Jane Austen", "Miss Austen"],
        {"aliases": ["Jane Austen", *(f"Lady {n}" for n in range(40))], "value": "Austen"},
    ],
)
def test_a_question_matches_with_any_one_of_its_answers(held, answer):
    asked = "Who wrote the novel that is called Pride and Prejudice?"
    pages = [f"Q: {asked}\nA: Jane Austen", f"{asked} I forget.", "Jane Austen, or Miss Austen, or Austen"]
    assert held([{"question": asked, "answer": answer}], *pages) == [True, False, False]
