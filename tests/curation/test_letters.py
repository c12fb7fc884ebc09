"""Letters, and what is measured on them document by document: sketches and repetition."""

import random
import string
import unicodedata
from itertools import pairwise

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from corpusmill.curation.minhash import sketch
from corpusmill.curation.repetition import EXACT_SHINGLES, measure_repetition
from corpusmill.store.parts import PART_VERSION


def each(letters):
    return [letters.data[start:end].tobytes() for start, end in pairwise(letters.bounds)]


def noise(size, seed=0):
    return "".join(random.Random(seed).choices(string.ascii_lowercase, k=size))


def test_only_white_space_is_ignored_and_wide_characters_count_twice(fold):
    assert each(fold("Hello, World_42!", "", " \n\t\xa0\u2003\u3000")) == [b"hello,world_42!", b"", b""]
    texts = ["한글", "漢字𠀀", "かなカ", "ㅋㅋ", "🙂", "мир", "कि", "٣", "é", "≠—"]
    assert np.diff(fold(*texts).bounds).tolist() == [4, 6, 6, 4, 2, 3, 2, 1, 1, 2]
    symbols = [*string.punctuation, *"×÷≤≥≠→←🙂🙁"]
    assert len(set(each(fold(*symbols)))) == len(symbols)


def test_benchmarks_see_only_letters_and_where_words_break(words):
    assert each(words("Hello, World_42!", "", " \n…—“”。🙂❤️\u200b≠")) == [b"helloworld42", b"", b""]
    folded = words("ab c-d", unicodedata.normalize("NFD", "é한글 가"), "a漢字①b")
    assert np.flatnonzero(folded.breaks[: folded.bounds[-1]]).tolist() == [0, 2, 3, 4, 9, 11, 12, 14, 16, 17]


def test_composition_makes_no_difference_in_any_script(fold, words):
    old = (c for c in map(chr, range(0x30000)) if unicodedata.ucd_3_2_0.category(c) not in ("Cn", "Cs"))
    texts = [f"x{c}y" for c in old if not unicodedata.is_normalized("NFD", c)]
    texts += ["e\u0302\u0323", "ê\u0323", "\u0628\u0651\u064e", "\u0301 first"]  # Marks out of order.
    for way in (fold, words):
        for form in ("NFC", "NFD"):
            assert each(way(*(unicodedata.normalize(form, text) for text in texts))) == each(way(*texts))


def test_the_letters_of_an_alphabet_differ(fold):
    for alphabet in (
        string.ascii_lowercase + "éèêëàâçîïôùûüäö",
        "かがはばぱ",
        "абвгдеёжзийклмнопрстуфхцчшщъыьэюя",
        "".join(map(chr, range(0xAC00, 0xD7A4))),
    ):
        assert len(set(each(fold(*alphabet)))) == len(alphabet)


@pytest.mark.parametrize("text", ["Straße ﬁn ﬃ", "Οδυσσεύς ΐ", "Привет", "Việt ılık", "საქართველო", "ＡＢｃ"])
def test_case_is_folded(fold, text):
    assert len(set(each(fold(text, text.upper(), text.lower(), text.title())))) == 1


def test_every_letter_folds_as_its_capital_does(fold):
    old = [c for c in map(chr, range(0x1100)) if unicodedata.ucd_3_2_0.category(c) == "Ll" and c not in "ƛɤ"]
    assert each(fold(*old)) == each(fold(*map(str.upper, old)))  # Those two got capitals in Unicode 16.


@given(st.lists(st.text("각가힣ᄀ하ᅵᆨᇂᆧ a𠀀" + "b" * 5, max_size=90)))
def test_decomposed_hangul_is_composed_within_each_document(fold, texts):
    composed = [each(fold(unicodedata.normalize("NFC", text)))[0] for text in texts]
    assert (
        each(fold(*texts)) == each(fold(*(unicodedata.normalize("NFD", text) for text in texts))) == composed
    )


@given(st.lists(st.text("aZ .éßΐ—ﬃ한漢𠀀🙂\U0010ffff\0")))
def test_a_text_folds_as_its_characters_do(fold, pieces):
    text = ("Plain text. " * 12).join(pieces)
    assert each(fold(text)) == [b"".join(each(fold(*text)))]


def test_every_machine_and_python_measures_the_same(fold, words):
    """Cached parts hold these measures. If they must change, so must the version."""
    everything = "".join(chr(point) for point in range(0x110000) if not 0xD800 <= point < 0xE000)
    letters = fold(everything, noise(30), noise(500) * 3, "ab" * 5000)
    measures = letters.data.tobytes(), sketch(letters).tobytes(), measure_repetition(letters).tobytes()
    measures += (words(everything).data.tobytes(), words(everything).breaks.tobytes())
    assert (PART_VERSION, xxhash.xxh64_hexdigest(b"".join(measures))) == (8, "b48a287d0efed96c")


def test_a_document_is_measured_alike_in_any_batch(fold):
    texts = [noise(size, size) * repeats for size in (0, 24, 90, 2100, 9000) for repeats in (1, 40)]
    for measure in (sketch, measure_repetition):
        alone = np.concatenate([measure(fold(text)) for text in texts])
        assert np.array_equal(measure(fold(*texts)), alone)
        assert len(measure(fold())) == 0


def test_a_sketch_depends_only_on_the_set_of_shingles(fold):
    for size in (1, 5, 300):
        sketches = sketch(fold(*(noise(size) * repeats for repeats in (30, 31, 9000 // size + 30))))
        assert (sketches == sketches[0]).all()
    assert np.array_equal(*sketch(fold(noise(300) * 2, noise(300) * 50)))


@pytest.mark.parametrize("shingles", [2, 20, 200, 2000, 20000])
def test_sketches_agree_as_often_as_shingles_are_shared_at_any_length(fold, shingles):
    texts = [noise(23 + shingles, seed) for seed in range(40)]
    whole, half = sketch(fold(*texts)), sketch(fold(*(text[: 23 + shingles // 2] for text in texts)))
    agreement = (whole == half).mean(axis=1)
    assert agreement.mean() == pytest.approx(0.5, abs=0.02)
    assert agreement.std() < 0.045
    assert (whole[1:] == whole[:-1]).mean() < 0.008


def test_repetition_is_the_share_of_shingles_that_came_earlier(fold):
    texts = ["", "short", "a" * 24, "a" * 27, noise(5000), noise(100) * 2, "ㅋ" * 5000, "=" * 5000]
    expected = [0, 0, 0, 3 / 4, 0, 77 / 177, 1 - 2 / 9977, 1 - 1 / 4977]
    assert measure_repetition(fold(*texts)).tolist() == np.float32(expected).tolist()


def test_repetition_of_real_articles(fold, articles, true_shingles):
    texts = [text[:5000] + text[200 : 200 + 5 * number] for number, text in enumerate(articles[:60])]
    expected = [1 - len(set(shingles)) / len(shingles) for shingles in map(true_shingles, texts)]
    assert measure_repetition(fold(*texts)) == pytest.approx(expected, abs=0.01)


def test_repetition_of_long_documents_is_estimated_closely(fold):
    text = noise(3 * EXACT_SHINGLES)
    shares = measure_repetition(fold(text, text * 4, text + "z" * len(text), "z" * len(text)))
    assert shares == pytest.approx([0, 0.75, 0.5, 1], abs=0.008)
