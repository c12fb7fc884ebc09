import pickle
import random
import string
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corpusmill.curation.contamination import build_index, find_matches


def noise(size, seed):
    return "".join(random.Random(seed).choices(string.ascii_lowercase, k=size))


def index_of(strings, overlap=60):
    return build_index([(0, item, "question", text) for item, text in enumerate(strings)], overlap)


def pairs(matches):
    return list(zip(matches.documents.tolist(), matches.strings.tolist(), strict=True))


def test_sixty_letters_match_at_every_alignment_and_fifty_nine_do_not(fold):
    item = noise(100, 0)
    for size, expected in ((60, 0), (59, -1)):
        texts = ["1" * pad + item[start : start + size] for pad in range(20) for start in (0, 13, 100 - size)]
        assert set(find_matches(index_of([item]), fold(*texts)).first) == {expected}


def test_a_shorter_string_matches_whole_if_it_has_two_thirds(fold):
    strings = [noise(39, 0), noise(40, 1), noise(59, 2), "가나다라마바사아자차" * 2]
    texts = [*strings, strings[2][:-1], strings[2][-1] + "1", strings[2][1:]]
    assert find_matches(index_of(strings), fold(*texts)).first.tolist() == [-1, 1, 2, 3, -1, -1, -1]


@given(
    st.lists(st.text("ab", max_size=24), max_size=10),
    st.lists(st.text("ab", max_size=60)),
    st.integers(1, 18),
)
def test_against_plain_search(fold, strings, texts, overlap):
    def place(item, text):
        runs = [item[k : k + overlap] for k in range(max(len(item) - overlap, 0) + 1)]
        return min(
            (text.find(run) for run in runs if 3 * len(run) >= 2 * overlap and run in text), default=None
        )

    texts += strings
    places = {(d, s): place(item, text) for d, text in enumerate(texts) for s, item in enumerate(strings)}
    places = {pair: at for pair, at in places.items() if at is not None}
    matches = find_matches(index_of(strings, overlap), fold(*texts))
    assert sorted(pairs(matches)) == list(places)
    for doc, first in enumerate(matches.first):
        assert places.get((doc, first)) == min(
            (at for (d, _), at in places.items() if d == doc), default=None
        )


@pytest.mark.parametrize("size", [45, 90])
def test_a_run_that_more_than_ten_items_share_is_their_template(fold, size):
    template = noise(size, 0)
    for items, expected in ((10, 0), (11, -1)):
        strings = [(0, item, field, template) for item in range(items) for field in ("prompt", "copy")]
        assert find_matches(build_index(strings), fold(template)).first.tolist() == [expected]


def test_a_template_matches_nothing_whatever_follows_it_but_its_items_do(fold):
    template = noise(90, "template")
    own = [noise(8 if item == 0 else 70, item) for item in range(40)]
    index = index_of([template + text for text in own])
    innocent = [template + letter + noise(80, letter) for letter in string.ascii_lowercase]
    assert set(find_matches(index, fold(*innocent)).first) == {-1}
    assert pairs(find_matches(index, fold(*(template + text for text in own)))) == [(k, k) for k in range(40)]
    assert find_matches(index, fold(*own[1:])).first.tolist() == list(range(1, 40))


def test_every_pair_is_given_once_however_many_there_are(fold):
    strings = [noise(61, seed) for seed in range(300)]
    matches = find_matches(index_of(strings), fold(*[" ".join([*strings, strings[0]])] * 250))
    assert pairs(matches) == [(doc, item) for doc in range(250) for item in range(300)]


def test_what_the_report_needs(fold):
    long, other = noise(70, 0), noise(70, 1)
    strings = [(0, 0, "q", long), (0, 0, "a", "yes"), (0, 1, "q", "2+2?"), (1, 0, "a", other + "\ud83d")]
    index = pickle.loads(pickle.dumps(build_index(iter(strings))))
    assert (index.fields, index.field.tolist()) == (("q", "a"), [0, 1, 0, 1])
    assert index.count_unsearched_items() == {0: 1, 1: 0}
    found = find_matches(index, fold("nothing", other)).strings
    assert index.count_items(np.isin(np.arange(4), found)) == {0: 0, 1: 1}


def test_the_fingerprint_follows_what_is_matched():
    indexes = [index_of(["ab", "c"]), index_of(["a", "bc"]), index_of(["ab", "d"]), index_of(["ab", "c"], 50)]
    indexes.append(build_index([(0, 0, "question", "ab"), (0, 0, "question", "c")]))
    assert len({index.fingerprint for index in indexes}) == 5
    assert index_of(["A, b", "c"]).fingerprint == indexes[0].fingerprint


def test_every_planted_item_is_found_through_case_spacing_and_punctuation(fold, articles):
    rng, half = random.Random(0), len(articles) // 2
    items = [text[300 : 300 + rng.choice([75, 120, 300])] for text in articles[:half]]
    hosts = [text[:2000] for text in articles[half : 2 * half]]

    def disguise(item):
        kept = (c.swapcase() for c in item if unicodedata.category(c)[0] in "LMN" or rng.random() < 0.5)
        spaced = "".join(c + rng.choice(["", "", "", " ", "\n", "’", "·", ". "]) for c in kept)
        return "".join(unicodedata.normalize("NFD", c) if "가" <= c <= "힣" else c for c in spaced)

    index = index_of(items)
    planted = [host[:500] + disguise(item) + host[500:] for host, item in zip(hosts, items, strict=True)]
    assert index.searched.all()
    assert find_matches(index, fold(*planted)).first.tolist() == list(range(half))
    assert set(find_matches(index, fold(*hosts)).first) == {-1}
