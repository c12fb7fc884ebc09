import pickle
import random
import re
import string
import unicodedata

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from corpusmill.curation.contamination import build_index, find_matches


def noise(size, seed):
    return "".join(random.Random(seed).choices(string.ascii_lowercase, k=size))


def index_of(strings, overlap=60):
    return build_index([(0, item, "question", text) for item, text in enumerate(strings)], overlap)


def pairs(matches):
    return list(zip(matches.documents.tolist(), matches.strings.tolist(), strict=True))


def test_sixty_letters_match_at_every_alignment_and_fifty_nine_do_not(words):
    item = noise(100, 0)
    for size, expected in ((60, 0), (59, -1)):
        texts = ["1" * pad + item[start : start + size] for pad in range(20) for start in (0, 13, 100 - size)]
        assert set(find_matches(index_of([item]), words(*texts)).first) == {expected}


def test_a_shorter_string_matches_whole_if_it_has_two_thirds(words):
    strings = [noise(39, 0), noise(40, 1), noise(59, 2), "가나다라마바사아자차" * 2]
    texts = [*strings, strings[2][:-1], strings[2] + "1", "1" + strings[2]]
    assert find_matches(index_of(strings), words(*texts)).first.tolist() == [-1, 1, 2, 3, -1, -1, -1]


@given(
    st.lists(st.text("ab", max_size=24), max_size=10),
    st.lists(st.text("aabb ", max_size=60)),
    st.integers(1, 18),
)
def test_against_plain_search(words, strings, texts, overlap):
    def holds(text, item):
        if len(item) < overlap:
            return 3 * len(item) >= 2 * overlap and re.search(rf"\b{' *'.join(item)}\b", text)
        return any(item[k : k + overlap] in text.replace(" ", "") for k in range(len(item) - overlap + 1))

    strings = list(dict.fromkeys(strings))
    texts += strings
    matches = find_matches(index_of(strings, overlap), words(*texts))
    assert sorted(pairs(matches)) == [
        (d, s) for d, text in enumerate(texts) for s, item in enumerate(strings) if holds(text, item)
    ]


def test_a_run_that_more_than_ten_items_share_is_their_template(words):
    template = noise(90, "template")
    for items, expected in ((10, 0), (11, -1)):
        index = index_of([template + noise(70, item) for item in range(items)])
        assert find_matches(index, words(template)).first.tolist() == [expected]


def test_a_long_overlap_leaves_strings_of_any_size_short(words):
    strings = [noise(size, size) for size in (134, 191, 192, 199)]
    texts = [f"so {text} it is" for text in strings] + [text + "s" for text in strings]
    assert find_matches(index_of(strings, 200), words(*texts)).first.tolist() == [0, 1, 2, 3] + [-1] * 4


def test_short_items_with_one_opening_have_hashes_of_their_own(words):
    """Entries with one hash are compared one by one, which would take quadratic time."""
    strings = [f"What is the remainder when the given number is divided by {n}?" for n in range(2000)]
    index = index_of(strings)
    assert len(np.unique(index.runs.entries >> np.uint64(32))) == 2000
    assert pairs(find_matches(index, words(*strings))) == [(n, n) for n in range(2000)]


def test_a_template_matches_nothing_whatever_follows_it_but_its_items_do(words):
    template = noise(90, "template")
    own = [noise(8 if item == 0 else 70, item) for item in range(40)]
    index = index_of([template + text for text in own])
    innocent = [template + letter + noise(80, letter) for letter in string.ascii_lowercase]
    assert set(find_matches(index, words(*innocent)).first) == {-1}
    assert pairs(find_matches(index, words(*(template + text for text in own)))) == [
        (k, k) for k in range(40)
    ]
    assert find_matches(index, words(*own[1:])).first.tolist() == list(range(1, 40))


def test_every_pair_is_given_once_however_many_there_are(words):
    strings = [noise(61, seed) for seed in range(300)]
    matches = find_matches(index_of(strings), words(*[" ".join([*strings, strings[0]])] * 250))
    assert pairs(matches) == [(doc, item) for doc in range(250) for item in range(300)]


def test_what_the_report_needs(words):
    long, other = noise(70, 0), noise(70, 1)
    strings = [(0, 0, "q", long), (0, 0, "a", "yes"), (0, 1, "q", "2+2?"), (1, 0, "a", other + "\ud83d")]
    index = pickle.loads(pickle.dumps(build_index(iter(strings))))
    assert (index.fields, index.field.tolist()) == (("q", "a"), [0, 1, 0, 1])
    assert index.count_unsearched_items() == {0: 1, 1: 0}
    found = find_matches(index, words("nothing", other)).strings
    assert index.count_items(np.isin(np.arange(4), found)) == {0: 0, 1: 1}


def test_the_fingerprint_follows_what_is_matched():
    indexes = [index_of(["ab", "c"]), index_of(["a", "bc"]), index_of(["ab", "d"]), index_of(["ab", "c"], 50)]
    indexes.append(build_index([(0, 0, "question", "ab"), (0, 0, "answer", "c")]))
    assert len({index.fingerprint for index in indexes}) == 5
    assert index_of(["A, b", "c"]).fingerprint == indexes[0].fingerprint


def test_every_planted_item_is_found_through_case_spacing_and_punctuation(words, articles):
    rng, half = random.Random(0), len(articles) // 2
    items = [text[300 : 300 + rng.choice([75, 120, 300])] for text in articles[:half]]
    hosts = [text[:2000] for text in articles[half : 2 * half]]

    def disguise(item):
        kept = (c.swapcase() for c in item if unicodedata.category(c)[0] in "LMN" or rng.random() < 0.5)
        spaced = "".join(c + rng.choice(["", "", "", " ", "\n", "’", "·", ". "]) for c in kept)
        return unicodedata.normalize("NFD", spaced)

    index = index_of(items)
    planted = [f"{host[:500]} {disguise(item)} {host[500:]}" for host, item in zip(hosts, items, strict=True)]
    assert index.searched.all()
    assert find_matches(index, words(*planted)).first.tolist() == list(range(half))
    assert set(find_matches(index, words(*hosts)).first) == {-1}
