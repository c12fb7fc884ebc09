"""From a tokenizer's name to the encoder of its kind."""

import os

from corpusmill.encoders.base import Encoder
from corpusmill.encoders.binaryllm import BinaryLLMEncoder
from corpusmill.encoders.locate import is_json, locate, read_tokenizer_file
from corpusmill.encoders.sentencepiece import SentencePieceEncoder, parse_model
from corpusmill.encoders.sentencepiece_bpe import SentencePieceBpeEncoder
from corpusmill.encoders.tokenizer_json import TokenizerJsonEncoder
from corpusmill.encoders.unigram import UnigramEncoder


def load_encoder(spec: str | os.PathLike[str]) -> Encoder:
    """Load a `.model`, a `tokenizer.json`, a folder or Hugging Face name that holds one, or `binaryllm`.

    Raises `SettingsError` if there is no usable tokenizer there.
    """
    if spec == "binaryllm":
        return BinaryLLMEncoder()
    path, name = locate(spec)
    content = read_tokenizer_file(path)
    if is_json(content):
        return TokenizerJsonEncoder(content, name, folder=path.parent)
    trainer = parse_model(content, name).trainer_spec
    if trainer.model_type == trainer.UNIGRAM:
        return UnigramEncoder(content, name)
    if trainer.model_type == trainer.BPE:
        return SentencePieceBpeEncoder(content, name)
    return SentencePieceEncoder(content, name)
