import numpy as np
import pytest
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from corpusmill.encoders import load_encoder
from support.tokenizers import BPE, every_character, hard_texts, rows, train_sentencepiece

TEXTS = [*hard_texts(3000), " " * 20_001, "ab🙂" * 9_000, "".join(hard_texts(900)).replace(" ", "")]


def load(tmp_path, model):
    path = tmp_path / "tiny.model"
    path.write_bytes(model)
    return load_encoder(path)


def library_ids(model, texts=TEXTS):
    return sentencepiece.SentencePieceProcessor(model_proto=model, num_threads=1).encode(texts)


@pytest.mark.parametrize(
    ("options", "engine"),
    [
        ({}, BPE),
        ({"add_dummy_prefix": False}, BPE),
        ({"split_by_whitespace": False}, BPE),
        ({"split_by_unicode_script": False, "split_by_number": False}, BPE),
        ({"user_defined_symbols": ["<tool>", "▁the", "a▁b", "\n"]}, BPE),
        (
            {"user_defined_symbols": ["▁▁", "▁▁▁", "\n", "\n\n", "a b"], "add_dummy_prefix": False},
            BPE,
        ),  # Gemma
        ({"control_symbols": ["<tool>"]}, BPE),
        ({"control_symbols": ["!"]}, "sentencepiece"),
        ({"byte_fallback": False}, "sentencepiece"),
        ({"normalization_rule_name": "nmt_nfkc"}, "sentencepiece"),
        ({"remove_extra_whitespaces": True}, "sentencepiece"),
        ({"treat_whitespace_as_suffix": True}, "sentencepiece"),
        ({"model_type": "char"}, "sentencepiece"),
        ({"model_type": "word"}, "sentencepiece"),
    ],
    ids=str,
)
def test_ids_are_the_librarys(tmp_path, options, engine):
    model = train_sentencepiece(**options)
    encoder = load(tmp_path, model)
    assert (encoder.engine, encoder.fallback_warning is None) == (engine, engine == BPE)
    assert rows(encoder.encode(TEXTS)) == library_ids(model)
    assert rows(encoder.encode([])) == []


def test_mistral_on_hard_texts(shared):
    path = shared / "tokenizers" / "mistral_v1.model"
    encoder = load_encoder(path)
    ids, offsets = encoder.encode(TEXTS)
    assert (encoder.engine, ids.dtype, offsets.dtype) == (BPE, np.uint16, np.int64)
    assert rows((ids, offsets)) == library_ids(path.read_bytes())
    assert not {0, 1, 2} & set(ids.tolist())  # Though the texts spell <unk>, <s> and </s>.


def tie_scores(proto):
    for piece in proto.pieces:
        piece.score = piece.score // 50


def retire_a_piece(proto):
    proto.pieces[270].type = proto.SentencePiece.UNUSED


def drop_a_letter(proto):
    proto.pieces.remove(next(piece for piece in proto.pieces if piece.piece == "a"))


@pytest.mark.parametrize(
    ("edit", "engine"),
    [(tie_scores, BPE), (retire_a_piece, "sentencepiece"), (drop_a_letter, "sentencepiece")],
)
def test_an_edited_vocabulary(tmp_path, edit, engine):
    proto = ModelProto.FromString(train_sentencepiece())
    edit(proto)
    encoder = load(tmp_path, proto.SerializeToString())
    assert encoder.engine == engine
    assert rows(encoder.encode(TEXTS)) == library_ids(proto.SerializeToString())


def test_mistral_on_every_character(shared):
    path, characters = shared / "tokenizers" / "mistral_v1.model", every_character()
    texts = ["a".join(characters[at : at + 100]) for at in range(0, len(characters), 100)]
    assert rows(load_encoder(path).encode(texts)) == library_ids(path.read_bytes(), texts)


def test_special_ids_are_the_models_and_never_a_guess(tmp_path):
    encoder = load(tmp_path, train_sentencepiece(unk_id=1, bos_id=-1, eos_id=0))
    info = encoder.info
    assert (info.bos_id, info.eos_id, info.pad_id, info.unk_id) == (None, 0, None, 1)
    assert [encoder.token_id(token) for token in ("</s>", "<unk>", "<absent>")] == [0, 1, None]


def test_decoding_spells_special_tokens(tmp_path):
    encoder = load(tmp_path, train_sentencepiece())
    ids, _ = encoder.encode(["the 한\n🙂"])
    assert encoder.decode(np.array([1, *ids, 2])) == "<s>the 한\n🙂</s>"
