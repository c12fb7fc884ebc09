"""The compiled encoder against SentencePiece itself, on small models and awkward text."""

import functools
import io
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from corpusmill.encoders.sentencepiece import SentencePieceEncoder
from support.tokenizers import UNIGRAM

PHRASES = """
    the of and token tokens tokenizer tokenization international internationalization a an aa aaa 0 00 000
    1 10 100 2024 대한민국 대한민국의 대한민국에서는 서울 서울특별시 말뭉치 토큰 한 글 가나다
    é café naïve 漢字 . , ... да нет привет
"""
WORDS = PHRASES.split()
ODDITIES = [
    *" \t\n\r\0\x01\x7f\xa0\xa8\xad\u200b\u2028\u3000\ufeff\ufffd▁ﷺ㈜①ﬁＡİẞ😀𠀀\U0010ffff뷁",
    *("  ", "   ", " ▁", "▁ ", "e\u0301", "\u0301", "\u1112\u1161\u11ab", "ｶﾞ", "</s>", "<unk>", "<0x41>"),
    *("<sep>", "<se", "ＸＹ", "a b", "abc", "x" * 17, "0" * 40, "가" * 120, "THE"),
]
RULES = "61 62 63\t58\n71\t20 20 71 20 20\n7A\t\n2E 2E\t2026\n"  # abc to X, q gains spaces, z goes, .. to …
MODELS = {
    "default": {},
    "byte_fallback": {"byte_fallback": True},
    "user_symbols": {"user_defined_symbols": ["<sep>", "<se", "ＸＹ", "\n", "▁aa"]},
    "user_symbol_with_space": {"user_defined_symbols": ["a b", "▁▁"], "byte_fallback": True},
    **{name: {"normalization_rule_name": name} for name in ("nfkc", "nfkc_cf", "nmt_nfkc_cf", "identity")},
    "own_rules": {"rules": RULES},
    "own_rule_with_space": {"rules": RULES + "61 20 62\t59\n"},
    "pieces_across_words": {"split_by_whitespace": False},
    "whitespace_pieces": {"allow_whitespace_only_pieces": True, "remove_extra_whitespaces": False},
    "split_digits": {"split_digits": True},
    "unescaped": {"edit": "unescaped"},
    "unused_pieces": {"edit": "unused"},
    "tied_scores": {"edit": "tied"},
    "huge_scores": {"edit": "huge"},
    "wide_ids": {"edit": "wide"},
    **{
        f"prefix={prefix},squeeze={squeeze},suffix={suffix}": {
            "add_dummy_prefix": prefix,
            "remove_extra_whitespaces": squeeze,
            "treat_whitespace_as_suffix": suffix,
        }
        for prefix in (True, False)
        for squeeze in (True, False)
        for suffix in (True, False)
    },
}


def edited(proto, edit):
    ordinary = [piece for piece in proto.pieces if piece.type == piece.NORMAL]
    if edit == "unescaped":
        proto.normalizer_spec.escape_whitespaces = False
        for piece in ordinary:
            piece.piece = piece.piece.replace("▁", " ")
    for number, piece in enumerate(ordinary):
        if edit == "unused" and number % 4 == 3:
            piece.type = piece.UNUSED
        elif edit == "tied":  # All splits of a word score the same, but for rounding.
            piece.score = -3.3 * len(piece.piece) + 0.001 * (number % 3)
        elif edit == "huge":  # The running score is recentred every few words.
            piece.score *= 300
    if edit == "wide":
        pieces = [ModelProto.SentencePiece(piece=p.piece, score=p.score, type=p.type) for p in proto.pieces]
        del proto.pieces[3:]
        proto.pieces.extend(ModelProto.SentencePiece(piece=f"<{n}>", type=3) for n in range(70_000))
        proto.pieces.extend(pieces[3:])
    return proto.SerializeToString()


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    @functools.cache
    def make(name):
        options, rng, model = dict(MODELS[name]), random.Random(1), io.BytesIO()
        if rules := options.pop("rules", None):
            options["normalization_rule_tsv"] = str(path := tmp_path_factory.mktemp("rules") / "rules.tsv")
            path.write_text(rules)
        edit = options.pop("edit", None)
        lines = (
            "".join(rng.choice(WORDS) + rng.choice(["", " ", " ", "   "]) for _ in range(8))
            for _ in range(400)
        )
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines,
            model_writer=model,
            vocab_size=520,
            hard_vocab_limit=False,
            num_threads=1,
            minloglevel=2,
            **options,
        )
        return edited(ModelProto.FromString(model.getvalue()), edit)

    return make


def kernel_only(model):
    """An encoder that cannot fall back on the library, and the library as its judge."""
    encoder = SentencePieceEncoder(model, "test")
    encoder.processor = None
    assert encoder.engine == UNIGRAM
    return encoder, sentencepiece.SentencePieceProcessor(model_proto=model)


def assert_same(encoder, judge, texts):
    ids, offsets = encoder.encode(pa.array(texts, pa.string()))
    assert len(offsets) == len(texts) + 1
    for number, text in enumerate(texts):
        assert ids[offsets[number] : offsets[number + 1]].tolist() == judge.encode(text), repr(text[:200])


def awkward(rng, words):
    return "".join(
        rng.choice(ODDITIES if rng.random() < 0.2 else WORDS) + rng.choice(["", " "]) for _ in range(words)
    )


@pytest.mark.parametrize("name", MODELS)
def test_ids_are_sentencepieces(train, name):
    encoder, judge = kernel_only(train(name))
    rng = random.Random(name)
    assert_same(encoder, judge, ["", *ODDITIES, *(a + b for a in ODDITIES for b in ODDITIES)])
    assert_same(encoder, judge, [awkward(rng, rng.randrange(30)) for _ in range(400)])
    assert_same(encoder, judge, [awkward(rng, 20_000), "", awkward(rng, 3_000)])  # Past the recentring.
    assert_same(encoder, judge, ["ﷺ" * 3_000, " ".join("ﷺ" * 3_000), " " * 3_000, "😀" * 3_000])
    assert_same(encoder, judge, ["0" * 30_000, awkward(rng, 9_000).replace(" ", "")])
    assert_same(encoder, judge, [])


@pytest.mark.parametrize("name", ["default", "byte_fallback", "nfkc_cf"])
def test_any_text_and_every_character(train, name):
    encoder, judge = kernel_only(train(name))
    every = [chr(point) for point in range(0x1_2000) if not 0xD800 <= point <= 0xDFFF]
    assert_same(encoder, judge, [" a".join(every[at : at + 500]) for at in range(0, len(every), 500)])

    @settings(max_examples=100)
    @given(st.lists(st.text(), max_size=5))
    def check(texts):
        assert_same(encoder, judge, texts)

    check()


def test_one_word_splits_differently_as_the_score_grows(train):
    encoder, judge = kernel_only(train("tied_scores"))
    text = "0000000 aaaaa " * 5_000
    words = "".join(piece + "|" for piece in judge.encode(text, out_type=str)).split("▁")
    assert len(set(words[1:])) > 2, "the model must have near ties for this test to mean anything"
    assert_same(encoder, judge, [text])


def test_threads_share_an_encoder(train):
    encoder, judge = kernel_only(train("default"))
    batches = [[awkward(random.Random(seed), 500)] * 20 for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda texts: assert_same(encoder, judge, texts), batches))


def test_slices_nulls_and_width(train):
    encoder, judge = kernel_only(train("wide_ids"))
    ids, offsets = encoder.encode(pa.array(["skipped", "the", None, "서울"]).slice(1))
    the, seoul = judge.encode("the"), judge.encode("서울")
    assert (ids.dtype, ids.tolist()) == (np.uint32, the + seoul)
    assert offsets.tolist() == [0, len(the), len(the), len(ids)]
    assert ids.min() > 65_535


def test_an_uncovered_model_goes_through_the_library_and_says_so(train):
    proto = ModelProto.FromString(train("default"))
    proto.pieces[-1].score = -1e9
    encoder = SentencePieceEncoder(proto.SerializeToString(), "odd.model")
    assert_same(encoder, encoder.processor, ["the tokenizer 서울"])
    assert encoder.engine == "sentencepiece"
    assert encoder.fallback_warning == (
        "odd.model is encoded by the sentencepiece library, which is many times slower than the compiled "
        "encoders, because a score is beyond 10,000."
    )


def test_another_sentencepiece_release_is_not_imitated(train, monkeypatch):
    monkeypatch.setattr(sentencepiece, "__version__", "0.2.0")
    assert SentencePieceEncoder(train("default"), "test").engine == "sentencepiece"
