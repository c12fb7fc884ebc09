import numpy as np
import pyarrow as pa
import pytest

from corpusmill.encoders import load_encoder
from support.tokenizers import hard_texts, rows

encoder = load_encoder("binaryllm")


def test_ids_are_big_endian_pairs_and_an_odd_last_byte_stands_alone():
    ids, offsets = encoder.encode(["abc", "한", "", "\0a", "ab"])
    assert rows((ids, offsets)) == [[0x6162, 0x63], [0xED95, 0x9C], [0], [0x61], [0x6162]]
    assert (ids.dtype, encoder.info.bos_id, encoder.info.eos_id) == (np.uint32, 65536, 65537)


@pytest.mark.parametrize("window", [slice(None), slice(7, 400), slice(5, 5)])
def test_a_batch_has_the_ids_of_its_texts_one_by_one(window):
    texts = pa.array(hard_texts(1000), pa.large_string())[window]
    assert rows(encoder.encode(texts)) == rows(encoder.encode_reference(texts))


def test_decoding_spells_special_tokens_and_recovers_nuls():
    assert encoder.decode(np.array([65536, 0x61, 0x62, 65537, 0x63, 65537])) == "<BOS>\0ab<EOS>c<EOS>"


def test_tokens_are_found_by_spelling():
    assert [encoder.token_id(token) for token in ("<EOS>", "<U000a>", "a")] == [65537, 10, None]
