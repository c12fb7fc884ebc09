"""Every document of the real corpus, judged by the reference libraries called directly."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sentencepiece
import tokenizers

from corpusmill.encoders import load_encoder
from support.tokenizers import (
    BPE,
    CORPUS_DOCUMENTS,
    UNIGRAM,
    assert_rows,
    corpus_batches,
    hub_file,
    library_encode,
    rows,
)

pytestmark = pytest.mark.release


def documents_that_agree(shared, encoder, judge):
    def count(texts):
        ids, offsets = encoder.encode(texts)
        return sum(map(np.array_equal, np.split(ids, offsets[1:-1]), judge(texts.to_pylist())))

    with ThreadPoolExecutor(2) as pool:
        return sum(pool.map(count, corpus_batches(shared)))


def test_mistral(shared):
    path = shared / "tokenizers" / "mistral_v1.model"
    encoder, library = load_encoder(path), sentencepiece.SentencePieceProcessor(str(path), num_threads=1)
    assert encoder.engine == BPE
    assert documents_that_agree(shared, encoder, library.encode_as_numpy) == CORPUS_DOCUMENTS


@pytest.mark.parametrize(
    "model",
    [
        "korean_64k.model",
        "google-t5/t5-small spiece.model",
        "FacebookAI/xlm-roberta-base sentencepiece.bpe.model",
    ],
)
def test_unigram(shared, model):
    path = hub_file(*model.split()) if " " in model else shared / "tokenizers" / model
    encoder, library = load_encoder(path), sentencepiece.SentencePieceProcessor(str(path), num_threads=1)
    encoder.processor = None  # So that it cannot fall back.
    assert encoder.engine == UNIGRAM
    assert documents_that_agree(shared, encoder, library.encode_as_numpy) == CORPUS_DOCUMENTS


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        ("openai-community/gpt2", BPE),
        ("EleutherAI/pythia-70m", BPE),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", BPE),
        ("google-t5/t5-small", UNIGRAM),
        ("FacebookAI/xlm-roberta-base", UNIGRAM),
    ],
    ids=["gpt2", "pythia", "smollm2", "t5", "xlm-roberta"],
)
def test_tokenizer_json(shared, name, engine):
    """tokenizers 0.2x would need minutes for each, so it gets a sample. 1.x gets the whole corpus."""
    encoder, judge = load_encoder(path := hub_file(name)), library_encode(path)
    assert encoder.engine == engine
    if not tokenizers.__version__.startswith("0."):
        assert documents_that_agree(shared, encoder, judge) == CORPUS_DOCUMENTS
    texts = [batch[0].as_py()[:8000] for batch in corpus_batches(shared)]
    encoder.encode_reference = None  # So that it cannot defer a document.
    assert_rows(texts, rows(encoder.encode(texts)), judge(texts))
